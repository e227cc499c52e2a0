"""Ask the release history about a log's failure, and put its answer into the finding."""

from __future__ import annotations

import gc
import re
from dataclasses import replace
from functools import partial

from packaging.specifiers import SpecifierSet

from dryfit.catalog.causes import CATALOGUE
from dryfit.catalog.history import history, package_of
from dryfit.core.report import Evidence, Finding
from dryfit.core.text import Text, join
from dryfit.logs.case import Case
from dryfit.logs.programs import named_in
from dryfit.logs.releases import changes, copies, exports, formats, mistakes, needs, proofs
from dryfit.logs.releases.apart import made_apart, odd_one_out
from dryfit.logs.releases.conflict import Crash, ReleaseAnswer
from dryfit.logs.releases.running import RunningReleases
from dryfit.logs.releases.subclasses import skipped_setup
from dryfit.logs.releases.symptoms import AbsentAttribute, AbsentName, Symptom, read_symptom
from dryfit.logs.releases.unplaced import placed
from dryfit.logs.releases.wording import disagreement
from dryfit.readers.pins.solver import holds

_HIDDEN_IMPORT = re.compile(r"Could not import module (\w+)\. Are this")
_WRAPS_IMPORT = re.compile(r"Could not import module|Failed to import \S+ because")
_OF_NAMES = ("unknown", "package-version-mismatch", "package-missing")
_OF_WORDS = ("package-version-mismatch", "model-unsupported", "unknown-flag")


def with_history(finding: Finding, case: Case) -> Finding:
    was_on = gc.isenabled()
    gc.disable()  # outlines are many small objects with no cycles
    try:
        return _with_history(finding, case)
    finally:
        if was_on:
            gc.enable()


def _with_history(finding: Finding, case: Case) -> Finding:
    event, frames = case.root.event, case.frames
    earlier = {each.led_to: each for failure in case.failures for each in failure.events if each.frames}
    while _WRAPS_IMPORT.search(event.flat) and event in earlier:
        event, frames = earlier[event], [*frames, *earlier[event].frames]
    programs = () if frames else tuple(each.package for each in named_in(case) if each.package)
    crash = Crash(event.message, event.flat, frames, finding.cause, RunningReleases(frames, case.reading), programs)
    symptom = placed(crash, read_symptom(crash.flat)) if crash.cause in _OF_NAMES else None
    if crash.cause == "package-missing" and not (isinstance(symptom, AbsentName) and symptom.is_module):
        symptom = None  # such as a file of the user's own that hides the package
    if hidden := _HIDDEN_IMPORT.search(crash.flat):
        symptom = AbsentName("transformers", hidden[1])
    answer = _answer(crash, symptom, case)
    if isinstance(answer, Finding):
        return replace(answer, facts={**finding.facts, **answer.facts}, evidence=finding.evidence[:1] + answer.evidence)
    finding = _applied(finding, answer, crash, symptom) if answer else finding
    return _with_limits(finding, crash)


def _answer(crash: Crash, symptom: Symptom | None, case: Case) -> ReleaseAnswer | Finding | None:
    match = case.root.match
    if crash.cause == "binary-mismatch":
        return needs.numpy_build(crash) or _linked(crash, None)
    if undefined := exports.undefined_name(crash):
        return undefined
    if symptom and (proven := _from_names(crash, symptom)):
        return proven
    may_need = crash.cause in ("package-version-mismatch", "package-missing", "release-bug")
    if may_need and (answer := needs.required(crash, match.signature.fixed_by if match else ())):
        return answer
    if crash.cause in _OF_WORDS and not symptom and (table := formats.word_table(crash, case.reading.text)):
        answer = formats.newer_format(crash, table) or copies.other_copy(crash) or formats.unheard_of(crash, table)
        if answer or crash.cause != "package-version-mismatch":
            return answer
    if crash.cause == "unknown" and not crash.frames and (newer := formats.newer_model_type(crash)):
        return newer
    changed = changes.changed_code(crash)
    if isinstance(symptom, AbsentAttribute):
        changed = mistakes.absent_argument(crash, symptom, None if changed and changed.ways else changed) or changed
    return changed or _unexplained(crash, symptom)


