"""Python scripts, rehearsed for real. None of the faults here has a rule of its own."""

import re

import pytest

from tests.support.models import GPT2, write_model
from tests.support.rehearsal import LLAMA_8B, digest, rehearse, write_job

LOAD = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

tokenizer = AutoTokenizer.from_pretrained("model")
model = AutoModelForCausalLM.from_pretrained("model")
"""
ROWS = "rows = [{'input_ids': [7] * (20 + n % 9), 'labels': [7] * (20 + n % 9)} for n in range(3000)]\n"
PADDED = """
from transformers import DataCollatorForSeq2Seq
Trainer(model, TrainingArguments("out"), train_dataset=rows, data_collator=DataCollatorForSeq2Seq(tokenizer)).train()
"""
OPT = {
    "architectures": ["OPTForCausalLM"],
    "model_type": "opt",
    "vocab_size": 50272,
    "hidden_size": 4096,
    "word_embed_proj_dim": 4096,
    "ffn_dim": 16384,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}


def run(folder, script, *launcher, config=None, **model):
    write_model(folder / "model", config, **model)
    (folder / "train.py").write_text(script)
    return rehearse(folder, *(("--", *launcher, "train.py") if launcher else ("train.py",)))


def reason(result):
    assert (result.code, result.json["verdict"], result.json["checked"]) == (2, "unknown", []), result.out
    return result.json["skipped"][0]["reason"]


def test_a_full_size_gpu_job_passes_with_no_weights_on_disk_and_changes_nothing(tmp_path):
    write_job(tmp_path, LLAMA_8B, records=12)
    (tmp_path / "final").mkdir()
    (tmp_path / "final" / "adapter_model.safetensors").write_text("a week of training")
    before = digest(tmp_path)
    result = rehearse(tmp_path, "train.py", env={"HF_HOME": str(tmp_path / "cache")})
    assert result.code == 0, result.out
    # The script evaluates on its first rows, and trains on whole chats.
    assert [finding["cause"] for finding in result.json["findings"]] == ["train-eval-overlap", "prompt-trained"]
    assert digest(tmp_path) == before
    expected = {"2 optimizer steps", "an evaluation", "a checkpoint save", "12 rows through the collator, uncut"}
    assert expected <= set(result.json["checked"])
    said = "\n".join(result.json["substitutions"])
    assert all(part in said for part in ("8,030,261,248", "flash_attention_2", "device_map", "float32", "wandb"))


def test_one_bad_id_in_3000_rows(tmp_path):
    result = run(tmp_path, LOAD + ROWS + "rows[2718]['input_ids'][11] = 999999" + PADDED)
    assert result.causes == ["token-id-out-of-range"], result.out
    finding = result.finding("token-id-out-of-range")
    assert finding["facts"].items() >= {"value": 999999, "limit": 49152, "count": 1}.items()
    assert finding["evidence"][0]["record"] == 2719


def test_a_collator_that_does_not_pad(tmp_path):
    result = run(tmp_path, LOAD + ROWS + "Trainer(model, TrainingArguments('out'), train_dataset=rows).train()")
    assert result.causes == ["ragged-batch"], result.out
    assert any("record" in evidence for evidence in result.finding("ragged-batch")["evidence"])


def test_a_wrong_lora_target(tmp_path):
    result = run(tmp_path, LOAD + "import peft\npeft.get_peft_model(model, peft.LoraConfig(target_modules=['c_attn']))")
    assert result.causes == ["lora-target-missing"], result.out


def test_an_import_that_this_release_no_longer_has(tmp_path):
    assert run(tmp_path, "from transformers import AdamW").causes == ["package-version-mismatch"]


def test_a_loop_written_by_hand_for_cuda(tmp_path):
    loop = """
torch.cuda.set_device(0)
model = model.half().to("cuda:0")
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(rows, 4, collate_fn=lambda rows: tokenizer.pad(rows, return_tensors="pt"))
total = torch.zeros(1, device="cuda")
for row in rows:
    del row["labels"]
for epoch in range(3):
    for number, batch in enumerate(loader):
        loss = model(**batch.to(0), labels=batch["input_ids"].cuda()).loss
        (loss / 4).backward()
        if number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
