"""Renders a template once for each shape of conversation, with holes where the messages' texts go.

Most templates only copy or trim a message's text. While the holes go through the template, every use of one is watched.
If it is searched for a tag, the frame serves only texts without that; after any other use there is no frame. A tool and
a call's arguments are holes too, which may only be written as JSON.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from dryfit.readers.tokenizer.template_sandbox import Sandbox, filtered

_EDGE = "\ufdd2"  # Unicode reserves it for a program's internal use
# Quoting a whole message, as `tojson` does, doubles the backslash and so spoils the hole.
_HOLE = re.compile(rf"{_EDGE}([0-9]+)\\{_EDGE}")
_BLIND = {"string", "none", "defined", "undefined", "mapping", "iterable", "sequence", "number", "default", "safe"}
_STRIPS = {"trim": "strip", "strip": "strip", "lstrip": "lstrip", "rstrip": "rstrip"}
_SEARCHES = {"eq", "ne", "in", "notin", "startswith", "endswith", "split", "rsplit", "replace", "count", "find"}


@dataclass
class TemplateFrame:
    """Holes are numbered: first the conversation's texts, then the result of each of `changes`."""

    texts: int
    pieces: list[str] = field(default_factory=list)  # the template's own text, with a hole between each two
    order: list[int] = field(default_factory=list)
    changes: list[tuple[int, Callable[[Any], str]]] = field(default_factory=list)  # a hole, trimmed or as JSON
    only_trims: bool = True  # white space
    searched: set[str] = field(default_factory=set)
    tight: set[int] = field(default_factory=set)  # holes at the edge of a longer text that is trimmed

    def changed(self, number: int, change: Callable[[Any], str]) -> str:
        self.changes.append((number, change))
        return _hole(self.texts + len(self.changes) - 1)

    def fill(self, texts: list[Any]) -> str | None:
        """None if the template would treat these texts in another way."""
        if self.changes:
            texts = texts.copy()
            for number, change in self.changes:
                try:
                    texts.append(change(texts[number]))
                except (TypeError, ValueError):  # it cannot be written as JSON
                    return None
                if not texts[-1]:
                    return None
        for sought in self.searched:
            initial = sought[0]  # one character is found many times faster
            for text in texts:
                if initial in text and sought in text:
                    return None
        for number in self.tight:
            if texts[number] != texts[number].strip():
                return None
        pieces = self.pieces.copy()
        pieces[1::2] = map(texts.__getitem__, self.order)
        return "".join(pieces)


def _hole(number: int) -> str:
    return f"{_EDGE}{number}\\{_EDGE}"


def stand_ins(texts: Sequence[object]) -> Iterator[Any]:
    return (_hole(number) if isinstance(text, str) else _ObjectHole(number) for number, text in enumerate(texts))


class _Examined(Exception):
    """The output depends on the text in some other way."""


class _ObjectHole(dict[str, Any]):
    """Stands for an object that is not empty. Whatever would look inside raises, and so does JSON of what holds it."""

    def __init__(self, number: int) -> None:
        super().__init__(number=range(number))

    def __bool__(self) -> bool:
        return True

    def _refuse(self, *_: object) -> Any:
        raise _Examined

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__(name) if name == "__class__" else _ObjectHole._refuse(self)

    __getitem__ = __iter__ = __reversed__ = __len__ = __contains__ = __repr__ = __eq__ = __ne__ = _refuse


