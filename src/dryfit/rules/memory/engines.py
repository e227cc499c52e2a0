"""Where weights, gradients and optimizer state live: on one GPU, under DDP, FSDP or DeepSpeed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dryfit.core.modelling.tape import BYTES, Dtype
from dryfit.rules.memory import optimizers, weights
from dryfit.rules.memory.plan import StepPlan


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One rank's share, in bytes."""

    plan: StepPlan  # with the dtypes that the engine computes in
    weights: float
    reference: float
    optimizer: float
    standing_gradients: float = 0  # alive before the backward pass starts
    kept: float = 1  # of each gradient that the backward pass makes, as a multiple of its size
    buffers: float = 0  # alive throughout
    gathered: float = 0  # from the start of the forward pass to the end of the backward
    backward_buffers: float = 0
    step: float = 0  # the optimizer's temporaries
    defers: bool = False  # a layer's gradients stay whole until it is done
    flattens: bool = False  # and are then copied into one more buffer
    keeps_layers: bool = False  # a layer stays gathered from its forward pass to its backward
    forward_layers: int = 0  # otherwise, how many layers' weights are gathered at once
    backward_layers: int = 0
    retains_inputs: bool = False  # every layer's input and its gradient last until the backward pass ends


def place(plan: StepPlan) -> Placement:
    if plan.parallel.engine == "deepspeed":
        return _deepspeed(plan)
    # FSDP falls back to whole replicas on one GPU, but its mixed precision still applies.
    return _replicated(plan) if plan.parallel.engine == "ddp" else _fsdp(plan)


def _computing_in(plan: StepPlan, dtype: Dtype) -> StepPlan:
    adapter = replace(plan.adapter, dtype=dtype) if plan.adapter else None
    return replace(plan, dtype=dtype, adapter=adapter, upcast="none")


def _reference_bytes(plan: StepPlan) -> float:
    if not plan.reference_model:
        return 0
    bare = replace(plan, adapter=None, outer=replace(plan.outer, copied=frozenset()))
    bare = bare if plan.bits else replace(bare, upcast="none")
    sizes = weights.of_model(bare)
    return sizes.bytes + sizes.scale_bytes


def _optimizer_bytes(plan: StepPlan, sizes: weights.WeightSizes, master_bytes: float) -> tuple[float, float]:
    """Return the sizes of the state and of the step's temporaries, for weights that take `master_bytes`."""
    optimizer = optimizers.find(plan.optimizer)
    embedding = plan.outer.modules["embedding"]
    embedded = embedding.size if weights.is_trained(plan, plan.outer, embedding) else 0
    state = optimizer.copies * master_bytes + optimizer.fixed * sizes.trained + optimizer.embedding * embedded
    return state, optimizer.foreach * master_bytes + optimizer.per_tensor * sizes.largest_trained


def _replicated(plan: StepPlan) -> Placement:
    sizes = weights.of_model(plan)
    placed = Placement(
        plan=plan, weights=sizes.bytes + sizes.scale_bytes, reference=_reference_bytes(plan), optimizer=0
    )
    if plan.training is None:
        return placed
    state, step = _optimizer_bytes(plan, sizes, sizes.trained_bytes)
    return replace(
        placed,
        optimizer=state,
        step=step,
        standing_gradients=sizes.trained_bytes if plan.accumulates else 0,
        kept=0 if plan.accumulates else 1,
        buffers=sizes.trained_bytes if plan.world > 1 else 0,  # DDP copies the gradients into its buckets
    )


def _fsdp(plan: StepPlan) -> Placement:
    """Under mixed precision, accelerate makes the trained shards float32, and FSDP gathers all in 16 bits."""
    parallel = plan.parallel
    computing = _computing_in(plan, plan.autocast) if plan.autocast else plan
    stored, gathered = weights.of_model(plan), weights.of_model(computing)
    master = 4 * stored.trained if plan.autocast else stored.trained_bytes
    ranks = 1 if parallel.stage.value == 0 else plan.shards
    on_gpu = 0 if parallel.offload_parameters else 1 / ranks
    state, step = _optimizer_bytes(plan, stored, master)
    # Between the micro-batches of a step, Trainer's no_sync keeps the gradients whole.
    whole = gathered.trained_bytes if _unsynced(plan) else 0
    shards = max(0, master * on_gpu - whole)
    earlier = shards if plan.accumulates and not whole else 0  # reduced after the micro-batch before
    placed = Placement(
        plan=computing,
        weights=(stored.frozen_bytes + master) * on_gpu + stored.scale_bytes,
        reference=_reference_bytes(plan) * on_gpu,
        optimizer=state * on_gpu,
        step=max(0, (step + master) * on_gpu - whole - shards),
        standing_gradients=whole + earlier,
        kept=(shards - earlier) / (gathered.trained_bytes or 1),
    )
    return _gathering(placed) if on_gpu < 1 or plan.autocast else placed


def _unsynced(plan: StepPlan) -> bool:
    return plan.accumulates and not plan.parallel.syncs_each_batch


