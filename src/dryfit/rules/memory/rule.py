"""The memory rule: predict the peak, and compare it with the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dryfit.core.errors import Unreadable
from dryfit.core.job import Job
from dryfit.core.remedy import RUN
from dryfit.core.report import Checked, Finding, Fix, Memory, Outcome, Skipped
from dryfit.core.setting import Setting
from dryfit.core.text import Text, size
from dryfit.readers.context import Context, Target
from dryfit.readers.environment.machine import Gpu
from dryfit.readers.job_gpus import GPU_COUNT, smallest_gpus, visible
from dryfit.rules.memory import batches, margin, wording
from dryfit.rules.memory.fixes import Search
from dryfit.rules.memory.plan import StepPlan, Unmodelled
from dryfit.rules.memory.planning import StepInputs, plan_of
from dryfit.rules.memory.savings import savings_for
from dryfit.rules.memory.step import Peak, peak
from dryfit.rules.memory.wording import NAME, NO_GPU
from dryfit.rules.packages.defects import gathers_logits

_USUAL_LENGTH = 2048  # for a length that neither the job nor its data bounds
_ASSUMED_LENGTH = Setting("", _USUAL_LENGTH)
_MEDIA_FIELDS = {"image", "images", "video", "videos"}
_SPREAD = Text("the device map may spread the model over several GPUs; the figure is for all of it on one")
_UNLIMITED = Text(
    "neither the job nor data that could be read limits the lengths; the figure is for {usual_length:,} tokens",
    usual_length=_USUAL_LENGTH,
)
_IMAGES = Text("the data holds images, and the figure leaves out what the vision tower needs for them")
_UNFILLED = Text("whether it fits depends on the length of rows that were not read")
_SEVERAL = Text("it fits as one process, but not with the buffers that several ranks need; pass --gpu-count")


def check(context: Context) -> Iterator[Outcome]:
    if not context.job.serving:
        return _training(context)
    from dryfit.rules.memory.server import rule

    return rule.check(context)


def _training(context: Context) -> Iterator[Outcome]:
    try:
        inputs = inputs_of(context)
        job = bounded(context, inputs)
        plan = plan_of(job, inputs)
        top = peak(plan)
    except Unmodelled as error:
        yield Skipped(NAME, error.reason, "memory", error.remedy)
        return
    figure = Memory(
        allocated_bytes=top.bytes,
        needed_bytes=margin.needed_bytes(top.bytes, plan.world),
        verdict=None,
        parts={str(part): count for part, count in sorted(top.parts.items(), key=lambda item: -item[1])},
        phase=top.phase,
        assumptions=tuple(wording.assumptions(job, inputs, plan)),
    )
    sizes = smallest_gpus(context)
    if not sizes:
        yield figure
        yield NO_GPU
        return
    verdicts = {gpu: margin.fit(top.bytes, plan.world, gpu.capacity_bytes) for gpu in sizes}
    # A job must fit the smallest size to fit, and fail on the largest to fail.
    gpu = sizes[-1] if verdicts[sizes[-1]] == "does-not-fit" else sizes[0]
    verdict, gap = verdicts[gpu], why_undecided(context, job, inputs, plan, top, gpu)
    if verdict != "fits" and job.model.spreads and (together := _together(context, gpu)) != gpu:
        # How a device map divides the model is not modelled, but it cannot train on more than all its GPUs hold.
        if together and plan.training and top.bytes > together.capacity_bytes and gpu == sizes[-1]:
            gpu, gap = together, why_undecided(context, job, inputs, plan, top, together)
        else:
            gap = Skipped(NAME, _SPREAD, "memory", RUN if together else GPU_COUNT)
    if verdict == "does-not-fit" != verdicts[sizes[-1]]:
        gap = gap or Skipped(NAME, wording.by_size(verdicts), "memory", NO_GPU.remedy)
    each = (wording.by_size(verdicts),) if len(set(verdicts.values())) > 1 else ()
    yield replace(
        figure,
        verdict=None if gap else verdict,
        gpu=gpu.name,
        capacity_bytes=gpu.capacity_bytes,
        assumptions=(*figure.assumptions, *each),
    )
    found = list(_finding(job, context.target, inputs, gpu)) if verdict != "fits" else []
    if gap:
        yield gap
        yield from (_undecided(finding, gap, top, gpu) for finding in found if verdict == "does-not-fit")
        return
    if verdict == "does-not-fit" and any(finding.severity != "error" for finding in found):
        yield Skipped(NAME, _UNFILLED, "memory", None if inputs.rows is None else RUN)
    else:
        yield Checked(NAME, "memory")
    if verdict != "does-not-fit" and _fails_on_several(job, inputs, gpu):
        yield Skipped(Text("GPU memory on several GPUs"), _SEVERAL, remedy=GPU_COUNT)
    yield from found


def why_undecided(
    context: Context, job: Job, inputs: StepInputs, plan: StepPlan, top: Peak, gpu: Gpu
) -> Skipped | None:
    """Return the reason why the figure gives no verdict on this GPU, if there is one."""
    fails = margin.fit(top.bytes, plan.world, gpu.capacity_bytes) == "does-not-fit"
    if fails and _is_sure(job, inputs, gpu):
        return None
    if job.sequences.new_tokens is _ASSUMED_LENGTH:
        return Skipped(NAME, _UNLIMITED, "memory", RUN)
    if job.sequences.max_length is _ASSUMED_LENGTH:  # whatever reads the data will settle it
        return Skipped(NAME, _UNLIMITED, "memory")
    if _has_uncounted_images(context, plan):
        return Skipped(NAME, _IMAGES, "memory", RUN)
    return None


def _fails_on_several(job: Job, inputs: StepInputs, gpu: Gpu) -> bool:
    """Whether a job whose number of ranks is unknown would not fit with more than one."""
    if job.parallel.processes.value is not None:
        return False
    two = Setting("", 2)
    plan = plan_of(replace(job, parallel=replace(job.parallel, processes=two, nodes=two)), inputs)
    return margin.fit(peak(plan).bytes, plan.world, gpu.capacity_bytes) == "does-not-fit"


def _undecided(finding: Finding, gap: Skipped, top: Peak, gpu: Gpu) -> Finding:
    """Turn the finding into a warning, for a figure that exceeds the GPU although the job may still fit."""
    return replace(
        finding,
        severity="warning",
        confidence="possible",
        message=wording.undecided(top, gpu),
        doubts=(*finding.doubts, gap.reason),
    )


def inputs_of(context: Context) -> StepInputs:
    model = context.model
    if context.job.unmodelled:
        raise Unmodelled(context.job.unmodelled)
    if model is None:
        raise Unmodelled(Text("it needs the model's config.json"), None)
    architecture = model.architecture
    if architecture is None:
        kind = model.config.get("model_type")
        raise Unmodelled(Text("this {kind} architecture is not modelled", kind=kind))
    rows, eval_rows = _rows(context, evaluation=False), _rows(context, evaluation=True)
    environment = context.target.environment
    return StepInputs(architecture, model.text_config, environment, rows, eval_rows, gathers_logits(context))


def _rows(context: Context, evaluation: bool) -> batches.Rows | None:
    """None unless every dataset could be read and tokenized."""
    scans = [scan for spec, scan in context.scans if (spec.role == "eval") == evaluation]
    read = [scan for scan in scans if not isinstance(scan, Unreadable) and scan.longest and not scan.sampled]
    return batches.rows_of(read) if read and len(read) == len(scans) else None


def bounded(context: Context, inputs: StepInputs) -> Job:
    """The job, with a usual value for each unlimited length. The model's whole context does not count as a limit."""
    job, sequences = context.job, context.job.sequences
    limit, positions = sequences.max_length, (context.model and context.model.number("positions")) or 0
    whole = not limit.given and not _is_filled(job) and limit.value == positions > _USUAL_LENGTH
    if inputs.rows is None and (whole or (limit.value or 0) <= 0):
        sequences = replace(sequences, max_length=_ASSUMED_LENGTH)
    if job.task in ("generate", "online") and not sequences.new_tokens.value:
        sequences = replace(sequences, new_tokens=_ASSUMED_LENGTH)
    return replace(job, sequences=sequences)


