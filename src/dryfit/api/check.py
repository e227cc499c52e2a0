"""`check`: read the job, run the rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from dryfit import launch
from dryfit.api.load import Loaded, LoadedJob, load
from dryfit.api.options import JobSource, Options
from dryfit.checks import RULES
from dryfit.job.command import Command
from dryfit.report import Finding, JobSummary, Outcome, Report, Skipped
from dryfit.text import Text

# Named in reports beside the job's own packages, because maintainers ask for them.
_STACK = ("torch", "transformers", "accelerate", "peft", "trl", "datasets", "deepspeed", "bitsandbytes", "flash-attn")
_WRITERS = re.compile(
    r"cp|mv|ln|tar|unzip|g(un)?zip|wget|curl|git|rsync|scp|aws|gsutil|hf|huggingface-cli|modelscope|(ba)?sh|.*/.*"
)


def check(job: JobSource, **options: Any) -> Report:
    """Find a job's mistakes without running it.

    `job` is a file, the text of a command, or a list of its words. The options are those of the command line:
    `python`, `requirements`, `gpu`, `tokenizer`, `ignore` and `ray`; and `cwd`, the folder that the job starts in.
    """
    chosen = Options(**options)
    return check_loaded(load(job, chosen)).ignoring(chosen.ignore)


def check_loaded(loaded: Loaded) -> Report:
    outcomes: list[Outcome] = []
    for job in loaded.jobs:
        found = [*job.outcomes, *job.framework.check(job.context)]
        found += [outcome for rule in RULES for outcome in rule(job.context)]
        outcomes += _allow_for_earlier_steps(found, loaded, job)
    # A lost backslash comes after the faults of the command that was meant: a paste loses them, a real script rarely.
    outcomes += loaded.outcomes
    if not loaded.jobs:
        outcomes = [outcome for outcome in outcomes if isinstance(outcome, Finding | Skipped)]
    report = Report.of(outcomes, job=summarise(loaded))
    return replace(report, findings=tuple(sorted(report.findings, key=_rank)))


def summarise(loaded: Loaded) -> JobSummary:
    if not loaded.jobs:
        return JobSummary(command=loaded.script.commands[-1].text if loaded.script.commands else None)
    context = loaded.jobs[0].context
    job, environment = context.job, context.site.environment
    versions = {"python": environment.python} | {name: environment.version(name) for name in (*job.packages, *_STACK)}
    known = {name: str(version) for name, version in versions.items() if version}
    return JobSummary(job.framework, job.parallel.world_size, job.command.text, known)


def _rank(finding: Finding) -> tuple[bool, bool, bool]:
    return finding.severity != "error", finding.severity == "note", finding.confidence == "possible"


def _allow_for_earlier_steps(outcomes: Iterable[Outcome], loaded: Loaded, job: LoadedJob) -> Iterator[Outcome]:
    """A file that is missing now may be on another machine, or be what an earlier program in the script writes."""
    command = job.context.job.command
    writer = earlier_writer(list(takewhile(lambda other: other.text != command.text, loaded.script.commands)))
    if not command.files_known:
        reason = Text(
            "the script writes it, or runs where dryfit cannot look", "它由脚本生成，或任务在 dryfit 看不到的地方运行"
        )
    elif writer:
        reason = Text(f"{writer.program.raw} runs first and may write it", f"{writer.program.raw} 先运行，可能会生成它")
    else:
        yield from outcomes
        return
    for outcome in outcomes:
        missing = isinstance(outcome, Finding) and outcome.cause in ("model-not-found", "dataset-not-found")
        yield Skipped(outcome.message, reason) if isinstance(outcome, Finding) and missing else outcome


def earlier_writer(commands: Sequence[Command]) -> Command | None:
    """The last of `commands` that may leave a model or data behind."""
    return next((c for c in reversed(commands) if launch.is_job(c) or _WRITERS.fullmatch(c.program.text or "/")), None)
