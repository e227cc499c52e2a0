"""The number of a record in the job's own data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def own_numbers(dataset: Any) -> Callable[[int], int]:
    """From an index to the record's number, from 1, before a subset or a shuffle that only reorders."""
    if type(dataset).__name__ == "Subset" and hasattr(dataset, "indices"):
        inner = own_numbers(dataset.dataset)
        return lambda index: inner(int(dataset.indices[index]))
    if type(dataset).__module__ == "datasets.arrow_dataset" and getattr(dataset, "_indices", None) is not None:
        order = dataset._indices.column(0).to_numpy()
        return lambda index: int(order[index]) + 1
    return lambda index: index + 1
