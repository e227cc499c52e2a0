"""The changes to a job that save memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from dryfit.core.edits import Edit, SetOption
from dryfit.core.job import Job, Lora, Saving
from dryfit.core.modelling.tape import Dtype
from dryfit.core.setting import Setting
from dryfit.core.text import Text
from dryfit.readers import pins
from dryfit.readers.context import Target
from dryfit.readers.environment.machine import Gpu
from dryfit.rules.memory.kernels import liger_fuses_loss
from dryfit.rules.memory.plan import StepPlan

_SHORTEST = 256


@dataclass(frozen=True)
class MemorySaving:
    summary: str
    apply: Callable[[Job], Job]
    edits: tuple[Edit, ...]
    consequence: str = ""  # how it changes what is trained


# The levels of one way to save memory, from the mildest to the strongest.
Levels = tuple[MemorySaving, ...]


def savings_for(job: Job, plan: StepPlan, target: Target, gpu: Gpu, stored: Dtype) -> list[Levels]:
    """Return the savings that the job does not use yet, least intrusive first. `stored` is the checkpoint's dtype."""
    by_flags = {saving: (change,) for saving, change in _savings(job, plan, target, gpu, stored)}
    ordered = [
        _optimizer(job, plan, target, "adamw_torch_fused"),
        tuple(_smaller_batches(job, plan)),
        by_flags.get("fused-attention"),
        by_flags.get("checkpointing"),
        by_flags.get("fused-loss"),
        by_flags.get("sharding"),
        by_flags.get("half-weights"),
        _optimizer(job, plan, target, "adamw_bnb_8bit"),
        by_flags.get("lora"),
        by_flags.get("4-bit"),
        tuple(_shorter_rows(job, plan)),
    ]
    return sorted(filter(None, ordered), key=lambda levels: bool(levels[0].consequence))


def _setting(part: str, **values: Any) -> Callable[[Job], Job]:
    """Return a function that sets these fields in one part of a job."""

    def apply(job: Job) -> Job:
        old = getattr(job, part)
        new = {name: Setting(name, v) if isinstance(getattr(old, name), Setting) else v for name, v in values.items()}
        changed: dict[str, Any] = {part: replace(old, **new)}
        return replace(job, **changed)

    return apply


def _needs(package: str | None, target: Target) -> tuple[Edit, ...]:
    is_missing = package and target.environment.has(package) is False
    return pins.install(target.environment, package).edits if package and is_missing else ()


def _savings(
    job: Job, plan: StepPlan, target: Target, gpu: Gpu, stored: Dtype
) -> Iterator[tuple[Saving, MemorySaving]]:
    """Yield the savings whose flags differ between frameworks."""

    def offer(
        saving: Saving, summary: Text, apply: Callable[[Job], Job], consequence: str = "", package: str | None = None
    ) -> Iterator[tuple[Saving, MemorySaving]]:
        if edits := job.savings.get(saving):
            yield saving, MemorySaving(summary, apply, edits + _needs(package, target), consequence)

    trains = plan.training is not None
    has_bf16 = not gpu.lacks_bf16
    if plan.attention == "eager" and "sdpa" in plan.attention_kinds and not plan.architecture.attention_softcap:
        summary = Text("use SDPA attention")
        yield from offer("fused-attention", summary, _setting("model", attention="sdpa"))
    if trains and not plan.checkpointing:
        summary = Text("turn on gradient checkpointing")
        yield from offer("checkpointing", summary, _setting("training", checkpointing=True))
    if trains and plan.loss == "full" and job.training.liger is None and liger_fuses_loss(plan):
        summary = Text("use Liger's fused loss")
        yield from offer("fused-loss", summary, _setting("training", liger={}), package="liger-kernel")
    if trains and plan.world > 1 and job.parallel.stage.value != 3 and plan.bits is None:
        summary = Text("shard the model with ZeRO-3")
        yield from offer("sharding", summary, _setting("parallel", engine="deepspeed", stage=3), package="deepspeed")
    is_upcast = plan.upcast == "all" and not plan.bits
    if (plan.dtype == "float32" or is_upcast) and plan.autocast != "float16" and has_bf16:
        summary = Text("load the weights in bfloat16")
        rounded = Text("the weights are kept in 16 bits, not 32")
        # Frozen weights that were saved in bfloat16 lose nothing.
        exact = stored == "bfloat16" and (job.lora is not None or not trains)
        halved = _setting("model", dtype="bfloat16", **({"upcast": "none"} if is_upcast else {}))
        yield from offer("half-weights", summary, halved, "" if exact else rounded)
    if trains and job.lora is None:
        lora = Lora(
            rank=Setting("rank", 16), dropout=Setting("dropout", 0.05), targets=Setting("targets", "all-linear")
        )
        summary = Text("train a LoRA adapter of rank 16")
        frozen = Text("only the adapter is trained")
        unreferenced = _setting("training", reference_model=False)
        yield from offer("lora", summary, lambda job: replace(unreferenced(job), lora=lora), frozen, "peft")
    if plan.bits is None and job.parallel.engine == "ddp":
        summary = Text("load the base model in 4 bits")
        rounded = Text("the base weights are quantised")
        quantise = _setting("model", quantization_bits=4)
        # Quantised weights cannot be trained, so without an adapter this does nothing.
        yield from offer(
            "4-bit", summary, lambda job: quantise(job) if job.lora or not trains else job, rounded, "bitsandbytes"
        )


