"""Errors as bug reports quote them: one line, often without a traceback or the exception's class."""

import io

import pytest

import dryfit

LIBRARY = '  File "/e/site-packages/{}", line 9, in f\n'
TRACEBACK = "Traceback (most recent call last):\n"


def first(text):
    return next(iter(dryfit.explain(io.BytesIO(text.encode())).errors), None)


# The text, its cause, and words of the first fix.
CASES = [
    (
        "I get SFTTrainer.__init__() got an unexpected keyword argument 'tokenizer'",
        "package-version-mismatch",
        "processing_class",
    ),
    ("it says No module named 'flash_attn' when I start", "package-missing", "install it"),
    (
        "TypeError: CustomTrainer.compute_loss() got an unexpected keyword argument 'num_items_in_batch'",
        "package-version-mismatch",
        "add num_items_in_batch",
    ),
    (
        "AttributeError: 'OwnForCausalLM' object has no attribute '_extract_past_from_model_output'",
        "package-version-mismatch",
        "transformers==4.48",
    ),
    (
        "AttributeError: 'TrainingArguments' object has no attribute 'model_init_kwargs'",
        "package-version-mismatch",
        "DPOConfig",
    ),
    ("AttributeError: 'LlamaForCausalLM' object has no attribute 'merge_and_unload'", "wrong-artifact", "PeftModel"),
    ("AttributeError: 'DistributedDataParallel' object has no attribute 'generate'", "unknown", "unwrap"),
    ("RuntimeError: Caught RuntimeError in replica 0 on device 0.", "launch-mismatch", "torchrun"),
    ("swift2.6执行训练报错KeyError: 'own_key'", "unknown", "update ms-swift"),
    ('sglang.launch_server gives KeyError "own_key"', "unknown", "update SGLang"),
    ("llama_model_quantize: failed to quantize: basic_ios::clear: iostream error", "disk-full", "folder exists"),
    ("With ZeRO-3 I get RuntimeError: 'weight' must be 2-D", "checkpoint-empty-shards", "launcher"),
    ("KeyError: 'loss'", "dataset-schema", "`labels`"),
    ("AttributeError: 'Own' object has no attribute 'steps'. Did you mean: 'step'?", "unknown", "another project"),
    ("ollama run falcon\nError: invalid file magic", "model-unsupported", "update Ollama"),
    ("With vllm: ValueError: Own only supports versions 2 and 3", "unknown", "update vLLM"),
    ('unsloth says "torch._dynamo.exc.Unsupported: hasattr"', "unknown", "upgrade unsloth"),
    (TRACEBACK + '  File "src/a.py", line 1, in <module>\n' + "TypeError: no", "unknown", "correct a.py"),
    ("It ends with KeyError: 'pixtral'", "model-unsupported", "upgrade transformers: install transformers==4.45"),
    (
        "ImportError: this needs `accelerate>=0.26.0`, which requires an update",
        "package-version-mismatch",
        "upgrade accelerate",
    ),
    ("ImportError: cannot import name 'TrainingArguments' from 'trl'", "unknown", "from transformers import"),
    ("ImportError: cannot import name 'prepare_model_for_training' from 'peft'", "unknown", "for_kbit_training"),
    (
        "ImportError: cannot import name '_expand_mask' from 'transformers.models.bloom.modeling_bloom'",
        "package-version-mismatch",
        "4.34.1",
    ),
    ("NameError: name 'LoraConfig' is not defined", "unknown", "from peft import LoraConfig"),
    (
        TRACEBACK + LIBRARY.format("trl/trainer/utils.py") + "NameError: name 'LoraConfig' is not defined",
        "package-missing",
        "install peft",
    ),
    (
        TRACEBACK + '  File "a.py", line 1, in <module>\n' + "NameError: name 'rows' is not defined",
        "unknown",
        "define rows",
    ),
    ("TypeError: Net.__init__() got an unexpected keyword argument 'width'", "unknown", "remove width where Net"),
    ("ModuleNotFoundError: No module named 'axolotl.utils.own'", "package-missing", "update the package"),
    ("ModuleNotFoundError: No module named 'google.protobuf'", "package-missing", "install it"),
    (TRACEBACK + LIBRARY.format("a/b.py") + '    raise OSError("No space left on device")', "disk-full", "free"),
    ("llama_model_load: invalid model file 'a.bin' (bad magic)", "wrong-artifact", "convert and quantize"),
    ('{"error":{"code":500,"message":"tools param requires --jinja flag"}}', "incompatible-options", "--jinja"),
    ("**> Error: llama runner process has terminated: error:own key**", "unknown", "update Ollama"),
    (
        "ollama run a\ncheck_tensor_dims: tensor 'blk.0.attn_q.weight' has wrong shape; expected 1, got 2",
        "checkpoint-shape-mismatch",
        "update Ollama",
    ),
    ("ValueError: remaining_argv: ['--ld_alpha', '0.5']", "unknown-flag", "upgrade ms-swift"),
    (
        "error loading model: unknown (magic, version) combination: 46554747, 00000003",
        "model-unsupported",
        "update llama.cpp",
    ),
    ("gguf_init_from_file: invalid magic characters 'tjgg'", "wrong-artifact", "GGUF file"),
    ("ValueError: Can not map tensor 'model.layers.0.mlp.up_proj.qweight'", "wrong-artifact", "16-bit"),
    ("Error: model requires more system memory (9.1 GiB) than is available (4.0 GiB)", "host-out-of-memory", "num_ctx"),
    ("Error: llama runner process has terminated: exit status 2", "unknown", "update Ollama"),
    ("vllm stops with TypeError: 'NoneType' object is not iterable", "unknown", "update vLLM"),
]


