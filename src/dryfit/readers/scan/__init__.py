"""Reads every record of a dataset, encodes it as the job's framework would, and counts what the rules ask about."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dryfit.core.job import DataSpec
from dryfit.readers.data.records import DataFile
from dryfit.readers.scan.result import Fault, Place, Scan, Tally
from dryfit.readers.scan.shard import Shard, Task, scan_shard
from dryfit.readers.scan.sharding import data_files, shards

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

__all__ = ["Fault", "Place", "Scan", "Tally", "scan"]

_BULK_BYTES = 4 << 20  # less is scanned before the faster ways are set up
_WORTH_STORING = 2 << 20
_FEW_RECORDS = 2000
_COMPRESSION = 4  # about what gzip and Parquet reach on text


def scan(
    spec: DataSpec,
    tokenizer: Tokenizer | None,
    *,
    from_hub: Sequence[Path] = (),
    id_limit: int | None = None,
    image_id: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    ray: str | None = None,
) -> Scan:
    """`id_limit` is the number of rows in the embedding. `from_hub` are the files of `spec.hub_id`.

    Raises `Unreadable`.
    """
    files = data_files(spec, from_hub)
    task = Task(spec.encoder, tokenizer, id_limit, finds_columns=spec.reader == "datasets", image_id=image_id)

    def read(first: int | None) -> Scan:
        is_whole = first == spec.first
        return _read(task, files, first, progress if is_whole else None, ray if is_whole else None)

    if spec.temporary or _work(files) < _WORTH_STORING:
        whole = read(spec.first)
    else:
        from dryfit.readers.scan.stored import stored_scan

        whole = stored_scan(task, files, spec.first, read)
    if whole.records == spec.first and spec.reader == "datasets":  # it loads every record before it takes the first
        everything = replace(spec, first=None, encoder=None)
        loaded = scan(everything, None, from_hub=from_hub, progress=progress, ray=ray)
        whole = replace(whole, faults=whole.faults | loaded.faults, quirks=loaded.quirks, columns=loaded.columns)
    return whole


def _read(
    task: Task,
    files: Sequence[DataFile],
    first: int | None,
    progress: Callable[[int, int], None] | None,
    ray: str | None,
) -> Scan:
    whole = Scan()
    done, total = 0, sum(file.size for file in files)
    current, before = None, 0
    for shard, part in _scan_shards(task, files, first, ray):
        if shard.file is not current:
            current, before = shard.file, 0
        whole.extend(part, before)
        before += part.records
        done += shard.size
        if progress and done < total:
            progress(done, total)
    if progress:
        progress(total, total)
    return whole


def _work(files: Sequence[DataFile]) -> int:
    """About how many bytes of text the files hold."""
    return sum(file.size * (_COMPRESSION if file.compressed or file.layout == "parquet" else 1) for file in files)


def _scan_shards(
    task: Task, files: Sequence[DataFile], first: int | None, ray: str | None
) -> Iterator[tuple[Shard, Scan]]:
    if ray:
        from dryfit.readers.scan import cluster

        return cluster.scan_shards(task, shards(files, first, cluster.SHARD_BYTES), ray)
    work = _work(files)
    if work < _BULK_BYTES or (first is not None and first < _FEW_RECORDS):
        return ((shard, scan_shard(task, shard)) for shard in shards(files, first))
    from dryfit.readers.scan import processes

    return processes.scan_shards(task, shards(files, first), processes.worth_starting(work))
