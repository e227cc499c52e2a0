"""A trainer of the user's or of another project that does not set what its base class now expects."""

from __future__ import annotations

from dataclasses import replace

from dryfit.core.report import Fix
from dryfit.core.text import Text
from dryfit.logs.names import caller_of
from dryfit.logs.releases.conflict import Crash, ReleaseAnswer
from dryfit.logs.releases.providers import Supply, base_trainer
from dryfit.logs.releases.symptoms import AbsentAttribute
from dryfit.readers.linking.turns import find_turns


def skipped_setup(crash: Crash, symptom: AbsentAttribute) -> ReleaseAnswer | None:
    """The base class sets the attribute in its `__init__`, so the subclass has replaced that with an older copy."""
    running, caller = crash.running, caller_of(crash.frames)
    base = base_trainer(symptom.owner)
    if base is None or (caller and not running.place_of(caller)):
        return None
    if base[1] == symptom.owner and (caller or not running.is_stated(base[0].package)):
        return None  # only a stated release that has the name shows that the class is a copy under the same name
    supply = Supply(symptom, running, *base)
    known = supply.setter()
    if known is None or (caller and known.package not in running.packages[:1]):
        return None
    turns = find_turns(known, running.version(known), lambda version: not supply.works(known.package, version))
    if not (turns.earlier and supply.fails(known.package, turns.earlier)):
        return None
    message = Text(
        "{owner} does not set {name}, which its base class has needed since {package} {first}",
        owner=symptom.owner,
        name=symptom.name,
        package=known.package,
        first=turns.first_failing,
    )
    others = [Text("update the project that has {owner}, or call `super().__init__` in it", owner=symptom.owner)]
    if not (caller or running.is_stated(known.package)):
        upgrade = Text("if {package} is older than {first}, upgrade it")
        others.append(upgrade.format(package=known.package, first=turns.first_failing))
    return ReleaseAnswer(
        confidence="likely" if caller else "possible",
        message=message,
        ways={known.package: replace(turns, later=None)},
        last_resorts=tuple(map(Fix, others)),
        packages=(known.package,),
        name=symptom.name,
    )
