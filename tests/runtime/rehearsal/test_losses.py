"""A model of the script's own, fed without a DataLoader: its loss shows the rows, and whether they line up."""

import pytest

from tests.support.models import write_model
from tests.support.rehearsal import rehearse

SCRIPT = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(50, 8), nn.Linear(8, 50)

    def forward(self, ids):
        hidden = checkpoint(lambda x: x * torch.ones(8, device="cuda"), self.tokens(ids)[:, None], use_reentrant=False)
        return self.head(nn.functional.scaled_dot_product_attention(hidden, hidden, hidden, is_causal={causal})[:, 0])

model, text = Model().cuda(), torch.randint(50, (4000,), generator=torch.manual_seed(0))
optimizer = torch.optim.AdamW(model.parameters())
for start in range(0, 3000, 100):
    logits = model(text[start : start + 96].view(4, 24))
    targets = [text[start + distance : start + distance + 96] for distance in {distances}]
    sum(nn.functional.cross_entropy(logits.flatten(0, 1), each) for each in targets).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def run(folder, distances, causal=True):
    (folder / "train.py").write_text(SCRIPT.format(distances=distances, causal=causal))
    return rehearse(folder, "train.py")


def test_the_rows_of_the_first_steps_are_taken_and_a_second_head_is_no_fault(tmp_path):
    result = run(tmp_path, [1, 2])
    assert (result.json["verdict"], result.json["findings"]) == ("partial", []), result.out
    assert "64 rows as the model got them" in result.json["checked"]
    assert result.json["lengths"]


@pytest.mark.parametrize("distance", [0, pytest.param(2, marks=pytest.mark.releases)])
def test_targets_that_are_not_the_next_tokens(tmp_path, distance):
    result = run(tmp_path, [distance])
    assert result.causes == ["labels-misaligned"], result.out
    finding = result.finding("labels-misaligned")
    assert (finding["facts"]["distance"], finding["evidence"][0]["line"]) == (distance, 20)


def test_a_model_that_sees_both_ways_may_have_its_own_tokens_as_targets(tmp_path):
    result = run(tmp_path, [0], causal=False)
    assert result.json["findings"] == [], result.out
    assert "2 optimizer steps" in result.json["checked"]


LOADED = """
import torch, transformers

class Model(transformers.LlamaForCausalLM):
    def forward(self, ids, labels):
        logits = super().forward(ids).logits
        return torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])

ids = torch.randint(10, 900, (32, 200))
labels = ids.masked_fill(torch.arange(200) < torch.arange(60, 188, 4)[:, None], -100)
model = Model.from_pretrained("model")
for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids[:, :-1], labels[:, 1:]), 16):
    assert (y != -100).any()
    model(x, y).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.zero_grad()
"""


@pytest.mark.releases
def test_labels_that_the_dataset_and_the_model_both_shift_in_batches_that_were_cut(tmp_path):
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(LOADED)
    result = rehearse(tmp_path, "train.py")
    assert result.finding("labels-misaligned")["facts"] == {"distance": 2}, result.out


MASKING = """
import torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.pad_token = {pad!r}
turns = [[("user", f"What follows {{n}}?"), ("assistant", f"It is {{n + 1}}. " * (9 + n % 7))] for n in range(24)]
texts = [tokenizer.apply_chat_template([dict(role=r, content=c) for r, c in chat], tokenize=False) for chat in turns]
model = transformers.AutoModelForCausalLM.from_pretrained("model")
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
collate = lambda some: tokenizer(some, padding=True, return_tensors="pt")
for batch in torch.utils.data.DataLoader(texts, 4, collate_fn=collate):
    labels = batch["input_ids"].clone()
    labels[{masked}] = -100
    {loss}.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
BY_MODEL = "model(**batch, labels=labels).loss"
BY_HAND = "torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].transpose(1, 2), labels[:, 1:])"
GATHERED = (
    "(-model(**batch).logits[:, :-1].log_softmax(-1).gather(-1, labels[:, 1:, None].clamp(min=0))[..., 0]"
    "[labels[:, 1:] >= 0].mean())"
)
BY_TOKEN, BY_MASK = "labels == tokenizer.pad_token_id", "batch['attention_mask'] == 0"
WITH_PROMPT = "(batch['attention_mask'] == 0) | (torch.arange(labels.shape[1]) < 6)"


@pytest.mark.releases
@pytest.mark.parametrize(
    ("pad", "masked", "loss", "causes"),
    [
        ("<|im_end|>", BY_TOKEN, BY_MODEL, ["eos-not-learned"]),
        ("<|im_end|>", BY_TOKEN, BY_HAND, ["eos-not-learned"]),
        ("<|im_end|>", BY_MASK, BY_MODEL, ["prompt-trained"]),
        ("<|endoftext|>", BY_TOKEN, BY_HAND, ["prompt-trained"]),
        ("<|im_end|>", WITH_PROMPT, BY_MODEL, []),
        ("<|endoftext|>", "labels < 0", BY_HAND, ["padding-trained"]),
        ("<|endoftext|>", "labels < 0", GATHERED, ["padding-trained"]),
        ("<|im_end|>", BY_TOKEN, GATHERED, ["eos-not-learned"]),
        ("<|endoftext|>", BY_MASK, GATHERED, ["prompt-trained"]),
    ],
)
def test_labels_that_the_loop_masks_after_the_collator(tmp_path, pad, masked, loss, causes):
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(MASKING.format(pad=pad, masked=masked, loss=loss))
    result = rehearse(tmp_path, "--no-proofs", "train.py")
    assert [each["cause"] for each in result.json["findings"]] == causes, result.out
    assert ("the labels" in [each["check"] for each in result.json["skipped"]]) == (masked == WITH_PROMPT)


MARKED = """
import torch, transformers

