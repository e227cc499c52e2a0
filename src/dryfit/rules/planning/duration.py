"""The arithmetic that a job does, and how long a GPU may take for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from dryfit.core.job import Job
from dryfit.readers.environment.machine import Gpu
from dryfit.readers.model.architecture import Architecture, Module

if TYPE_CHECKING:
    from dryfit.rules.planning.counting import TokenCounts

# The share of a GPU's peak rate that training reaches. docs/plan.md lists the published runs behind it.
UTILISATION = (0.2, 0.65)

# NVIDIA's dense peak in TFLOP/s: for half precision with float32 sums, and for plain float32.
_TERAFLOPS = {
    "V100": (125, 15.7),
    "T4": (65, 8.1),
    "A10": (125, 31.2),
    "A40": (149.7, 37.4),
    "A100": (312, 19.5),
    "A800": (312, 19.5),
    "RTX-A6000": (154.8, 38.7),
    "RTX-3090": (71, 35.6),
    "RTX-4090": (165.2, 82.6),
    "RTX-5090": (209.5, 104.8),
    "L4": (121, 30.3),
    "L40": (181, 90.5),
    "L40S": (362, 91.6),
    "H100": (989, 66.9),
    "H800": (989, 66.9),
    "H100-NVL": (835, 60),
    "H200": (989, 66.9),
    "GH200": (989, 66.9),
    "B200": (2250, 75),
}


def flops(job: Job, model: Architecture, counts: TokenCounts) -> float:
    """Each pass multiplies every position, padding too, with the weights that it is routed to."""
    inner = sum(_used(module, model) for layer in range(model.layers) for module in model.layer(layer).values())
    linear = 2.0 * counts.positions * (inner + sum(_used(module, model) for module in model.outer.values()))
    attention = 2.0 * counts.squares * model.layers * model.heads * model.head_dim  # a causal mask halves it
    forwards = 1 + bool(job.training.checkpointing.value) + _has_reference(job)
    return linear * (forwards + (1 if job.lora else 2)) + attention * (forwards + 2)


def _has_reference(job: Job) -> bool:
    return job.training.reference_model or job.training.teacher is not None or job.method.value in ("dpo", "kto")


def _used(module: Module, model: Architecture) -> int:
    if module.kind != "linear":
        return 0
    is_routed = model.experts is not None and module.copies > 1
    return module.size // module.copies * (model.experts.per_token if is_routed and model.experts else 1)


def hours(work: float, gpu: Gpu, count: int, in_float32: bool) -> tuple[float, float] | None:
    """The shortest and the longest time. None for a GPU whose speed is not known."""
    rates = _TERAFLOPS.get(gpu.name.rpartition("-")[0])
    if rates is None:
        return None
    at_peak = work / (rates[in_float32] * 1e12 * count) / 3600
    return at_peak / UTILISATION[1], at_peak / UTILISATION[0]
