"""Faulty jobs and their healthy twins, through the command line, and against the real scripts."""

import json
import shlex

import pytest

from tests.support import envs, models, trl
from tests.support.cli import check, dryfit
from tests.support.packages import write_requirements

CPU = "--output_dir out --use_cpu --bf16 false --max_steps 1 --report_to none --save_strategy no"
SFT = "trl sft --model_name_or_path smol --dataset_name"
KTO = "trl kto --model_name_or_path smol --dataset_name unpaired --per_device_train_batch_size"
GRPO = "trl grpo --model_name_or_path smol --dataset_name prompts --reward_funcs think_format_reward"
GRPO += " --max_completion_length 2 --num_generations 4"
BEST = f"{SFT} split --load_best_model_at_end --eval_strategy steps --eval_steps 2 --save_strategy steps"
LORA = f"{SFT} messages --use_peft --lora_target_modules q_proj"

# The cause, what the real program says, the faulty job and its twin.
CASES = {
    "renamed": ("unknown-flag", "not used", f"{SFT} messages --max_seq_length 512", f"{SFT} messages --max_length 512"),
    "halves": ("incompatible-options", "At most one", f"{SFT} messages --bf16 true --fp16", f"{SFT} messages"),
    "best": ("incompatible-options", "round multiple", f"{BEST} --save_steps 3", f"{BEST} --save_steps 4"),
    "no-split": (
        "dataset-not-found",
        "'test'",
        f"{SFT} messages --eval_strategy epoch",
        f"{SFT} split --eval_strategy epoch",
    ),
    "file": ("dataset-not-found", "Hub", f"{SFT} messages/train.jsonl", f"{SFT} messages"),
    "field": ("dataset-schema", "'text'", f"{SFT} body", f"{SFT} body --dataset_text_field body"),
    "prompt": ("dataset-schema", "'completion'", f"{SFT} prompts", f"{SFT} chat-completion"),
    "null": ("dataset-schema", "Error", f"{SFT} null", f"{SFT} messages"),
    "text": ("dataset-schema", "not conversational", f"{SFT} plain --assistant_only_loss", f"{SFT} plain"),
    "unmarked": (
        "chat-template-error",
        "not training-compatible",
        f"{SFT} messages --assistant_only_loss --chat_template_path plain.jinja",
        f"{SFT} messages --assistant_only_loss",
    ),
    "eos": (
        "tokenizer-mismatch",
        "not found",
        f"{SFT} plain --eos_token '</s>'",
        f"{SFT} plain --eos_token '<|endoftext|>'",
    ),
    "head": ("incompatible-options", "lm_head", f"{LORA} v_proj lm_head", f"{LORA} v_proj"),
    "kto": ("batch-size-arithmetic", "must be > 1", f"{KTO} 1", f"{KTO} 2"),
    "groups": (
        "batch-size-arithmetic",
        "must be divisible",
        f"{GRPO} --per_device_train_batch_size 3",
        f"{GRPO} --per_device_train_batch_size 2 --gradient_accumulation_steps 2",
    ),
    "round": (
        "batch-size-arithmetic",
        "must be divisible",
        f"{GRPO} --per_device_train_batch_size 3 --generation_batch_size 8",
        f"{GRPO} --per_device_train_batch_size 2 --generation_batch_size 8",
    ),
    "unquoted": ("unknown-flag", "False is not a valid", "trl sft --config no.yaml", "trl sft --config quoted.yaml"),
}
FIXABLE = ["renamed", "halves", "best", "file", "eos", "head", "kto", "groups", "round", "unquoted"]


