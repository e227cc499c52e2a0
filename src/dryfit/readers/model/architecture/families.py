"""The model types that dryfit can describe, from catalog/models/families.toml."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from dryfit.catalog.models import model_facts
from dryfit.core.modelling.family import Family


@cache
def families() -> Mapping[str, Family]:
    found: dict[str, Family] = {}
    for model_type, entry in model_facts("families").items():
        changes = dict(entry)
        try:
            base = found[changes.pop("like")] if "like" in changes else Family(names={})
            found[model_type] = base.but(**changes)
        except (KeyError, TypeError) as error:
            raise ValueError(f"families.toml, [{model_type}]: {error!r}") from error
    return found
