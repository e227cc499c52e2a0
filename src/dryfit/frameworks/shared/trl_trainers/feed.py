"""How TRL's trainers split, pack and shuffle their rows."""

from __future__ import annotations

from dataclasses import replace

from dryfit.readers.context import Context
from dryfit.readers.feeding import packing
from dryfit.readers.feeding.examples import Examples
from dryfit.readers.feeding.feed import STREAMED, Feed, Uncounted, all_examples, seed_of, trainer_feed
from dryfit.readers.options import Parsed


def feed(context: Context) -> Feed:
    job, options = context.job, Parsed(context.job.options)
    if options.boolean("dataset_streaming").value or options.boolean("streaming").value:
        raise Uncounted(STREAMED, None)
    examples, seed = all_examples(context), seed_of(context, "seed")
    if options.get("datasets").value and (held_out := options.number("test_split_size").value):
        examples = examples.training_part(held_out, None)
    examples = examples.kept()
    shuffles = job.task == "sft" and options.boolean("shuffle_dataset").value
    if job.task == "kto":  # it is shuffled once, and then read in order
        shuffles = (release := context.target.environment.version("trl")) is None or release.release >= (1, 20)
    if job.sequences.packing.value and (length := job.sequences.max_length.value):
        examples = _packed(examples.shuffled(seed) if shuffles else examples, length, options)
    made = trainer_feed(context, examples.shuffled(seed) if shuffles else examples)
    return replace(made, pad_multiple=options.integer("pad_to_multiple_of").value or 1)


def _packed(examples: Examples, length: int, options: Parsed) -> Examples:
    groups = list(packing.map_batches(len(examples), options.integer("dataset_num_proc").value))
    if options.text("packing_strategy").value in (None, "wrapped"):
        return packing.blocks(examples, groups, length)
    return packing.packed(*packing.pieces(examples, groups, length), packing.best_fit, length)
