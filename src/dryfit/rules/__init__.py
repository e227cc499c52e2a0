"""The rules that apply to any framework, in the order in which a job would hit the errors that they find."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module

from dryfit.catalog import plugins
from dryfit.core.report import Outcome
from dryfit.readers.context import Context
from dryfit.rules import data, learning, memory, stages
from dryfit.rules.machine import gpu, host
from dryfit.rules.model import (
    check_adapters,
    check_finished,
    files,
    keys,
    lora,
    misread,
    model_type,
    positions,
    tokens,
    weights,
)
from dryfit.rules.options import launch, parallel, precision
from dryfit.rules.packages import defects, links, versions

Rule = Callable[[Context], Iterable[Outcome]]


def _rollout(context: Context) -> Iterable[Outcome]:
    return import_module("dryfit.rules.options.rollout").check(context) if context.job.rollout else ()


RULES: tuple[Rule, ...] = (
    versions.check,
    files.check,
    model_type.check,
    misread.check,
    keys.check,
    weights.check,
    check_adapters,
    lora.check,
    defects.check,
    links.check,
    precision.check,
    parallel.check,
    launch.check,
    tokens.check,
    check_finished,
    positions.check,
    data.check,
    learning.check,
    stages.check,
    gpu.check,
    memory.check,
    _rollout,
    host.check,
)
# These need no tokenizer, so they run first, while it loads. Their outcomes keep their place.
EARLY_RULES: tuple[Rule, ...] = (versions.check, links.check)
# For a saved model, which no program is about to run.
SAVED_RULES: tuple[Rule, ...] = (
    files.check,
    model_type.check,
    misread.check,
    keys.check,
    weights.check,
    check_adapters,
    tokens.check,
    check_finished,
    stages.check,
)


def plugin_rules() -> list[tuple[plugins.Plugin, Rule]]:
    """Return the plug-ins' rules. Each is imported when it is called, so a failed import is a failure of the rule."""
    return [(plugin, partial(_call, plugin)) for plugin in plugins.of_group(plugins.RULES)]


def _call(plugin: plugins.Plugin, context: Context) -> Iterable[Outcome]:
    rule: Rule = plugin.function()
    return rule(context)
