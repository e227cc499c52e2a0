"""A name that is missing, or a call that does not bind: the releases on both sides prove whose fault it is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from dryfit.catalog.history import history, package_of
from dryfit.catalog.history.package import History
from dryfit.core.report import Fix
from dryfit.core.text import Text
from dryfit.logs.frames import Frame
from dryfit.logs.names import caller_of
from dryfit.logs.releases.conflict import Crash, ReleaseAnswer
from dryfit.logs.releases.copies import mixed_files
from dryfit.logs.releases.providers import NeighbourSupply, Supply, find_supplies, required_name
from dryfit.logs.releases.symptoms import AbsentAttribute, AbsentName, RefusedCall, Symptom
from dryfit.logs.releases.unplaced import past_users
from dryfit.logs.releases.users import (
    UseSite,
    base_methods,
    contract_turns,
    dated_turns,
    importer_of,
    keyword_turns,
    use_turns,
)
from dryfit.logs.releases.wording import REMOTE_CODE, disagreement, turn_sentences
from dryfit.readers.linking.builds import BUILT_FOR_TORCH
from dryfit.readers.linking.renames import config_field, config_of, new_keyword
from dryfit.readers.linking.turns import Turns, find_turns
from dryfit.readers.pins.installed import LAST_RESORT

_LONG_NAME = 5  # words
_MOST_SUPPLIES = 5  # packages that have a class of the same name


class Proof:
    def __init__(self, crash: Crash, symptom: Symptom) -> None:
        self.crash, self.symptom, self.running = crash, symptom, crash.running
        self.caller: Frame | None = caller_of(crash.frames)
        self.place = self.running.place_of(self.caller)
        self.site = UseSite.of(self.place, self.running)
        self.is_own = self.caller is not None and not self.caller.is_framework and self.place is None
        self.supply: Supply | None = None

    def answer(self) -> ReleaseAnswer | None:
        """None where the history of the name says nothing."""
        supplied = self._supplied()
        if isinstance(self.symptom, RefusedCall) and not (self.is_own and self.supply):
            for base in base_methods(self.symptom, self.site, self.running):
                is_namesake = self.supply and self.supply.home is base.known
                if is_namesake and self.symptom.owner in base.name and not self.is_supplied():
                    continue  # it is the library's own method that refuses the call
                if turns := contract_turns(base, self.symptom, self.running):
                    self.supply, supplied = (None, None) if is_namesake else (self.supply, supplied)
                    return self._override(self.symptom, turns, supplied)
        if supplied is None and self.place and not self.supply and isinstance(self.symptom, RefusedCall):
            passed = self.site and not self.is_passed_on() and keyword_turns(self.site, self.symptom, self.running)
            return self._override(self.symptom, passed, None) if passed else None
        supplied = supplied or self._supplied_by_neighbour()
        return self._conflict(supplied) if supplied else None

    def _supplied_by_neighbour(self) -> Turns | None:
        supply, place = self.supply, self.place
        if not (supply and place and isinstance(self.symptom, AbsentAttribute)) or place.known is supply.home:
            return None
        turns = self._turns(NeighbourSupply(self.symptom, self.running, supply.home, supply.holder), supply.home)
        return replace(turns, later=None) if turns else None

    def _turns(self, supply: Supply, known: History) -> Turns | None:
        # A module may have had, or lacked, a name in one minor release only, and the test for that is cheap.
        search = partial(find_turns, stride=1) if isinstance(self.symptom, AbsentName) else find_turns
        failing = self.running.settle(known, partial(supply.fails, known.package), search)
        return search(known, failing, partial(supply.works, known.package)) if failing else None

    def _supplied(self) -> Turns | None:
        """The releases that have the name, around the one that ran."""
        for supply in islice(find_supplies(self.symptom, self.running, self.caller), _MOST_SUPPLIES):
            self.supply = self.supply or supply
            for known in supply.packages:
                if (turns := self._turns(supply, known)) and self._is_meant(supply, turns):
                    self.supply = supply
                    return turns
            for base in (
                supply.bases[:1] if isinstance(self.symptom, AbsentAttribute) and not self.is_supplied() else ()
            ):
                if turns := self._turns(base, base.home):
                    return turns
            if supply.home.package in self.running.packages:
                break
        return None

    def _is_meant(self, supply: Supply, turns: Turns) -> bool:
        """A release that takes any keyword does not show that the user's one ever meant something."""
        may_be_own = self.is_own or (self.caller is None and getattr(self.symptom, "function", "") == "__init__")
        if not (may_be_own and isinstance(self.symptom, RefusedCall) and self.symptom.keyword):
            return True
        package, name = turns.known.package, self.symptom.name
        sides = list(filter(None, (turns.earlier, turns.later)))
        is_renamed = any(f"'{name}'" in text for side in sides for text in supply.decorators(package, side))
        return is_renamed or any(name in supply.names(package, side) for side in (*sides, *turns.sample))

    def _override(self, call: RefusedCall, base: Turns, supplied: Turns | None) -> ReleaseAnswer:
        """A library passes more to a method than its override takes."""
        callee = self.supply.home.package if self.supply else None
        advice = Text("add {name} to the parameters of {function}", name=call.keyword or "*args", function=str(call))
        answer = self._answer(base.known.package, callee, [base, supplied.meeting(base)] if supplied else [base])
        if callee:
            return answer
        # `*args` would take the new argument and ignore it, so the releases that do without it come first.
        return replace(answer, advice=(Fix(advice),)) if call.keyword else replace(answer, last_resorts=(Fix(advice),))

    def _conflict(self, supplied: Turns) -> ReleaseAnswer:
        provider, site = supplied.known.package, self.site
        if isinstance(self.symptom, RefusedCall) and not self.is_own and (not site or not self._is_library_code(site)):
            site = importer_of(self.symptom.function, provider, self.running)
        if self.is_passed_on() and (passer := self._passer()):
            return self._answer(
                passer.known.package,
                provider,
                [supplied],
                dated_turns(passer, self.running.version(passer.known), supplied),
            )
        if supplied.earlier and (self.is_own or site is None):
            supplied = replace(supplied, later=None)  # a name that came back need not mean the same
        if self.is_own or self.is_passed_on():
            remove = Fix(Text("remove {name} from the call or the saved config", name=self.symptom.name))
            return replace(
                self._answer(None, provider, [supplied]),
                advice=tuple(self._new_name(supplied)) if supplied.earlier else (),
                last_resorts=() if self.is_own else (remove,),
            )
        if site is None or site.known is supplied.known:
            if self.caller is None and not supplied.later and (outdated := self._outdated_user(supplied)):
                return outdated
            user = site.known.package if site else self._caller_package()
            answer = self._answer(user, provider, [supplied])
            # Without a traceback, a constructor's keyword or an import is most often the reader's own.
            is_method = isinstance(self.symptom, RefusedCall) and self.symptom.function != "__init__"
            is_typed = self.caller is None and supplied.earlier and not is_method
            update = Fix(Text("update the code that uses {name}", name=self.symptom.name))
            if user and user not in (provider, REMOTE_CODE):
                update = Fix(Text("upgrade {package}", package=user))
            answer = replace(answer, last_resorts=(update,)) if supplied.earlier and user != provider else answer
            return replace(answer, advice=tuple(self._new_name(supplied))) if is_typed else answer
        careless = partial(site.is_careless, self.symptom)
        version = self.running.settle(site.known, careless) or self.running.version(site.known)
        used = use_turns(site, self.symptom, version)
        if used is None:
            return self._answer(site.known.package, provider, [supplied], dated_turns(site, version, supplied))
        return self._answer(site.known.package, provider, [supplied, used.meeting(supplied)])

    def _outdated_user(self, supplied: Turns) -> ReleaseAnswer | None:
        """The name is gone, and a program that the text names used it until one of its releases."""
        provider = supplied.known.package
        for known, last in past_users(self.crash, self.symptom, provider):
            later, stated = known.versions[known.versions.index(last) + 1], self.running.stated.version(known.package)
            if not (stated and stated >= later):
                upgrade = Text("upgrade {package} to {later} or later", package=known.package, later=later)
                return replace(self._answer(known.package, provider, [supplied]), advice=(Fix(upgrade),))
        return None

    def _is_library_code(self, site: UseSite) -> bool:
        definition = site.definition(self.running.version(site.known))
        return bool(definition and (definition.digest or definition.uses))

    def is_passed_on(self) -> bool:
        """Whether the library only passes on a keyword that the user's call, config or saved file holds."""
        call, caller = self.symptom, self.caller
        if not (isinstance(call, RefusedCall) and call.keyword and caller):
            return False
        typed = any(re.search(rf"\b{call.keyword} ?=", f.source) for f in self.crash.frames if not f.is_framework)
        is_home = bool(self.site and self.supply and self.site.known is self.supply.home)
        return typed or (is_home and ("**" in caller.source or not caller.source))

    def _passer(self) -> UseSite | None:
        """The function of another library that spells the keyword, further out in the traceback."""
        home = self.supply.home if self.supply else None
        for place in (place for place in reversed(self.running.places) if place.known is not home):
            site = UseSite.of(place, self.running)
            if site and self.running.settle(site.known, partial(site.spells, self.symptom.name)):
                return site
        return None

    def _caller_package(self) -> str:
        if self.place:
            return self.place.package
        file = self.caller.file if self.caller else ""
        installed = self.caller.installed_in if self.caller else ""
        return package_of(installed) or installed if installed else REMOTE_CODE if REMOTE_CODE in file else ""

    def _answer(
        self, user: str | None, provider: str | None, proven: Sequence[Turns], dated: Turns | None = None
    ) -> ReleaseAnswer:
        """None stands for the job's own code or files, and an empty `user` for a caller that is not known."""
        packages = tuple(name for name in dict.fromkeys((user, provider)) if name and name != REMOTE_CODE)
        is_stated = all(self.running.is_published(turns.known) for turns in proven)
        for turns in proven:
            self.running.narrow(turns)
        if user == provider and user:
            return self._within(user, proven[0])
        return ReleaseAnswer(
            confidence="certain" if is_stated and self.crash.frames else "likely",
            message=disagreement(self.symptom, self.running, user, provider, not self.is_own and self.is_passed_on()),
            reasons=tuple(sentence for turns in proven for sentence in turn_sentences(turns)),
            ways={turns.known.package: turns for turns in (dated, *proven) if turns},
            packages=packages,
            name=self.symptom.name,
        )

    def _within(self, package: str, turns: Turns) -> ReleaseAnswer:
        """One release does not agree with itself."""
        known, site = turns.known, self.site
        is_shipped = site is not None and bool(site.uses(self.symptom, self.running.version(known)))
        if isinstance(self.symptom, AbsentName) and not is_shipped:
            return mixed_files(self.symptom, package, self.running)
        message = disagreement(self.symptom, self.running, package, package, False)
        return ReleaseAnswer(
            cause="release-bug" if is_shipped else "package-version-mismatch",
            message=message,
            reasons=tuple(turn_sentences(turns)),
            ways={package: turns},
            packages=(package,),
            name=self.symptom.name,
        )

    def _new_name(self, turns: Turns) -> Iterator[Fix]:
        """What the release that ran calls a thing that the user's code names."""
        supply, symptom, known = self.supply, self.symptom, turns.known
        assert supply and turns.earlier
        package, version, old, new = known.package, self.running.version(known), symptom.name, ""
        if isinstance(symptom, AbsentName):
            imported = re.search(r" import \(?(\w+)", self.caller.source if self.caller else "")
            if imported and symptom.is_module:
                old = imported[1]  # the module is gone, and what was taken from it may be elsewhere
            homes = known.definers(old, version)
            is_moved = len(homes) == 1 and (not old.isalpha() or not old.islower())  # a plain word has namesakes
            new = f"{homes[0]}.{old}" if is_moved else ""
            new = new or _successor(old, supply.names(package, version), supply.names(package, known.versions[0]))
        elif isinstance(symptom, RefusedCall) and symptom.keyword:
            older = supply.names(package, next(iter(turns.sample), turns.earlier))
            new = new_keyword(old, supply.names(package, version), older, supply.decorators(package, turns.earlier))
            if not new and (config := config_of(supply.holder)):
                fields = Supply(symptom, self.running, supply.home, config).names(package, version)
                new = config_field(old, config, fields)
        if new:
            yield Fix(Text("write {new} in place of {old}", new=new, old=old))

    def is_supplied(self) -> bool:
        """Whether the release that is said to have run does have the name."""
        home = self.supply.home if self.supply else None
        return bool(self.supply and home and self.supply.holds(home.package, self.running.version(home)))


