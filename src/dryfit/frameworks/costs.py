"""What every framework tells the memory rule: its edits that save memory, and why a job has no estimate."""

from __future__ import annotations

from dryfit.edits import Edit, SetOption
from dryfit.options import Parsed
from dryfit.text import Text


def changes(options: Parsed, **values: object) -> tuple[Edit, ...]:
    return tuple(SetOption(options.get(name), value) for name, value in values.items())


def no_estimate(feature: str | None) -> str:
    """For `Job.unmodelled`, which is empty where there is no such feature."""
    if feature is None:
        return ""
    return Text(f"dryfit has no model of the memory under {feature}", f"dryfit 无法预测使用 {feature} 时的显存")
