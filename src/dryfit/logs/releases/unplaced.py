"""Look a distinctive name up in the whole history, where neither the message nor a frame says whose it is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from dryfit.catalog.history import history
from dryfit.catalog.history.outline import Outline
from dryfit.catalog.history.package import History
from dryfit.catalog.manifests import libraries
from dryfit.logs.releases.conflict import Crash
from dryfit.logs.releases.providers import BASE_PACKAGE, LIBRARIES
from dryfit.logs.releases.symptoms import AbsentName, RefusedCall, Symptom
from dryfit.logs.releases.users import is_careless
from dryfit.readers.pins.installed import LAST_RESORT

_NO_MODULE = re.compile(r"(?i)cannot import name (\w+)")
_DISTINCTIVE = re.compile(r"[a-z\d]_[a-z]|.[A-Z][a-z]")
# That package is too large to search. Other code calls and overrides the classes of these modules.
_BASE_MODULES = ("trainer", "training_args", "modeling_utils", "generation.utils", "tokenization_utils_base")
_MOST_PROGRAMS = 2


def placed(crash: Crash, symptom: Symptom | None) -> Symptom | None:
    """The symptom with the module or the class that its message leaves out."""
    if symptom is None and "partially" not in crash.flat and (imported := _NO_MODULE.search(crash.flat)):
        name = imported[1]
        homes = (module for known in _packages(crash) if _DISTINCTIVE.search(name) for module in known.definers(name))
        return next((AbsentName(module, name) for module in homes), None)
    if isinstance(symptom, RefusedCall) and not (symptom.owner or crash.frames):
        owner = next(_classes_with(symptom, crash), "")
        is_override = owner == "Trainer" and symptom.function != "__init__"  # its methods are there to be replaced
        return symptom if is_override else replace(symptom, owner=owner)
    return symptom


def _packages(crash: Crash) -> Iterator[History]:
    """The libraries, those with a stated release first, and then the programs that the text names."""
    names = [*LIBRARIES, *(each.package for each in libraries() if each.package)]
    names.sort(key=lambda name: not crash.running.is_stated(name))
    return filter(None, map(history, dict.fromkeys((*names, *crash.programs[:_MOST_PROGRAMS]))))


def _classes_with(call: RefusedCall, crash: Crash) -> Iterator[str]:
    """Before Python 3.10 a message does not name the class. A constructor is known by the keyword that it refused."""
    word = call.keyword if call.function == "__init__" else call.function
    if not _DISTINCTIVE.search(word) or any(known.definers(word) for known in _packages(crash)):
        return
    for known in sorted(_packages(crash), key=lambda known: known.package != BASE_PACKAGE):
        among = [f"{BASE_PACKAGE}.{name}" for name in _BASE_MODULES] if known.package == BASE_PACKAGE else None
        for module in known.modules_naming(word, among):
            for era in known.outlines(module)[::-4]:
                yield from _owners(era.outline, call)


def _owners(outline: Outline, call: RefusedCall) -> Iterator[str]:
    for name, definition in outline.definitions.items():
        owner, _, function = name.rpartition(".")
        takes = definition.parameters and call.keyword in definition.parameters.positional
        if owner and function == call.function and (takes or function != "__init__"):
            yield owner
        elif call.function == "__init__" and name and any(each.name == call.keyword for each in definition.bindings):
            yield from [name] if definition.decorators else []  # a dataclass


def past_users(crash: Crash, symptom: Symptom, provider: str) -> Iterator[tuple[History, Version]]:
    """The programs that the text names and that have stopped using the name, each with its last release that did."""
    names = [name for name in crash.programs if name != provider][:_MOST_PROGRAMS]
    if provider == LAST_RESORT:  # moving a library is far less work, so one that the text leaves out counts too
        names += [each.package for each in libraries() if each.package and each.package != BASE_PACKAGE]
    word = symptom.name
    if isinstance(symptom, AbsentName) and (symptom.is_module or not _DISTINCTIVE.search(word)):
        word = str(symptom) if symptom.is_module else symptom.module
    for known in filter(None, map(history, names if _DISTINCTIVE.search(word) or "." in word else ())):
        lasts = (_last_use(known, module, symptom) for module in known.modules_naming(word))
        if (last := max(filter(None, lasts), default=None)) and last != known.newest:
            yield known, last


def _last_use(known: History, module: str, symptom: Symptom) -> Version | None:
    for era in reversed(known.outlines(module)):
        if any(is_careless(use, symptom) for each in era.outline.definitions.values() for use in each.uses):
            return era.versions[-1]
    return None
