"""Published runs that ran out of memory, the runs beside them that did not, and the `trl` jobs that match them."""

import json
from dataclasses import dataclass

from benchmarks.published import MODELS
from tests.rules.memory import commands
from tests.support.configs import CONFIGS

_LLAMA_7B = {**MODELS["Llama-2-7B"], "max_position_embeddings": 2048, "tie_word_embeddings": False}
_CONFIGS = {
    "LLaMA-7B": _LLAMA_7B,
    "LLaMA-13B": {
        **_LLAMA_7B,
        **{"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40},
        **{"num_attention_heads": 40, "num_key_value_heads": 40},
    },
    "Qwen2.5-0.5B": {
        **CONFIGS["qwen2"],
        **{"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936},
        **{"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True},
    },
}
_SFT = (
    "sft --use_peft true --lora_r 8 --lora_dropout 0.05 --lora_target_modules q_proj v_proj --fp16 true "
    "--attn_implementation eager "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 4 --max_seq_length {length}"
)
_PARTS = {
    "8-bit": f"{_SFT} --load_in_8bit true --torch_dtype float16",
    "4-bit": f"{_SFT} --load_in_4bit true",
    "bf16": "--torch_dtype bfloat16",
    "fp16": "--torch_dtype float16",
    "checkpointing": "--gradient_checkpointing true",
    "nested": "--use_bnb_nested_quant true",
    "DPO": "dpo",
}
_RELEASES = {"sft": "transformers==4.39.3\ntrl==0.13.0\npeft==0.10.0", "dpo": "transformers==4.49.0\ntrl==0.16.0"}


@dataclass(frozen=True)
class Attempt:
    model: str
    method: str
    length: int
    gpu: str
    ran_out: bool

    def write(self, folder):
        """The arguments of `dryfit check` for this run, with the files that they name written to `folder`."""
        trainer, *flags = " ".join(map(_PARTS.get, self.method.split(", "))).format(length=self.length).split()
        commands.write(folder, _CONFIGS[self.model], trainer, self.length)
        (folder / "requirements.txt").write_text(f"{_RELEASES[trainer]}\ntorch==2.2.2\n")
        config = folder / "model" / "config.json"
        config.write_text(json.dumps({**json.loads(config.read_text()), "max_position_embeddings": 2048}))
        job = f"trl {trainer} --model_name_or_path model --dataset_name data --output_dir out".split()
        return ["--gpu", self.gpu, "--gpu-count", "1", "--requirements", "requirements.txt", "--", *job, *flags]


ATTEMPTS = (
    # Each one-GPU row of the table in https://huggingface.co/blog/4bit-transformers-bitsandbytes. NF4 and FP4 take the
    # same memory, so rows that differ only in that are one. The adapter and the mixed precision are those of
    # finetune_sft_trl.py in 3whiskeywhiskey/llm-toolkit at f74ad29, which has the options of the post's table.
    Attempt("LLaMA-7B", "8-bit, checkpointing", 512, "T4", False),
    Attempt("LLaMA-7B", "8-bit, checkpointing", 1024, "T4", True),
    Attempt("LLaMA-7B", "4-bit, bf16", 512, "T4", False),
    Attempt("LLaMA-7B", "4-bit, bf16", 1024, "T4", True),
    Attempt("LLaMA-7B", "4-bit, bf16, checkpointing", 1024, "T4", False),
    Attempt("LLaMA-13B", "8-bit, checkpointing", 512, "T4", True),
    Attempt("LLaMA-13B", "4-bit, bf16", 512, "T4", True),
    Attempt("LLaMA-13B", "4-bit, fp16", 512, "T4", True),
    Attempt("LLaMA-13B", "4-bit, fp16, checkpointing", 512, "T4", False),
    Attempt("LLaMA-13B", "4-bit, fp16, checkpointing", 1024, "T4", True),
    Attempt("LLaMA-13B", "4-bit, fp16, checkpointing, nested", 1024, "T4", False),
    # TRL's quick start, in https://github.com/huggingface/trl/issues/3168. Its rows are assumed to reach the limit.
    Attempt("Qwen2.5-0.5B", "DPO", 1024, "A100-80GB", True),
)
