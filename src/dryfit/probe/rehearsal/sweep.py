"""Passes the whole dataset through the job's own sampler and collator, uncut and without the model."""

from __future__ import annotations

import copy
import gc
import random
import struct
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from .. import records, watcher
from ..observe.numbers import own_numbers
from ..observe.rows import RowWriter
from .data_errors import FIRST, raised, record_error
from .limits import Breach, Limits, breaches
from .notes import fail
from .plan import DATA_SECONDS, MOST_DATA_SECONDS, current
from .progress import seen
from .proofs import collator
from .shorten import named_tensors

REPLAYED = 64  # batches of a stream that are kept for the job, as it may not be possible to start it again
OWN_BATCHES = 256  # records that are always collated in the job's own batches
TOGETHER_TOKENS = 16_384  # in a batch that joins several of the job's
_MOST_SORTED = 1 << 21  # records, whose indices are then held in memory

# Their rows do not depend on the other rows of the batch, but for the amount of padding.
_MAY_GIVE_LISTS = ("DataCollatorForSeq2Seq", "DataCollatorWithPadding")
_ONLY_PAD = (*_MAY_GIVE_LISTS, "DataCollatorForLanguageModeling")
_WRAPPER = "RemoveColumnsCollator"
_ONLY_STACK = ("default_data_collator", "DefaultDataCollator", "default_collate")


class Sweep:
    """Writes the rows, and keeps the batches that the model could not take: those stop the job, or test its loop."""

    def __init__(self, limits: Limits, writer: RowWriter, is_fed: bool = True) -> None:
        self.limits = limits
        self.writer = writer
        self.is_fed = is_fed  # False for a dataset that the job has not asked for
        self.is_run = self.is_trained = False  # whether a hand-written loop ran its batches, and trained on them
        self.start = time.monotonic()
        self.rows = 0
        self.first: Any = None  # batch
        self.counts: Counter[str] = Counter()
        self.found: dict[str, tuple[Breach, list[int]]] = {}
        self.suspects: dict[str, Any] = {}  # by cause, the first batch that the model could not take as it is

    def is_over(self, share: float = 0.0) -> bool:
        """Whether to stop, with `share` of the dataset done. The default time stretches for one that it can finish."""
        watcher.beat()  # a long sweep is no stall
        if self.rows and not self.writer.count and not self.limits.ids:
            return True  # no language model, and no tokens
        spent, allowed = time.monotonic() - self.start, current().data_seconds
        return spent > allowed and not (allowed == DATA_SECONDS and spent < share * MOST_DATA_SECONDS)

    def breaches(self, batch: Any) -> list[Breach]:
        """The limits that a batch exceeds. A hand-written loop may load one extra token, for the labels."""
        found = breaches(named_tensors(batch), self.limits) if self.is_fed else ()
        spare = 0 if seen.in_trainer else 1
        return [each for each in found if each.cause != "position-out-of-range" or each.value > each.limit + spare]

    def suspect(self, batch: Any) -> list[Breach]:
        self.first = batch if self.first is None else self.first
        found = self.breaches(batch)
        for breach in found:
            self.suspects.setdefault(breach.cause, batch)
        return found

    def note(self, found: list[Breach], row: int) -> None:
        for breach in {breach.cause: breach for breach in reversed(found)}.values():
            self.counts[breach.cause] += 1
            first, rows = self.found.get(breach.cause, (breach, []))
            self.found[breach.cause] = (first if rows and rows[0] < row else breach), sorted([*rows, row])[:FIRST]

    def finish(self, total: int | None, whole: bool) -> None:
        self.writer.finish(total, whole)
        if self.writer.count or self.limits.ids:
            records.write("sweep", rows=self.rows, written=self.writer.count, seconds=time.monotonic() - self.start)
        for cause in ("token-id-out-of-range", "position-out-of-range", "label-out-of-range"):
            if cause in self.found:
                self._judge(*self.found[cause])

    def _judge(self, breach: Breach, rows: list[int]) -> None:
        """Fail under a Trainer, which feeds a batch as it is. A hand-written loop may cut it, so is given one."""
        facts = {**breach._asdict(), "count": self.counts[breach.cause], "records": rows}
        if breach.cause == "label-out-of-range" and breach.value < 0 and 2 * facts["count"] >= self.rows:
            self.suspects.pop(breach.cause, None)  # the ignore index of the job's own loss; the real steps will tell
        elif seen.in_trainer:
            self.writer.note(as_loaded=True)
            fail(**facts)
        else:
            records.write("suspect", **facts)


