"""How many checkpoints a job writes, and how much disk they need."""

from __future__ import annotations

import math
from dataclasses import replace

from dryfit.core.job import Job, Training
from dryfit.core.plan import Checkpoints
from dryfit.core.setting import Setting
from dryfit.readers.context import Context
from dryfit.rules.memory import optimizers, weights
from dryfit.rules.memory.plan import StepPlan, Unmodelled
from dryfit.rules.memory.planning import plan_of
from dryfit.rules.memory.rule import bounded, inputs_of


def checkpoints(context: Context, steps: int | None, steps_per_epoch: int | None) -> Checkpoints | None:
    """None if the size of the model is not known."""
    training = context.job.training
    if (sizes := _sizes(context)) is None:
        return None
    weight, state = sizes[0], 0 if training.save_only_model.value else sizes[1]
    saved, limit = _saved(training, steps, steps_per_epoch), training.checkpoints_kept.value
    kept = saved if saved is None or not limit else min(saved, limit)
    # The oldest is deleted only after the newest is written.
    at_once = (limit or 0) + 1 if saved is None else min(saved, (limit or saved) + 1)
    at_end = (kept or 0) * (weight + state) + weight * training.saves_result
    disk = max(at_once * (weight + state), at_end)
    return Checkpoints(saved=saved, kept=kept, weight_bytes=weight, state_bytes=state, disk_bytes=disk)


def _saved(training: Training, steps: int | None, steps_per_epoch: int | None) -> int | None:
    """Trainer also saves after its last step."""
    strategy, every = training.save_strategy.value, training.save_steps.value
    if strategy == "no" or training.checkpoints_kept.value == 0:
        return 0
    if strategy == "steps" and every == 0:
        return 1
    if steps and strategy == "epoch" and steps_per_epoch:
        return math.ceil(steps / steps_per_epoch)
    if steps and strategy == "steps" and every and 0 < every < math.inf:
        return math.ceil(steps / (math.ceil(steps * every) if every < 1 else int(every)))
    return None


def _sizes(context: Context) -> tuple[int, int] | None:
    """The bytes of the weights and of the optimizer's state."""
    job, architecture = context.job, context.model and context.model.architecture
    try:
        inputs = inputs_of(context)
        return _modelled(plan_of(_on_known_ranks(bounded(context, inputs)), inputs))
    except Unmodelled:  # then weights in half precision, and Adam's two moments
        return (2 * architecture.parameters, 4 * architecture.parameters) if architecture and not job.lora else None


def _on_known_ranks(job: Job) -> Job:
    """The shards of all ranks add up to the same, however many there are."""
    if job.parallel.world_size:
        return job
    return replace(job, parallel=replace(job.parallel, processes=Setting("", 2), nodes=Setting("", 1)))


def _modelled(plan: StepPlan) -> tuple[int, int]:
    sizes, engine = weights.of_model(plan), plan.parallel.engine
    saved = sizes.trained_bytes if plan.adapter else sizes.bytes
    if engine == "deepspeed":  # beside the model, its own copy of the weights, one in float32, and Adam's moments
        saved = saved * 2 * sizes.trained / sizes.trained_bytes if plan.autocast and sizes.trained else saved
        return int(saved), int(saved + 12 * sizes.trained)
    master = 4 * sizes.trained if engine != "ddp" and plan.autocast else sizes.trained_bytes
    optimizer = optimizers.find(plan.optimizer)
    paged = (2 if "8bit" in plan.optimizer else 8) if optimizer.paged else 0
    state = optimizer.copies * master + (optimizer.fixed + paged) * sizes.trained
    saved += master - sizes.trained_bytes
    return int(saved), int(state + (saved if engine != "ddp" else 0))  # FSDP, too, writes a copy of its own
