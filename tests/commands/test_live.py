"""`dryfit.check(trainer)`, in a process that has the real transformers, PEFT and TRL."""

import json
import os
import subprocess
import sys

import pytest

import dryfit
from tests.support import envs
from tests.support.models import write_model
from tests.support.runs import JOBS, result_in


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    write_model(folder / "model")
    (folder / "tmp").mkdir()
    command = [envs.python("trl"), JOBS / "live_trainer.py", json.dumps(sys.path)]
    env = {**os.environ, **envs.OFFLINE, "TMPDIR": str(folder / "tmp"), "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert not list((folder / "tmp").glob("dryfit*"))
    assert "stepped aside" not in done.stderr
    return result_in(done.stdout, done.stderr)


def serious(result):
    return [cause for cause, severity in result["findings"] if severity != "note"]


@pytest.mark.parametrize("name", ["restless", "draining", "once", "stream", "sft"])
def test_the_losses_are_the_same_after_a_check(live, name):
    result = live[name]
    assert result["same"]
    assert len(result["with"]) == 3
    assert result["with"] == result["without"]
    assert (result["verdict"], serious(result)) == ("partial" if name == "once" else "pass", []), result["text"]


def test_a_stream_that_can_be_read_once_is_named(live):
    assert "would use up a generator" in live["once"]["text"]


@pytest.mark.parametrize(
    ("name", "causes"),
    [
        ("healthy", []),
        ("ignored", []),
        ("no eos", ["eos-not-learned"]),
        ("pad is eos", ["eos-not-learned"]),
        ("shifted", ["labels-misaligned"]),
        ("masked", ["all-labels-masked"]),
        ("padded", ["padding-trained"]),
        ("overlap", ["train-eval-overlap"]),
        ("no context", ["content-dropped"]),
        ("bad id", ["token-id-out-of-range"]),
        ("ragged", ["ragged-batch"]),
    ],
)
def test_the_row_rules_judge_it(live, name, causes):
    assert serious(live[name]) == causes, live[name]["text"]
    assert "dryfit-" not in live[name]["text"]


def test_a_finding_names_the_record(live):
    assert "record 27" in live["bad id"]["text"]


def test_a_finding_names_the_users_line_and_none_of_dryfits(live):
    assert "live_trainer.py:" in live["no eos"]["text"]
    assert "commands/live.py" not in live["no eos"]["text"]


def test_memory_is_predicted(live):
    assert (live["memory"]["verdict"], live["memory"]["fits"]) == ("pass", "fits"), live["memory"]["text"]


def test_another_object_is_wrong_usage():
    with pytest.raises(dryfit.UsageError, match="not dict"):
        dryfit.check({"model": "gpt2"})
