import json
import shutil

import pytest

import dryfit as api
from dryfit.readers.scan import sizes
from tests.support import envs, models, swift
from tests.support.cli import dryfit
from tests.support.packages import write_requirements
from tests.support.rehearsal import LLAMA_8B

JOB = "trl sft --model_name_or_path model --dataset_name data --dtype bfloat16 --output_dir out --num_train_epochs 2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("计划")
    models.write_model(folder / "model", LLAMA_8B)
    chats = [swift.chat(f"Count to {n}.", " ".join(map(str, range(n % 150 + 1)))) for n in range(600)]
    models.write_jsonl(folder / "data" / "train.jsonl", chats)
    write_requirements(folder, "trl==1.21.0", "transformers==5.27.1")
    return folder


def run(folder, flags="--use_peft --num_processes 2", *options, command="plan", job=JOB):
    argv = [command, "--format", "json", "--requirements", "requirements.txt", *options]
    return dryfit(*argv, "--", *job.split(), *flags.split(), cwd=folder)


def row(plan, gpu, count):
    return next(each for each in plan["gpus"] if (each["gpu"], each["count"]) == (gpu, count))


def test_each_verdict_and_the_largest_batch_are_those_of_check(folder):
    plan = run(folder).json["plan"]
    assert (plan["steps"], plan["effective_batch"], plan["records_kept"]) == (76, 16, 600)
    for gpu, count in (("T4-16GB", 1), ("RTX-4090-24GB", 2), ("A100-40GB", 8)):

        def verdict(size, gpu=gpu, count=count):
            flags = f"--use_peft --num_processes {count} --per_device_train_batch_size {size}"
            return run(folder, flags, "--gpu", gpu, command="check").json["memory"]["verdict"]

        found = row(plan, gpu, count)
        assert found["verdict"] == verdict(8)
        assert verdict(found["largest_batch"] + 1) != "fits"
        assert not found["largest_batch"] or verdict(found["largest_batch"]) == "fits"
        assert (found["change"] is None) == (found["verdict"] == "fits")


def test_the_change_is_the_first_fix_of_check(folder):
    change = row(run(folder, "--num_processes 8").json["plan"], "A100-40GB", 8)["change"]
    finding = run(folder, "--num_processes 8", "--gpu", "A100-40GB", command="check").finding("gpu-out-of-memory")
    assert finding["fixes"][0]["summary"].startswith(f"{change.partition(' (')[0]}: ")


def test_time_follows_from_the_work_and_cost_from_the_named_gpus_price(folder):
    plan = run(folder, "--use_peft --num_processes 2", "--gpu", "H100-80GB", "--price", "3").json["plan"]
    positions = plan["tokens"] / (1 - plan["padding_share"])
    assert plan["flops"] == pytest.approx(6 * 7.5e9 * positions, rel=0.02)  # forward, again, and backward to the inputs
    own = row(plan, "H100-80GB", 2)
    assert own["hours"] == pytest.approx([plan["flops"] / (2 * 989e12 * share) / 3600 for share in (0.65, 0.2)], 1e-3)
    assert own["cost"] == pytest.approx([hours * 2 * 3 for hours in own["hours"]])
    assert plan["gpus"][0]["gpu"] == "H100-80GB"
    assert row(plan, "A100-80GB", 2)["cost"] is None
    assert row(plan, "T4-16GB", 2)["hours"] is None


@pytest.mark.parametrize("price", ["-1", "nan", "cheap"])
def test_a_wrong_price_is_refused(folder, price):
    result = run(folder, "", f"--price={price}")
    assert (result.code, "price" in result.err) == (2, True)


def test_an_unknown_value_names_the_option_that_supplies_it(folder):
    plan = run(folder, "--use_peft").json["plan"]
    assert (plan["steps"], plan["tokens"], plan["effective_batch"]) == (None, None, None)
    assert "--gpu-count" in plan["unknown"]["steps"]
    assert row(plan, "A100-80GB", 4)["steps"] == run(folder, "--use_peft", "--gpu-count", "4").json["plan"]["steps"]

    sliced = run(folder, "--use_peft --num_processes 1 --dataset_train_split train[10%:]").json["plan"]
    assert (sliced["steps"], "--rehearse" in sliced["unknown"]["steps"]) == (None, True)
    limited = run(folder, "--use_peft --num_processes 1 --dataset_streaming --max_steps 30").json["plan"]
    assert (limited["steps"], limited["tokens"], set(limited["unknown"])) == (30, None, {"records", "tokens", "hours"})


def test_rows_beyond_those_that_are_kept_are_taken_to_be_alike(folder, monkeypatch):
    exact = run(folder).json["plan"]
    monkeypatch.setattr(sizes, "MAX_ROWS", 300)
    rough = run(folder).json["plan"]
    assert (rough["steps"], exact["estimated"], "tokens" in rough["estimated"]) == (exact["steps"], [], True)
    assert rough["tokens"] == pytest.approx(exact["tokens"], rel=0.05)


