"""Which fix to apply next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dryfit.api.check import check_loaded
from dryfit.api.load import Loaded
from dryfit.context import Context
from dryfit.edits import Require, SetAside
from dryfit.report import Finding, Fix

# Mistakes of form do not depend on each other, or on anything else in the job.
_OF_FORM = ("broken-shell-command", "unknown-flag")


@dataclass(frozen=True)
class Step:
    """Fixes that are applied together, all to one job."""

    context: Context | None
    fixes: tuple[tuple[Finding, Fix], ...]


def _has(fix: Fix, kind: type) -> bool:
    return any(isinstance(edit, kind) for edit in fix.edits)


def _alternatives(finding: Finding) -> list[Fix]:
    """A flag is preferred to another version."""
    if finding.severity == "note" or (finding.severity == "warning" and finding.confidence == "possible"):
        return []
    return sorted((fix for fix in finding.fixes if fix.automatic), key=lambda fix: _has(fix, Require))


def findings_of(loaded: Loaded) -> list[tuple[Context | None, Finding]]:
    """Each with the job that it is about."""
    parts = [Loaded(loaded.script, (job,), loaded.outcomes) for job in loaded.jobs] or [loaded]
    return [(part.jobs[0].context if part.jobs else None, f) for part in parts for f in check_loaded(part).findings]


def steps(findings: list[tuple[Context | None, Finding]]) -> Iterator[Step]:
    """Best first. One cause at a time, root cause first, since mending it may make the others go away.

    Records are set aside last, once no other change could save them.
    """
    options = [(context, finding, fix) for context, finding in findings for fix in _alternatives(finding)]

    def together(kind: type | None) -> Iterator[Step]:
        """All of one kind at once, which saves reading the data for each."""
        first = [(c, f, fix) for c, f, fix in options if fix is _alternatives(f)[0]]
        chosen = [(c, f, fix) for c, f, fix in first if (_has(fix, kind) if kind else f.cause in _OF_FORM)]
        if chosen:
            yield Step(chosen[0][0], tuple((f, fix) for c, f, fix in chosen if c is chosen[0][0]))

    yield from together(None)
    for context, finding, fix in sorted(options, key=lambda o: (o[1].cause not in _OF_FORM, o[1].severity != "error")):
        if all(isinstance(edit, Require) for edit in fix.edits) and fix is _alternatives(finding)[0]:
            yield from together(Require)
        if not _has(fix, SetAside) and not _has(_alternatives(finding)[0], SetAside):
            yield Step(context, ((finding, fix),))
    yield from together(SetAside)
    yield from (Step(context, ((finding, fix),)) for context, finding, fix in options)
