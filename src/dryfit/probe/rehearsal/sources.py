"""Keeps the first records that the job's own code is given, however it reads them."""

from __future__ import annotations

import csv
import json
import sys
from collections import Counter
from typing import Any

from .. import frames, hooks, records
from ..observe import sources
from .notes import around
from .plan import current

_MOST_DATASETS = 8

_seen: set[Any] = set()  # datasets
_singles: Counter[str] = Counter()  # records that came one at a time, by their way


def watch_datasets(module: Any) -> None:
    @around(module.Dataset, "map")
    def mapped(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        _keep_all(self, self._fingerprint)
        return original(self, *args, **kwargs)


def watch_streams(module: Any) -> None:
    """A file that is streamed never becomes a `Dataset`."""

    def parsed(original: Any, *args: Any, **kwargs: Any) -> Any:
        for key, table in original(*args, **kwargs):
            if _wants_more() and not _singles["stream"]:
                _singles["stream"] += 1
                _keep_all(table.slice(0, sources.RECORDS).to_pylist())
            yield key, table

    for builder in (vars(module)[name] for name in ("Json", "Parquet") if name in vars(module)):
        around(builder, "_generate_tables")(parsed)


def watch_loading(module: Any) -> None:
    """A script may read a loaded dataset in a `Dataset` of its own, and never call `map`."""

    @around(module.DatasetBuilder, "_as_dataset")
    def loaded(original: Any, *args: Any, **kwargs: Any) -> Any:
        dataset = original(*args, **kwargs)
        _keep_all(dataset, dataset._fingerprint)
        return dataset


def watch_parsers(_: Any) -> None:
    def parsed(original: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = original(*args, **kwargs)
        is_line = isinstance(loaded, dict) and _singles["line"] < sources.RECORDS
        if (is_line or isinstance(loaded, list)) and frames.is_users(sys._getframe(2).f_code.co_filename):
            _keep_one(loaded, "line") if is_line else _keep_all(loaded)
        return loaded

    for owner, name in ((json, "load"), (json, "loads"), (csv.DictReader, "__next__")):
        around(owner, name)(parsed)


def watch_pandas(pandas: Any) -> None:
    def read(original: Any, *args: Any, **kwargs: Any) -> Any:
        table = original(*args, **kwargs)
        if isinstance(table, pandas.DataFrame) and frames.is_users(sys._getframe(2).f_code.co_filename):
            _keep_all(table.head(sources.RECORDS).to_dict("records"))
        return table

    for name in ("read_csv", "read_json", "read_parquet", "read_excel"):
        around(pandas, name)(read)


def watch_templates(module: Any) -> None:
    """A script may build its conversations from records of any form."""

    def rendered(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        chat = args[0] if args else kwargs.get("conversation")
        if _singles["chat"] < sources.RECORDS and isinstance(chat, list) and not kwargs.get("add_generation_prompt"):
            _keep_one({"messages": chat, "tools": kwargs.get("tools")}, "chat")
        return original(self, *args, **kwargs)

    if hasattr(module.PreTrainedTokenizerBase, "apply_chat_template"):
        around(module.PreTrainedTokenizerBase, "apply_chat_template")(rendered)


def _wants_more() -> bool:
    return len(_seen) < _MOST_DATASETS and not records.rank() and current().sweeps


def _keep_one(record: dict[str, Any], way: str) -> None:
    _singles[way] += 1
    kept = _wants_more() and hooks.attempt("the records", sources.texts_of, record)
    if kept and sources.has_parts(kept):
        hooks.attempt("the records", sources.write, current().observation, [kept])


def _keep_all(dataset: Any, key: Any = None) -> None:
    if _wants_more() and key not in _seen and (kept := hooks.attempt("the records", sources.first_records, dataset)):
        _seen.add(key or json.dumps(kept[0]))
        hooks.attempt("the records", sources.write, current().observation, kept)
