"""Scripts that make their rows in their own way: with a generator, as pairs for a score, or from a few fields."""

import json
import random

import pytest

from tests.support import envs
from tests.support.models import write_jsonl, write_model
from tests.support.observed import observing
from tests.support.rehearsal import rehearse

pytestmark = pytest.mark.releases

GENERATOR = """
import torch, transformers

def records():
    for number in range(200):
        assert number != {bad}
        answer = [300 + number, 400, 500, 30] * (number < {empty})
        yield torch.tensor([700, 800 + number, 900, 1000, *answer, 2])

def batches():
    for pair in zip(*[records()] * 2):
        ids = torch.nn.utils.rnn.pad_sequence(pair, True, 0)
        labels = ids.masked_fill((ids == 0) | (torch.arange(ids.shape[1]) < 4), -100)
        yield {{"input_ids": ids, "attention_mask": ids != 0, "labels": labels}}

transformers.AutoTokenizer.from_pretrained("model")
model = transformers.AutoModelForCausalLM.from_pretrained("model")
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
for batch in batches():
    labels = batch.pop("labels")[:, 1:]
    scores = model(**batch).logits[:, :-1].log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    (-scores[labels >= 0].mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""

PAIRS = """
import torch, transformers

def collate(records):
    return {"input_ids": torch.tensor([[n, *range(100, 120), n + side, 30, 2] for n in records for side in (1, 2)])}

