"""Linear layers, embeddings and norms, as torch, PEFT, bitsandbytes and fused kernels compute them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dryfit.core.modelling.kernels import Kernel
from dryfit.core.modelling.ops import Ops
from dryfit.core.modelling.tape import BYTES, Dtype, GradNode, Tensor
from dryfit.readers.model.architecture import Module
from dryfit.rules.memory import weights
from dryfit.rules.memory.plan import Batch, StepPlan, Unit

_QKV = ("q", "k", "v")


@dataclass(frozen=True)
class Modules:
    """The modules of one unit, during one pass over one batch."""

    ops: Ops
    plan: StepPlan
    unit: Unit
    batch: Batch
    keep_gradient: Callable[[Tensor], None]
    training: bool

    def __contains__(self, role: str) -> bool:
        return role in self.unit.modules

    @property
    def hidden_size(self) -> int:
        return self.plan.architecture.hidden

    def fuses(self, kernel: Kernel) -> bool:
        return kernel in self.plan.kernels

    def fuses_adapters(self, kernel: Kernel, *roles: str) -> bool:
        """Whether one kernel computes these linear modules. Each must have an adapter, and none a bias."""
        return self.fuses(kernel) and all(
            role in self.unit.adapted and not self.unit.modules[role].bias_size for role in roles
        )

    def dropout(self, x: Tensor, probability: float) -> Tensor:
        return self.ops.dropout(x, probability) if self.training else x

    def parameter(self, numel: int, dtype: Dtype, trained: bool = True) -> Tensor:
        def accumulate(grad: Tensor) -> list[tuple[GradNode, Tensor]]:
            self.keep_gradient(grad)
            return []

        tensor = Tensor(numel, dtype, None)
        return self.ops.record(tensor, accumulate, part="gradients") if trained else tensor

    def weight(self, role: str, share: float = 1) -> Tensor:
        """Return a module's weight. `share` selects a fraction of the experts."""
        module = self.unit.modules[role]
        return self.parameter(int(module.size * share), weights.dtype_of(self.plan, module), self._trained(module))

    def linear(self, role: str, x: Tensor, share: float = 1, weight: Tensor | None = None) -> Tensor:
        module = self.unit.modules[role]
        outputs, inputs = module.shape
        numel = x.numel // inputs * outputs
        if self.fuses_adapters("lora-output", role) if role == "o" else role in _QKV and self._fuses_qkv:
            return self.with_adapters(x, (role,), numel)
        if weights.is_quantised(self.plan, module):
            result = self._quantised(module, x, numel)
        else:
            result = self._product(x, weight or self.weight(role, share), numel, self._trained(module))
        return self._adapted(module, x, result, share) if role in self.unit.adapted else result

    def with_adapters(
        self, x: Tensor, roles: tuple[str, ...], numel: int, saves: tuple[Tensor, ...] = (), scratch: int = 0
    ) -> Tensor:
        """One kernel for these modules and their adapters. It casts no activations, and keeps only dropout's masks."""
        ops, adapter, modules = self.ops, self.plan.adapter, [self.unit.modules[role] for role in roles]
        assert adapter
        x = ops.lowered(x)
        expanded = modules[0].size * BYTES[x.dtype] if self.plan.bits else 0
        inputs = x.numel // modules[0].shape[1] * sum(module.shape[1] for module in modules)
        masks = ops.ledger.allocate(inputs if adapter.dropout and self.training else 0, ops.part)
        factors = self.parameter(adapter.rank * sum(sum(module.shape) for module in modules), adapter.dtype)
        _workspace = ops.ledger.allocate(expanded, ops.part)
        return ops.op(x, factors, numel=numel, saves=(x, masks, *saves), scratch=scratch + expanded)

    @property
    def _fuses_qkv(self) -> bool:
        return self.fuses_adapters("lora-qkv", *_QKV)

    def embedding(self, role: str, tokens: int, weight: Tensor | None = None) -> Tensor:
        return self.ops.op(weight or self.weight(role), numel=tokens * self.unit.modules[role].shape[1])

    def norm(self, role: str, x: Tensor) -> Tensor:
        """Apply the norm of this role, if the model has one."""
        if role not in self:
            return x
        ops, weight, kind = self.ops, self.weight(role), self.plan.architecture.family.norm
        if kind == "layer":
            x = ops.widened(x)
            return ops.op(x, weight, self.weight(role), saves=(x,))
        if self.fuses("norm"):
            if "mlp_out_norm" in self:  # the residual shares the gradient, so the kernel may not write over it
                return ops.op(x, weight, saves=(x,))
            return ops.passing(ops.empty(x.numel, x.dtype), x, weight, saves=(x,))
        wide = ops.cast(x, "float32")
        centered = ops.copy if kind == "centered" else lambda same: same  # the mean is subtracted twice
        variance = ops.op(ops.power(centered(wide)), numel=x.numel // weight.numel)
        wide = ops.mul(x if self.plan.architecture.family.norm_keeps_input else centered(wide), variance)
        if kind == "rms":
            return ops.mul(ops.cast(wide, x.dtype), weight)
        wide = ops.mul(wide, weight)
        return ops.cast(wide, x.dtype)

    def _trained(self, module: Module) -> bool:
        return weights.is_trained(self.plan, self.unit, module)

    def _product(self, x: Tensor, weight: Tensor, numel: int, trained: bool = True) -> Tensor:
        ops = self.ops
        lowered = ops.lowered(weight)
        if trained and lowered is not weight and weight.dtype == "float32":
            ops.cast_weights.append(lowered)
        return ops.matmul(ops.lowered(x), lowered, numel)

    def _quantised(self, module: Module, x: Tensor, numel: int) -> Tensor:
        """bitsandbytes dequantises the weight again in the backward pass."""
        ops = self.ops
        dtype = ops.autocast or self.plan.dtype
        expanded = module.size // module.copies * BYTES[dtype]
        if self.plan.bits == 8:
            return self._eight_bit(x, numel, expanded)
        narrow = ops.cast(x, dtype)
        _workspace = ops.ledger.allocate(expanded, ops.part)
        return ops.cast(ops.op(narrow, numel=numel, scratch=expanded), x.dtype)

    def _eight_bit(self, x: Tensor, numel: int, expanded: int) -> Tensor:
        """It keeps its input on its node, where only a reentrant checkpoint, which builds no graph, frees it."""
        ops, plan = self.ops, self.plan
        if self.training and not (plan.checkpointing and (plan.reentrant or ops.recording)):
            ops.held_by_graph.append(x)
        _integers = ops.ledger.allocate(x.numel + 4 * numel, ops.part)
        return ops.op(x, numel=numel, saves=(plan.reentrant and x,), scratch=expanded)

    def _adapted(self, module: Module, x: Tensor, result: Tensor, share: float) -> Tensor:
        ops, adapter = self.ops, self.plan.adapter
        assert adapter
        outputs, inputs = module.shape
        rows, width = x.numel // inputs, int(adapter.rank * module.copies * share)
        quantised = weights.is_quantised(self.plan, module)
        if not (quantised and ops.autocast):
            x = ops.cast(x, adapter.dtype)
        update = self.dropout(x, adapter.dropout)
        update = self._product(update, self.parameter(width * inputs, adapter.dtype), rows * adapter.rank)
        update = self._product(update, self.parameter(width * outputs, adapter.dtype), rows * outputs)
        update = ops.op(update)
        dtype = result.dtype
        update = ops.add(result, ops.cast(update, dtype) if quantised and not ops.autocast else update)
        return ops.cast(update, dtype)
