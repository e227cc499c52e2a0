"""`rehearse`: download what the job needs, run it confined on the CPU, and report what happened."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dryfit.catalog.manifests import listed
from dryfit.catalog.releases import Versions
from dryfit.commands.cells import in_cells, notebook_of
from dryfit.commands.check import summarise
from dryfit.commands.coverage import gaps, with_next_command
from dryfit.commands.loading.load import Loaded, load
from dryfit.commands.loading.target import target_of
from dryfit.commands.observed import OBSERVED_RULES, ROW_RULES, judge
from dryfit.core.command import Command
from dryfit.core.errors import UsageError
from dryfit.core.job import Job, Parallel
from dryfit.core.options import JobSource, Options, StrPath
from dryfit.core.remedy import RUN
from dryfit.core.report import Checked, Finding, Lengths, Memory, Outcome, Part, Report, Skipped, unreadable
from dryfit.core.setting import Origin, Setting
from dryfit.core.text import Text
from dryfit.probe.rehearsal.plan import DATA_SECONDS
from dryfit.readers.context import Context, Target
from dryfit.readers.hub.settings import Hub
from dryfit.readers.job_gpus import with_gpu_count
from dryfit.rules import memory
from dryfit.rules.data import template
from dryfit.rules.data.scanned import encoded_data
from dryfit.runtime.observed.job import Built
from dryfit.runtime.observed.rows import data_specs
from dryfit.runtime.rehearsal import data, gpu_only, hidden_conflicts, parallel, rewards
from dryfit.runtime.rehearsal.confinement import unavailable
from dryfit.runtime.rehearsal.false_failures import NEEDS_GPU, NEEDS_NETWORK, false_failure_reason, missing_file_reason
from dryfit.runtime.rehearsal.fetching import Fetcher, asked_for, named_by, only_on_huggingface
from dryfit.runtime.rehearsal.launch_plan import CannotRehearse, LaunchPlan, launch_plan_of
from dryfit.runtime.rehearsal.proofs import resume
from dryfit.runtime.rehearsal.proofs.judge import proved
from dryfit.runtime.rehearsal.run_result import RunResult, run_confined
from dryfit.runtime.rehearsal.substitutions import not_rehearsed, other_programs, substitutions

REHEARSAL = Text("the rehearsal")
TIMEOUT = 600


def rehearse(
    job: JobSource,
    *,
    timeout: float = TIMEOUT,
    data_seconds: float = DATA_SECONDS,
    log: StrPath | None = None,
    proofs: bool = True,
    prove_resume: bool = False,
    **options: Any,
) -> Report:
    """Run a job's real program on the CPU with a miniature model, changing none of the user's files.

    `job` and `options` are those of `check`. `timeout` bounds each run, and `data_seconds` the pass over each
    dataset. `log` is a file for the job's own output. `proofs` measures whether its steps train what they should, and
    `prove_resume` runs it twice more, to compare resuming with running on. A job that could not be rehearsed has the
    verdict "unknown", and `skipped` says why.
    """
    chosen = Options(**options, runs_here=True)
    report, _ = rehearsed(job, chosen, timeout, data_seconds, log, proofs, prove_resume)
    return with_next_command(report, job, chosen)


def rehearsed(
    job: JobSource,
    chosen: Options,
    timeout: float = TIMEOUT,
    data_seconds: float = DATA_SECONDS,
    log: StrPath | None = None,
    proofs: bool = False,
    prove_resume: bool = False,
) -> tuple[Report, RunResult | None]:
    """The report without its next command, and the run if there was one."""
    result = None
    loaded = load(job, replace(chosen, outputs={**chosen.outputs, "--log": log}) if log else chosen)
    outcomes: list[Outcome] = [outcome for outcome in loaded.script.outcomes if isinstance(outcome, Finding)]
    report = Report(job=summarise(loaded))
    if loaded.jobs and loaded.jobs[0].manifest and loaded.jobs[0].manifest.rehearses_reward_only:
        outcomes += _reward_only(loaded, chosen, timeout, log)
    try:
        launch = _launch(loaded, chosen, data_seconds)
        launch = replace(launch, plan=launch.plan._replace(proofs=proofs))
        result, fetcher = _run_with_downloads(launch, timeout, chosen.download_data)
        report = _described(report, result)
        if log:
            _save_log(result, Path(log))
        # The job runs on this machine's CPU, which says nothing about the GPU that it is meant for.
        target = replace(target_of(result.launch.command, chosen), this_machine=None)
        outcomes += _judged(result, fetcher, target, timeout)
        if prove_resume and not result.failed:
            outcomes += resume.prove(result, timeout)
        outcomes += [*not_rehearsed(result), *other_programs(result, loaded.script.commands)]
    except CannotRehearse as refusal:
        skipped = _could_not(refusal.reason)
        is_partial = any(isinstance(outcome, Checked) for outcome in outcomes)
        outcomes.append(replace(skipped, part="job", remedy=RUN) if is_partial else skipped)
    report = Report.of(outcomes, job=report.job, substitutions=report.substitutions, ranks=report.ranks)
    needed: list[Part] = ["rows"] if chosen.gpu is None else ["rows", "memory"]
    if any(skip.check in (REHEARSAL, gpu_only.MODEL) and skip.part == "model" for skip in report.skipped):
        needed.append("model")
    missing = tuple(replace(gap, remedy=gap.remedy or RUN) for gap in gaps(outcomes, needed) if report.checked)
    report = in_cells(report, notebook_of(job, chosen.cwd))
    return replace(report, gaps=missing).ignoring(chosen.ignore), result


def run_once(job: JobSource, options: Options) -> RunResult:
    """The rehearsal's run, not judged. Raises `CannotRehearse`."""
    return _run_with_downloads(_launch(load(job, options), options, DATA_SECONDS), TIMEOUT, options.download_data)[0]


