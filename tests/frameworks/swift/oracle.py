"""Runs beside ms-swift: for each command line, the rows that its trainer would be given, or its error."""

import json
import os
import sys

from swift.utils import parse_args

try:
    from swift.arguments import PretrainArguments, RLHFArguments, SftArguments
    from swift.dataset import load_dataset
except ImportError:
    from swift.llm import RLHFArguments, load_dataset
    from swift.llm import TrainArguments as SftArguments

    PretrainArguments = None

processors = {}


def rows(case):
    os.chdir(case["cwd"])
    _, subcommand, *argv = case["argv"]
    args, left = parse_args({"sft": SftArguments, "pt": PretrainArguments, "rlhf": RLHFArguments}[subcommand], argv)
    assert not left, left
    if args.model not in processors:
        processors[args.model] = args.get_model_processor(load_model=False)[1]
    template = args.get_template(processors[args.model])
    template.set_mode("train" if subcommand != "rlhf" else "kto" if args.rlhf_type == "kto" else "rlhf")
    dataset, _ = load_dataset(args.dataset, **args.get_dataset_kwargs())
    for record in dataset:
        try:
            encoded = template.encode(record)
        except Exception:  # ms-swift leaves such a record out
            continue
        for row in encoded if isinstance(encoded, list) else [encoded]:
            for side in ("", "chosen_", "rejected_"):
                if row.get(f"{side}input_ids"):
                    yield [row[f"{side}input_ids"], [int(label != -100) for label in row[f"{side}labels"]]]


def answer(case):
    try:
        return list(rows(case))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


print("\n" + json.dumps([answer(case) for case in json.load(sys.stdin)]))
