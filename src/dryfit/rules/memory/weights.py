"""How each weight is stored, and how much of that a layer or a model holds."""

from __future__ import annotations

from dataclasses import dataclass

from dryfit.core.modelling.tape import BYTES, Dtype
from dryfit.readers.model.architecture import Module
from dryfit.rules.memory.plan import StepPlan, Unit

# bitsandbytes keeps one float32 scale for 64 values. Double quantisation makes those 8-bit, with a float32 for 256.
_SCALE_BYTES = {False: 4 / 64, True: (1 + 4 / 256) / 64}


@dataclass(frozen=True)
class WeightSizes:
    frozen_bytes: float = 0
    scale_bytes: float = 0  # of quantised weights; no engine shards them
    trained: int = 0
    trained_bytes: int = 0
    largest_trained: int = 0

    def __add__(self, other: WeightSizes) -> WeightSizes:
        return WeightSizes(
            self.frozen_bytes + other.frozen_bytes,
            self.scale_bytes + other.scale_bytes,
            self.trained + other.trained,
            self.trained_bytes + other.trained_bytes,
            max(self.largest_trained, other.largest_trained),
        )

    @property
    def bytes(self) -> float:
        return self.frozen_bytes + self.trained_bytes


def is_quantised(plan: StepPlan, module: Module) -> bool:
    stacked = module.bare or (plan.fused_experts and (module.role.startswith("expert") or module.role == "router"))
    return plan.bits is not None and module.kind == "linear" and module.role != "head" and not stacked


def is_trained(plan: StepPlan, unit: Unit, module: Module) -> bool:
    is_free = plan.adapter is None and module.role not in unit.frozen
    return module.role in unit.copied or (is_free and not is_quantised(plan, module))


def dtype_of(plan: StepPlan, module: Module) -> Dtype:
    """For a quantised weight, the dtype that it is expanded to."""
    upcast = plan.upcast == "all" or (plan.upcast == "norms" and module.kind == "norm")
    return "float32" if upcast and not is_quantised(plan, module) else plan.dtype


def adapter_rank(plan: StepPlan, module: Module) -> int:
    """PEFT gives the stacked gate and up projections one adapter of twice the rank."""
    assert plan.adapter
    return plan.adapter.rank * (2 if plan.fused_experts and module.role in ("expert_gate", "expert_up") else 1)


def of_model(plan: StepPlan) -> WeightSizes:
    units = (*plan.layers, *plan.tower)
    sizes = {id(unit): of_unit(plan, unit) for unit in {id(unit): unit for unit in units}.values()}
    return sum((sizes[id(unit)] for unit in units), of_outer(plan))


def of_outer(plan: StepPlan) -> WeightSizes:
    """A vision tower that no image reaches gets no gradient, so it counts as frozen."""
    unused = 0 if plan.tower else plan.architecture.tower_parameters
    tower = unused * (plan.bits / 8 if plan.bits else BYTES[plan.dtype])
    whole = plan.unquantised * (BYTES[plan.dtype] - plan.bits / 8) if plan.bits else 0
    return of_unit(plan, plan.outer) + WeightSizes(frozen_bytes=tower + whole)


def of_unit(plan: StepPlan, unit: Unit) -> WeightSizes:
    total = WeightSizes()
    for module in unit.modules.values():
        dtype = dtype_of(plan, module)
        shared = module.role == "head" and plan.architecture.tied
        count = module.bias_size + (0 if shared else module.size)
        if is_quantised(plan, module):
            total += _quantised(plan, module)
        elif plan.adapter is None and module.role not in unit.frozen:
            total += _trained(count, dtype)
        else:
            total += WeightSizes(frozen_bytes=count * BYTES[dtype])
        if module.role in unit.copied:
            total += _trained(module.size + module.bias_size, dtype)
        if plan.adapter and module.role in unit.adapted:
            outputs, inputs = module.shape
            factors = adapter_rank(plan, module) * outputs + plan.adapter.rank * inputs
            total += _trained(factors * module.copies, plan.adapter.dtype)
    return WeightSizes(total.bytes, total.scale_bytes) if unit.idle else total


def _trained(count: int, dtype: Dtype) -> WeightSizes:
    return WeightSizes(trained=count, trained_bytes=count * BYTES[dtype], largest_trained=count)


def _quantised(plan: StepPlan, module: Module) -> WeightSizes:
    if plan.bits == 8:
        return WeightSizes(frozen_bytes=module.size, scale_bytes=4 * module.shape[0] * module.copies)
    return WeightSizes(frozen_bytes=module.size / 2, scale_bytes=module.size * _SCALE_BYTES[plan.double_quantization])
