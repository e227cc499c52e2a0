"""Where weights, gradients and optimizer state live: on one GPU, under DDP, FSDP or DeepSpeed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dryfit.memory import optimizers, weights
from dryfit.memory.plan import Plan
from dryfit.memory.tape import BYTES, Dtype


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One rank's share, in bytes."""

    plan: Plan  # with the dtypes that the engine computes in
    weights: float
    reference: float
    optimizer: float
    standing_gradients: float = 0  # alive before the backward pass starts
    kept: float = 1  # of each gradient that the backward pass makes, as a multiple of its size
    buffers: float = 0  # alive throughout
    backward_buffers: float = 0
    step: float = 0  # the optimizer's temporaries
    flattens: bool = False  # a layer's gradients are reduced together, once it is done
    forward_layers: int = 0  # how many layers' weights are gathered at once
    backward_layers: int = 0
    retains_inputs: bool = False  # every layer's input and its gradient last until the backward pass ends


def place(plan: Plan) -> Placement:
    if plan.parallel.engine == "deepspeed":
        return _deepspeed(plan)
    # FSDP falls back to whole replicas on one GPU, but its mixed precision still applies.
    return _replicated(plan) if plan.parallel.engine == "ddp" else _fsdp(plan)


def _computing_in(plan: Plan, dtype: Dtype) -> Plan:
    adapter = replace(plan.adapter, dtype=dtype) if plan.adapter else None
    return replace(plan, dtype=dtype, adapter=adapter, upcast="none")


def _reference_bytes(plan: Plan) -> float:
    if not plan.reference_model:
        return 0
    bare = replace(plan, adapter=None, outer=replace(plan.outer, copied=frozenset()))
    stock = weights.model_stock(bare)
    return stock.bytes + stock.scale_bytes


def _optimizer_bytes(plan: Plan, stock: weights.Stock, master_bytes: float) -> tuple[float, float]:
    """The state and the step's temporaries, for weights that take `master_bytes`."""
    optimizer = optimizers.find(plan.optimizer)
    embedding = plan.outer.modules["embedding"]
    embedded = embedding.size if weights.is_trained(plan, plan.outer, embedding) else 0
    state = optimizer.copies * master_bytes + optimizer.fixed * stock.trained + optimizer.embedding * embedded
    return state, optimizer.foreach * master_bytes + optimizer.per_tensor * stock.largest_trained


def _replicated(plan: Plan) -> Placement:
    stock = weights.model_stock(plan)
    placed = Placement(
        plan=plan, weights=stock.bytes + stock.scale_bytes, reference=_reference_bytes(plan), optimizer=0
    )
    if plan.training is None:
        return placed
    state, step = _optimizer_bytes(plan, stock, stock.trained_bytes)
    return replace(
        placed,
        optimizer=state,
        step=step,
        standing_gradients=stock.trained_bytes if plan.accumulates else 0,
        kept=0 if plan.accumulates else 1,
        buffers=stock.trained_bytes if plan.world > 1 else 0,  # DDP copies the gradients into its buckets
    )


