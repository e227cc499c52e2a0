"""Writes the rows of one dataset, as they leave the collator, to an observation folder.

`rows-N.SHARE.part` has a line for each record: its number, its first sequence, and any others under `more`. The first
one's `ids` are unsigned 32-bit integers in base64, unless one does not fit.
`rows-N.SHARE.json` says what is known of them all. Each process writes its own share, and dryfit joins them.
`label_use.py` describes its facts about labels, and `marks.py` a sequence's `marks`.
"""

from __future__ import annotations

import json
import os
from array import array
from binascii import b2a_base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from typing import Any

from .. import frames, hooks, records
from .label_use import REMEMBERED, LabelUse, collated
from .marks import marks_of
from .sequences import SIDES, Line, sequences

_USUAL = ("ids", "trained", "padding")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=list).encode


class RowWriter:
    """No method raises. Call `add` for each batch, `called` for the model's calls, and `finish` at the end.

    `number` is the same for one dataset on all ranks. `place` is the user's file and line that set it up.
    """

    def __init__(
        self, folder: str, number: int, role: str = "train", place: Sequence[Any] | None = None, name: str = ""
    ) -> None:
        self.path = os.path.join(folder, f"rows-{number}.{records.rank() or 0}-{os.getpid()}")
        self.facts: dict[str, Any] = {"role": role, "place": place, "name": name, "total": None, "whole": False}
        self.count = 0  # records written
        self._pairs = self._shifted = 0
        self._has_spare_column = True
        self._widths: set[int] = set()
        self._pending: list[str] = []
        self._labels = LabelUse()

    def add(self, batch: Any, numbers: Sequence[int] | None = None, size: int | None = None) -> bool:
        """Write a batch that holds the records `numbers`, from 1. Without them it holds the next `size` records.

        False if nothing was written: it has no token ids, or its sequences cannot be told apart by record.
        """
        if numbers is None and self.count < REMEMBERED:
            self.hand_out(batch)
        return bool(hooks.attempt("rows", self._add, batch, numbers, size))

    def made_of(self, rows: Sequence[Any], batch: Any) -> None:
        """Learn from one batch what the collator does to the labels of the dataset's `rows`."""
        with suppress(Exception):  # a row may be anything
            self.note(**collated(rows, batch))

    def hand_out(self, batch: Any) -> None:
        """Remember the labels of a batch that the job gets, to see later whether it changes them."""
        hooks.attempt("rows", self._labels.hand_out, batch)

    def called(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Learn from a call of the model what becomes of the labels. False if its code is not known."""
        if kwargs.get("labels") is None:
            return False
        self.note(**(facts := hooks.attempt("rows", self._labels.called, model, args, kwargs) or {}))
        # A batch that was cut may not show it, as its rows have gaps.
        is_fed = self.facts.get("causal") and self.facts.get("as_loaded") and kwargs.get("shift_labels") is None
        if is_fed and 2 * self._shifted > self.count:
            self.note(shifted_twice=True)
        return bool(facts)

    def scored(self, targets: Any, ignored: int) -> None:
        """Learn from a cross entropy over all of `targets` but those that equal `ignored`."""
        self.note(**hooks.attempt("rows", self._labels.scored, targets, ignored) or {})

    def pulled(self, targets: Callable[[], Any]) -> None:
        """Learn from the token towards which the loss pulled each position's logits."""
        self.note(**hooks.attempt("rows", lambda: self._labels.pulled(targets())) or {})

    def note(self, **facts: Any) -> None:
        """Add to what is known of the dataset."""
        if any(self.facts.get(key) != value for key, value in facts.items()):
            self.facts.update(facts)
            hooks.attempt("rows", self._save)

    def finish(self, total: int | None = None, whole: bool = False) -> None:
        """`total` is the dataset's size, if known. `whole`: this process has seen all of its share."""
        self.facts.update(total=total, whole=whole, fixed_width=len(self._widths) == 1)
        hooks.attempt("rows", self._save)

    def _add(self, batch: Any, numbers: Sequence[int] | None, size: int | None) -> bool:
        rows, width = sequences(batch)
        if (marks := marks_of(batch)) and len(marks) == len(rows):
            for line, own in ((row[0], own) for row, own in zip(rows, marks) if len(row) == 1):
                line["marks"] = own
        grouped = by_record(rows, len(numbers) if numbers else size)
        if grouped is None and numbers is None:
            grouped = by_record(rows, None)
        if not grouped:
            return False
        facts = self.facts
        facts["numbered"] = numbers is not None
        facts["width"] = max(width, facts.get("width", 0))
        self._widths.add(width)
        if self._has_spare_column:  # batches that are padded to their longest row have none, unless the mask hides EOS
            self._has_spare_column = min(row[-1].get("padding", 0) if row else 0 for row in rows) == 1
            facts["hides_last"] = self._has_spare_column and len(self._widths) > 2
        for number, lines in zip(numbers or range(self.count + 1, self.count + 1 + len(grouped)), grouped):
            first, *more = lines = lines or [{"ids": []}]
            self._pending.append(_as_json(number, lines))
            if "trained" in first:
                facts["labelled"] = True
            if "shifted" in first:
                facts["shifted"] = True
                self._shifted += 1
            if "side" in first:
                self._pairs += 1
            elif more and all(len(row) == 1 for row in rows):
                facts["rows_of_a_record"] = max(len(rows), facts.get("rows_of_a_record", 1))
            elif more:
                facts["packed"] = True
        self.count += len(grouped)
        facts["pairs"] = 2 * self._pairs > self.count  # two ordinary rows may have one prompt by chance
        if (numbers is None and self.count <= REMEMBERED) or len(self._pending) * width > 1 << 18:
            self._save()
        return True

    def _save(self) -> None:
        if not self.count:
            return
        pending, self._pending = self._pending, []
        with open(f"{self.path}.part", "a", encoding="ascii", opener=records.private) as file:
            file.write("".join(pending))
        with open(f"{self.path}.new", "w", encoding="ascii", opener=records.private) as file:
            json.dump(self.facts, file, default=str)
        os.replace(f"{self.path}.new", f"{self.path}.json")


def _as_json(record: int, lines: list[Line]) -> str:
    """The record's line, with `record` first and `ids` last."""
    first, *more = lines
    if not more and tuple(first) == _USUAL and len(first["trained"]) == 2:  # nearly every row, and six times as fast
        start, end = first["trained"]
        fields = f'{{"record":{record},"trained":[{start},{end}],"padding":{first["padding"]}'
    else:
        line = {"record": record, **first, "more": more} if more else {"record": record, **first}
        del line["ids"]
        fields = _encode(line)[:-1]
    return f'{fields},"ids":{_packed(first["ids"])}}}\n'


def _packed(ids: Sequence[int]) -> str:
    try:
        return '"' + b2a_base64(array("I", ids), newline=False).decode() + '"'
    except (OverflowError, TypeError):
        return _encode(ids)


def by_record(rows: list[list[Line]], count: int | None) -> list[list[Line]] | None:
    """The sequences of each of `count` records. None if there is no telling which are whose."""
    lines = [line for row in rows for line in row]
    half = len(lines) // 2
    is_even = bool(lines) and len(lines) == 2 * half
    pairs = list(zip(lines, lines[half:])) if is_even else []
    is_named = is_even and "side" in lines[0]
    if is_even and not is_named and count == half == len(rows) / 2:
        pairs = max(pairs, list(zip(lines[::2], lines[1::2])), key=_shared_tokens)  # a collator may alternate the sides
    if is_named or (is_even and count in (half, None) and _are_pairs(pairs, count == len(rows) / 2)):
        for pair in pairs:
            pair[0]["side"], pair[1]["side"] = SIDES
        return [list(pair) for pair in pairs] if count in (half, None) else None
    if count in (None, len(rows)):
        return rows
    if count == len(lines):
        return [[line] for line in lines]
    return [lines] if count == 1 and lines else None


def _shared_tokens(pairs: list[tuple[Line, Line]]) -> int:
    """How many tokens the two sides start with in common, over all pairs."""
    return sum(len(list(takewhile(bool, map(eq, first["ids"], second["ids"])))) for first, second in pairs)


def _are_pairs(pairs: list[tuple[Line, Line]], has_two_rows_each: bool) -> bool:
    """Whether the batch's second half holds other answers to the prompts of its first."""
    if has_two_rows_each:
        return True
    prompts = set()
    for first, second in pairs:
        end = min((line.get("trained") or [0])[0] for line in (first, second))
        one, other = tuple(first["ids"]), tuple(second["ids"])
        if end < 2 or one[:end] != other[:end] or one == other:
            return False
        prompts.add(one[:end])
    return len(prompts) > 1 or len(pairs) == 1  # many answers to one prompt are no pairs


def user_line(frame: Any) -> frames.Place | None:
    """The innermost line of the user's own, from `frame` outwards."""
    return frames.site_of(frame)[1]