def _optimizer(job: Job, plan: StepPlan, target: Target, name: str) -> Levels:
    setting = job.training.optimizer
    if not (
        setting.name in job.options and setting.value in ("adamw_torch", "adamw_torch_fused") and setting.value != name
    ):
        return ()
    if plan.training is None or job.parallel.engine != "ddp":
        return ()
    edits, apply = (SetOption(setting, name),), _setting("training", optimizer=name)
    if name == "adamw_torch_fused":
        return (MemorySaving(Text("use the fused AdamW"), apply, edits),)
    rounded = Text("the optimizer's state is kept in 8 bits")
    return (MemorySaving(Text("use 8-bit AdamW"), apply, edits + _needs("bitsandbytes", target), rounded),)


def _smaller_batches(job: Job, plan: StepPlan) -> Iterator[MemorySaving]:
    """Yield smaller batch sizes, with more accumulation to keep the effective batch size."""
    training = job.training
    size, steps = training.batch_size.value or 1, training.accumulation.value
    if plan.training and not steps:
        return
    for smaller in (n for n in range(min(size - 1, 1024), 0, -1) if size % n == 0 and _allows(job, plan, n)):
        values = {"batch_size": smaller}
        summary = Text("lower the batch size to {smaller}", smaller=smaller)
        if plan.training and steps:
            more = values["accumulation"] = steps * size // smaller
            summary = Text("{summary} with {more} accumulation steps", summary=summary, more=more)
        if plan.evaluation and (training.eval_batch_size.value or 0) > smaller and job.task != "online":
            values["eval_batch_size"] = smaller
        yield MemorySaving(summary, _setting("training", **values), _batch_edits(job, values))
    if plan.evaluation and size == 1 and (training.eval_batch_size.value or 0) > 1 and _allows(job, plan, 1):
        values = {"eval_batch_size": 1}
        summary = Text("evaluate one row at a time")
        yield MemorySaving(summary, _setting("training", **values), _batch_edits(job, values))


def _allows(job: Job, plan: StepPlan, size: int) -> bool:
    """KTO estimates its KL term from the other rows of a batch; a group of answers is scored together."""
    return (size > 1 or job.task != "kto") and size * plan.world % (job.training.generations.value or 1) == 0


def _batch_edits(job: Job, values: dict[str, int]) -> tuple[Edit, ...]:
    """A DeepSpeed config that repeats a number must change with it."""
    edits = [SetOption(getattr(job.training, name), value) for name, value in values.items()]
    for name, key in (
        ("batch_size", "train_micro_batch_size_per_gpu"),
        ("accumulation", "gradient_accumulation_steps"),
    ):
        repeated = job.parallel.deepspeed.get(key)
        if name in values and repeated and isinstance(repeated.value, int):
            edits.append(SetOption(repeated, values[name]))
    return tuple(edits)


def _shorter_rows(job: Job, plan: StepPlan) -> Iterator[MemorySaving]:
    limit = job.sequences.max_length
    if not (plan.training and limit.name and limit.known) or job.task == "online" or not job.sequences.may_shorten:
        return
    longest = min(plan.training.length * (job.parallel.sequence.value or 1), limit.value or 2**31)
    length = 1 << max(0, (longest - 1).bit_length() - 1)
    while length >= _SHORTEST:
        yield MemorySaving(
            Text("limit rows to {length} tokens", length=length),
            _setting("sequences", max_length=length),
            (SetOption(limit, length),),
            Text("rows of more than {length} tokens are cut or dropped", length=length),
        )
        length //= 2
