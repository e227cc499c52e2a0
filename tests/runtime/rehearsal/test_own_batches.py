"""Batches and tokenizers that a script shapes in its own way."""

import json

import pytest

from tests.support.models import write_jsonl, write_model
from tests.support.observed import observing
from tests.support.rehearsal import rehearse

pytestmark = pytest.mark.releases

LOOP = """
import json, torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.pad_token = "<|endoftext|>"
{prepare}

def encode(number, answer="It is {{}}, as anyone can count. "):
    asked = [{{"role": "user", "content": f"What follows {{number}}?"}}]
    prompt = tokenizer(tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True))["input_ids"]
    answer = tokenizer(answer.format(number + 1) * (7 + number % 5) + {end!r})["input_ids"]
    return {{"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}}

pad = transformers.DataCollatorForSeq2Seq(tokenizer)
model = transformers.AutoModelForCausalLM.from_pretrained("model")
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

def collate(numbers):
    batch = pad([encode(number) for number in numbers])
    return {batch}

for batch in torch.utils.data.DataLoader(list(range(24)), 2, collate_fn=collate):
    {loss}.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
OWN_ENTROPY = "torch.nn.functional.cross_entropy(model(**{}).logits[:, :-1].transpose(1, 2), {}[:, 1:])"


def run(folder, prepare="", end="<|im_end|>", batch="batch", loss="model(**batch).loss", **options):
    if not (folder / "model").exists():
        write_model(folder / "model")
    (folder / "train.py").write_text(LOOP.format(prepare=prepare, end=end, batch=batch, loss=loss))
    result = rehearse(folder, "--no-proofs", "train.py", **options)
    return result, [each["cause"] for each in result.json["findings"]]


@pytest.mark.parametrize(("end", "causes"), [("<|im_end|>", []), ("", ["eos-not-learned"])])
def test_labels_beside_a_dict(tmp_path, end, causes):
    loss = OWN_ENTROPY.format("batch[0]", "batch[1]")
    result, found = run(tmp_path, end=end, batch="(batch, batch.pop('labels'))", loss=loss)
    assert found == causes, result.out


def test_a_failure_that_the_cut_caused_is_gone_with_whole_batches(tmp_path):
    loss = OWN_ENTROPY.format("batch[0]", "torch.tensor(batch[1])")
    result, found = run(tmp_path, batch="(batch, batch.pop('labels').tolist())", loss=loss)
    assert found == [], result.out
    assert "2 optimizer steps" in result.json["checked"]


def test_a_shape_error_that_whole_batches_have_too(tmp_path):
    loss = OWN_ENTROPY.format("batch[0]", "batch[1][:, 3:]")
    result, found = run(tmp_path, batch="(batch, batch.pop('labels'))", loss=loss)
    assert found[:1] == ["shape-mismatch"], result.out


def test_several_answers_for_each_record(tmp_path):
    answers = "('It is {}. ', 'Perhaps {}. ', 'Not {}. ')"
    with observing() as seen:
        result, found = run(tmp_path, end="", batch=f"pad([encode(n, each) for n in numbers for each in {answers}])")
    assert found == ["eos-not-learned"], result.out
    assert (seen.job.sequences.rows_of_a_record, seen.job.sequences.packing.value) == (3, False)


def test_a_template_that_the_script_puts_in_place_of_the_models_own(tmp_path):
    template = "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"
    result, found = run(tmp_path, prepare=f"tokenizer.chat_template = {template!r}")
    assert found == ["template-mismatch"], result.out


def test_a_stop_token_that_only_the_generation_config_names(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [2, 3]}))
    result, found = run(tmp_path, end="<repo_name>")
    assert found == [], result.out


def test_changes_to_a_tokenizer_that_was_converted_from_a_slow_one(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "model/tokenizer.json").unlink()
    prepare = "tokenizer.eos_token = '<repo_name>'"
    result, found = run(tmp_path, prepare=prepare, end="<repo_name>", environment="transformers-4.37")
    assert found == [], result.out


def test_questions_and_answers_that_only_their_records_tell_apart(tmp_path):
    records = [{"question": f"What follows the number {n}?", "answer": f"The next one is {n + 1}."} for n in range(24)]
    write_jsonl(tmp_path / "data.jsonl", records)
    prepare = "texts = [' '.join(json.loads(line).values()) for line in open('data.jsonl')]"
    rows = "[{'input_ids': ids, 'labels': ids} for ids in tokenizer([texts[n] for n in numbers])['input_ids']]"
    result, found = run(tmp_path, prepare=prepare, batch=f"pad({rows})")
    assert found == ["eos-not-learned"], result.out


def test_an_error_in_backward_is_the_jobs(tmp_path):
    result, found = run(tmp_path, loss="model(**batch).loss.exp().add_(1)")
    assert result.json["verdict"] == "fail" and found, result.out


def test_labels_that_are_masked_with_the_pad_tokens_id(tmp_path):
    result, _ = run(tmp_path, batch="{**batch, 'labels': batch['labels'].clamp(min=0)}")
    assert "not with -100" in result.finding("labels-misaligned")["message"], result.out


def test_an_attention_mask_that_takes_the_eos_for_padding(tmp_path):
    hidden = "batch['input_ids'] == 2"
    batch = f"{{**batch, 'attention_mask': ~({hidden}), 'labels': batch['labels'].masked_fill({hidden}, -100)}}"
    result, _ = run(tmp_path, prepare="tokenizer.pad_token = tokenizer.eos_token", batch=batch)
    assert "also the pad token" in result.finding("eos-not-learned")["message"], result.out


def test_a_dataset_that_is_built_again_for_each_epoch_counts_once(tmp_path):
    write_model(tmp_path / "model")
    script = LOOP.format(prepare="", end="<|im_end|>", batch="batch", loss="model(**batch).loss")
    loader = "torch.utils.data.DataLoader(list(range(24)), 2, collate_fn=collate)"
    (tmp_path / "train.py").write_text(script.replace(loader, f"(each for _ in range(5) for each in {loader})"))
    result = rehearse(tmp_path, "--no-proofs", "train.py")
    assert result.json["findings"] == [], result.out
    assert "24 rows through the collator, uncut" in result.json["checked"]


def test_an_optimizer_of_the_scripts_own_is_sized_by_its_state(tmp_path):
    prepare = "torch.optim.AdamW = type('Prodigal', (torch.optim.AdamW,), {})"
    with observing() as seen:
        result, _ = run(tmp_path, prepare=prepare)
    assert seen.job.training.optimizer.value == "two_states"
    assert result.json["memory"]["parts"]["optimizer"] >= 2 * result.json["memory"]["parts"]["weights"]


def test_a_loop_that_counts_its_batches_itself(tmp_path):
    write_model(tmp_path / "model")
    script = LOOP.format(prepare="", end="<|im_end|>", batch="batch", loss="model(**next(batches)).loss")
    loop = "for batch in torch.utils.data.DataLoader(list(range(24)), 2, collate_fn=collate):"
    (tmp_path / "train.py").write_text(script.replace(loop, f"batches = iter({loop[13:-1]})\nfor _ in range(12):"))
    result = rehearse(tmp_path, "--no-proofs", "train.py")
    assert (result.json["verdict"], result.json["findings"]) == ("pass", []), result.out


def test_labels_that_are_shifted_in_rows_of_one_length(tmp_path):
    ids = "torch.tensor([[300 + (7 * n + 3 * at) % 500 for at in range(201)] for n in numbers])"
    result, found = run(tmp_path, batch=f"{{'input_ids': {ids}[:, :-1], 'labels': {ids}[:, 1:]}}")
    assert found == ["labels-misaligned"], result.out


def test_a_tracker_that_only_the_trainer_would_have_started(tmp_path):
    prepare = "transformers.TrainingArguments('out', report_to='wandb')\nraise RuntimeError('call wandb.init() first')"
    result, found = run(tmp_path, prepare=prepare)
    assert (result.json["verdict"], found) == ("unknown", []), result.out


def test_two_splits_of_one_size_from_one_line_are_both_examined(tmp_path):
    write_model(tmp_path / "model")
    script = LOOP.format(prepare="", end="<|im_end|>", batch="batch", loss="model(**batch).loss").replace(
        "for batch in torch.utils.data.DataLoader(list(range(24)), 2, collate_fn=collate):",
        "train, held = [torch.utils.data.DataLoader(list(range(n, n + 24)), 2, collate_fn=collate) for n in (0, 12)]\n"
        "for batch in train:",
    )
    (tmp_path / "train.py").write_text(f"{script}with torch.no_grad():\n    [model(**batch) for batch in held]\n")
    result = rehearse(tmp_path, "--no-proofs", "train.py")
    assert result.finding("train-eval-overlap")["facts"]["count"] == 12, result.out
