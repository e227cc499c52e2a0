"""Finds the record at which a loop of the job's own raised, from the variables in the traceback's frames."""

from __future__ import annotations

import ast
import io
import json
import linecache
import os
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from .. import frames

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_FEWEST = 3  # records; a shorter list holds splits or files


class Found(NamedTuple):
    size: float  # of the data. An inner loop goes over the parts of one record, which are fewer.
    source: Any
    at: int
    file: str | None = None


def find(error: BaseException) -> Found | None:
    """None if no loop over records is on the stack, or if it was the model that raised."""
    positions = list(traceback.walk_tb(error.__traceback__))
    if any(f"{os.sep}torch{os.sep}" in frame.f_code.co_filename for frame, _ in positions):
        return None
    own = [(frame, line) for frame, line in positions if frames.is_users(frame.f_code.co_filename)]
    loops = [(frame, target, source) for frame, line in own for target, source in _loops(frame, line)]
    # From Python 3.12, a comprehension that raised has lost its variables. What it called still has them.
    values = [value for frame, target, _ in loops for value in _values(target, frame)]
    values += [frame.f_locals.get(name) for frame, _ in own for name in _parameters(frame)]
    values = list(filter(_may_be_a_record, [*values, getattr(error, "doc", None)]))
    found: list[Found] = []
    for frame, target, source in loops:
        for data in _values(source, frame):
            with suppress(Exception):  # the job's data may be anything
                found += _in(data, values) or _counted(data, _count(target, source, frame))
    return max(found, key=lambda each: each.size, default=None)


def _parameters(frame: FrameType) -> Sequence[str]:
    return frame.f_code.co_varnames[: frame.f_code.co_argcount]


def _loops(frame: FrameType, line: int) -> Iterator[tuple[ast.AST | None, ast.AST]]:
    """The target and the source of each loop around the line. A call may be a loop too, as `map` and `apply` are."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0):
            if isinstance(node, ast.For):
                yield node.target, node.iter
            elif isinstance(node, _COMPREHENSIONS):
                yield from ((each.target, each.iter) for each in node.generators)
            elif isinstance(node, ast.Call):
                yield None, node


def _values(node: ast.AST | None, frame: FrameType) -> Iterator[Any]:
    """What the names, attributes, keys and texts in an expression stand for."""
    for part in ast.walk(node) if node else ():
        with suppress(LookupError, TypeError):
            yield _value(part, frame)


def _value(node: ast.AST, frame: FrameType) -> Any:
    """Calls none of the job's code."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return (frame.f_locals if node.id in frame.f_locals else frame.f_globals)[node.id]
    if isinstance(node, ast.Attribute):
        return vars(_value(node.value, frame))[node.attr]
    if isinstance(node, ast.Subscript):
        key = node.slice.value if type(node.slice).__name__ == "Index" else node.slice  # type: ignore[attr-defined]
        return dict.__getitem__(_value(node.value, frame), _value(key, frame))
    raise LookupError


def _may_be_a_record(value: Any) -> bool:
    if isinstance(value, (str, bytes)):
        return len(value.split()) > 1 or value[:1] in ("{", b"{") or not value.isascii()
    return isinstance(value, (Mapping, list, tuple)) or type(value).__name__ == "Series"


def _in(data: Any, values: Sequence[Any]) -> list[Found]:
    """Where one of `values` stands in `data`."""
    path = getattr(data, "name", None) if isinstance(data, io.IOBase) else data
    if isinstance(path, (str, os.PathLike)):
        return _in_file(os.path.abspath(path), values) if os.path.isfile(path) else []
    if type(data).__name__ == "DataFrame":
        labels = [getattr(value, "Index", getattr(value, "name", None)) for value in values]
        return [Found(len(data), data, int(data.index.get_loc(label))) for label in labels if label is not None][:1]
    if isinstance(data, (list, tuple)):
        known = set(map(id, values))
        places = (index for index, record in enumerate(data) if id(record) in known)
    elif type(data).__module__ == "datasets.arrow_dataset":
        records = [value for value in values if isinstance(value, dict) and data.features.keys() <= value.keys()]
        wanted = [{name: record[name] for name in data.features} for record in records]
        places = (index for index, record in enumerate(data if wanted else ()) if record in wanted)
    else:
        return []
    return _counted(data, next(places, None))


def _in_file(path: str, values: Sequence[Any]) -> list[Found]:
    texts = (value.encode(errors="replace") if isinstance(value, str) else value for value in values)
    wanted = {text.strip() for text in texts if isinstance(text, bytes)}
    parsed = [value for value in values if isinstance(value, dict)] if path.endswith((".json", ".jsonl")) else []
    with open(path, "rb") as file:
        if parsed and file.peek().lstrip().startswith(b"["):
            matches = (record in parsed for record in json.load(file))
        else:
            lines = filter(None, map(bytes.strip, file if wanted or parsed else ()))
            matches = (line in wanted or (bool(parsed) and json.loads(line) in parsed) for line in lines)
        index = next((index for index, is_it in enumerate(matches) if is_it), None)
    return [] if index is None else [Found(float("inf"), None, index, path)]


def _count(target: ast.AST | None, source: ast.AST, frame: FrameType) -> int | None:
    """The index of a loop over `range(len(data))` or `enumerate(data)`."""
    calls = {getattr(call.func, "id", ""): call for call in ast.walk(source) if isinstance(call, ast.Call)}
    call = calls.get("enumerate") or calls.get("range")
    is_from_zero = call is not None and len(call.args) == 1 and not call.keywords
    return next((each for each in _values(target, frame) if type(each) is int), None) if is_from_zero else None


def _counted(data: Any, index: int | None) -> list[Found]:
    if index is None or isinstance(data, (str, Mapping)) or not max(index, _FEWEST - 1) < len(data):
        return []
    is_data = not isinstance(data, (list, tuple)) or _may_be_a_record(data[index])
    return [Found(len(data), data, index)] if is_data and hasattr(data, "__getitem__") else []
