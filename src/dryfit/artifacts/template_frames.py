"""Renders a template once for each shape of conversation, with holes where the messages' texts go.

Most templates only copy a message's text. While the holes go through the template, every use of one is watched. If the
template searches one for `</think>`, the frame serves only texts without it; if it does anything else, there is none.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from dryfit.artifacts.template_sandbox import Sandbox, filtered

_EDGE = "\ufdd2"  # Unicode reserves it for a program's internal use
# Quoting a whole message, as `tojson` does, doubles the backslash and so spoils the hole.
_HOLE = re.compile(rf"{_EDGE}([0-9]+)\\{_EDGE}")
_BLIND = {"string", "none", "defined", "undefined", "mapping", "iterable", "sequence", "number", "default", "safe"}
_STRIPS = {"trim", "strip", "lstrip", "rstrip"}
_SEARCHES = {"eq", "ne", "in", "notin", "startswith", "endswith", "split", "rsplit", "replace", "count", "find"}


class Frame(NamedTuple):
    pieces: list[str]  # the template's own text, with a place for a message's between each two
    order: list[int]  # which message's
    searched: tuple[str, ...]

    def fill(self, texts: Sequence[str]) -> str | None:
        """None if a text holds something that the template looks for."""
        for sought in self.searched:
            for text in texts:
                if sought in text:
                    return None
        pieces = self.pieces.copy()
        pieces[1::2] = [texts[index] for index in self.order]
        return "".join(pieces)


class _Examined(Exception):
    """The output depends on the text in some other way."""


class FrameMaker:
    def __init__(self, source: str, filters: Mapping[str, Callable[..., Any]], functions: Mapping[str, Any]) -> None:
        self._sandbox = Sandbox(source, {**filters, "_watch": self._watch}, functions, _Watched())
        self._searched: set[str] = set()

    def frame(self, messages: Sequence[dict[str, Any]], variables: Mapping[str, Any]) -> Frame | None:
        """The spaces around each text stay as they are, so trimming needs no watching."""
        holed = [
            {**message, "content": message["content"].replace(text, f"{_EDGE}{index}\\{_EDGE}", 1)}
            if (text := message["content"].strip())
            else message
            for index, message in enumerate(messages)
        ]
        self._searched = set()
        try:
            pieces = _HOLE.split(self._sandbox.render({**variables, "messages": holed}))
        except Exception:  # whatever it is, each conversation then goes through the template itself
            return None
        order = list(map(int, pieces[1::2]))
        return Frame(pieces, order, tuple(self._searched)) if max(order, default=0) < len(messages) else None

    def _watch(self, value: Any, operation: str, *arguments: Any) -> Any:
        holes = [operand for operand in (value, *arguments) if isinstance(operand, str) and _EDGE in operand]
        if not holes or operation in _BLIND:
            return value
        other = (arguments[0] if arguments else None) if holes[0] is value else value
        if len(holes) == 1 and operation in _STRIPS and holes[0] is value and not (other or "").strip():
            return value
        is_within_other = operation in ("in", "notin") and holes[0] is value and isinstance(other, str)
        if len(holes) > 1 or operation not in _SEARCHES or other is None or is_within_other:
            raise _Examined
        for sought in other if isinstance(other, list | tuple | dict) else [other]:
            if isinstance(sought, str) and sought:
                self._searched.add(sought.strip() or sought)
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
