"""Keeps the probe on the PYTHONPATH of child processes when the job sets its own."""

from __future__ import annotations

import os

from . import hooks, records

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BOOT = os.path.join(os.path.dirname(__file__), "boot")


def with_probe(python_path: str | None) -> str:
    """`python_path` with the probe first, ahead of any sitecustomize of the job's."""
    entries = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join([BOOT, *(entry for entry in entries if entry != BOOT)])


def install() -> None:
    environ = type(os.environ)
    set_item = environ.__setitem__

    def set_variable(self: Any, name: Any, value: Any) -> None:
        set_item(self, name, with_probe(value) if name == "PYTHONPATH" and isinstance(value, str) else value)

    hooks.patch(environ, "__setitem__", set_variable)
    hooks.after_import("subprocess", _patch_popen)


def _patch_popen(subprocess: Any) -> None:
    from functools import wraps

    original = subprocess.Popen.__init__

    @wraps(original)
    def popen(self: Any, *args: Any, **kwargs: Any) -> None:
        env = kwargs.get("env")
        if env and records.FOLDER_VARIABLE in env:
            python_path = env.get("PYTHONPATH")
            kwargs["env"] = {**env, "PYTHONPATH": with_probe(python_path and os.fsdecode(python_path))}
        original(self, *args, **kwargs)

    hooks.patch(subprocess.Popen, "__init__", popen)
