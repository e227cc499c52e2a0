"""Token ids, labels and refusals against LLaMA-Factory's own argument parser and preprocessing."""

import json
from pathlib import Path

import pytest

from dryfit.frameworks.llamafactory.templates import COMMON
from tests.support import cli, envs, oracle
from tests.support.conversations import TEXTS, TOOLS, assert_same_rows, conversations, encoded_rows
from tests.support.llamafactory import config_of, write_config
from tests.support.models import write_jsonl, write_model
from tests.support.packages import write_requirements


def turn(role, text):
    return {"from": role, "value": text}


def sharegpt(parallel=True):
    for system, turns, has_tools in conversations():
        written = []
        for question, calls, answer in turns:
            called = json.dumps(calls if parallel else calls[:1], ensure_ascii=False)
            using = [turn("function_call", called), turn("observation", '{"气温": 21}')] if calls else []
            written += [turn("human", question), *using, turn("gpt", answer)]
        yield {"conversations": written, "system": system, "tools": json.dumps(TOOLS) if has_tools else None}


def said(*roles):
    return {"conversations": [turn(role, f"{role} speaks") for role in roles]}


COLUMNS = {"messages": "conversations", "system": "system", "tools": "tools"}
SHAREGPT = {"formatting": "sharegpt", "columns": COLUMNS}
SIDES = {"chosen": "good", "rejected": "bad"}
ROLES = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
OPENAI = {**ROLES, "observation_tag": "tool", "function_tag": "function", "system_tag": "system"}
ALPACA = [
    {"instruction": text, "input": TEXTS[i - 1] * (i % 2), "output": TEXTS[i - 2]} for i, text in enumerate(TEXTS)
]
CALL = {"type": "function", "function": {"name": "now", "arguments": "{}"}}
USING = [
    {"role": "user", "content": "几点了？"},
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    *[{"role": "tool", "content": "12:00"}] * 2,
    {"role": "assistant", "content": "中午。"},
]
DATA = {
    "tools": (list(sharegpt()), SHAREGPT),
    "serial": (list(sharegpt(parallel=False)), SHAREGPT),
    "alpaca": ([*ALPACA, {"instruction": "unanswered", "input": "", "output": None}], {}),
    "history": (
        [{"q": text, "a": text[::-1], "h": [TEXTS[:2]], "s": "Be brief."} for text in TEXTS],
        {"columns": {"prompt": "q", "response": "a", "history": "h", "system": "s"}},
    ),
    "odd": (
        [said("system", "human", "gpt"), said("gpt", "human"), said("human"), said("human", "narrator"), said()],
        {"formatting": "sharegpt"},
    ),
    "openai": (
        [{"messages": USING, "tools": json.dumps(TOOLS)}, {"messages": USING[::4], "tools": None}],
        {"formatting": "openai", "columns": {"messages": "messages", "tools": "tools"}, "tags": OPENAI},
    ),
    "pairs": (
        [
            {
                **r,
                "conversations": r["conversations"][:-1],
                "good": r["conversations"][-1],
                "bad": turn("gpt", TEXTS[i % 8]),
            }
            for i, r in enumerate(sharegpt())
        ],
        {"formatting": "sharegpt", "ranking": True, "columns": {**COLUMNS, **SIDES}},
    ),
    "alpaca_pairs": (
        [{"instruction": text, "good": text[::-1], "bad": "no"} for text in TEXTS],
        {"ranking": True, "columns": {"prompt": "instruction", **SIDES}},
    ),
    "labelled": (
        [{**record, "label": i % 2 == 0} for i, record in enumerate(sharegpt())],
        {"formatting": "sharegpt", "columns": {**COLUMNS, "kto_tag": "label"}},
    ),
    "documents": ([{"text": text} for text in TEXTS], {"columns": {"prompt": "text"}}),
    "no_input": ([{"instruction": "q", "output": "a"}], {}),
    "other_tags": ([{"conversations": USING[::4]}], {"formatting": "sharegpt"}),
    "listed_tools": ([{**said("human", "gpt"), "system": "", "tools": TOOLS[:1]}], SHAREGPT),
    "bad_call": ([said("human", "function_call")], {"formatting": "sharegpt"}),
    "null_text": (
        [said("human", "gpt"), {"conversations": [turn("human", "q"), turn("gpt", None)]}],
        {"formatting": "sharegpt"},
    ),
    "pictures": (
        [{**said("human", "gpt"), "images": ["a.png"]}],
        {"formatting": "sharegpt", "columns": {"messages": "conversations", "images": "images"}},
    ),
}

