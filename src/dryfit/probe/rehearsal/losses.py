"""Compares the ids that a model gets with the targets of its loss. A loop may shift or mask the labels itself."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any, Mapping, Sequence

from .. import frames, hooks, records
from ..observe.job import core_of
from ..observe.rows import RowWriter, user_line
from ..observe.sequences import IGNORED, columns, fields, unread
from . import generators, loaders, text_batches
from .notes import around
from .plan import current
from .progress import seen

NEXT = 1  # how far a target should lie after its position
_DISTANCES = range(4)  # further ones than the next are seen in multi-token prediction
_FEWEST_TARGETS = 8
LOSS_ARGUMENTS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")

# `call` is the latest outermost call of a model in training, and `writer` takes the rows of a loop with no DataLoader.
_state = SimpleNamespace(depth=0, call=None, writer=None, is_known=False, has_read=False)
_distances: set[int] = set()


def watch(torch: Any) -> None:
    @around(torch.nn.Module, "__call__")
    def call(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_known = _state.is_known  # a prompt adapter then lengthens the labels for the model inside it
        if "labels" in kwargs and not was_known and (writer := loaders.latest.writer):
            _state.is_known = writer.called(module, args, kwargs)
        if not _state.depth and not seen.building and torch.is_grad_enabled():
            hooks.attempt("the loss", _entered, module, args, kwargs)
        _state.depth += 1
        try:
            output = original(module, *args, **kwargs)
        finally:
            _state.depth, _state.is_known = _state.depth - 1, was_known
        if _state.call and isinstance(module, torch.nn.Embedding) and args and args[0] is _state.call.ids:
            _state.call.embedded = output
        if not _state.depth and _state.call and _state.call.model is module and torch.is_grad_enabled():
            hooks.attempt("the loss", _follow_gradient, _state.call, output)
        return output

    @around(torch.nn.functional, "cross_entropy")
    def cross_entropy(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(LOSS_ARGUMENTS, args)), **kwargs}
        loss = original(*args, **kwargs)
        is_on_all = given.get("reduction") != "none" and given.get("weight") is None
        if is_on_all and (writer := loaders.latest.writer):
            writer.scored(given["target"], given.get("ignore_index", IGNORED))
        if _state.call and loss.requires_grad and current().group == 1:  # a rank of a group holds a piece of each row
            _state.call.is_scored |= is_on_all and _has_all_positions(_state.call, given["target"])
            hooks.attempt("the loss", _scored, _state.call, given, is_on_all)
        return loss


def ids_of(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The token ids in a call of a module that has an embedding, or None."""
    import torch

    ids: Any = kwargs.get("input_ids", args[0] if args else None)
    is_ids = torch.is_tensor(ids) and ids.ndim == 2 and ids.dtype in (torch.int32, torch.int64)
    return ids if is_ids and any(isinstance(each, torch.nn.Embedding) for each in model.modules()) else None


