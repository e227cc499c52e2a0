"""Which program an error is blamed on, and what its stated release and its last update add."""

import io

import pytest

import dryfit
from dryfit.logs.reading import read
from dryfit.logs.regressions import Regression, read_regression
from tests.logs.samples import OUT_OF_MEMORY, SITE

SLIP = "TypeError: 'NoneType' object is not iterable"
DTYPE = "RuntimeError: expected scalar type Half but found Float"


def first(text):
    return dryfit.explain(io.BytesIO(text.encode())).errors[0]


def fixes(text):
    return [fix.summary for fix in first(text).fixes]


def crash(error, *files):
    """A file without a leading slash is an installed one."""
    paths = [file if file.startswith("/") else f"{SITE}/{file}" for file in files]
    frames = [f'  File "{path}", line 5, in {"work" if n else "<module>"}\n    go()\n' for n, path in enumerate(paths)]
    return "".join(["Traceback (most recent call last):\n", *frames, error, "\n"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"UnslothTrainingArguments gives an error\n{SLIP}", "Unsloth"),
        (f"vllm cannot serve unsloth/Own-7B-it, nor unsloth/Own-2B-it\n{SLIP}", "update vLLM"),
        (f"sglang stops\n{SLIP}\nvllm 0.6.3\nvllm==0.6.3\n", "update SGLang"),
        ("RuntimeError: param 7 already in registry", "update DeepSpeed"),
        (f"Error when I call get_peft_model_state_dict(model)\n{SLIP}", "update PEFT"),
        (f"Training fails\n{SLIP}\nI have peft==0.5.0", "update PEFT"),
        (crash(SLIP, "/usr/lib/python3.11/runpy.py", "acme_tune/cli.py", "transformers/own.py"), "update acme_tune"),
        (
            crash("TypeError: Client.__init__() got an unexpected keyword argument 'own'", "/a.py", "acme_api/net.py"),
            "update acme_api",
        ),
        (
            "ValueError: Model architectures ['Own'] are not supported for now. Supported architectures: []",
            "upgrade vLLM",
        ),
        ("My vllm server crashed\nRuntimeError: CUDA error: an illegal memory access was encountered", "vLLM"),
    ],
)
def test_the_first_fix_names_the_program(text, words):
    assert words in fixes(text)[0]


@pytest.mark.parametrize(
    "text",
    [
        crash(SLIP, "/srv/train.py", "transformers/own.py", "/srv/loss.py", "torch/own.py"),
        crash(SLIP, "/srv/train.py", "vllm/own.py", "/srv/reward.py", "/usr/lib/python3.11/json/own.py"),
        crash(DTYPE, "/srv/serve.py", "vllm/own.py", "/srv/model.py", "torch/own.py"),
        crash(DTYPE, "/srv/train.py", "trl/own.py"),
        crash("ValueError: the column own is empty", "llamafactory/own.py"),
        crash("FileNotFoundError: [Errno 2] No such file or directory: 'own'", "llamafactory/own.py"),
        f"After upgrading vllm from 0.6.1 to 0.6.2 I get an error\n{OUT_OF_MEMORY}",
    ],
)
def test_the_users_code_input_or_memory_comes_before_any_release(text):
    assert not any(word in fixes(text)[0].partition(";")[0] for word in ("update", "upgrade", "go back"))


def test_a_script_that_calls_an_unknown_package_does_not_blame_it():
    assert not any("acme_tables" in fix for fix in fixes(crash(SLIP, "/srv/train.py", "acme_tables/frame.py")))


def test_a_server_is_not_told_how_to_train():
    found = fixes(crash(DTYPE, "vllm/own.py", "torch/own.py"))
    assert "update vLLM" in found[0]
    assert not any("train" in fix for fix in found)


def test_a_dtype_error_in_a_frameworks_own_code_is_its_bug_first():
    assert "update verl" in fixes(crash(DTYPE, "verl/own.py", "torch/own.py"))[0]
    assert "bf16" in fixes(crash(DTYPE, "verl/own.py", "transformers/own.py"))[0]


