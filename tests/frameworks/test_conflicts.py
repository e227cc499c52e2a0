"""Options that a framework refuses together. Without the last of them, each job is healthy."""

import json

import pytest

from tests.support.cli import check
from tests.support.packages import write_requirements

AXOLOTL = {"base_model": "org/model", "datasets": [{"path": "org/data", "type": "alpaca"}], "micro_batch_size": 2}
TRL = "--model_name_or_path org/model --dataset_name org/data --output_dir out"
FSDP = "accelerate launch --num_processes 2 --use_fsdp --fsdp_activation_checkpointing true -m trl.scripts.sft"


def conflicts(result):
    return [finding["message"] for finding in result.json["findings"] if finding["cause"] == "incompatible-options"]


@pytest.mark.parametrize(
    ("healthy", "added"),
    [
        ({"save_steps": 5}, {"saves_per_epoch": 1}),
        ({"val_set_size": 0.1, "eval_steps": 5}, {"evals_per_epoch": 1}),
        ({"test_datasets": AXOLOTL["datasets"]}, {"val_set_size": 0.1}),
        ({"pretraining_dataset": "org/text", "max_steps": 5}, {"val_set_size": 0.1}),
        ({"streaming": True, "max_steps": 5}, {"val_set_size": 0.1}),
        ({"deepspeed": "zero.json"}, {"fsdp": ["full_shard"]}),
        ({"rl": "dpo"}, {"sample_packing": True}),
        ({"adapter": "lora", "load_in_4bit": True}, {"load_in_8bit": True}),
        ({"max_memory": {"0": "20GiB"}}, {"gpu_memory_limit": "20GiB"}),
        ({"lr_groups": [{"name": "a", "modules": ["b"], "lr": 0.1}]}, {"loraplus_lr_ratio": 2}),
        ({}, {"load_in_4bit": True}),
        ({}, {"pretraining_dataset": "org/text"}),
        ({}, {"streaming": True}),
        ({}, {"activation_offloading": True}),
        ({}, {"peft_layers_pattern": "layers"}),
        ({"sample_packing": True}, {"context_parallel_size": 2}),
        ({"rl": "kto", "remove_unused_columns": False}, {"remove_unused_columns": True}),
    ],
    ids=lambda keys: "+".join(keys),
)
def test_axolotl(tmp_path, healthy, added):
    (tmp_path / "zero.json").write_text('{"zero_optimization": {"stage": 2}}')
    for keys, count in ((healthy, 0), ({**healthy, **added}, 1)):
        (tmp_path / "job.yaml").write_text(json.dumps({**AXOLOTL, **keys}))
        assert len(conflicts(check("--", "axolotl", "train", "job.yaml", cwd=tmp_path))) == count


@pytest.mark.parametrize(
    ("healthy", "added", "words"),
    [
        (f"trl sft {TRL}", "--dataloader_prefetch_factor 2", "prefetch"),
        (f"{FSDP} {TRL} --gradient_checkpointing false", "--gradient_checkpointing true", "FSDP"),
        (f"trl dpo {TRL} --sync_ref_model true", "--precompute_ref_log_probs true", "sync_ref_model"),
        (f"trl sft {TRL} --max_length 512", "--padding_free true", "padding-free"),
    ],
    ids=["prefetch", "fsdp", "reference", "padding"],
)
def test_trl(tmp_path, healthy, added, words):
    options = ["--requirements", write_requirements(tmp_path, "trl==1.9.2"), "--"]
    assert conflicts(check(*options, *healthy.split(), cwd=tmp_path)) == []
    (message,) = conflicts(check(*options, *f"{healthy} {added}".split(), cwd=tmp_path))
    assert words in message
