"""Spreads shards over an existing Ray cluster, whose nodes have dryfit and see the data at the same paths."""

from __future__ import annotations

import logging
import os
import pickle
import re
import socket
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, redirect_stdout
from functools import lru_cache
from typing import Any

from dryfit.core.errors import Unreadable, UsageError
from dryfit.core.text import Text
from dryfit.readers.scan.result import Scan
from dryfit.readers.scan.shard import Shard, Task, scan_shard
from dryfit.readers.tokenizer.vocabulary.fast import in_bulk

SHARD_BYTES = 16 << 20
_RETRIES = 5  # of a shard whose worker died
_CONNECT_SECONDS = 10
_HOST_AND_PORT = re.compile(r"(?:ray://)?(.+):([0-9]+)")
_QUEUED = 3  # shards for each core


def scan_shards(task: Task, shards: Iterable[Shard], address: str) -> Iterator[tuple[Shard, Scan]]:
    """Each shard with its scan, in order."""
    with ExitStack() as stack:
        ray = _connect(address, stack)
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES, scheduling_strategy="SPREAD")(_scan_there)
        shared = ray.put(pickle.dumps(task))
        window = _QUEUED * max(int(ray.cluster_resources().get("CPU", 1)), 1)
        pending: deque[tuple[Shard, Any]] = deque()
        for shard in shards:
            pending.append((shard, remote.remote(shared, shard)))
            if len(pending) >= window:
                yield _collect(ray, *pending.popleft())
        while pending:
            yield _collect(ray, *pending.popleft())


def _connect(address: str, stack: ExitStack) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError as error:
        message = Text("--ray needs Ray: install dryfit[ray]")
        raise UsageError(message) from error
    if not ray.is_initialized():
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its notices, and the report goes there
        try:
            if place := _HOST_AND_PORT.fullmatch(address):  # Ray would try a wrong address for minutes
                socket.create_connection((place[1].strip("[]"), int(place[2])), _CONNECT_SECONDS).close()
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, OverflowError, RuntimeError) as error:
            message = Text("cannot join the Ray cluster at {address}: {error}", address=address, error=error)
            raise UsageError(message) from error
        stack.callback(ray.shutdown)
    return ray


def _collect(ray: Any, shard: Shard, reference: Any) -> tuple[Shard, Scan]:
    try:
        result = ray.get(reference)
    except ray.exceptions.RayError as error:
        said = str(error).strip().splitlines()[-1]
        message = Text("the Ray cluster could not scan {path}: {said}", path=shard.file.path, said=said)
        raise Unreadable(message) from error
    if isinstance(result, Unreadable):
        raise result
    return shard, result


@lru_cache(maxsize=1)
def _load(task: bytes) -> Task:
    """A worker loads the tokenizer once, not for each shard."""
    return pickle.loads(task)  # type: ignore[no-any-return]


def _scan_there(task: bytes, shard: Shard) -> Scan | Unreadable:
    path = shard.file.path
    if shard.loaded is None and not path.exists():
        return Unreadable(Text("a node of the Ray cluster does not see {path}", path=path))
    try:
        with in_bulk():
            return scan_shard(_load(task), shard)
    except Unreadable as error:
        return error
