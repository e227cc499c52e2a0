"""Which modules PEFT picks for a LoRA config."""

from __future__ import annotations

import re
from collections.abc import Callable

from dryfit.readers.environment.packages import Environment
from dryfit.readers.model.architecture.layout import Architecture, Module
from dryfit.readers.python import search

Targets = tuple[str, ...] | str


def is_all_linear(targets: Targets) -> bool:
    return isinstance(targets, str) and targets.lower() == "all-linear"


def matcher(targets: Targets) -> Callable[[str], bool]:
    """A string is a pattern for the whole name; a list holds the ends of names. Raises `re.error`."""
    if isinstance(targets, str):
        pattern = re.compile(targets)
        return lambda name: pattern.fullmatch(name) is not None
    ends = tuple(f".{target}" for target in targets)
    return lambda name: f".{name}".endswith(ends)


def selector(targets: Targets) -> Callable[[str, Module], bool]:
    """Whether the module of this full name gets an adapter."""
    if is_all_linear(targets):
        return lambda _, module: module.kind == "linear" and module.role != "head" and not module.bare
    matches = matcher(targets)
    return lambda name, module: module.kind != "norm" and not module.bare and matches(name)


def default_targets(architecture: Architecture, environment: Environment) -> Targets:
    """What PEFT adapts when it is given no targets; empty where it asks for them."""
    installed = installed_defaults(environment)
    return architecture.family.lora_targets if installed is None else installed.get(architecture.model_type, ())


def installed_defaults(environment: Environment) -> dict[str, Targets] | None:
    """The installed PEFT's own table, by model type."""
    source = environment.source("peft.utils.constants")
    entries = search.constant(source, "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING")
    if not isinstance(entries, dict):
        return None
    return {name: names if isinstance(names, str) else tuple(names) for name, names in entries.items()}
