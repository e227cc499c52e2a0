"""Every DataLoader: swept once as a whole, then cut to a few short batches."""

from __future__ import annotations

import atexit
import copy
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import count
from types import SimpleNamespace
from typing import Any

from .. import frames, hooks, records
from ..observe import label_use
from ..observe.live_trainer import own_loader, shows_labels
from ..observe.rows import RowWriter, user_line
from . import source_repeats, text_batches
from .data_errors import raised
from .limits import Limits, limits_of
from .miniature import models
from .notes import around, caller, substituted
from .plan import STEPS, current
from .progress import seen
from .proofs import epochs, workers
from .real_job import place_of
from .shorten import shorten, shorten_row
from .sweep import IndexedSweep, Sweep, sweep_stream

EVALUATED_BATCHES = 2

_swept: dict[object, tuple[Any, Sweep]] = {}  # holding the loader keeps an id from being used again
_started: dict[object, tuple[Any, int]] = {}  # with the number of each one's dataset, which is the same on all ranks
_cuts: dict[int, Any] = {}  # the lengths at which a tokenizer was told to cut, with the user's line
_in_order: list[Any] = []  # the loaders that the user's code made before training, and that do not shuffle
_shuffled: list[Any] = []  # the others
_made_at: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # the user's lines on the stack
_embeddings: weakref.WeakSet[Any] = weakref.WeakSet()
next_number = count().__next__  # of a dataset in the observation
# The batch that the job got last, the writer of its dataset, and whether the pass that trains will end after it.
latest = SimpleNamespace(batch=None, writer=None, is_last=bool)
recent: deque[Any] = deque(maxlen=8)  # batches; a trainer loads those of a step, and one more, before it runs any
_state = SimpleNamespace(sweeping=False, evaluating=False, validating=False)  # the last: on a Trainer's own set


