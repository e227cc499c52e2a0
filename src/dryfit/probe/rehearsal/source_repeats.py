"""Counts the repeated texts in the job's Arrow dataset. Packed blocks and an endless stream do not show them."""

from __future__ import annotations

import re
import weakref
from collections import deque
from typing import Any, Callable, NamedTuple

from ..observe.sources import text_columns
from .notes import around

_FEWEST, _MOST = 50, 200_000  # records
_SHORTEST = 64  # characters; blank lines and headings repeat in any corpus
_DESCRIBES = re.compile(r"(?i)(^|_)(id|uu?id|url|hash|sha|hexsha|path|name|date|timestamp)s?($|_)")

_made: deque[Callable[[], Any]] = deque(maxlen=6)


class Repeats(NamedTuple):
    total: int
    distinct: int


def watch(module: Any) -> None:
    @around(module.Dataset, "__init__")
    def made(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if len(self) >= _FEWEST and text_columns(self):
            # Holding a file's dataset costs no memory.
            _made.append((lambda: self) if self.cache_files else weakref.ref(self))


def count() -> Repeats | None:
    """Those of the last dataset that still has most of the texts: a script may split its data, or remove the copies."""
    counts = [_repeats(dataset) for dataset in (each() for each in _made) if dataset is not None]
    most = max((each.distinct for each in counts), default=0)
    return next((each for each in reversed(counts) if 2 * each.distinct > most), None)


def _repeats(dataset: Any) -> Repeats:
    names = [name for name in text_columns(dataset) if not _DESCRIBES.search(name)]
    # Records that are alike in these columns may differ in a conversation.
    if not names or any(kind.num_fields for kind in dataset.data.schema.types):
        return Repeats(0, 0)
    hashes: list[int] = []
    table = dataset.with_format("arrow", names)
    for start in range(0, min(len(dataset), _MOST), 1000):
        rows = zip(*table[start : start + 1000].select(names).to_pydict().values())
        hashes += (hash(row) for row in rows if sum(map(len, filter(None, row))) >= _SHORTEST)
    return Repeats(len(hashes), len(set(hashes)))