def test_disk_full_uses_the_same_figure(folder, monkeypatch):
    flags = "--use_peft --num_processes 1 --packing --max_length 256 --save_steps 7"
    needed = run(folder, flags).json["plan"]["checkpoints"]["disk_bytes"]
    for free, figures in ((needed - 1, [needed]), (needed, [])):
        usage = shutil.disk_usage(folder)._replace(free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=usage: usage)
        report = api.check(f"{JOB} {flags}", cwd=folder, requirements=folder / "requirements.txt", runs_here=True)
        assert [each.facts["needed_bytes"] for each in report.findings if each.cause == "disk-full"] == figures


def test_a_server_gets_its_gpus(folder):
    plan = json.loads(dryfit("plan", "--format", "json", "--", "vllm", "serve", "model", cwd=folder).out)["plan"]
    assert (plan["steps"], plan["unknown"]) == (None, {})
    assert row(plan, "T4-16GB", 1)["verdict"] == "does-not-fit"
    assert 0 < row(plan, "A100-40GB", 1)["largest_batch"] < row(plan, "A100-40GB", 2)["largest_batch"]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_every_format_has_the_figures(folder, form):
    options = ("--format", form, "--lang", "zh" if form == "markdown" else "en")
    out = run(folder, "--use_peft --num_processes 2", *options).out
    assert "2 × A100-80GB" in out
    assert f"{run(folder).json['plan']['tokens']:,}" in out


SCRIPT = """
import datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
data = datasets.load_dataset("json", data_files="data/train.jsonl", split="train")
data = data.filter(lambda _, i: i % 3, with_indices=True)
data = data.map(lambda record: tokenizer.apply_chat_template(record["messages"], return_dict=True))
data = data.map(lambda row: {"labels": row["input_ids"]})
arguments = transformers.TrainingArguments("out", per_device_train_batch_size=3, gradient_accumulation_steps=2)
model = transformers.AutoModelForCausalLM.from_pretrained("model")
transformers.Trainer(model, arguments, transformers.DataCollatorForSeq2Seq(tokenizer), data).train()
"""


def test_a_script_is_planned_from_a_rehearsal(folder):
    (folder / "train.py").write_text(SCRIPT)
    read = dryfit("plan", "--format", "json", "--python", envs.python("trl"), "train.py", cwd=folder).json
    assert (read["plan"]["steps"], read["next_command"].startswith("dryfit plan --rehearse ")) == (None, True)

    seen = api.plan("train.py", cwd=folder, python=envs.python("trl"), rehearse=True).plan
    records = (folder / "data" / "train.jsonl").read_text().splitlines()
    models.write_jsonl(folder / "kept" / "train.jsonl", [json.loads(line) for i, line in enumerate(records) if i % 3])
    same = run(folder, "--dataset_name kept --num_processes 1 --num_train_epochs 3").json["plan"]
    assert (seen.records, seen.steps, seen.tokens, seen.estimated) == (400, 3 * 67, same["tokens"], ())
    assert len(seen.gpus) == len(same["gpus"])


def test_a_plain_trainer_takes_a_batch_for_each_gpu_that_it_sees(folder):
    script = "import datasets, trl\ndata = datasets.load_dataset('data', split='train')\n"
    (folder / "own.py").write_text(f"{script}trl.SFTTrainer('model', trl.SFTConfig('out'), train_dataset=data).train()")
    plans = [run(folder, "", "--gpu-count", count, job="python own.py").json["plan"] for count in ("1", "4")]
    assert [(plan["effective_batch"], plan["steps"]) for plan in plans] == [(8, 3 * 75), (32, 3 * 19)]


def test_a_time_that_is_unknown_says_why(folder):
    assert (
        "speed of 24 GiB" in run(folder, "--use_peft --num_processes 1", "--gpu", "24").json["plan"]["unknown"]["hours"]
    )


@pytest.mark.releases
def test_packed_rows_make_the_same_steps_in_a_rehearsal(folder):
    flags = "--use_peft --num_processes 1 --packing --max_length 512"
    read, seen = (
        api.plan(f"{JOB} {flags}", cwd=folder, python=envs.python("trl"), rehearse=rehearse).plan
        for rehearse in (False, True)
    )
    assert (seen.steps, seen.tokens) == (read.steps, read.tokens)


@pytest.mark.releases
def test_the_job_trains_with_the_sharding_that_fix_adds(folder, tmp_path):
    (folder / "full.sh").write_text(f"{JOB} --num_processes 8\n")
    options = ("--python", envs.python("trl"), "--gpu", "A100-40GB")
    assert dryfit("fix", *options, "--out", tmp_path / "fixed", "full.sh", cwd=folder).code == 0
    assert '"stage": 3' in (tmp_path / "fixed" / "launch.sh").read_text()
    report = api.rehearse(tmp_path / "fixed" / "launch.sh", python=envs.python("trl"), gpu="A100-40GB", proofs=False)
    assert (report.verdict, report.memory.verdict) == ("pass", "fits"), str(report)
