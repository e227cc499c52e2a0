"""What happens in each Python process of the job before its first line. Guards load only with their framework."""

from __future__ import annotations

import atexit
import os
import sys
from importlib import import_module

from . import children, hooks, records

PLUGINS_VARIABLE = "DRYFIT_PLUGINS"

# A module of the job's, and the module here whose `install(module)` guards it.
_GUARDS: tuple[tuple[str, str], ...] = ()


def start() -> None:
    records.write("start", python=".".join(map(str, sys.version_info[:3])))
    children.install()
    install_guards()
    for plugin in os.environ.get(PLUGINS_VARIABLE, "").split():
        import_module(f".{plugin}", __package__).install()


def install_guards() -> None:
    for target, guard in _GUARDS:
        hooks.after_import(target, lambda module, name=guard: import_module(name, __package__).install(module))  # type: ignore[misc]
