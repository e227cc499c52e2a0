"""Sorts a batch of plain records by their shape, which is all of a record but its texts.

The tags around a text's reasoning belong to the shape, so such a text counts as two.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise, repeat
from typing import Any, NamedTuple

from dryfit.core.encoding import Record
from dryfit.readers.tokenizer.template_shapes import has_thoughts, layout

_MESSAGE_KEYS = (("role", "content"), ("from", "value"))
_SCALARS = {bool, int, float, type(None)}


class RecordGroup(NamedTuple):
    """The records of one shape."""

    indexes: list[int]
    texts: list[Sequence[str]]  # for each place that holds a text, that of every record


class _TakenApart(NamedTuple):
    """One column. Each list has an entry for every record."""

    shapes: Sequence[Any]
    texts: Sequence[Sequence[str]]


def by_shape(records: Sequence[Record]) -> dict[Any, RecordGroup]:
    """Empty unless all records have the same columns, and these hold only texts, scalars and plain messages."""
    names = tuple(records[0])
    if not names or set(map(tuple, records)) != {names}:
        return {}
    columns = [column for name in names if (column := _column([record[name] for record in records]))]
    if len(columns) < len(names):
        return {}
    texts = columns[0].texts
    if len(columns) > 1:
        texts = list(map(list, map(chain.from_iterable, zip(*(column.texts for column in columns), strict=True))))
    places = defaultdict(list)
    for index, shape in enumerate(zip(*(column.shapes for column in columns), strict=True)):
        places[shape].append(index)
    return {
        (names, shape, patterns): group
        for shape, indexes in places.items()
        for patterns, group in _by_layout(indexes, list(map(texts.__getitem__, indexes)))
    }


def _by_layout(indexes: list[int], texts: list[Sequence[str]]) -> Iterator[tuple[Any, RecordGroup]]:
    """Sort records with the same fields by where their texts have the tags of a thought."""
    if not has_thoughts(chain.from_iterable(texts)):
        yield (), RecordGroup(indexes, list(zip(*texts, strict=True)))
        return
    found: dict[Any, dict[int, list[str]]] = defaultdict(dict)
    for index, own in zip(indexes, texts, strict=True):
        between: list[str] = []
        found[tuple([layout(text, between) for text in own])][index] = between
    for patterns, group in found.items():
        yield patterns, RecordGroup(list(group), list(zip(*group.values(), strict=True)))


def with_texts(record: Record, texts: Iterator[str]) -> Record:
    """A record that `by_shape` took, with other texts."""

    def filled(text: str) -> str:
        between: list[str] = []
        return layout(text, between).pattern.format(*islice(texts, len(between)))

    def replaced(value: Any) -> Any:
        if isinstance(value, dict):
            key = "content" if "content" in value else "value"
            return {**value, key: filled(value[key])}
        if isinstance(value, list):
            return list(map(replaced, value))
        return filled(value) if isinstance(value, str) and _is_text(value) else value

    return {name: replaced(value) for name, value in record.items()}


def _is_text(value: str) -> bool:
    """A column may hold JSON in a string, which an encoder takes apart."""
    return bool(value) and value.lstrip()[:1] not in "[{"


def _column(values: list[Any]) -> _TakenApart | None:
    kinds = set(map(type, values))
    if kinds == {list}:
        return _conversations(values)
    if kinds == {dict}:
        return _conversations([[value] for value in values], lambda roles: roles[0])
    if not kinds <= {str, *_SCALARS}:
        return None
    texts = [(value,) if type(value) is str and _is_text(value) else () for value in values]
    shapes = [
        None if text else value if type(value) is str else (type(value), bool(value))
        for value, text in zip(values, texts, strict=True)
    ]
    return _TakenApart(shapes, texts)


def _conversations(chats: list[list[Any]], shape_of: Any = tuple) -> _TakenApart | None:
    messages = list(chain.from_iterable(chats))
    if set(map(type, messages)) != {dict} or set(map(len, messages)) != {2}:
        return None
    keys = _MESSAGE_KEYS["role" not in messages[0]]
    texts: list[Any]
    roles, texts = (list(map(dict.get, messages, repeat(key))) for key in keys)
    if set(map(type, roles + texts)) != {str}:
        return None
    edges = list(pairwise(accumulate(map(len, chats), initial=0)))
    return _TakenApart([(keys, shape_of(roles[a:b])) for a, b in edges], [texts[a:b] for a, b in edges])