model.save_pretrained("final")
reloaded = AutoModelForCausalLM.from_pretrained("final")
assert torch.equal(reloaded.lm_head.weight, model.lm_head.weight)
prompt = torch.ones(1, 500, dtype=torch.long)
assert reloaded.generate(prompt, max_new_tokens=900).shape[1] > 500
"""
    result = run(tmp_path, LOAD + ROWS + loop)
    assert result.code == 0, result.out
    assert {"3,000 rows through the collator, uncut", "1 call of generate()"} <= set(result.json["checked"])
    skipped = [skip["check"] for skip in result.json["skipped"]]
    assert skipped == ["GPU memory", "CUDA kernels, half precision and the real weights"]  # it ran to its end


@pytest.mark.releases
def test_a_loop_that_cuts_its_own_batches_fails_only_for_what_it_feeds(tmp_path):
    loop = """
rows = [torch.full((3000,), 7) for _ in range(40)]
rows[33][5] = BAD
for ids in torch.utils.data.DataLoader(rows):
    model(ids[:, :16]).logits.sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.zero_grad()
"""
    healthy = run(tmp_path, LOAD + loop.replace("BAD", "7"), base=OPT, tokenizer=GPT2)
    assert (healthy.code, healthy.json["findings"]) == (0, []), healthy.out
    assert "reach 3000" in healthy.out
    (tmp_path / "train.py").write_text(LOAD + loop.replace("BAD", "60000"))
    broken = rehearse(tmp_path, "train.py")
    assert broken.causes == ["token-id-out-of-range"], broken.out
    assert broken.finding("token-id-out-of-range")["evidence"][0]["record"] == 34


def test_a_stream_of_rows_too_long_for_a_model_that_fails_before_any_guard(tmp_path):
    script = """
import torch, transformers
model = transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1))
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.full((600 if n == 90 else 20,), 7) for n in range(100))
for ids in torch.utils.data.DataLoader(Stream()):
    model(ids)
"""
    finding = run(tmp_path, script).finding("position-out-of-range")
    assert (finding["facts"]["value"], finding["facts"]["limit"], finding["evidence"][0]["record"]) == (600, 512, 91)


def test_a_script_that_catches_the_failure_of_its_training_is_no_pass(tmp_path):
    script = """
model(torch.ones(1, 2, dtype=torch.long))
try:
    Trainer(model, TrainingArguments("out"), train_dataset=rows).train()
except Exception:
    pass
"""
    assert "the script caught it" in reason(run(tmp_path, LOAD + ROWS + script))


def test_parsing_the_miniatures_answer_is_not_the_users_error(tmp_path):
    script = "tokenizer.decode(model.generate(torch.ones(1, 5, dtype=torch.long))[0]).split('Answer:')[1]"
    assert "what the real model generates" in reason(run(tmp_path, LOAD + script))


@pytest.mark.parametrize(
    "error", ["Only one class present in y_true. ROC AUC score is not defined", "y_true contains only one label (0)"]
)
def test_a_metric_that_is_undefined_on_a_few_rows_is_not_the_users_error(tmp_path, error):
    script = f"model(torch.ones(1, 5, dtype=torch.long))\nraise ValueError({error!r})"
    assert "the real model's results" in reason(run(tmp_path, LOAD + script))


def test_a_position_that_the_rehearsal_cut_off_is_not_the_users_error(tmp_path):
    loop = """
for ids in torch.utils.data.DataLoader([torch.full((500,), 7)]):
    model(ids).logits[..., 0].gather(1, torch.tensor([[499]]))
"""
    assert run(tmp_path, LOAD + loop).json["verdict"] == "pass"  # on the second run, uncut
    too_long = loop.replace("500", "3000").replace("499", "2999")
    assert "a length that the rehearsal cut" in reason(run(tmp_path, LOAD + too_long))


def test_a_prediction_that_the_rehearsal_left_out_is_not_the_users_error(tmp_path):
    script = "import torch\n[torch.nn.Linear(1, 1)(x) for x in torch.utils.data.DataLoader(torch.ones(9, 1))][8]"
    assert "a length that the rehearsal cut" in reason(run(tmp_path, script))


@pytest.mark.releases
def test_the_deepspeed_launcher(tmp_path):
    script = """
