"""`check`: read the job, run the rules."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from dryfit.catalog.manifests import core_packages, engines
from dryfit.catalog.plugins import Plugin, PluginFailure, attempt, load_failures
from dryfit.commands.cells import in_cells, notebook_of
from dryfit.commands.coverage import gaps, with_next_command, with_variables
from dryfit.commands.loading.doubts import as_started, without_repeats
from dryfit.commands.loading.load import Loaded, LoadedJob, is_saved, load
from dryfit.commands.plugins import validated, with_broken_plugins
from dryfit.core.options import JobSource, Options
from dryfit.core.report import Finding, JobSummary, Memory, Outcome, Part, Report, Skipped, doubted
from dryfit.frameworks import adapter_of
from dryfit.frameworks.shared.tested import allow_for_releases
from dryfit.frameworks.shared.unread import needed_parts, unaccounted
from dryfit.readers.context import Context

if TYPE_CHECKING:
    from dryfit.rules import Rule

# Named in reports beside the job's own packages, because maintainers ask for them.
_STACK = ("torch", *core_packages(), "deepspeed", "bitsandbytes", "flash-attn")
_COMPARED = ("saved", "serve", "export")  # with the rows of their training, where that job is known


def check(job: JobSource | Any, **options: Any) -> Report:
    """Find a job's mistakes without running it.

    `job` is a file, a saved model, the text of a command, a list of its words, or a live Trainer, whose
    datasets and collator are called and then put back as they were. The options are those of the command line:
    `python`, `requirements`, `gpu`, `gpu_count`, `download_data`, `tokenizer`, `base`, `trained_by`, `ignore` and
    `ray`; and `cwd`, the folder that the job starts in.
    """
    chosen = Options(**options)
    if not isinstance(job, os.PathLike | Sequence):
        from dryfit.commands.live import check_trainer

        return check_trainer(job, chosen).ignoring(chosen.ignore)
    report = check_loaded(load_any(job, chosen), with_memory=chosen.gpu is not None)
    report = in_cells(report, notebook_of(job, chosen.cwd))
    return with_next_command(with_broken_plugins(report).ignoring(chosen.ignore), job, chosen)


def load_any(job: JobSource, options: Options) -> Loaded:
    """Read a job, or a saved model."""
    if not is_saved(job, options):
        return load(job, options)
    from dryfit.commands.loading.saved import load_saved

    assert isinstance(job, str | os.PathLike)
    return load_saved(job, options)


def outcomes_of(job: LoadedJob, loaded: Loaded) -> list[Outcome]:
    """What reading one job and running every rule on it shows."""
    attempt(job.manifest.plugin if job.manifest else None, job.context.start_loading)
    # Imported only now, while the tokenizer loads.
    from dryfit.rules import EARLY_RULES, RULES, SAVED_RULES, plugin_rules
    from dryfit.rules.packages.reconciling import reconciled

    command = job.context.job.command
    # A built-in rule that fails on a plug-in's job was most likely given a malformed job.
    own = job.manifest.plugin if job.manifest else None
    rules = [(own, rule) for rule in ((adapter_of(job.manifest).check, *RULES) if job.manifest else SAVED_RULES)]
    rules += _of_engines(job.context)
    found = list(job.outcomes)
    early = {rule: attempt(own, partial(_apply, rule, job.context)) for rule in EARLY_RULES if job.manifest}
    for plugin, rule in (*rules, *plugin_rules()):
        outcomes = early[rule] if rule in early else attempt(plugin, partial(_apply, rule, job.context))
        found += [outcomes] if isinstance(outcomes, PluginFailure) else doubted(outcomes, *job.context.job.doubts)
    found += [failure for plugin, failure in load_failures().items() if plugin == own]
    found = list(allow_for_releases(reconciled(found, job.context), job.context.job, job.context.target.environment))
    found = as_started(found, loaded.script, command)
    return [*found, *unaccounted(found, job.context.job)]


def _of_engines(context: Context) -> list[tuple[Plugin | None, Rule]]:
    """The rules of the installed serving engines for a job that trains an adapter."""
    job, environment = context.job, context.target.environment
    installed = (m for m in engines() if job.lora and job.has_rows and environment.version(m.package or ""))
    return [(m.plugin, rule) for m in installed if (rule := getattr(adapter_of(m), "check_training", None))]


def _apply(rule: Rule, context: Context) -> list[Outcome]:
    return validated(rule(context))


def check_loaded(loaded: Loaded, with_memory: bool = False) -> Report:
    """The report on all jobs of a script. With `with_memory`, a pass needs a memory verdict too."""
    needed: tuple[Part, ...] = ("memory",) if with_memory else ()
    outcomes: list[Outcome] = []
    missing = []
    for job in loaded.jobs:
        found = outcomes_of(job, loaded)
        job.context.release()  # a sweep may name many models
        outcomes += found
        exceeds = any(isinstance(o, Memory) and 0 < (o.capacity_bytes or 0) < o.needed_bytes for o in found)
        compared: tuple[Part, ...] = ("rows",) if job.context.trained and job.context.job.task in _COMPARED else ()
        unexamined = gaps(found, (*needed_parts(job.context.job), *compared, *(("memory",) if exceeds else needed)))
        missing += with_variables(unexamined, job.context.job.command)
    missing += gaps(loaded.outcomes, ())
    # Shell errors are reported last: a paste often loses a backslash that the real script has.
    outcomes += loaded.outcomes
    if not loaded.jobs:
        outcomes = [outcome for outcome in outcomes if isinstance(outcome, Finding | Skipped)]
    report = Report.of(without_repeats(outcomes), job=summarise(loaded), gaps=tuple(dict.fromkeys(missing)))
    return replace(report, findings=tuple(sorted(report.findings, key=_rank)))


def summarise(loaded: Loaded) -> JobSummary:
    if not loaded.jobs:
        return JobSummary(command=loaded.script.commands[-1].text if loaded.script.commands else None)
    context = loaded.jobs[0].context
    job, environment = context.job, context.target.environment
    versions = {"python": environment.python} | {name: environment.version(name) for name in (*job.packages, *_STACK)}
    known = {name: str(version) for name, version in versions.items() if version}
    return JobSummary(job.framework, job.parallel.world_size, job.command.text, known)


def _rank(finding: Finding) -> tuple[bool, bool, bool]:
    return finding.severity != "error", finding.severity == "note", finding.confidence == "possible"