def _has_uncounted_images(context: Context, plan: StepPlan) -> bool:
    """Eager attention in a tower grows with the size of each image, which is known only where all have one size."""
    tower, scans = plan.architecture.tower, [scan for _, scan in context.scans if not isinstance(scan, Unreadable)]
    if tower is None:
        return False
    if not plan.tower:
        return any(_MEDIA_FIELDS & set(scan.fields) for scan in scans)
    is_eager = plan.attention == "eager" and not tower.body.positions
    # LLaVA's first processors left one token for an image, which the model expanded.
    is_unexpanded = bool(
        tower.feature_layer and plan.training and 2 * plan.training.image_tokens < tower.body.positions
    )
    return is_eager or is_unexpanded or bool(plan.prompts) or any(scan.uncounted for scan in scans)


def _together(context: Context, gpu: Gpu) -> Gpu | None:
    """All the GPUs that a device map may give one process, as one. None if their number is unknown."""
    job = context.job
    count = max(1, (job.command.gpus.value or 0) // (job.parallel.processes.value or 1))
    if count == 1:
        return gpu if job.command.gpus.value else None
    seen = () if context.target.named_gpus else visible(job.command, context.target.this_machine)
    largest = max((other for case in seen for other in case), key=lambda other: other.capacity_bytes, default=gpu)
    return Gpu(f"{count} × {largest.name}", count * largest.capacity_bytes, gpu.capability)


def _finding(job: Job, target: Target, inputs: StepInputs, gpu: Gpu) -> Iterator[Finding]:
    # Gathered logits have a finding of their own, so only what would remain without them counts here.
    inputs = replace(inputs, gathers_logits=False)
    plan = plan_of(job, inputs)
    top = peak(plan)
    verdict = margin.fit(top.bytes, plan.world, gpu.capacity_bytes)
    if verdict == "fits":
        return
    sure = verdict == "does-not-fit" and _is_sure(job, inputs, gpu)
    # A limit that is only a default, such as the model's whole context, says little about rows that were not seen.
    limit = job.sequences.new_tokens if job.task == "generate" else job.sequences.max_length
    fails = sure or (verdict == "does-not-fit" and limit.given)
    needed = margin.needed_bytes(top.bytes, plan.world)
    search = Search(
        job, inputs, savings_for(job, plan, target, gpu, inputs.stored_dtype), plan.world, gpu.capacity_bytes
    )
    larger = Fix(Text("use a GPU with at least {needed}", needed=size(needed)))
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


def _is_filled(job: Job) -> bool:
    return job.sequences.padding == "max_length" or bool(job.sequences.packing.value)


def _is_sure(job: Job, inputs: StepInputs, gpu: Gpu) -> bool:
    """Whether a peak that is too high is based on known lengths, or is too high at any length."""
    lengths = job.sequences
    known = inputs.rows is not None or (_is_filled(job) and lengths.max_length is not _ASSUMED_LENGTH)
    if known and job.task != "generate" and lengths.new_tokens is not _ASSUMED_LENGTH:  # an answer may stop early
        return True
    short = replace(job, sequences=replace(lengths, new_tokens=Setting("", 1), padding="longest"))
    plan = plan_of(short, replace(inputs, rows=batches.Rows(1, (1,), 1, ragged=False)))
    return margin.fit(peak(plan).bytes, plan.world, gpu.capacity_bytes) == "does-not-fit"
