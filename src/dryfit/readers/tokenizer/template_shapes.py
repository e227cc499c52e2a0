"""Takes a conversation apart into its texts and its shape, which is all the rest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise, repeat
from typing import Any, NamedTuple

Message = dict[str, Any]
Shape = tuple[Any, ...]  # for each message its role or its fields, and then the template's variables

REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_FIELDS = frozenset(("content", *REASONING, "tool_call_id", "name"))
_THINK, _THOUGHT = "<think>", "</think>"
_SWITCHES = frozenset((bool, int, type(None)))
_LONGEST_NAME = 32


class FieldPattern(NamedTuple):
    """A field that holds text, with `{}` for each segment of it."""

    pattern: str


class Nested(NamedTuple):
    """A list or an object, by the shapes of its parts."""

    keys: tuple[str, ...] | None
    parts: tuple[Any, ...]


_TEXT = FieldPattern("{}")
_OBJECT = FieldPattern("object")  # one that is not empty, and is listed among the texts


def take_apart(messages: Sequence[Message], variables: Mapping[str, Any]) -> tuple[Shape, list[Any]]:
    """Return a conversation's shape and texts. With media, the shape is empty."""
    shape: list[Any] = []
    texts: list[Any] = []
    for message in messages:
        if type(message) is not dict:
            return (), []
        role, content = message.get("role"), message.get("content", "")
        is_plain = len(message) == 2 and type(role) is type(content) is str and content
        if is_plain and ("<" not in content or _THOUGHT not in content):  # one character is found many times faster
            shape.append(role)
            texts.append(content)
        elif fields := _fields(message, texts):
            shape.append(fields)
        else:
            return (), []
    given = []
    for name, value in variables.items():
        if name == "tools" and type(value) is list and all(type(tool) is dict and tool for tool in value):
            texts += value
            value = Nested(None, (_OBJECT,) * len(value))
        elif type(value) is not bool and not _is_switch(value):
            return (), []
        given.append((name, value))
    return (*shape, tuple(given)), texts


def take_plain_apart(
    conversations: Sequence[Any], variables: Mapping[str, Any]
) -> Iterator[tuple[Shape, list[str]]] | None:
    """A whole batch, with the loops in C. None unless each message is a role and a text, and nothing else."""
    if set(map(type, conversations)) != {list} or not all(conversations):
        return None
    messages = list(chain.from_iterable(conversations))
    if set(map(type, messages)) != {dict} or set(map(len, messages)) != {2}:
        return None
    roles, texts = (list(map(dict.get, messages, repeat(key))) for key in ("role", "content"))
    if set(map(type, roles + texts)) != {str} or not all(texts):
        return None
    given, edges = tuple(variables.items()), accumulate(map(len, conversations), initial=0)
    return (((*roles[start:end], given), texts[start:end]) for start, end in pairwise(edges))  # type: ignore[misc]


def put_together(shape: Shape, texts: Iterator[Any]) -> tuple[list[Message], dict[str, Any]]:
    """The messages and the template's variables."""

    def filled(value: object) -> object:
        if isinstance(value, Nested):
            parts = list(map(filled, value.parts))
            return parts if value.keys is None else dict(zip(value.keys, parts, strict=True))
        if not isinstance(value, FieldPattern):
            return value
        if value is _OBJECT:
            return next(texts)
        return value.pattern.format(*[next(texts) for _ in range(value.pattern.count("{}"))])

    *messages, variables = (
        {"role": entry, "content": next(texts)} if isinstance(entry, str) else {k: filled(v) for k, v in entry}
        for entry in shape
    )
    return messages, variables


def _fields(message: Message, texts: list[Any]) -> tuple[tuple[str, object], ...]:
    fields = []
    for key, value in message.items():
        if type(value) is str and value and key in _TEXT_FIELDS:
            value = layout(value, texts)
        elif key == "tool_calls" and type(value) is list:
            if None in (calls := [_call(call, texts) for call in value]):
                return ()
            value = Nested(None, tuple(calls))
        elif not _is_switch(value):
            return ()
        fields.append((key, value))
    return tuple(fields)


def _call(call: object, texts: list[Any]) -> Nested | None:
    """The shape of a tool call, or of the function in it."""
    if type(call) is not dict:
        return None
    parts = []
    for key, value in call.items():
        if key == "function":
            if (value := _call(value, texts)) is None:
                return None
        elif value and key != "type" and (type(value) is str or (type(value) is dict and key == "arguments")):
            texts.append(value)
            value = _TEXT if type(value) is str else _OBJECT
        elif value == {}:
            value = Nested((), ())
        elif not _is_switch(value):
            return None
        parts.append(value)
    return Nested(tuple(call), tuple(parts))


def has_thoughts(texts: Iterable[str]) -> bool:
    return any([_THOUGHT in text for text in texts if "<" in text])  # noqa: C419 (a list is faster)


def layout(text: str, texts: list[str]) -> FieldPattern:
    """Templates cut a text at the tags around its reasoning, so the tags and their spaces belong to the shape.

    What lies between them is added to `texts`.
    """
    if "<" not in text or _THOUGHT not in text:
        texts.append(text)
        return _TEXT
    reasoning, closing, answer = text.partition(_THOUGHT)
    opening = _THINK if reasoning.startswith(_THINK) else ""
    return FieldPattern(opening + _spaces(reasoning.removeprefix(opening), texts) + closing + _spaces(answer, texts))


def _spaces(text: str, texts: list[str]) -> str:
    if not (core := text.strip()):
        return text
    texts.append(core)
    start = text.index(core[0])
    return f"{text[:start]}{{}}{text[start + len(core) :]}"


def _is_switch(value: object) -> bool:
    return type(value) in _SWITCHES or (type(value) is str and len(value) <= _LONGEST_NAME)
