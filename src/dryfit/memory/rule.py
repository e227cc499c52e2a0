"""The memory rule: predict the peak, and hold it against the card."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dryfit.artifacts.architecture import describe
from dryfit.artifacts.machine import Gpu
from dryfit.context import Context
from dryfit.errors import Unreadable
from dryfit.job.spec import Job
from dryfit.memory import batches, fixes, margin, wording
from dryfit.memory.levers import levers
from dryfit.memory.plan import Plan, Unmodelled
from dryfit.memory.planning import Givens, plan_of
from dryfit.memory.step import Peak, peak
from dryfit.report import Checked, Finding, Fix, Memory, Outcome, Skipped
from dryfit.text import Text, size

NAME = Text("GPU memory", "GPU 显存")

_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")


def check(context: Context) -> Iterator[Outcome]:
    job, gpu = context.job, context.site.gpu
    try:
        givens = _givens(context)
        plan = plan_of(job, givens)
        top = peak(plan)
    except Unmodelled as error:
        yield Skipped(NAME, error.reason)
        return
    verdict = margin.fit(top.bytes, plan.world, gpu.capacity_bytes) if gpu else None
    spreads = verdict != "fits" and _may_spread(context)
    yield Memory(
        allocated_bytes=top.bytes,
        needed_bytes=margin.needed_bytes(top.bytes, plan.world),
        verdict=None if spreads else verdict,
        parts={str(part): count for part, count in sorted(top.parts.items(), key=lambda item: -item[1])},
        phase=top.phase,
        gpu=gpu.name if gpu else None,
        capacity_bytes=gpu.capacity_bytes if gpu else None,
        assumptions=tuple(wording.assumptions(job, givens, plan)),
    )
    if gpu is None:
        yield Skipped(NAME, Text("pass --gpu to see whether it fits", "传入 --gpu 即可判断是否放得下"))
    elif spreads:
        reason = Text(
            "the device map may spread the model over several GPUs; the figure is for all of it on one",
            "device_map 可能把模型分布到多张 GPU 上；此处的数字按全部放在一张卡上计算",
        )
        yield Skipped(NAME, reason)
    else:
        yield Checked(NAME)
        if verdict != "fits":
            yield from _finding(context, givens, gpu)


def _givens(context: Context) -> Givens:
    model = context.model
    if context.job.unmodelled:
        raise Unmodelled(context.job.unmodelled)
    if model is None:
        raise Unmodelled(Text("it needs the model's config.json", "需要模型的 config.json"))
    architecture = describe(model.config)
    if architecture is None:
        kind = model.config.get("model_type")
        raise Unmodelled(Text(f"this {kind} architecture is not modelled", f"尚未对这种 {kind} 架构建模"))
    return Givens(architecture, model.config, context.site.environment, _rows(context, False), _rows(context, True))


def _rows(context: Context, evaluation: bool) -> batches.Rows | None:
    """None unless every data set could be read and tokenized."""
    scans = [scan for spec, scan in context.scans if (spec.role == "eval") == evaluation]
    read = [scan for scan in scans if not isinstance(scan, Unreadable) and scan.longest]
    return batches.rows_of(read) if read and len(read) == len(scans) else None


def _may_spread(context: Context) -> bool:
    job, machine = context.job, context.site.this_machine
    visible = job.command.env.get("CUDA_VISIBLE_DEVICES")
    cards = len(visible.value.split(",")) if visible and visible.value else len(machine.gpus) if machine else None
    return job.model.device_map.value in _SPREADING and (cards is None or cards > (job.parallel.processes.value or 1))


def _finding(context: Context, givens: Givens, gpu: Gpu) -> Iterator[Finding]:
    # Gathered logits have a finding of their own, so only what would remain without them counts here.
    job = replace(context.job, training=replace(context.job.training, gathers_logits=False))
    plan = plan_of(job, givens)
    top = peak(plan)
    verdict = margin.fit(top.bytes, plan.world, gpu.capacity_bytes)
    if verdict == "fits":
        return
    sure = verdict == "does-not-fit" and (_length_is_known(job, givens) or _fails_on_short_rows(job, givens, gpu))
    # A limit that is only a default, such as the model's whole context, says little about data that was not read.
    fails = sure or (verdict == "does-not-fit" and job.sequences.max_length.given)
    yield Finding(
        cause="gpu-out-of-memory",
        severity="error" if fails else "warning",
        confidence="likely" if sure else "possible",
        message=wording.message(top, plan, gpu, verdict, sure),
        explanation=wording.explanation(top, plan),
        facts={
            "value": top.bytes,
            "limit": gpu.capacity_bytes,
            "needed_bytes": margin.needed_bytes(top.bytes, plan.world),
            "phase": top.phase,
        },
        evidence=tuple(wording.evidence(job, plan, top, gpu)),
        fixes=_fixes(context, job, givens, plan, top, gpu, fails),
    )


def _length_is_known(job: Job, givens: Givens) -> bool:
    return givens.rows is not None or job.sequences.padding == "max_length" or bool(job.sequences.packing.value)


def _fails_on_short_rows(job: Job, givens: Givens, gpu: Gpu) -> bool:
    plan = plan_of(job, replace(givens, rows=batches.Rows(1, (1,), 1, ragged=False)))
    return margin.fit(peak(plan).bytes, plan.world, gpu.capacity_bytes) == "does-not-fit"


def _fixes(context: Context, job: Job, givens: Givens, plan: Plan, top: Peak, gpu: Gpu, fails: bool) -> tuple[Fix, ...]:
    """A job that may well run is offered nothing that changes what it trains."""
    usable = [
        lever for lever in levers(job, plan, context.site, givens.stored_dtype) if fails or not lever[0].consequence
    ]

    def reaching(*verdicts: margin.Fit) -> tuple[Fix, ...]:
        return fixes.ranked(job, givens, usable, lambda n: margin.fit(n, plan.world, gpu.capacity_bytes) in verdicts)

    found = reaching("fits") or (reaching("fits", "tight") if fails else ())
    needed = size(margin.needed_bytes(top.bytes, plan.world))
    return (*found, Fix(Text(f"use a card with at least {needed}", f"换用显存不少于 {needed} 的显卡")))
