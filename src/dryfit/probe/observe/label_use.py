"""What becomes of the labels between the dataset and the loss. These facts say what was seen:

causal         the model shifts the labels that it is given
as_loaded      the model got them as the collator made them, but perhaps with more of them masked
shifted_twice  they were already shifted when such a model got them
scored         so did a cross entropy
ignored        a token whose every label the loop or its loss leaves out, in a list
masks_padding  the loop masks what the attention mask hides
masks_more     the loop masks other labels too, such as the prompt's
unmasked       the dataset masks each prompt, and the collator makes new labels that do not
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Dict, NamedTuple

from .sequences import IGNORED, columns, fields, sequences

Facts = Dict[str, Any]

FACTS = ("causal", "as_loaded", "shifted_twice", "scored", "ignored", "masks_padding", "masks_more")
REMEMBERED = 64  # batches; a trainer loads those of a whole step before it runs the first


class _Handed(NamedTuple):
    labels: Any  # the ids of a batch that has none
    attended: Any  # None if the batch may tell its padding in a way that is not known


class LabelUse:
    def __init__(self) -> None:
        self._handed: deque[_Handed] = deque(maxlen=REMEMBERED)
        self._always_as_loaded = True

    def hand_out(self, batch: Any) -> None:
        """Remember the labels of a batch that the job gets."""
        named = fields(batch)
        found = columns(named)
        if found and hasattr(named[found.labels or found.ids], "clone"):
            labels, mask = named[found.labels or found.ids].detach().clone(), named.get(found.attention or found.mask)
            if mask is None and set(named) <= {found.ids, found.labels}:
                mask = labels.new_ones(labels.shape)
            self._handed.append(_Handed(labels, mask != 0 if hasattr(mask, "clone") else None))

    def scored(self, targets: Any, ignored: int) -> Facts:
        """What a cross entropy shows that takes all of `targets` but those that equal `ignored`."""
        masking = self._masking(targets, ignored)
        if masking is None:
            return {}
        return {**masking, "scored": True, "ignored": [ignored]} if ignored >= 0 else {**masking, "scored": True}

    def pulled(self, targets: Any) -> Facts:
        """What the targets of all positions show. A loss may give whole rows no weight, and those show nothing."""
        live = (targets >= 0).any(1)
        for handed, attended in reversed(self._handed):
            if handed.shape != targets.shape or attended is None or not (~attended)[live].any():
                continue
            for first, used in ((1, targets[:, :-1]), (0, targets)):
                facts = _masking(handed[live, first:], attended[live, first:], used[live], IGNORED)
                if facts is not None:
                    return {**facts, "scored": True}
        return {}

    def called(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Facts:
        """What a call of the model with labels shows."""
        labels, ids = kwargs["labels"], kwargs.get("input_ids", args[0] if args else None)
        causal = _shifts_labels(model)
        if causal is None or not hasattr(labels, "flatten"):
            return {}
        masking = self._masking(labels, IGNORED)
        self._always_as_loaded &= masking is not None
        facts = {**(masking or {}), "causal": causal, "as_loaded": self._always_as_loaded}
        if causal and kwargs.get("shift_labels") is None and getattr(ids, "shape", None) == labels.shape:
            rows, _ = sequences({"input_ids": ids, "labels": labels})
            # One label alone may be anything.
            if any("shifted" in line and line["trained"][-1] - line["trained"][0] > 2 for row in rows for line in row):
                facts["shifted_twice"] = True
        return facts

    def _masking(self, labels: Any, mask: int) -> Facts | None:
        """How `labels` were made of a batch's by writing `mask`, with at most the first left out. None if not so."""
        found = None
        for handed, attended in reversed(self._handed):
            for first in (first for first in (0, 1) if handed[:, first:].numel() == labels.numel()):
                own = handed[:, first:]
                used = labels.reshape(own.shape).to(own.device)
                if bool((used == own).all()):
                    return {}
                if found is None and attended is not None:
                    found = _masking(own, attended[:, first:], used, mask)
        return found


def collated(rows: Sequence[Any], batch: Any) -> Facts:
    """What a batch shows beside the dataset's `rows` that it was made of."""
    own: list[Any] = [row.get("labels") for row in rows if isinstance(row, Mapping)]
    if not own or not all(hasattr(labels, "__len__") and len(labels) > 2 for labels in own):
        return {}
    had_prompts = all(labels[0] == IGNORED and labels[1] == IGNORED for labels in own)
    starts = [line.get("trained", ())[:1] for row in sequences(batch)[0] for line in row]
    return {"unmasked": True} if had_prompts and starts and all(start in ([0], [1]) for start in starts) else {}


def _masking(labels: Any, attended: Any, used: Any, mask: int) -> Facts | None:
    """The facts of a loop that made `used` by writing `mask` over some of a batch's `labels`. None if it did not."""
    masked = used != labels
    if not ((used[masked] == mask).all() and (used != mask).any()):
        return None
    facts: Facts = {}
    if (masked & ~attended).any():
        facts["masks_padding"] = True
    kept, masked = (labels >= 0) & ~masked, masked & attended
    # A first prompt follows no trained token, so it is not among these.
    tokens = (labels[:, 1:][masked[:, 1:] & kept[:, :-1]].unique().tolist()) or labels[masked].unique().tolist()
    if len(tokens) == 1 and not (labels[kept] == tokens[0]).any():
        facts["ignored"] = tokens
        masked = masked & (labels != tokens[0])
    if masked[:, 1:].any():  # nothing predicts the first token
        facts["masks_more"] = True
    return facts


def _shifts_labels(model: Any) -> bool | None:
    """Whether the model compares each position with the next label. None for a model whose code is not known."""
    with suppress(AttributeError):
        model = model.get_base_model()  # PEFT calls its `forward` directly
    owner = next((kind for kind in type(model).__mro__ if "forward" in vars(kind)), type(model))
    if not owner.__module__.startswith(("transformers.models.", "transformers_modules.", "transformers.modeling_")):
        return None
    if getattr(model.config, "is_encoder_decoder", False) or not model.can_generate():
        return False
    # The decoders of these families take labels that are already shifted.
    return None if hasattr(getattr(model, "model", None), "decoder") and model.config.model_type != "opt" else True
