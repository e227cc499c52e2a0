"""Whole checks of model types that differ from Llama in how they are stored or loaded."""

import pytest

from dryfit.readers.model.architecture import describe
from tests.support import cli
from tests.support.configs import CONFIGS, OWN_CODE, WITH_TOWER
from tests.support.models import write_jsonl, write_model

SCRIPT = """\
import torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Mxfp4Config, Trainer, TrainingArguments
model = AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True, {loading})
model = get_peft_model(model, LoraConfig(r=8, target_modules={targets!r}))
data = load_dataset("json", data_files="train.jsonl", split="train")
Trainer(model, TrainingArguments("out", per_device_train_batch_size=1, bf16=True), train_dataset=data).train()
"""
CURRENT, OLD = "transformers==5.27.1\npeft==0.22.0\n", "transformers==4.57.6\npeft==0.17.1\n"
AUTO_MAP = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
OSS = CONFIGS["gpt_oss"]
MXFP4 = {**OSS, "quantization_config": {"quant_method": "mxfp4"}}


def check(folder, config, targets="all-linear", loading="torch_dtype=torch.bfloat16", packages=CURRENT, weights=None):
    write_model(folder / "model", tokenizer=None, base=config, weights=weights)
    write_jsonl(folder / "train.jsonl", [{"input_ids": [n] * 100, "labels": [n] * 100} for n in range(5, 45)])
    (folder / "train.py").write_text(SCRIPT.format(loading=loading, targets=targets))
    (folder / "requirements.txt").write_text(packages)
    return cli.check("--requirements", "requirements.txt", "--", "python", "train.py", cwd=folder).json


def about_the_model(report):
    causes = ("lora-target-missing", "weights-not-loaded", "checkpoint-shape-mismatch")
    return [finding["message"] for finding in report["findings"] if finding["cause"] in causes]


def reason(report):
    return next(skip["reason"] for skip in report["skipped"] if skip["check"] == "GPU memory")


@pytest.mark.parametrize(
    ("config", "targets"),
    [
        (CONFIGS["bloom"], None),
        (CONFIGS["falcon"], ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]),
        (CONFIGS["gptj"], None),
        (CONFIGS["codegen"], None),
        (CONFIGS["cohere"], ["q_proj", "v_proj"]),
        (CONFIGS["ministral"], "all-linear"),
        (CONFIGS["glm4_moe"], ["q_proj", "gate_proj", "up_proj", "down_proj"]),
        (OSS, ["q_proj", "gate_proj"]),
        (WITH_TOWER["qwen3_vl_moe"], ["q_proj", "gate_proj"]),
        (WITH_TOWER["llava"], ["linear_1", "linear_2"]),
        ({**WITH_TOWER["llava"], "text_config": CONFIGS["phi3"]}, ["q_proj", "v_proj"]),
        (WITH_TOWER["mistral3"], r".*language_model.*\.(q_proj|v_proj)"),
        (OWN_CODE["chatglm3-6b"] | AUTO_MAP, None),
        (OWN_CODE["Qwen-72B"] | AUTO_MAP, ["c_attn", "c_proj", "w1", "w2"]),
        (OWN_CODE["internlm2-7b"] | AUTO_MAP, ["wqkv", "wo"]),
        (OWN_CODE["MiniCPM-2B"] | AUTO_MAP, ["q_proj", "v_proj"]),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_a_lora_job_gets_a_figure_and_no_finding(tmp_path, config, targets):
    report = check(tmp_path, config, targets, weights=describe(config).tensors())
    assert about_the_model(report) == []
    assert report["memory"]["parts"]["weights"] == pytest.approx(2 * describe(config).parameters, rel=0.04)


@pytest.mark.parametrize("packages", [CURRENT, OLD])
def test_mxfp4_is_modelled_where_the_job_dequantizes(tmp_path, packages):
    packed = {f"model.layers.0.mlp.experts.gate_up_proj_{part}": (32, 5760, 90) for part in ("blocks", "scales")}
    stored = describe(OSS).tensors() | packed
    report = check(
        tmp_path, MXFP4, loading="quantization_config=Mxfp4Config(dequantize=True)", packages=packages, weights=stored
    )
    assert about_the_model(report) == []
    assert report["memory"]["parts"] == check(tmp_path, OSS, packages=packages)["memory"]["parts"]
    assert "dequantize=True" in reason(check(tmp_path, MXFP4, packages=packages + "kernels==0.10.0\n"))


def test_bitsandbytes_leaves_stacked_experts_whole(tmp_path):
    loading = "torch_dtype=torch.bfloat16, quantization_config=BitsAndBytesConfig(load_in_4bit=True)"
    report = check(tmp_path, OSS, loading=loading, packages=OLD)
    assert report["memory"]["parts"]["weights"] > 1.9 * describe(OSS).parameters
    converted = {**OSS, "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    assert "replaces the model's experts" in reason(check(tmp_path, converted))


def test_earlier_code_of_falcon_gets_no_figure(tmp_path):
    assert "and later build it" in reason(check(tmp_path, CONFIGS["falcon"], packages=OLD))
    assert "and later build it" in reason(check(tmp_path, CONFIGS["falcon"] | AUTO_MAP))


def test_a_layer_that_predicts_further_tokens_is_no_mismatch(tmp_path):
    config = {**CONFIGS["glm4_moe"], "num_hidden_layers": 2, "n_routed_experts": 8, "num_nextn_predict_layers": 1}
    stored = describe({**config, "num_hidden_layers": 3}).tensors() | {"model.layers.2.eh_proj.weight": (4096, 8192)}
    assert about_the_model(check(tmp_path, config, weights=stored)) == []
