"""dryfit finds what disagrees in a language-model job: before it runs, while it runs, and after it crashed."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dryfit.api.check import check as check
    from dryfit.api.explain import explain as explain
    from dryfit.errors import UsageError as UsageError
    from dryfit.probe.notebook import guard as guard
    from dryfit.rehearsal.pipeline import rehearse as rehearse
    from dryfit.report import Finding as Finding
    from dryfit.report import Report as Report

# Imported on first use, so that `dryfit --help` pays for none of them.
_HOMES = {
    "check": "dryfit.api.check",
    "explain": "dryfit.api.explain",
    "rehearse": "dryfit.rehearsal.pipeline",
    "guard": "dryfit.probe.notebook",
    "Finding": "dryfit.report",
    "Report": "dryfit.report",
    "UsageError": "dryfit.errors",
}
__all__ = ["Finding", "Report", "UsageError", "check", "explain", "guard", "rehearse"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dryfit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
