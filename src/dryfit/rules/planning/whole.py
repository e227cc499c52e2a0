"""Puts a job's plan together, with the reason for each value that is not known."""

from __future__ import annotations

from dataclasses import replace

from dryfit.core.errors import Unreadable
from dryfit.core.job import Job
from dryfit.core.plan import GpuPlan, JobPlan
from dryfit.core.remedy import Remedy
from dryfit.core.steps import warmup_steps
from dryfit.core.text import Text, join
from dryfit.readers.context import Context
from dryfit.readers.environment.machine import Gpu
from dryfit.readers.feeding.examples import RECORDS, TOKENS
from dryfit.readers.feeding.feed import Uncounted
from dryfit.readers.job_gpus import unknown_ranks
from dryfit.readers.model.model import saved_dtype
from dryfit.rules.planning import duration, fitting
from dryfit.rules.planning.checkpoints import checkpoints
from dryfit.rules.planning.counting import Counting, TokenCounts, data_ranks

_NOT_TRAINING = ("generate", "saved", "export", "serve")
_OWN_LOOP = Text("the job's own loop decides how long it trains")
_GENERATED = Text("the job generates its own answers")


def plan_for(context: Context, price: float | None) -> JobPlan:
    plan, counting, sample = JobPlan(price=price), None, None
    if context.job.task not in _NOT_TRAINING:
        plan, counting = _with_steps(context, plan)
        plan, sample = _with_tokens(context, plan, counting)
        if (gpus_of_one := _gpus_of_one_process(context.job)) > 1:  # the table of GPUs is for one rank on each
            plan = _with_tokens(context, *_with_steps(context, JobPlan(price=price), gpus_of_one))[0]
        plan = replace(plan, checkpoints=checkpoints(context, plan.steps, plan.steps_per_epoch))
        if plan.checkpoints is None:
            plan = _lacking(plan, Text("the size of what the job saves is not known"), "checkpoints")
        elif context.job.training.save_strategy.value == "best":
            plan = _lacking(plan, Text("the job saves whenever its evaluation improves"), "checkpoints")
    gpus = fitting.candidates(context.target.named_gpus)
    rows: list[GpuPlan] = []
    for count in fitting.counts(context):
        made, undecided = fitting.on_gpus(context, gpus, count)
        rows += (_timed(context, row, gpu, counting, sample, price) for row, gpu in zip(made, gpus, strict=True))
        plan = _lacking(plan, undecided, "gpus") if undecided else plan
    if context.job.task not in _NOT_TRAINING and (reason := _why_untimed(context, plan, sample)):
        plan = _lacking(plan, reason, "hours")
    order = [gpu.name for gpu in gpus]
    rows.sort(key=lambda row: order.index(row.gpu))
    return replace(plan, gpus=tuple(rows), utilisation=duration.UTILISATION if any(row.hours for row in rows) else None)


def steps_of(context: Context) -> JobPlan:
    """The part of the plan up to its steps."""
    return _with_steps(context, JobPlan(), _gpus_of_one_process(context.job))[0]


def _gpus_of_one_process(job: Job) -> int:
    is_split = job.training.splits_batches and job.parallel.world_size == 1 and not job.command.launcher
    return job.command.gpus.value or 1 if is_split and not (job.model.spreads or job.parallel.on_cpu) else 1


def _why_untimed(context: Context, plan: JobPlan, step: TokenCounts | None) -> str:
    if not (plan.steps_per_epoch and step and context.model and context.model.architecture):
        return Text("it needs the job's steps and tokens, and the model's layers")
    unrated = [gpu.name for gpu in context.target.named_gpus if duration.hours(1, gpu, 1, False) is None]
    return Text("the speed of {name} is not known; name a common GPU with --gpu", name=unrated[0]) if unrated else ""


def _lacking(plan: JobPlan, reason: str, *names: str) -> JobPlan:
    """Give the reason for these fields, unless they have one already."""
    return replace(plan, unknown={**dict.fromkeys(names, reason), **plan.unknown})


def _with_remedy(reason: str, remedy: Remedy | None) -> str:
    options = ("--rehearse",) if remedy and remedy.command == "rehearse" else remedy.options if remedy else ()
    return join([reason, Text("pass {options}", options=" ".join(options)) if options else ""], Text("; "))


