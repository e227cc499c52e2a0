"""Runs beside LLaMA-Factory: for each config, the rows that its trainer would be given, or its error."""

import json
import os
import sys
from copy import deepcopy
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import transformers.models.mllama.processing_mllama  # noqa: F401 (first, so that it sees no torchaudio)

# PyPI's torchaudio loads only beside a CUDA torch. LLaMA-Factory imports it, and uses it for audio alone.
sys.modules["torchaudio"] = module_from_spec(ModuleSpec("torchaudio", None))

from llamafactory.data import get_dataset, get_template_and_fix_tokenizer  # noqa: E402
from llamafactory.data.template import TEMPLATES  # noqa: E402
from llamafactory.hparams import get_train_args  # noqa: E402
from llamafactory.model import load_tokenizer  # noqa: E402

pristine, tokenizers = deepcopy(TEMPLATES), {}


def rows(config):
    model, data, training, finetuning, _ = get_train_args(config)
    TEMPLATES.update(deepcopy(pristine))  # options are written into the template
    if data.template not in tokenizers:  # and its stop words into the tokenizer
        tokenizers[data.template] = load_tokenizer(model)["tokenizer"]
    tokenizer = tokenizers[data.template]
    template = get_template_and_fix_tokenizer(tokenizer, data)
    stage = "rm" if finetuning.stage == "dpo" else finetuning.stage
    for row in get_dataset(template, model, data, training, stage, tokenizer)["train_dataset"]:
        for side in ("", "chosen_", "rejected_"):
            if ids := row.get(f"{side}input_ids"):
                labels = [-100] * len(ids) if stage == "ppo" else row.get(f"{side}labels", ids)
                yield [ids, [int(label != -100) for label in labels]]


def answer(case):
    os.chdir(case["cwd"])
    try:
        return list(rows(case["config"]))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


print("\n" + json.dumps([answer(case) for case in json.load(sys.stdin)]))
