"""A script's own loss on the logits of a frozen second model: the rehearsal's figure against the real peak."""

import subprocess
from pathlib import Path

import pytest

from tests.support import envs
from tests.support.models import write_model
from tests.support.rehearsal import rehearse

pytestmark = pytest.mark.releases

SCRIPT = """
import copy, torch, transformers
from torch.nn import functional as F

def load(name):
    config = transformers.AutoConfig.from_pretrained(name)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

def scores(model, ids):
    return model(ids).logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))

def distilled(ids):
    output = model(ids, labels=ids, use_cache=False)
    with torch.no_grad():
        theirs = teacher(ids)
    soft = F.kl_div(F.log_softmax(output.logits / 2, -1), F.softmax(theirs.logits / 2, -1), reduction="batchmean")
    return output.loss + soft

def preferred(chosen, rejected):
    ids = torch.cat([chosen, rejected])
    own = scores(model, ids)
    with torch.no_grad():
        good, bad = (own - scores(teacher, ids)).chunk(2)
    return -F.logsigmoid((own.chunk(2)[0] - own.chunk(2)[1]) - (good - bad)).mean()

model = load("model")
teacher = {teacher}
optimizer = torch.optim.AdamW(model.parameters(), 1e-5, foreach=True)
sides = torch.randint(9, 900, (6, 2, {length}))
rows = [dict(chosen_input_ids=a, rejected_input_ids=b) if {pairs} else a for a, b in sides]
for batch in torch.utils.data.DataLoader(rows, 2):
    (preferred(*batch.values()) if {pairs} else distilled(batch)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
MEASURED = """
import runpy, fake_trace
fake_trace.like_cuda()
with fake_trace.Counter() as counter:
    runpy.run_path("train.py")
print(counter.peak)
"""


@pytest.mark.parametrize(
    ("teacher", "pairs", "length"),
    [("load('large')", False, 128), ("load('large')", False, 16), ("copy.deepcopy(model)", True, 64)],
    ids=["distillation", "short rows", "preference"],
)
def test_within_two_percent_of_the_real_peak(tmp_path, teacher, pairs, length):
    write_model(tmp_path / "model")
    write_model(tmp_path / "large", {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6})
    (tmp_path / "train.py").write_text(SCRIPT.format(teacher=teacher, pairs=pairs, length=length))
    result = rehearse(tmp_path, "--no-proofs", "train.py")
    assert result.json["memory"], result.json["skipped"]
    env = {**envs.OFFLINE, "PYTHONPATH": str(Path(__file__).parent)}
    real = subprocess.check_output([envs.python("trl"), "-c", MEASURED], cwd=tmp_path, env=env)
    assert result.json["memory"]["allocated_bytes"] == pytest.approx(int(real.split()[-1]), rel=0.02)