def _with_steps(context: Context, plan: JobPlan, gpus: int = 1) -> tuple[JobPlan, Counting | None]:
    """`gpus` are those over which each rank splits its batches."""
    job, training = context.job, context.job.training
    ranks = data_ranks(job, job.parallel.world_size)
    size, accumulation = training.batch_size.value, training.accumulation.value
    plan = replace(plan, batch_size=size, accumulation=accumulation, ranks=ranks, steps=training.max_steps.value)
    if gpus > 1 and size:
        plan = replace(plan, batch_size=(size := size * gpus))
    counting = None
    try:
        counting = Counting.of(context)
        if gpus > 1:
            counting = replace(counting, feed=replace(counting.feed, batch_size=size))
        plan = _with_records(context, plan, counting)
    except Uncounted as error:
        plan = _lacking(plan, _with_remedy(error.reason, error.remedy), "records", "tokens", "steps")
    if ranks is None:
        plan = _lacking(plan, unknown_ranks("", job).reason, "effective_batch", "steps", "tokens")
    elif size and accumulation:
        plan = replace(plan, effective_batch=size * accumulation * ranks)
    else:
        reason = _with_remedy(Text("the batch size is unknown"), None if _is_observed(job) else Remedy("rehearse"))
        plan = _lacking(plan, reason, "effective_batch", "steps", "tokens")
    if counting and ranks:
        plan = replace(plan, steps=counting.steps(ranks), steps_per_epoch=counting.steps_per_epoch(ranks))
    if not plan.steps:
        if (accumulation or 1) > 1:  # the loop may or may not step on its last, short group of batches
            plan = replace(plan, estimated=(*plan.estimated, "steps_per_epoch"))
        return _lacking(plan, _OWN_LOOP, "steps", "tokens"), counting
    epochs = round(plan.steps / plan.steps_per_epoch, 3) if plan.steps_per_epoch else None
    unknown = {name: reason for name, reason in plan.unknown.items() if name != "steps"}
    warmup = counting and counting.feed.warmup
    warm = warmup(plan.steps) if warmup else warmup_steps(training, plan.steps)
    return replace(plan, epochs=epochs, warmup_steps=warm, unknown=unknown), counting


def _is_observed(job: Job) -> bool:
    return any(spec.temporary for spec in job.data)


def _margin(job: Job) -> float:
    return max((spec.encoder.margin for spec in job.data if spec.encoder), default=0)


def _with_records(context: Context, plan: JobPlan, counting: Counting) -> JobPlan:
    job, examples = context.job, counting.feed.examples
    scans = [(spec, scan) for spec, scan in context.scans if spec.role != "eval" and not isinstance(scan, Unreadable)]
    is_rough = bool(_margin(job)) or not examples.same_sizes
    by_chance = ("rows", "steps_per_epoch", *(() if job.training.max_steps.value else ("steps", "warmup_steps")))
    return replace(
        plan,
        records=sum(spec.draws or scan.records for spec, scan in scans),
        records_kept=examples.total(RECORDS),
        rows=examples.count,
        tokens_per_epoch=None if job.task == "online" else examples.total(TOKENS),
        estimated=(*(by_chance if job.sequences.packing.value else ()), "tokens_per_epoch") if is_rough else (),
    )


def _with_tokens(context: Context, plan: JobPlan, counting: Counting | None) -> tuple[JobPlan, TokenCounts | None]:
    """Also gives the counts for one rank's share of one step."""
    job, ranks = context.job, plan.ranks or 1
    if job.task == "online":
        return replace(plan, unknown={**plan.unknown, "tokens": _GENERATED}), None
    steps = plan.steps or (counting and counting.steps_per_epoch(ranks))
    counts = counting.tokens(ranks, steps) if counting and steps else None
    if not (counts and counts.positions and steps):
        return plan, None
    plan = replace(plan, padding_share=round(1 - counts.tokens / counts.positions, 4))
    sample = counts._replace(positions=counts.positions // (steps * ranks), squares=counts.squares // (steps * ranks))
    if not (plan.steps and plan.ranks):
        return plan, sample
    is_labelled = any(spec.role == "train" for spec in job.data) and job.task != "reward"
    rough = () if counts.is_exact and not _margin(job) else ("tokens", "trained_tokens")
    model = context.model and context.model.architecture
    return replace(
        plan,
        tokens=counts.tokens,
        trained_tokens=counts.trained if is_labelled else None,
        flops=duration.flops(job, model, counts) if model else None,
        estimated=(*plan.estimated, *rough),
    ), sample


def _timed(
    context: Context, row: GpuPlan, gpu: Gpu, counting: Counting | None, step: TokenCounts | None, price: float | None
) -> GpuPlan:
    """Add the steps, time and cost. A price is that of the GPU that the user named, if any."""
    job, model = context.job, context.model
    ranks = data_ranks(job, row.count) or 1
    row = replace(row, steps=counting.steps(ranks) if counting else job.training.max_steps.value)
    if not (row.steps and step and model and model.architecture) or row.verdict == "does-not-fit":
        return row
    dtype = saved_dtype(model.text_config) if job.model.dtype.value in (None, "auto") else job.model.dtype.value
    in_float32 = dtype == "float32" and job.training.mixed_precision.value == "no"
    work = duration.flops(job, model.architecture, step) * row.steps * ranks
    if (hours := duration.hours(work, gpu, row.count, in_float32)) is None:
        return row
    is_priced = price is not None and (gpu in context.target.named_gpus or not context.target.named_gpus)
    rate = (price or 0) * row.count
    return replace(row, hours=hours, cost=(hours[0] * rate, hours[1] * rate) if is_priced else None)