@pytest.mark.parametrize(("text", "cause", "words"), CASES)
def test_a_quoted_error_gets_its_cause_and_fix(text, cause, words):
    finding = first(text)
    assert (finding.cause, words in finding.fixes[0].summary) == (cause, True), finding.fixes


def test_a_running_job_may_print_such_words():
    assert first("No module named 'apex'\n{'loss': 1.2, 'epoch': 0.1}\n{'loss': 1.1, 'epoch': 0.2}\n") is None


def test_a_release_that_takes_any_keyword_is_no_fix_for_one_that_none_has():
    finding = first("TypeError: DPOTrainer.__init__() got an unexpected keyword argument 'my_own_weight'")
    assert not any("trl==" in fix.summary for fix in finding.fixes)


def test_no_update_is_suggested_where_the_users_own_code_failed():
    frames = LIBRARY.format("vllm/own.py") + '  File "/srv/reward.py", line 3, in score\n'
    finding = first(f"{TRACEBACK}{frames}TypeError: 'NoneType' object is not iterable\n")
    own, *others = finding.fixes
    assert own.summary.startswith("correct ")
    assert not any("update" in fix.summary for fix in others)


@pytest.mark.parametrize(
    ("text", "quoted"),
    [
        ('[Bug] it stops at raise RuntimeError(f"{name} was freed twice")', "was freed twice"),
        ("训练到一半报错ZeroDivisionError，怎么办", "ZeroDivisionError"),
        ("推理时报错KeyError：'own_key'", "KeyError: 'own_key'"),
        ("OwnCollator is only for audio models!", "is only for audio models"),
        ("It fails\n\nHello\nthe message is `out/own.json does not exist.` and no more\nThanks", "out/own.json"),
        ("I get not enough values to unpack (expected 3)", "ValueError: not enough"),
        ("### Describe the bug\nINFO starting\nit prints creating layer  Error: own fault", "own fault"),
        ("运行后提示 torchrun：未找到命令", "finds no program torchrun"),
        (TRACEBACK + LIBRARY.format("a/b.py") + "    assert rows > 0", "AssertionError"),
    ],
)
def test_a_report_that_plainly_shows_an_error_gets_a_finding(text, quoted):
    assert quoted in first(text).message


@pytest.mark.parametrize(
    "text",
    [
        "apex not found, using torch",
        "out does not exist, creating it",
        "INFO starting\nown.json not found\nINFO loading",
        "0 errors\nown.json not found\nloading\nready\n",
        "loading\nown.json not found\nloading\nready\n",
        "word error rate 0.3\nflash attention is not supported\n{'loss': 1.2}\n{'loss': 1.1}\n",
        "word error rate 0.3\n{'loss': 1.2}\n{'loss': 1.1}\nsample: the file does not exist\n",
        "[Bug] answers are too short\n- [x] I have not found the same issue\n\nHow do I make them longer?\nThanks",
    ],
)
def test_a_notice_is_no_error(text):
    assert first(text) is None
