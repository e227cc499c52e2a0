"""What a micro batch's loss does to each token: how much it weighs, and which token is its target.

Both are read from gradients on their way back, so they include whatever the loop and its engine do to the loss.
"""

from __future__ import annotations

from typing import Any, Mapping

from ... import hooks
from ...observe.job import core_of
from ...observe.sequences import IGNORED
from ..losses import distance_of, logits_of, targets_of
from .results import checksum, measured, place

_READ = 3  # micro batches whose targets are read, which takes a pass over the logits


class MicroBatch:
    """The model calls and losses that one `backward` covers."""

    def __init__(self, number: int, group: int) -> None:
        self.number = number
        self.group = group  # of the micro batches that a Trainer fetched together
        self.ids: list[Any] = []
        self.weights: list[Any] = []
        self.scored = 0  # targets, ignored ones too
        self.facts: dict[str, Any] = {}
        self.gradient: dict[int, Any] = {}  # samples, by the id of the parameter

    def described(self) -> dict[str, Any]:
        import torch

        weights = torch.cat([each.flatten().double() for each in self.weights] or [torch.zeros(0)])
        weights = weights[weights != 0]
        if len(weights):
            self.facts.update(weight=weights.sum().item(), lightest=weights.min().item(), heaviest=weights.max().item())
        return {
            **self.facts,
            "group": self.group,
            "tokens": len(weights),
            "own_loss": not self.scored,
            "rows": [checksum(row) for ids in self.ids for row in ids],
            "several_losses": len(self.ids) > 1 or self.scored > 1.5 * sum(ids.numel() for ids in self.ids),
        }


def _on_gradient(tensor: Any, read: Any) -> None:
    def hook(gradient: Any) -> None:
        if gradient is not None:
            hooks.attempt("the proofs", read, gradient.detach())

    tensor.register_hook(hook)


def watch_loss(micro: MicroBatch, loss: Any, given: Mapping[str, Any]) -> None:
    """`loss` is what a cross entropy or a negative log-likelihood made of the arguments `given`."""
    targets, reduction = given["target"], given.get("reduction", "mean")
    if targets.is_floating_point() or given.get("weight") is not None:
        return
    kept = targets != given.get("ignore_index", IGNORED)

    def read(gradient: Any) -> None:
        micro.scored += targets.numel()
        micro.weights.append(gradient * kept / (kept.sum().clamp(min=1) if reduction == "mean" else 1))

    micro.facts.setdefault("loss", place())
    _on_gradient(loss, read)


def watch_fused(micro: MicroBatch, model: Any, args: Any, output: Any) -> None:
    """A fused head makes no logits. It is an autograd function that takes targets, and gives a number for each."""
    import torch

    ids, scores = micro.ids[-1], output[0] if isinstance(output, tuple) else output
    if not (torch.is_tensor(scores) and scores.requires_grad and scores.numel() in (ids.numel(), ids[:, 1:].numel())):
        return
    alike = (each for each in args if torch.is_tensor(each) and each.shape == scores.shape)
    targets = next((each for each in alike if each.dtype == torch.int64), None)
    if targets is None:
        return
    sign, where = -1 if scores.sum() < 0 else 1, place()  # log-probabilities, or losses

    def read(gradient: Any) -> None:
        micro.scored += targets.numel()
        micro.weights.append(sign * gradient)
        _record_targets(micro, model, ids, targets.masked_fill(gradient == 0, IGNORED).reshape(len(ids), -1), where)

    _on_gradient(scores, read)


def watch_logits(micro: MicroBatch, model: Any, output: Any) -> None:
    ids, logits = micro.ids[-1], logits_of(model, micro.ids[-1], output)
    if logits is None:
        return
    values, where = logits.detach(), place()

    def read(gradient: Any) -> None:
        if micro.weights and len(micro.ids) == 1 and micro.number >= _READ:
            return
        targets = targets_of(gradient)
        if not micro.scored:  # the loss is not one of PyTorch's
            places = targets.clamp(min=0)[..., None]
            chance = (values.gather(-1, places) - values.logsumexp(-1, keepdim=True)).exp()
            micro.weights.append(-gradient.gather(-1, places) / (1 - chance).clamp(min=1e-6))
        _record_targets(micro, model, ids, targets, where)

    _on_gradient(logits, read)


def _record_targets(micro: MicroBatch, model: Any, ids: Any, targets: Any, where: Any) -> None:
    distance = distance_of(ids, targets) if micro.number < _READ else None
    if distance is not None:
        core = core_of(model)
        is_known = type(core).__module__.startswith("transformers.models.")
        causal = core.can_generate() and not core.config.is_encoder_decoder if is_known else None
        measured("targets", distance=distance, causal=causal, user=micro.facts.get("loss") or where)


def is_sum_of_terms(loss: Any) -> bool:
    """Whether the loss adds several scalars, each of which may have a weight of its own."""
    node = getattr(loss, "grad_fn", None)
    while node is not None and node.name().startswith(("Div", "Mul", "Neg", "Add", "Sub", "ToCopy", "Clone")):
        inputs = [each for each, _ in node.next_functions if each is not None]
        if len(inputs) != 1:
            return bool(node.name().startswith(("Add", "Sub")))
        node = inputs[0]
    return False
