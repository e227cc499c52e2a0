"""From a `Job` to a `StepPlan`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from dryfit.core.job import Job, Lora, ModelSpec, Parallel, Teacher, Training
from dryfit.core.modelling.family import Attention
from dryfit.core.modelling.tape import BYTES, Dtype
from dryfit.core.setting import Setting
from dryfit.core.text import Text
from dryfit.readers.environment.packages import Environment
from dryfit.readers.job_gpus import unknown_ranks
from dryfit.readers.model.architecture import Architecture, Module, describe, targets
from dryfit.readers.model.model import saved_dtype
from dryfit.rules.memory.batches import Rows, fullest
from dryfit.rules.memory.kernels import with_kernels
from dryfit.rules.memory.plan import Adapter, Batch, StepPlan, Unit, Unmodelled
from dryfit.rules.memory.quantization import quantisation, stored_method, unquantised

_PRECISIONS: dict[str | None, Dtype] = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class StepInputs:
    """What stays the same while the job's settings are varied."""

    architecture: Architecture
    config: Mapping[str, Any]
    environment: Environment = field(default_factory=Environment)
    rows: Rows | None = None
    eval_rows: Rows | None = None
    gathers_logits: bool = False  # the job has a known defect that does

    @property
    def stored_dtype(self) -> Dtype:
        return _dtype(saved_dtype(self.config), "float32")


def plan_of(job: Job, inputs: StepInputs) -> StepPlan:
    _refuse_unmodelled(job, inputs.gathers_logits)
    training = job.training
    bits, double = quantisation(job, inputs.config, inputs.environment)
    dtype = _loaded_dtype(job, inputs)
    dtype = "bfloat16" if training.in_16_bits and dtype == "float32" else dtype
    model = inputs.architecture
    outer, *layers = _units(model, model.outer, job.lora, training.frozen, inputs)
    plan = StepPlan(
        architecture=inputs.architecture,
        custom=job.model.custom,
        outer=outer,
        layers=tuple(layers),
        tower=_tower(job, inputs),
        dtype="bfloat16" if dtype == "float32" and bits and job.model.upcast == "norms" else dtype,
        bits=bits,
        double_quantization=double,
        unquantised=unquantised(model, inputs.config),
        upcast=job.model.upcast if bits or (job.model.upcast == "all" and not job.lora) else "none",
        adapter=_adapter(job.lora) if job.lora else None,
        autocast=dtype if training.in_16_bits else _PRECISIONS.get(training.mixed_precision.value),
        checkpointing=bool(training.checkpointing.value),
        loss=training.loss,
        optimizer=training.optimizer.value or "adamw_torch",
        accumulates=(training.accumulation.value or 1) > 1,
        reference_pass=training.reference_model or job.method.value in ("dpo", "kto"),
        reference_model=training.reference_model,
        copies_logits=training.copies_logits,
        gathers_logits=inputs.gathers_logits,
        parallel=job.parallel,
        world=max(1, job.parallel.world_size or 1),
        transformers=inputs.environment.version("transformers"),
    )
    reentrant = plan.before("5") if training.reentrant.value is None else training.reentrant.value
    plan = replace(
        plan, attention=_attention(job, plan), reentrant=reentrant or "offloaded-checkpoints" in training.kernels
    )
    plan = with_kernels(_with_batches(plan, job, inputs), job)
    _refuse_other_code(plan, job, inputs)
    return replace(plan, teacher=_teacher(job, training.teacher, inputs)) if training.teacher else plan


def _teacher(job: Job, teacher: Teacher, inputs: StepInputs) -> StepPlan:
    """The plan of a frozen model, of which each rank holds a whole copy."""
    architecture, parallel = describe(teacher.config), job.parallel
    is_whole = parallel.engine == "ddp" or (parallel.engine == "deepspeed" and parallel.stage.value != 3)
    if architecture is None or architecture.tower or not is_whole or job.task in ("online", "reward"):
        raise Unmodelled(Text("the job runs a second model, whose memory is not modelled"))
    model = ModelSpec(dtype=Setting("dtype", teacher.dtype), attention=Setting("attention", teacher.attention))
    training = Training(batch_size=job.training.batch_size, mixed_precision=job.training.mixed_precision)
    alone = replace(job, model=model, lora=None, training=training, parallel=Parallel())
    return replace(plan_of(alone, replace(inputs, architecture=architecture, config=teacher.config)), training=None)