def on_cpu(command):
    words = command.split(" ", 2)
    return f"{words[0]} {words[1]} {CPU} {words[2]}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    trl.write_model(folder / "smol")
    for kind in ("messages", "body", "plain", "prompts", "chat-completion", "unpaired", "chat-pairs"):
        trl.write_data(folder, kind)
    trl.write_data(
        folder, "null", [*trl.records("messages"), {"messages": [trl.turn("user", "Hi"), trl.turn("assistant", None)]}]
    )
    for split in ("train", "test"):
        models.write_jsonl(folder / "split" / f"{split}.jsonl", trl.records("messages"))
    (folder / "plain.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    for name, value in (("no", "no"), ("quoted", '"no"')):
        (folder / f"{name}.yaml").write_text(
            f"model_name_or_path: smol\ndataset_name: messages\neval_strategy: {value}\n"
        )
    return folder


def checked(command, folder, *pins):
    site = ("--requirements", write_requirements(folder, *pins)) if pins else ("--python", envs.python("trl"))
    return check(*site, "--", *shlex.split(command), cwd=folder)


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_and_its_twin_passes(folder, name):
    cause, _, faulty, twin = CASES[name]
    assert checked(on_cpu(faulty), folder).causes == [cause]
    assert checked(on_cpu(twin), folder).code == 0


@pytest.mark.parametrize(
    ("roles", "causes"),
    [("user", ["dataset-schema"]), ("assistant user", ["dataset-schema"]), ("user assistant user", [])],
)
def test_a_conversation_needs_an_answer(folder, roles, causes):
    trl.write_data(folder, "turns", [{"messages": [trl.turn(role, "Hi") for role in roles.split()]}])
    assert checked(on_cpu(f"{SFT} turns"), folder, "trl==1.21.0").causes == causes


def test_the_real_scripts_fail_and_start_where_dryfit_says(folder):
    answers = iter(trl.real(folder, [on_cpu(command) for case in CASES.values() for command in case[2:]]))
    for name, (_, says, _, _) in CASES.items():
        assert says in next(answers).get("error", ""), name
        assert "error" not in next(answers), name


@pytest.mark.parametrize("name", FIXABLE)
def test_the_automatic_fix_works(folder, tmp_path, name):
    job = shlex.split(on_cpu(CASES[name][2]))
    options = ["--python", envs.python("trl"), *["--unsafe-fixes"] * (name in ("head", "kto", "groups", "round"))]
    assert dryfit("fix", *options, "--out", tmp_path / "fixed", "--", *job, cwd=folder).code == 0


@pytest.mark.parametrize(
    ("release", "flags", "causes"),
    [
        ("0.13.0", "--max_seq_length 512 --torch_dtype bfloat16", ["eos-not-learned"]),
        ("0.13.0", "--packing --max_seq_length 512", []),
        ("0.13.0", "--packing --max_seq_length 8192", ["dataset-empty"]),
        ("0.15.2", "--max_length 512", ["unknown-flag", "eos-not-learned"]),
        ("0.16.0", "", ["eos-not-learned"]),
        ("0.16.1", "--max_seq_length 512", []),
        ("0.19.1", "--assistant_only_loss", ["all-labels-masked"]),
        ("0.20.0", "--max_seq_length 512", ["unknown-flag"]),
        ("1.21.0", "--assistant_only_loss --num_processes 2", []),
        ("1.21.0", "--torch_dtype bfloat16", ["unknown-flag"]),
    ],
)
def test_a_release_is_read_by_its_own_flags_and_ways(folder, release, flags, causes):
    assert checked(f"{SFT} messages --output_dir out {flags}", folder, f"trl=={release}").causes == causes


@pytest.mark.parametrize(
    ("release", "flags", "dtype", "loss", "checkpointing", "precision", "upcast", "adapter"),
    [
        ("0.13.0", "", "float32", "full", False, "no", "none", "float32"),
        ("0.13.0", "--load_in_4bit --bf16", "float16", "full", False, "bf16", "norms", "float32"),
        ("0.13.0", "--load_in_4bit --fp16 --use_liger", "float16", "full", False, "fp16", "all", "float32"),
        ("0.24.0", "--dtype auto", "auto", "full", True, "bf16", "none", "float32"),
        ("0.25.1", "--load_in_8bit --dtype float16 --fp16", "float16", "full", True, "fp16", "norms", "float32"),
        ("1.21.0", "--load_in_4bit", "float32", "chunked", True, "bf16", "none", "bfloat16"),
    ],
)
def test_the_job_holds_what_memory_depends_on(
    folder, release, flags, dtype, loss, checkpointing, precision, upcast, adapter
):
    job = trl.read_job(f"{SFT} messages --use_peft {flags}", folder, f"trl=={release}").job
    assert (job.model.dtype.value, job.model.upcast, job.lora.dtype) == (dtype, upcast, adapter)
    training = job.training
    assert (training.liger is not None) == ("liger" in flags)
    assert (training.loss, training.checkpointing.value, training.mixed_precision.value) == (
        loss,
        checkpointing,
        precision,
    )


@pytest.mark.parametrize(
    ("command", "world"),
    [
        (f"{SFT} messages --accelerate_config zero3 --num_processes 4", 4),
        (f"{SFT} messages --accelerate_config fsdp2", 8),
        (f"{SFT} messages --nproc_per_node 2 --nnodes 3", 6),
        (f"env CUDA_VISIBLE_DEVICES=0,3 {SFT} messages", 2),
        (f"{SFT} messages --fsdp full_shard", None),
        ("torchrun --nproc_per_node 2 -m trl.scripts.sft --model_name_or_path smol --dataset_name messages", 2),
    ],
)
def test_the_ranks_that_the_command_line_starts(folder, command, world):
    result = checked(command, folder, "trl==1.21.0")
    assert (result.json["job"]["world_size"], result.code) == (world, 0)


@pytest.mark.parametrize(("release", "ignored"), [("0.24.0", True), ("0.26.2", False)])
def test_a_loading_option_that_the_script_ignores(folder, release, ignored):
    result = checked(f"{GRPO} --load_in_4bit --use_peft", folder, f"trl=={release}")
    assert [(f["severity"], f["cause"]) for f in result.json["findings"]] == [("warning", "unknown-flag")] * ignored


@pytest.mark.parametrize(("rest", "causes"), [("", ["dataset-not-found"]), ("$FLAGS", [])])
def test_a_missing_data_set_may_be_in_an_unknown_word(folder, rest, causes):
    assert check("-", stdin=f"trl sft --model_name_or_path smol {rest}", cwd=folder).causes == causes


def test_an_unknown_release_is_the_newest_that_takes_the_flags(folder):
    result = check("--", *shlex.split(f"{SFT} messages --max_seq_length 512"), cwd=folder)
    assert result.code == 0
    assert any("TRL 0.19" in skipped["reason"] for skipped in result.json["skipped"])


@pytest.mark.parametrize(
    ("name", "keys", "method"),
    [
        ("job", {"dataset_name": "messages", "per_device_train_batch_size": 2}, "sft"),
        ("job", {"dataset_name": "chat-pairs"}, "dpo"),
        ("job", {"datasets": [{"path": "json", "data_files": "unpaired/*.jsonl"}]}, "kto"),
        ("job", {"dataset_name": "prompts", "num_generations": 4}, "grpo"),
        ("reward", {"dataset_name": "chat-pairs"}, "reward"),
    ],
)
def test_a_yaml_file_alone_tells_its_method(folder, name, keys, method):
    lines = [f"{key}: {json.dumps(value)}\n" for key, value in {"model_name_or_path": "smol", **keys}.items()]
    (folder / f"{name}.yaml").write_text("".join(lines))
    result = check(f"{name}.yaml", cwd=folder)
    assert (result.json["job"]["command"].split()[1], result.code) == (method, 0)
