"""Writes the texts of a few records that rows are made of, so that dryfit can tell which parts reach the rows.

A written record has its text fields, and the first and last turns of its conversation. Under `CALL` stands its first
tool call, and under `TOOLS` the first tool that it offers.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .. import records
from .folder import CALL, SOURCES, TOOLS

RECORDS = 256  # of one dataset
CONVERSATIONS = ("messages", "conversations", "conversation")

_LONGEST = 20_000  # characters of a field
_CALLING = ("function_call", "tool_call")  # roles whose text is a call


def first_records(dataset: Any) -> list[dict[str, Any]]:
    """The texts in the first records of a list or an Arrow dataset. None of the job's code is called."""
    if isinstance(dataset, (list, tuple)):
        listed = [record for record in dataset[:RECORDS] if isinstance(record, dict)]
    elif type(dataset).__module__ == "datasets.arrow_dataset":
        listed = _of_table(dataset)
    else:
        return []
    kept = list(map(texts_of, listed))
    return kept if any(map(has_parts, kept)) else []


def text_columns(dataset: Any) -> list[str]:
    kinds = dataset.features.items()
    return [name for name, kind in kinds if getattr(kind, "dtype", "") in ("string", "large_string")]


def _of_table(dataset: Any) -> list[dict[str, Any]]:
    """From the table, as the dataset may have a transform or hold images."""
    names = {*text_columns(dataset), *dataset.features.keys() & {*CONVERSATIONS, "tools"}}
    if len(names) < 2 and names.isdisjoint(CONVERSATIONS):
        return []
    order = range(min(len(dataset), RECORDS))
    if dataset._indices is not None:
        order = dataset._indices.slice(0, RECORDS).column(0).to_pylist()
    return [_decoded(dataset.data.fast_slice(index, 1).select(sorted(names)).to_pylist()[0]) for index in order]


def _decoded(value: Any) -> Any:
    """From release 4.7, datasets stores the objects of a list as JSON text if their keys differ."""
    if isinstance(value, dict):
        return {key: _decoded(each) for key, each in value.items()}
    if not isinstance(value, list):
        return value
    with suppress(ValueError, TypeError):
        return list(map(json.loads, value))
    return list(map(_decoded, value))


def has_parts(kept: Mapping[str, Any]) -> bool:
    return len(kept) > 1 or any(name in kept for name in CONVERSATIONS)


def texts_of(record: Mapping[Any, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {
        str(name): text[:_LONGEST] for name, text in record.items() if isinstance(text, str) and text
    }
    for name in (name for name in CONVERSATIONS if isinstance(record.get(name), list)):
        chat = [turn for turn in record[name] if isinstance(turn, dict)]
        ends = chat[:-2][:1] + chat[-2:]
        kept[name] = [{key: _ends(text) for key, text in turn.items() if isinstance(text, str)} for turn in ends]
        kept.update(_tool_use(chat, record.get("tools")))
    return kept


def write(folder: str, kept: Iterable[Mapping[str, Any]]) -> None:
    with open(os.path.join(folder, SOURCES), "a", encoding="ascii", opener=records.private) as file:
        file.write("".join(json.dumps(record) + "\n" for record in kept))


def _tool_use(chat: Sequence[Mapping[str, Any]], tools: Any) -> dict[str, Any]:
    """Each part comes with the `question` before it, and a call also with the text that follows it."""
    roles = [turn.get("role", turn.get("from")) for turn in chat]
    texts = [_ends(text) if isinstance(text := turn.get("content", turn.get("value")), str) else "" for turn in chat]
    asked = [place for place, role in enumerate(roles) if role in ("user", "human")]
    found: dict[str, Any] = {}
    if asked and (name := _value("name", tools)):
        found[TOOLS] = {"question": texts[asked[0]], "name": name, "description": _value("description", tools)}
    for place in range(asked[0], len(chat)) if asked else ():
        if name := _value("name", chat[place].get("tool_calls") or texts[place] * (roles[place] in _CALLING)):
            question = texts[max(each for each in asked if each <= place)]
            return {**found, CALL: {"question": question, "name": name, "after": texts[-1] * (place + 1 < len(chat))}}
    return found


def _value(key: str, content: Any) -> str:
    """The first text under `key`, at any depth of what may itself be JSON text."""
    text = content if isinstance(content, str) else json.dumps(content, default=str, ensure_ascii=False)
    found = re.search(rf'"{key}":\s*"([^"\\]+)', text)
    return found[1] if found else ""


def _ends(text: str) -> str:
    """An answer may follow a long reasoning."""
    return text if len(text) <= 2 * _LONGEST else text[:_LONGEST] + text[-_LONGEST:]