def _successor(old: str, names: Sequence[str], oldest: Sequence[str]) -> str:
    """The one newer name that differs from a long name in a single inner word."""
    words = old.split("_")
    others = (name.split("_") for name in set(names) - set(oldest) if len(words) >= _LONG_NAME)
    alike = [each for each in others if len(each) == len(words) and sum(map(str.__ne__, each, words)) == 1]
    return "_".join(alike[0]) if len(alike) == 1 and (alike[0][0], alike[0][-1]) == (words[0], words[-1]) else ""


def undeclared_import(proof: Proof) -> ReleaseAnswer | None:
    """A library imports a package that it does not ask for, and that nothing else brought in."""
    site, symptom, running = proof.site, proof.symptom, proof.running
    needed = history(package_of(symptom.name) or "")
    if not (site and needed) or site.name or needed is site.known or needed.package in (*BUILT_FOR_TORCH, LAST_RESORT):
        return None
    version = running.version(site.known)
    release = site.known.release(version)
    declared = map(required_name, release.requires if release else ())
    if needed.package in declared or running.is_stated(needed.package):
        return None
    used = use_turns(site, symptom, version)
    return ReleaseAnswer(
        cause="package-missing",
        message=Text(
            "{user} imports {name} without requiring it, and it is not installed",
            user=running.describe(site.known.package),
            name=symptom.name,
        ),
        reasons=tuple(turn_sentences(used)) if used else (),
        ways={needed.package: lambda _: True} | ({site.known.package: used} if used else {}),
        packages=(site.known.package, needed.package),
        name=symptom.name,
    )
