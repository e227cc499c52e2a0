"""Reads an `Architecture` from a config.json."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dryfit.catalog.models import model_facts
from dryfit.core.modelling.family import Family
from dryfit.readers.model.architecture.decoder import decoder_of
from dryfit.readers.model.architecture.families import families
from dryfit.readers.model.architecture.layout import Architecture
from dryfit.readers.model.architecture.towers import with_tower
from dryfit.readers.model.architecture.values import Config, Incomplete


def describe(config: Mapping[str, Any], family: Family | None = None) -> Architecture | None:
    """Return None if the architecture is not modelled. `family` is by default that of the config's model type."""
    model_type = str(config.get("model_type"))
    try:
        if "vision_config" in config and model_type in model_facts("towers"):
            return with_tower(model_type, config)
        family = family or families().get(model_type)
        return decoder_of(model_type, Config.of(config, family)) if family else None
    except Incomplete:
        return None