class IndexedSweep:
    """This rank's share of one epoch, in the job's own batches: a sampler may be what keeps their lengths equal."""

    def __init__(self, loader: Any, sweep: Sweep) -> None:
        import torch

        self.loader, self.sweep = loader, sweep
        self.batched = loader.batch_sampler is not None
        fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
        self.fetch = fetcher(loader.dataset, self.batched, loader.collate_fn, False).fetch
        self.number_of = own_numbers(loader.dataset)
        self.may_join = self.batched and _rows_are_independent(loader.collate_fn)
        self.may_sort = self.may_join and _order_is_free(loader)
        self.fetch_joined = fetcher(loader.dataset, True, _with_fast_tensors(loader.collate_fn), False).fetch

    def run(self) -> None:
        sweep, total = self.sweep, len(self.loader.dataset)
        ranks = max(1, current().ranks // current().group)
        for group in self._groups(total):
            if sweep.rows > total or sweep.is_over(sweep.rows * ranks / total):  # the sampler may be endless
                return sweep.finish(total, sweep.rows > total)
            if len(group) == 1 or not self._together(list(chain.from_iterable(group))):
                for each in group:
                    self._batch(each)
        self._left_over(total)
        return sweep.finish(total, True)

    def _groups(self, total: int) -> Iterator[list[list[Any]]]:
        """The batches, in groups that may be collated as one."""
        batches = (list(index) if self.batched else [index] for index in self._sampler())
        for indices in batches:
            if not (self.may_join and self.sweep.rows >= OWN_BATCHES and len(indices) > 1):
                yield [indices]
                continue
            more = TOGETHER_TOKENS // (len(indices) * self.sweep.writer.facts.get("width", 1 << 30))
            if more and self.may_sort:
                rest = islice(chain(indices, chain.from_iterable(batches)), total + 1 - self.sweep.rows)
                yield from _neighbours(sorted(rest), len(indices), more + 1)
                return
            yield [indices, *islice(batches, more)]

    def _sampler(self) -> Iterator[Any]:
        self.unseen = set(range(len(self.loader.dataset))) if self._drops_last() else set()
        for index in self.loader.batch_sampler if self.batched else self.loader.sampler:
            if self.unseen:
                self.unseen.difference_update(index)
            yield index

    def _drops_last(self) -> bool:
        sampler = self.loader.batch_sampler
        return bool(getattr(sampler, "drop_last", False)) and len(self.loader.dataset) < 1 << 20

    def _left_over(self, total: int) -> None:
        """The records of an incomplete last batch, which another epoch has in a full one."""
        size = getattr(self.loader.batch_sampler, "batch_size", None) or 0
        if 0 < len(self.unseen) < size <= total:
            self._batch([*self.unseen, *islice((n for n in range(total) if n not in self.unseen), size)][:size])

    def _numbers(self, indices: list[Any]) -> list[int]:
        done = self.sweep.rows
        return [
            self.number_of(int(index)) if hasattr(index, "__index__") else done + place + 1
            for place, index in enumerate(indices)
        ]

    def _fetch(self, indices: list[Any]) -> Any:
        return self.fetch(indices if self.batched else indices[0])

    def _together(self, indices: list[Any]) -> bool:
        """Collate several batches as one, which is faster. False if anything about it needs a closer look."""
        collects = gc.isenabled()
        gc.disable()  # it would walk each list of ids several times, and they hold no cycles
        try:
            return self._joined(indices)
        finally:
            if collects:
                gc.enable()

    def _joined(self, indices: list[Any]) -> bool:
        try:
            run = range(indices[0], indices[0] + len(indices)) if self.may_sort else ()
            batch = self.fetch_joined(run if list(run) == indices else indices)
        except Exception:
            self.may_join = False
            return False
        if self.sweep.breaches(batch) or not self.sweep.writer.add(batch, self._numbers(indices)):
            return False
        self.sweep.rows += len(indices)
        return True

    def _batch(self, indices: list[Any]) -> None:
        sweep, numbers = self.sweep, self._numbers(indices)
        try:
            batch = self._fetch(indices)
        except Exception as error:
            if sweep.is_fed or not seen.trainer:  # a loop that made the loader will come to it
                self._blame(error, indices, numbers)
            raise
        raised(collator.compare, self.loader, batch, indices, self._fetch)
        found = sweep.suspect(batch)
        is_written = sweep.writer.add(batch, numbers)
        if not is_written and len(indices) > 1 and (sweep.writer.count or not sweep.rows):
            for index, number in zip(indices, numbers):  # the collator joins its rows
                raised(lambda: sweep.writer.add(self._fetch([index]), [number]))  # noqa: B023
        if not sweep.rows and self.batched:
            raised(lambda: sweep.writer.made_of([self.loader.dataset[index] for index in indices], batch))
        sweep.rows += len(indices)
        alone = [sweep.breaches(self._fetch([each])) for each in indices] if found and len(indices) > 1 else []
        for number, own in zip(numbers, alone if any(alone) else [found]):
            sweep.note(own, number)

    def _blame(self, error: Exception, indices: list[Any], numbers: list[int]) -> None:
        dataset = self.loader.dataset
        for stage, action in (("dataset", dataset.__getitem__), ("collator", lambda index: self._fetch([index]))):
            errors = {number: raised(action, index) for index, number in zip(indices[:64], numbers)}
            alike = {number: own for number, own in sorted(errors.items()) if own and type(own) is type(error)}
            if alike:
                first, others_pass = next(iter(alike.values())), bool(self.sweep.rows) or not all(errors.values())
                return record_error(first, stage, list(alike), is_fed=self.sweep.is_fed, others_pass=others_pass)
        return record_error(error, "batch", numbers, _lengths(dataset, indices[:FIRST]), is_fed=self.sweep.is_fed)


def sweep_stream(batches: Iterator[Any], size: int | None, sweep: Sweep, total: int | None = None) -> Iterator[Any]:
    """Sweep a stream, and return batches for the job to continue with."""
    whole = True
    kept: list[Any] = []
    try:
        for batch in batches:
            sweep.note(sweep.suspect(batch), sweep.rows + 1)
            sweep.writer.add(batch, size=size)
            sweep.rows = sweep.writer.count or sweep.rows + (size or 1)
            if len(kept) < REPLAYED:
                kept.append(batch)
            if sweep.is_over():
                whole = False
                break
    except Exception as error:
        if sweep.is_fed and total is None:
            record_error(error, "stream", range(sweep.rows + 1, sweep.rows + 1 + (size or 1)))
        raise
    sweep.finish(total, whole)
    return chain(kept, batches)


def _neighbours(indices: list[Any], size: int, together: int) -> Iterator[list[list[Any]]]:
    """Groups of `together` batches of adjacent records. They are shuffled, because time may run out."""
    starts = list(range(0, len(indices), size * together))
    random.Random(0).shuffle(starts)
    for start in starts:
        end = min(start + size * together, len(indices))
        yield [indices[at : at + size] for at in range(start, end, size)]


def _order_is_free(loader: Any) -> bool:
    """Whether any records can share a batch, and adjacent ones are read faster: twice, from an Arrow table."""
    dataset, collator = loader.dataset, _unwrapped(loader.collate_fn)
    is_table = type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] != "custom"
    pads = type(collator).__name__ in _ONLY_PAD and getattr(collator, "padding", True) in (True, "longest")
    return is_table and pads and len(dataset) <= _MOST_SORTED


