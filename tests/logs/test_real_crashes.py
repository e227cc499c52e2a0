"""Real jobs, crashed on purpose and explained from what they printed."""

import json
import socket
import subprocess
from pathlib import Path

import pytest

from dryfit.logs import diagnose
from tests.support import envs
from tests.support.cli import dryfit
from tests.support.models import tokenizer_folder

JOB = """\
import os, signal, sys
import torch, torch.distributed as dist

dist.init_process_group("gloo")
wte = torch.nn.Embedding(100, 4)
for step in range(1, 5):
    ids = torch.tensor([1, 2, 3])
    if step == 3 and dist.get_rank() == 1:
        if sys.argv[1] == "raise":
            ids[0] = 100
        if sys.argv[1] == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
    loss = wte(ids).sum().detach()
    dist.all_reduce(loss)
    print(f"step {step} loss {loss.item():.3f}")
dist.destroy_process_group()
"""


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def explain(tmp_path, fault, port):
    (tmp_path / "job.py").write_text(JOB)
    launcher = [envs.python("trl"), "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    with (tmp_path / "job.log").open("w") as log:
        command = [*launcher, f"--master_port={port}", "job.py", fault]
        subprocess.run(command, cwd=tmp_path, env=envs.activated("trl"), stdout=log, stderr=log, timeout=300)
    return dryfit("explain", "job.log", "--format", "json", cwd=tmp_path)


@pytest.mark.parametrize(("fault", "cause"), [("raise", "token-id-out-of-range"), ("kill", "host-out-of-memory")])
def test_one_rank_dies(tmp_path, listener, fault, cause):
    port = listener.getsockname()[1]
    listener.close()
    result = explain(tmp_path, fault, port)
    assert (result.code, result.causes) == (1, [cause])
    assert result.finding(cause)["evidence"][0]["rank"] == 1
    assert any("ChildFailedError" in echo for echo in result.json["echoes"])


def test_the_port_is_taken(tmp_path, listener):
    port = listener.getsockname()[1]
    result = explain(tmp_path, "none", port)
    assert result.causes == ["port-in-use"]
    assert result.finding("port-in-use")["facts"]["port"] == port


def test_the_libraries_own_errors(tmp_path):
    script = Path(__file__).with_name("library_faults.py")
    subprocess.run(
        [envs.python("trl"), script, tokenizer_folder()], cwd=tmp_path, env=envs.activated("trl"), check=True
    )
    logs = json.loads((tmp_path / "logs.json").read_text())
    found = [(cause, [finding.cause for finding in diagnose(log).errors], log) for cause, log in logs]
    assert [(cause, got, log[-300:]) for cause, got, log in found if got != [cause]] == []
