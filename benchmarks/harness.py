"""Times whole commands and Python calls, and prints each figure as a row of a Markdown table."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

DRYFIT = [str(Path(sys.executable).with_name("dryfit"))]
QUICK = "--quick" in sys.argv


@dataclass(frozen=True)
class Timing:
    seconds: float  # wall time, the median of the repeats
    peak_bytes: int = 0  # resident memory of the whole process tree, mapped files left out
    code: int = 0
    output: str = ""

    def __str__(self):
        return f"{self.seconds:.3g} s" + (f", {self.peak_bytes / 1e6:.0f} MB" if self.peak_bytes else "")


def command(argv, repeats=1, **options):
    """Run `argv`; `options` go to Popen. Standard output is kept, standard error is not."""
    runs = [_run([str(word) for word in argv], options) for _ in range(repeats)]
    seconds = statistics.median(run.seconds for run in runs)
    return Timing(seconds, max(run.peak_bytes for run in runs), runs[-1].code, runs[-1].output)


def call(function, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times))


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _run(argv, options):
    peak, done = 0, threading.Event()

    def watch(process):
        nonlocal peak
        while not done.wait(0.1):
            with contextlib.suppress(psutil.Error):
                usage = [p.memory_info() for p in (process, *process.children(recursive=True))]
                peak = max(peak, sum(info.rss - getattr(info, "shared", 0) for info in usage))

    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen(argv, **{"stdout": output, "stderr": subprocess.DEVNULL, **options})
        threading.Thread(target=watch, args=(psutil.Process(process.pid),), daemon=True).start()
        code = process.wait()
        seconds = time.perf_counter() - start
        done.set()
        output.seek(0)
        return Timing(seconds, peak, code, output.read().decode(errors="replace"))
