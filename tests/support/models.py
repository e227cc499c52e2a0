"""Tiny models, written without torch."""

import json
import math
import shutil
import struct
from pathlib import Path

from tests.support import envs

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
NEOX = "EleutherAI/pythia-70m"

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "torch_dtype": "float32",
}


def tokenizer_folder(hub_id=SMOL):
    """A folder with only the tokenizer files of a public model, downloaded once."""

    def download(folder):
        from huggingface_hub import snapshot_download

        patterns = ["tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt", "*.model", "chat_template.*"]
        snapshot_download(hub_id, local_dir=folder, allow_patterns=patterns)
        shutil.rmtree(folder / ".cache", ignore_errors=True)

    return envs.once(envs.CACHE / "tokenizers" / hub_id.replace("/", "--"), download)


def write_safetensors(path, shapes):
    """float32 zeros, as a sparse file."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with Path(path).open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.truncate(8 + len(encoded) + end)


def write_model(folder, config=None, tokenizer=SMOL, weights=None, base=LLAMA):
    """A config (`base` updated by `config`), a tokenizer unless it is None, and `weights`, a mapping of shapes."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**base, **(config or {})}, indent=2))
    if tokenizer:
        shutil.copytree(tokenizer_folder(tokenizer), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ready"))
    if weights:
        write_safetensors(folder / "model.safetensors", weights)
    return folder


def write_jsonl(path, records):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path