def _launch(loaded: Loaded, options: Options, data_seconds: float) -> LaunchPlan:
    if reason := unavailable():
        raise CannotRehearse(reason)
    read_job = loaded.jobs[0].context.job if loaded.jobs else None
    return launch_plan_of(loaded.script.commands, read_job, options, data_seconds)


def _reward_only(loaded: Loaded, options: Options, timeout: float, log: StrPath | None) -> list[Outcome]:
    from dryfit.commands.reward_only import examine

    outcomes, result = examine(loaded, options, timeout)
    if log and result:
        _save_log(result, Path(log))
    return outcomes


def _could_not(reason: str) -> Skipped:
    return Skipped(
        REHEARSAL,
        Text("could not rehearse: {reason}. `dryfit check` and `dryfit run` still apply", reason=reason),
    )


def _run_with_downloads(launch: LaunchPlan, timeout: float, download_data: bool) -> tuple[RunResult, Fetcher]:
    fetcher = Fetcher(Context(launch.job, Target()).hub if launch.job else Hub.of(launch.command), download_data)
    fetcher.fetch(named_by(launch.job))
    if launch.job and only_on_huggingface(launch.job, fetcher.hub):
        launch = replace(launch, variables={**launch.variables, "USE_HF": "1", "USE_MODELSCOPE_HUB": "0"})
    while True:
        launch_with_files = replace(launch, variables={**launch.variables, **fetcher.variables})
        result = gpu_only.run_past_gpu_parts(launch_with_files, timeout)
        if not (result.failed and fetcher.fetch(asked_for(result.run.records))):
            return result, fetcher


def _save_log(result: RunResult, file: Path) -> None:
    try:
        file.write_text(result.run.log, "utf-8")
    except OSError as error:
        raise UsageError(Text("cannot write {file}: {strerror}", file=file, strerror=error.strerror)) from error


def _described(report: Report, result: RunResult) -> Report:
    job = replace(report.job, world_size=result.world, command=result.launch.command.text)
    return replace(report, job=job, substitutions=substitutions(result), ranks=result.run.report.ranks)


def _judged(result: RunResult, fetcher: Fetcher, target: Target, timeout: float) -> list[Outcome]:
    """What the run shows, and what the rules find in the job and the rows that it was seen to build."""
    versions = {name: target.environment.version(name) for name in listed("package")}
    try:
        ran = list(_failure(result, fetcher, versions) if result.failed else _success(result, timeout, versions))
    except CannotRehearse as refusal:
        if not (data_specs(result.observation) and _meant_to_train(result, refusal.reason)):
            raise
        # The model could not run, but the rows can still be compared with it.
        unrun = replace(
            _could_not(refusal.reason), part="model" if refusal.reason.startswith(NEEDS_GPU) else "job", remedy=RUN
        )
        return [unrun, *data.coverage(result), *_by_rules(result, target)]
    ruled = _by_rules(result, target)
    if result.failed:
        figures = (outcome for outcome in ruled if isinstance(outcome, Memory | Lengths))
        return [*data.as_ruled(ran, ruled), *_without_causes_of(data.silent_faults(result, ruled), ran), *figures]
    ruled = data.as_fed(result, ruled)
    return [*_without_causes_of(ran, ruled), *ruled]


def _meant_to_train(result: RunResult, reason: str) -> bool:
    """Whether the rehearsal cut a training short. One whose error the script caught would fail on a GPU too."""
    if result.first("training-raised") and not result.failed:
        return False
    return reason.startswith(NEEDS_GPU) or bool(Built.read(result.observation)["optimizer"].values)


