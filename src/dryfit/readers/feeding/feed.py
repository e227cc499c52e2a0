"""A job's examples as its trainer gets them, and the batches that its ranks draw."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from dryfit.core.errors import Unreadable
from dryfit.core.job import DataSpec
from dryfit.core.remedy import REHEARSE, Remedy
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.feeding.examples import TOKENS, WIDTH, Examples, Numbers, concatenated, of_scan

Order = Literal["random", "sequential", "by-length"]

STREAMED = Text("the job streams its data")
MIXED = Text("the job mixes its datasets by chance")

_EXACT_SHUFFLE = 250_000  # examples; beyond this, torch's own order takes long to repeat, and changes little
_LENGTH_GROUP = 50  # batches that transformers sorts by length together


class Uncounted(Exception):
    """The job's examples cannot be counted from here."""

    def __init__(self, reason: str, remedy: Remedy | None = REHEARSE) -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


@dataclass(frozen=True, kw_only=True)
class Feed:
    """The defaults are those of transformers' Trainer."""

    examples: Examples
    order: Order = "random"
    seed: int | None = None  # of the first epoch's order; None if it is not known
    # Where the ranks cannot get equal shares, the first examples come twice; or the last are never used.
    uneven: Literal["repeat", "leave-out"] = "repeat"
    batch_size: int | None = None  # in examples, where a batch is packed into fewer than the job's batch size
    pad_multiple: int = 1
    steps: Callable[[int], int | None] | None = None  # for a number of ranks, where the framework counts them itself
    warmup: Callable[[int], int] | None = None  # likewise, from the number of steps

    def usable(self, ranks: int) -> int:
        count = self.examples.count
        return count - count % ranks if self.uneven == "leave-out" else count

    def epoch(self, number: int, size: int, ranks: int, drops_last: bool) -> tuple[Numbers, bool]:
        """The examples' places by micro-step, rank and row, with -1 for none; and whether the order is the job's."""
        count = len(self.examples) - (len(self.examples) % ranks if self.uneven == "leave-out" else 0)
        order, is_same = self._order(count, number, size * ranks)
        whole = count // (size * ranks) if drops_last else -(-count // (size * ranks))
        if self.uneven == "repeat" and ranks > 1:
            return np.resize(order, (whole, ranks, size)), is_same
        places = np.concatenate([order, np.full(size * ranks, -1)])[: whole * size * ranks]
        return places.reshape(whole, size, ranks).transpose(0, 2, 1), is_same

    def _order(self, count: int, epoch: int, batch: int) -> tuple[Numbers, bool]:
        is_same = self.examples.same_order
        if self.order == "sequential":
            return np.arange(count), is_same
        if self.order == "random" and is_same and self.seed is not None and count <= _EXACT_SHUFFLE:
            return torch_permutation(count, self.seed + epoch), True
        order = np.random.default_rng(epoch).permutation(count)
        if self.order == "by-length":
            group = batch * max(1, min(count // (4 * batch), _LENGTH_GROUP))
            order = order[np.lexsort((-self.examples.sizes[order, WIDTH], np.arange(count) // group))]
        return order, False


def torch_permutation(count: int, seed: int) -> Numbers:
    """`torch.randperm` on the CPU: a Fisher-Yates shuffle from the Mersenne Twister."""
    draws = np.random.RandomState(seed % 2**32).randint(0, 2**32, count, np.uint32)
    places = np.arange(count)
    order = list(range(count))
    for place, other in enumerate((places + draws % (count - places)).tolist()):
        order[place], order[other] = order[other], order[place]
    return np.array(order, np.int64)


def datasets(context: Context, by_record: bool = False) -> list[tuple[DataSpec, Examples]]:
    """The job's training data, record by record. Raises `Uncounted`."""
    job = context.job
    role = "train" if any(spec.role == "train" for spec in job.data) else "prompts"
    found = []
    for spec, scan in context.scans:
        if spec.role != role:
            continue
        if isinstance(scan, Unreadable):
            raise Uncounted(scan.message, scan.remedy)
        if scan.sampled:
            raise Uncounted(Text("only a sample of the dataset was read"), Remedy(options=("--download-data",)))
        if spec.uncounted or spec.sliced:
            reason = spec.uncounted or Text("the job takes a slice of its dataset")
            raise Uncounted(reason, None if spec.temporary else REHEARSE)
        if not scan.lengths:
            raise Uncounted(Text("the job's rows could not be made from its files"))
        is_pairs = job.task in ("preference", "reward")
        examples = of_scan(scan, by_record or is_pairs or spec.temporary)  # an observed record is what a batch counts
        if spec.temporary and not is_pairs:
            examples.sizes[:, WIDTH] = examples.sizes[:, TOKENS]  # a packed one is as wide as all of its sequences
        found.append((spec, examples))
    if not found:
        raise Uncounted(Text("the job's rows could not be made from its files"))
    # Only its split tells the prompts for evaluation from those for training.
    return [pair for pair in found if role == "train" or pair[0].split == found[0][0].split]


def all_examples(context: Context, by_record: bool = False) -> Examples:
    """The datasets one after another, each with the number of records that the job draws from it."""
    drawn = (each.drawn(spec.draws) if spec.draws else each for spec, each in datasets(context, by_record))
    return concatenated(list(drawn))


def trainer_feed(context: Context, examples: Examples | None = None) -> Feed:
    """The feed of a Trainer, by its own options."""
    job = context.job
    strategy = job.option("train_sampling_strategy").value or (
        job.option("group_by_length").value and "group_by_length"
    )
    orders: dict[object, Order] = {"group_by_length": "by-length", "sequential": "sequential"}
    seed = seed_of(context, "data_seed", "seed") if strategy in (None, False, "random") else None
    examples = all_examples(context) if examples is None else examples
    return Feed(examples=examples.kept(), order=orders.get(strategy, "random"), seed=seed)


def seed_of(context: Context, *names: str) -> int | None:
    """The first of these options that is set. None if it is not known."""
    settings = (context.job.option(name) for name in names)
    value = next((each.value for each in settings if each.value is not None or each.given), None)
    return value if isinstance(value, int) and value >= 0 else None
