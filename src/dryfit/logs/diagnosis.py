"""Build the report from the parsed logs: the root cause, other findings, and what the logs do not show."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from dryfit.catalog.causes import CATALOGUE
from dryfit.core.causes import Cause
from dryfit.core.report import Checked, Finding, JobSummary, Outcome, Report, Severity, Skipped
from dryfit.core.text import Text, join
from dryfit.logs import (
    advice,
    allocations,
    collectives,
    defects,
    flags,
    hangs,
    index_errors,
    modules,
    remedies,
    shapes,
    updating,
)
from dryfit.logs.case import Case, shorten
from dryfit.logs.failures import Failure, find_failures
from dryfit.logs.rank_states import list_echoes, rank_states
from dryfit.logs.ranking import Ranking, Weight, rank_failures
from dryfit.logs.ranks import name_ranks
from dryfit.logs.reading import Reading
from dryfit.logs.releases import with_releases

# For each cause, the functions that make its finding more exact from the frames and numbers, in order.
_REFINEMENTS: dict[Cause, tuple[Callable[[Finding, Case], Finding], ...]] = {
    "index-out-of-range": (index_errors.which_table,),
    "shape-mismatch": (shapes.which_sizes,),
    "gpu-out-of-memory": (allocations.read_amounts,),
    "collective-timeout": (collectives.compare_waits,),
    "incompatible-options": (flags.legal_rank,),
    "unknown-flag": (flags.refused_flags,),
}
_ASYNCHRONOUS = re.compile(r"device-side assert|asynchronously|CUDA error\(7\d\d\)|illegal memory|launch failure")
_BLOCKING = re.compile(r"(?<!passing )(?:CUDA|HIP|ASCEND)_LAUNCH_BLOCKING=1")
_LISTED = 8  # errors that the job survived


def diagnose_reading(reading: Reading, failed: bool = False, exited_0: bool = False) -> Report:
    failures = find_failures(reading)
    if exited_0 and not any(failure.ends_process or failure.role == "echo" for failure in failures):
        failures = [replace(failure, survived=True) for failure in failures]
    ranking = rank_failures(failures, failed)
    versions = {name: str(version) for name, version in reading.mentions.by_package.items()}
    outcomes: list[Outcome] = []
    if ranking:
        outcomes += _errors(ranking, failures, reading)
    elif failed:
        message = Text("the job failed without printing an error")
        outcomes.append(
            Finding(cause="unknown", message=message, confidence="possible", fixes=CATALOGUE["unknown"].fixes)
        )
    found = {outcome.cause for outcome in outcomes if isinstance(outcome, Finding)}
    curves = list(_on_curves(reading, crashed=bool(found)))
    outcomes += [*curves, *_remarks(failures, reading, found)]
    if not (found or exited_0 or any(isinstance(outcome, Finding) for outcome in curves)):
        outcomes += hangs.waiting_place(reading)
    outcomes += _coverage(reading, bool(found), bool(failures or curves))
    report = Report.of(outcomes, job=JobSummary(versions=versions))
    if ranking is None:
        return report
    return replace(report, ranks=rank_states(ranking, report.findings[0]), echoes=list_echoes(ranking))


def _on_curves(reading: Reading, crashed: bool) -> Iterator[Outcome]:
    """Yield what the logged numbers show. The crash of a job stays its only error."""
    if not reading.curves:
        return
    from dryfit.logs.curves.findings import judge

    for outcome in judge(reading.curves):
        if isinstance(outcome, Finding):
            outcome = advice.with_general_advice(outcome, reading.text) if outcome.severity == "error" else outcome
            yield replace(outcome, severity="warning") if crashed else outcome
        else:
            yield outcome


def _errors(ranking: Ranking, failures: Sequence[Failure], reading: Reading) -> Iterator[Finding]:
    case = Case(ranking.root, ranking.first, ranking.rank, failures, reading)
    root = case.finding()
    if root.cause == "unknown":
        explanation = CATALOGUE["unknown"].misleading if ranking.weight >= Weight.LOGGED else ""
        root = replace(root, message=_unknown(ranking), explanation=explanation)
    root = _refined(root, case)
    if ranking.doubtful:
        root = replace(root, confidence="possible")
    yield replace(root, explanation=join([_who(ranking, root), root.explanation, _stack_caveat(case, root)]))
    for other in ranking.others:
        case = Case(other, other.event, other.event.rank, failures, reading)
        finding = _refined(case.finding(), case)
        if finding.cause != root.cause:
            yield replace(finding, severity="warning")


def _refined(finding: Finding, case: Case) -> Finding:
    for step in _REFINEMENTS.get(finding.cause, ()):
        finding = step(finding, case)
    entry = advice.fitting(finding, case)
    advised = advice.with_advice(finding, entry, case)
    if entry and entry.means and not entry.after_pins and advised.cause == "unknown":  # no cause, but it is understood
        return advised
    finding = remedies.with_own_remedy(advised, case)
    known = defects.with_known_defect(finding, case)
    if known is not finding:
        return known
    answered = with_releases(finding, case)
    if entry and answered.confidence != "certain":
        return advice.beside_history(advised, answered, entry)
    if answered.cause == "package-missing" and answered.fixes == CATALOGUE[answered.cause].fixes:
        answered = modules.with_origin(answered, case)
    return updating.with_update(answered, case)


def _unknown(ranking: Ranking) -> Text:
    if ranking.first.kind == "stack":
        return Text("the traceback is cut off before the line that names its error")
    if ranking.weight == Weight.ECHO:
        return Text("the job failed, but the log holds only errors that follow from the first one")
    said = shorten(ranking.first.headline)
    return Text("the job failed with an error that dryfit does not know: {said}", said=said)


def _who(ranking: Ranking, finding: Finding) -> str:
    rank, ranks = finding.facts.get("rank"), ranking.root.ranks
    if rank is None or ranking.root.cause == "collective-timeout":
        return ""
    if len(ranks) > 1 and ranking.root.event.kind != "line":
        named = name_ranks(ranks)
        return Text("The same error is on {named}; rank {rank} shows it first.", named=named, rank=rank)
    return Text("Rank {rank} failed first.", rank=rank)


def _stack_caveat(case: Case, finding: Finding) -> str:
    asynchronous = case.root.event.kind == "assert" or _ASYNCHRONOUS.search(case.root.event.message)
    if not asynchronous or CATALOGUE[finding.cause].traceback_is_exact or _BLOCKING.search(case.reading.text):
        return ""
    return Text(
        "The GPU reports errors late, so the traceback may show a later call than the one at fault; "
        "CUDA_LAUNCH_BLOCKING=1 makes it exact."
    )


def _remarks(failures: Sequence[Failure], reading: Reading, found: Collection[str]) -> Iterator[Finding]:
    """Yield warnings of silent faults and, if no cause was found, the known errors that did not end the job."""
    advanced = any(parsed.progress.advanced for parsed in reading.logs)
    telling = (f for f in reversed(failures) if f.role in ("warning", "cause") and f.cause not in found)
    for failure in list(reversed({failure.cause: failure for failure in telling}.values()))[:_LISTED]:
        case = Case(failure, failure.event, failure.event.rank, failures, reading)
        finding = advice.with_advice(case.finding(), advice.fitting(case.finding(), case), case)
        if failure.role == "warning":
            yield replace(finding, severity="warning" if finding.confidence == "likely" else "note")
        elif set(found) - {"unknown"} or failure.event.aside:
            continue
        elif not advanced:
            yield replace(finding, severity="warning", confidence="possible")
        elif not failure.is_warning:
            lead = Text("the job went on after this error: ")
            severity: Severity = "warning" if failure.ends_process else "note"
            message = join([lead, finding.message], "")
            yield replace(finding, severity=severity, message=message, explanation="", evidence=finding.evidence[:1])


def _coverage(reading: Reading, failed: bool, understood: bool) -> Iterator[Checked | Skipped]:
    lines, files = sum(parsed.kept.lines for parsed in reading.logs), len(reading.logs)
    check = Text("{lines:line(s)} in {files:log(s)}", lines=lines, files=files)
    if not (failed or understood or any(parsed.progress.seen for parsed in reading.logs)):
        reason = Text("no error and no sign of a running job: give the job's whole output, standard error included")
        yield Skipped(Text("the log"), reason)
        return
    yield Checked(check)
    if not failed and not any(parsed.progress.finished or parsed.is_state for parsed in reading.logs):
        reason = Text(
            "the log has no error but no closing line either. If the job is gone, it was killed from outside: see "
            "`dmesg` or the scheduler. If it hangs, `dryfit run` names the rank that is behind"
        )
        yield Skipped(Text("how the job ended"), reason)
    if not all(parsed.kept.complete for parsed in reading.logs):
        reason = Text("it holds more different errors than dryfit keeps; the earliest and the latest were read")
        yield Skipped(Text("the middle of the log"), reason)
