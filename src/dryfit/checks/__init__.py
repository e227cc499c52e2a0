"""The rules that hold for any framework, in the order in which a job would meet their faults."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from dryfit import memory
from dryfit.checks import (
    adapter,
    cards,
    data,
    defects,
    environment,
    files,
    host,
    lora,
    model_type,
    options,
    parallel,
    positions,
    tokens,
    weights,
)
from dryfit.context import Context
from dryfit.report import Outcome

RULES: tuple[Callable[[Context], Iterable[Outcome]], ...] = (
    environment.check,
    files.check,
    model_type.check,
    weights.check,
    adapter.check,
    lora.check,
    defects.check,
    options.check,
    parallel.check,
    tokens.check,
    positions.check,
    data.check,
    cards.check,
    memory.check,
    host.check,
)
