"""The job's output: passed on as it comes, and kept within a bound for the diagnosis."""

from __future__ import annotations

import errno
import fcntl
import os
import termios
import threading
import time
from contextlib import suppress

HEAD_BYTES = 256 << 10  # the command, the versions and the first warnings
TAIL_BYTES = 4 << 20


class Log:
    def __init__(self) -> None:
        self._kept = bytearray()
        self._cut = False
        self._lock = threading.Lock()
        self.size = 0

    def add(self, data: bytes) -> None:
        with self._lock:
            self.size += len(data)
            self._kept += data
            if len(self._kept) > HEAD_BYTES + 2 * TAIL_BYTES:
                del self._kept[HEAD_BYTES:-TAIL_BYTES]
                self._cut = True

    def text(self) -> str:
        with self._lock:
            kept = bytes(self._kept)
            if self._cut:
                # Whole lines only: half of a secret would no longer be recognised as one.
                head, tail = kept[:HEAD_BYTES].rpartition(b"\n")[0], kept[HEAD_BYTES:].partition(b"\n")[2]
                kept = head + b"\n[dryfit left out the middle of this log]\n" + tail
        return kept.decode(errors="replace")


class Relay:
    """One stream of the job. It is a terminal if `target` is, so that progress bars and colours stay."""

    def __init__(self, log: Log, target: int | None) -> None:
        self._log = log
        self._target = target
        self._terminal = target is not None and os.isatty(target)
        self._source, self.job_end = os.openpty() if self._terminal else os.pipe()
        if self._terminal:
            modes = termios.tcgetattr(self.job_end)
            modes[1] &= ~termios.OPOST  # the real terminal translates newlines; twice would add carriage returns
            termios.tcsetattr(self.job_end, termios.TCSANOW, modes)
            self.resize()
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        os.close(self.job_end)
        self._thread.start()

    def resize(self) -> None:
        if self._terminal and self._target is not None:
            with suppress(OSError):
                size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def finish(self) -> None:
        self._thread.join()

    def _copy(self) -> None:
        # A terminal reports its end as EIO. If our own reader has gone, closing passes the broken pipe on to the job.
        with suppress(OSError):
            while data := os.read(self._source, 1 << 16):
                self._log.add(data)
                if self._target is not None:
                    _write_all(self._target, data)
        os.close(self._source)


def relays(log: Log, echo: bool) -> list[Relay]:
    """Standard output first and standard error last. One relay serves both if they lead to the same place."""
    if not echo:
        return [Relay(log, None)]
    return [Relay(log, 1)] if os.path.sameopenfile(1, 2) else [Relay(log, 1), Relay(log, 2)]


def _write_all(target: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(target, data) :]
        except BlockingIOError:
            time.sleep(0.01)
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            return  # a full disk or a closed terminal loses the output, not the job
