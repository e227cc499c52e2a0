"""Turns the lines of a rows file, which `probe/observe/sequences.py` describes, into `Row`s."""

from __future__ import annotations

from binascii import a2b_base64
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dryfit.core.encoding import IGNORED_LABEL, Encoded, Mark, Part, Record, Row, marked, without
from dryfit.probe.observe.marks import EDGES, LabelChoice
from dryfit.readers.scan.given_rows import unpadded
from dryfit.readers.scan.symptoms import TAIL

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ObservedEncoder:
    """A loop may change a batch before it computes the loss. So labels count only as far as they were seen in use."""

    causal: bool | None = None  # the model shifts the labels; None if its code is not known
    as_loaded: bool = False  # a model whose code is known got the labels as the collator made them
    scores_padding: bool = False  # so did the loss, that model's or the job's own
    masks_padding: bool = False  # but the loop first masked what the attention mask hides
    ignored: int | None = None  # a token whose labels the loop or its loss leaves out
    choice: LabelChoice | None = None  # by which the loop masks other labels too
    unmasked: bool = False  # the collator drops the dataset's own masking of the prompts
    hides_last: bool = False  # the attention mask takes each row's last token for padding
    shifted_twice: bool = False
    pieces: bool = False  # each row is only one rank's part of a sequence, so its labels say nothing
    cut_at: int | None = None  # the length at which the tokenizer was seen to cut texts
    chooses_labels: bool = True  # the job's own code makes them, and not a framework by its defaults
    sources: tuple[Record, ...] = field(default=(), compare=False)  # some of the records that rows were made of
    source_repeats: tuple[int, int] = (0, 0)  # how many texts the job's dataset has, and how many distinct ones
    margin: float = 0.0

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer | None) -> Encoded:
        encoded = Encoded(pretokenized=True, causal=self.causal is not False and not self.pieces)
        encoded.chooses_labels = self.chooses_labels and (self.scores_padding or "trained" in records[0])
        pad, stops = (tokenizer.pad_id, tokenizer.stop_ids) if tokenizer else (None, frozenset())
        for index, (record, ids) in enumerate(zip(records, _ids(records), strict=True)):
            encoded.rows.append(self._row(index, record, ids, pad, stops))
            if "more" in record:
                encoded.rows += [self._row(index, line, line["ids"], pad, stops) for line in record["more"]]
        return encoded

    def _row(self, index: int, line: Record, ids: Sequence[int], pad: int | None, stops: frozenset[int]) -> Row:
        if "repeats" in line or "labels" in line:
            ids = list(ids) + list(ids[-1:]) * line.get("repeats", 0)
        edges: list[int] | None = None if self.pieces else line.get("trained")
        spans = [(0, len(ids))] if edges is None else list(zip(edges[::2], edges[1::2], strict=True))
        if self.choice and "marks" in line and not self.pieces:
            spans = _chosen(spans, self.choice, line)
        parts = [(ids, Mark.TRAINED)] if spans == [(0, len(ids))] else marked(ids, spans)
        has_labels = self.scores_padding and not self.masks_padding
        padding = line.get("padding" if edges is None else "hidden", 0) if has_labels else 0
        labels = line.get("labels", ()) if self.as_loaded else ()
        if not self.scores_padding:
            parts = unpadded(Row(index, parts), pad, stops)[0]
        if self.ignored is not None:
            parts = [new for part in parts for new in (without(part[0], self.ignored) if part[1] else [part])]
            padding = 0 if pad in (None, self.ignored) else padding
            labels = [IGNORED_LABEL if label == self.ignored else label for label in labels]
        if self.hides_last and pad is not None and pad in stops and not padding and stops.isdisjoint(ids[-1:]):
            parts, labels = [*parts, ([pad], Mark.MASKED)], labels and [*labels, IGNORED_LABEL]
        if self.shifted_twice:
            labels = _next_labels(parts)
        is_cut = len(ids) == self.cut_at and ids[-1] != pad and stops.isdisjoint(ids[-TAIL:])
        side = "" if self.pieces else line.get("side", "")  # both first pieces of a pair may hold only its prompt
        return Row(index, parts, side, labels=labels, trained_padding=padding, truncated=is_cut)


def _chosen(spans: Sequence[tuple[int, int]], choice: LabelChoice, line: Record) -> list[tuple[int, int]]:
    """What is left of a row's spans. Shifted labels are stored one column later, and without the padding before."""
    offset = ("shifted" in line) - line["marks"][EDGES][0] * ("padding" in line)
    chosen = [(start + offset, end + offset) for start, end in choice.spans(line["marks"])]
    both = ((max(a, start), min(b, end)) for a, b in spans for start, end in chosen)
    return [(start, end) for start, end in both if start < end]


def _ids(records: Sequence[Record]) -> Iterator[Sequence[int]]:
    """Each record's ids, in a buffer like a tokenizer's: most are only counted and hashed."""
    import numpy as np

    packed = [a2b_base64(ids) if isinstance(ids := record["ids"], str) else b"" for record in records]
    buffer = np.frombuffer(b"".join(packed), np.uint32).astype(np.uint64).data
    start = 0
    for record, own in zip(records, packed, strict=True):
        yield buffer[start : (start := start + len(own) // 4)] if own else list(record["ids"])


def _next_labels(parts: Sequence[Part]) -> list[int]:
    labels = [token if mark == Mark.TRAINED else IGNORED_LABEL for ids, mark in parts for token in ids]
    return [*labels[1:], IGNORED_LABEL] if labels else []
