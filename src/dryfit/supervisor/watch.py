"""One run of a job, from its start to its report."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dryfit.report import Report
from dryfit.supervisor.injection import probed_command, probed_environment
from dryfit.supervisor.output import Log, relays
from dryfit.supervisor.processes import Processes


@dataclass(frozen=True)
class Run:
    code: int  # as a shell reports it: 128 + N for signal N
    log: str
    records: tuple[Mapping[str, Any], ...]  # of this node, oldest first
    report: Report
    timed_out: bool


def supervise(
    argv: Sequence[str],
    folder: Path,
    *,
    env: Mapping[str, str] = os.environ,
    cwd: Path | None = None,
    wrapper: Sequence[str] = (),
    plugins: Sequence[str] = (),
    echo: bool = False,
    hang_timeout: float = 300,
    timeout: float | None = None,
) -> Run:
    node = folder.resolve() / f"node-{os.getpid()}"
    node.mkdir(parents=True, exist_ok=True)
    log = Log()
    streams = relays(log, echo)
    job = Processes(
        [*wrapper, *probed_command(argv)],
        probed_environment(env, node, plugins),
        cwd,
        None if echo else subprocess.DEVNULL,
        streams[0].job_end,
        streams[-1].job_end,
    )
    for stream in streams:
        stream.start()
    timed_out = False
    try:
        job.main.wait(timeout)
    except subprocess.TimeoutExpired:
        timed_out = True
    finally:
        job.end()
    for stream in streams:
        stream.finish()
    code = job.main.returncode
    file = node / "records.jsonl"
    records = tuple(json.loads(line) for line in (file.read_text() if file.exists() else "").splitlines() if line)
    return Run(code if code >= 0 else 128 - code, log.text(), records, Report(), timed_out)
