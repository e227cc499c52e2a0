import random

import pytest

from tests.support import trl


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axolotl")
    trl.write_model(folder / "smol")
    trl.write_model(folder / "bos", "llama3", bos=True)
    for kind in ("messages", "tools", "sharegpt", "plain", "completion", "chat-pairs"):
        trl.write_data(folder, kind)
    rng = random.Random(0)
    pairs = [(rng.choice(trl.QUESTIONS), rng.choice(trl.ANSWERS)) for _ in range(12)]
    alpaca = [{"instruction": q, "input": rng.choice(["", "{用中文}"]), "output": a} for q, a in pairs]
    segments = [
        {"segments": [{"label": False, "text": q}, {"label": True, "text": f"{a}<|im_end|>"}]} for q, a in pairs
    ]
    trl.write_data(folder, "alpaca", alpaca)
    trl.write_data(folder, "segments", segments)
    trl.write_data(
        folder, "tokenized", [{**r, "attention_mask": [1] * len(r["labels"])} for r in trl.records("labels")]
    )
    return folder
