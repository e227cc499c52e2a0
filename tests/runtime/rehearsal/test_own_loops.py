"""Hand-written loops that tokenize, validate and generate in their own way."""

import pytest

from tests.support.cli import check
from tests.support.models import write_jsonl, write_model
from tests.support.rehearsal import rehearse

pytestmark = pytest.mark.releases

SCRIPT = """
import json, torch, transformers
from torch.utils.data import DataLoader

tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.pad_token = "<|endoftext|>"
model = transformers.AutoModelForCausalLM.from_pretrained("model")
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
records = [json.loads(line) for line in open("data.jsonl")]

def text(record):
    turns = [dict(role="user", content=record["question"]), dict(role="assistant", content=record["answer"])]
    return tokenizer.apply_chat_template(turns, tokenize=False)

def encode(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return dict(batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100))

def collate(some):
    return encode(list(map(text, some)))

def step(loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
IN_THE_LOOP = """
for texts in DataLoader(list(map(text, records)), 4, shuffle=True):
    step(model(**encode(texts)).loss)
"""
NESTED = """
for batch in DataLoader(records, 4, collate_fn=lambda some: {"inputs": collate(some), "for_samples": encode(["Hi"])}):
    step(model(**batch["inputs"]).loss)
"""
SAMPLING = """
for batch in DataLoader(records, 4, collate_fn=collate):
    step(model(**batch).loss)
model.generate(**tokenizer("Hi", return_tensors="pt"), max_new_tokens=8)
"""
VALIDATING = """
held_out = DataLoader(records[80:], 4, collate_fn=collate)
for number, batch in enumerate(DataLoader(records[:80], 4, shuffle=True, collate_fn=collate), 1):
    step(model(**batch).loss)
    if number % {every} == 0:
        with torch.no_grad():
            held_loss = sum(model(**each).loss for each in held_out)
{then}
"""
APART = """
def side(some, name):
    options = dict(padding="max_length", truncation=True, max_length=16, return_tensors="pt")
    parts = [tokenizer([record[key] for record in some], **options) for key in ("question", name)]
    return [torch.cat([part[key] for part in parts], 1) for key in ("input_ids", "attention_mask")]

def pairs(some):
    names = ("text_preferred_ids", "text_preferred_mask", "text_dispreferred_ids", "text_dispreferred_mask")
    return dict(zip(names, side(some, "answer") + side(some, "rejected")))

def score(ids, mask):
    return (model(ids, mask).logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0] * mask).sum(1)

for batch in DataLoader(records, 32, collate_fn=pairs):
    good, good_mask, bad, bad_mask = batch.values()
    step(torch.nn.functional.softplus((score(bad, bad_mask) - score(good, good_mask)) / 100).mean())
"""


def run(folder, loop, changed=None, words=1):
    records = [
        {"question": f"What follows the number {n}?", "answer": f"After {n} comes " + "plainly " * words + f"{n + 1}."}
        for n in range(120)
    ]
    records[102].update(changed or {})
    write_jsonl(folder / "data.jsonl", [{**each, "rejected": "It is hard to say."} for each in records])
    write_model(folder / "model")
    (folder / "train.py").write_text(SCRIPT + loop)
    return rehearse(folder, "train.py")


@pytest.mark.parametrize("loop", [IN_THE_LOOP, NESTED, SAMPLING], ids=["tokenizes", "nested", "generates"])
def test_every_record_is_examined(tmp_path, loop):
    result = run(tmp_path, loop, {"answer": ""})
    assert result.json["verdict"] == "pass", result.out
    assert result.finding("dataset-schema")["facts"] == {"count": 1, "total": 120, "records": [103]}
    assert check("train.py", cwd=tmp_path).json["verdict"] == "partial"


def test_a_record_that_raises_in_a_validation_which_is_not_reached(tmp_path):
    loop = VALIDATING.format(every=19, then="").replace("records[80:]", "records[80:102] + [{}] + records[103:]")
    assert run(tmp_path, loop).finding("dataset-schema")["facts"]["records"] == [23]


@pytest.mark.parametrize(("name", "verdict"), [("held_loss", "pass"), ("held_lost", "fail")])
def test_a_name_that_only_a_later_step_sets(tmp_path, name, verdict):
    result = run(tmp_path, VALIDATING.format(every=10, then=f"print({name})"))
    assert result.json["verdict"] == verdict, result.out


def test_pairs_whose_parts_are_cut_apart_and_scored_without_a_shift(tmp_path):
    causes = {each["cause"] for each in run(tmp_path, APART, words=20).json["findings"]}
    assert causes >= {"answer-truncated", "labels-misaligned"}


SEVERAL = """
def both(some):
    named = {"question": encode([record["question"] for record in some]), "all": collate(some)}
    return {f"{key}_{name}": value for name, batch in named.items() for key, value in batch.items()}

for batch in DataLoader(records, 4, collate_fn=both):
    step(model(batch["input_ids_all"], labels=batch["labels_all"]).loss)
"""
SPAWNED = """
def train(rank):
    for batch in DataLoader(records, 4, collate_fn=collate):
        step(model(**batch).loss)

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=torch.cuda.device_count())
"""
PROMPTED = """
import peft

model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
records = [dict(record, answer=record["answer"] * (1 + n % 3)) for n, record in enumerate(records)]
for batch in DataLoader(records, 4, collate_fn=lambda some: dict(each := collate(some), labels=each["input_ids"])):
    step(model(**batch).loss)
"""


@pytest.mark.parametrize("loop", [SEVERAL, SPAWNED], ids=["several fields", "a rank for each GPU"])
def test_a_second_run_sees_what_the_first_could_not(tmp_path, loop):
    result = run(tmp_path, loop, {"answer": ""})
    assert (result.json["verdict"], result.finding("dataset-schema")["facts"]["records"]) == ("pass", [103]), result.out


def test_the_labels_of_a_model_with_a_prompt_adapter(tmp_path):
    assert run(tmp_path, PROMPTED).finding("padding-trained")


def test_a_default_dtype_of_half_precision_is_only_remembered(tmp_path):
    loop = """
torch.set_default_dtype(torch.float16)
model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained("model"))
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
assert torch.ones(1).dtype == model.dtype"""
    result = run(tmp_path, loop + SAMPLING)
    assert result.json["memory"]["parts"]["weights"] == 2 * 1_591_456, result.out


@pytest.mark.parametrize(("spoiled", "is_rare"), [("records[102:103]", True), ("records", False)])
def test_one_record_is_blamed_only_if_others_pass(tmp_path, spoiled, is_rare):
    loop = f"""
[record.pop("answer") for record in {spoiled}]
for batch in DataLoader(records, 4, sampler=range(119, -1, -1), collate_fn=collate):
    step(model(**batch).loss)
"""
    result = run(tmp_path, loop)
    assert result.json["verdict"] == "fail"
    assert ("Other records pass" in result.json["findings"][0]["explanation"]) == is_rare, result.out
