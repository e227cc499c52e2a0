"""A config's values, under the usual keys and with its family's defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dryfit.core.modelling.family import Family


class Incomplete(Exception):
    """The config lacks a number, or holds something else in its place, or selects what is not described."""


@dataclass(frozen=True)
class Config:
    given: Mapping[str, Any]
    family: Family

    @classmethod
    def of(cls, config: Mapping[str, Any], family: Family) -> Config:
        """Choose the family's variant, and give the values of its own keys their usual names."""
        family = family.variant(config)
        known = {**family.defaults, **config}
        usual = {key: known.get(own) for key, own in family.keys.items() if not own or known.get(own) is not None}
        return cls({**config, **usual}, family)

    def get(self, *keys: str) -> Any:
        """Return the value of the first of `keys` that the config sets, or else the family's default."""
        sources = (self.given, {key: value for key, value in self.family.defaults.items() if key not in self.given})
        return next((source[key] for source in sources for key in keys if source.get(key) is not None), None)

    def count(self, *keys: str, otherwise: int | None = None) -> int:
        value = self.get(*keys) or otherwise
        if type(value) is not int or value < 0:
            raise Incomplete
        return value

    def share(self, *keys: str) -> float:
        value = self.get(*keys)
        return value if isinstance(value, int | float) else 0.0

    def says(self, switch: bool | str) -> bool:
        return bool(self.get(switch) if isinstance(switch, str) else switch)
