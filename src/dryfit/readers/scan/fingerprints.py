"""An 8-byte hash of each record's tokens, by which equal records are found. It is the same in every process."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeGuard

from xxhash import xxh3_64_intdigest

from dryfit.core.encoding import Mark, Part, Record, Row, kept_ids

MAX_RECORDS = 1_000_000  # of one dataset; later records are not compared
NONE = 0  # for a record that is not compared

_TAIL = 3  # a line break may follow the stop token
SHORTEST_TEXT = 16  # tokens; blank lines and headings repeat in any corpus
_MEDIA = ("image", "img", "video", "audio")  # in the name of a field
_WORTH_NUMPY = 50_000  # for fewer, importing it takes longer than a set does


class Fingerprints(dict[Path, "array[int]"]):
    """For each file, the hash of each record from its first."""

    @property
    def records(self) -> int:
        return sum(map(len, self.values()))

    def extend(self, later: Mapping[Path, array[int]], before: int) -> None:
        """Add hashes that follow `before` records of their file. A file that is listed twice counts once."""
        for file, hashes in later.items():
            gap, room = before - len(self.get(file, ())), MAX_RECORDS - self.records
            if 0 <= gap < room:  # a shard with no usable record leaves a gap
                self.setdefault(file, array("Q")).extend(array("Q", [NONE]) * gap + hashes[: room - gap])

    def add(
        self, file: Path, count: int, numbers: Sequence[int], records: Sequence[Record], rows: Sequence[Row]
    ) -> None:
        """Hash the rows of one batch. `numbers` are those of its records, and `count` were read in all."""
        hashes = self.setdefault(file, array("Q"))
        if (done := len(hashes)) >= MAX_RECORDS:
            return
        found = _hashes(rows, len(records))
        if media := _media_fields(records):
            # The same question about another image is another record.
            for index, record in enumerate(records):
                if found[index] and any(values := [record.get(name) for name in media]):
                    found[index] = xxh3_64_intdigest(ascii(values).encode(), found[index])
        if len(found) < count - done:  # some values were not records
            by_number = dict(zip(numbers, found, strict=True))
            found = [by_number.get(number, NONE) for number in range(done + 1, count + 1)]
        hashes.fromlist(found)


def whole_rows(rows: Sequence[Row], stops: Set[int]) -> list[Row]:
    """Of rows that came as ids, those that are not equal only because they were cut.

    A row that is trained whole needs no stop token: only all rows together show whether it has a limit's length.
    """
    return [
        row
        for row in rows
        if (stops and not row.truncated and (_is_one_text(row.parts) or not stops.isdisjoint(_tail(row.parts))))
        or _has_answer(row.parts)
    ]


def _is_one_text(parts: Sequence[Part]) -> bool:
    """The first token has no label where the labels were shifted."""
    if len(parts) == 2 and len(parts[0][0]) == 1:
        return parts[1][1] is Mark.TRAINED and len(parts[1][0]) >= SHORTEST_TEXT
    return len(parts) == 1 and parts[0][1] is Mark.TRAINED


def _has_answer(parts: Sequence[Part]) -> bool:
    """Whether a whole masked prompt and the start of its answer are there."""
    return any(
        before is Mark.MASKED and len(prompt) > 1 and mark is Mark.TRAINED and len(answer) >= SHORTEST_TEXT
        for (prompt, before), (answer, mark) in pairwise(parts)
    )


def _tail(parts: Sequence[Part]) -> Sequence[int]:
    if parts and parts[-1][1] <= Mark.TRAINED and len(parts[-1][0]) >= _TAIL:
        return parts[-1][0][-_TAIL:]
    return kept_ids([(ids[-_TAIL:], mark) for ids, mark in parts])[-_TAIL:]


def _media_fields(records: Sequence[Record]) -> list[str]:
    return sorted(name for name in set().union(*records) if any(kind in str(name).lower() for kind in _MEDIA))


def _hashes(rows: Sequence[Row], count: int) -> list[int]:
    """Tokens that the limit cuts count too, so that records are not equal for being cut. Keep this loop lean."""
    if rows and len(rows) == count and rows[0].parts and is_buffer(rows[0].parts[0][0]):
        # The usual large dataset: each record is one buffer of the tokenizer.
        views: list[Any] = [parts[0][0] for row in rows if len(parts := row.parts) == 1]
        if len(views) == count and min(map(len, views)) >= SHORTEST_TEXT:
            with suppress(TypeError):  # among observed rows, a later one may be a list
                return list(map(xxh3_64_intdigest, views))
    found = [NONE] * count
    for row in rows:
        parts = row.parts
        if len(parts) != 1:
            data: bytes | memoryview = packed(parts)
        elif len(ids := parts[0][0]) < SHORTEST_TEXT:
            continue
        else:
            data = ids if is_buffer(ids) else packed(parts)
        if data:
            found[row.record] = xxh3_64_intdigest(data, found[row.record])
    return found


def is_buffer(ids: Sequence[int]) -> TypeGuard[memoryview]:
    return type(ids) is memoryview and ids.itemsize == 8


def packed(parts: Sequence[Part]) -> bytes:
    """The ids as the tokenizer's own buffers hold them. Empty if one is negative: it stands for an unseen input."""
    try:
        return b"".join([ids if type(ids) is memoryview else struct.pack(f"{len(ids)}Q", *ids) for ids, _ in parts])
    except struct.error:
        return b""


def repeats(hashes: array[int], examples: int) -> tuple[int, list[int]]:
    """How many hashes equal an earlier one, and the indexes of the first of them."""
    if len(hashes) < _WORTH_NUMPY:
        later = list(_seen_before(hashes))
        return len(later), later[:examples]
    import numpy as np

    values = np.frombuffer(hashes, np.uint64)
    ordered = np.sort(values)
    if not ((ordered[1:] == ordered[:-1]) & (ordered[1:] != NONE)).any():
        return 0, []
    is_later = values != NONE
    is_later[np.unique(values, return_index=True)[1]] = False
    return int(is_later.sum()), [int(index) for index in np.flatnonzero(is_later)[:examples]]


def _seen_before(hashes: Sequence[int]) -> Iterator[int]:
    seen: set[int] = set()
    for index, value in enumerate(hashes):
        if value in seen:
            yield index
        elif value != NONE:
            seen.add(value)
