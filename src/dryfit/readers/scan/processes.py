"""Spreads shards over this machine's cores.

A process with one thread is forked, so that its workers start with the tokenizer loaded. Forking is unsafe beside other
threads, as in a notebook, so there the workers are fresh interpreters that import only dryfit: multiprocessing would
run the caller's script again. This process scans too, so nothing waits for a worker to start, or is lost when one dies.
"""

from __future__ import annotations

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from dryfit.readers.scan.result import Scan
from dryfit.readers.scan.shard import Shard, Task, scan_shard
from dryfit.readers.tokenizer.vocabulary.fast import in_bulk

MAX_PROCESSES = 16
_BYTES_PER_FORK, _BYTES_PER_INTERPRETER = 2 << 20, 8 << 20  # less is scanned before the process is of use
_QUEUED = 2  # shards with each worker, so that it never waits for the next
_MAX_PENDING = 64
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, MAX_PROCESSES)


def worth_starting(work: int) -> int:
    """How many processes to scan so many bytes with, this one included."""
    return max(1, min(cores(), work // (_BYTES_PER_FORK if _has_one_thread() else _BYTES_PER_INTERPRETER)))


def scan_shards(task: Task, shards: Iterable[Shard], processes: int) -> Iterator[tuple[Shard, Scan]]:
    """Each shard with its scan, in order. `processes` counts this one."""
    pending: deque[tuple[Shard, Scan | Future[Scan | None]]] = deque()

    def finished(wait_until: int) -> Iterator[tuple[Shard, Scan]]:
        while pending and (len(pending) > wait_until or isinstance(head := pending[0][1], Scan) or head.done()):
            shard, result = pending.popleft()
            yield shard, result if isinstance(result, Scan) else result.result() or scan_shard(task, shard)

    with ExitStack() as stack:
        stack.enter_context(in_bulk())
        is_forked = _has_one_thread()
        children = [_fork(task) if is_forked else _spawn() for _ in range(processes - 1)]
        workers = [_Worker(child, None if is_forked else task) for child in children]  # only now, as they have threads
        for started in workers:
            stack.callback(started.close)
        for shard in shards:
            worker = next((worker for worker in workers if worker.has_room), None)
            pending.append((shard, worker.submit(shard) if worker else scan_shard(task, shard)))
            yield from finished(_MAX_PENDING)
        yield from finished(0)


class _Child(NamedTuple):
    requests: IO[bytes]
    answers: IO[bytes]
    kill: Callable[[], object]
    wait: Callable[[], object]


def _has_one_thread() -> bool:
    """Linux lists the threads of native libraries too."""
    threads = Path("/proc/self/task")
    return threads.is_dir() and len(list(threads.iterdir())) == 1


def _fork(task: Task) -> _Child:
    (asked, requests), (answers, answered) = _pipe(), _pipe()
    if pid := os.fork():
        asked.close()
        answered.close()
        return _Child(requests, answers, partial(os.kill, pid, signal.SIGKILL), partial(os.waitpid, pid, 0))
    try:
        gc.freeze()  # the parent's garbage is not this process's to finalize
        os.environ.update(_ONE_THREAD)
        requests.close()
        answers.close()
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        _answer(task, asked, answered)
    finally:
        os._exit(1)


def _pipe() -> tuple[IO[bytes], IO[bytes]]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def _spawn() -> _Child:
    process = subprocess.Popen(
        [sys.executable, "-I", "-c", _START, json.dumps([os.fspath(entry) for entry in sys.path])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, **_ONE_THREAD},
    )
    return _Child(cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout), process.kill, process.wait)


class _Worker:
    def __init__(self, child: _Child, task: Task | None) -> None:
        """`task` is None if the child has it already."""
        self._child = child
        self._sender, self._receiver = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._is_up = task is None
        self._queued: list[Future[Any]] = []
        if task:
            self.submit(task)

    @property
    def has_room(self) -> bool:
        self._queued = [future for future in self._queued if not future.done()]
        return self._is_up and len(self._queued) < _QUEUED

    def submit(self, work: Task | Shard) -> Future[Any]:
        """The answer is None if the worker failed. The work is then done here, where its error can be raised."""
        self._sender.submit(self._send, work)
        self._queued.append(answer := self._receiver.submit(self._receive))
        return answer

    def _send(self, work: Task | Shard) -> None:
        try:
            _write(work, self._child.requests)
        except Exception:  # a closed pipe, or anything that cannot be pickled
            self._child.kill()

    def _receive(self) -> Any:
        try:
            answer = pickle.load(self._child.answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            answer = None
        self._is_up = answer is not None
        return answer

    def close(self) -> None:
        child = self._child
        for end in (child.kill, self._sender.shutdown, self._receiver.shutdown, child.requests.close, child.wait):
            with suppress(OSError):  # a request may be left in the pipe
                end()
        child.answers.close()


def _write(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def serve() -> None:
    """What a fresh interpreter runs."""
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    with in_bulk():
        task: Task = pickle.load(requests)
        _write(not task.tokenizer or task.tokenizer.encode([""]), answers)  # ready, with its vocabulary loaded
        _answer(task, requests, answers)


def _answer(task: Task, requests: IO[bytes], answers: IO[bytes]) -> None:
    """A worker's main loop. Any error ends it."""
    while True:
        _write(scan_shard(task, pickle.load(requests)), answers)
