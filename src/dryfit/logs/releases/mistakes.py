"""Errors that look like a version conflict, and that no other release would avoid."""

from __future__ import annotations

import re

from dryfit.catalog.names import has_changed
from dryfit.core.report import Fix
from dryfit.core.text import Text
from dryfit.logs.releases.conflict import Crash, ReleaseAnswer
from dryfit.logs.releases.exports import exporter, import_fix
from dryfit.logs.releases.places import bare
from dryfit.logs.releases.proofs import Proof
from dryfit.logs.releases.providers import Supply
from dryfit.logs.releases.symptoms import AbsentAttribute, AbsentName, RefusedCall
from dryfit.logs.releases.users import UseSite
from dryfit.readers.linking.view import LEAVES
from dryfit.readers.options.spelling import misspelt, similar


def never_there(proof: Proof) -> ReleaseAnswer | None:
    """A library asks an object for an attribute that its class has in no release."""
    supply, site, running = proof.supply, proof.site, proof.running
    if not (supply and site and isinstance(proof.symptom, AbsentAttribute)):
        return None
    known, stated = supply.home, running.stated.version(supply.home.package)
    is_seen = running.is_known(site.known.package) and stated and not known.is_newer(stated)
    if not (is_seen and supply.fails(known.package, running.version(known))):
        return None
    return ReleaseAnswer(cause="unknown", confidence="possible", message=_in_no_release(supply))


def _in_no_release(supply: Supply) -> Text:
    symptom = supply.symptom
    holder = symptom.module if isinstance(symptom, AbsentName) else supply.holder
    return Text(
        "{holder} has no {name} in any release of {package} that dryfit knows",
        holder=str(symptom) if isinstance(symptom, RefusedCall) else holder,
        name=symptom.name,
        package=supply.home.package,
    )


def typo(proof: Proof) -> ReleaseAnswer | None:
    """A name that the user wrote, and that no release has."""
    supply, symptom = proof.supply, proof.symptom
    is_quoted = proof.caller is None and isinstance(symptom, AbsentName)
    if supply is None or not (proof.is_own or is_quoted or proof.is_passed_on()) or has_changed(symptom.name):
        return None
    known, version = supply.home, proof.running.version(supply.home)
    is_named = not isinstance(symptom, RefusedCall) or bool(symptom.keyword)
    stated = proof.running.stated.version(known.package)
    if not is_named or supply.holds(known.package, version) is not False or (stated and known.is_newer(stated)):
        return None
    names = supply.names(known.package, version)
    if symptom.name in names:
        return None  # the release answers to it in some way
    meant = misspelt(symptom.name, names)
    if isinstance(symptom, RefusedCall):
        meant = meant or next(iter(similar(symptom.name, names)), None)
    elif not meant:  # a star import hides names that an older release listed
        meant = misspelt(symptom.name, supply.names(known.package, known.versions[len(known.versions) // 3]))
    if isinstance(symptom, AbsentName):
        meant = next((f"{module}.{symptom.name}" for module in known.definers(symptom.name, version)), meant)
        if not meant and (other := exporter(symptom.name, proof.running, but=known.package)):
            message = Text("{name} belongs to {package}, not to {asked}").format(
                name=symptom.name, package=other, asked=known.package
            )
            advice = (import_fix(symptom.name, other),)
            return ReleaseAnswer(
                cause="unknown", confidence="possible", message=message, advice=advice, name=symptom.name
            )
        meant = meant or next((name for name in similar(symptom.name, names) if _adds_a_word(symptom.name, name)), None)
    if meant == symptom.name:
        return None  # a submodule of that name exists, and has not been imported
    if not (meant or (proof.is_own and known.package not in LEAVES)):
        return None  # a saved file may be newer than the index, and compiled code makes names that it lacks
    return ReleaseAnswer(
        cause="unknown",
        confidence="possible",
        message=_in_no_release(supply),
        advice=(Fix(Text("write {new} in place of {old}", new=meant, old=symptom.name)),) if meant else (),
        name=symptom.name,
    )


def _adds_a_word(typed: str, name: str) -> bool:
    return set(typed.split("_")) < set(name.split("_"))


def own_override(proof: Proof) -> ReleaseAnswer | None:
    """A library passes a keyword to a method of the user's, as it does in every release."""
    call, site = proof.symptom, proof.site
    if not (isinstance(call, RefusedCall) and call.keyword and call.owner and site) or proof.supply:
        return None
    outline = site.known.outline(site.module, proof.running.version(site.known))
    methods = (each for name, each in (outline.definitions if outline else {}).items() if bare(name) == call.function)
    if call.function == "__init__" or not any(each.parameters and each.parameters.var_keyword for each in methods):
        return None
    message = Text("{function} leaves out the **kwargs of the method that it overrides", function=str(call))
    advice = Fix(Text("add {name} to the parameters of {function}", name="**kwargs", function=str(call)))
    return ReleaseAnswer(cause="unknown", confidence="possible", message=message, advice=(advice,), name=call.keyword)


def absent_argument(crash: Crash, symptom: AbsentAttribute, remark: ReleaseAnswer | None) -> ReleaseAnswer | None:
    """The user called a library's function, and it needs an argument that was left out or is None."""
    frames, running = [frame for frame in crash.frames if "*args, **kwargs)" not in frame.source], crash.running
    if symptom.owner != "NoneType" or len(frames) < 2 or frames[-2].is_framework:
        return None
    site = UseSite.of(running.place_of(frames[-1]), running)
    holder = re.search(rf"(?<![\w.])(\w+)\.{symptom.name}\b", frames[-1].source)
    definition = site.definition(running.version(site.known)) if site else None
    if (
        not (site and holder and definition and definition.parameters)
        or holder[1] not in definition.parameters.positional
    ):
        return None
    function = site.name.removesuffix(".__init__")
    # A use of an annotated parameter starts with its class.
    kinds = (use.target.partition(".~")[0] for use in definition.uses if use.target.endswith(f".~.{symptom.name}"))
    kind = bare(next(kinds, ""))
    wanted = f"{holder[1]}={kind}(...)" if kind else holder[1]
    return ReleaseAnswer(
        cause="unknown",
        confidence="possible",
        message=Text("{function} needs its argument {name}, which is None", function=function, name=holder[1]),
        reasons=remark.reasons if remark else (),
        advice=(
            Fix(Text("pass {name} to {function}", name=wanted, function=function)),
            *(remark.advice if remark else ()),
        ),
    )
