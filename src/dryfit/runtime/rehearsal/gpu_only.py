"""Jobs with a part that only a GPU can run: how to get further, and what then was not examined."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from dryfit.core.remedy import RUN
from dryfit.core.report import Skipped
from dryfit.core.text import Text
from dryfit.runtime.rehearsal.false_failures import (
    GPU_PACKAGES,
    NEEDS_GPU,
    NO_FSDP,
    false_failure_reason,
    may_need_whole_batches,
)
from dryfit.runtime.rehearsal.launch_plan import LaunchPlan
from dryfit.runtime.rehearsal.run_result import RunResult, run_confined

MODEL = Text("the model on a GPU")
_LONGEST_UNCUT = 2048  # tokens; the logits of longer rows take gigabytes
# A loop may first evaluate or save after more steps than a pass that was cut has.
_UNSAVED = re.compile(r"(?is)^(?=.*(No such file|not a local folder|Repo id must|not exist)).*(best|ckpt|checkpoint)")
_NO_PACKAGE = re.compile(
    r"(?:ModuleNotFoundError: No module named '|ImportError: This modeling file requires .* your environment: )"
    rf"({GPU_PACKAGES}|\w*fla|\w+_cuda)(?:'|[.,] )"
)


def run_past_gpu_parts(launch: LaunchPlan, timeout: float) -> RunResult:
    """Run the job, and again with a stand-in for each GPU-only part that ends it."""
    first = result = run_confined(launch, timeout)
    while further := _with_stand_in(result) if result.failed else _to_see_more(result):
        result = run_confined(further, timeout)
    if result.failed and may_need_whole_batches(result):
        result = _with_whole_batches(result, timeout)
    # Without rows, a stand-in for a package or a GPU has shown nothing that the first error did not.
    plan = result.launch.plan
    is_useless = (plan.absent or plan.shows_gpus) and not (result.first("forward") or result.first("wanted"))
    return (
        first
        if is_useless and first.failed and not (result.failed and false_failure_reason(result) is None)
        else result
    )


def _with_whole_batches(cut: RunResult, timeout: float) -> RunResult:
    """The run without any cut, which shows whether the cut caused the failure. The CPU may be too small for it."""
    if max(int(record["real"]) for record in cut.substituted("length")) > _LONGEST_UNCUT:
        return cut
    whole = run_confined(replace(cut.launch, plan=cut.launch.plan._replace(uncut=True)), timeout)
    return cut if whole.failed and false_failure_reason(whole) and false_failure_reason(cut) else whole


def _to_see_more(result: RunResult) -> LaunchPlan | None:
    """For a job that ended well, but started a rank for each of no GPUs, or trained on another field than was read."""
    launch, plan = result.launch, result.launch.plan
    if result.substituted("gpus") and not (plan.shows_gpus or result.first("forward")):
        return replace(launch, plan=plan._replace(shows_gpus=True))
    unread = {record["key"] for record in result.of("unread")}
    if len(unread) == 1 and not (plan.id_field or result.first("read")):
        return replace(launch, plan=plan._replace(id_field=unread.pop()))
    return None


def _with_stand_in(result: RunResult) -> LaunchPlan | None:
    launch, plan = result.launch, result.launch.plan
    for failure in result.of("failed"):
        if (missing := _NO_PACKAGE.match(failure["chain"][0])) and missing[1] not in plan.absent:
            return replace(launch, plan=plan._replace(absent=(*plan.absent, missing[1])))
    is_loop = any(not step["trainer"] for step in result.of("trained"))
    asks_for_more = any(
        "StopIteration" in (error := failure["chain"][0]) or (is_loop and (failure["unset"] or _UNSAVED.search(error)))
        for failure in result.of("failed")
    )
    if asks_for_more and result.substituted("epoch") and not plan.whole_epochs:
        return replace(launch, plan=plan._replace(whole_epochs=True))
    reason = false_failure_reason(result) or ""
    if not plan.unsharded and reason.startswith(NO_FSDP):
        return replace(launch, plan=plan._replace(unsharded=True))
    looked_for_gpu = result.substituted("gpus") or result.substituted("cuda")
    if looked_for_gpu and not plan.shows_gpus and reason.startswith(NEEDS_GPU) and not result.first("forward"):
        return replace(launch, plan=plan._replace(shows_gpus=True))
    return None


def model_not_run(result: RunResult) -> Iterator[Skipped]:
    """What keeps a rehearsal from passing when the real model code did not run."""
    kernels = [record["name"] for record in result.of("gpu-only") if record["stand_in"]]
    if kernels:
        reason = Text("plain PyTorch stood in for its CUDA kernel {name}", name=kernels[0])
    elif result.first("model-not-run"):
        reason = Text("the prompts were compared with the model's tables, and the model was not run")
    else:
        return
    yield Skipped(MODEL, reason, "model", RUN)
