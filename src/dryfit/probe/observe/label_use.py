"""What becomes of the labels between the dataset and the loss. These facts say what was seen:

causal         the model shifts the labels that it is given
as_loaded      the model got them as the collator made them, but perhaps with more of them masked
shifted_twice  they were already shifted when such a model got them
scored         so did a cross entropy
ignored        a token whose every label the loop or its loss leaves out, in a list
masks_padding  the loop masks what the attention mask hides
masks_more     the loop masks other labels too, such as the prompt's, and it is not known by what
choice         it does so by another field of the batch, as `marks.py` describes
keeps_padding  such a loop leaves the labels of what the attention mask hides
unmasked       the dataset masks each prompt, and the collator makes new labels that do not
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Dict, NamedTuple

from .marks import LabelChoice, Marks, choices, explains, marks_of
from .sequences import IGNORED, columns, fields, sequences

Facts = Dict[str, Any]

FACTS = (
    *("causal", "as_loaded", "shifted_twice", "scored", "ignored"),
    *("masks_padding", "masks_more", "choice", "keeps_padding"),
)
REMEMBERED = 64  # batches; a trainer loads those of a whole step before it runs the first


class _Handed(NamedTuple):
    labels: Any  # the ids of a batch that has none
    attended: Any
    shows_padding: bool  # False if the batch may tell its padding in a way that is not known
    marks: list[Marks]


class LabelUse:
    def __init__(self) -> None:
        self._handed: deque[_Handed] = deque(maxlen=REMEMBERED)
        self._always_as_loaded = True
        self._choices: list[LabelChoice] | None = None  # that fit every batch so far

    def hand_out(self, batch: Any) -> None:
        """Remember the labels of a batch that the job gets."""
        named = fields(batch)
        found = columns(named)
        if found and hasattr(named[found.labels or found.ids], "clone"):
            labels, mask = named[found.labels or found.ids].detach().clone(), named.get(found.attention or found.mask)
            attended = mask != 0 if hasattr(mask, "clone") else labels == labels
            shows_padding = hasattr(mask, "clone") or set(named) <= {found.ids, found.labels}
            self._handed.append(_Handed(labels, attended, shows_padding, marks_of(batch)))

    def scored(self, targets: Any, ignored: int) -> Facts:
        """What a cross entropy shows that takes all of `targets` but those that equal `ignored`."""
        masking = self._masking(targets, ignored)
        if masking is None:
            return {}
        return {**masking, "scored": True, "ignored": [ignored]} if ignored >= 0 else {**masking, "scored": True}

    def pulled(self, targets: Any) -> Facts:
        """What the targets of all positions show. A loss may give whole rows no weight, and those show nothing."""
        live = (targets >= 0).any(1).nonzero()[:, 0].tolist()
        for handed in (each for each in reversed(self._handed) if len(each.labels) == len(targets)):
            is_telling = handed.shows_padding and bool((~handed.attended)[live].any())
            for first, used in ((1, targets[:, :-1]), (0, targets), (1, targets)):
                if used.shape[1] == handed.labels.shape[1] - first:
                    facts = self._masking_of(handed, live, first, used[live], IGNORED)
                    if facts is not None and (is_telling or "choice" in facts or "masks_more" in facts):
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
        fitting = [
            (handed, first, labels.reshape(len(handed.labels), -1).to(handed.labels.device))
            for handed in reversed(self._handed)
            for first in (0, 1)
            if handed.labels[:, first:].numel() == labels.numel()
        ]
        if any(bool((used == handed.labels[:, first:]).all()) for handed, first, used in fitting):
            return {}
        found = (self._masking_of(handed, range(len(used)), first, used, mask) for handed, first, used in fitting)
        return next((facts for facts in found if facts is not None), None)

    def _masking_of(self, handed: _Handed, rows: Sequence[int], first: int, used: Any, mask: int) -> Facts | None:
        """The facts of a loop that made `used` by writing `mask` over some labels of these rows. None if it did not."""
        labels, attended = handed.labels[list(rows), first:], handed.attended[list(rows), first:]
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
        if not masked[:, 1:].any():  # nothing predicts the first token
            return facts if handed.shows_padding else None
        if choice := self._choice([handed.marks[row] for row in rows if handed.marks], first, kept & attended, masked):
            return {**facts, "choice": choice, **({"keeps_padding": True} if (kept & ~attended).any() else {})}
        return {**facts, "masks_more": True} if handed.shows_padding or self._choices is not None else None

    def _choice(self, marks: list[Marks], first: int, kept: Any, masked: Any) -> LabelChoice | None:
        """The simplest choice by the rows' marks that has kept and masked the same labels as the loop, so far."""
        if not marks:
            return None
        fitting = list(choices(marks[0])) if self._choices is None else self._choices
        for own, flags in zip(marks, map(zip, kept.tolist(), masked.tolist())):
            judged = {column: flag[0] for column, flag in enumerate(flags, first) if column and any(flag)}
            fitting = [choice for choice in fitting if explains(choice, own, judged)]
        self._choices = fitting
        return fitting[0] if fitting else None


def collated(rows: Sequence[Any], batch: Any) -> Facts:
    """What a batch shows beside the dataset's `rows` that it was made of."""
    own: list[Any] = [row.get("labels") for row in rows if isinstance(row, Mapping)]
    if not own or not all(hasattr(labels, "__len__") and len(labels) > 2 for labels in own):
        return {}
    had_prompts = all(labels[0] == IGNORED and labels[1] == IGNORED for labels in own)
    starts = [line.get("trained", ())[:1] for row in sequences(batch)[0] for line in row]
    return {"unmasked": True} if had_prompts and starts and all(start in ([0], [1]) for start in starts) else {}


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
