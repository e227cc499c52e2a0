"""Finds a part of the records' prompts or answers that the job's own code leaves out of their rows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from dryfit.core.encoding import Content, Record
from dryfit.core.report import Evidence, Finding, Fix
from dryfit.core.text import Text
from dryfit.probe.observe.folder import CALL, TOOLS
from dryfit.readers.scan.omissions import last_exchange
from dryfit.readers.scan.result import EXAMPLES, Place
from dryfit.readers.scan.symptoms import OMITTED, TAIL
from dryfit.rules.data.scanned import Scanned, at
from dryfit.rules.data.sources import OF_THE_ANSWER, PIECE, SHORTEST, in_letters, letters, sources_of
from dryfit.rules.data.template import DROPPED

_OF_THE_PROMPT = ("input", "context", "system", "system_prompt")  # other fields may only describe the record
_OF_A_CHAT: tuple[Content, ...] = ("reasoning", "system")
_OF_TOOL_USE: dict[Content, str] = {"tool calls": CALL, "tools": TOOLS}
_QUESTIONS = ("instruction", "question", "query", "problem", "prompt")
_REASONING = re.compile(r"(?i)reasoning|thinking|thought|rationale|(?<![a-z])(cot|think)(?![a-z])")
_FEWEST = 3  # rows


def check(data: Scanned) -> Iterator[Finding]:
    """A field, or a part of a conversation, counts if no sampled row has a piece of it."""
    sources = sources_of(data.spec)
    if not sources or data.spec.role != "train" or not data.scan.chooses_labels:
        return
    yield from _of_fields(data, sources)
    yield from _of_conversations(data, sources)
    yield from _of_tool_use(data, sources)


def _of_conversations(data: Scanned, sources: Sequence[Record]) -> Iterator[Finding]:
    exchanges = (last_exchange(chat) for record in sources for chat in record.values() if isinstance(chat, list))
    chats = [{name: letters(text) for name, text in exchange.items()} for exchange in exchanges if exchange]
    chats = [chat for chat in chats if len(chat["question"]) >= SHORTEST and chat["answer"]]
    found = [
        (sample.place, text, chat)
        for sample, text in zip(data.scan.samples, map(letters, data.texts), strict=True)
        for chat in chats
        if chat["question"] in text and chat["answer"] in text
    ]
    for part in _OF_A_CHAT:
        due = [(place, text, chat[part]) for place, text, chat in found if len(chat[part]) >= SHORTEST]
        places = list(dict.fromkeys(place for place, _, _ in due))
        if len(places) >= _FEWEST and not any(_has_a_piece(text, own) for _, text, own in due):
            yield _part_dropped(data, part, places)


def _of_tool_use(data: Scanned, sources: Sequence[Record]) -> Iterator[Finding]:
    """A call's name must follow its question. A tool's name or description may stand anywhere else too."""
    stops = data.context.tokenizer.stop_ids if data.context.tokenizer else frozenset()
    rows = list(zip(data.scan.samples, map(letters, data.texts), strict=True))
    for part, key in _OF_TOOL_USE.items():
        uses = in_letters([record[key] for record in sources if key in record])
        is_written: dict[Place, bool] = {}
        for (sample, text), use in product(rows, (use for use in uses if len(use["question"]) >= SHORTEST)):
            before, found, after = text.partition(use["question"])
            if part == "tools":
                is_due, has_it = True, use["name"] in before or _has_a_piece(text, use["description"] or use["name"])
            else:  # a row may have been cut before its call
                is_due = use["after"] in after and not stops.isdisjoint(sample.ids[-TAIL:])
                has_it = use["name"] in after
            if found and is_due:
                is_written[sample.place] = has_it or is_written.get(sample.place, False)
        if len(is_written) >= _FEWEST and not any(is_written.values()):
            yield _part_dropped(data, part, list(is_written))


def _part_dropped(data: Scanned, part: Content, places: list[Place]) -> Finding:
    message = Text("the rows lack {part} of their records", part=DROPPED[part])
    advice = Text("use a template or a data format that writes it, or move it into the messages' text")
    return _dropped(data, part, places, message, OMITTED[part].reason, advice)


def _of_fields(data: Scanned, sources: Sequence[Record]) -> Iterator[Finding]:
    records = in_letters(sources)
    lacking: dict[str, list[Place]] = defaultdict(list)
    used = set()
    kinds = [(_is_beside, _is_source), (OF_THE_ANSWER.__contains__, _repeats_the_prompt)]
    kinds += [(_QUESTIONS.__contains__, _is_answered)] * data.has_written_turns
    for sample, text in zip(data.scan.samples, map(letters, data.texts), strict=True):
        for is_wanted, is_source in kinds:
            record = next((record for record in records if is_source(record, text)), {})
            for name, value in record.items():
                if is_wanted(name.lower()) and len(value) >= SHORTEST:
                    if _has_a_piece(text, value) or _is_a_copy(value, record):
                        used.add(name)
                    else:
                        lacking[name].append(sample.place)
    for is_alike in (_REASONING.search, lambda name: name.lower() in _QUESTIONS):
        if any(map(is_alike, used)):  # a record may offer several, such as one from each teacher
            used.update(filter(is_alike, lacking))
    for name, places in lacking.items():
        if name not in used and len(places) >= _FEWEST:
            yield _unused(data, name, places)


def _is_beside(name: str) -> bool:
    """Whether a field of this name belongs in the row beside the question and the answer."""
    return name in _OF_THE_PROMPT or bool(_REASONING.search(name))


def _is_source(record: Mapping[str, str], row: str) -> bool:
    """Whether the row holds two other fields whole, such as the question and the answer."""
    held = {text for name, text in record.items() if not _is_beside(name.lower()) and text in row}
    return sum(len(text) >= SHORTEST for text in held) >= 2


def _is_answered(record: Mapping[str, str], row: str) -> bool:
    """Whether the row holds the record's answer or reasoning, and no other field that may stand for its question."""
    held = {name.lower() for name, text in record.items() if len(text) >= SHORTEST and text in row}
    answers = {name for name in held if name in OF_THE_ANSWER or _REASONING.search(name)}
    return bool(answers) and held <= {*answers, *_QUESTIONS}