def logits_of(model: Any, ids: Any, output: Any) -> Any:
    import torch

    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    sizes = {each.num_embeddings for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    each: Any
    for each in (named, *(output if isinstance(output, (tuple, list)) else [output])):
        fits = torch.is_tensor(each) and each.ndim == 3 and each.shape[:2] == ids.shape and each.requires_grad
        if fits and each.shape[2] > ids.max() and (each is named or each.shape[2] in sizes):
            return each
    return None


def targets_of(gradient: Any) -> Any:
    """The gradient of the logits is `weight * (softmax - one hot)`, so its largest entry is at the target."""
    size, targets = gradient.abs().max(-1)
    return targets.masked_fill(size == 0, IGNORED)


def _follow_gradient(call: Any, output: Any) -> None:
    """Learn which labels a loss of any form uses, such as one that gathers log-probabilities or has a mask."""
    writer, logits = loaders.latest.writer, logits_of(call.model, call.ids, output)
    if writer and logits is not None:
        logits.register_hook(lambda gradient: None if call.is_scored else writer.pulled(lambda: targets_of(gradient)))


def _entered(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    ids = ids_of(model, args, kwargs)
    for key in (key for key in kwargs if ids is None and "input_ids" in key and hasattr(kwargs[key], "equal")):
        _note_unread(kwargs[key])
    # Where a script calls `forward` itself, the tables are the outermost modules. That of the tokens is the largest.
    earlier = getattr(_state.call and _state.call.model, "num_embeddings", 0)
    if ids is not None and getattr(model, "num_embeddings", earlier) >= earlier:
        mask = kwargs.get("attention_mask")
        mask = mask if getattr(mask, "shape", None) == ids.shape else None
        _state.call = SimpleNamespace(model=model, ids=ids, mask=mask, embedded=None, is_written=False, is_scored=False)
        generators.trains_on(ids)
        _note_unread(ids)


def _note_unread(ids: Any) -> None:
    """Record it if the model trains on a field of the batch that is not among the rows."""
    for named in map(fields, loaders.recent):
        equal = {key for key, value in named.items() if getattr(value, "dtype", 0) is ids.dtype and ids.equal(value)}
        equal = {key for key in equal if "label" not in key}  # without padding or a prompt, those equal their ids
        if equal and equal.issubset(unread(named)):
            records.write("unread", key=min(equal))
        elif equal and not _state.has_read:
            _state.has_read = True
            records.write("read")


def _has_all_positions(call: Any, targets: Any) -> bool:
    """False for a loss that first picks the positions which count."""
    rows, width = call.ids.shape
    return targets.numel() in (rows * width, rows * (width - 1))


def _scored(call: Any, given: Mapping[str, Any], is_on_all: bool) -> None:
    rows, width = call.ids.shape
    targets = given["target"]
    if targets.is_floating_point() or width <= 2 or not _has_all_positions(call, targets):
        return
    targets = targets.reshape(rows, -1)
    targets = targets.masked_fill(targets == given.get("ignore_index", IGNORED), IGNORED)
    distance = NEXT + 1 if _shifts_again(call.ids, targets) else distance_of(call.ids, targets)
    if distance is not None and distance not in _distances and (distance or _sees_own_token(call, given["input"])):
        _distances.add(distance)
        caller, user = frames.site_of(sys._getframe())
        records.write("targets", distance=distance, user=user or caller)
    if distance == NEXT and not (call.is_written or loaders.has_rows() or generators.has_rows() or current().baseline):
        _write(call, targets, is_on_all)


def _shifts_again(ids: Any, targets: Any) -> bool:
    """Whether the loss shifts labels that the loader has shifted. A batch that was cut no longer shows it by itself."""
    writer, named = loaders.latest.writer, fields(loaders.latest.batch)
    found = columns(named) if writer and writer.facts.get("shifted") else None
    if not (found and found.labels and hasattr(named[found.ids], "equal") and ids.equal(named[found.ids])):
        return False
    labels, used = named[found.labels].clamp(min=-1), targets[:, : ids.shape[1] - 1].clamp(min=-1)
    return bool(used.equal(labels[:, 1:]) and not used.equal(labels[:, :-1]))


def distance_of(ids: Any, targets: Any) -> int | None:
    """How many tokens after its position most targets lie, if they do. Repeated tokens, such as padding, fit any."""
    ahead = ids.unfold(1, len(_DISTANCES), 1) if ids.shape[1] >= len(_DISTANCES) else ids[:, :0, None]
    targets = targets[:, : ahead.shape[1], None]
    fits = (ahead == targets)[targets[..., 0] >= 0]
    fits = fits[fits.sum(-1) <= 1]
    if len(fits) < _FEWEST_TARGETS:
        return None
    counts = fits.sum(0)
    return int(counts.argmax()) if 2 * counts.max() > len(fits) else None


def _sees_own_token(call: Any, logits: Any) -> bool:
    """Whether a position's logits come from its own token and no later one. A masked model's may rightly copy it."""
    import torch

    model = core_of(call.model)
    if type(model).__module__.startswith("transformers.models."):
        return bool(model.can_generate()) and not model.config.is_encoder_decoder
    if call.embedded is None or not call.embedded.requires_grad:
        return False
    first = logits[0] if logits.ndim == 2 else logits[0, :, 0]
    try:
        (gradient,) = torch.autograd.grad(first.square().sum(), call.embedded, retain_graph=True)
    except RuntimeError:  # reentrant checkpointing allows only `backward`
        return False
    return bool(gradient[0, 0].any()) and not gradient[0, 1:].any()


def _write(call: Any, targets: Any, is_on_all: bool) -> None:
    """Write the rows of one step. Where the last position has a target too, the labels stay shifted to keep it."""
    import torch

    width = call.ids.shape[1]
    if targets.shape[1] < width or not (targets[:, -1] >= 0).any():
        targets = torch.cat([torch.full_like(targets[:, :1], IGNORED), targets[:, : width - 1]], 1)
    if _state.writer is None:
        _state.writer = RowWriter(current().observation, loaders.next_number(), place=user_line(sys._getframe()))
    batch = {"input_ids": call.ids, "attention_mask": call.mask, **({"labels": targets} if is_on_all else {})}
    text_batches.write(_state.writer, batch)
    _state.writer.note(scored=is_on_all)
    call.is_written = True  # a second loss on the same call still shows its targets
