"""`show`: one record as the model will see it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dryfit.commands.loading.load import load
from dryfit.core.encoding import Encoded, Row, length
from dryfit.core.errors import Unreadable, UsageError
from dryfit.core.job import DataSpec
from dryfit.core.options import JobSource, Options
from dryfit.core.report import Lengths
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.scan import Place
from dryfit.readers.scan.shard import unusable
from dryfit.readers.scan.sharding import data_files
from dryfit.rules.data.lengths import histogram

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Stretch:
    mark: str  # "masked", "trained", "cut-masked" or "cut-trained"
    text: str
    ids: tuple[int, ...]


@dataclass(frozen=True)
class ShownRow:
    side: str
    tokens: int  # that are not cut
    dropped: bool
    parts: tuple[Stretch, ...]
    trained_padding: int  # positions that the attention mask hides, and that have a label
    truncated: bool  # it was cut before dryfit saw it


@dataclass(frozen=True, kw_only=True)
class Shown:
    file: str
    record: int  # within `file`
    rows: tuple[ShownRow, ...]
    rejections: tuple[str, ...]
    margin: float
    lengths: Lengths | None


def show(job: JobSource, record: int = 1, *, rehearse: bool = False, **options: Any) -> Shown:
    """One record as the model will see it. `record` counts from 1, through the job's datasets in order.

    With `rehearse`, the job's own code makes the rows, confined as in `dryfit rehearse`.
    """
    if rehearse:
        return _rehearsed(job, record, Options(**options, runs_here=True))
    contexts = (loaded.context for loaded in load(job, Options(**options)).jobs)
    context = next((context for context in contexts if any(spec.encoder for spec in context.job.data)), None)
    if context is None:
        raise UsageError(
            Text(
                "dryfit finds no records in this job, or cannot tell how they are encoded; `dryfit check` says why, "
                "and --rehearse takes them from the running job"
            )
        )
    try:
        return _show(context, record)
    except Unreadable as error:
        raise UsageError(error.message) from error


def _rehearsed(job: JobSource, number: int, options: Options) -> Shown:
    from dryfit.commands.loading.target import target_of
    from dryfit.commands.rehearse import run_once
    from dryfit.runtime.observed.job import observed_context
    from dryfit.runtime.observed.rows import datasets, line_of, record_number
    from dryfit.runtime.rehearsal.launch_plan import CannotRehearse

    try:
        result = run_once(job, options)
    except CannotRehearse as refusal:
        raise UsageError(Text("could not rehearse: {reason}", reason=refusal.reason)) from refusal
    folder, command = result.observation, result.launch.command
    if not (found := datasets(folder)):
        raise UsageError(Text("the rehearsal saw no rows; `dryfit rehearse` says why"))
    context = observed_context(folder, command, target_of(command, options), result.launch.job)
    # The datasets are counted one after the other, unless they are parts of one and keep its numbers.
    for is_counted_on in (True, False):
        passed = lines = 0
        for data in found:
            if line := line_of(data.file, number - passed):
                return replace(_show(context, lines + line), file=data.spec.source.name, record=number - passed)
            passed += max(data.total or 0, record_number(data.file, data.records)) * is_counted_on
            lines += data.records
    raise UsageError(
        Text("the rehearsal did not see record {number}; it saw {count:record(s)}", number=number, count=lines)
    )


def _show(context: Context, number: int) -> Shown:
    spec, place, record = _find(context, number)
    fault, tokenizer = unusable(record), context.tokenizer
    encoded = spec.encoder.encode([record], tokenizer) if spec.encoder and not fault else Encoded()
    reasons = (fault.reason,) if fault else tuple(rejection.reason for rejection in encoded.rejections)
    if not encoded.rows and not reasons and isinstance(context.opened_tokenizer, Unreadable):
        raise context.opened_tokenizer
    return Shown(
        file=str(place.file).removeprefix(f"{Path.cwd()}{os.sep}"),
        record=place.record,
        rows=tuple(_row(row, tokenizer) for row in encoded.rows),
        rejections=reasons,
        margin=spec.encoder.margin if spec.encoder else 0.0,
        lengths=next(histogram(context), None),
    )


def _find(context: Context, number: int) -> tuple[DataSpec, Place, Any]:
    passed = 0
    for spec in context.job.data:
        for file in data_files(spec, context.hub_files(spec).paths):
            before = passed
            for batch, _ in file.batches():
                if passed < number <= passed + len(batch.records):
                    return spec, Place(file.path, number - before), batch.records[number - passed - 1]
                passed += len(batch.records)
    raise UsageError(
        Text(
            "there is no record {number}: the data has {passed:record(s)}, counted from 1", number=number, passed=passed
        )
    )


def _row(row: Row, tokenizer: Tokenizer | None) -> ShownRow:
    parts = []
    for mark, run in groupby((part for part in row.parts if part[0]), key=lambda part: part[1]):
        ids = tuple(token for tokens, _ in run for token in tokens)
        parts.append(Stretch(mark.name.lower().replace("_", "-"), _text(ids, tokenizer), ids))
    return ShownRow(row.side, length(row.parts), row.dropped, tuple(parts), row.trained_padding, row.truncated)


def _text(ids: tuple[int, ...], tokenizer: Tokenizer | None) -> str:
    """The ids as text. One that the tokenizer lacks is shown as its number."""
    known = tokenizer.widest if tokenizer else None
    runs = groupby(ids, key=lambda token: known is not None and 0 <= token < known.size)
    return "".join(
        known.decode(run) if known and is_known else "".join(f"⟨{t}⟩" for t in run) for is_known, run in runs
    )
