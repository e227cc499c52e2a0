"""The release has what the error says is missing, so the code that ran is not that release as it was published."""

from __future__ import annotations

from packaging.version import Version

from dryfit.catalog.history import history
from dryfit.core.report import Fix
from dryfit.core.text import Text
from dryfit.logs.releases.conflict import Crash, ReleaseAnswer
from dryfit.logs.releases.providers import Supply
from dryfit.logs.releases.running import RunningReleases
from dryfit.logs.releases.symptoms import AbsentAttribute, AbsentName, Symptom

_FIRST_RELEASES = Version("0.1")  # a history that starts below this leaves no older release to blame


def mixed_files(symptom: Symptom, package: str, running: RunningReleases) -> ReleaseAnswer:
    """A package lacks a name of its own, which no published release would."""
    message = Text(
        "the files of {release} are incomplete or from different releases: it lacks its own {name}",
        release=running.describe(package),
        name=str(symptom),
    )
    reinstall = Text("reinstall {package} (`pip install --force-reinstall --no-deps`)", package=package)
    return ReleaseAnswer(
        message=message, advice=(Fix(reinstall), _restart(package)), packages=(package,), name=symptom.name
    )


def hidden_error(crash: Crash, symptom: AbsentName, package: str) -> ReleaseAnswer | None:
    """The release has the name, so its import must have failed for another reason."""
    known = history(package)
    if known is None:
        return None
    homes = known.definers(symptom.name, crash.running.version(known))
    if symptom.is_module:
        return _incomplete_copy(symptom, package)
    if crash.running.is_published(known) or (crash.running.is_known(package) and not crash.running.is_stated(package)):
        message = Text(
            "{release} has {name}, so another error stopped its import, or another copy of {package} was imported",
            release=crash.running.named(package),
            name=symptom.name,
            package=package,
        )
    else:
        message = Text(
            "every release of {package} that dryfit knows has {name}, so another error may have stopped its import",
            package=package,
            name=symptom.name,
        )
    show = Text("run `python -c 'import {module}'` to see that error", module=homes[0] if homes else symptom.module)
    return ReleaseAnswer(
        confidence="possible", message=message, advice=(Fix(show), _restart(package)), packages=(package,)
    )


def _incomplete_copy(symptom: AbsentName, package: str) -> ReleaseAnswer:
    """No other error makes Python say that a module is missing."""
    message = Text(
        "{package} has the module {name}, so this copy is incomplete, or a file or folder of its name hides it",
        package=package,
        name=str(symptom),
    )
    fix = Text(
        "reinstall {package} in the job's environment, and start from a folder that holds nothing named {module}",
        package=package,
        module=symptom.module.partition(".")[0],
    )
    return ReleaseAnswer(
        cause="package-missing", confidence="possible", message=message, advice=(Fix(fix),), packages=(package,)
    )


def before_history(crash: Crash, symptom: Symptom, supply: Supply) -> ReleaseAnswer | None:
    """Even the oldest release in the index has the name, and nothing says which one ran."""
    known = supply.home
    is_there = supply.works(known.package, known.versions[0]) and "_" in symptom.name.strip("_")
    if crash.frames or crash.running.is_stated(known.package) or not is_there:
        return None
    if known.versions[0] < _FIRST_RELEASES:
        is_set = isinstance(symptom, AbsentAttribute) and supply.setter()
        return _not_constructed(supply) if is_set else None
    message = Text(
        "{package} has had {name} since {first} or before, so it is older than that, or other code has replaced it",
        package=known.package,
        name=symptom.name,
        first=known.versions[0],
    )
    upgrade = Fix(Text("upgrade {package}", package=known.package))
    return ReleaseAnswer(confidence="possible", message=message, advice=(upgrade,), packages=(known.package,))


def _not_constructed(supply: Supply) -> ReleaseAnswer:
    """A destructor or a later cell meets the object that a failed constructor left."""
    message = Text(
        "{owner} sets {name} while it is made, so an earlier error probably stopped its constructor",
        owner=supply.holder,
        name=supply.symptom.name,
    )
    fix = Fix(Text("look further up for the error from {owner}(...), and fix that one", owner=supply.holder))
    return ReleaseAnswer(
        cause="unknown", confidence="possible", message=message, advice=(fix,), packages=(supply.home.package,)
    )


def other_copy(crash: Crash) -> ReleaseAnswer | None:
    """The listed release is not the one that ran: the line numbers are those of others."""
    running = crash.running
    for package in running.packages[:1]:
        stated, known = running.stated.version(package), history(package)
        if not (stated and known and known.release(stated)):
            continue
        if all(place.fit(stated) > 1 for place in running.places if place.package == package):
            continue
        fitting, is_exact = running.fitting(package)
        if is_exact and fitting:
            which = Text(
                "compare `which python` with `which torchrun`, and start the launcher as "
                "`python -m torch.distributed.run`"
            )
            return ReleaseAnswer(
                message=Text(
                    "{package} {listed} is listed, but the traceback's lines are those of {ran}",
                    package=package,
                    listed=stated,
                    ran=running.span(package),
                ),
                reasons=(Text("The job ran in another environment than the one that was listed."),),
                advice=(Fix(which), _restart(package)),
                packages=(package,),
            )
    return None


def _restart(package: str) -> Fix:
    return Fix(Text("restart the notebook or program, if {package} was installed while it ran", package=package))
