"""The job against the GPUs: what the card can do, how many there are, and the driver."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from dryfit.artifacts.environment import Environment
from dryfit.artifacts.machine import AMPERE, Gpu, Machine
from dryfit.context import Context
from dryfit.edits import SetOption
from dryfit.job.spec import Job
from dryfit.report import Checked, Evidence, Finding, Fix, Outcome
from dryfit.setting import Origin, Setting
from dryfit.text import Text

VISIBLE = "CUDA_VISIBLE_DEVICES"


def check(context: Context) -> Iterator[Outcome]:
    job, site = context.job, context.site
    if job.parallel.on_cpu:
        return
    yield from _count(job, site.this_machine)
    if site.gpu and site.gpu.capability:
        yield Checked(Text("the card's features", "显卡支持的特性"))
        yield from _features(job, site.gpu, site.gpu.capability)
    if built := torch_cuda(site.environment):
        yield from _build(built, site.gpu, site.this_machine)


def torch_cuda(environment: Environment) -> tuple[int, int] | None:
    """The CUDA that torch was built with."""
    path = environment.source("torch.version")
    found = re.search(r"""^cuda\b.*= *['"](\d+)\.(\d+)""", path.read_text("utf-8"), re.M) if path else None
    found = found or re.search(r"\+cu(\d+)(\d)$", str(environment.version("torch")))
    return (int(found[1]), int(found[2])) if found else None


def _count(job: Job, machine: Machine | None) -> Iterator[Outcome]:
    processes, visible = job.parallel.processes, job.command.env.get(VISIBLE)
    here = len(machine.gpus) if machine and machine.gpus else None
    if visible is None and here and VISIBLE in os.environ:
        visible = Setting(VISIBLE, os.environ[VISIBLE], Origin("env"))
    # The deepspeed launcher sets the variable anew, and a scheduler or a bare script may start one rank for each.
    if visible and visible.value and visible.value != "-1" and job.command.launcher not in ("deepspeed", "srun"):
        listed = [name.strip() for name in visible.value.split(",") if name.strip()]
        count = sum(not (here and name.isdigit() and int(name) >= here) for name in listed)
        source = Evidence.of(visible)
    elif here:
        count, source = here, Evidence(Text(f"this machine has {here} GPUs", f"本机有 {here} 张 GPU"))
    else:
        return
    if processes.value is None:
        return
    yield Checked(Text("ranks against GPUs", "进程数与 GPU 数"))
    if processes.value > count and (processes.value > 1 or here):
        yield Finding(
            cause="gpu-assignment",
            # Without a card here, the ranks may be meant for the CPU or for another accelerator.
            confidence="certain" if here else "likely",
            message=Text(
                f"the job starts {processes.value} ranks on each node, but sees {count} GPU(s)",
                f"任务在每个节点上启动 {processes.value} 个进程，却只能看到 {count} 张 GPU",
            ),
            explanation=Text(
                'It shows as "invalid device ordinal" or "Duplicate GPU detected".',
                "报错形如 “invalid device ordinal” 或 “Duplicate GPU detected”。",
            ),
            facts={"value": processes.value, "limit": count},
            evidence=(Evidence.of(processes), source),
            fixes=(
                Fix(
                    Text(
                        f"start {count} ranks, or make more GPUs visible", f"改为启动 {count} 个进程，或让更多 GPU 可见"
                    )
                ),
            ),
        )


def _features(job: Job, gpu: Gpu, capability: tuple[int, int]) -> Iterator[Finding]:
    level = f"{capability[0]}.{capability[1]}"
    card = Evidence(Text(f"{gpu.name}: compute capability {level}", f"{gpu.name}：计算能力 {level}"))
    attention, precision, dtype = job.model.attention, job.training.mixed_precision, job.model.dtype
    bf16 = precision if precision.value == "bf16" else dtype if dtype.value == "bfloat16" else None
    wanted: list[tuple[str, tuple[int, int], Setting[str], Fix]] = []
    if attention.value in ("flash_attention_2", "flash_attention_3"):
        summary = Text("use sdpa attention", "改用 sdpa 注意力")
        needs = AMPERE if attention.value == "flash_attention_2" else (9, 0)
        wanted.append((attention.value, needs, attention, Fix(summary, job.to_sdpa)))
    if bf16:
        wanted.append(("bf16", AMPERE, bf16, _to_fp16(job)))
    for feature, (major, minor), setting, fix in wanted:
        if capability < (major, minor):
            yield Finding(
                cause="gpu-arch-unsupported",
                # Recent torch emulates bf16 on older cards, slowly, and NCCL and most kernels still refuse it.
                confidence="likely" if feature == "bf16" else "certain",
                message=Text(
                    f"{feature} needs compute capability {major}.{minor}, but {gpu.name} has {level}",
                    f"{feature} 需要计算能力 {major}.{minor}，而 {gpu.name} 只有 {level}",
                ),
                facts={"feature": feature, "capability": level},
                evidence=(Evidence.of(setting), card),
                fixes=(fix,),
            )


def _to_fp16(job: Job) -> Fix:
    """Automatic where each bf16 is an option of the job's own."""
    summary = Text("use fp16 or float32 in place of bf16", "用 fp16 或 float32 代替 bf16")
    bf16, fp16, dtype = job.option("bf16"), job.option("fp16"), job.model.dtype
    edits = [SetOption(dtype, "float16")] if dtype.value == "bfloat16" and "dtype" in dtype.name else []
    if bf16.value is True and fp16.known and (bf16.given or not edits):
        edits += [SetOption(bf16, False), SetOption(fp16, True)]
    return Fix(summary, tuple(edits), Text("the job computes in fp16, which can overflow", "改以 fp16 计算，可能溢出"))


def _build(built: tuple[int, int], gpu: Gpu | None, machine: Machine | None) -> Iterator[Outcome]:
    cuda = f"{built[0]}.{built[1]}"
    torch = Evidence(Text(f"torch was built with CUDA {cuda}", f"torch 基于 CUDA {cuda} 构建"))
    if machine and machine.cuda:
        yield Checked(Text("the driver against torch's CUDA", "驱动与 torch 的 CUDA 版本"))
        newest = f"{machine.cuda[0]}.{machine.cuda[1]}"
        if built[0] > machine.cuda[0]:  # within one major version, an older driver runs a newer build
            yield Finding(
                cause="driver-mismatch",
                confidence="likely",  # NVIDIA's forward-compatibility package can bridge it
                message=Text(
                    f"torch needs CUDA {cuda}, but driver {machine.driver} runs up to {newest}",
                    f"torch 需要 CUDA {cuda}，而驱动 {machine.driver} 最高只支持 {newest}",
                ),
                facts={"torch_cuda": cuda, "driver_cuda": newest},
                evidence=(torch,),
                fixes=(
                    Fix(
                        Text(
                            f"install a torch built for CUDA {machine.cuda[0]}, or a newer driver",
                            f"安装基于 CUDA {machine.cuda[0]} 的 torch，或升级驱动",
                        )
                    ),
                ),
            )
    if gpu is None or gpu.capability is None:
        return
    # CUDA 12.8 added Blackwell, and 13.0 dropped everything before Turing.
    too_new, too_old = gpu.capability >= (10, 0) and built < (12, 8), gpu.capability < (7, 5) and built >= (13, 0)
    if too_new or too_old:
        wanted = "12.8+" if too_new else "12.6"
        yield Finding(
            cause="gpu-arch-unsupported",
            message=Text(
                f"a torch built with CUDA {cuda} has no kernels for {gpu.name}",
                f"基于 CUDA {cuda} 构建的 torch 没有适用于 {gpu.name} 的内核",
            ),
            facts={"torch_cuda": cuda},
            evidence=(torch,),
            fixes=(Fix(Text(f"install a torch built for CUDA {wanted}", f"安装基于 CUDA {wanted} 的 torch")),),
        )
