"""Decides why rows that come as ids end without EOS: a limit cut them, they lack it, or they are blocks of a corpus."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

from dryfit.core.encoding import Mark, length
from dryfit.readers.scan import Fault, Scan, Tally
from dryfit.readers.scan.given_rows import answer_length
from dryfit.readers.scan.result import EXAMPLES, Sample
from dryfit.readers.scan.symptoms import (
    ABRUPT,
    ANSWER_CUT,
    EOS_MASKED,
    EOS_MISSING,
    LABELS_CUT,
    NO_LABELS,
    OWN_LIMIT,
    UNFINISHED,
)
from dryfit.readers.tokenizer.formats import headings

if TYPE_CHECKING:
    from dryfit.readers.context import Context
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

_SENTENCE_ENDS = tuple(".!?\u3002\uff01\uff1f")
_OPEN = (EOS_MISSING, UNFINISHED)
_SHORTEST_LIMIT = 16  # tokens; shorter answers may have one length by their nature
_PILE = 4  # so many rows at one length, and more than at so many lengths below it, do not end there by chance


def is_blocks(scan: Scan) -> bool:
    """Whether the rows are cut from one stream of tokens: they have one length, and start anywhere in a record."""
    if not scan.unpadded or max(scan.unpadded.values()) < 0.9 * scan.unpadded.total() - 1:
        return False
    starts = Counter(tuple(sample.ids[:2]) for sample in scan.samples)
    is_prompt = [
        sample.parts[0][1] is Mark.MASKED and len(sample.parts[0][0]) > 1 for sample in scan.samples if sample.parts
    ]
    return not all(is_prompt) and 2 * max(starts.values()) <= len(scan.samples)


def with_endings(scan: Scan, context: Context) -> Scan:
    """The scan, with a fault for each row in `unended` that has one."""
    if not scan.unended:
        return scan
    longest, blocks = max(scan.unpadded), is_blocks(scan)
    tallies: dict[Fault, list[Tally]] = {fault: [tally] for fault, tally in scan.faults.items() if fault != NO_LABELS}
    cut = set() if blocks else _signs_of_a_cut(scan, context)
    own = set() if blocks else _cut_by_own_limit(scan, context)
    if any(fault in own and size < longest for fault, size in scan.unended):
        cut -= own  # the longest row is only the one with the longest prompt
    if not blocks and (abrupt := _cut_before_eos(scan, context)):
        tallies[ABRUPT] = [abrupt]
    hides_stops = blocks and _hides_stops(scan, context)
    may_end_anywhere = blocks and not (hides_stops or _never_stops(scan, context) or _runs_on(scan, context))
    for (fault, size), tally in scan.unended.items():
        if hides_stops and fault != NO_LABELS:
            fault = EOS_MASKED
        elif size == longest and fault in cut:
            fault = LABELS_CUT if fault == NO_LABELS else ANSWER_CUT
        elif fault in own:
            fault = OWN_LIMIT
        if fault not in (UNFINISHED, ABRUPT) and not (may_end_anywhere and fault != NO_LABELS):
            tallies.setdefault(fault, []).append(tally)
    faults = {fault: _merged(found) for fault, found in tallies.items()}
    if rows := faults.get(OWN_LIMIT):  # both sides of a pair are one record
        faults[OWN_LIMIT] = Tally(max(rows.count - scan.open_pairs, 1), list(dict.fromkeys(rows.first)), rows.files)
    return replace(scan, faults=faults)


def _hides_stops(scan: Scan, context: Context) -> bool:
    """Whether the sampled blocks hold several stop tokens that follow trained text, and none has a label."""
    stops = context.tokenizer.stop_ids if context.tokenizer else frozenset()
    hidden = sum(
        mark is Mark.TRAINED and after is Mark.MASKED and ids[0] in stops
        for sample in scan.samples
        for (_, mark), (ids, after) in pairwise(sample.parts)
    )
    return hidden >= _PILE and all(stops.isdisjoint(ids) for s in scan.samples for ids, mark in s.parts if mark)


def _never_stops(scan: Scan, context: Context) -> bool:
    """Whether the sampled blocks hold several answers that a masked prompt follows, and no trained EOS."""
    stops = context.tokenizer.stop_ids if context.tokenizer else frozenset()
    answers = sum(
        mark is Mark.TRAINED and after is Mark.MASKED and len(set(prompt)) > _PILE
        for sample in scan.samples
        for (_, mark), (prompt, after) in pairwise(sample.parts)
    )
    return answers >= _PILE and all(stops.isdisjoint(ids) for s in scan.samples for ids, mark in s.parts if mark)


def _runs_on(scan: Scan, context: Context) -> bool:
    """Whether the blocks hold questions and answers under headings, and no special token ends any of them."""
    tokenizer = context.tokenizer
    open_rows = sum(tally.count for (fault, _), tally in scan.unended.items() if fault == EOS_MISSING)
    if not tokenizer or open_rows < scan.unpadded.total():
        return False
    ids = [[token for token in sample.ids if 0 <= token < tokenizer.size] for sample in scan.samples]
    if not all(map(tokenizer.special_ids.isdisjoint, ids)):
        return False
    return sum(bool(headings(tokenizer.decode(each))) for each in ids) >= max(_PILE, len(ids) / 2)


def _signs_of_a_cut(scan: Scan, context: Context) -> set[Fault]:
    """The faults of the longest rows that a limit explains: those that shorter rows do not have as a rule."""
    longest = max(scan.unpadded)
    at_limit, below = Counter[Fault](), Counter[Fault]()
    for (fault, size), tally in scan.unended.items():
        if fault != ABRUPT:
            (at_limit if size == longest else below)[fault] += tally.count
    if below[EOS_MISSING] >= _PILE:  # beside these, a masked EOS is only padding
        below[EOS_MISSING] = below[EOS_MASKED] = below[EOS_MISSING] + below[EOS_MASKED]
    below[EOS_MISSING] = below[UNFINISHED] = below[EOS_MISSING] + below[UNFINISHED]
    if shorter := scan.unpadded.total() - scan.unpadded[longest]:
        return {fault for fault in at_limit if 2 * below[fault] < shorter}
    # All rows have one length. Either all are cut, or the records are all alike.
    if context.tokenizer is None or scan.rows == 1:
        return set()
    # An observed job's limit may be only the width of its batches, so whole sentences count for more.
    may_be_limit = longest == context.job.sequences.max_length.value or longest % 8 == 0 or longest % 10 == 0
    is_cut = at_limit.total() < scan.rows or (may_be_limit and not all(_are_whole(scan, context.tokenizer)))
    return set(at_limit) - {EOS_MASKED} if is_cut else set()


def _are_whole(scan: Scan, tokenizer: Tokenizer) -> list[bool]:
    """Whether each sampled row ends in EOS or at the end of a sentence."""
    tails = (sample.ids[-2:] for sample in scan.samples)
    return [
        not tokenizer.stop_ids.isdisjoint(ids) or tokenizer.decode(ids).rstrip().endswith(_SENTENCE_ENDS)
        for ids in tails
    ]


def open_answers(scan: Scan) -> Counter[int]:
    """By their length, how many last answers have no EOS."""
    sizes = Counter[int]()
    for (fault, size), tally in scan.unended_answers.items():
        if fault in _OPEN:
            sizes[size] += tally.count
    return sizes


def _cut_by_own_limit(scan: Scan, context: Context) -> set[Fault]:
    """The faults that a limit on answers alone explains: only answers of one length have them."""
    faults, sizes = set(_OPEN), open_answers(scan)
    if len(sizes) != 1 or (limit := max(sizes)) < _SHORTEST_LIMIT or scan.answers[limit] < 2 or not context.tokenizer:
        return set()
    if limit < max(scan.answers):  # a script may cut only the answers of rows that are too long
        return faults if sizes[limit] >= _PILE and len(scan.answers) > _PILE else set()
    is_cut = len(scan.answers) > 1 or 2 * sum(_are_whole(scan, context.tokenizer)) < len(scan.samples)
    return faults if is_cut else set()


def _cut_before_eos(scan: Scan, context: Context) -> Tally | None:
    """The rows that a script cut and then gave an EOS: prose that piles up at one length and stops at any word."""
    kinds = ((scan.unpadded, scan.unended, length), (scan.answers, scan.unended_answers, answer_length))
    for sizes, tallies, size_of in kinds:
        longest = max(sizes)
        tally, below = tallies.get((ABRUPT, longest)), sum(sizes[longest - less - 1] for less in range(_PILE))
        if tally and longest >= _SHORTEST_LIMIT and tally.count >= max(_PILE, below + 1, sizes[longest] / 2):
            # A cut may leave an answer without any whole sentence, so the shorter rows count by themselves too.
            shorter = [sample for sample in scan.samples if size_of(sample.parts) < longest]
            groups = [scan.samples, shorter] if len(shorter) >= _PILE else [scan.samples]
            tokenizer = context.tokenizer
            return tally if tokenizer and any(_is_prose(samples, tokenizer) for samples in groups) else None
    return None


def _is_prose(samples: list[Sample], tokenizer: Tokenizer) -> bool:
    answers = ([token for ids, mark in sample.parts if mark for token in ids if token >= 0] for sample in samples)
    return 2 * sum(not set(tokenizer.decode(ids)).isdisjoint(_SENTENCE_ENDS) for ids in answers) > len(samples)


def _merged(tallies: list[Tally]) -> Tally:
    if len(tallies) == 1:
        return tallies[0]
    first = sorted(place for tally in tallies for place in tally.first)[:EXAMPLES]
    return Tally(sum(t.count for t in tallies), first, {file: None for tally in tallies for file in tally.files})
