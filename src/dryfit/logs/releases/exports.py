"""Names that the job uses without importing them, or looks for in the wrong library."""

from __future__ import annotations

import re

from dryfit.catalog.history import history, modules_of
from dryfit.catalog.manifests import manifests
from dryfit.core.report import Fix
from dryfit.core.text import Text
from dryfit.logs.releases.conflict import Crash, ReleaseAnswer
from dryfit.logs.releases.providers import LIBRARIES, Supply
from dryfit.logs.releases.running import RunningReleases
from dryfit.logs.releases.symptoms import AbsentName, Symptom

_UNDEFINED = re.compile(r"^\W*NameError: name \W?(\w+)\W? is not defined")


def exporter(name: str, running: RunningReleases, but: str = "") -> str | None:
    """The first library that defines `name` and offers it at its top level. A plain word may be anyone's."""
    candidates = (history(package) for package in LIBRARIES if package != but and re.search(r".[A-Z_]", name))
    for known in filter(None, candidates):
        version = running.version(known)
        supply = Supply(AbsentName(modules_of(known.package)[0], name), running, known)
        if known.definers(name, version) and supply.works(known.package, version):
            return known.package
    return None


def undefined_name(crash: Crash) -> ReleaseAnswer | None:
    """A library imports from an optional package only if it is there. The user's code has left an import out."""
    undefined, running = _UNDEFINED.match(crash.flat), crash.running
    user = running.place_of(crash.frames[-1]) if crash.frames else None
    package = exporter(undefined[1], running) if undefined else None
    if not (undefined and package) or (user and (user.package == package or running.is_stated(package))):
        return None
    name, install = undefined[1], Fix(Text("install {package}, and restart Python", package=package))
    if user:
        message = Text(
            "{user} uses {name} from {package}, which it could not import",
            user=running.named(user.package),
            name=name,
            package=package,
        )
        return ReleaseAnswer(cause="package-missing", message=message, advice=(install,), name=name)
    imported = import_fix(name, package)
    return ReleaseAnswer(
        cause="unknown",
        confidence="possible",
        message=Text("{name} belongs to {package}, and has not been imported", name=name, package=package),
        advice=(imported,) if crash.frames else (imported, install),
        name=name,
    )


def renamed_package(crash: Crash, symptom: Symptom) -> ReleaseAnswer | None:
    """Code imports a name from a package by the name that the package used to have."""
    if not isinstance(symptom, AbsentName) or symptom.is_module:
        return None
    old = symptom.module.partition(".")[0]
    manifest = next((each for each in manifests() if old in each.old_modules), None)
    known = history(manifest.package or "") if manifest else None
    if known is None or old in (place.module.partition(".")[0] for place in crash.running.places):
        return None
    homes = known.definers(symptom.name, known.newest)
    advice = [Text("get the newest version of this script or notebook, and of {package}", package=known.package)]
    advice += [Text("write `from {module} import {name}`", module=home, name=symptom.name) for home in homes[:1]]
    return ReleaseAnswer(
        message=Text("the code imports {old}, which is now called {package}", old=old, package=known.package),
        advice=tuple(map(Fix, advice)),
        packages=(known.package,),
        name=symptom.name,
    )


def import_fix(name: str, package: str) -> Fix:
    return Fix(Text("write `from {module} import {name}`", module=modules_of(package)[0], name=name))