@pytest.mark.parametrize(
    ("text", "versions"),
    [
        ("trl == 0.13.0", {"trl": "0.13.0"}),
        ("用swift3.2.1训练，当前peft的版本是0.14.0", {"ms-swift": "3.2.1", "peft": "0.14.0"}),
        ("Successfully installed vllm-0.8.1 peft-0.15.0", {"vllm": "0.8.1", "peft": "0.15.0"}),
        ("Name: deepspeed\nVersion: 0.15.4", {"deepspeed": "0.15.4"}),
        ("I am on version `0.9.4` of TRL", {"trl": "0.9.4"}),
        ("/srv/ms-swift-3.1.0.dev/swift/cli/sft.py", {"ms-swift": "3.1.0.dev0"}),
        ("pip install trl==0.13.0, as it works with peft 0.12.0", {}),
        ("Downloading vllm-0.8.1-cp38-abi3.whl", {}),
        ("/opt/envs/vllm-0.6.1/lib/python3.10/os.py and swift-7.5B", {}),
    ],
)
def test_versions_in_prose(text, versions):
    found = read([text + "\n"]).mentions.by_package
    assert {name: str(version) for name, version in found.items()} == versions


def test_an_old_release_is_said_to_be_old():
    assert "months or more behind" in first(f"SGLang 0.4.1 fails\n{SLIP}").explanation
    assert "behind" not in first(f"SGLang 99.0.0 fails\n{SLIP}").explanation


def test_a_library_that_the_framework_does_not_allow_moves_first():
    assert "transformers==4.46.1" in first(f"{SLIP}\nllamafactory 0.9.1\ntransformers 4.49.0").fixes[0].requirements
    assert "update LLaMA-Factory" in fixes(f"{SLIP}\nllamafactory 0.9.1\ntransformers 4.46.1")[0]


def test_a_library_from_long_after_the_framework_may_go_back():
    update, back, *_ = fixes(f"{SLIP}\nms-swift 3.1.0\naccelerate 1.10.0")
    assert "update ms-swift" in update
    assert back.startswith("take accelerate from the time of ms-swift 3.1.0")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("I updated peft from v0.10.0 to v0.11.0 and now it stops", Regression("peft", "0.10.0", "0.11.0")),
        ("Since upgrading to 0.5.2, nothing loads", Regression("", "", "0.5.2")),
        ("把vllm升级到0.7.0之后报错", Regression("vllm", "", "0.7.0")),
        ("The same script worked fine with trl 0.12.2.", Regression("trl", "0.12.2", "")),
        ("I upgraded from 0.5.1 to 0.5.2 and still get it", None),
        ("It does not work with 0.5.1", None),
        ("It works with 1.5B models", None),
        ("It works with Qwen 2.5 but not with this one", None),
        ("It works on Ubuntu 22.04 and with CUDA 12.1", None),
    ],
)
def test_what_a_report_says_of_an_update(text, said):
    assert read_regression(text) == said


def test_a_regression_comes_before_the_pages_fix():
    patch, back, usual, *_ = fixes(f"Error since I updated peft from 0.14.0 to 0.15.0\n{DTYPE}")
    assert patch.startswith("upgrade PEFT to 0.15.2")
    assert back == "go back to PEFT 0.14.0, which worked"
    assert "dtype" in usual


def test_a_flag_that_was_renamed_twice_gets_the_name_of_the_release_that_ran():
    refused = "ValueError: remaining_argv: ['--sft_type', 'lora']"
    assert fixes(f"{refused}\nms-swift 3.4.0")[0] == "change --sft_type to --train_type"
    assert fixes(crash(refused, "swift/llm/base.py"))[0] == "change --sft_type to --train_type"
    assert all(name in fixes(refused)[0] for name in ("--train_type", "--tuner_type"))


def test_a_model_with_its_own_code_needs_its_own_transformers_unless_a_framework_is_named():
    assert "`transformers_version`" in fixes(f"InternLM2 fails when I chat\n{SLIP}")[0]
    assert "update vLLM" in fixes(f"InternLM2 fails when I chat\n{SLIP}\nI serve it with vllm")[0]
