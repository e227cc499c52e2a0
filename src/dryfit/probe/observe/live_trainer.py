"""Observes a Trainer in this process, and leaves it as it was."""

from __future__ import annotations

import copy
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from .. import frames, hooks
from . import sources
from .in_memory import tokenizer_for
from .job import describe_deepspeed, write_job
from .numbers import own_numbers
from .rows import RowWriter, user_line
from .snapshot import Snapshot

STREAM_ROWS = 20_000  # a stream may be endless
_SHOWN_TO_THE_MODEL = 8  # batches
_DATA = ("train_dataset", "eval_dataset", "data_collator")
_STEP = ("compute_loss", "training_step", "_prepare_inputs")


class Unread(NamedTuple):
    """A dataset that was not read to its end."""

    name: str
    holds: str = ""  # the kind of iterator that reading it would use up
    error: str = ""  # the traceback of its own code or the collator
    records: tuple[int, ...] = ()  # on which that was raised


def is_trainer(thing: Any) -> bool:
    return hasattr(thing, "get_train_dataloader") and hasattr(thing, "args")


def observe_trainer(folder: str, trainer: Any, world: int | None = None) -> list[Unread]:
    """Write the job and its rows. `world` is the number of ranks to describe it for, if not this run's."""
    parallel = {**_planned_engine(trainer), **({"world": world} if world else {})}
    caller = user_line(sys._getframe())
    others = [value for name, value in vars(trainer).items() if name not in _DATA]
    with Snapshot(type(trainer), *others):
        write_job(folder, None, tokenizer_for(trainer.model, trainer), trainer, real={"parallel": parallel})
        hooks.attempt("the records", _write_sources, folder, trainer.train_dataset)
        evaluated = trainer.eval_dataset
        named = evaluated.items() if isinstance(evaluated, dict) else [(None, evaluated)]
        datasets = [("train", "train_dataset", trainer.train_dataset)]
        datasets += [("eval", f"eval_dataset[{key!r}]" if key else "eval_dataset", each) for key, each in named]
        unread = [
            _read(trainer, dataset, RowWriter(folder, number, role, _own_code(trainer, dataset) or caller, name))
            for number, (role, name, dataset) in enumerate(datasets)
            if dataset is not None
        ]
    return [each for each in unread if each]


def _write_sources(folder: str, dataset: Any) -> None:
    """A dataset may have kept its texts beside its ids, and one of the user's own may hold its records."""
    for held in (dataset, *getattr(dataset, "__dict__", {}).values()):
        sources.write(folder, sources.first_records(held))


def _own_code(trainer: Any, dataset: Any) -> tuple[str, int] | None:
    """Where the user's own collator is written, or else the method that gives the dataset's rows."""
    methods = [(trainer.data_collator, "__call__"), (dataset, "__getitem__"), (dataset, "__iter__")]
    for function in (trainer.data_collator, *(getattr(type(thing), name, None) for thing, name in methods)):
        code = getattr(function, "__code__", None)
        if code and frames.is_users(code.co_filename):
            return code.co_filename, code.co_firstlineno
    return None


def _planned_engine(trainer: Any) -> dict[str, Any]:
    """The engine that `train()` will set up."""
    state = trainer.accelerator.state
    if plugin := getattr(state, "deepspeed_plugin", None):
        return describe_deepspeed(plugin.deepspeed_config)
    if plugin := getattr(state, "fsdp_plugin", None):
        asked = f"{getattr(plugin, 'reshard_after_forward', '')!r} {plugin.sharding_strategy!r}"
        stage = 0 if "NO_SHARD" in asked else 2 if any(w in asked for w in ("False", "GRAD_OP", "ZERO2")) else 3
        offload = plugin.cpu_offload
        offloads = getattr(offload, "offload_params", type(offload).__name__ == "CPUOffloadPolicy")
        engine = "fsdp2" if getattr(plugin, "fsdp_version", 1) == 2 else "fsdp"
        return {"engine": engine, "stage": stage, "offload_optimizer": offloads, "offload_parameters": offloads}
    return {}


