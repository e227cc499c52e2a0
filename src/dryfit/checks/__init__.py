"""The rules that hold for any framework, in the order in which a job would meet their faults."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dryfit.checks import options, parallel
from dryfit.context import Context
from dryfit.report import Outcome

RULES: tuple[Callable[[Context], Iterable[Outcome]], ...] = (
    options.check,
    parallel.check,
)
