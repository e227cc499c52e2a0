"""The memory rule: predict the peak, and hold it against the card."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dryfit.artifacts.architecture import describe
from dryfit.artifacts.machine import Gpu
from dryfit.context import Context
from dryfit.errors import Unreadable
from dryfit.job.spec import Job
from dryfit.memory import batches, margin, wording
from dryfit.memory.fixes import Search
from dryfit.memory.levers import levers
from dryfit.memory.plan import Unmodelled
from dryfit.memory.planning import Givens, plan_of
from dryfit.memory.step import peak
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
    cards = _cards(context)
    spreads = verdict != "fits" and cards != 1
    # How a device map divides the model is not modelled, but it cannot train on more than all its cards hold.
    if gpu and spreads and cards and plan.training and top.bytes > cards * gpu.capacity_bytes:
        gpu, spreads = Gpu(f"{cards} × {gpu.name}", cards * gpu.capacity_bytes, gpu.capability), False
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


def _cards(context: Context) -> int | None:
    """How many cards one process's model is spread over; None if a device map leaves that to the machine."""
    job, machine = context.job, context.site.this_machine
    if job.model.device_map.value not in _SPREADING:
        return 1
    visible = job.command.env.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.value.split(",")) if visible and visible.value else len(machine.gpus) if machine else 0
    return max(1, count // (job.parallel.processes.value or 1)) if count else None


def _finding(context: Context, givens: Givens, gpu: Gpu) -> Iterator[Finding]:
    # Gathered logits have a finding of their own, so only what would remain without them counts here.
    job = replace(context.job, training=replace(context.job.training, gathers_logits=False))
    plan = plan_of(job, givens)
    top = peak(plan)
    verdict = margin.fit(top.bytes, plan.world, gpu.capacity_bytes)
    if verdict == "fits":
        return
    sure = verdict == "does-not-fit" and (_length_is_known(job, givens) or _fails_on_short_rows(job, givens, gpu))
    # A limit that is only a default, such as the model's whole context, says little about rows that were not seen.
    limit = job.sequences.new_tokens if job.task == "generate" else job.sequences.max_length
    fails = sure or (verdict == "does-not-fit" and limit.given)
    needed = margin.needed_bytes(top.bytes, plan.world)
    search = Search(job, givens, levers(job, plan, context.site, givens.stored_dtype), plan.world, gpu.capacity_bytes)
    larger = Fix(Text(f"use a card with at least {size(needed)}", f"换用显存不少于 {size(needed)} 的显卡"))
    yield Finding(
        cause="gpu-out-of-memory",
        severity="error" if fails else "warning",
        confidence="likely" if sure else "possible",
        message=wording.message(top, plan, gpu, verdict, sure),
        explanation=wording.explanation(top, plan),
        facts={"value": top.bytes, "limit": gpu.capacity_bytes, "needed_bytes": needed, "phase": top.phase},
        evidence=tuple(wording.evidence(job, plan, top, gpu)),
        fixes=(*search.ranked(fails), larger),
    )


def _length_is_known(job: Job, givens: Givens) -> bool:
    """An answer may stop early."""
    filled = job.sequences.padding == "max_length" or bool(job.sequences.packing.value)
    return job.task != "generate" and (givens.rows is not None or filled)


def _fails_on_short_rows(job: Job, givens: Givens, gpu: Gpu) -> bool:
    plan = replace(plan_of(job, replace(givens, rows=batches.Rows(1, (1,), 1, ragged=False))), new_tokens=1)
    return margin.fit(peak(plan).bytes, plan.world, gpu.capacity_bytes) == "does-not-fit"