def cut_loaders(torch: Any) -> None:
    data = torch.utils.data
    atexit.register(_sweep_unreached)

    @around(data.DataLoader, "__init__")
    def construct(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.pin_memory = False
        stack = frames.stack(sys._getframe())
        _made_at[self] = [frames.place(*at) for at in stack if frames.is_users(at[0].f_code.co_filename)]
        if self.num_workers > 1:  # one worker still shows what fails only in a worker
            substituted("num_workers", self.num_workers, 1)
            workers.remember(self)
            self.num_workers = 1
        is_in_order = isinstance(self.sampler, data.SequentialSampler) or not getattr(self.sampler, "shuffle", True)
        if self.batch_size and not seen.forwards and frames.is_users(caller().co_filename):
            (_in_order if is_in_order else _shuffled).append(self)

    @around(data.DataLoader, "__iter__")
    def iterate(original: Any, loader: Any) -> Iterator[Any]:
        if data.get_worker_info() is not None or _state.sweeping:  # a dataset may hold a loader of its own
            return original(loader)  # type: ignore[no-any-return]
        is_eval = _state.evaluating or not torch.is_grad_enabled()
        # Each rank starts a pass, even where only the first takes the batches and hands them out.
        if _key(loader) not in _started:
            _started[_key(loader)] = loader, next_number()
        return _batches(loader, original(loader), "eval" if is_eval else "train")

    @around(torch.nn.Embedding, "__init__")
    def embedding(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _embeddings.add(self)


def has_rows() -> bool:
    """Whether a loader's rows were taken, here or by the rank that hands its batches out."""
    is_handed_out = bool(records.rank()) and not _started.keys() <= _swept.keys()
    return is_handed_out or any(sweep.writer.count for _, sweep in _swept.values())


def watch_truncation(module: Any) -> None:
    @around(module.PreTrainedTokenizerBase, "_get_padding_truncation_strategies")
    def strategies(original: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = original(*args, **kwargs)
        if chosen[2] and chosen[2] not in _cuts and chosen[1] != "do_not_truncate":
            _cuts[chosen[2]] = user_line(sys._getframe())
        return chosen


def sweep_evaluation(module: Any) -> None:
    """A Trainer's evaluation sets are swept even if its few steps do not reach an evaluation."""

    def evaluating(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        before = _state.evaluating, _state.validating
        given = args[0] if args else kwargs.get("eval_dataset", kwargs.get("test_dataset"))
        _state.evaluating, _state.validating = True, given is None
        try:
            return original(trainer, *args, **kwargs)
        finally:
            _state.evaluating, _state.validating = before

    around(module.Trainer, "evaluate")(evaluating)
    around(module.Trainer, "predict")(evaluating)

    @around(module.Trainer, "train")
    def train(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except Exception:
            raised(_sweep_unstarted, self)
            raise
        finally:
            sets = self.eval_dataset if has_rows() else None
            for dataset in sets.values() if isinstance(sets, dict) else [sets] * (sets is not None):
                # The job itself may never collate it.
                raised(lambda each: _sweep_unused(self.get_eval_dataloader(each)), dataset)


def _sweep_unstarted(trainer: Any) -> None:
    """Take the rows of a Trainer that failed before its first step, so that the failure hides none of their faults."""
    if seen.forwards or not current().sweeps:
        return
    if not (_swept or workers.is_shared(trainer.train_dataset)):
        in_order = copy.copy(trainer)  # it may be its sampler that failed
        in_order._get_train_sampler = lambda *_: None
        _sweep(own_loader(in_order, trainer.train_dataset, "train"), None, "train")
    for _, sweep in list(_swept.values())[:1]:
        shows_labels(trainer, sweep.writer, sweep.first)


def _sweep_unreached() -> None:
    """Sweep the loaders that a hand-written loop did not reach: in its few steps, or because it failed first."""
    if not _swept and getattr(sys, "last_value", None) and models and current().sweeps:
        for loader in [each for each in _shuffled or _in_order if not workers.is_shared(each.dataset)][:1]:
            raised(_sweep, loader, None, "train")
    # One that trains in order may have more loaders to train on.
    trained = [loader for loader, sweep in _swept.values() if sweep.writer.facts["role"] == "train"]
    if trained and {id(each.dataset) for each in trained}.isdisjoint(id(each.dataset) for each in _in_order):
        for loader in _in_order:
            raised(_sweep_unused, loader)


def _sweep_unused(loader: Any) -> None:
    loader = getattr(loader, "base_dataloader", loader)
    if _key(loader) not in _swept and current().sweeps:
        _sweep(loader, None, "eval")


def _key(loader: Any) -> object:
    """Equal for the loaders of one dataset. A Trainer makes a new view of it for each evaluation.

    A Trainer that validates on its training set has that set twice, so that the rules see the overlap.
    """
    subset = getattr(getattr(loader.batch_sampler, "sampler", None), "indices", None)
    key = getattr(loader.dataset, "_fingerprint", None) or id(loader.dataset), id(subset)
    is_both = _state.validating and key in _swept and _swept[key][1].writer.facts["role"] == "train"
    return (*key, "eval") if is_both else key


def _of_earlier_epoch(loader: Any) -> Sweep | None:
    """A loop may build its dataset again for each epoch. Its records then count once."""
    if seen.in_trainer or not (seen.steps and _made_at.get(loader) and hasattr(loader.dataset, "__len__")):
        return None
    if loader in (*_in_order, *_shuffled):  # it was made before training, as one line may make those of all splits
        return None
    alike = ((own, sweep) for own, sweep in _swept.values() if _made_at.get(own) == _made_at[loader])
    return next((sweep for own, sweep in alike if len(own.dataset) == len(loader.dataset)), None)


def _limits() -> Limits:
    """The models' limits. Of a model that is no transformers model, only the largest embedding is known."""
    return limits_of(models) if models else Limits(max((each.num_embeddings for each in _embeddings), default=None))


def _sweep(loader: Any, batches: Any, role: str) -> Any:
    """Write the loader's rows. Return what is left of the job's `batches`, which are None if it has not asked."""
    import torch

    _, number = _started.get(_key(loader)) or (loader, next_number())
    writer = RowWriter(current().observation, number, role, place_of(loader))
    sweep = Sweep(_limits(), writer, is_fed=batches is not None)
    # A sequence-parallel collator may hand out only a piece of each row.
    writer.note(pieces=current().group > 1)
    trained = next((earlier.writer for _, earlier in _swept.values() if earlier.writer.count), None)
    if trained is not None and batches is None:
        writer.note(**{key: trained.facts[key] for key in label_use.FACTS if key in trained.facts})
    _swept[_key(loader)] = loader, sweep
    _state.sweeping = True
    try:
        if isinstance(loader.dataset, torch.utils.data.IterableDataset):
            batches = sweep_stream(iter(loader) if batches is None else batches, loader.batch_size, sweep)
        else:
            with torch.random.fork_rng(devices=[]):
                batches = _sweep_indexed(loader, batches, sweep)
    finally:
        _state.sweeping = False
    is_unclear = writer.facts.get("fixed_width") or not (writer.facts["total"] or writer.facts["whole"])
    if is_unclear and role == "train" and not records.rank():
        writer.note(source_repeats=hooks.attempt("the records", source_repeats.count))
    reached = [limit for limit in _cuts if limit <= writer.facts.get("width", 0)]
    if reached:
        writer.note(cut=[max(reached), _cuts[max(reached)]])
    return batches


def _sweep_indexed(loader: Any, batches: Any, sweep: Sweep) -> Any:
    try:
        IndexedSweep(loader, sweep).run()
    except Exception:
        if sweep.rows or not loader.num_workers or batches is None:
            raise
        return sweep_stream(batches, loader.batch_size, sweep, len(loader.dataset))  # it may need to be in a worker
    return batches


def _batches(loader: Any, batches: Iterator[Any], role: str) -> Iterator[Any]:
    """The sweep waits for the first `next`, as the job may still prepare its dataset after `iter`."""
    import torch

    if _key(loader) not in _swept and (earlier := _of_earlier_epoch(loader)):
        _swept[_key(loader)] = loader, earlier
    if _key(loader) not in _swept and current().sweeps:
        batches = _sweep(loader, batches, role)
    sweep = _swept.get(_key(loader), (None, None))[1]
    limits, stream = limits_of(models), isinstance(loader.dataset, torch.utils.data.IterableDataset)
    if current().compare and loader.batch_sampler is not None and not stream:
        batches = _comparable(loader, limits)
    elif sweep and sweep.rows and sweep.limits.ids and role == "train" and not (stream or has_rows()):
        batches = text_batches.numbered(loader) if text_batches.may_follow(loader) else batches
    suspects = list(sweep.suspects.values()) if sweep else []
    forwards, backwards = seen.forwards, seen.backwards
    epoch = epochs.Epoch(loader, role == "train")
    for batch in _first_batches(batches, suspects, limits, None if stream else len(loader.dataset), epoch):
        if sweep:
            latest.batch, latest.writer = batch, sweep.writer
            recent.append(batch)
            sweep.writer.hand_out(batch)
        yield batch
        if sweep and not seen.in_trainer and seen.forwards > forwards:  # only what a loop does tells what it is for
            sweep.is_trained = sweep.is_trained or (seen.backwards > backwards and role == "train")
            is_eval = not sweep.is_trained and any(other.is_trained for _, other in _swept.values())
            sweep.writer.note(role="eval" if is_eval else "train" if sweep.is_trained else role)
            for _, other in _swept.values():
                if sweep.is_trained and other.is_run and not other.is_trained:
                    other.writer.note(role="eval")
            sweep.is_run = True
    epoch.is_over = True


def _first_batches(
    batches: Iterator[Any], suspects: list[Any], limits: Limits, rows: int | None, epoch: epochs.Epoch
) -> Iterator[Any]:
    """A few short batches, after `suspects`, uncut. A pass that runs no model, such as a count, finishes."""
    forwards, backwards, steps = seen.forwards, seen.backwards, seen.steps

    def has_trained_enough() -> bool:
        is_due = not (seen.in_trainer or text_batches.is_followed()) and seen.steps >= max(STEPS, steps + 1)
        return is_due and not epoch.runs_to_its_end()

    for number, batch in enumerate(batches):
        if sys.modules["torch"].is_grad_enabled():
            latest.is_last = lambda: has_trained_enough() and not current().whole_epochs
        if seen.backwards > backwards:
            enough = has_trained_enough()
        else:
            enough = seen.forwards > forwards and number >= EVALUATED_BATCHES
        if number < len(suspects):
            epoch.hand_out(suspects[number])
            yield suspects[number]
            continue
        if enough and not current().whole_epochs:
            substituted("epoch", rows or "")
            return
        epoch.hand_out(batch)
        if limits.ids and not (current().compare or current().uncut):
            together = current().ranks if rows is None else 1  # the first rank may join a stream's batches for all
            batch = shorten(batch, 0 if current().resume else number // together, limits.media_ids)
        yield batch


def _comparable(loader: Any, limits: Limits) -> Iterator[Any]:
    """Batches of which the first is the same in every run and on every rank. Rows are cut before collating."""
    for number, indices in enumerate(loader.batch_sampler):
        chosen = indices if number else range(len(indices))
        yield loader.collate_fn([shorten_row(loader.dataset[index], number, limits.media_ids) for index in chosen])