TABLED = [name for name, template in COMMON.items() if not template.media]
FROM_SOURCE = ["chatglm3", "cohere", "deepseek", "falcon", "intern2", "phi4", "vicuna", "zephyr"]
CASES = {
    **{name: {"template": name, "dataset": "serial" if "glm" in name else "tools"} for name in TABLED + FROM_SOURCE},
    **{f"{name} data": {"dataset": name} for name in ("alpaca", "history", "odd")},
    "openai data": {"dataset": "openai", "template": "qwen"},
    "cut": {"dataset": "tools", "cutoff_len": 96},
    "cut with one eos": {"dataset": "serial", "template": "glm4", "cutoff_len": 96},
    "mask_history": {"dataset": "tools", "template": "qwen3", "mask_history": True, "cutoff_len": 300},
    "train_on_prompt": {"dataset": "tools", "train_on_prompt": True},
    "no thinking": {"dataset": "tools", "template": "qwen3", "enable_thinking": False},
    "own system and tools": {"dataset": "tools", "default_system": "Be kind.", "tool_format": "llama3"},
    "dpo": {"dataset": "pairs", "stage": "dpo", "template": "qwen3", "cutoff_len": 128},
    "rm": {"dataset": "alpaca_pairs", "stage": "rm", "template": "gemma2"},
    "kto": {"dataset": "labelled", "stage": "kto", "cutoff_len": 128},
    "ppo": {"dataset": "alpaca", "stage": "ppo", "reward_model": "tiny"},
    "pt": {"dataset": "documents", "stage": "pt", "packing": False, "cutoff_len": 32},
}
PACKED = {
    "packed sft": {"dataset": "tools", "packing": True, "cutoff_len": 256},
    "packed pt": {"dataset": "documents", "stage": "pt", "cutoff_len": 32},
}
# The options, dryfit's cause, and a part of the real error.
REFUSED = {
    "undefined": ({"dataset": "alpacca"}, "dataset-not-found", "Undefined dataset"),
    "no info": ({"dataset_dir": "tiny"}, "dataset-not-found", "Cannot open"),
    "bom": ({"dataset_dir": "bom"}, "config-invalid", "BOM"),
    "unranked": ({"stage": "dpo"}, "dataset-schema", "not applicable"),
    "ranked": ({"dataset": "pairs"}, "dataset-schema", "not applicable"),
    "no input": ({"dataset": "no_input"}, "dataset-schema", "KeyError: 'input'"),
    "other tags": ({"dataset": "other_tags"}, "dataset-schema", "KeyError: 'from'"),
    "listed tools": ({"dataset": "listed_tools"}, "dataset-schema", "TypeError"),
    "bad call": ({"dataset": "bad_call"}, "dataset-schema", "Invalid JSON"),
    "null text": ({"dataset": "null_text"}, "dataset-schema", "Expected a string"),
    "pictures": ({"dataset": "pictures"}, "media-token-mismatch", "does not support image"),
    "too little": ({"dataset": "documents", "stage": "pt"}, "dataset-empty", "sufficient samples"),
    "no template": ({"template": "qwen25"}, "unknown-flag", "does not exist"),
    "misspelt": ({"cutof_len": 64}, "unknown-flag", "not used"),
    "renamed": ({"new_special_tokens": "<a>"}, "unknown-flag", "not used"),
    "stage": ({"dataset": "pairs", "stage": "dpo", "mask_history": True}, "incompatible-options", "except SFT"),
    "quantized": ({"finetuning_type": "full", "quantization_bit": 4}, "incompatible-options", "only compatible"),
    "galore": ({"use_galore": True}, "incompatible-options", "Cannot use LoRA"),
    "two evals": ({"val_size": 0.1, "eval_dataset": "alpaca"}, "incompatible-options", "val_size"),
    "no eval": ({"eval_strategy": "steps"}, "incompatible-options", "eval_dataset"),
    "stream": ({"streaming": True}, "incompatible-options", "max_steps"),
    "prompt": (
        {"template": "gemma2", "train_on_prompt": True, "resize_vocab": True},
        "incompatible-options",
        "train_on_prompt",
    ),
    "engine": ({"infer_backend": "vllm"}, "incompatible-options", "only available for API"),
}
CONFIGS = {
    name: config_of(**{"dataset": "alpaca", "use_cpu": True, **options})
    for name, options in {**CASES, **PACKED, **{name: case[0] for name, case in REFUSED.items()}}.items()
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llamafactory")
    write_model(folder / "tiny")
    for name, (records, _) in DATA.items():
        write_jsonl(folder / "data" / f"{name}.jsonl", records)
    info = {name: {"file_name": f"{name}.jsonl", **entry} for name, (_, entry) in DATA.items()}
    (folder / "data" / "dataset_info.json").write_text(json.dumps(info))
    (folder / "bom").mkdir()
    (folder / "bom" / "dataset_info.json").write_text(json.dumps(info), "utf-8-sig")
    write_requirements(folder, "llamafactory==0.9.5")
    return folder


@pytest.fixture(scope="module")
def real(folder):
    cases = [{"cwd": str(folder), "config": config} for config in CONFIGS.values()]
    return dict(zip(CONFIGS, oracle.ask(Path(__file__).with_name("oracle.py"), cases, "llamafactory"), strict=True))


def ours(name, folder, **options):
    return encoded_rows(write_config(folder / "train.yaml", CONFIGS[name]), folder, **options)


def assert_same(expected, name, folder, **options):
    rows, margin, context = ours(name, folder, **options)
    assert_same_rows(rows, expected, context.tokenizer)
    assert margin == 0


@pytest.mark.parametrize("name", CASES)
def test_rows_equal_llama_factorys_with_templates_read_from_its_source(name, folder, real):
    assert_same(real[name], name, folder, python=envs.python("llamafactory"))


@pytest.mark.parametrize("name", [name for name in CASES if name not in FROM_SOURCE])
def test_rows_equal_llama_factorys_without_it_installed(name, folder, real):
    assert_same(real[name], name, folder, requirements=folder / "requirements.txt")


def test_packed_answers_hold_the_same_trained_tokens(folder, real):
    def trained(rows):
        return sorted(token for ids, mask in rows for token, mark in zip(ids, mask, strict=True) if mark)

    assert trained(ours("packed sft", folder)[0]) == trained(real["packed sft"])


def test_packed_documents_are_the_same_stream_but_for_its_tail(folder, real):
    stream, theirs = (
        [token for ids, _ in rows for token in ids] for rows in (ours("packed pt", folder)[0], real["packed pt"])
    )
    assert stream[: len(stream) // 32 * 32] == theirs


@pytest.mark.parametrize("name", REFUSED)
def test_what_llama_factory_refuses_is_an_error(name, folder, real):
    _, cause, words = REFUSED[name]
    assert words in real[name]
    config = write_config(folder / "train.yaml", CONFIGS[name])
    assert cli.check(config, "--requirements", "requirements.txt", cwd=folder).causes[:1] == [cause]
