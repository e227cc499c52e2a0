"""How a finding names several ranks."""

from __future__ import annotations

from collections.abc import Iterable

_LISTED = 8  # runs of neighbouring ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 0-2, 5`, in either language."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    listed = ", ".join("-".join(map(str, run)) for run in runs[:_LISTED])
    return f"rank {listed}" + (f", … ({len(ordered)})" if len(runs) > _LISTED else "")
