"""The messages of the memory rule."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from dryfit.core.job import Job
from dryfit.core.remedy import Remedy
from dryfit.core.report import Evidence, Skipped
from dryfit.core.text import Text, join, size
from dryfit.readers.environment.machine import Gpu
from dryfit.readers.job_gpus import ranks
from dryfit.rules.memory import margin, optimizers
from dryfit.rules.memory.plan import Batch, StepPlan
from dryfit.rules.memory.planning import StepInputs
from dryfit.rules.memory.step import Peak

NAME = Text("GPU memory")
NO_GPU = Skipped(NAME, Text("pass --gpu to see whether it fits"), "memory", Remedy(options=("--gpu NAME",)))


def message(top: Peak, plan: StepPlan, gpu: Gpu, verdict: margin.Fit, sure: bool) -> Text:
    capacity = size(gpu.capacity_bytes)
    if verdict == "tight":
        needed = size(margin.needed_bytes(top.bytes, plan.world))
        return Text(
            "the job barely fits a GPU of {capacity}: it peaks at {top}, or {needed} with a margin",
            capacity=capacity,
            top=size(top.bytes),
            needed=needed,
        )
    least = size(top.bytes + margin.context_bytes(plan.world))
    needs = Text("the job needs at least {least}, and the GPU has {capacity}", least=least, capacity=capacity)
    return needs if sure else Text("if rows reach the length limit, {needs}", needs=needs)


def undecided(top: Peak, gpu: Gpu) -> Text:
    figure, capacity = size(top.bytes), size(gpu.capacity_bytes)
    return Text(
        "the job may not fit: the figure is {figure} before CUDA's own share, and the GPU has {capacity}",
        figure=figure,
        capacity=capacity,
    )


def by_size(verdicts: Mapping[Gpu, margin.Fit]) -> str:
    words = {
        "fits": Text("fits"),
        "tight": Text("tight"),
        "does-not-fit": Text("does not fit"),
    }
    each = (Text("{name}: {words}", name=gpu.name, words=words[fit]) for gpu, fit in verdicts.items())
    return join(each, Text("; "))


def explanation(top: Peak, plan: StepPlan) -> Text:
    batch, context = _batch(top, plan), margin.context_bytes(plan.world)
    growing = sum(top.parts.get(part, 0) for part in ("activations", "logits", "cache"))
    model, rows, total = size(top.bytes - growing), size(growing), size(top.bytes + context)
    return Text(
        "{model} for the model and its training state + {rows} for {batch_rows:row(s)} of {length:,} tokens + about "
        "{context} for CUDA = {total}.",
        model=model,
        rows=rows,
        batch_rows=batch.rows,
        length=batch.length,
        context=size(context),
        total=total,
    )


def evidence(job: Job, plan: StepPlan, top: Peak, gpu: Gpu) -> Iterator[Evidence]:
    training = job.training
    batch_size = training.eval_batch_size if top.phase == "evaluation" else training.batch_size
    limit = job.sequences.max_length
    reached = _batch(top, plan).length * (job.parallel.sequence.value or 1) >= (limit.value or 0)
    settings = [job.model.source, batch_size, *([limit] if limit.given or reached else [])]
    settings += [job.model.dtype] if plan.dtype == "float32" else []
    yield from (Evidence.of(setting) for setting in settings if setting.name and setting.value is not None)
    yield from ranks(job) if plan.world > 1 or plan.parallel.engine != "ddp" else ()
    yield Evidence(Text("the GPU: {name}", name=gpu.name))


def assumptions(job: Job, inputs: StepInputs, plan: StepPlan) -> Iterator[Text]:
    batch = plan.training or plan.prompts
    assert batch
    if plan.prompts:
        yield Text("every answer runs to {new_tokens:,} new tokens", new_tokens=plan.new_tokens)
    if inputs.rows is None and not job.sequences.max_length.name:
        yield Text(
            "{rows:row(s)} of {length:,} tokens, since the job sets no limit", rows=batch.rows, length=batch.length
        )
    elif inputs.rows is None:
        yield Text(
            "{rows:row(s)} of {length:,} tokens, as long as the job allows", rows=batch.rows, length=batch.length
        )
    else:
        yield Text(
            "{rows:row(s)} of {length:,} tokens, the largest batch that the data makes",
            rows=batch.rows,
            length=batch.length,
        )
    if plan.dtype == "float32" or not job.model.dtype.known:
        yield Text("the weights are loaded in {dtype}", dtype=plan.dtype)
    if plan.teacher:
        yield Text("the frozen second model is on the same GPU, and the loss compares the whole logits of both")
    if plan.upcast == "all" and not plan.bits and plan.dtype != "float32" and plan.parallel.engine == "ddp":
        yield Text("the framework casts the trained weights to float32")
    if job.parallel.world_size is None:
        yield Text("one GPU, since the job does not say how many")
    if plan.parallel.engine != "ddp" and plan.shards < plan.world:
        yield Text(
            "each copy of the model is sharded over {shards} of the {world} ranks", shards=plan.shards, world=plan.world
        )
    if plan.transformers is None and not plan.custom:
        yield Text("transformers is assumed to be a current release")
    if plan.training and optimizers.find(plan.optimizer).paged:
        yield Text("the paged optimizer's state moves to the host when needed")
    if plan.tower and batch.image_tokens:
        yield Text("{count:,} of the batch's tokens are those of images", count=batch.image_tokens)
    elif plan.architecture.tower:
        yield Text("the vision tower's activations are left out")


def _batch(top: Peak, plan: StepPlan) -> Batch:
    batch = {"evaluation": plan.evaluation, "generation": plan.prompts}.get(top.phase) or plan.training or plan.prompts
    assert batch
    return batch