def _gathering(placed: Placement) -> Placement:
    """What FSDP holds whole, and when."""
    plan = placed.plan
    outer, layer = weights.of_outer(plan).bytes, weights.of_unit(plan, plan.layers[-1]).bytes
    reshards = plan.parallel.stage.value in (None, 3)
    if plan.parallel.engine == "fsdp2":
        # It copies out of the buffer that it gathers into, and always holds the last that it gathered or reduced with.
        return replace(
            placed,
            gathered=outer + layer,
            defers=not _unsynced(plan),
            keeps_layers=not reshards,
            forward_layers=2 if reshards else 1,
            backward_layers=(1 if plan.adapter else 2) if reshards else 0,
        )
    # Until 4.52 (4.53 for experts) a reentrant checkpoint ran FSDP's own hooks again, on an input that it had made a
    # leaf. The hook for frozen weights then holds that leaf and its gradient, and nothing is prefetched.
    rerun = plan.checkpointing and plan.reentrant and plan.before("4.53" if plan.architecture.experts else "4.52")
    # Each adapter is wrapped by itself, and only that is prefetched.
    prefetches = not rerun and plan.adapter is None
    return replace(
        placed,
        gathered=outer,
        keeps_layers=not reshards,
        defers=True,
        flattens=True,
        forward_layers=1 if reshards else 0,
        backward_layers=1 + prefetches if reshards else 0,
        retains_inputs=rerun and plan.adapter is not None,
    )


def _deepspeed(plan: StepPlan) -> Placement:
    """DeepSpeed casts the whole model in place of autocast, and updates a float32 copy of its share."""
    parallel = plan.parallel
    computing = replace(_computing_in(plan, plan.autocast or plan.dtype), autocast=None)
    sizes = weights.of_model(computing)
    stage = parallel.stage.value or 0
    on_gpu = 0 if parallel.offload_optimizer else 1 / plan.shards if stage else 1
    state, step = _optimizer_bytes(plan, sizes, 4 * sizes.trained)
    if "optimizer.type" in parallel.deepspeed:  # its own Adam is fused
        state, step = 8 * sizes.trained, 0
    placed = Placement(
        plan=computing,
        weights=sizes.bytes + sizes.scale_bytes,
        reference=_reference_bytes(computing),
        optimizer=(4 * sizes.trained + state) * on_gpu,
        step=(4 * sizes.trained + step) * on_gpu,
    )
    bucket = BYTES[computing.dtype] * _elements(plan, "reduce_bucket_size", 5 * 10**8, plan.architecture.hidden**2)
    if stage == 3:
        return _zero3(replace(placed, buffers=bucket), sizes, on_gpu)
    overlaps = parallel.deepspeed.get("zero_optimization.overlap_comm")
    buckets = 0 if stage == 0 else 2 if overlaps and overlaps.value is True else 1
    share = on_gpu if stage == 2 else 1
    standing = sizes.trained_bytes * share if plan.accumulates else 0
    return replace(
        placed,
        standing_gradients=standing,
        kept=0 if standing else share,
        backward_buffers=buckets * bucket,
        # The rank's gradients are flattened; the 16-bit ones are freed as their float32 copy is made.
        step=max(sizes.trained_bytes * on_gpu, placed.step - sizes.trained_bytes * share),
    )


def _zero3(placed: Placement, sizes: weights.WeightSizes, on_gpu: float) -> Placement:
    plan = placed.plan
    resident = 0 if plan.parallel.offload_parameters else 1 / plan.shards
    if (nearby := _elements(plan, "zero_hpz_partition_size", 1)) > 1 and not plan.parallel.offload_parameters:
        second = 1 / nearby  # ZeRO++ keeps a second copy, sharded over that many ranks
    else:
        second = 0
    # Weights that will be used again within the reuse distance, forward and backward, are not released.
    reused = _elements(plan, "stage3_max_reuse_distance", 10**9) / 2
    live = max(min(reused, _elements(plan, "stage3_max_live_parameters", 10**9)), plan.outer.modules["head"].size)
    group = min(1, _elements(plan, "sub_group_size", 10**9) * plan.shards / (sizes.trained or 1))
    return replace(
        placed,
        weights=sizes.bytes * (resident + second) + sizes.scale_bytes,
        reference=placed.reference * resident,
        standing_gradients=sizes.trained_bytes * on_gpu,
        kept=0,
        gathered=min(sizes.bytes, live * BYTES[plan.dtype]),
        step=placed.step * group,
        forward_layers=1,
        backward_layers=1,
    )


def _elements(plan: StepPlan, key: str, default: int, auto: int | None = None) -> float:
    """A size from the ZeRO config. Trainer fills in those that say "auto"."""
    setting = plan.parallel.deepspeed.get(f"zero_optimization.{key}")
    if setting and isinstance(setting.value, int | float):
        return setting.value
    return auto if auto and setting and setting.value == "auto" else default
