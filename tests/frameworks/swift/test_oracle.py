"""Token ids, labels and refusals against ms-swift's own argument parser and preprocessing."""

import json
from pathlib import Path

import pytest

from tests.support import cli, envs, oracle
from tests.support.conversations import TEXTS, TOOLS, assert_same_rows, conversations, encoded_rows
from tests.support.models import write_jsonl, write_model
from tests.support.packages import write_requirements
from tests.support.swift import SFT, chat, words


def messages(tools=True, system=True):
    for prompt, turns, has_tools in conversations(tools=tools):
        written = [("system", prompt)] if prompt and system else []
        for question, calls, answer in turns:
            written += [("user", question), *(("tool_call", json.dumps(call, ensure_ascii=False)) for call in calls)]
            written += [*(("tool_response", '{"气温": 21}') for _ in calls), ("assistant", answer)]
        record = {"messages": [{"role": role, "content": content} for role, content in written]}
        yield {**record, "tools": json.dumps(TOOLS)} if has_tools else record


def said(*roles):
    return {"messages": [{"role": role, "content": f"{role} speaks"} for role in roles]}


CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": '{"zone": "东八区"}'}}
DATA = {
    "tools": list(messages()),
    "plain": list(messages(tools=False)),
    "pairs": [{**record, "rejected_response": TEXTS[i % 8]} for i, record in enumerate(messages(tools=False))],
    "labelled": [{**record, "label": i % 2 == 0} for i, record in enumerate(messages(tools=False))],
    "alpaca": [
        {"instruction": text, "input": TEXTS[i - 1] * (i % 2), "output": TEXTS[i - 2]} for i, text in enumerate(TEXTS)
    ],
    "history": [{"system": "Be brief.", "query": t, "response": t[::-1], "history": [TEXTS[:2]]} for t in TEXTS],
    "sharegpt": [{"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": t[::-1]}]} for t in TEXTS],
    "turns": [{"conversation": [{"human": text, "assistant": text[::-1]}] * 2} for text in TEXTS],
    "renamed": [{"问": text, "答": text[::-1]} for text in TEXTS],
    "documents": [{"text": text} for text in TEXTS],
    "odd": [
        chat("fine", "It ends by itself.<|im_end|>"),
        said("user", "user", "assistant", "assistant"),
        said("assistant"),
        said("user"),
        said("user", "assistant", "user"),
        said("user", "narrator"),
        said("user", "system", "assistant"),
        said("tool", "assistant"),
        {"messages": []},
        {"messages": [{"role": "user", "content": None}, {"role": "assistant", "content": "null"}]},
        {
            "messages": [*said("user")["messages"], {"role": "assistant", "content": "no", "loss": False}] * 1
            + said("user", "assistant")["messages"]
        },
    ],
    "openai": [
        {
            "tools": json.dumps(TOOLS),
            "messages": [
                {"role": "user", "content": "几点了？"},
                {"role": "assistant", "content": spoken, "tool_calls": [CALL]},
                {"role": "tool", "content": "12:00", "tool_call_id": "1"},
                {"role": "assistant", "content": "中午。"},
            ],
        }
        for spoken in ("", "Let me look.")
    ],
}

TABLED = ["qwen", "qwen2_5", "qwen3", "qwen3_thinking", "qwen3_nothinking", "llama3", "llama3_2"]
CASES = {
    **{name: ("sft", "tools", {"template": name}) for name in (*TABLED, "chatml", "gemma", "default", "dummy")},
    **{name: ("sft", name, {}) for name in ("alpaca", "history", "sharegpt", "turns", "odd")},
    "openai": ("sft", "openai", {"template": "qwen2_5"}),
    "react": ("sft", "tools", {"template": "qwen", "agent_template": "react_en"}),
    "columns": ("sft", "renamed", {"columns": '{"问": "query", "答": "response"}'}),
    "system": ("sft", "plain", {"template": "qwen", "system": "Line one.\\nLine two."}),
    "bos": ("sft", "plain", {"model": "with-bos"}),
    **{name: ("sft", "tools", {"template": "qwen3", "loss_scale": name}) for name in ("last_round", "all")},
    **{name: ("sft", "plain", {"max_length": 64, "truncation_strategy": name}) for name in ("delete", "left", "right")},
    "pt": ("pt", "documents", {"model": "with-bos"}),
    "split": ("pt", "documents", {"max_length": 16, "truncation_strategy": "split"}),
    "dpo": ("rlhf", "pairs", {"template": "qwen3", "max_length": 128}),
    "orpo": ("rlhf", "pairs", {"rlhf_type": "orpo", "template": "llama3"}),
    "kto": ("rlhf", "labelled", {"rlhf_type": "kto"}),
}
FROM_SOURCE = ["llama", "mistral_nemo", "deepseek", "zephyr", "phi3", "phi4", "internlm2", "baichuan", "yi_coder"]
CASES |= {name: ("sft", "plain", {"template": name}) for name in FROM_SOURCE}
OLD_CASES = ["qwen", "qwen2_5", "llama3", "llama3_2", "gemma", "alpaca", "sharegpt", "delete", "right", "dpo", "orpo"]


