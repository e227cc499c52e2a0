"""Tells a failure that the rehearsal brought about from one that is the job's."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from dryfit.api.check import earlier_writer
from dryfit.rehearsal.take import Record, Take
from dryfit.text import Text

KILLED = 137
_GPU_PACKAGES = (
    "flash_attn|triton|xformers|vllm|sglang|lmdeploy|unsloth|liger_kernel|apex|transformer_engine|megatron|cupy"
    "|pynvml|auto_gptq|awq|mamba_ssm|causal_conv1d|torch_npu|paddle"
)
_NEEDS_GPU = re.compile(
    rf"(?i)cuda|\bgpus?\b|nccl|nvidia|nvml|'CPU' backend|(on|for) (the )?cpu|gloo.*support|support.*gloo|flash.?att"
    rf"|\b({_GPU_PACKAGES})|no (available )?accelerator|accelerator.*(available|found)"
)
_NEEDS_NETWORK = re.compile(
    r"(?i)offline|Network is unreachable|name resolution|Connect(ion)?Error|couldn't (connect|reach)"
    r"|LocalEntryNotFound|Max retries|IncompleteSnapshot"
)
_OUT_OF_MEMORY = re.compile(r"(?i)MemoryError|(can't|cannot|unable to) allocate|bad_alloc|SIGKILL")
_CONFINED = re.compile(r"cross-device link|Read-only file system|Value too large for defined data type|resource busy")
_HALF = re.compile(r"(?i)\bhalf\b|bfloat16|float16|\b(bf|fp)16\b")
_SHAPES = re.compile(r"(?i)shape|size|dimension|length|samples|bounds")
_RANKS = re.compile(r"(?i)world.?size|divisible|mesh|num_processes|number of (processes|ranks)")
_WEIGHT_FILE = re.compile(r"size mismatch for|No such file.*\.(pth?|ckpt|safetensors|pdparams)\b")
_MISSING = re.compile(r"FileNotFoundError|No such file|does(n't| not) exist|not a local folder|Repo id must")


def excuse(take: Take) -> str | None:
    """Why the failure says nothing about the real job, or None if the real job would meet it too."""
    if take.run.timed_out and not take.run.report.errors:
        return Text("the job did not finish in time; raise --timeout", "任务未能按时结束；请调大 --timeout")
    if gave_up := take.first("gave-up"):
        reason = gave_up["reason"]
        return Text(f"no miniature of the model could be built ({reason})", f"无法构建微缩模型（{reason}）")
    if take.first("violation"):
        return None
    # With no exception, the job has said why it exits, or was killed.
    last_words = take.run.log.strip().splitlines()[-1:] if take.run.code != KILLED else ["SIGKILL"]
    for failure in take.of("failed") or [{"chain": last_words or [""], "code": "", "ours": False}]:
        if reason := next(_reasons(take, failure), None):
            error = failure["chain"][0].partition("\n")[0][:300]
            return Text(f"{reason} ({error})", f"{reason.zh}（{error}）")
    return None


def _reasons(take: Take, failure: Record) -> Iterator[Text]:
    whole = "\n".join(failure["chain"])
    text = re.sub(r"\S*/\S*|--\S+", "", whole)  # a path or a flag may hold any word
    if failure["ours"]:
        yield Text("dryfit's stand-ins don't fit this job", "dryfit 的替身不适用于该任务")
    if "No module named 'torch'" in text:
        yield Text(
            f"{take.stage.interpreter} has no PyTorch; name the job's environment with --python",
            f"{take.stage.interpreter} 没有 PyTorch；请用 --python 指定任务的环境",
        )
    asks_for_gpu = "torch.cuda." in failure["code"] and text.startswith(("AssertionError", "ZeroDivisionError"))
    if asks_for_gpu or (_NEEDS_GPU.search(text) and "unrecognized arguments" not in text):
        yield Text("the job needs a GPU at this point", "任务在此处需要 GPU")
    if _NEEDS_NETWORK.search(text):
        yield Text("the job needs the network; download what it asks for first", "任务需要联网；请先下载它所需的文件")
    if _OUT_OF_MEMORY.search(text):
        yield Text("this machine's memory ran out", "本机内存不足")
    if _CONFINED.search(text):
        yield Text("the confinement cannot redirect this write", "隔离环境无法重定向这次写入")
    if _WEIGHT_FILE.search(whole) or (_SHAPES.search(text) and _names_any(text, _real_widths(take))):
        yield Text("the job relies on the real model's weights or widths", "任务依赖真实模型的权重或宽度")
    if _HALF.search(text) and "RuntimeError" in text:
        yield Text("the job mixes half precision with the rehearsal's float32", "任务把半精度与演练的 float32 混用")
    if _SHAPES.search(text) and _names_any(text, _real_lengths(take)):
        yield Text("the job relies on a length that the rehearsal cut", "任务依赖被演练截短的长度")
    if take.world != take.ranks and _RANKS.search(text):
        yield Text("the job relies on its real number of ranks", "任务依赖其真实的 rank 数")
    if take.first("trained") and re.search(r"checkpoint-\d+", whole):
        yield Text("the job reads a checkpoint that two steps don't reach", "任务要读取两步训练到达不了的检查点")
    if _MISSING.search(whole) and not take.stage.command.files_known:
        yield Text(
            "the job's files are elsewhere, or its shell lines write them",
            "任务的文件在别处，或由脚本中的 shell 语句生成",
        )
    if _MISSING.search(whole) and (writer := earlier_writer(take.stage.earlier)):
        name = writer.program.raw
        yield Text(f"{name} was not run, and may write what is missing", f"{name} 未被运行，缺少的文件可能由它生成")


def _real_widths(take: Take) -> Iterator[int]:
    return (int(width) for record in take.of("miniature") for width in record["widths"])


def _real_lengths(take: Take) -> Iterator[int]:
    """Of the batches that were shortened, and of the data sets whose passes ended early."""
    cuts = (*take.substituted("length"), *take.substituted("epoch"))
    return (int(record["real"]) for record in cuts if record["real"])


def _names_any(text: str, numbers: Iterable[int]) -> bool:
    return not {int(number) for number in re.findall(r"\d+", text)}.isdisjoint(numbers)