def _unexplained(crash: Crash, symptom: Symptom | None) -> ReleaseAnswer | None:
    """The message is that of a version conflict, but the history does not show between which releases."""
    running = crash.running
    packages = [name for name in running.packages if name != "torch"][:2]
    if crash.cause != "package-version-mismatch" or not packages:
        return None
    reason = Text(
        "The error comes through {releases}, but dryfit's release history does not show which release would avoid it.",
        releases=join(map(running.describe, packages), Text(" and ")),
    )
    provider = package_of(symptom.module) if isinstance(symptom, AbsentName) else None
    if symptom and provider and provider != packages[0]:
        message = disagreement(symptom, running, packages[0], provider, False)
        return ReleaseAnswer(message=message, reasons=(reason,), packages=(packages[0], provider), name=symptom.name)
    return ReleaseAnswer(cause=None, reasons=(reason,), packages=tuple(packages))


def _from_names(crash: Crash, symptom: Symptom) -> ReleaseAnswer | Finding | None:
    proof = proofs.Proof(crash, symptom)
    if isinstance(symptom, AbsentName) and not symptom.module:
        return _misjudged_import(proof) or proofs.undeclared_import(proof)
    if isinstance(symptom, AbsentAttribute) and (skipped := skipped_setup(crash, symptom)):
        return skipped
    if (
        answer := exports.renamed_package(crash, symptom)
        or proof.answer()
        or mistakes.typo(proof)
        or mistakes.own_override(proof)
    ):
        return answer
    if isinstance(symptom, AbsentAttribute) and (tested := changes.tested_later(crash, symptom, proof.site)):
        return tested
    if never := mistakes.never_there(proof):
        # It is a bug in a library or in what it was given, so only the evidence of changed code counts.
        changed = changes.changed_code(replace(crash, cause="unknown"))
        if changed is None or changed.cause:
            return changed or never
        return replace(never, reasons=changed.reasons, advice=changed.advice)
    if not (proof.supply and proof.is_supplied()):
        return None
    package = proof.supply.home.package
    stated, oldest = crash.running.stated.version(package), proof.supply.home.versions[0]
    if stated and stated < oldest:
        user = None if proof.is_own else proof.place.package if proof.place else ""
        message = disagreement(symptom, crash.running, user, package, False)
        reason = Text("It works from {package} {links} on.", package=package, links=oldest)
        ways = {package: partial(proof.supply.works, package)}
        return ReleaseAnswer(message=message, reasons=(reason,), ways=ways, packages=(package,), name=symptom.name)
    if other := copies.other_copy(crash):
        return other
    if not isinstance(symptom, AbsentName):
        return copies.before_history(crash, symptom, proof.supply)
    if proof.place and proof.place.package == package:
        return copies.mixed_files(symptom, package, crash.running)
    return _linked(crash, symptom) or copies.hidden_error(crash, symptom, package)


def _misjudged_import(proof: proofs.Proof) -> ReleaseAnswer | None:
    """A library imports an optional package only if it is there, so its test for that has gone wrong."""
    site, running = proof.site, proof.running
    uses = site.uses(proof.symptom, running.version(site.known)) if site and not site.name else []
    is_tested = uses and all(any(re.fullmatch(r"\w+_available\(\)", term) for term in use.guard) for use in uses)
    if not is_tested or running.stated.has(proof.symptom.name):
        return None
    crash = replace(proof.crash, cause="package-version-mismatch")
    answer = made_apart(crash, []) or odd_one_out(crash)
    if not (site and answer):
        return None
    message = Text(
        "{user} takes the optional package {name} for installed, though it is not",
        user=running.named(site.known.package),
        name=proof.symptom.name,
    )
    return replace(answer, cause=crash.cause, message=message)


