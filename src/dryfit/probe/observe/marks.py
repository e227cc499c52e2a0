"""The other fields of a batch by which a loop may choose its labels: a role for each token, or each prompt's length.

A row's marks hold, by field, its number, or its roles as `value, count, value, count`. Under `EDGES` stand the columns
at which the row starts and ends without its padding. Which field a loop uses is learned from its first steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, groupby
from typing import Any, Dict, NamedTuple

from .sequences import IGNORED, ROLES, columns, fields

Marks = Dict[str, Any]

EDGES = "[edges]"
_MOST_FIELDS = 4


class LabelChoice(NamedTuple):
    """A way to choose labels: those whose role is one of `roles`, or else all from the column that `key` gives."""

    key: str
    shift: int  # columns by which the labels follow what the field says
    roles: Sequence[int] = ()
    origin: str = "row"  # from where a number counts: the start of the "row" or the "batch", or back from the "end"
    until: str = ""  # a field with the row's length

    def spans(self, marks: Marks) -> list[tuple[int, int]]:
        """The columns of the batch that have a label, as far as the row has tokens there."""
        start, end = marks[EDGES]
        if self.roles:
            found, at = [], self.shift
            runs = marks.get(self.key, (0, end))
            for role, count in zip(runs[::2], runs[1::2]):
                found += [(at, at + count)] * (role in self.roles)
                at += count
        else:
            number = marks.get(self.key, 0)
            first = {"row": start + number, "batch": number, "end": end - number}[self.origin]
            found = [(first + self.shift, start + marks.get(self.until, end))]
        return [(max(a, start), min(b, end)) for a, b in found if max(a, start) < min(b, end)]


def marks_of(batch: Any) -> list[Marks]:
    """Each row's marks. Empty if the batch has no such field, or if its own labels already mask a prompt."""
    named = fields(batch)
    found = columns(named)
    if found is None or named.keys() <= {*found} or not hasattr(named[found.ids], "shape"):
        return []
    count, width = named[found.ids].shape
    if found.loss or (found.labels and all(label == IGNORED for label in named[found.labels][0][:2])):
        return []
    others = ((key, _by_row(value, count, width)) for key, value in named.items() if key not in found)
    marked = [(key, rows) for key, rows in others if rows][:_MOST_FIELDS]
    if not marked:
        return []
    attention: Any = named.get(found.attention or found.mask)
    edges = map(_edges, attention.tolist()) if hasattr(attention, "tolist") else [[0, width]] * count
    return [{EDGES: own, **{key: rows[place] for key, rows in marked}} for place, own in enumerate(edges)]


def places(value: Any, count: int, width: int) -> list[int] | None:
    """The numbers in a field of a batch, if it has one for each of `count` rows that may be a place in that row."""
    if getattr(value, "shape", None) in ((count,), (count, 1)):
        value = value.reshape(-1).tolist()
    is_listed = isinstance(value, (list, tuple)) and len(value) == count
    return list(value) if is_listed and all(type(each) is int and 0 <= each <= width for each in value) else None


def _by_row(value: Any, count: int, width: int) -> list[Any] | None:
    if getattr(value, "shape", None) != (count, width):
        return places(value, count, width)
    if not (value.any() and ((value >= 0) & (value < ROLES) & (value == value * 1 // 1)).all()):
        return None
    return [[each for role, run in groupby(row) for each in (int(role), len(list(run)))] for row in value.tolist()]


def _edges(attention: Sequence[Any]) -> list[int]:
    flags = bytes(map(bool, attention))
    end = len(flags.rstrip(b"\0"))
    return [end - len(flags[:end].lstrip(b"\0")), end]


def choices(marks: Mapping[str, Any]) -> Iterator[LabelChoice]:
    """Every way to choose by the fields of one row, the simplest first."""
    numbers = [key for key, value in marks.items() if isinstance(value, int)]
    for key in (key for key in marks if key != EDGES and key not in numbers):
        for size in range(1, ROLES):
            yield from (
                LabelChoice(key, shift, roles) for shift in (0, 1) for roles in combinations(range(ROLES), size)
            )
    for until in ("", *numbers):
        for key in (key for key in numbers if key != until):
            for origin in ("row", "batch", "end"):
                yield from (LabelChoice(key, shift, (), origin, until) for shift in (0, 1, -1))


def explains(choice: LabelChoice, marks: Marks, kept: Mapping[int, bool]) -> bool:
    """Whether `choice` gives a label to exactly those of these columns that a loop `kept`."""
    spans = choice.spans(marks)
    return all(any(start <= column < end for start, end in spans) == is_kept for column, is_kept in kept.items())