def _refuse_other_code(plan: StepPlan, job: Job, inputs: StepInputs) -> None:
    """Refuse a job that runs other code for its model than that which is modelled."""
    family, kind = plan.architecture.family, plan.architecture.model_type
    runs_old_copy = family.since != "0" and job.model.remote_code.value and "auto_map" in inputs.config
    if runs_old_copy or plan.before(family.since):
        reason = Text(
            "{kind} is modelled only as transformers {release} and later build it", kind=kind, release=family.since
        )
        raise Unmodelled(reason)
    if not family.stacked_experts:
        return
    if "attention" in job.training.kernels or stored_method(inputs.config) == "bitsandbytes":
        raise Unmodelled(Text("this job replaces the model's experts, and the new ones are not modelled"))
    if plan.before("5") and (plan.evaluation or plan.prompts):  # every expert then gets every token
        raise Unmodelled(Text("evaluation and generation with these experts are modelled from transformers 5"))


def _loaded_dtype(job: Job, inputs: StepInputs) -> Dtype:
    if stored_method(inputs.config) == "mxfp4" and not (job.model.dtype.given and job.model.dtype.value in BYTES):
        return "bfloat16"
    dtype = _dtype(job.model.dtype.value, inputs.stored_dtype)
    return "bfloat16" if dtype == "float32" and inputs.architecture.family.loads_in_16_bits else dtype


def _refuse_unmodelled(job: Job, gathers_logits: bool) -> None:
    parallel = job.parallel
    if job.task == "other":
        raise Unmodelled(Text("this kind of job is not modelled"))
    if (parallel.tensor.value or 1) > 1:
        raise Unmodelled(Text("tensor parallelism is not modelled"))
    if parallel.world_size is None and (parallel.engine != "ddp" or gathers_logits):
        skipped = unknown_ranks("", job)
        raise Unmodelled(skipped.reason, skipped.remedy)
    if parallel.engine != "ddp" and parallel.stage.value is None:
        raise Unmodelled(Text("what DeepSpeed or FSDP shards is unknown"), None)


def _count(setting: Setting[int], what: str) -> int:
    if not isinstance(setting.value, int) or setting.value < 1:
        raise Unmodelled(Text("{what} is unknown", what=what), None)
    return setting.value


def _dtype(name: object, otherwise: Dtype) -> Dtype:
    return next((dtype for dtype in BYTES if dtype == name), otherwise)


def _attention(job: Job, plan: StepPlan) -> Attention:
    """Return the kind of attention. From 5.27, transformers refuses SDPA for a model that caps its attention scores."""
    chosen, kinds = job.model.attention.value, plan.attention_kinds
    if chosen is None or chosen == "auto":
        return "eager" if plan.architecture.attention_softcap and not plan.before("5.27") else kinds[0]
    kind: Attention = "eager" if chosen == "eager" else "sdpa" if chosen == "sdpa" else "flash"
    return kind if kind in kinds else kinds[0]


def _adapter(lora: Lora) -> Adapter:
    dtype = _dtype(lora.dtype, "float32")
    return Adapter(_count(lora.rank, Text("the LoRA rank")), lora.dropout.value or 0, dtype)


def _tower(job: Job, inputs: StepInputs) -> tuple[Unit, ...]:
    tower = inputs.architecture.tower
    if not (tower and any(rows and rows.images for rows in (inputs.rows, inputs.eval_rows))):
        return ()
    ends = {module.role: module for module in tower.ends}
    if job.training.freezes_tower:
        parts = (ends, tower.body.layer(0))
        outer, layer = (Unit(modules, frozen=frozenset(modules)) for modules in parts)
        return (outer, *[layer] * tower.body.layers)
    outer, *layers = _units(tower.body, ends, job.lora, (), inputs)
    if (used := tower.feature_layer) is None:
        return (outer, *layers)
    idle = (replace(unit, idle=True) for unit in layers[used:])
    return (replace(outer, frozen=frozenset({"final_norm", "pooling_head"})), *layers[:used], *idle)


