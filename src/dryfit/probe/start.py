"""What happens in each Python process of the job before its first line. Guards load only with their framework."""

from __future__ import annotations

import atexit
import os
from importlib import import_module

from . import children, crashes, hooks, records

PLUGINS_VARIABLE = "DRYFIT_PLUGINS"

# A module of the job's, and the module here whose `install(module)` guards it.
_GUARDS = {
    "torch": ".pytorch",
    "transformers.modeling_utils": ".pytorch.batches",
    "peft.peft_model": ".pytorch.batches",
    "paddle": ".paddle_guards",
}


def start() -> None:
    records.write("start")
    atexit.register(crashes.record_exit)
    children.install()
    install_guards()
    for plugin in os.environ.get(PLUGINS_VARIABLE, "").split():
        import_module(f".{plugin}", __package__).install()


def install_guards() -> None:
    for target, guard in _GUARDS.items():
        hooks.after_import(target, lambda module, name=guard: import_module(name, __package__).install(module))  # type: ignore[misc]
