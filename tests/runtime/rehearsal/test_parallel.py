"""FSDP really shards on two CPU ranks, and the observed job keeps the engine that was asked for."""

import pytest

from dryfit.commands import rehearse as command
from dryfit.runtime.observed.job import Built, observed_context
from tests.support.models import write_model
from tests.support.rehearsal import COMMANDS, rehearse, write_job

pytestmark = pytest.mark.releases

ROWS = """
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

rows = [{"input_ids": torch.arange(n, n + 12), "labels": torch.arange(n, n + 12)} for n in range(10, 74)]
"""
TRAINER = """
arguments = TrainingArguments("out", bf16=True, fsdp="full_shard auto_wrap", fsdp_config={config})
trainer = Trainer(AutoModelForCausalLM.from_pretrained("model"), arguments, train_dataset=rows)
{before}
trainer.train()
trainer.save_model()
"""
# A layer whose sharded form has a GPU kernel only.
ONLY_ON_GPU = """
from torch.distributed.fsdp import FSDPModule
def refuse(module, args):
    assert not isinstance(module, FSDPModule), "no kernel for the CPU"
trainer.model.register_forward_pre_hook(refuse)
"""
DIRECT = """
import os, torch
from torch import distributed, nn
from torch.distributed import device_mesh, fsdp

distributed.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
wrap = fsdp.FullyShardedDataParallel


def first(**options):
    return lambda model: wrap(model, device_id=torch.cuda.current_device(), **options)


def second(model):
    mesh = device_mesh.init_device_mesh("cuda", (distributed.get_world_size(),))
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16)
    return fsdp.fully_shard(model.cuda(), mesh=mesh, mp_policy=policy, offload_policy=fsdp.CPUOffloadPolicy())


for shard in (
    first(sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD, mixed_precision=fsdp.MixedPrecision(torch.bfloat16)),
    first(sync_module_states=True, cpu_offload=fsdp.CPUOffload(True)),
    second,
):
    model = shard(nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)))
    held = sum(getattr(each, "_local_tensor", each).numel() for each in model.parameters())
    assert held == 400, f"this rank holds {held} of 800 parameters"
    optimizer = torch.optim.AdamW(model.parameters())
    rows = torch.arange(48).view(8, 6)
    for ids in torch.utils.data.DataLoader(rows, 2, sampler=torch.utils.data.DistributedSampler(rows)):
        nn.functional.cross_entropy(model(ids.cuda()).transpose(1, 2), ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    if isinstance(model, wrap):
        with wrap.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(True, True)):
            assert all(each.isfinite().all() for each in model.state_dict().values())
"""


@pytest.fixture
def layouts(monkeypatch):
    """The engine, stage and world size of each observation that is judged."""
    seen, judge = [], command.judge

    def noting(folder, launched, target, read_job, *rules):
        parallel = Built.read(folder)["parallel"]
        world = observed_context(folder, launched, target, read_job).job.parallel.world_size
        seen.append((parallel.get("engine"), parallel.get("stage"), world))
        return judge(folder, launched, target, read_job, *rules)

    monkeypatch.setattr(command, "judge", noting)
    return seen


def launch(folder, script):
    write_model(folder / "model")
    (folder / "train.py").write_text(script)
    return rehearse(folder, "--", "torchrun", "--nproc_per_node", "8", "train.py")


def checked(result):
    assert result.code in (0, 4), result.out
    assert not any("could not rehearse" in skip["reason"] for skip in result.json["skipped"]), result.out
    return result.json["checked"]


def test_version_1_from_an_accelerate_config(tmp_path, layouts):
    write_job(tmp_path, {}, tokens=100)
    (tmp_path / "train.sh").write_text(f"{COMMANDS['trl sft']} --accelerate_config fsdp1")
    result = rehearse(tmp_path, "train.sh")
    assert {"FSDP ran with a world size of 2", "a checkpoint save"} <= set(checked(result)), result.out
    assert (result.code, layouts) == (0, [("fsdp", 3, 8)])


def test_version_2_from_trainer_arguments(tmp_path, layouts):
    result = launch(tmp_path, ROWS + TRAINER.format(config={"version": 2}, before=""))
    assert "FSDP ran with a world size of 2" in checked(result), result.out
    assert layouts == [("fsdp2", 3, 8)]


def test_direct_use(tmp_path, layouts):
    result = launch(tmp_path, DIRECT)
    assert "FSDP ran with a world size of 2" in checked(result), result.out
    assert layouts == [("fsdp", 3, 8)]


def test_ddp_stands_in_where_fsdp_cannot_run(tmp_path, layouts):
    result = launch(tmp_path, ROWS + TRAINER.format(config={"version": 2}, before=ONLY_ON_GPU))
    assert "DDP ran with a world size of 2" in checked(result), result.out
    assert "engine: FSDP → DDP" in result.json["substitutions"]
    assert layouts == [("fsdp2", 3, 8)]


EARLY = """
import accelerate

accelerate.Accelerator()
arguments = TrainingArguments("out", bf16=True)
Trainer(AutoModelForCausalLM.from_pretrained("model"), arguments, train_dataset=rows).train()
"""
DISPATCHED = """
import accelerate

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from torch.randint(9, 900, (64, 200))

accelerator, model = accelerate.Accelerator(), AutoModelForCausalLM.from_pretrained("model")
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(Stream(), 2))
for ids in loader:
    accelerator.backward(model(ids, labels=ids).loss)
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("script", "flags", "said"),
    [
        (EARLY, "--use_deepspeed --zero_stage 2 --mixed_precision bf16", "float32"),
        (DISPATCHED, "--multi_gpu", "batches cut"),
    ],
    ids=["precision that the launcher gives DeepSpeed", "a stream that the first rank hands out"],
)
def test_jobs_under_accelerate(tmp_path, script, flags, said):
    write_model(tmp_path / "model")
    (tmp_path / "train.py").write_text(ROWS + script)
    result = rehearse(tmp_path, "--no-proofs", "--", *f"accelerate launch --num_processes 2 {flags} train.py".split())
    assert result.json["verdict"] == "pass", result.out
    assert said in "\n".join(result.json["substitutions"])