def _by_rules(result: RunResult, target: Target) -> list[Outcome]:
    job, command = result.launch.job, with_gpu_count(result.launch.command, target)
    if job and job.task == "generate" and Built.read(result.observation)["optimizer"].values:
        job = None  # reading saw only the samples that a hand-written loop generates
    if job and result.first("model-not-run"):
        return [*judge(result.observation, command, target, job, ROW_RULES), *memory.check(Context(job, target))]
    # The collator of a job that generates gives no rows, so reading knows its prompts better.
    trains_on_rows = data_specs(result.observation) or (result.first("trained") and not (job and job.task == "online"))
    if not trains_on_rows or (job and job.task == "generate"):
        return list(memory.check(Context(job, target))) if job and not result.failed else []
    rules = (hidden_conflicts.check, *OBSERVED_RULES)
    observed = judge(result.observation, as_launched(result, target), target, job, rules)
    return [*observed, *_without_causes_of(_dropped_by_framework(job, target), observed)]


def _dropped_by_framework(job: Job | None, target: Target) -> list[Finding]:
    """What a framework's template leaves out of the records shows only where they are read."""
    if not (job and any(spec.encoder and spec.files for spec in job.data)):
        return []
    outcomes = (outcome for scanned in encoded_data(Context(job, target)) for outcome in template.check(scanned))
    return [each for each in outcomes if isinstance(each, Finding) and each.cause == "content-dropped"][:1]


def as_launched(result: RunResult, target: Target) -> Command:
    """The job's command, with the number of ranks that it was seen to start."""
    command = with_gpu_count(result.launch.command, target)
    if result.world == Parallel(processes=command.processes, nodes=command.nodes).world_size:
        return command
    ranks = Setting("ranks", result.world, Origin("default"), known=result.world is not None)
    return replace(command, processes=ranks, nodes=Setting("nodes", 1, Origin("default")))


def _without_causes_of(outcomes: Sequence[Outcome], others: Sequence[Outcome]) -> list[Outcome]:
    """A guard has seen a few batches, and a rule that finds the same has seen all the rows."""
    causes = {each.cause for each in others if isinstance(each, Finding)}
    return [each for each in outcomes if not (isinstance(each, Finding) and each.cause in causes)]


def _failure(result: RunResult, fetcher: Fetcher, versions: Versions) -> Iterator[Outcome]:
    if faults := list(data.faults(result)):
        yield from faults
        return
    gathers = list(parallel.logits_gathers(result, versions))
    yield from gathers
    if any(finding.severity == "error" for finding in gathers):
        return  # what the guards say of its shapes is the same mistake
    if reason := false_failure_reason(result):
        if not reason.startswith(NEEDS_NETWORK):
            raise CannotRehearse(reason)
        yield _not_fetched(result, fetcher, reason)
        return
    first, *others = result.run.report.findings
    yield from (data.at_failed_rows(result, first), *(each for each in others if each.confidence != "possible"))


def _not_fetched(result: RunResult, fetcher: Fetcher, reason: str) -> Outcome:
    """The outcome of a failed download. Offline, a wrong name looks like no network, so the hub's answer decides."""
    wanted = [*named_by(result.launch.job), *asked_for(result.run.records)]
    problem = fetcher.problems.get(wanted[-1]) if wanted else None
    if problem is None or problem.cause is None or not result.first("wanted") or missing_file_reason(result.launch):
        raise CannotRehearse(problem.message if problem else reason)
    return unreadable(REHEARSAL, problem)


def _success(result: RunResult, timeout: float, versions: Versions) -> Iterator[Outcome]:
    if not (result.first("forward") or result.first("model-not-run")):
        raise CannotRehearse(Text("the job ended without running a PyTorch model"))
    if raised := result.first("training-raised"):
        raise CannotRehearse(
            Text(
                "training raised {error}, and the script caught it; --log keeps the job's output", error=raised["error"]
            )
        )
    # That a library finds no GPU here is no fault of the job's.
    logged = (each for each in result.run.report.findings if (each.cause, each.severity) != ("binary-mismatch", "note"))
    yield from (finding for finding in logged if finding.confidence != "possible")
    yield from data.unreached_faults(result)
    yield from result.run.report.skipped
    yield from parallel.logits_gathers(result, versions)
    yield from parallel.verified_engine(result)
    yield from _what_ran(result)
    yield from proved(result, versions)
    yield from rewards.judged(result)
    yield from gpu_only.model_not_run(result)
    yield from data.coverage(result)
    if result.launch.plan.compare:
        yield from parallel.compare(
            result, run_confined(result.launch.without_sequence_parallelism(), timeout), versions
        )


def _what_ran(result: RunResult) -> Iterator[Checked]:
    yield Checked(Text("the job's program ran on the CPU"))
    if steps := len(result.of("trained")) // result.ranks:
        yield Checked(Text("{steps:optimizer step(s)}", steps=steps))
    if result.first("evaluated"):
        yield Checked(Text("an evaluation"))
    if result.first("saved"):
        yield Checked(Text("a checkpoint save"))
    if calls := len(result.of("generated")):
        yield Checked(Text("{calls:call(s)} of generate()", calls=calls), "rows")