def _linked(crash: Crash, symptom: Symptom | None) -> Finding | None:
    """What the linker finds while the job imports its libraries. A lazy import hides the error that it meets."""
    if not crash.running.stated.packages:
        return None
    from dryfit.logs.releases.pinning import CrashPath
    from dryfit.readers.linking.breaks import LinkRequest
    from dryfit.readers.linking.findings import finding
    from dryfit.readers.linking.link import link

    path, environment = CrashPath(crash, symptom), crash.running.stated
    for each in link(LinkRequest(environment, [path.entries], None, path.mounts)).diagnoses:
        if each.is_conflict and (each.fault.kind == "build" or (symptom and not each.fault.site.name)):
            found = finding(each, environment)
            hides = Text("The import of {name} hides this error.", name=symptom.name) if symptom else ""
            return replace(found, severity="error", explanation=join([found.explanation, hides]))
    return None


def _applied(finding: Finding, answer: ReleaseAnswer, crash: Crash, symptom: Symptom | None) -> Finding:
    running, pinned = crash.running, []
    if answer.ways:
        from dryfit.logs.releases.pinning import CrashPath

        pinned = list(CrashPath(crash, symptom).pins(answer))
    reasons = list(answer.reasons)
    if answer.ways and not pinned:
        reasons.append(_why_no_pins(answer, running))
    if pinned and running.is_from_log:
        reasons.append(Text("With --python or --requirements, the pins also cover the other packages."))
    facts = {**finding.facts, **({"packages": list(answer.packages)} if answer.packages else {})}
    listed = (Evidence(running.describe(name), *running.stated.listed_at(name)) for name in answer.packages)
    finding = replace(finding, facts=facts, evidence=finding.evidence + tuple(each for each in listed if each.file))
    if answer.cause is None:
        # The advice for an unknown error is only how to learn more.
        usual = () if pinned else finding.fixes
        fixes = (*pinned, *((*answer.advice, *usual) if finding.cause == "unknown" else (*usual, *answer.advice)))
        return replace(finding, explanation=join([finding.explanation, *reasons]), fixes=fixes)
    fixes = (*answer.advice, *pinned, *answer.last_resorts) or CATALOGUE[answer.cause].fixes
    return replace(
        finding,
        cause=answer.cause,
        message=answer.message,
        confidence=answer.confidence,
        explanation=join(reasons),
        facts={**facts, "name": answer.name} if answer.name else facts,
        fixes=fixes,
    )


def _why_no_pins(answer: ReleaseAnswer, running: RunningReleases) -> Text:
    python = running.stated.python
    for package, way in answer.ways.items():
        known = history(package)
        later = (each for each in known.releases if each.version > running.version(known)) if known else ()
        release = next((each for each in later if holds(way, each.version)), None)
        if python and release and f"{python.major}.{python.minor}.99" not in SpecifierSet(release.requires_python):
            return Text(
                "{release} needs Python {needed}, and the job has {python}.",
                release=f"{package} {release.version}",
                needed=release.requires_python,
                python=python,
            )
    return Text("dryfit found no such release that the other packages allow.")


def _with_limits(finding: Finding, crash: Crash) -> Finding:
    """Say so where a release on the path is newer than the index."""
    running = crash.running
    for package in running.packages if finding.cause in _OF_NAMES + _OF_WORDS else ():
        known, stated = history(package), running.stated.version(package)
        if known and stated and known.is_newer(stated):
            newer = Text(
                "{release} is newer than dryfit's release history, which ends at {newest}.",
                release=running.describe(package),
                newest=known.newest,
            )
            confidence = "likely" if finding.confidence == "certain" else finding.confidence
            return replace(finding, confidence=confidence, explanation=join([finding.explanation, newer]))
    return finding
