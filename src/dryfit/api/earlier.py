"""A file that is missing now may be on another machine, or be what an earlier program in the script writes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from dryfit import launch
from dryfit.job.command import Command
from dryfit.report import Finding, Outcome, Skipped
from dryfit.text import Text

_WRITERS = re.compile(
    r"cp|mv|ln|tar|unzip|g(un)?zip|wget|curl|git|rsync|scp|aws|gsutil|hf|huggingface-cli|modelscope|(ba)?sh|.*/.*"
)


def allow_for_earlier_steps(outcomes: Iterable[Outcome], script: launch.Script, command: Command) -> list[Outcome]:
    writer = earlier_writer(list(takewhile(lambda other: other.text != command.text, script.commands)))
    if not command.files_known:
        reason = Text(
            "the script writes it, or runs where dryfit cannot look", "它由脚本生成，或任务在 dryfit 看不到的地方运行"
        )
    elif writer:
        reason = Text(f"{writer.program.raw} runs first and may write it", f"{writer.program.raw} 先运行，可能会生成它")
    else:
        return list(outcomes)
    return [Skipped(o.message, reason) if isinstance(o, Finding) and _is_missing(o, command) else o for o in outcomes]


def earlier_writer(commands: Sequence[Command]) -> Command | None:
    """The last of `commands` that may leave a model, data or a config behind."""
    return next((c for c in reversed(commands) if launch.is_job(c) or _WRITERS.fullmatch(c.program.text or "/")), None)


def _is_missing(finding: Finding, command: Command) -> bool:
    if finding.cause == "config-invalid":
        files = (command.cwd / place.file for place in finding.evidence if place.file and place.line is None)
        return not all(map(os.path.exists, files))
    return finding.cause in ("model-not-found", "dataset-not-found")
