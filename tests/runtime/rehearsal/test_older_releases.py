"""Scripts of 2023, on releases of that time, which expect a GPU in more places."""

import json

import pytest

from tests.support.models import write_model
from tests.support.observed import observing
from tests.support.rehearsal import rehearse

pytestmark = pytest.mark.releases

SCRIPT = """
import peft, torch, transformers

rows = [{{"input_ids": torch.arange(n, n + 12), "labels": torch.arange(n, n + 12)}} for n in range(10, 74)]
arguments = transformers.TrainingArguments("out", bf16=True, {arguments})
dtype = torch.bfloat16 if arguments.bf16 else torch.float32
model = transformers.AutoModelForCausalLM.from_pretrained("model", torch_dtype=dtype, {loading})
if hasattr(model.config, "quantization_config"):
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
transformers.Trainer(model, arguments, train_dataset=rows).train()
"""


def run(folder, *launcher, arguments="", loading=""):
    write_model(folder / "model", tokenizer=None)
    (folder / "train.py").write_text(SCRIPT.format(arguments=arguments, loading=loading))
    with observing() as seen:
        result = rehearse(folder, "--", *launcher, "train.py", environment="transformers-4.37")
    assert result.json["findings"] == [], result.out
    assert "2 optimizer steps" in result.json["checked"], result.out
    return seen.job, result.json["checked"]


def test_a_flag_for_quantization_and_a_dtype_that_follows_the_arguments(tmp_path):
    job, _ = run(tmp_path, "python", loading="load_in_4bit=True")
    assert (job.model.quantization_bits.value, job.model.dtype.value) == (4, "bfloat16")


def test_zero_3(tmp_path):
    config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}, "train_batch_size": "auto"}
    (tmp_path / "zero.json").write_text(json.dumps({**config, "train_micro_batch_size_per_gpu": "auto"}))
    job, checked = run(tmp_path, "torchrun", "--nproc_per_node", "4", arguments='deepspeed="zero.json"')
    assert "DeepSpeed ran with a world size of 2" in checked
    assert job.parallel.stage.value == 3


def test_checkpointing_under_an_adapter_when_the_miniature_cannot_be_quantized(tmp_path):
    write_model(tmp_path / "model", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, tokenizer=None)
    script = SCRIPT.format(arguments="gradient_checkpointing=True", loading="")
    script = script.replace(
        'hasattr(model.config, "quantization_config")', "peft.prepare_model_for_kbit_training(model)"
    )
    (tmp_path / "train.py").write_text(script)
    result = rehearse(tmp_path, "train.py", environment="transformers-4.37")
    assert "2 optimizer steps" in result.json["checked"], result.out


@pytest.mark.parametrize(("every", "saves"), [(8, True), (200, False)])
def test_a_save_is_tried_only_if_the_real_steps_reach_one(tmp_path, every, saves):
    _, checked = run(tmp_path, "python", arguments=f"save_steps={every}, per_device_train_batch_size=16")
    assert ("a checkpoint save" in checked) == saves


def test_a_warm_up_of_deepspeeds_own_that_starts_with_two_steps_at_zero(tmp_path):
    warm_up = {"type": "WarmupLR", "params": {"warmup_min_lr": 0, "warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    config = {"zero_optimization": {"stage": 2}, "bf16": {"enabled": "auto"}, "scheduler": warm_up}
    config |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "train_micro_batch_size_per_gpu": "auto"}
    (tmp_path / "zero.json").write_text(json.dumps(config))
    run(tmp_path, "torchrun", "--nproc_per_node", "2", arguments='deepspeed="zero.json", warmup_steps=3')


def test_a_stream_that_the_first_rank_hands_out(tmp_path):
    write_model(tmp_path / "model", tokenizer=None)
    stream = "type('Rows', (torch.utils.data.IterableDataset,), {'__iter__': lambda _: iter(rows)})()"
    script = SCRIPT.format(arguments="max_steps=8", loading="").replace("=rows", f"={stream}")
    (tmp_path / "train.py").write_text(script)
    result = rehearse(tmp_path, "--", "torchrun", "--nproc_per_node", "2", "train.py", environment="transformers-4.37")
    assert [each for each in result.json["checked"] if "rows through" in each] == [
        "64 rows through the collator, uncut"
    ]
    assert "the rest of the dataset" not in [each["check"] for each in result.json["skipped"]], result.out
