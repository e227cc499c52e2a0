"""Which fused kernels, and which loss, a job ends up with on its model."""

from __future__ import annotations

from dataclasses import replace

from dryfit.catalog.models import model_facts
from dryfit.core.job import Job
from dryfit.core.modelling.kernels import Kernel, Liger
from dryfit.rules.memory.plan import StepPlan

_FUSED_LOSS = "fused_linear_cross_entropy"
_LIGER_KERNELS: dict[str, Kernel] = {
    "rope": "rotary",
    "rms_norm": "norm",
    "swiglu": "gate",
    "geglu": "gate",
    "cross_entropy": "cross-entropy",
}


def with_kernels(plan: StepPlan, job: Job) -> StepPlan:
    liger, model_type = job.training.liger, plan.architecture.model_type
    chosen = liger_choices(liger, model_type, plan.architecture.decoder_type) if liger is not None else set()
    kernels = {*job.training.kernels, *(_LIGER_KERNELS[name] for name in chosen & _LIGER_KERNELS.keys())}
    # Liger's loss is in the model's forward, which a trainer that wants the logits calls without labels.
    fuses = _FUSED_LOSS in chosen and plan.loss == "full" and plan.objective == "tokens"
    return replace(
        plan,
        kernels=frozenset(kernels),
        loss="fused" if fuses else plan.loss,
        attention="flash" if "attention" in kernels else plan.attention,
    )


def liger_choices(liger: Liger, model_type: str, decoder_type: str = "") -> set[str]:
    """Return the arguments of Liger's function for this model type that are true. Other types stay as they are."""
    defaults = model_facts("model_types")["liger"]
    entry = next((entry for entry in defaults if model_type in entry["types"]), None)
    if entry is None:
        return set()
    on = entry["on"]
    if entry.get("patches_decoder"):
        on = [*on, *liger_choices({}, decoder_type) - {"cross_entropy"}]
    other_gate = "swiglu" if "geglu" in on else "geglu"
    return {name for name, value in {**dict.fromkeys(on, True), **liger}.items() if value} - {other_gate}


def liger_fuses_loss(plan: StepPlan) -> bool:
    return plan.objective == "tokens" and _FUSED_LOSS in liger_choices({}, plan.architecture.model_type)