def _units(
    model: Architecture, outer: Mapping[str, Module], lora: Lora | None, frozen: tuple[str, ...], inputs: StepInputs
) -> tuple[Unit, ...]:
    """Return the unit outside the layers, then the layers. Equal layers share one object."""
    selected = _selector(lora, inputs)
    saved = targets.matcher(tuple(lora.modules_to_save.value or ()) if lora else ())
    is_frozen = targets.matcher(frozen)

    def unit(modules: Mapping[str, Module], name: Callable[[Module], str], sliding: bool = False) -> Unit:
        copied = frozenset(role for role, module in modules.items() if saved(name(module)))
        adapted = frozenset(role for role, module in modules.items() if selected(name(module), module))
        fixed = frozenset(role for role, module in modules.items() if is_frozen(name(module)))
        return Unit(modules, adapted - copied, copied, sliding, fixed)

    layers: list[Unit] = []
    for index in range(model.layers):
        made = unit(model.layer(index), partial(model.full_name, layer=index), index in model.sliding_layers)
        layers.append(next((earlier for earlier in layers if earlier == made), made))
    return unit(outer, lambda module: module.name), *layers


def _selector(lora: Lora | None, inputs: StepInputs) -> Callable[[str, Module], bool]:
    if lora is None:
        return targets.selector(())
    if not lora.targets.known:
        raise Unmodelled(Text("the LoRA targets are unknown"), None)
    try:
        return targets.selector(lora.targets.value or targets.default_targets(inputs.architecture, inputs.environment))
    except re.error as error:
        raise Unmodelled(Text("the LoRA targets are not a valid regular expression")) from error


def _with_batches(plan: StepPlan, job: Job, inputs: StepInputs) -> StepPlan:
    training = job.training
    one_by_one = job.task == "generate" and not training.batch_size.value
    size = 1 if one_by_one else _count(training.batch_size, Text("the batch size"))
    batch = fullest(job, size, inputs.rows)
    if job.task in ("generate", "online"):
        return _with_generation(plan, job, batch)
    evaluation = None
    if training.evaluates and (training.eval_batch_size.value or 0) > 0:
        evaluation = fullest(job, training.eval_batch_size.value or 1, inputs.eval_rows or inputs.rows)
    objective: Literal["tokens", "pairs", "score"] = (
        "score" if job.task == "reward" else "pairs" if job.task in ("preference", "kto") else "tokens"
    )
    if objective == "score":  # one number takes the place of the head
        plan = replace(plan, outer=replace(plan.outer, modules=_without_head(plan.outer.modules)))
    return replace(plan, training=batch, evaluation=evaluation, objective=objective)


def _without_head(modules: Mapping[str, Module]) -> dict[str, Module]:
    return {**modules, "head": replace(modules["head"], shape=(1, modules["head"].shape[1]))}


def _with_generation(plan: StepPlan, job: Job, prompts: Batch) -> StepPlan:
    """An online method generates the answers for all of a step's micro-batches at once."""
    new_tokens = _count(job.sequences.new_tokens, Text("the number of new tokens"))
    if plan.custom:
        raise Unmodelled(Text("generation with this model is not modelled"))
    if job.task == "generate":
        return replace(plan, prompts=prompts, new_tokens=new_tokens, autocast=None)
    size = job.training.batch_size.value or 1
    return replace(
        plan,
        prompts=replace(
            prompts, rows=size * (job.training.generation_steps.value or job.training.accumulation.value or 1)
        ),
        new_tokens=new_tokens,
        training=Batch(size, prompts.length + new_tokens, padded=size > 1, scored=new_tokens),
        objective="pairs",
    )
