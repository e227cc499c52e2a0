"""Parts of records that a template leaves out, through the frameworks' own encoders."""

from dataclasses import dataclass, field

import pytest
from packaging.version import Version

from dryfit.frameworks.shared.trl_trainers.sft import SftEncoder
from dryfit.frameworks.swift.encoder import SwiftEncoder
from dryfit.frameworks.swift.templates import COMMON
from dryfit.readers.scan.omissions import Omissions
from dryfit.readers.tokenizer.tokenizer import open_tokenizer
from tests.support import cli, models

TRL = SftEncoder(release=Version("1.0"))
TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
RULE = "Answer in one short sentence."
ASK, ANSWER = {"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "No."}
THINKS = {"role": "assistant", "content": "<think>\nLook outside.\n</think>\nNo."}
PLAIN = {"messages": [ASK, ANSWER]}
CALLS = {"messages": [ASK, {"role": "assistant", "content": "", "tool_calls": [CALL]}]}
SYSTEM = {"messages": [{"role": "system", "content": RULE}, ASK, ANSWER]}

WRITES_ALL = "{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}{% endfor %}"
NO_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
NO_THOUGHTS = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
LAST_THOUGHT = "{% for m in messages %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return open_tokenizer(models.tokenizer_folder())


@pytest.mark.parametrize(
    ("record", "template", "lost"),
    [
        (CALLS, None, "tool calls"),
        ({**PLAIN, "tools": [TOOL]}, None, "tools"),
        ({**PLAIN, "system": RULE}, None, "system"),
        ({"messages": [ASK, {**ANSWER, "reasoning_content": "Look outside."}]}, None, "reasoning"),
        (SYSTEM, NO_SYSTEM, "system"),
        ({"messages": [ASK, THINKS]}, NO_THOUGHTS, "reasoning"),
        ({"messages": [ASK, THINKS, ASK, THINKS]}, LAST_THOUGHT, None),
        ({"messages": [ASK, {**ANSWER, "content": "<think>\n\n</think>No."}]}, NO_THOUGHTS, None),
        ({**CALLS, "tools": [TOOL]}, WRITES_ALL, None),
        ({"messages": [ASK, {**ANSWER, "reasoning_content": "Look outside."}]}, WRITES_ALL, None),
        (SYSTEM, None, None),
        ({**SYSTEM, "system": RULE}, None, None),
        ({**PLAIN, "system": "linux"}, None, None),
        ({**PLAIN, "chosen": CALLS["messages"]}, None, None),
        ({"messages": [ASK, {**ANSWER, "tool_calls": None}], "tools": None}, None, None),
    ],
)
def test_what_a_template_leaves_out(tokenizer, record, template, lost):
    omissions = Omissions(TRL, tokenizer.with_template(template) if template else tokenizer)
    assert omissions.find([PLAIN, record, PLAIN], set()) == ({1: lost} if lost else {})


def test_an_encoder_with_its_own_template_may_write_the_calls(tokenizer):
    assert not Omissions(SwiftEncoder(template=COMMON["qwen2_5"]), tokenizer).find([{**CALLS, "tools": [TOOL]}], set())


def test_what_the_job_asks_to_leave_out_is_not_reported(tokenizer):
    assert not Omissions(TRL, tokenizer.with_template(NO_SYSTEM)).find([SYSTEM], {"system"})


@pytest.mark.parametrize("messages", [[], [3], ["text"], [ASK, {"role": "assistant", "content": 3}], "text", None])
def test_malformed_conversations_are_left_to_the_encoder(tokenizer, messages):
    assert 0 not in Omissions(TRL, tokenizer).find([{"messages": messages}, CALLS], set())


@dataclass
class Counting:
    records: list = field(default_factory=list)

    def encode(self, records, tokenizer):
        self.records += records
        return TRL.encode(records, tokenizer)


def test_each_shape_is_encoded_once(tokenizer):
    omissions = Omissions(encoder := Counting(), tokenizer)
    for _ in range(3):
        assert len(omissions.find([PLAIN, CALLS, SYSTEM] * 100, set())) == 100
    assert len(encoder.records) == 2


def test_dropped_calls_are_one_warning_with_their_records(tmp_path):
    models.write_model(tmp_path / "model")
    (tmp_path / "data").mkdir()
    chats = [
        {"messages": [{**ASK, "content": f"Rain on day {n}?"}, r["messages"][1]]}
        for n, r in enumerate([PLAIN, CALLS, CALLS])
    ]
    models.write_jsonl(tmp_path / "data" / "train.jsonl", chats)
    result = cli.check("--", "trl", "sft", "--model_name_or_path", "model", "--dataset_name", "data", cwd=tmp_path)
    (finding,) = result.json["findings"]
    assert (finding["cause"], finding["severity"], finding["facts"]["records"]) == (
        "content-dropped",
        "warning",
        [2, 3],
    )


@pytest.mark.parametrize(("release", "lost"), [("5.20.0", {0: "reasoning"}), ("5.21.0", {})])
def test_reasoning_under_a_name_that_the_template_does_not_read(release, lost):
    template = "{% for m in messages %}{{ m.thinking }}{{ m.content }}{% endfor %}"
    tokenizer = open_tokenizer(models.tokenizer_folder(), Version(release)).with_template(template)
    record = {"messages": [ASK, {**ANSWER, "reasoning_content": "Look outside."}]}
    assert Omissions(TRL, tokenizer).find([record], set()) == lost
