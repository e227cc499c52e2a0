"""Ids and labels against those of Axolotl's own preprocessing."""

import pytest

from tests.support import axolotl, envs, trl

SHAREGPT = {"field_messages": "conversations", "message_property_mappings": {"role": "from", "content": "value"}}
OWN_FORMAT = {
    "field_instruction": "prompt",
    "field_output": "completion",
    "system_prompt": "Be brief.\n",
    "format": "[INST] {instruction} [/INST]",
    "no_input_format": "[INST] {instruction} [/INST]",
}


def entry(kind, type="chat_template", **keys):
    return {"dataset": {"path": f"{kind}/train.jsonl", "type": type, **keys}}


CASES = [
    entry("messages") | {"sequence_len": 160},
    entry("messages") | {"sequence_len": 100, "excess_length_strategy": "truncate"},
    entry("messages") | {"chat_template": "chatml", "train_on_inputs": True},
    entry("messages", train_on_eos="last"),
    entry("messages", train_on_eos="all", roles_to_train=["assistant", "system"]),
    entry("messages", drop_system_message=True) | {"chat_template": "qwen3"},
    entry("messages") | {"chat_template": "llama3", "tokens": ["<|eot_id|>"], "eot_tokens": ["<|eot_id|>"]},
    entry("messages") | {"base_model": "bos", "special_tokens": {"eos_token": "<|eot_id|>"}},
    entry("tools") | {"chat_template": "qwen_25"},
    entry("sharegpt", **SHAREGPT),
    entry("alpaca", "alpaca") | {"base_model": "bos", "sequence_len": 128},
    entry("alpaca", "alpaca:chat") | {"train_on_inputs": True},
    entry("alpaca", "alpaca:chatml"),
    entry("alpaca", "alpaca:phi"),
    entry("completion", OWN_FORMAT),
    entry("plain", "completion") | {"base_model": "bos", "sequence_len": 32},
    entry("segments", "input_output"),
    entry("tokenized", None) | {"sequence_len": 64},
]


@pytest.mark.releases
def test_rows_equal_the_real_preprocessing(folder):
    paths = [axolotl.write_config(folder, f"case{index}", **case) for index, case in enumerate(CASES)]
    pairs = axolotl.write_config(
        folder, "dpo", rl="dpo", **entry("chat-pairs", "chat_template.default", field_messages="prompt")
    )
    *answers, paired = axolotl.real([*paths, pairs])
    for case, path, answer in zip(CASES, paths, answers, strict=True):
        assert {"rows": trl.rows(trl.read_job(str(path), folder, python=envs.python("axolotl")))} == answer, case
    context = trl.read_job(str(pairs), folder)
    assert {"texts": sorted(context.tokenizer.decode(ids) for ids, _ in trl.rows(context))} == paired


def test_only_the_answers_and_their_ends_are_trained(folder):
    turns = [("user", "你好"), ("assistant", "你好！"), ("user", "Again?"), ("assistant", "Yes.")]
    trl.write_data(folder, "one", [{"messages": [trl.turn(*turn) for turn in turns]}])
    context = trl.read_job(str(axolotl.write_config(folder, chat_template="chatml", **entry("one"))), folder)
    [(ids, mask)] = trl.rows(context)
    trained = [token for token, bit in zip(ids, mask, strict=True) if bit]
    assert context.tokenizer.decode(trained) == "你好！<|im_end|>Yes.<|im_end|>"