class FrameMaker:
    def __init__(self, source: str, filters: Mapping[str, Callable[..., Any]], functions: Mapping[str, Any]) -> None:
        own: dict[str, Any] = {"_watch": self._watch, "tojson": partial(self._json, filters["tojson"])}
        self._sandbox = Sandbox(source, {**filters, **own}, functions, _Watched())
        self._frame = TemplateFrame(0)

    def frame(self, holed: Sequence[dict[str, Any]], holes: int, variables: Mapping[str, Any]) -> TemplateFrame | None:
        frame = self._frame = TemplateFrame(holes)
        try:
            frame.pieces = _HOLE.split(self._sandbox.render({**variables, "messages": holed}))
        except Exception:  # whatever it is, each conversation then goes through the template itself
            return None
        frame.order = list(map(int, frame.pieces[1::2]))
        return frame if max(frame.order, default=0) < frame.texts + len(frame.changes) else None

    def _json(self, write: Callable[..., str], value: Any, *arguments: Any, **named: Any) -> str:
        if type(value) is _ObjectHole:
            number = len(dict.__getitem__(value, "number"))
        elif isinstance(value, str) and _EDGE in value:
            if not (alone := _HOLE.fullmatch(value)):
                raise _Examined
            number = int(alone[1])
        else:
            text = write(value, *arguments, **named)
            if _EDGE in text or "\\ufdd2" in text:
                raise _Examined
            return text
        self._frame.only_trims = False
        change = (lambda real: write(real, *arguments, **named)) if arguments or named else write
        return self._frame.changed(number, change)

    def _watch(self, value: Any, operation: str, *arguments: Any) -> Any:
        holes = [operand for operand in (value, *arguments) if isinstance(operand, str) and _EDGE in operand]
        if not holes or operation in _BLIND or (operation == "tojson" and holes == [value]):
            return value
        if len(holes) > 1:
            raise _Examined
        is_subject = holes[0] is value
        other = next(iter(arguments), None) if is_subject else value
        if operation in _STRIPS and is_subject:
            return self._stripped(value, _STRIPS[operation], other)
        is_within_other = operation in ("in", "notin") and is_subject and isinstance(other, str)
        if operation not in _SEARCHES or other is None or is_within_other:
            raise _Examined
        for sought in other if isinstance(other, list | tuple | dict) else [other]:
            if isinstance(sought, str) and sought:
                self._frame.searched.add(sought.strip() or sought)
        return value

    def _stripped(self, value: str, strip: str, characters: str | None) -> str:
        frame = self._frame
        if alone := _HOLE.fullmatch(value):
            frame.only_trims &= not (characters or "").strip()
            return frame.changed(int(alone[1]), methodcaller(strip, characters))
        if (characters or "").strip():
            raise _Examined
        pieces = _HOLE.split(value.strip())
        frame.tight.update(int(number) for edge, number in (pieces[:2], pieces[:-3:-1]) if not edge)
        return value


class _Watched(NodeTransformer):
    """Passes whatever a template compares, filters, tests, indexes or calls a method on through `_watch`."""

    def generic_visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        if _asks_if_empty(node):  # a hole never is
            node.expr.node = self.visit(node.expr.node)
            return node
        node = super().generic_visit(node)
        if isinstance(node, nodes.Compare):
            operation = node.ops[0].op if len(node.ops) == 1 else "chain"
            node.expr = _watching(node.expr, operation, *(operand.expr for operand in node.ops))
        elif isinstance(node, nodes.Filter | nodes.Test) and node.node is not None:
            node.node = _watching(node.node, node.name, *node.args)
        elif isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
            node.node.node = _watching(node.node.node, node.node.attr, *node.args)
        elif isinstance(node, nodes.Getitem):
            node.node = _watching(node.node, "index", *([] if isinstance(node.arg, nodes.Slice) else [node.arg]))
        elif isinstance(node, nodes.For):
            node.iter = _watching(node.iter, "loop")
        elif isinstance(node, nodes.FilterBlock) or (isinstance(node, nodes.AssignBlock) and node.filter):
            node.body.append(nodes.ExprStmt(_watching(nodes.Const(_EDGE), "block")))
        return node


def _asks_if_empty(node: Any) -> bool:
    """Such as `content | length > 0`."""
    is_length = isinstance(node, nodes.Compare) and isinstance(node.expr, nodes.Filter) and node.expr.name == "length"
    return is_length and [operand.expr for operand in node.ops] == [nodes.Const(0)]


def _watching(node: Any, operation: str, *arguments: Any) -> nodes.Filter:
    return filtered(node, "_watch", nodes.Const(operation), *map(deepcopy, arguments))
