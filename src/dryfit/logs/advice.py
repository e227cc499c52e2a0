"""Gives a finding the fixes that fit the place where the job failed, from the packages' `logs.toml`."""

from __future__ import annotations

import re
from dataclasses import replace

from dryfit.catalog.log_hints import PlaceAdvice, all_hints
from dryfit.core.report import Finding, Fix
from dryfit.logs.case import Case
from dryfit.logs.frames import spell
from dryfit.logs.programs import named_in


def fitting(finding: Finding, case: Case) -> PlaceAdvice | None:
    """The first entry that fits. A framework's entries come before those of the libraries."""
    entries = [entry for hints in all_hints() for entry in hints.advice if finding.cause in entry.causes]
    frames = spell(case.frames) or "\n".join(spell(each.frames) for each in case.failures if not each.survived)
    found = next((entry for entry in entries if _fits(entry, case, frames)), None)
    if found or frames.strip() or not (modules := [each.module for each in named_in(case)[:1] if each.module]):
        return found
    # A report without a traceback is taken to have failed in the program that it is about.
    fitting = (entry for entry in entries if entry.reads and _fits(entry, case, f"{modules[0]}/__init__.py"))
    return next((replace(entry, is_a_guess=True) for entry in fitting), None)


def with_advice(finding: Finding, entry: PlaceAdvice | None, case: Case) -> Finding:
    if entry is None:
        return finding
    page_fixes = case.finding().fixes
    own = [fix for fix in finding.fixes if fix not in page_fixes]  # from the error's numbers
    fixes = (*own, *map(Fix, entry.fixes), *(page_fixes if entry.keeps_usual else ()))
    if entry.becomes:
        finding = case.recast(finding, entry.becomes, "")
    confidence = "possible" if entry.is_a_guess else finding.confidence
    return replace(finding, message=entry.means or finding.message, fixes=fixes, confidence=confidence)


def with_general_advice(finding: Finding, log: str) -> Finding:
    """For a finding that has no traceback or message: put first the fixes of the entries that need neither."""
    entries = (entry for hints in all_hints() for entry in hints.advice if finding.cause in entry.causes)
    fitting = [entry for entry in entries if not (entry.under or entry.reads) and re.search(entry.near, log)]
    return replace(finding, fixes=(*(Fix(fix) for entry in fitting for fix in entry.fixes), *finding.fixes))


def beside_history(advised: Finding, answered: Finding, entry: PlaceAdvice) -> Finding:
    """Keep advice for this very error beside what the release history infers. Exact pins stay first."""
    if any(fix in answered.fixes for fix in advised.fixes):
        return answered
    has_pins = any(fix.requirements for fix in answered.fixes)
    is_inferred = "name" not in answered.facts and advised.cause == answered.cause  # from dates, or from changed code
    if entry.means and ("==" in entry.fixes[0] or is_inferred) and not (entry.after_pins or entry.is_a_guess):
        return replace(advised, fixes=(*advised.fixes, *(fix for fix in answered.fixes if fix.requirements)))
    return replace(answered, fixes=(*answered.fixes, *advised.fixes)) if has_pins else advised


def _fits(entry: PlaceAdvice, case: Case, frames: str) -> bool:
    asked = (
        (entry.under, frames),
        (entry.reads, case.root.event.message),
        (entry.near, case.reading.text),
    )
    return all(re.search(pattern, text) for pattern, text in asked if pattern)