import sys, torch, deepspeed
assert sys.argv[1] in ("--local_rank=0", "--local_rank=1")
model = torch.nn.Linear(4, 4)
config = {"train_batch_size": 32, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
while True:
    engine.backward(engine(torch.ones(4, 4)).sum())
    engine.step()
"""
    result = run(tmp_path, script, "deepspeed", "--num_gpus", "8")
    assert "DeepSpeed ran with a world size of 2" in result.json["checked"], result.out


@pytest.mark.releases
def test_a_rank_that_never_arrives(tmp_path):
    script = """
import time, torch.distributed as dist
dist.init_process_group("nccl")
time.sleep(900) if dist.get_rank() else dist.barrier()
"""
    assert run(tmp_path, script, "torchrun", "--nproc_per_node", "8").causes == ["collective-timeout"]


def test_dividing_by_the_number_of_gpus_is_not_the_users_error(tmp_path):
    assert "needs a GPU" in reason(run(tmp_path, "import torch\ncount = torch.cuda.device_count()\n64 // count"))


def test_a_later_prompt_whose_answer_would_pass_the_position_table(tmp_path):
    loop = "for n in (10, 1025, 1030):\n    model.generate(torch.ones(1, n, dtype=torch.long), max_new_tokens=1024)"
    result = run(tmp_path, LOAD + loop, base=OPT, tokenizer=GPT2)
    facts = result.finding("position-out-of-range")["facts"]
    assert facts == {"value": 2054, "limit": 2048, "prompt": 1030, "new_tokens": 1024}


def test_a_width_written_into_the_script_is_not_the_users_error(tmp_path):
    head = "torch.nn.Linear(4096, 2)(model.model(torch.ones(1, 5, dtype=torch.long))[0])"
    assert "widths" in reason(run(tmp_path, LOAD + head, base=OPT, tokenizer=GPT2))


def test_ranks_that_never_meet_are_no_pass(tmp_path):
    script = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
    assert "world size of 1" in reason(run(tmp_path, script, "torchrun", "--nproc_per_node", "8"))


@pytest.mark.releases
def test_a_gather_of_logits_is_scaled_to_the_real_launch(tmp_path):
    trainer = """
class Logging(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        outputs = model(**inputs)
        self.accelerator.gather(outputs.logits.detach())
        return outputs.loss

rows = [{"input_ids": [7] * n, "labels": [7] * n} for n in range(4000, 4016)]
Logging(model, TrainingArguments("out", per_device_train_batch_size=1), train_dataset=rows).train()
"""
    launcher = ["torchrun", "--nnodes", "12", "--nproc_per_node", "8", "--master_addr", "node-0"]
    result = run(tmp_path, LOAD + trainer, *launcher)
    assert result.causes == ["full-logits-gather"], result.out
    facts = result.finding("full-logits-gather")["facts"]
    assert (facts["world_size"], facts["bytes"]) == (96, 96 * 4015 * 49152 * 4)
    assert facts["shapes"]["0"] != facts["shapes"]["1"]


@pytest.mark.releases
def test_bitsandbytes_really_runs(tmp_path):
    quantized = """
import peft
from transformers import BitsAndBytesConfig
settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
model = AutoModelForCausalLM.from_pretrained("model", quantization_config=settings, device_map="auto")
assert type(model.model.layers[31].mlp.up_proj).__name__ == "Linear4bit"
model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(target_modules="all-linear"))
"""
    script = LOAD + quantized + ROWS + PADDED.replace('"out"', '"out", optim="paged_adamw_8bit", bf16=True')
    result = run(tmp_path, script, config=LLAMA_8B)
    assert result.code == 0, result.out


def test_rows_that_time_did_not_reach_make_the_verdict_partial(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(LOAD + ROWS + PADDED)
    result = rehearse(tmp_path, "--data-seconds", "0.001", "train.py")
    assert (result.code, result.json["verdict"], result.json["unexamined"]) == (4, "partial", ["rows"]), result.out
    assert re.fullmatch(r"dryfit rehearse .*--data-seconds \d+ train\.py", result.json["next_command"])
