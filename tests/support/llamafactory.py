"""LLaMA-Factory jobs on a tiny Llama."""

import json

from tests.support.models import write_jsonl, write_model
from tests.support.packages import write_requirements

SFT = {
    "model_name_or_path": "tiny",
    "stage": "sft",
    "do_train": True,
    "finetuning_type": "lora",
    "dataset": "mine",
    "template": "chatml",
    "output_dir": "out",
    "report_to": "none",
}
ALPACA = [{"instruction": f"Count to {n}.", "input": "", "output": " ".join(map(str, range(n)))} for n in range(2, 18)]


def config_of(**options):
    """A value of None leaves its option out."""
    return {name: value for name, value in {**SFT, **options}.items() if value is not None}


def write_config(path, config):
    path.write_text("".join(f"{name}: {json.dumps(value)}\n" for name, value in config.items()))
    return path


def write_job(folder, records=ALPACA, entry=None, versions=("llamafactory==0.9.5",), **options):
    """Writes train.yaml and all that it names, and requirements.txt. `entry` goes into dataset_info.json."""
    write_model(folder / "tiny")
    write_jsonl(folder / "data" / "mine.jsonl", records)
    info = {"mine": {"file_name": "mine.jsonl", **(entry or {})}}
    (folder / "data" / "dataset_info.json").write_text(json.dumps(info, indent=2))
    write_requirements(folder, *versions)
    return write_config(folder / "train.yaml", config_of(**options))
