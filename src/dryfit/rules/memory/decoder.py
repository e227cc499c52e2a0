"""One decoder layer, written as transformers writes it."""

from __future__ import annotations

from dryfit.core.modelling.tape import BYTES, Dtype, Tensor
from dryfit.rules.memory import weights
from dryfit.rules.memory.attention import attention
from dryfit.rules.memory.modules import Modules

# More experts than this are worked through in this many groups, which only coarsens their small temporaries.
_EXPERT_GROUPS = 8
_SLICE_BYTES, _MOST_SLICES = 2**28, 64
_MLP = ("gate", "up", "down")


def layer(nn: Modules, x: Tensor, angles: Dtype) -> Tensor:
    out, scores = _layer(nn, x, angles)
    if scores and nn.plan.architecture.family.returns_scores and not nn.plan.before("4.54"):
        nn.ops.returned[:] = [scores.block]
    return out


def _layer(nn: Modules, x: Tensor, angles: Dtype) -> tuple[Tensor, Tensor | None]:
    ops, model = nn.ops, nn.plan.architecture

    def finish(role: str, branch: Tensor) -> Tensor:
        return nn.dropout(nn.norm(role, branch), model.residual_dropout)

    normed = nn.norm("attention_norm", x) if model.norm_first else x
    attended, scores = attention(nn, normed, angles)
    attended = finish("attention_out_norm", attended)
    if model.parallel:
        normed = nn.norm("mlp_norm", x) if "mlp_norm" in nn else normed
        return ops.add(ops.add(attended, finish("mlp_out_norm", _feed_forward(nn, normed))), x), scores
    x = ops.add(x, attended)
    _kept = attended if model.family.keeps_attended else None
    del normed, attended
    if model.norm_first:
        return ops.add(x, finish("mlp_out_norm", _feed_forward(nn, nn.norm("mlp_norm", x)))), scores
    x = nn.norm("attention_norm", x)
    return nn.norm("mlp_norm", ops.add(x, finish("mlp_out_norm", _feed_forward(nn, x)))), scores


def _feed_forward(nn: Modules, x: Tensor) -> Tensor:
    if "router" in nn:
        return _mixture(nn, x)
    if "gate_up" in nn:
        return nn.linear("down", _gate_halves(nn, nn.linear("gate_up", x)))
    if nn.fuses_adapters("lora-mlp", *_MLP):
        return _fused_mlp(nn, x)
    if "gate" in nn:
        return _gated(nn, "", x)
    return nn.linear("down", nn.ops.activation(nn.linear("up", x), nn.plan.architecture.activation))


def _fused_mlp(nn: Modules, x: Tensor) -> Tensor:
    """The backward pass adds one inner tensor. It writes the other gradients, the input's too, over what it kept."""
    inner = x.numel // nn.hidden_size * nn.unit.modules["up"].shape[0]
    gate, up, product = (nn.ops.empty(inner, nn.ops.autocast or x.dtype) for _ in range(3))
    return nn.with_adapters(x, _MLP, x.numel, (gate, up), max(0, product.bytes - x.bytes))


def _gated(nn: Modules, prefix: str, x: Tensor, share: float = 1) -> Tensor:
    ops = nn.ops
    inner = nn.linear(f"{prefix}gate", x, share)
    if nn.plan.architecture.family.clamped_gate:
        inner = _clamped_gate(nn, inner, nn.linear(f"{prefix}up", x, share))
    elif nn.fuses("gate"):
        inner = _fused_gate(nn, inner, nn.linear(f"{prefix}up", x, share))
    else:
        inner = ops.activation(inner, nn.plan.architecture.activation)
        inner = ops.mul(inner, nn.linear(f"{prefix}up", x, share))
    return nn.linear(f"{prefix}down", inner, share)


