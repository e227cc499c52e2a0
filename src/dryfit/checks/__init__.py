"""The rules that hold for any framework, in the order in which a job would meet their faults."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dryfit.checks import cards, environment, files, host, model_type, options, parallel, positions
from dryfit.context import Context
from dryfit.report import Outcome

RULES: tuple[Callable[[Context], Iterable[Outcome]], ...] = (
    environment.check,
    files.check,
    model_type.check,
    options.check,
    parallel.check,
    positions.check,
    cards.check,
    host.check,
)
