"""The job's processes: signals reach them as if dryfit weren't there, and none outlives it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from dryfit.errors import UsageError
from dryfit.text import Text

GRACE_SECONDS = 30  # between SIGTERM and SIGKILL: as long as torchrun gives its ranks
_DRAIN_SECONDS = 1  # for the likes of `> >(tee log)`, which end by themselves
SHELLS = ("bash", "sh", "dash", "zsh", "ksh")

_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
_FORWARDED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _LIBC.prctl(option, value, 0, 0, 0)


class Processes:
    """The job stays in dryfit's process group, so the terminal's keys and standard input reach it directly."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path | None, stdin: int | None, stdout: int, stderr: int
    ) -> None:
        self._others = set(psutil.Process().children(recursive=True))
        self._seen: set[psutil.Process] = set()
        self.ended_by: signal.Signals | None = None
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a process that daemonises stays ours
        try:
            self.main = subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                close_fds=False,  # descriptors that the user handed us, such as <(...), are the job's
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        except OSError as error:
            _prctl(_PR_SET_CHILD_SUBREAPER, 0)
            raise UsageError(
                Text(f"cannot start {argv[0]}: {error.strerror}", f"无法启动 {argv[0]}：{error.strerror}")
            ) from error

    def wait(self, seconds: float) -> bool:
        """Whether the first process has ended."""
        with suppress(subprocess.TimeoutExpired):
            self.main.wait(seconds)
        return self.main.returncode is not None

    def alive(self) -> list[psutil.Process]:
        self._seen |= set(psutil.Process().children(recursive=True)) - self._others
        self._seen = {process for process in self._seen if self._is_alive(process)}
        return list(self._seen)

    def _is_alive(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, ChildProcessError):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return True
            if process.pid != self.main.pid:
                os.waitpid(process.pid, os.WNOHANG)
        return False

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._seen:
            with suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def ranks(self) -> set[int]:
        """The ranks that launchers gave to Python processes, whether or not those have checked in."""
        found = set()
        for process in self.alive():
            with suppress(psutil.Error, KeyError, ValueError):
                if "python" in Path(process.exe()).name:
                    found.add(int(process.environ()["RANK"]))
        return found

    def end(self) -> None:
        """End whatever is left of the job."""
        draining_until = time.monotonic() + _DRAIN_SECONDS
        while self.main.returncode is not None and self.alive() and time.monotonic() < draining_until:
            time.sleep(0.02)
        asked: set[psutil.Process] = set()
        deadline = time.monotonic() + GRACE_SECONDS
        while (left := self.alive()) and time.monotonic() < deadline + GRACE_SECONDS:
            for process in left:
                with suppress(psutil.Error):
                    if time.monotonic() > deadline:
                        process.kill()
                    elif process not in asked:
                        process.terminate()
                        process.resume()
            asked.update(left)
            time.sleep(0.02)
        self.main.poll()
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)

    @contextmanager
    def receiving_signals(self, on_resize: Sequence[Callable[[], None]]) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # What is ignored, as SIGHUP is under nohup, stays ignored.
        heeded = [number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, lambda received, _: self._forward(received)) for number in heeded}
        previous[signal.SIGWINCH] = signal.signal(signal.SIGWINCH, lambda *_: [resize() for resize in on_resize])
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _forward(self, number: int) -> None:
        if number in _ENDING:
            self.ended_by = signal.Signals(number)
        with suppress(psutil.Error):
            if number not in _KEYBOARD:
                self.main.send_signal(number)
            elif not _in_foreground():  # otherwise the terminal has sent it to the job already
                _interrupt(psutil.Process(self.main.pid), number)


def _interrupt(process: psutil.Process, number: int) -> None:
    """A shell waits out an interrupt without passing it on, so its children get it too."""
    children = process.children() if Path(process.exe()).name in SHELLS else []
    process.send_signal(number)
    for child in children:
        _interrupt(child, number)


def _in_foreground() -> bool:
    with suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
