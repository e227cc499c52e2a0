"""transformers' Jinja dialect, in a sandbox that also bounds a template's time and memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sized
from typing import Any

from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0  # of processor time, for one conversation
MAX_SIZE = 64 << 20  # characters or items in any one value
MAX_BITS = 1 << 12  # of a number
_TICKS_A_LOOK = 64  # reading this clock is a system call


class TooCostly(Exception):
    pass


def _bounded(value: Any) -> Any:
    if isinstance(value, str | list | tuple) and len(value) > MAX_SIZE:
        raise TooCostly
    if isinstance(value, int) and value.bit_length() > MAX_BITS:
        raise TooCostly
    return value


def _width(value: Any) -> Any:
    """Methods and filters such as `center` and `indent` allocate what their argument says."""
    if isinstance(value, int) and value > MAX_SIZE:
        raise TooCostly
    return value


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))

    def __init__(
        self,
        source: str,
        filters: Mapping[str, Callable[..., Any]],
        functions: Mapping[str, Any],
        rewrite: NodeTransformer | None = None,
    ) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=["jinja2.ext.loopcontrols"])
        self.filters.update(filters, _bounded=_bounded, _width=_width, _tick=self._tick)
        self.filters["attr"] = self.getattr  # before Jinja 3.1.6, its own filter led out of the sandbox
        self.globals.update(functions)
        del self.globals["lipsum"]
        self._deadline, self._ticks = 0.0, 0
        tree = rewrite.visit(self.parse(source)) if rewrite else self.parse(source)
        self._template = self.from_string(_Metered().visit(tree).set_lineno(1).set_environment(self))

    def render(self, variables: Mapping[str, Any]) -> str:
        self._deadline = time.thread_time() + MAX_SECONDS
        blocks, size = [], 0
        for block in self._template.generate(variables):
            blocks.append(block)
            size += len(block)
            if size > MAX_SIZE:
                raise TooCostly
        return "".join(blocks)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return _bounded(left + right)
        if operator == "**" and right > MAX_BITS:
            raise TooCostly
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    _width(len(repeated) * times)
        return _bounded(super().call_binop(context, operator, left, right))

    def _tick(self, _: object) -> bool:
        self._ticks += 1
        if self._ticks % _TICKS_A_LOOK == 0 and time.thread_time() > self._deadline:
            raise TooCostly
        return False


class _Metered(NodeTransformer):
    """Looks at the clock in each turn of a loop and each call, and at the size of each value that is built."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(filtered(nodes.Name("messages", "load"), "_tick")))
        if isinstance(node, nodes.Call | nodes.Filter):
            node.args = [a if _is_text(a) else filtered(a, "_width") for a in node.args]
            for keyword in node.kwargs:
                keyword.value = filtered(keyword.value, "_width")  # type: ignore[attr-defined]
        if isinstance(node, nodes.Assign):
            node.node = filtered(node.node, "_bounded")  # type: ignore[arg-type]
        return node


def _is_text(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Const) and isinstance(node.value, str)


def filtered(node: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None)
