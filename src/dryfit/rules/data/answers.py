"""Rows whose answers are not what is trained. The sampled rows show it, as a script treats all records alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dryfit.core.causes import Cause
from dryfit.core.report import Evidence, Finding, Fix, Severity
from dryfit.core.text import Text
from dryfit.readers.scan.empty_answers import EMPTY_ANSWER
from dryfit.readers.scan.result import EXAMPLES, Place, Sample
from dryfit.readers.scan.symptoms import ABRUPT, ANSWER_CUT, LABELS_CUT, OWN_LIMIT, TAIL
from dryfit.readers.tokenizer.formats import ChatFormat
from dryfit.rules.data.given_rows import is_blocks
from dryfit.rules.data.scanned import Scanned, at
from dryfit.rules.data.sources import OF_THE_ANSWER, PIECE, in_letters, letters, sources_of

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

WITHOUT_PROMPT = Fix(Text("render the training rows with `add_generation_prompt=False`"))
OPENS_ANOTHER = Text("The model learns to open another turn after it has answered.")
_FEWEST = 3  # rows


def check(data: Scanned) -> Iterator[Finding]:
    scan, tokenizer = data.scan, data.context.tokenizer
    is_judged = data.has_labels and data.spec.role == "train" and scan.causal and len(scan.samples) >= _FEWEST
    if not (tokenizer and is_judged) or is_blocks(scan) or data.count(ANSWER_CUT, LABELS_CUT, OWN_LIMIT, ABRUPT):
        return
    own = ChatFormat.of(tokenizer)
    if own and own.header and scan.chooses_labels and all(map(own.is_used_in, data.texts)):
        yield from _of_turns(data, own)
    yield from _cut_by_tokenizer(data, tokenizer)


def _of_turns(data: Scanned, own: ChatFormat) -> Iterator[Finding]:
    samples, header = data.scan.samples, own.header
    places, opened = [sample.place for sample in samples], [text.count(header) for text in data.texts]
    is_left_open = all(text.rstrip().endswith(header) for text in data.texts) and header not in own.closer
    if is_left_open and min(opened) > 1:
        message = Text("the rows end with the opening of another answer")
        yield _finding(data, places, "dataset-schema", "warning", message, OPENS_ANOTHER, WITHOUT_PROMPT)
    elif is_left_open or (not any(opened) and all(_is_closed(sample, own.tokenizer) for sample in samples)):
        message = Text("the rows hold no turn of the assistant")
        effect = Text("The model is trained only on questions, or on answers that are written as the user's turns.")
        advice = Fix(Text("give each conversation its answer, with the role `assistant`"))
        yield _finding(data, places, "dataset-schema", "warning", message, effect, advice)
    elif all(opened) and not data.count(EMPTY_ANSWER) and all(_trains_only_questions(each, own) for each in samples):
        message = Text("only the prompts have labels, and no answer has any")
        effect = Text("The model learns to write questions.")
        advice = Fix(Text("turn the mask around: -100 for the prompt, and the ids for the answer"))
        yield _finding(data, places, "all-labels-masked", "error", message, effect, advice)


def _is_closed(sample: Sample, tokenizer: Tokenizer) -> bool:
    return not tokenizer.stop_ids.isdisjoint(sample.ids[-TAIL:])


def _trains_only_questions(sample: Sample, own: ChatFormat) -> bool:
    """Whether words have labels, and none of them stands between an answer's header and its end."""
    known = range(own.tokenizer.size)
    pieces = [(own.tokenizer.decode(filter(known.__contains__, ids)), mark) for ids, mark in sample.parts]
    text, is_trained = "".join(piece for piece, _ in pieces), [mark for piece, mark in pieces for _ in piece]
    answered, end = [], 0
    while (start := text.find(own.header, end)) >= 0:
        start += len(own.header)
        end = found if (found := text.find(own.ending, start)) >= 0 else len(text)
        answered += [is_trained[place] for place in range(start, end) if text[place].isalnum()]
    return bool(own.ending and answered) and not any(answered) and sum(is_trained) > len(own.closer) + len(own.opener)


def _cut_by_tokenizer(data: Scanned, tokenizer: Tokenizer) -> Iterator[Finding]:
    """A script may cut the prompt and the answer apart, and pad each. Then no length shows it, but the records do."""
    limit = getattr(data.spec.encoder, "cut_at", None)
    answers = [
        text
        for record in in_letters(sources_of(data.spec) if limit and data.has_written_turns else ())
        for name, text in record.items()
        if name.lower() in (*OF_THE_ANSWER, "chosen", "rejected")
    ]
    words = ([token for token in sample.ids if 0 <= token < tokenizer.size] for sample in data.scan.samples)
    texts = (tokenizer.decode(token for token in ids if token not in tokenizer.special_ids).rstrip() for ids in words)
    places = []
    for sample, text in zip(data.scan.samples, texts, strict=True) if answers else ():
        row = letters(text)
        begun = [answer for answer in answers if answer[:PIECE] in row and row[-PIECE:] in answer]
        if begun and text[-1:].isalnum() and not any(answer in row for answer in begun):
            places.append(sample.place)
    if len(places := list(dict.fromkeys(places))) >= _FEWEST:
        message = Text("the tokenizer's limit of {limit:,} cuts answers short", limit=limit)
        effect = Text("These rows end in the middle of their record's answer.")
        advice = Fix(Text("raise the limits on the prompt and the answer"))
        yield _finding(data, places, "answer-truncated", "warning", message, effect, advice)


def _finding(
    data: Scanned, places: Sequence[Place], cause: Cause, severity: Severity, message: Text, effect: Text, fix: Fix
) -> Finding:
    shown = list(dict.fromkeys(places))[:EXAMPLES]
    return Finding(
        cause=cause,
        severity=severity,
        confidence="likely",
        message=message,
        explanation=effect,
        facts={"records": [place.record for place in shown]},
        evidence=(*(at(place, Text("one such row")) for place in shown), Evidence.of(data.spec.source)),
        fixes=(fix,),
    )
