"""Makes each mistake with the real libraries, and prints the tracebacks as JSON. Runs in the `trl` environment."""

import json
import os
import sys
import traceback
from pathlib import Path

import datasets
import peft
import safetensors.torch
import torch
import transformers as hf
import trl

SIZES = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
tokenizer = hf.AutoTokenizer.from_pretrained(sys.argv[1])
llama = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES))
gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_positions=128, n_embd=8, n_layer=1, n_head=2))
bert = hf.BertForSequenceClassification(hf.BertConfig(**SIZES))


def ids(*values):
    return torch.tensor([values])


def file(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def saved(folder, change):
    llama.save_pretrained(folder)
    path = Path(folder, "model.safetensors")
    changed = change(path)
    path.write_bytes(changed) if isinstance(changed, bytes) else safetensors.torch.save_file(changed, path)
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def resized(shape):
    return lambda path: {name: torch.zeros(shape) for name in safetensors.torch.load_file(path)}


def load(*rows):
    return datasets.load_dataset(
        "json", data_files=file(f"{abs(hash(rows))}.jsonl", "\n".join(rows)), cache_dir="cache"
    )


def sft(rows, **options):
    data = datasets.Dataset.from_list(rows)
    arguments = trl.SFTConfig("out", use_cpu=True, bf16=False, report_to="none", **options)
    trl.SFTTrainer(llama, arguments, train_dataset=data, processing_class=tokenizer).train()


def without(name, call):
    bare = hf.AutoTokenizer.from_pretrained(sys.argv[1])
    setattr(bare, name, None)
    call(bare)


def parse(*words):
    hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses(["--use_cpu", *words])


def frozen():
    model = hf.LlamaForCausalLM(llama.config).requires_grad_(False)
    model(ids(1, 2), labels=ids(1, 2)).loss.backward()


def diverged():
    model = hf.LlamaForCausalLM(llama.config)
    model.lm_head.weight.data.fill_(float("nan"))
    model.generate(ids(1), do_sample=True, max_new_tokens=1)


USER = [{"role": "user", "content": "hi"}]
FAULTS = {
    "token-id-out-of-range": [lambda: llama(ids(50)), lambda: gpt2(ids(50)), lambda: tokenizer.decode([-100])],
    "position-out-of-range": [lambda: gpt2(ids(*[1] * 129)), lambda: bert(ids(*[1] * 600))],
    "label-out-of-range": [lambda: bert(ids(1), labels=torch.tensor([2])), lambda: llama(ids(1, 2), labels=ids(1, -1))],
    "prompt-too-long": [lambda: llama.generate(ids(1, 2, 3), max_length=2)],
    "pad-token-missing": [
        lambda: without("pad_token", lambda bare: bare(["a", "b c"], padding=True)),
        lambda: hf.LlamaForSequenceClassification(llama.config)(torch.ones(2, 2).long()),
    ],
    "chat-template-error": [
        lambda: without("chat_template", lambda bare: bare.apply_chat_template(USER)),
        lambda: tokenizer.apply_chat_template([{"role": "user", "content": [{"type": "text"}]}]),
        lambda: tokenizer.apply_chat_template(USER, chat_template="{{ raise_exception('no') }}"),
    ],
    "dataset-not-found": [
        lambda: datasets.load_dataset("json", data_files="absent.jsonl"),
        lambda: datasets.load_dataset("./data/absent"),
        lambda: datasets.load_from_disk("absent"),
    ],
    "dataset-schema": [
        lambda: sft([{"body": "a"}]),
        lambda: sft([{"text": None}]),
        lambda: load('{"a": 1}')["train"].remove_columns("b"),
        lambda: datasets.Dataset.from_list([{"a": 1}, {"a": [1]}]),
    ],
    "dataset-corrupt": [
        lambda: load('{"a": 1}', '{"a": '),
        lambda: datasets.load_dataset("parquet", data_files=file("a.parquet", "not parquet at all"), cache_dir="cache"),
    ],
    "dataset-empty": [lambda: load(""), lambda: sft([]), lambda: torch.utils.data.DataLoader([], shuffle=True)],
    "ragged-batch": [
        lambda: tokenizer(["a", "b c d"], return_tensors="pt"),
        lambda: torch.utils.data.default_collate([torch.ones(1), torch.ones(2)]),
        lambda: hf.default_data_collator([{"input_ids": [1]}, {"input_ids": [1, 2]}]),
    ],
    "model-not-found": [
        lambda: hf.AutoModel.from_pretrained("./models/absent"),
        lambda: hf.AutoModel.from_pretrained("nobody/absent"),
        lambda: hf.AutoModel.from_pretrained(Path(file("bare/config.json", llama.config.to_json_string())).parent),
        lambda: peft.PeftModel.from_pretrained(llama, "bare"),
        lambda: torch.load("absent.pth"),
    ],
    "model-unsupported": [
        lambda: hf.AutoModel.from_pretrained(Path(file("new/config.json", '{"model_type": "future"}')).parent),
        lambda: hf.AutoModelForCausalLM.from_config(hf.T5Config()),
    ],
    "checkpoint-shape-mismatch": [
        lambda: saved("wide", resized((3, 3))),
        lambda: llama.load_state_dict({"x": torch.ones(1)}),
    ],
    "checkpoint-empty-shards": [
        lambda: llama.load_state_dict({name: torch.zeros(0) for name in llama.state_dict()}),
        lambda: torch.embedding(torch.zeros(0), ids(0)),
    ],
    "checkpoint-corrupt": [
        lambda: saved("cut", lambda path: path.read_bytes()[:-9]),
        lambda: saved("pointer", lambda _: b"version https://git-lfs.github.com/spec/v1\n"),
        lambda: torch.load(file("pointer.bin", "version https://git-lfs.github.com/spec/v1\n")),
        lambda: torch.load(file("empty.bin", "")),
    ],
    "lora-target-missing": [
        lambda: peft.get_peft_model(llama, peft.LoraConfig(target_modules=["c_attn"])),
        lambda: peft.get_peft_model(llama, peft.LoraConfig(target_modules=["mlp"])),
    ],
    "no-trainable-path": [frozen, lambda: torch.optim.AdamW([])],
    "shape-mismatch": [lambda: llama(ids(1, 2, 3), labels=ids(1, 2)), lambda: llama.lm_head(torch.ones(2, 3))],
    "dtype-mismatch": [lambda: llama.lm_head(torch.ones(2, 8).half()), lambda: llama(torch.ones(1, 2))],
    "device-mismatch": [
        lambda: torch.ones(1, device="meta").cpu(),
        lambda: torch.ones(2, device="meta") + torch.ones(2),
    ],
    "invalid-probabilities": [diverged],
    "host-out-of-memory": [lambda: torch.empty(1 << 50)],
    "heads-not-divisible": [lambda: hf.BertModel(hf.BertConfig(**{**SIZES, "num_attention_heads": 3}))],
    "batch-size-arithmetic": [lambda: trl.GRPOConfig("out", use_cpu=True, bf16=False, num_generations=7)],
    "unknown-flag": [lambda: parse("--lora_rank", "8"), lambda: hf.TrainingArguments(lr_scheduler_type="cos")],
    "incompatible-options": [
        lambda: parse("--load_best_model_at_end", "--eval_strategy", "epoch"),
        lambda: parse("--fp16", "--bf16"),
        lambda: sft([{"text": "a"}], eval_strategy="epoch"),
    ],
    "env-var-missing": [lambda: os.environ["RWKV_JIT_ON"], lambda: torch.distributed.init_process_group("gloo")],
    "package-missing": [lambda: __import__("flash_attn"), lambda: llama.set_attn_implementation("flash_attention_2")],
    "package-version-mismatch": [
        lambda: hf.TrainingArguments(evaluation_strategy="no"),
        lambda: __import__("transformers.deepspeed"),
        lambda: hf.AdamW,
    ],
    "unknown": [lambda: 1 / 0, lambda: None.shape, lambda: [][0], lambda: {}["alpha"], lambda: int("x")],
}

logs = []
for cause, faults in FAULTS.items():
    for fault in faults:
        try:
            fault()
            logs.append((cause, "it raised nothing"))
        except Exception:
            logs.append((cause, traceback.format_exc()))
Path("logs.json").write_text(json.dumps(logs))
