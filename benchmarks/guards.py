"""What the guards add to a training step and to start-up.

Every variant is a process of its own that stays up, and they take turns at a few steps each, so that a drift in the
machine's speed reaches them all. A second unguarded process shows the noise. With a GPU, set DRYFIT_CUDA_PYTHON to an
interpreter that has a CUDA build of torch, transformers and accelerate.
"""

import os
import random
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks import harness
from tests.support import envs
from tests.support.runs import free_port

ROUNDS = 10 if harness.QUICK else 40
RUN = [*harness.DRYFIT, "run", "--run-dir", "run"]

JOB = """
import contextlib, os, sys, time
import accelerate, torch, transformers

ranks, device = int(sys.argv[1]), sys.argv[2]
if ranks > 1:
    rank = "0" if os.fork() else "1"
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
accelerator = accelerate.Accelerator(cpu=device == "cpu")
assert accelerator.num_processes == ranks
torch.manual_seed(0)
sizes = dict(vocab_size=4096, hidden_size=128, intermediate_size=256, num_hidden_layers=4, num_attention_heads=4)
if "HOLLOW" in os.environ:
    sizes.update(vocab_size=16, hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to(accelerator.device)
optimizer = torch.optim.AdamW(model.parameters())
ids = torch.randint(sizes["vocab_size"], (2, 128), device=accelerator.device)

def has_turn():
    return int(accelerator.is_main_process and bool(sys.stdin.readline()))

def step():
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    if ranks > 1:  # one bucket, as DDP would send; DDP itself segfaults under DETAIL in torch 2.13's CPU build
        gradients = [parameter.grad for parameter in model.parameters()]
        bucket = torch.cat([gradient.flatten() for gradient in gradients]) / ranks
        torch.distributed.all_reduce(bucket)
        for gradient, part in zip(gradients, bucket.split([gradient.numel() for gradient in gradients])):
            gradient.copy_(part.view_as(gradient))
    optimizer.step()
    optimizer.zero_grad()
    accelerator.gather(loss.detach()[None]).mean().item()

with __import__("dryfit").guard() if "IN_PROCESS" in os.environ else contextlib.nullcontext():
    while accelerator.gather(torch.tensor([has_turn()], device=ids.device)).any():
        step()
        wall, cpu = time.perf_counter(), time.process_time()
        step(), step(), step()
        if accelerator.is_main_process:
            print((time.perf_counter() - wall) / 3, (time.process_time() - cpu) / 3, flush=True)
"""


def take_turns(python, ranks, device, variants, rounds=ROUNDS, **variables):
    """Each variant's wall times and CPU times. `variants` maps a name to the command's prefix and its environment."""
    variants = {"unguarded": ([], {}), "unguarded again (noise)": ([], {}), **variants}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    jobs = {
        name: subprocess.Popen(
            [*prefix, python, "job.py", str(ranks), device],
            env={**os.environ, **envs.OFFLINE, "MASTER_PORT": str(free_port()), **variables, **env},
            **pipes,
        )
        for name, (prefix, env) in variants.items()
    }
    times, cpu_times, order = {name: [] for name in jobs}, {name: [] for name in jobs}, random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(jobs), len(jobs)):
            print(file=jobs[name].stdin, flush=True)
            wall, cpu = map(float, jobs[name].stdout.readline().split())
            times[name].append(wall)
            cpu_times[name].append(cpu)
    for job in jobs.values():
        job.communicate()
    return times, cpu_times


def compare(title, python, ranks, device, variants):
    times, cpu_times = take_turns(python, ranks, device, variants)
    harness.table(title, "Variant", "Step", "Added time (quartiles)", "Added CPU time on rank 0 (quartiles)")
    for name in times:
        harness.row(name, f"{statistics.median(times[name]) * 1e3:.1f} ms", added(times, name), added(cpu_times, name))
    return statistics.median(times["unguarded"])


def hollow(python, ranks, variants, step):
    """A whole step is too noisy to show 1%. With the same ids and guarded calls but no arithmetic, it can."""
    times, _ = take_turns(python, ranks, "cpu", variants, 8 * ROUNDS, HOLLOW="1")
    harness.table(f"The same ids and calls on a hollow model, {ranks} rank(s)", "Variant", "Added", "Of the full step")
    for name in list(times)[1:]:
        extra = statistics.median(own - base for own, base in zip(times[name], times["unguarded"], strict=True))
        harness.row(name, f"{extra * 1e3:+.2f} ms", f"{extra / step:+.2%}")


def added(times, name):
    """Over paired rounds, without the first."""
    ratios = [own / base - 1 for own, base in zip(times[name][1:], times["unguarded"][1:], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:+.1%} ({low:+.1%} to {high:+.1%})"


def start_up(python):
    harness.table("Start-up and exit", "Job", "Alone", "Added by `run --no-check`", "Added by `run`")
    for code in ("pass", "import torch"):
        Path("start.py").write_text(code)
        rounds = [
            [
                harness.command([*prefix, python, "start.py"]).seconds
                for prefix in ([], [*RUN, "--no-check", "--"], [*RUN, "--"])
            ]
            for _ in range(3 if harness.QUICK else 7)
        ]
        alone, *guarded = map(statistics.median, zip(*rounds, strict=True))
        harness.row(f"`{code}`", f"{alone:.2f} s", *(f"{seconds - alone:+.2f} s" for seconds in guarded))


def main():
    python = str(envs.python("trl"))
    source = str(Path(__file__).parents[1] / "src")
    guarded = {"`dryfit run`": ([*RUN, "--no-check", "--"], {})}
    in_process = {"`with dryfit.guard():`": ([], {"IN_PROCESS": "1", "PYTHONPATH": source})}
    peers = {
        "`TORCH_DISTRIBUTED_DEBUG=DETAIL`": ([], {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}),
        "`ACCELERATE_DEBUG_MODE=1`": ([], {"ACCELERATE_DEBUG_MODE": "1"}),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("job.py").write_text(JOB)
        step = compare("A 4-layer Llama's step on the CPU, one process", python, 1, "cpu", guarded | in_process)
        hollow(python, 1, guarded | in_process, step)
        step = compare("The same, data-parallel on two gloo ranks", python, 2, "cpu", guarded | peers)
        hollow(python, 2, guarded | peers, step)
        if cuda_python := os.environ.get("DRYFIT_CUDA_PYTHON"):
            blocking = {"`CUDA_LAUNCH_BLOCKING=1`": ([], {"CUDA_LAUNCH_BLOCKING": "1"})}
            compare("The same on one GPU", cuda_python, 1, "cuda", guarded | blocking)
        start_up(python)


if __name__ == "__main__":
    main()
