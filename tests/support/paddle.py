"""PaddleNLP report 7303, rebuilt small: an OPT with few positions, its prompts, and a predictor that really runs."""

import shutil
import subprocess

from tests.support import envs
from tests.support.models import GPT2, tokenizer_folder, write_jsonl, write_model

POSITIONS = 32
OPT = {
    **{"architectures": ["OPTForCausalLM"], "model_type": "opt", "vocab_size": 50272, "hidden_size": 16},
    **{"word_embed_proj_dim": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    **{"max_position_embeddings": POSITIONS, "bos_token_id": 2, "eos_token_id": 2, "pad_token_id": 1},
}

# The predictor is not in PaddleNLP's wheel. This one makes the same library calls, and its answers never stop early.
PREDICTOR = """\
import zlib  # before paddle 2.6, which exports zlib symbols of its own
import json, os
from dataclasses import dataclass, field

import paddle
from paddlenlp.trainer import PdArgumentParser
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer


@dataclass
class Arguments:
    model_name_or_path: str = field(default=None)
    data_file: str = field(default=None)
    output_file: str = field(default="output.json")
    dtype: str = field(default=None)
    batch_size: int = field(default=1)
    src_length: int = field(default=16)
    max_length: int = field(default=32)


(args,) = PdArgumentParser((Arguments,)).parse_args_into_dataclasses()
assert os.path.isdir(args.model_name_or_path)
tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(args.model_name_or_path, dtype=args.dtype)
model.eval()
with open(args.data_file, encoding="utf-8") as lines:
    prompts = [json.loads(line)["src"] for line in lines]
for start in range(0, len(prompts), args.batch_size):
    batch = prompts[start : start + args.batch_size]
    inputs = tokenizer(batch, max_length=args.src_length, truncation=True, padding=True, return_tensors="pd")
    with paddle.no_grad():
        answers, _ = model.generate(
            **inputs, max_new_tokens=args.max_length, eos_token_id=-1, decode_strategy="greedy_search"
        )
    print("generated", answers.shape)
"""

_SAVE = """
import zlib, sys, paddle
from paddlenlp.transformers import GPTTokenizer, OPTConfig, OPTForCausalLM
folder, vocabulary = sys.argv[1:]
paddle.seed(0)
OPTForCausalLM(OPTConfig.from_pretrained(folder)).save_pretrained(folder)
GPTTokenizer(f"{vocabulary}/vocab.json", f"{vocabulary}/merges.txt", add_bos_token=True).save_pretrained(folder)
"""


def real_model():
    """Saved by PaddleNLP itself, once. It needs the `paddle` environment."""

    def save(folder):
        write_model(folder, base=OPT, tokenizer=None)
        subprocess.run([envs.python("paddle"), "-c", _SAVE, folder, tokenizer_folder(GPT2)], check=True)

    return envs.once(envs.CACHE / "paddle-opt", save)


def write_job(folder, real=False, words=(3, 40), flags="", config=None):
    """`predict.sh` and what it names; one prompt for each count in `words`. Unless `real`, a config and no script."""
    if real:
        shutil.copytree(real_model(), folder / "model")
        (folder / "predictor.py").write_text(PREDICTOR)
    else:
        write_model(folder / "model", {"max_position_embeddings": 2048, **(config or {})}, GPT2, base=OPT)
    write_jsonl(folder / "prompts.json", [{"src": " the" * count, "tgt": ""} for count in words])
    (folder / "predict.sh").write_text(
        "python predictor.py \\\n  --model_name_or_path ./model \\\n  --data_file ./prompts.json \\\n"
        f"  --dtype {'float32' if real else 'float16'} \\\n  --batch_size 80 {flags}\n"
    )
    return folder / "predict.sh"
