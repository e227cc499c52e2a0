"""Analyses a script without running it: calls of its own functions and classes, and of the standard library.

`expressions`, `statements` and `modules` hold the layers below. It knows no other library; a subclass adds those.
"""

from __future__ import annotations

import ast
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from dryfit.readers.python import effects
from dryfit.readers.python.expressions import NAMESPACES, computed
from dryfit.readers.python.modules import ModuleFollower
from dryfit.readers.python.project import Project
from dryfit.readers.python.source import last_name
from dryfit.readers.python.statements import common
from dryfit.readers.python.values import (
    UNREAD,
    External,
    Function,
    Object,
    Scope,
    Value,
    constant,
    plain,
)

MAX_DEPTH = 12

_PURE: dict[str, Callable[..., object]] = {
    **{function.__name__: function for function in (int, float, bool, min, max, str)},
    **dict.fromkeys(("Path", "pathlib.Path", "join", "os.path.join"), posixpath.join),
    **dict.fromkeys(("os.path.dirname", "posixpath.dirname"), posixpath.dirname),
}
_PARENTS: dict[str, Callable[[str], object]] = {
    "parent": lambda path: str(PurePosixPath(path).parent),
    "parents": lambda path: list(map(str, PurePosixPath(path).parents)),
}
_CALL_BACK = ("Process", "Thread", "submit", "apply_async", "register", "spawn", "notebook_launcher")
_READS_ONLY = re.compile(r"print|len|isinstance|hasattr|type|repr|info|debug|warning|log|sum")


