"""`dryfit run` as a real process, which it has to be: it passes on streams and signals."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support import envs
from tests.support.cli import Result

JOBS = Path(__file__).parents[1] / "probe" / "jobs"
PATIENCE = 600  # seconds


@dataclass
class Run(Result):
    """`out` is the report, as in other results; `stdout` is the job's."""

    stdout: str = ""

    @property
    def result(self):
        return result_in(self.stdout, self.err)

    @property
    def skipped(self):
        return " ".join(f"{entry['check']}: {entry['reason']}" for entry in self.json["skipped"])

    @property
    def states(self):
        return {entry["rank"]: entry["state"] for entry in self.json.get("ranks", ())}


def result_in(stdout, stderr=""):
    assert "RESULT " in stdout, stderr
    return json.loads(stdout.rpartition("RESULT ")[2].splitlines()[0])


def start(folder, *args, env=None, name="report", check=False, **options):
    argv = [sys.executable, "-m", "dryfit", "run", "--format", "json", "--output", f"{name}.json", "--run-dir", "run"]
    argv += [*([] if check else ["--no-check"]), *map(str, args)]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = {**os.environ, **envs.OFFLINE, "LC_ALL": "C.UTF-8", **(env or {})}
    return subprocess.Popen(argv, cwd=folder, env=env, **{"start_new_session": True, **streams, **options})


def finish(folder, process, stdin=None, name="report"):
    try:
        stdout, stderr = process.communicate(stdin, timeout=PATIENCE)
    finally:
        process.terminate()
    report = folder / f"{name}.json"
    return Run(process.returncode, report.read_text() if report.exists() else "", stderr, stdout)


def run(folder, *args, stdin=None, **options):
    return finish(folder, start(folder, *args, **options), stdin)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def line_of(file, text):
    return next(number for number, line in enumerate(Path(file).read_text().splitlines(), 1) if text in line)
