"""Runs in TRL's environment: starts each command's own script, and notes the rows that reach the model."""

import json
import runpy
import shlex
import sys
from pathlib import Path

import datasets
import torch
import transformers


class Collated(Exception):
    pass


def rows_of(batch):
    """From the collated batch of one example, under the names of any release."""
    if isinstance(batch, list):  # GRPO's records, which are tokenized as it generates
        return []
    batch = {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}
    if "prompt_input_ids" in batch and "chosen_input_ids" in batch:
        prompt = batch["prompt_input_ids"][0]
        answers = (batch[f"{side}_input_ids"][0] for side in ("chosen", "rejected"))
        return [[prompt + answer, [0] * len(prompt) + [1] * len(answer)] for answer in answers]
    every = batch.get("completion_input_ids") or batch["input_ids"]
    rows = []
    for index, ids in enumerate(every):
        attended = batch.get("completion_attention_mask") or batch.get("attention_mask")
        length = sum(attended[index]) if attended else len(ids)
        if labels := batch.get("completion_labels") or batch.get("labels"):
            mask = [int(label != -100) for label in labels[index]]
        else:
            mask = batch["completion_mask"][index] if "completion_mask" in batch else [1] * length
        rows.append([ids[:length], mask[:length]])
    return rows


def collate(trainer, *args, **kwargs):
    rows = []
    for example in trainer.train_dataset:
        if "seq_lengths" in example:  # a packed row, taken apart again
            ends = torch.tensor(example["seq_lengths"]).cumsum(0).tolist()
            pieces = (example["input_ids"][start:end] for start, end in zip([0, *ends], ends, strict=False))
            rows += [[ids, [1] * len(ids)] for ids in pieces]
        else:
            used = trainer._remove_unused_columns(datasets.Dataset.from_list([example]))[0]
            rows += rows_of(trainer.data_collator([used]))
    raise Collated(sorted(rows))


def answer(command):
    words = shlex.split(command)
    is_cli = words[0] == "trl"
    sys.argv = words[1:]
    try:
        if is_cli:
            runpy.run_module(f"trl.scripts.{words[1]}", run_name="__main__")
        else:
            runpy.run_path(words[1], run_name="__main__")
    except Collated as collated:
        return {"rows": collated.args[0]}
    except (Exception, SystemExit) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {}


def main():
    asked = json.load(sys.stdin)
    for config in Path().glob("*/config.json"):
        if not config.with_name("model.safetensors").exists():
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(config.parent)
            )
            written = config.read_text()
            model.save_pretrained(config.parent)
            config.write_text(written)
    if not asked["train"]:
        transformers.Trainer.train = collate
    datasets.disable_progress_bars()
    datasets.disable_caching()
    Path(sys.argv[1]).write_text(json.dumps([answer(command) for command in asked["commands"]]))


main()