class Interpreter(ModuleFollower):
    """A subclass overrides the public methods, other than `run` and `invoke`, to model a library."""

    mutable: tuple[str, ...] = ("dict", "list")  # the kinds of object that unknown code may change

    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self.mentioned: set[str] = set()  # strings passed to unknown code, which may write such a path

    def attribute(self, owner: Value, name: str) -> Value:
        if name in _PARENTS and isinstance(plain(owner).value, str):
            return computed(_PARENTS[name], owner)
        return super().attribute(owner, name)

    def call(self, node: ast.Call, scope: Scope) -> Value:
        given = Object("call", origin=self.place(scope, node, node, ""))
        for index, argument in enumerate(node.args):
            given.parts[str(index)] = self.evaluate(argument, scope)
            given.places[str(index)] = self.place(scope, argument, argument, "")
            given.incomplete |= isinstance(argument, ast.Starred)
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            if keyword.arg is None:
                self.merge(given, value)
            else:
                given.parts[keyword.arg] = value
                given.places[keyword.arg] = self.place(scope, keyword, keyword.value, keyword.arg)
        if not isinstance(node.func, ast.Attribute):
            return self.invoke(self.evaluate(node.func, scope), given)
        owner = self.evaluate(node.func.value, scope)
        if isinstance(owner, External) or (isinstance(owner, Object) and owner.kind in NAMESPACES):
            callee = self.attribute(owner, node.func.attr)
            if isinstance(callee, Function) and isinstance(owner, Object) and _is(callee, "classmethod"):
                callee = Function(callee.node, callee.scope, replace(owner, kind="class"))
            return self.invoke(callee, given)
        self.moment = effects.after_method(self.moment, owner, node.func.attr, given)
        self._call_back(node.func.attr, given)
        return self.method(owner, node.func.attr, given)

    def invoke(self, callee: Value, given: Object) -> Value:
        """The result of calling any value with the arguments `given`."""
        if isinstance(callee, Function):
            return self._function(callee, given)
        if isinstance(callee, External):
            self.moment = effects.after(self.moment, callee.dotted, given, certain=not self.branches)
            self._call_back(callee.last, given)
            return self.call_external(callee, given)
        return self.call_object(callee, given) if isinstance(callee, Object) else self.escape(given)

    def _call_back(self, name: str, given: Object) -> None:
        """Follows a function that is handed to another process or thread, or kept for the end."""
        for function in given.parts.values() if name in _CALL_BACK else ():
            if isinstance(function, Function):
                with self._maybe(given.origin):
                    self._function(function, Object("call", incomplete=True))

    def call_external(self, callee: External, given: Object) -> Value:
        positional = [value for name, value in given.parts.items() if name.isdigit()]
        if callee.dotted in _PURE:
            return computed(_PURE[callee.dotted], *positional) if len(positional) == len(given.parts) else UNREAD
        match callee.dotted, positional:
            case "dict", []:
                return replace(given, kind="dict")
            case "range", [count]:
                return Object("range", parts={"count": count})
            case "getattr", [owner, name, *_] if isinstance(text := plain(name).value, str):
                return self.attribute(owner, text)
            case "setattr", [owner, name, value]:
                if isinstance(text := plain(name).value, str):
                    self.store(owner, text, value, given.origin)
                else:
                    _forget(owner)
                return UNREAD
            case "list" | "tuple", [Object(kind="list") as items]:
                return items
            case "os.path.abspath" | "os.path.realpath", [path]:
                return self._absolute(path)
            case "os.getcwd" | "pathlib.Path.cwd", []:
                return self._absolute(constant("."))
            case "sys.path.append" | "sys.path.insert", [*_, path] if root := plain(self._absolute(path)).value:
                self.project = replace(self.project, roots=(*self.project.roots, Path(str(root))))
                return UNREAD
        return UNREAD if _READS_ONLY.fullmatch(callee.last) else self.escape(given)

    def _absolute(self, path: Value) -> Value:
        name = plain(path).value
        found = self.moment.resolve(name) if isinstance(name, str) else None
        return constant(str(found)) if found else UNREAD

    def method(self, owner: Value, name: str, given: Object) -> Value:
        """The result of a method of a string, a container or a library's object."""
        match owner:
            case Object(kind="dict", incomplete=False) if name == "get":
                key = given.get("0")
                return self.item(owner, key) if plain(key).value in list(owner.parts) else given.get("1")
            case Object(kind="dict") if name == "update" and not self.branches:
                keywords = replace(given, kind="dict", incomplete="0" in given.parts)
                self.merge(owner, given.child("0", "dict") or keywords)
            case Object(kind="dict" | "list") if name not in ("items", "keys", "values"):
                owner.incomplete = True
            case _ if name == "split" and isinstance(plain(owner).value, str):
                return computed(str.split, owner, *given.parts.values())
            case _ if name in ("resolve", "absolute") and isinstance(plain(owner).value, str):
                return self._absolute(owner)
        return self.escape(given)

    def escape(self, given: Object) -> Value:
        """The result of code that cannot be followed, which may change its arguments."""
        for value in given.parts.values():
            if isinstance(value, Object) and value.kind in self.mutable:
                value.incomplete = True
            elif isinstance(text := plain(value).value, str) and text:
                self.mentioned.add(posixpath.normpath(text))
        return UNREAD

    def call_object(self, callee: Object, given: Object) -> Value:
        """An instance, if `callee` is a class of the script."""
        if callee.kind != "class":
            return self.escape(given)
        made = Object("instance", parts=dict(callee.parts))
        if isinstance(init := self.attribute(made, "__init__"), Function):
            self._function(init, given)
        elif given.incomplete:
            made.parts.clear()
        else:
            made.parts |= given.parts
        if isinstance(post_init := self.attribute(made, "__post_init__"), Function):
            self._function(post_init, Object("call"))
        return made

    def _function(self, function: Function, given: Object) -> Value:
        if len(self._returns) >= MAX_DEPTH:
            return self.escape(given)
        node, scope = function.node, Scope(function.scope.file, self._parameters(function, given), function.scope)
        if isinstance(node, ast.Lambda):
            body: list[ast.stmt] = [ast.Return(node.body)]
        else:
            body = node.body
        self._returns.append([])
        ends = self._early_ends
        with self._under(self.moment.condition):
            if not self._block(body, scope):
                self._returns[-1].append(constant(None))
        self._early_ends = ends
        return common(self._returns.pop())

    def _parameters(self, function: Function, given: Object) -> dict[str, Value]:
        arguments = function.node.args
        names = [argument.arg for argument in (*arguments.posonlyargs, *arguments.args)]
        defaults = [
            *zip(reversed(names), reversed(arguments.defaults), strict=False),
            *zip((argument.arg for argument in arguments.kwonlyargs), arguments.kw_defaults, strict=True),
        ]
        bound: dict[str, Value] = {a.arg: UNREAD for a in ast.walk(arguments) if isinstance(a, ast.arg)}
        # A decorator, such as a command-line library's, may pass other values.
        if not given.incomplete and not getattr(function.node, "decorator_list", None):
            bound |= {name: self.evaluate(default, function.scope) for name, default in defaults if default}
        if function.owner and names and not _is(function, "staticmethod"):
            bound[names.pop(0)] = function.owner
        bound |= {name: given.parts[str(index)] for index, name in enumerate(names) if str(index) in given.parts}
        return bound | {name: value for name, value in given.parts.items() if name in bound}


def _forget(owner: Value) -> None:
    """Any attribute of an instance may have been set. A list stands for its items, which a loop hands on unread."""
    for each in owner.parts.values() if isinstance(owner, Object) and owner.kind == "list" else (owner,):
        if isinstance(each, Object) and each.kind == "instance":
            each.parts |= {name: UNREAD for name, value in each.parts.items() if not isinstance(value, Function)}


def _is(function: Function, decorator: str) -> bool:
    return decorator in map(last_name, getattr(function.node, "decorator_list", ()))
