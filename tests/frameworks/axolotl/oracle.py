"""Runs in Axolotl's environment: validates each config and prepares its data, as `axolotl preprocess` does."""

import json
import os
import sys

from axolotl.cli.config import load_cfg
from axolotl.loaders import load_tokenizer
from axolotl.utils.data import prepare_datasets, prepare_preference_datasets, rl, sft


def answer(path):
    os.chdir(os.path.dirname(path))  # noqa: PTH120
    try:
        config = load_cfg(path)
        config.dataset_num_proc = None  # even one worker imports torch anew for each step
        tokenizer = load_tokenizer(config)
        if config.rl:
            pairs = prepare_preference_datasets(config, tokenizer)[0]
            return {"texts": sorted(row["prompt"] + row[side] for row in pairs for side in ("chosen", "rejected"))}
        rows = prepare_datasets(config, tokenizer)[0]
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {"rows": sorted([row["input_ids"], [int(label != -100) for label in row["labels"]]] for row in rows)}


if __name__ == "__main__":
    sft.save_preprocessed_dataset = rl.save_preprocessed_dataset = lambda *_: None  # a cache, written by such workers
    print("\n" + json.dumps([answer(path) for path in json.load(sys.stdin)]))
