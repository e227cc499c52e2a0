"""Configs and commands as `Job`s, and the rules that no real run is needed for."""

import json

import pytest
from PIL import Image

from dryfit.commands.loading.load import load
from dryfit.core.options import Options
from tests.support import cli, envs
from tests.support.fixing import PINNED, fix
from tests.support.llamafactory import ALPACA, SFT, write_job
from tests.support.models import write_model

CLI = "llamafactory-cli train train.yaml"
FLAGS = " ".join(f"--{name} {value}" for name, value in SFT.items())


def job_of(folder, command=CLI):
    return load(command, Options(cwd=folder, requirements=folder / "requirements.txt")).jobs[0].context.job


def check(folder, command=CLI):
    return cli.check("-", "--requirements", "requirements.txt", cwd=folder, stdin=command)


@pytest.mark.parametrize(
    ("command", "task", "world"),
    [
        ("train.yaml", "sft", None),
        ("train.json", "sft", None),
        (f"CUDA_VISIBLE_DEVICES=0,1,2 {CLI}", "sft", 3),
        (f"CUDA_VISIBLE_DEVICES=0 NPROC_PER_NODE=2 {CLI}", "sft", 1),
        (f"FORCE_TORCHRUN=1 NNODES=2 NPROC_PER_NODE=4 {CLI} stage=pt", "pretrain", 8),
        (f"CUDA_VISIBLE_DEVICES=0 lmf train {FLAGS}", "sft", 1),
        ("torchrun --nproc_per_node 2 src/train.py train.yaml", "sft", 2),
        (f"deepspeed --num_gpus 4 src/train.py {FLAGS}", "sft", 4),
        ("llamafactory-cli export train.yaml", "export", None),
        ("USE_V1=1 llamafactory-cli sft train.yaml", "other", None),
    ],
)
def test_every_way_of_starting_it(tmp_path, command, task, world):
    write_job(tmp_path)
    (tmp_path / "train.json").write_text(json.dumps(SFT))
    job = job_of(tmp_path, command)
    assert (job.framework, job.task, job.parallel.world_size) == ("llama-factory", task, world)


def test_another_projects_train_py_is_not_taken_for_it(tmp_path):
    write_job(tmp_path)
    (tmp_path / "train.py").write_text("print('mine')\n")
    assert check(tmp_path, f"python train.py {FLAGS}").json["job"]["framework"] != "llama-factory"


def test_a_healthy_job_has_no_findings(tmp_path):
    write_job(tmp_path, bf16=True, learning_rate=1e-4, overwrite_output_dir=True, val_size=0.1, eval_strategy="steps")
    result = check(tmp_path, f"CUDA_VISIBLE_DEVICES=0,1 {CLI}")
    assert (result.json["verdict"], result.json["findings"]) == ("pass", [])


@pytest.mark.parametrize(
    ("version", "options", "expected"),
    [
        ("0.9.5", {"bf16": True}, ("auto", True, False)),
        ("0.9.3", {"bf16": True}, ("bfloat16", True, False)),
        ("0.9.5", {"finetuning_type": "full", "pure_bf16": True, "stage": "kto"}, ("auto", False, True)),
        ("0.9.5", {"finetuning_type": "full", "stage": "dpo", "pref_loss": "simpo"}, ("auto", True, False)),
    ],
)
def test_the_job_holds_what_each_release_computes(tmp_path, version, options, expected):
    write_job(tmp_path, versions=[f"llamafactory=={version}"], **options)
    job = job_of(tmp_path)
    assert (job.model.dtype.value, job.training.upcasts_trained, job.training.reference_model) == expected
    assert job.training.checkpointing.value


ONE = f"CUDA_VISIBLE_DEVICES=0 {CLI}"
ZERO3 = {"deepspeed": "zero3.json"}