# The subcommand, the flags, dryfit's cause, and a part of the real error.
REFUSED = {
    "renamed": ("sft", {"train_type": "lora"}, "unknown-flag", "--train_type"),
    "no such template": ("sft", {"template": "qwen25"}, "unknown-flag", "not in"),
    "no such type": ("sft", {"model_type": "llama3"}, "unknown-flag", "not in"),
    "no type": ("sft", {"model_type": None}, "model-unsupported", "match `model_type`"),
    "no template": ("sft", {"template": None}, "model-unsupported", "match `template_type`"),
    "no data": ("sft", {"dataset": None}, "dataset-not-found", "input the training dataset"),
    "both halves": ("sft", {"bf16": "true"}, "incompatible-options", "At most one of fp16 and bf16"),
    "packing": ("sft", {"packing": "true"}, "incompatible-options", "requires a flash attention"),
    "lazy": ("sft", {"lazy_tokenize": "true", "streaming": "true", "max_steps": 1}, "incompatible-options", "lazy"),
    "reference": ("rlhf", {"ref_model": "tiny"}, "incompatible-options", "does not require a ref_model"),
    "cpo split": ("rlhf", {"rlhf_type": "cpo", "sequence_parallel_size": 2}, "sequence-parallel-mismatch", "support"),
    "cut prompts": ("rlhf", {"rlhf_type": "grpo", "truncation_strategy": "right"}, "incompatible-options", "GRPO"),
    "groups": ("rlhf", {"rlhf_type": "grpo", "num_generations": 7}, "batch-size-arithmetic", "divisible"),
    "strict": ("sft", {"dataset": "odd.jsonl", "strict": "true"}, "dataset-schema", "AssertionError"),
}


def argv(name):
    subcommand, data, flags = CASES.get(name) or (REFUSED[name][0], "pairs", REFUSED[name][1])
    chosen = {
        **SFT,
        "dataset": f"{data}.jsonl",
        "report_to": "none",
        "use_cpu": "true",
        "add_version": "false",
        **flags,
    }
    return ["swift", subcommand, *(word for flag in words(chosen) for word in flag)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swift")
    write_model(folder / "tiny")
    with_bos = write_model(folder / "with-bos")
    saved = json.loads((with_bos / "tokenizer.json").read_text("utf-8"))
    template = [{"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
    saved["post_processor"] = {
        "type": "TemplateProcessing",
        "single": template,
        "pair": [*template, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": special,
    }
    (with_bos / "tokenizer.json").write_text(json.dumps(saved))
    config = json.loads((with_bos / "tokenizer_config.json").read_text("utf-8"))
    (with_bos / "tokenizer_config.json").write_text(
        json.dumps({**config, "tokenizer_class": "PreTrainedTokenizerFast"})
    )
    for name, records in DATA.items():
        write_jsonl(folder / f"{name}.jsonl", records)
    return folder


def ask(folder, names, environment):
    cases = [{"cwd": str(folder), "argv": argv(name)} for name in names]
    return dict(zip(names, oracle.ask(Path(__file__).with_name("oracle.py"), cases, environment), strict=True))


@pytest.fixture(scope="module")
def real(folder):
    return ask(folder, [*CASES, *REFUSED], "swift")


def assert_same(expected, name, folder, **options):
    rows, margin, context = encoded_rows(argv(name), folder, **options)
    assert_same_rows(rows, expected, context.tokenizer)
    return margin


@pytest.mark.parametrize("name", CASES)
def test_rows_equal_ms_swifts_with_templates_read_from_its_source(name, folder, real):
    assert_same(real[name], name, folder, python=envs.python("swift"))


@pytest.mark.parametrize("name", [name for name in CASES if name not in FROM_SOURCE])
def test_rows_equal_ms_swifts_without_it_installed(name, folder, real):
    assert assert_same(real[name], name, folder, requirements=write_requirements(folder, "ms-swift==4.6.0")) == 0


def test_an_unknown_template_is_approximated_with_a_margin(folder, real):
    rows, margin, _ = encoded_rows(argv("yi_coder"), folder, requirements=write_requirements(folder, "ms-swift==4.6.0"))
    ours, theirs = (max(len(ids) for ids, _ in found) for found in (rows, real["yi_coder"]))
    assert 0 < abs(ours - theirs) / theirs <= margin


@pytest.mark.parametrize("name", REFUSED)
def test_what_ms_swift_refuses_is_an_error(name, folder, real):
    *_, cause, words = REFUSED[name]
    assert words in real[name]
    assert set(cli.check("--python", envs.python("swift"), "--", *argv(name), cwd=folder).causes) == {cause}


@pytest.fixture(scope="module")
def old(folder):
    return ask(folder, OLD_CASES, "swift-3.4.1")


@pytest.mark.releases
@pytest.mark.parametrize("name", OLD_CASES)
def test_rows_equal_those_of_3_4_1(name, folder, old):
    assert_same(old[name], name, folder, python=envs.python("swift-3.4.1"))
