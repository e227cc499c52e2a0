"""Attention: eager, SDPA and flash."""

from __future__ import annotations

from functools import partial

from dryfit.core.modelling.ops import promote
from dryfit.core.modelling.tape import BYTES, Dtype, Tensor
from dryfit.rules.memory.modules import Modules
from dryfit.rules.memory.plan import Batch, StepPlan, Unit


def needs_mask(plan: StepPlan, batch: Batch, unit: Unit) -> bool:
    """SDPA needs no mask for a plain causal batch, and flash attention never needs one."""
    slides = unit.sliding and batch.length >= (plan.architecture.window or 0)
    masks = batch.padded or slides or plan.architecture.family.always_masks
    return plan.attention == "eager" or (plan.attention == "sdpa" and masks)


def shared_bytes(plan: StepPlan, batch: Batch, dtype: Dtype) -> int:
    """Return the size of what the model builds once for all its layers: rotary tables and masks."""
    model = plan.architecture
    if plan.custom:
        return 0
    return (0 if model.positions else 2 * batch.length * model.head_dim * BYTES[dtype]) + _mask_bytes(
        plan, batch, dtype
    )


def _mask_bytes(plan: StepPlan, batch: Batch, dtype: Dtype) -> int:
    """Return the size of the attention masks. SDPA's mask has been boolean since transformers 4.53."""
    kinds = {unit.sliding for unit in plan.layers if needs_mask(plan, batch, unit)}
    if plan.architecture.family.always_masks:
        return 0
    if plan.attention == "eager" or plan.before("4.53"):
        return len(kinds) * batch.tokens * batch.length * BYTES[dtype]
    return len(kinds) * batch.length * (batch.tokens if batch.padded else batch.length)


def attention(nn: Modules, x: Tensor, angles: Dtype) -> tuple[Tensor, Tensor | None]:
    """The output and, from eager attention, the weights. `angles` is the dtype of the rotary tables."""
    ops, model = nn.ops, nn.plan.architecture
    if "qkv" in nn:
        per_head = x.numel // model.hidden * model.head_dim
        query, key, value = ops.split(
            nn.linear("qkv", x), *(per_head * n for n in (model.heads, *[model.kv_heads] * 2))
        )
        if model.family.copies_qkv:
            query, key, value = ops.copy(query), ops.copy(key), ops.copy(value)
    else:
        query = nn.norm("q_norm", nn.linear("q", x))
        key = nn.norm("k_norm", nn.linear("k", x))
        value = nn.linear("v", x)
    if model.family.float_rotary:
        dtype, query, key = query.dtype, ops.cast(query, "float32"), ops.cast(key, "float32")
        query, key = (ops.cast(each, dtype) for each in (_rotate(nn, query, angles), _rotate(nn, key, angles)))
    elif not (model.positions or model.family.alibi) and not nn.fuses("rotary"):
        query, key = _rotate(nn, query, angles), _rotate(nn, key, angles)
    if (nn.plan.parallel.sequence.value or 1) > 1:
        # Ulysses trades a share of the sequence for a share of the heads, and back.
        return nn.linear("o", ops.op(_fused(nn, ops.op(query), ops.op(key), ops.op(value)))), None
    if nn.plan.attention != "eager":
        return nn.linear("o", _fused(nn, query, key, value)), None
    held: list[Tensor] = []
    mixed, scores = _eager(nn, query, key, value, held)
    return nn.linear("o", mixed), scores


def _rotate(nn: Modules, x: Tensor, angles: Dtype) -> Tensor:
    """`x * cos + rotate_half(x) * sin`."""
    ops = nn.ops
    dtype = promote(x, Tensor(0, angles, None))
    size = x.numel * BYTES[dtype]
    _terms = ops.ledger.allocate(size if nn.plan.architecture.partial_rotary else 2 * size, ops.part)
    return ops.op(x, dtype=dtype, scratch=size)


def _repeated(nn: Modules, x: Tensor, query: Tensor) -> Tensor:
    if x.numel == query.numel:
        return x
    if nn.plan.architecture.kv_heads == 1:  # a view does it
        return nn.ops.passing(Tensor(query.numel, x.dtype, x.block), x)
    return nn.ops.op(x, numel=query.numel)


