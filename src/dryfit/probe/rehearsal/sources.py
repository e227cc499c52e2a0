"""Keeps the first records that the job's own code is given, so that dryfit can tell which fields reach the rows."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from .. import frames, hooks, records
from ..observe.folder import SOURCES
from .notes import around
from .plan import current

_RECORDS = 256
_MOST_DATASETS = 8
_LONGEST = 20_000  # characters of a field
_CONVERSATIONS = ("messages", "conversations", "conversation")

_seen: set[Any] = set()
_state = SimpleNamespace(lines=0)  # records that were parsed one at a time


def watch_map(module: Any) -> None:
    @around(module.Dataset, "map")
    def mapped(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if _wants_more():
            hooks.attempt("map", _keep, self)
        return original(self, *args, **kwargs)


def watch_json(_: Any) -> None:
    def parsed(original: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        is_line = isinstance(loaded, dict) and _state.lines < _RECORDS
        if (is_line or isinstance(loaded, list)) and frames.is_users(sys._getframe(2).f_code.co_filename):
            hooks.attempt("json", _keep_line if is_line else _keep_list, loaded)
        return loaded

    around(json, "load")(parsed)
    around(json, "loads")(parsed)


def watch_loading(module: Any) -> None:
    """A script may read a loaded dataset in a `Dataset` of its own, and never call `map`."""

    @around(module.DatasetBuilder, "_as_dataset")
    def loaded(original: Any, *args: Any, **kwargs: Any) -> Any:
        dataset = original(*args, **kwargs)
        if _wants_more():
            hooks.attempt("load_dataset", _keep, dataset)
        return dataset


def _wants_more() -> bool:
    return len(_seen) < _MOST_DATASETS and not records.rank() and current().sweeps


def _keep_line(record: dict[str, Any]) -> None:
    _state.lines += 1
    if _wants_more() and _has_parts(kept := _texts(record)):
        _write([kept])


def _keep_list(listed: list[Any]) -> None:
    kept = [_texts(record) for record in listed[:_RECORDS] if isinstance(record, dict)] if _wants_more() else []
    if any(map(_has_parts, kept)):
        _seen.add(json.dumps(kept[0]))
        _write(kept)


def _has_parts(record: dict[str, Any]) -> bool:
    return len(record) > 1 or any(name in record for name in _CONVERSATIONS)


def _keep(dataset: Any) -> None:
    features = dataset.features
    names = [name for name in features if getattr(features[name], "dtype", "") in ("string", "large_string")]
    chats = [name for name in _CONVERSATIONS if name in features and name not in names]
    if (len(names) < 2 and not chats) or dataset._fingerprint in _seen:
        return
    _seen.add(dataset._fingerprint)
    order = range(min(len(dataset), _RECORDS))
    if dataset._indices is not None:
        order = dataset._indices.slice(0, _RECORDS).column(0).to_pylist()
    # From the table, as the dataset may have a transform or hold images.
    _write(_texts(dataset.data.fast_slice(index, 1).select(names + chats).to_pylist()[0]) for index in order)


def _texts(record: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {name: text[:_LONGEST] for name, text in record.items() if isinstance(text, str) and text}
    kept.update({name: _turns(record[name]) for name in _CONVERSATIONS if isinstance(record.get(name), list)})
    return kept


def _write(kept: Iterable[dict[str, Any]]) -> None:
    path = os.path.join(current().observation, SOURCES)
    with open(path, "a", encoding="ascii", opener=records.private) as file:
        file.writelines(json.dumps(record) + "\n" for record in kept)


def _turns(chat: list[Any]) -> list[dict[str, str]]:
    """The texts of the first message and the last two."""
    turns = [turn for turn in chat[:-2][:1] + chat[-2:] if isinstance(turn, dict)]
    return [{key: _ends(text) for key, text in turn.items() if isinstance(text, str)} for turn in turns]


def _ends(text: str) -> str:
    """An answer may follow a long reasoning."""
    return text if len(text) <= 2 * _LONGEST else text[:_LONGEST] + text[-_LONGEST:]
