"""Configs for Axolotl, and the real Axolotl's view of them."""

import json
from pathlib import Path

from tests.support import oracle

BASE = {
    "base_model": "smol",
    "datasets": [{"path": "messages/train.jsonl", "type": "chat_template"}],
    "sequence_len": 2048,
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "learning_rate": 0.0002,
    "num_epochs": 1,
    "bf16": False,
    "output_dir": "out",
}


def write_config(folder, name="job", dataset=None, **keys):
    """`dataset` updates the one entry of `datasets`. A key that is None is left out."""
    config = {**BASE, "datasets": [{**BASE["datasets"][0], **(dataset or {})}], **keys}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in config.items() if value is not None]
    path = Path(folder) / f"{name}.yml"
    path.write_text("".join(lines), "utf-8")
    return path


def real(paths):
    return oracle.ask(Path(__file__).parents[1] / "frameworks/axolotl/oracle.py", list(map(str, paths)), "axolotl")