def _fused(nn: Modules, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    ops, plan, family = nn.ops, nn.plan, nn.plan.architecture.family
    masked = needs_mask(plan, nn.batch, nn.unit)
    if family.repeats_kv or (plan.attention == "sdpa" and (masked or plan.before("4.54"))):
        key, value = _repeated(nn, key, query), _repeated(nn, value, query)
    contiguous = plan.attention == "sdpa" and plan.before("4.56") and not family.own_code
    if contiguous:
        query, key, value = ops.copy(query), ops.copy(key), ops.copy(value)
    query, key, value = ops.lowered(query), ops.lowered(key), ops.lowered(value)
    # The kernels add their mask, so each layer converts a boolean one, or one of another dtype, for itself.
    converts = masked and (family.own_code or not plan.before("4.53") or plan.dtype != query.dtype)
    bias = ops.empty(nn.batch.tokens * nn.batch.length if converts else 0, query.dtype)
    sums = ops.empty(query.numel // plan.architecture.head_dim, "float32")
    out = ops.op(query, key, value, saves=(query, key, value, bias, sums), saves_output=True)
    # SDPA lays its output out like the query, so one that has been put heads first costs a copy.
    # So does joining the outputs of a tower that attends to each image by itself.
    is_copied = plan.architecture.partial_rotary or family.joins_images
    return ops.copy(out) if contiguous or (plan.attention == "sdpa" and is_copied) else out


def _eager(nn: Modules, query: Tensor, key: Tensor, value: Tensor, held: list[Tensor]) -> tuple[Tensor, Tensor]:
    """BLOOM's attention is one method, whose variables last until its output is projected. They go into `held`."""
    ops, model = nn.ops, nn.plan.architecture
    key, value = _repeated(nn, key, query), _repeated(nn, value, query)
    size = query.numel // model.head_dim * nn.batch.length
    if model.family.alibi:  # one product scales the scores and adds the bias
        query, key, value = _batched(nn, query), _batched(nn, key), _batched(nn, value)
        scores = ops.matmul(query, key, size)
        held += [query, key, value, scores]
    else:
        wide = partial(ops.cast, dtype="float32") if model.family.softmax == "float-scores" else lambda x: x
        scores = ops.op(ops.matmul(_batched(nn, wide(query)), _batched(nn, wide(key)), size))
    if model.attention_softcap:
        scores = ops.softcap(scores)
    scores = ops.add(scores, Tensor(0, nn.plan.dtype, None))
    held += [scores] if model.family.alibi else []
    if "sinks" in nn:
        return _with_sinks(nn, scores, value, query.numel)
    if model.family.softmax == "float":
        scores = ops.cast(ops.op(ops.cast(scores, "float32"), saves_output=True), query.dtype)
    else:
        scores = ops.cast(ops.op(ops.widened(scores), saves_output=True), value.dtype)
    scores = nn.dropout(scores, model.attention_dropout)
    value = value if model.family.alibi else _batched(nn, value)
    return ops.copy(ops.matmul(ops.lowered(scores), value, query.numel)), scores


def _with_sinks(nn: Modules, scores: Tensor, value: Tensor, numel: int) -> tuple[Tensor, Tensor]:
    """Each row gets one more score, and its maximum is subtracted. Variables hold all three stages."""
    ops = nn.ops
    joined = ops.op(scores, nn.weight("sinks"))
    joined = ops.add(joined, ops.op(joined, numel=0))
    probabilities = ops.op(joined, saves_output=True)
    weights = ops.cast(nn.dropout(probabilities, nn.plan.architecture.attention_dropout), value.dtype)
    return ops.copy(ops.matmul(ops.lowered(weights), _batched(nn, value), numel)), weights


def _batched(nn: Modules, x: Tensor) -> Tensor:
    """Folding several rows and their heads into one dimension takes a copy."""
    lowered = nn.ops.lowered(x)
    return nn.ops.copy(x) if lowered is x and nn.batch.rows > 1 else lowered
