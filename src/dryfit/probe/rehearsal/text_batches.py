"""A loop that tokenizes its batches itself. Only its steps show its rows, so it gets a whole epoch if time allows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import SimpleNamespace
from typing import Any

from ..observe.numbers import own_numbers
from ..observe.rows import RowWriter
from .plan import current
from .progress import seen

_MOST_WAITING = 3  # batches that a loop may load ahead; with more, its loss shows no rows

# `total` is the epoch's records, and 0 once the rows cannot be matched with them.
_state = SimpleNamespace(total=None, is_followed=False)
_waiting: deque[list[int]] = deque()  # the numbers of the records whose rows are still to come


def may_follow(loader: Any) -> bool:
    is_first = _state.total is None and not seen.backwards and not seen.in_trainer
    return is_first and current().ranks == 1 and loader.batch_sampler is not None


def is_followed() -> bool:
    return bool(_state.is_followed)


def numbered(loader: Any) -> Iterator[Any]:
    """The loader's batches, with the numbers of their records kept for `write`."""
    number_of, batches = own_numbers(loader.dataset), list(islice(loader.batch_sampler, len(loader.dataset)))
    _state.total, seen.spare_steps, seen.spare_seconds = sum(map(len, batches)), len(batches), current().data_seconds
    try:
        for indices in batches:
            _waiting.append([number_of(int(index)) for index in indices])
            _state.is_followed = len(_waiting) <= _MOST_WAITING and bool(_state.total)
            yield loader.collate_fn([loader.dataset[index] for index in indices])
    finally:
        _state.is_followed, seen.spare_steps, seen.spare_seconds = False, 0, 0


def write(writer: RowWriter, batch: dict[str, Any]) -> None:
    """Write the rows of one step, under their records' numbers if those are known."""
    if _waiting and len(_waiting[0]) == len(batch["input_ids"]):
        writer.add(batch, _waiting.popleft())
    elif not writer.facts.get("numbered"):  # otherwise it is a later epoch, which has no new records
        _state.total = 0
        _waiting.clear()
        writer.add(batch)
    writer.finish(_state.total or None, writer.count == _state.total)