def _gate_halves(nn: Modules, both: Tensor) -> Tensor:
    gate, up = nn.ops.split(both, both.numel // 2, both.numel // 2)
    if nn.plan.architecture.family.clamped_gate:
        return _clamped_gate(nn, gate, up)
    if nn.fuses("gate"):
        return _fused_gate(nn, nn.ops.copy(gate), nn.ops.copy(up))
    return nn.ops.mul(nn.ops.activation(gate, nn.plan.architecture.activation), up)


def _clamped_gate(nn: Modules, gate: Tensor, up: Tensor) -> Tensor:
    """`(up + 1) * gate * sigmoid(alpha * gate)`, after both are clamped."""
    ops = nn.ops
    gate, up = ops.op(gate, saves=(gate,)), ops.op(up, saves=(up,))
    activated = ops.activation(gate, "quick_gelu")
    return ops.mul(ops.copy(up), activated)


def _fused_gate(nn: Modules, gate: Tensor, up: Tensor) -> Tensor:
    return nn.ops.writing_into(nn.ops.empty(gate.numel, gate.dtype), (gate, gate), (up, up))


def _mixture(nn: Modules, x: Tensor) -> Tensor:
    """Tokens are assumed to spread evenly over the experts."""
    ops, model = nn.ops, nn.plan.architecture
    assert model.experts
    routed = x.numel * model.experts.per_token
    shared = _gated(nn, "shared_", x) if "shared_router" in nn else None
    if model.family.float_router:
        scores = nn.linear("router", ops.cast(x, "float32"), weight=ops.cast(nn.weight("router"), "float32"))
    else:
        scores = ops.cast(nn.linear("router", x), "float32")
    probabilities = ops.op(scores, saves_output=True)
    del scores
    chosen = ops.op(probabilities, numel=routed // model.hidden, dtype=x.dtype)
    out = (_stacked_experts if nn.plan.fused_experts else _looped_experts)(nn, x, routed, chosen)
    if shared:
        return ops.add(out, ops.mul(shared, nn.linear("shared_router", x)))
    return ops.add(out, _gated(nn, "shared_", x)) if "shared_gate" in nn else out


def _looped_experts(nn: Modules, x: Tensor, routed: int, chosen: Tensor) -> Tensor:
    ops = nn.ops
    groups = min(nn.unit.modules["expert_up"].copies, _EXPERT_GROUPS)
    out = ops.empty(x.numel, x.dtype)
    for _ in range(groups):
        rows = ops.op(x, numel=routed // groups, scratch=x.bytes)
        weighted = ops.cast(ops.mul(_gated(nn, "expert_", rows, 1 / groups), chosen), x.dtype)
        # index_add_ saves what it adds.
        out = ops.passing(Tensor(out.numel, out.dtype, out.block), out, weighted, saves=(weighted,))
    return out


def _stacked_experts(nn: Modules, x: Tensor, routed: int, chosen: Tensor) -> Tensor:
    """Grouped matrix products, which autocast leaves in the weights' dtype."""
    ops = nn.ops
    rows = ops.op(x, numel=routed, scratch=x.bytes)
    # A variable holds each row's copy of its expert's bias, first for one product and then for the other.
    bias = nn.unit.modules["expert_up"].bias
    _biases = ops.empty(2 * routed // nn.hidden_size * nn.unit.modules["expert_up"].shape[0] * bias, nn.plan.dtype)
    out = _gate_halves(nn, _grouped(nn, "expert_up", rows, 2))
    _biases = ops.empty(routed * bias, nn.plan.dtype)
    out = _grouped(nn, "expert_down", out, 1)
    out = ops.op(out, saves=(out,))  # back into the tokens' order
    # The weighted sum is taken in slices, whose gradients are then concatenated.
    count = min(-(-out.bytes // _SLICE_BYTES) or 1, _MOST_SLICES)
    slices = ops.split(out, *[routed // count] * count) if count > 1 else [out]
    return ops.op(*(_weighted_sum(nn, rows, chosen, x.numel // count) for rows in slices), numel=x.numel, dtype=x.dtype)


def _weighted_sum(nn: Modules, rows: Tensor, chosen: Tensor, numel: int) -> Tensor:
    _product = nn.ops.empty(rows.numel, rows.dtype)
    return nn.ops.op(rows, chosen, numel=numel, saves=(chosen.node and rows,), scratch=rows.bytes if chosen.node else 0)


def _grouped(nn: Modules, role: str, x: Tensor, stacked: int) -> Tensor:
    """`stacked` projections like the one of `role`, in one tensor."""
    ops, adapter, module = nn.ops, nn.plan.adapter, nn.unit.modules[role]
    outputs, inputs = module.shape
    weight = nn.weight(role, stacked)
    if adapter and role in nn.unit.adapted:
        # PEFT adds the update to the whole stack, and multiplies by the sum.
        factors = weights.adapter_rank(nn.plan, module) * module.copies * (stacked * outputs + inputs)
        lowered = ops.cast(nn.parameter(factors, adapter.dtype), weight.dtype)
        weight = ops.op(lowered, numel=weight.numel, saves=(lowered,), scratch=factors * BYTES[weight.dtype])
    return ops.matmul(ops.cast(x, weight.dtype), weight, x.numel // inputs * outputs * stacked)