tokenizer = transformers.AutoTokenizer.from_pretrained("model")
tokenizer.pad_token, tokenizer.padding_side = "<|endoftext|>", {side!r}

def collate(numbers):
    chats = [[dict(role="user", content=f"What follows {{n}}? " * (12 + n % 5))] for n in numbers]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    answers = ["" if {empty} else f"It is {{n + 1}}." * (3 + n % 7) for n in numbers]
    texts = [prompt + answer + {end!r} for prompt, answer in zip(prompts, answers)]
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    sizes = [len(tokenizer(prompt).input_ids) for prompt in prompts]
    roles = batch["attention_mask"] * (1 + (batch["attention_mask"].cumsum(1) > torch.tensor(sizes)[:, None]))
    return {batch}

model = transformers.AutoModelForCausalLM.from_pretrained("model")
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
for batch in torch.utils.data.DataLoader(range(40), 4, collate_fn=collate):
{loop}
    assert loss.isfinite()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
BY_ROLE = (
    "batch['input_ids'], roles",
    """
    ids, roles = batch
    logits, picked = model(ids, attention_mask=roles != 0).logits[:, :-1], roles[:, 1:] {}
    loss = torch.nn.functional.cross_entropy(logits[picked], ids[:, 1:][picked])""",
)
BY_LENGTH = (
    "dict(batch, prompt_len=sizes)",
    """
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] {}, -100)
    for row, size in enumerate(batch.pop("prompt_len")):
        labels[row, : int(batch["attention_mask"][row].argmax()) + size] = -100
    loss = model(**batch, labels=labels).loss""",
)
SLOW = pytest.mark.releases


@pytest.mark.parametrize(
    ("form", "test", "changes", "causes"),
    [
        (BY_LENGTH, "== 0", {"empty": "n % 2"}, ["dataset-schema"]),
        pytest.param(BY_LENGTH, "== 0", {}, [], marks=SLOW),
        pytest.param(BY_LENGTH, "== 0", {"side": "left", "end": ""}, ["eos-not-learned"], marks=SLOW),
        pytest.param(BY_LENGTH, "== 2", {}, ["padding-trained"], marks=SLOW),
        pytest.param(BY_ROLE, "== 2", {}, [], marks=SLOW),
        pytest.param(BY_ROLE, "== 2", {"end": ""}, ["eos-not-learned"], marks=SLOW),
        pytest.param(BY_ROLE, "!= 1", {}, ["padding-trained"], marks=SLOW),
    ],
)
def test_labels_that_the_loop_chooses_by_another_field_of_the_batch(tmp_path, form, test, changes, causes):
    write_model(tmp_path / "model")
    values = {"side": "right", "empty": "False", "end": "<|im_end|>", **changes}
    (tmp_path / "train.py").write_text(MARKED.format(batch=form[0], loop=form[1].format(test), **values))
    result = rehearse(tmp_path, "--no-proofs", "train.py")
    assert [each["cause"] for each in result.json["findings"]] == causes, result.out
    assert "the labels" not in [each["check"] for each in result.json["skipped"]]