def _fsdp(plan: Plan) -> Placement:
    """Under mixed precision, accelerate makes the trained shards float32, and FSDP gathers all in 16 bits."""
    parallel = plan.parallel
    computing = _computing_in(plan, plan.autocast) if plan.autocast else plan
    stored, gathered = weights.model_stock(plan), weights.model_stock(computing)
    master = 4 * stored.trained if plan.autocast else stored.trained_bytes
    stage = 3 if parallel.stage.value is None else parallel.stage.value
    ranks = plan.world if stage else 1
    on_card = 0 if parallel.offload_parameters else 1 / ranks
    state, step = _optimizer_bytes(plan, stored, master)
    copies = ranks > 1 or plan.autocast is not None or parallel.offload_parameters
    reshards = copies and stage == 3
    second = parallel.engine == "fsdp2"
    # Between the micro-batches of a step, Trainer's no_sync keeps the gradients whole.
    whole = gathered.trained_bytes if plan.accumulates else 0
    return Placement(
        plan=computing,
        weights=(stored.frozen_bytes + master) * on_card + stored.scale_bytes,
        reference=_reference_bytes(plan) * on_card,
        optimizer=state * on_card,
        step=step * on_card,
        standing_gradients=whole,
        kept=max(0, master * on_card - whole) / (gathered.trained_bytes or 1),
        buffers=(weights.outer_stock(computing) if reshards else gathered).bytes if copies else 0,
        flattens=copies,
        # FSDP2 copies out of the buffer that it gathers into, and keeps that until the next has arrived.
        forward_layers=(3 if second else 1) if reshards else 0,
        backward_layers=2 if reshards else 0,
        # With frozen weights, FSDP hooks each layer's input, which reentrant checkpointing has made a leaf. From
        # 4.52 (4.53 for experts) the checkpoint is inside FSDP's wrapper, where the hook sees no leaf.
        retains_inputs=not second
        and bool(plan.adapter)
        and plan.reentrant
        and plan.before("4.53" if plan.architecture.experts else "4.52"),
    )


def _deepspeed(plan: Plan) -> Placement:
    """DeepSpeed casts the whole model in place of autocast, and updates a float32 copy of its share."""
    parallel = plan.parallel
    computing = replace(_computing_in(plan, plan.autocast or plan.dtype), autocast=None)
    stock, item = weights.model_stock(computing), BYTES[computing.dtype]
    stage = parallel.stage.value or 0
    share = 1 / plan.world if stage else 1
    on_card = 0 if parallel.offload_optimizer else share
    state, step = _optimizer_bytes(plan, stock, 4 * stock.trained)
    if "optimizer.type" in parallel.deepspeed:  # its own Adam is fused
        state, step = 8 * stock.trained, 0
    bucket = item * _elements(plan, "reduce_bucket_size", 500_000_000, plan.architecture.hidden**2)
    overlaps = parallel.deepspeed.get("zero_optimization.overlap_comm")
    placed = Placement(
        plan=computing,
        weights=stock.bytes + stock.scale_bytes,
        reference=_reference_bytes(computing),
        optimizer=(4 * stock.trained + state) * on_card,
        step=(4 * stock.trained + step) * on_card,
        backward_buffers=bucket * (2 if overlaps and overlaps.value is True else 1) if stage else 0,
    )
    if stage < 3:
        gradients = on_card if stage == 2 else 1
        standing = stock.trained_bytes * gradients if plan.accumulates else 0
        # The 16-bit gradients are freed as their float32 copy is made.
        freed = stock.trained_bytes * gradients if on_card else 0
        return replace(
            placed, standing_gradients=standing, kept=0 if standing else gradients, step=max(0, placed.step - freed)
        )
    resident = 0 if parallel.offload_parameters else share
    group = min(1, _elements(plan, "sub_group_size", 10**9) / (stock.trained * share or 1))
    # Weights that will be used again within the reuse distance, there and back, are not released.
    live = min(
        _elements(plan, "stage3_max_live_parameters", 10**9), _elements(plan, "stage3_max_reuse_distance", 10**9) / 2
    )
    return replace(
        placed,
        weights=stock.bytes * resident + stock.scale_bytes,
        reference=placed.reference * resident,
        standing_gradients=stock.trained_bytes * on_card,
        kept=0,
        buffers=bucket,
        backward_buffers=min(stock.bytes, max(item * live, plan.outer.modules["head"].size * item)),
        step=placed.step * group,
        forward_layers=1,
        backward_layers=1,
    )


def _elements(plan: Plan, key: str, default: int, auto: int | None = None) -> float:
    """A size from the ZeRO config. Trainer fills in those that say "auto"."""
    setting = plan.parallel.deepspeed.get(f"zero_optimization.{key}")
    if setting and isinstance(setting.value, int | float):
        return setting.value
    return auto if auto and setting and setting.value == "auto" else default