def _repeats_the_prompt(record: Mapping[str, str], row: str) -> bool:
    """Whether the row holds one field twice and no other: the script took the same field for prompt and answer."""
    held = {text for text in record.values() if len(text) >= SHORTEST and text in row}
    return len(held) == 1 and row.count(held.pop()) > 1


def _has_a_piece(row: str, text: str) -> bool:
    """A script may cut a long field at either end."""
    return any(text[start : start + PIECE] in row for start in (0, max(len(text) - PIECE, 0)))


def _is_a_copy(text: str, record: Mapping[str, str]) -> bool:
    """Whether the field only holds another in some format, as a ready-made prompt does."""
    return any(len(other) >= SHORTEST and other != text and other in text for other in record.values())


def _unused(data: Scanned, name: str, places: list[Place]) -> Finding:
    if name.lower() in OF_THE_ANSWER:
        advice = Text("take the answer from `{name}`: the rows hold their prompt twice", name=name)
    elif _REASONING.search(name):
        advice = Text("put `{name}` before the answer, unless the model should answer without reasoning", name=name)
    else:
        advice = Text("put `{name}` into the prompt, unless the model should answer without it", name=name)
    message = Text("the records have a field `{name}`, and their rows lack its text", name=name)
    return _dropped(data, name, places, message, Text("its `{name}` is left out", name=name), advice)


def _dropped(data: Scanned, name: str, places: list[Place], message: str, reason: str, advice: str) -> Finding:
    return Finding(
        cause="content-dropped",
        severity="warning",
        confidence="likely",
        message=message,
        explanation=Text("The model never sees what is left out."),
        facts={"parts": [name], "records": [place.record for place in places[:EXAMPLES]]},
        evidence=(
            *(at(place, reason) for place in places[:EXAMPLES]),
            Evidence.of(data.spec.source),
        ),
        fixes=(Fix(advice),),
    )