@pytest.mark.parametrize(
    ("command", "options", "causes"),
    [
        (ONE, ZERO3, ["env-var-missing"]),
        (f"FORCE_TORCHRUN=1 {ONE}", ZERO3, []),
        (CLI, {**ZERO3, "pure_bf16": True}, ["incompatible-options"]),
        ("CUDA_VISIBLE_DEVICES=0,1 python src/train.py train.yaml", {}, ["gpu-assignment"]),
        ("CUDA_VISIBLE_DEVICES=0 python src/train.py train.yaml", {}, []),
        (CLI, {"do_train": None}, ["nothing-trained"]),
        (CLI, {"dataset": None}, ["dataset-not-found"]),
        (CLI, {"template": "llama3"}, ["template-mismatch", "token-id-out-of-range"]),
        (CLI, {"template": "llama3", "resize_vocab": True}, []),
        (CLI, {"add_special_tokens": "<a>,<b>"}, []),
        (CLI, {"add_special_tokens": "<a>", "additional_target": "norm"}, ["new-tokens-frozen"]),
        (CLI, {"lora_target": "q_proj, W_pack"}, []),
        (CLI, {"lora_target": "W_pack"}, ["lora-target-missing"]),
        (CLI, {"cutoff_len": 8}, ["answer-truncated"]),
        (f"{CLI} cutoff_len=512", {"cutoff_len": 8}, []),
        (f"ALLOW_EXTRA_ARGS=1 {CLI}", {"mine": 1}, []),
        (CLI, {"stage": "kto"}, ["dataset-schema"]),
    ],
)
def test_each_fault_beside_a_healthy_twin(tmp_path, command, options, causes):
    write_job(tmp_path, **options)
    (tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    assert check(tmp_path, command).causes == causes


def test_its_own_version_checks(tmp_path):
    write_job(tmp_path, versions=["llamafactory==0.9.3", "transformers==4.52.0"])
    assert check(tmp_path).finding("package-version-mismatch")["facts"]["package"] == "transformers"
    assert check(tmp_path, f"DISABLE_VERSION_CHECK=1 {CLI}").causes == []


def test_its_orpo_does_not_use_trls_trainer(tmp_path):
    pairs = [{**record, "worse": "No."} for record in ALPACA]
    entry = {"ranking": True, "columns": {"prompt": "instruction", "chosen": "output", "rejected": "worse"}}
    write_job(tmp_path, pairs, entry, ["trl==0.16.1"], stage="dpo", pref_loss="orpo")
    assert check(tmp_path, f"CUDA_VISIBLE_DEVICES=0,1 {CLI}").causes == []


def conversation(*turns, **others):
    return {"conversations": [{"from": role, "value": text} for role, text in turns], **others}


def test_roles_out_of_order_are_counted_and_placed(tmp_path):
    good, swapped = conversation(("human", "q"), ("gpt", "a")), conversation(("gpt", "a"), ("human", "q"))
    write_job(tmp_path, [good, good, swapped, good], {"formatting": "sharegpt"})
    finding = check(tmp_path).finding("dataset-schema")
    assert (finding["severity"], finding["facts"]["count"]) == ("warning", 1)
    assert 3 in [place.get("record") for place in finding["evidence"]]


@pytest.mark.parametrize(
    ("text", "image", "causes"),
    [
        ("<image>What is it?", "cat.png", []),
        ("What is it?", "cat.png", ["media-token-mismatch"]),
        ("<image>What is it?", "dog.png", ["dataset-not-found"]),
        ("<image>What is it?", "/on/the/cluster/dog.png", []),
    ],
)
def test_placeholders_match_the_media_files(tmp_path, text, image, causes):
    entry = {"formatting": "sharegpt", "columns": {"messages": "conversations", "images": "images"}}
    write_job(tmp_path, [conversation(("human", text), ("gpt", "A cat."), images=[image])], entry, template="qwen2_vl")
    Image.new("L", (9, 9)).save(tmp_path / "data" / "cat.png")
    assert check(tmp_path).causes == causes


def test_0_9_5_cannot_open_a_json_config(tmp_path):
    write_job(tmp_path)
    (tmp_path / "train.json").write_text(json.dumps(SFT))
    assert cli.check("train.json", "--python", envs.python("llamafactory"), cwd=tmp_path).causes == ["config-invalid"]


def test_a_foreign_template_comes_before_the_frozen_tokens_that_it_adds(tmp_path):
    write_job(tmp_path, template="llama3")
    write_model(tmp_path / "tiny", {"vocab_size": 49280})  # with spare rows, as Qwen has
    assert check(tmp_path).causes == ["template-mismatch", "new-tokens-frozen"]
    fix(tmp_path, *PINNED, "train.yaml")
    assert "llama3" not in (tmp_path / "fixed" / "train.yaml").read_text()


def test_a_template_that_no_release_has_is_a_warning_without_a_version(tmp_path):
    write_job(tmp_path, versions=(), template="qwen2.5")
    finding = check(tmp_path).finding("unknown-flag")
    assert (finding["severity"], finding["facts"]["value"]) == ("warning", "qwen2.5")


@pytest.mark.parametrize("template", ["llama3", "gemma", "mistral", "glm4", "phi", "deepseek3", "alpaca", "default"])
def test_another_familys_template_is_the_first_finding_and_the_right_one_is_named(tmp_path, template):
    write_job(tmp_path, template=template)
    first = check(tmp_path).json["findings"][0]
    assert (first["cause"], first["facts"]["suggestion"]) == ("template-mismatch", "smollm2")


def test_a_base_model_may_take_the_default_template(tmp_path):
    write_job(tmp_path, template="default", model_name_or_path="tiny-base")
    write_model(tmp_path / "tiny-base")
    assert check(tmp_path).causes == []


def test_train_on_prompt_is_a_note(tmp_path):
    write_job(tmp_path, train_on_prompt=True)
    assert [(f["cause"], f["severity"]) for f in check(tmp_path).json["findings"]] == [("prompt-trained", "note")]


@pytest.mark.parametrize(("columns", "causes"), [({}, ["content-dropped"]), ({"system": "system"}, [])])
def test_a_system_column_that_dataset_info_does_not_name_is_dropped(tmp_path, columns, causes):
    records = [{"instruction": "Why?", "input": "", "output": "So.", "system": "Answer in one short sentence."}]
    write_job(tmp_path, records, {"columns": {"prompt": "instruction", "response": "output", **columns}})
    findings = check(tmp_path).json["findings"]
    assert [(each["cause"], each["severity"]) for each in findings] == [(cause, "warning") for cause in causes]


@pytest.mark.parametrize(("precision", "size"), [("bf16", 4), ("pure_bf16", 2)])
def test_full_fine_tuning_keeps_float32_weights_unless_it_is_pure(tmp_path, precision, size):
    write_job(tmp_path, versions=["llamafactory==0.9.5"], finetuning_type="full", **{precision: True})
    write_model(tmp_path / SFT["model_name_or_path"], {"torch_dtype": "bfloat16"})
    parameters = load(CLI, Options(cwd=tmp_path)).jobs[0].context.model.architecture.parameters
    assert check(tmp_path, f"CUDA_VISIBLE_DEVICES=0 {CLI}").json["memory"]["parts"]["weights"] == size * parameters