class _Unprepared:
    """An accelerator that hands a loader back as it is, and so does not come to hold it."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def prepare(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        return loader

    prepare_data_loader = prepare


def own_loader(trainer: Any, dataset: Any, role: str) -> Any:
    """The trainer's own loader, made by a copy of the trainer, as making one caches and registers it."""
    twin = copy.copy(trainer)
    vars(twin).update({name: copy.copy(value) for name, value in vars(twin).items() if type(value) in (dict, list)})
    vars(twin).update({name: value for name, value in vars(trainer).items() if name in _DATA})
    twin.accelerator = _Unprepared(trainer.accelerator)
    return twin.get_train_dataloader() if role == "train" else twin.get_eval_dataloader(dataset)


def _read(trainer: Any, dataset: Any, writer: RowWriter) -> Unread | None:
    from torch.utils.data import IterableDataset

    name, is_stream = writer.facts["name"], isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")
    with Snapshot(dataset, trainer.data_collator) as before:
        if used_up := before.iterators + before.files * is_stream:
            return Unread(name, holds=type(used_up[0]).__name__)
        numbers: list[int] = []
        total, count, loader = None if is_stream else len(dataset), 0, None
        try:
            loader = own_loader(trainer, dataset, writer.facts["role"])
            for index, rows in enumerate(_streamed(loader, numbers) if is_stream else _indexed(loader, numbers)):
                batch = loader.collate_fn(list(map(_copied, rows)))
                if not (writer.add(batch, numbers) or writer.count):
                    return None  # the trainer makes its own rows, by generating
                if not index:
                    writer.made_of(rows, batch)
                if index < _SHOWN_TO_THE_MODEL:
                    shows_labels(trainer, writer, batch)
                count += len(rows)
                if is_stream and count >= STREAM_ROWS:
                    writer.finish()
                    return None
        except Exception:
            writer.finish(total)
            error, alone = traceback.format_exc(), [] if is_stream else _failing_alone(loader, numbers)
            return Unread(name, error=error, records=tuple(alone or numbers))
        writer.finish(total, whole=True)
    return None


def _failing_alone(loader: Any, numbers: list[int]) -> list[int]:
    """Those of the records that raise in a batch of their own."""
    if not numbers:
        return []
    number_of, failing = own_numbers(loader.dataset), []
    for index in (index for index in range(len(loader.dataset)) if number_of(index) in numbers):
        try:
            loader.collate_fn([_copied(loader.dataset[index])])
        except Exception:
            failing.append(number_of(index))
    return sorted(failing)


def shows_labels(trainer: Any, writer: RowWriter, batch: Any) -> None:
    """Tell the writer what the trainer would do with the batch's labels, if that is known without a step."""
    if isinstance(batch, Mapping) and _gives_batches_as_they_are(trainer):
        writer.hand_out(batch)
        writer.called(trainer.model, (), batch)


def _gives_batches_as_they_are(trainer: Any) -> bool:
    """Whether none of the user's code lies between the collator and the model's loss."""
    files = [getattr(getattr(getattr(trainer, name, None), "__code__", None), "co_filename", "") for name in _STEP]
    return getattr(trainer, "compute_loss_func", None) is None and not any(map(frames.is_users, filter(None, files)))


def _indexed(loader: Any, numbers: list[int]) -> Iterator[list[Any]]:
    """Each batch's rows, with their numbers put into `numbers` before they are read."""
    dataset, size, number_of = loader.dataset, loader.batch_size, own_numbers(loader.dataset)
    if size:
        batches: Any = (range(start, min(start + size, len(dataset))) for start in range(0, len(dataset), size))
    else:  # a batch sampler of the job's may be what keeps the lengths equal
        batches = islice(loader.batch_sampler, len(dataset))
    for indices in batches:
        places = [int(index) for index in indices]
        numbers[:] = map(number_of, places)
        yield dataset.__getitems__(places) if hasattr(dataset, "__getitems__") else [dataset[at] for at in places]


def _streamed(loader: Any, numbers: list[int]) -> Iterator[list[Any]]:
    stream, count = iter(loader.dataset), 0
    while rows := list(islice(stream, loader.batch_size or 1)):
        numbers[:] = range(count + 1, count + len(rows) + 1)
        count += len(rows)
        yield rows


def _copied(row: Any) -> Any:
    """A row that the collator may change."""
    if type(row) is dict:
        return {key: _copied(value) for key, value in row.items()}
    if type(row) is list and row and isinstance(row[0], (int, float)):
        return row[:]
    with suppress(Exception):
        return row.clone() if hasattr(row, "clone") else copy.deepcopy(row)
    return row