def _unwrapped(collator: Any) -> Any:
    return collator.data_collator if type(collator).__name__ == _WRAPPER else collator


def _with_fast_tensors(collator: Any) -> Any:
    """The collator, faster if it only pads: most of its time goes into making tensors of lists."""
    import torch

    if type(collator).__name__ == _WRAPPER:
        twin = copy.copy(collator)
        twin.data_collator = _with_fast_tensors(collator.data_collator)
        return twin
    if type(collator).__name__ not in _ONLY_PAD or getattr(collator, "return_tensors", None) != "pt":
        return collator
    twin = copy.copy(collator)
    twin.return_tensors = None if type(collator).__name__ in _MAY_GIVE_LISTS else "np"

    def collate(rows: Any) -> Any:
        if any(map(torch.is_tensor, rows[0].values() if isinstance(rows[0], Mapping) else rows[:1])):
            return collator(rows)
        return {key: value if value is None else _tensor(value) for key, value in twin(rows).items()}

    return collate


def _tensor(value: Any) -> Any:
    """`torch.as_tensor`, but several times as fast for rows of integers. It too raises for unequal lengths."""
    import numpy
    import torch

    if not (isinstance(value, list) and isinstance(value[0], list) and value[0] and type(value[0][0]) is int):
        return torch.as_tensor(value)
    pack = struct.Struct(f"{len(value[0])}q").pack
    packed = bytearray().join([pack(*row) for row in value])
    return torch.from_numpy(numpy.frombuffer(packed, numpy.int64).reshape(len(value), -1))


def _rows_are_independent(collator: Any) -> bool:
    collator = _unwrapped(collator)
    kind = collator if hasattr(collator, "__name__") else type(collator)
    is_library = kind.__module__ in ("transformers.data.data_collator", "torch.utils.data._utils.collate")
    return is_library and kind.__name__ in _ONLY_PAD + _ONLY_STACK


def _lengths(dataset: Any, indices: list[Any]) -> list[int]:
    try:
        return [len(dataset[index]["input_ids"]) for index in indices]
    except Exception:  # it holds no ids
        return []
