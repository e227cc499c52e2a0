"""Ask the package that used a name or made a call which of its releases do not."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from dryfit.catalog.history import history
from dryfit.catalog.history.outline import CALL, DOUBLE_STAR, IMPORT, STAR, Outlined, Use
from dryfit.catalog.history.package import History
from dryfit.logs.releases.places import LibraryFrame, bare
from dryfit.logs.releases.providers import BASE_PACKAGE, base_trainer, takes
from dryfit.logs.releases.running import RunningReleases, day
from dryfit.logs.releases.symptoms import AbsentAttribute, AbsentName, RefusedCall, Symptom
from dryfit.readers.linking.turns import Turns, find_turns

_CAREFUL = re.compile(r"_try|hasattr|getattr|version|available|signature", re.IGNORECASE)
_BASE_TRAINER = (f"{BASE_PACKAGE}.trainer", "Trainer")


@dataclass(frozen=True)
class UseSite:
    """The definition of a library that the symptom came from."""

    known: History
    module: str
    name: str

    @classmethod
    def of(cls, place: LibraryFrame | None, running: RunningReleases) -> UseSite | None:
        name = place.name(running.version(place.known)) if place else None
        return cls(place.known, place.module, name) if place and name is not None else None

    def definition(self, version: Version) -> Outlined | None:
        outline = self.known.outline(self.module, version)
        return outline.definitions.get(self.name) if outline else None

    def uses(self, symptom: Symptom, version: Version) -> list[Use]:
        """Those that could end in the symptom. If the definition is gone, its code may be anywhere in the module."""
        outline, own = self.known.outline(self.module, version), self.definition(version)
        definitions = [own] if own else outline.definitions.values() if outline else []
        return [use for each in definitions for use in each.uses if _may_cause(use, symptom)]

    def spells(self, keyword: str, version: Version) -> bool:
        definition = self.definition(version)
        return bool(definition and any(keyword in use.names for use in definition.uses))

    def is_careless(self, symptom: Symptom, version: Version) -> bool:
        return any(is_careless(use, symptom) for use in self.uses(symptom, version))


def is_careless(use: Use, symptom: Symptom) -> bool:
    """Whether a use could end in the symptom, and has no test or `try` around it."""
    return _may_cause(use, symptom) and not any(map(_CAREFUL.search, use.guard))


def _may_cause(use: Use, symptom: Symptom) -> bool:
    if isinstance(symptom, AbsentName) and symptom.is_module:
        return use.kind == IMPORT and f"{use.target}.".startswith(f"{symptom}.")
    if isinstance(symptom, AbsentName) and use.kind == IMPORT:
        return use.target == symptom.module and symptom.name in use.names
    if isinstance(symptom, AbsentName | AbsentAttribute):
        return symptom.name in use.target.split(".")[1:]
    if use.kind != CALL or bare(use.target) not in (symptom.called, symptom.function):
        return False
    if symptom.keyword:
        return symptom.keyword in use.names
    if symptom.given:
        return use.count >= symptom.given - bool(symptom.owner or use.target.startswith(("self.", "super.")))
    return not use.unpacks & (STAR | DOUBLE_STAR) and not set(symptom.missing) <= set(use.names)


def use_turns(site: UseSite, symptom: Symptom, version: Version) -> Turns | None:
    """The releases that do without the use, or that test for it first. None if the outline does not show the use."""
    ran = site.uses(symptom, version)
    if not ran:
        return None
    before = {term for use in ran for term in use.guard}
    counts = {use.count for use in ran}

    def is_safe(use: Use) -> bool:
        passes_more = isinstance(symptom, RefusedCall) and bool(symptom.missing) and use.count > max(counts)
        return passes_more or any(term not in before and _CAREFUL.search(term) for term in use.guard)

    def avoids(other: Version) -> bool:
        return site.known.has_module(site.module, other) and all(map(is_safe, site.uses(symptom, other)))

    return find_turns(site.known, version, avoids)


def dated_turns(site: UseSite, version: Version, supplied: Turns) -> Turns:
    """Where the use cannot be seen: the releases from before the name existed, or else later ones with other code."""
    known, ran = site.known, site.definition(version)
    gained = day(supplied.known, supplied.later) if supplied.later else None
    if gained and gained <= day(known, version):
        return find_turns(known, version, lambda other: day(known, other) < gained)
    lost = day(supplied.known, supplied.first_failing) if supplied.first_failing else 0

    def is_rewritten(other: Version) -> bool:
        now = site.definition(other) if other > version and day(known, other) >= lost else ran
        return bool(ran and ran.digest) and (now.digest if now else None) != (ran.digest if ran else None)

    return find_turns(known, version, is_rewritten)


def base_methods(call: RefusedCall, site: UseSite | None, running: RunningReleases) -> Iterator[UseSite]:
    """The methods of a library that the refusing function may override, or replace under a longer name."""
    scopes = [(site.known, site.module, site.name.rpartition(".")[0])] if site and "." in site.name else []
    if not site and (trainer := base_trainer(call.owner)) and trainer[1] != call.owner:
        scopes += [(trainer[0], module, trainer[1]) for module in trainer[0].definers(trainer[1])]
    if (base := history(BASE_PACKAGE)) and (not site or site.known is not base):
        scopes.append((base, *_BASE_TRAINER))
    for known, module, owner in scopes if call.function != "__init__" else ():
        outline = known.outline(module, running.version(known))
        for name in outline.definitions if outline else ():
            scope, _, method = name.rpartition(".")
            is_renamed = not call.owner and "_" in method.strip("_") and call.function.endswith(f"_{method}")
            is_unplaced = not (site or call.owner or running.places) and "_" in method.strip("_")
            is_near = bool(site and site.known is known) or call.owner.endswith("Trainer") or is_unplaced
            if scope == owner and (is_renamed or (method == call.function and is_near)):
                yield UseSite(known, module, name)


def contract_turns(base: UseSite, call: RefusedCall, running: RunningReleases) -> Turns | None:
    """A library calls an override as it would call its own method. These are the releases that would not pass more."""

    def passes_more(version: Version) -> bool:
        method = base.definition(version)
        parameters = method.parameters if method else None
        is_open = parameters and (parameters.var_keyword if call.keyword else parameters.var_positional)
        return bool(parameters and not is_open and takes(parameters, call))

    def passes_less(version: Version) -> bool:
        method = base.definition(version)
        return not (method and method.parameters and takes(method.parameters, call))

    version = running.settle(base.known, passes_more)
    return find_turns(base.known, version, passes_less) or None if version else None


def keyword_turns(site: UseSite, call: RefusedCall, running: RunningReleases) -> Turns | None:
    """The releases from before a library began to pass a keyword to code that is not in the index."""

    def passes(version: Version) -> bool | None:
        definition = site.definition(version)
        if definition is None or not call.keyword:
            return None
        return call.keyword in definition.words or site.spells(call.keyword, version)

    version = running.settle(site.known, lambda each: passes(each) is True)
    turns = find_turns(site.known, version, lambda each: passes(each) is False) if version else None
    return replace(turns, later=None) if turns and turns.earlier else None


def importer_of(name: str, provider: str, running: RunningReleases) -> UseSite | None:
    """The function of another library that hands on a function of `provider`, where only torch's call of it shows."""
    others = (history(package) for package in running.stated.packages if package != provider)
    for known in (each for each in others if each and each.has_outlines):
        version = running.version(known)
        release = known.release(version)
        if release and any(line.startswith(provider) for line in release.requires):
            for module in (each for each in known.modules(version) if "train" in each):
                outline = known.outline(module, version)
                for owner, definition in outline.definitions.items() if outline else ():
                    if owner and any(bare(use.target) == name for use in definition.uses):
                        return UseSite(known, module, owner)
    return None
