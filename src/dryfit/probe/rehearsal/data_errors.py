"""Finds the record on which the job's own data code raised, and the user's line."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from .. import frames, hooks, records
from ..observe.numbers import own_numbers
from . import loop_records
from .notes import around

FIRST = 5

_blamed: set[type] = set()


def record_error(
    error: BaseException,
    stage: str,
    numbers: Sequence[int],
    lengths: Sequence[int] = (),
    file: str | None = None,
    is_fed: bool = True,
    others_pass: bool = False,
) -> None:
    """`stage` is "map", "loop", "dataset", "collator", "stream", or "batch" if each record is fine alone."""
    _blamed.add(type(error))
    user = frames.call_site(reversed(list(traceback.walk_tb(error.__traceback__))))[1]
    facts = {
        "records": list(numbers[:FIRST]),
        "lengths": list(lengths[:FIRST]),
        "file": file,
        "others_pass": others_pass,
    }
    records.write(
        "data-failed" if is_fed else "data-would-fail", stage=stage, error=type(error).__name__, user=user, **facts
    )


def blame_loop() -> None:
    """Name the record of a loop that the process's last exception ended, unless a `map` or a loader has."""
    error = getattr(sys, "last_value", None)
    if error is None or type(error) in _blamed:
        return
    if found := hooks.attempt("the failed record", loop_records.find, error):
        record_error(error, "loop", [own_numbers(found.source)(found.at)], file=found.file, others_pass=found.at > 0)


def raised(action: Callable[..., Any], *args: Any) -> Exception | None:
    try:
        action(*args)
    except Exception as error:
        return error
    return None


def watch_map(module: Any) -> None:
    @around(module.Dataset, "map")
    def mapped(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except Exception as error:
            again = {**kwargs, "num_proc": None, "cache_file_name": None, "keep_in_memory": True}
            hooks.attempt("map", _find, self, error, lambda part: original(part, *args, **again))
            raise


def _find(dataset: Any, error: Exception, apply: Callable[[Any], Any]) -> None:
    """Halve the records that were being mapped until one is left that raises the same error alone."""
    first, last = _being_mapped(error) or (0, len(dataset))

    def alike(start: int, end: int) -> Exception | None:
        found = raised(apply, dataset.select(range(start, end)))
        return found if type(found) is type(error) else None

    while last - first > 1:
        middle = (first + last) // 2
        first, last = (first, middle) if alike(first, middle) else (middle, last)
    alone = alike(first, last) if last else None
    if alone:
        record_error(alone, "map", [own_numbers(dataset)(first)], others_pass=first > 0)


def _being_mapped(error: Exception) -> tuple[int, int] | None:
    """The range of the indices in the call that raised. None if that was in another process."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name.startswith("apply_function") and "indices" in frame.f_locals:
            indices = frame.f_locals["indices"]
            return (indices, indices + 1) if isinstance(indices, int) else (indices[0], indices[-1] + 1)
    return None
