"""What every framework tells the memory rule: its kernels, its savings, and why a job has no estimate."""

from __future__ import annotations

from dataclasses import replace
from typing import get_args

from dryfit.core.edits import Edit, SetOption
from dryfit.core.job import Parallel, Training
from dryfit.core.modelling.kernels import Kernel, Liger
from dryfit.core.text import Text
from dryfit.readers.options import Parsed


def changes(options: Parsed, **values: object) -> tuple[Edit, ...]:
    """The edits that set these options."""
    return tuple(SetOption(options.get(name), value) for name, value in values.items())


def with_zero3(options: Parsed, parallel: Parallel) -> tuple[Edit, ...]:
    """The edit that gives a Trainer a whole ZeRO-3 config. None is offered beside a config of the job's own."""
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    config = {
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
        **{half: {"enabled": "auto"} for half in ("bf16", "fp16")},
        **dict.fromkeys(automatic, "auto"),
    }
    return changes(options, deepspeed=config) if parallel.engine == "ddp" else ()


def no_estimate(feature: str | None) -> str:
    """The value for `Job.unmodelled`: why `feature` prevents an estimate, or empty if it is None."""
    if feature is None:
        return ""
    return Text("dryfit cannot estimate memory with {feature}", feature=feature)


def only_liger(*names: str) -> Liger:
    """Liger with these kernels and no others."""
    every = ("rope", "rms_norm", "swiglu", "geglu", "cross_entropy", "fused_linear_cross_entropy")
    return {name: name in names for name in every}


def with_unsloth(training: Training, predicts_tokens: bool, offloads: bool) -> Training:
    """Unsloth has a kernel for everything. It fuses the loss unless the trainer wants the logits."""
    unused = {"cross-entropy"} if offloads else {"cross-entropy", "offloaded-checkpoints"}
    kernels = frozenset(kernel for kernel in get_args(Kernel) if kernel not in unused)
    return replace(training, loss="fused" if predicts_tokens else "full", kernels=kernels, in_16_bits=True)