class Ranker(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        scores = model(**inputs).logits
        return -torch.nn.functional.logsigmoid(scores[::2] - scores[1::2]).mean()

transformers.AutoTokenizer.from_pretrained("model")
model = transformers.AutoModelForSequenceClassification.from_pretrained("model", num_labels=1)
arguments = transformers.TrainingArguments("out", remove_unused_columns=False)
Ranker(model, arguments, collate, list(range(300, 340)), list(range(330, 350))).train()
"""

SIDES = """
import torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")

def encode(number):
    asked = [{{"role": "user", "content": f"What follows {{number}}?"}}]
    answers = {{"{0}": f"It is {{number + 1}}." * (number > 4), "{1}": "Who knows?"}}
    turns = {{f"{{side}}_": [*asked, {{"role": "assistant", "content": text}}] for side, text in answers.items()}}
    texts = {{side: tokenizer.apply_chat_template(own, tokenize=False) for side, own in {{"": asked, **turns}}.items()}}
    encoded = {{side: tokenizer(text, padding="max_length", max_length=64) for side, text in texts.items()}}
    return {{side + key: value for side, own in encoded.items() for key, value in own.items()}}

class Preferring(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        good, bad = (model(ids, labels=ids).loss for ids in (inputs["{0}_input_ids"], inputs["{1}_input_ids"]))
        return torch.nn.functional.softplus(good - bad)

model = transformers.AutoModelForCausalLM.from_pretrained("model")
arguments = transformers.TrainingArguments("out", remove_unused_columns=False)
Preferring(model, arguments, transformers.default_data_collator, [encode(n) for n in range(40)]).train()
"""

ONE_RANK = """
import accelerate, torch

accelerate.Accelerator().wait_for_everyone()
assert torch.distributed.get_world_size() == 1
raise KeyError("after the barrier")
"""

HYDRA = """
import hydra, torch

@hydra.main(version_base=None)
def main(config):
    assert torch.cuda.nccl.version()

main()
"""

FIELDS = """
import datasets, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")

def encode(record):
    turns = [{"role": "user", "content": record["instruction"]}, {"role": "assistant", "content": record["output"]}]
    ids = tokenizer(tokenizer.apply_chat_template(turns, tokenize=False))["input_ids"]
    return {"input_ids": ids, "labels": ids}

data = datasets.load_dataset("json", data_files="data.jsonl", split="train").shuffle(0).map(encode)
model = transformers.AutoModelForCausalLM.from_pretrained("model")
collator = transformers.DataCollatorForSeq2Seq(tokenizer)
transformers.Trainer(model, transformers.TrainingArguments("out"), collator, data).train()
"""
LISTED = FIELDS.replace("import datasets", "import json").replace(
    'datasets.load_dataset("json", data_files="data.jsonl", split="train").shuffle(0).map(encode)',
    'list(map(encode, json.load(open("data.json"))))',
)
LINES = LISTED.replace('json.load(open("data.json"))', '[json.loads(line) for line in open("data.jsonl")]')
UNMAPPED = FIELDS.replace("data = datasets", "data = list(map(encode, datasets").replace(
    ".shuffle(0).map(encode)", "))"
)

ANSWERS = """
import torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.pad_token = "<|endoftext|>"
rows = [[700, 800 + n, 900, 1000, 300 + n, 400, 500, 30, {end}] for n in range(24)]
data = [{{"input_ids": ids, "labels": [-100] * 4 + ids[4:]}} for ids in rows]
model = transformers.AutoModelForCausalLM.from_pretrained("model")
collator = transformers.DataCollatorForSeq2Seq(tokenizer)
arguments = transformers.TrainingArguments("out")
{rest}
"""
BROKEN_TRAINER = """
class Broken(transformers.Trainer):
    def create_optimizer(self, *_):
        raise KeyError("momentum")

Broken(model, arguments, collator, data).train()
"""
BROKEN_LOOP = """
loader = torch.utils.data.DataLoader(data, 4, True, collate_fn=collator)
raise KeyError("momentum")
"""
UNMASKING = """
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
transformers.Trainer(model, arguments, collator, data).train()
"""


def run(folder, script):
    write_model(folder / "model")
    (folder / "train.py").write_text(script)
    return rehearse(folder, "train.py")


def test_a_generator_is_run_past_the_loops_steps(tmp_path):
    result = run(tmp_path, GENERATOR.format(bad=-1, empty=190))
    assert result.json["verdict"] == "partial", result.out
    assert result.finding("dataset-schema")["facts"] == {"count": 10, "total": 200, "records": [*range(191, 196)]}


def test_a_record_on_which_a_generator_raises_after_the_loops_steps(tmp_path):
    result = run(tmp_path, GENERATOR.format(bad=150, empty=200))
    assert result.json["verdict"] == "fail", result.out
    assert result.json["findings"][0]["facts"]["records"] == [151, 152]


def test_an_error_that_hydra_would_only_print_is_not_blamed_on_the_job(tmp_path):
    (tmp_path / "train.py").write_text(HYDRA)
    hydra = envs.overlay(["hydra-core==1.3.2", "omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3"])
    result = rehearse(tmp_path, "train.py", env={"PYTHONPATH": str(hydra)})
    assert result.json["verdict"] == "unknown", result.out


def test_a_classifier_that_gets_pairs_is_a_reward_model(tmp_path):
    result = run(tmp_path, PAIRS)
    assert result.finding("train-eval-overlap")["facts"]["count"] == 10, result.out
    assert result.json["memory"]


def test_pairs_whose_labels_the_loss_makes(tmp_path):
    result = run(tmp_path, SIDES.format("good", "bad"))
    assert result.finding("dataset-schema")["facts"]["records"] == [1, 2, 3, 4, 5], result.out


def test_a_job_that_trains_on_fields_that_were_not_read_does_not_pass(tmp_path):
    result = run(tmp_path, SIDES.format("first", "second"))
    assert "the rows in `first_input_ids`" in [each["check"] for each in result.json["skipped"]], result.out
    assert result.json["verdict"] != "pass"


@pytest.mark.parametrize(
    "launch", ["accelerate launch --use_deepspeed --num_processes 1", "torchrun --nproc_per_node 1"]
)
def test_a_launch_on_one_rank_has_a_process_group(tmp_path, launch):
    (tmp_path / "train.py").write_text(ONE_RANK)
    rehearse(tmp_path, "--log", "job.log", "--", *launch.split(), "train.py")
    assert "KeyError: 'after the barrier'" in (tmp_path / "job.log").read_text()


@pytest.mark.parametrize("rest", [BROKEN_TRAINER, BROKEN_LOOP], ids=["trainer", "loop"])
def test_a_failure_before_the_first_batch_hides_no_fault_of_the_rows(tmp_path, rest):
    result = run(tmp_path, ANSWERS.format(end="", rest=rest))
    assert "momentum" in result.json["findings"][0]["message"], result.out
    assert result.finding("eos-not-learned")["facts"]["count"] == 24
    assert bool(result.json.get("memory")) == (rest == BROKEN_TRAINER)  # the loop has built no optimizer yet


def test_a_collator_that_drops_the_masking_of_the_prompts(tmp_path):
    result = run(tmp_path, ANSWERS.format(end=2, rest=UNMASKING))
    assert result.finding("prompt-trained")["severity"] == "warning", result.out


@pytest.mark.parametrize(
    ("script", "unread"),
    [(FIELDS, "input"), (LISTED, "input"), (LINES, "Complex_CoT"), (UNMAPPED, "context")],
    ids=["map", "json", "lines", "unmapped"],
)
def test_a_field_that_the_script_does_not_read(tmp_path, script, unread):
    chance, words = random.Random(0), ["river", "stone", "light", "seven", "green", "market"]
    names = ("instruction", unread, "output")
    records = [{name: " ".join(chance.choices(words, k=12)) + "." for name in names} for _ in range(30)]
    write_jsonl(tmp_path / "data.jsonl", records)
    (tmp_path / "data.json").write_text(json.dumps(records))
    assert run(tmp_path, script).finding("content-dropped")["facts"]["parts"] == [unread]


def test_reasoning_that_the_script_removes_from_a_conversation(tmp_path):
    chance, words = random.Random(0), ["river", "stone", "light", "seven", "green", "market"]
    texts = [[" ".join(chance.choices(words, k=12)) + "." for _ in range(3)] for _ in range(30)]
    chats = [
        [
            {"role": "user", "content": question},
            {"role": "assistant", "content": f"<think>So {why} Yes.</think>{answer}"},
        ]
        for question, why, answer in texts
    ]
    write_jsonl(tmp_path / "data.jsonl", [{"messages": chat} for chat in chats])
    script = FIELDS.replace('record["instruction"]', 'record["messages"][0]["content"]')
    script = script.replace('record["output"]', 'record["messages"][1]["content"].split("</think>")[1]')
    assert run(tmp_path, script).finding("content-dropped")["facts"]["parts"] == ["reasoning"]


OWN_LORA = """
class Adapted(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight = layer.weight
        self.lora_down = torch.nn.Parameter(torch.randn(layer.in_features, 24))
        self.lora_up = torch.nn.Parameter(torch.zeros(24, layer.out_features))

    def forward(self, x):
        return x @ self.weight.T + x @ self.lora_down @ self.lora_up

model.half().requires_grad_(False)
for layer in model.model.layers:
    layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj)
transformers.Trainer(model, transformers.TrainingArguments("out", fp16=True), collator, data).train()
"""


def test_a_lora_of_the_scripts_own_is_an_adapter(tmp_path):
    with observing() as seen:
        result = run(tmp_path, ANSWERS.format(end=2, rest=OWN_LORA))
    assert (seen.job.lora.rank.value, seen.job.lora.dtype) == (24, "float32")
    assert "incompatible-options" not in [each["cause"] for each in result.json["findings"]], result.out


def sentences(count, size=12):
    chance, words = random.Random(0), ["river", "stone", "light", "seven", "green", "market"]
    return (" ".join(chance.choices(words, k=size)) + "." for _ in range(count))


STREAMED = FIELDS.replace('split="train").shuffle(0)', 'split="train", streaming=True)').replace(
    'Arguments("out")', 'Arguments("out", max_steps=9)'
)
TABLE = LISTED.replace("import json", "import pandas").replace(
    'json.load(open("data.json"))', 'pandas.read_json("data.jsonl", lines=True).to_dict("records")'
)
NO_QUESTION = FIELDS.replace('record["instruction"]', '"Go on."')


@pytest.mark.parametrize(
    ("script", "names"),
    [(STREAMED, ["input", "instruction"]), (TABLE, ["input", "instruction"]), (NO_QUESTION, ["question"])],
    ids=["stream", "pandas", "question"],
)
def test_a_field_that_is_left_out_however_the_records_are_read(tmp_path, script, names):
    texts = sentences(90)
    write_jsonl(tmp_path / "data.jsonl", [{name: next(texts) for name in [*names, "output"]} for _ in range(30)])
    assert run(tmp_path, script).finding("content-dropped")["facts"]["parts"] == names[:1]


CALLS = """
import json, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.chat_template = {template!r}

def encode(record):
    call = {{"type": "function", "function": {{"name": "look_up", "arguments": {{"topic": "stone"}}}}}}
    turns = [
        {{"role": "user", "content": record["q"]}},
        {{"role": "assistant", "content": "", "tool_calls": [call]}},
        {{"role": "tool", "content": "7"}},
        {{"role": "assistant", "content": record["a"]}},
    ]
    tools = [{{"type": "function", "function": {{"name": "look_up", "description": "Finds a topic in the index"}}}}]
    ids = tokenizer(tokenizer.apply_chat_template(turns, tools=tools, tokenize=False))["input_ids"]
    return {{"input_ids": ids, "labels": ids}}

data = [encode(json.loads(line)) for line in open("data.jsonl")]
model = transformers.AutoModelForCausalLM.from_pretrained("model")
collator = transformers.DataCollatorForSeq2Seq(tokenizer)
transformers.Trainer(model, transformers.TrainingArguments("out"), collator, data).train()
"""
TEMPLATE = "%s{%% for m in messages %%}<|im_start|>{{ m.role }}\n{{ m.content }}%s<|im_end|>\n{%% endfor %%}"
WRITES_TOOLS, WRITES_CALLS = "{{ tools | tojson }}", "{{ (m.tool_calls or '') | tojson }}"


@pytest.mark.parametrize(
    ("tools", "calls", "lost"),
    [(WRITES_TOOLS, "", ["tool calls"]), ("", WRITES_CALLS, ["tools"]), (WRITES_TOOLS, WRITES_CALLS, [])],
    ids=["calls", "tools", "healthy"],
)
def test_tool_use_that_the_template_leaves_out(tmp_path, tools, calls, lost):
    texts = sentences(60)
    write_jsonl(tmp_path / "data.jsonl", [{"q": next(texts), "a": next(texts)} for _ in range(30)])
    result = run(tmp_path, CALLS.format(template=TEMPLATE % (tools, calls)))
    found = [each["facts"]["parts"][0] for each in result.json["findings"] if each["cause"] == "content-dropped"]
    assert found == lost, result.out


BLOCKS = """
import datasets, itertools, torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")
texts = datasets.load_dataset("json", data_files="data.jsonl", split="train"){more}

class Blocks(torch.utils.data.IterableDataset):
    def __iter__(self):
        ids = (token for _ in itertools.count() for record in texts for token in [*tokenizer.encode(record["text"]), 2])
        while block := list(itertools.islice(ids, 48)):
            yield {{"input_ids": block, "labels": block}}

model = transformers.AutoModelForCausalLM.from_pretrained("model")
transformers.Trainer(model, transformers.TrainingArguments("out", max_steps=9), None, Blocks()).train()
"""


@pytest.mark.parametrize(("more", "count"), [("", [80]), (".select(range(80))", [])], ids=["copies", "removed"])
def test_repeated_texts_in_an_endless_stream_of_blocks(tmp_path, more, count):
    write_jsonl(tmp_path / "data.jsonl", [{"text": text} for text in sentences(80, 60)] * 2)
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(BLOCKS.format(more=more))
    result = rehearse(tmp_path, "--data-seconds", "1", "train.py")
    assert [each["facts"]["count"] for each in result.json["findings"]] == count, result.out


def test_repeated_records_in_a_stream_that_ends(tmp_path):
    write_jsonl(tmp_path / "data.jsonl", [{"instruction": "Go on.", "output": text} for text in sentences(60)] * 2)
    assert run(tmp_path, STREAMED).finding("duplicate-records")["facts"]["count"] == 60


def test_the_record_at_which_the_scripts_own_loop_raises(tmp_path):
    records = [{"instruction": "Go on.", "output": text} for text in sentences(40)]
    write_jsonl(tmp_path / "data.jsonl", [*records[:22], {"instruction": "Go on."}, *records[22:]])
    assert run(tmp_path, LINES).json["findings"][0]["facts"]["records"] == [23]
