"""A vision tower's pass over the images of a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dryfit.core.modelling.tape import Dtype, Tensor
from dryfit.rules.memory import decoder, weights
from dryfit.rules.memory.modules import Modules
from dryfit.rules.memory.plan import Batch


def features(text: Modules, keep_gradient: Callable[[Tensor], None], reduce: Callable[[], None]) -> list[Tensor]:
    """The vectors of the batch's image tokens, and of Qwen3-VL's inner layers. `reduce` follows a layer's backward."""
    ops, plan, tower = text.ops, text.plan.of_tower, text.plan.architecture.tower
    assert tower
    count = text.batch.image_tokens * tower.patches_per_token
    each = tower.body.positions or count
    if tower.feature_layer and tower.body.positions:  # a class token may have been dropped from each image
        count = max(1, round(count / each)) * each
    nn = replace(text, plan=plan, unit=plan.outer, batch=Batch(-(-count // each), each), keep_gradient=keep_gradient)
    angles: Dtype = "float32" if tower.body.family.float_rotary else plan.dtype
    pixels = ops.empty(count * nn.unit.modules["patches"].shape[1], "float32")
    ops.held_by_graph.append(pixels)
    ops.on_backward(reduce)
    x = nn.linear("patches", ops.cast(pixels, plan.dtype))
    # enable_input_require_grads reaches a tower from transformers 5, but not Qwen3-VL's.
    if plan.checkpointing and x.node is None and not plan.before("5") and not tower.taps:
        ops.record(x, lambda _: (), x.block)
    if tower.body.positions:
        x = ops.add(x, nn.embedding("positions", each))
    else:
        ops.held_by_graph.append(ops.empty(2 * count * tower.body.head_dim, angles))  # the rotary tables
    x = nn.norm("embedding_norm", x)
    _mask = _block_mask(nn, x)
    if tower.taps:  # each patch's position is interpolated between four
        _positions = ops.op(ops.cast(nn.embedding("positions", 4 * count), "float32"), numel=x.numel)
        x = ops.add(x, ops.cast(_positions, x.dtype))
    found, states = [], [x] if tower.feature_layer else []
    for index, unit in enumerate(plan.layers):
        ops.on_backward(reduce)
        layer = partial(decoder.layer, replace(nn, unit=unit), angles=angles)
        if not (plan.checkpointing and nn.training):
            x = layer(x)
        elif x.node is None and (plan.reentrant or not weights.of_unit(plan, unit).trained):  # it needs no gradient
            with ops.no_grad():
                x = layer(x)
        else:
            x = ops.checkpoint(layer, x, plan.reentrant, None, ahead=0)
        if index in tower.taps:
            found.append(_merged(nn, nn.norm("tap_norm", x)))
        if states:
            states.append(x)
    if tower.feature_layer:
        ops.outputs += states
        x = states[tower.feature_layer]
        return [_merged(nn, nn.linear("merger", ops.copy(nn.norm("merger_norm", x))) if "merger" in nn else x)]
    x = nn.norm("final_norm", x)
    if "pooled_norm" in nn:
        x = ops.copy(x)
        pooled = ops.op(x, numel=x.numel // tower.patches_per_token, saves=(x,))
        return [nn.linear("project_out", nn.norm("pooled_norm", pooled))]
    return [_merged(nn, x), *found]


def _block_mask(nn: Modules, x: Tensor) -> Tensor | None:
    """A tower that takes all images as one sequence masks each from the others, and its layers keep that mask."""
    body = nn.plan.architecture
    if body.positions or body.family.joins_images or nn.plan.attention == "flash":
        return None
    mask = nn.ops.empty(nn.batch.length**2, x.dtype)
    if x.node or weights.of_unit(nn.plan, nn.plan.layers[0]).trained:
        nn.ops.held_by_graph.append(mask)
    return mask


def _merged(nn: Modules, x: Tensor) -> Tensor:
    share = 1 / nn.unit.modules["project_in"].copies
    return nn.linear("project_out", nn.ops.activation(nn.linear("project_in", x, share), "gelu"), share)
