"""Ids and labels against those of TRL's own scripts and collators."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import envs, trl

COMMON = "--output_dir out --use_cpu --bf16 false --report_to none"

# Method, model, data, flags, and the releases that can run it.
CASES = [
    ("sft", "smol", "messages", "{length} 96", ""),
    ("sft", "bos", "messages", "", ""),
    ("sft", "qwen", "tools", "", "0.19"),
    ("sft", "llama", "tools", "", "0.19"),
    ("sft", "thinking", "messages", "", "0.19"),
    ("sft", "smol", "sharegpt", "", "0.15"),
    ("sft", "bos", "plain", "{length} 64", ""),
    ("sft", "smol", "body", "--dataset_text_field body", ""),
    ("sft", "bos", "completion", "{length} 48", ""),
    ("sft", "smol", "completion", "--completion_only_loss false --eos_token '<|endoftext|>'", "0.17"),
    ("sft", "smol", "chat-completion", "{length} 128", "0.15"),
    ("sft", "thinking", "chat-completion", "", "0.19"),
    ("sft", "marked", "tools", "--assistant_only_loss {length} 300", "0.19"),
    ("sft", "marked", "chat-completion", "--assistant_only_loss", "0.20"),
    ("sft", "qwen", "tools", "--assistant_only_loss", "1.9"),
    ("sft", "thinking", "messages", "--assistant_only_loss", "1.1"),
    ("sft", "smol", "messages", "--assistant_only_loss --truncation_mode keep_end {length} 80", "1.21"),
    ("sft", "smol", "messages", "--chat_template_path marked.jinja --assistant_only_loss", "0.19"),
    ("sft", "smol", "messages", "{packing} {length} 96", "0.20"),
    ("sft", "smol", "labels", "{length} 40", "0.19"),
    ("sft", "smol", "masks", "--completion_only_loss true", "0.17"),
    ("dpo", "bos", "pairs", "{pair}", ""),
    ("dpo", "smol", "chat-pairs", "{pair}", ""),
    ("dpo", "thinking", "implicit", "", "0.19"),
    ("dpo", "smol", "implicit-text", "", ""),
    ("kto", "bos", "unpaired", "{kto}", ""),
    ("kto", "smol", "chat-unpaired", "{kto}", ""),
    ("kto", "smol", "chat-pairs", "", ""),
    ("reward", "bos", "pairs", "--max_length 80", "0.24"),
    ("reward", "qwen", "implicit", "", "0.24"),
]

# Each release whose preparation differs from the one before, on a transformers of its time.
OLDER = [
    *((release, "swift-3.4.0-trl-0.16") for release in ("0.13.0", "0.15.2", "0.16.1", "0.17.0", "0.19.1")),
    *((release, "trl-0.24") for release in ("0.20.0", "0.23.1", "0.24.0", "0.26.2", "0.28.0", "0.29.1")),
    *((release, "swift") for release in ("1.3.0", "1.9.2", "1.14.2")),
]


def numbers(release):
    return tuple(int(part) for part in release.split(".") if part)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    trl.write_model(folder / "smol")
    trl.write_model(folder / "bos", "llama3", bos=True)
    for name, template in {"qwen": "qwen2_5", "llama": "llama3_1", "thinking": "qwen3"}.items():
        trl.write_model(folder / name, template)
    trl.write_model(folder / "marked", "qwen2_5_training")
    (folder / "marked.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}\n{% endfor %}"
    )
    for kind in {case[2] for case in CASES}:
        trl.write_data(folder, kind)
    return folder


def commands(release):
    at = numbers(release)
    spellings = {
        "length": "--max_seq_length" if at < (0, 16) else "--max_length",
        "pair": "--max_prompt_length 30 --max_completion_length 20" if at < (0, 29) else "--max_length 70",
        "packing": "" if (0, 27) <= at < (0, 29) else "--packing",  # which then splits rows; dryfit keeps them whole
        "kto": "--max_length 70" + " --max_prompt_length 30" * (at < (0, 27)),
    }
    if at[:2] == (0, 29):
        spellings["pair"] = ""  # it cuts in its loss function, after the collator
    return [
        f"trl {method} --model_name_or_path {model} --dataset_name {data} {flags.format(**spellings)} {COMMON}"
        for method, model, data, flags, since in CASES
        if at >= numbers(since)
    ]


def differences(folder, asked, answers, **site):
    """Where an encoder claims a margin, only its lengths are held to it."""
    found = []
    for command, answer in zip(asked, answers, strict=True):
        if "error" in answer:
            found.append((command, answer["error"]))
            continue
        context = trl.read_job(command, folder, *site.get("pins", ()), **site.get("options", {}))
        own, margin = trl.rows(context), context.job.data[0].encoder.margin
        lengths = [sum(len(ids) for ids, _ in rows) for rows in (own, answer["rows"])]
        if abs(lengths[0] - lengths[1]) > margin * lengths[1] or (not margin and own != answer["rows"]):
            found.append(
                (command, next((a, b) for a, b in zip([*own, None], [*answer["rows"], None], strict=False) if a != b))
            )
    return found


def test_rows_equal_the_current_releases(folder):
    asked = commands("1.21.0")
    assert differences(folder, asked, trl.real(folder, asked), options={"python": envs.python("trl")}) == []


@pytest.mark.releases
@pytest.mark.parametrize(("release", "environment"), OLDER)
def test_rows_equal_an_older_releases(folder, release, environment):
    asked = commands(release)
    answers = trl.real(folder, asked, environment, release)
    assert differences(folder, asked, answers, pins=[f"trl=={release}"]) == []


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-200, 200) | st.sampled_from(["", "user", "assistant", "你好 ", "[]"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "from", "value", "tool_calls", "messages"]), inner, max_size=3
        )
    ),
    max_leaves=8,
)
FIELDS = (
    "messages conversations prompt completion chosen rejected label text tools chat_template_kwargs input_ids labels"
)


@pytest.fixture(scope="module")
def encoders(folder):
    asked = [(command, release) for release in ("0.13.0", "0.17.0", "1.21.0") for command in commands(release)]
    contexts = [trl.read_job(command, folder, f"trl=={release}") for command, release in asked]
    return {context.job.data[0].encoder for context in contexts}, contexts[0].tokenizer


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(sorted({case[2] for case in CASES})), st.sampled_from(FIELDS.split()), VALUES)
def test_a_record_with_any_value_is_encoded_or_rejected(encoders, kind, field, value):
    for encoder in encoders[0]:
        encoded = encoder.encode([{**trl.records(kind, 1)[0], field: value}], encoders[1])
        assert encoded.rows or encoded.rejections
