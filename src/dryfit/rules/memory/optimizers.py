"""What each of transformers' optimizers keeps between steps, and what it allocates during one."""

from __future__ import annotations

from dataclasses import dataclass

from dryfit.core.text import Text
from dryfit.rules.memory.plan import Unmodelled


@dataclass(frozen=True)
class Optimizer:
    copies: int = 0  # state tensors in the weights' own dtype
    fixed: float = 0  # further state, in bytes for each weight
    foreach: int = 0  # temporary copies of all the weights at once
    per_tensor: int = 0  # temporary bytes for each weight of one tensor at a time
    embedding: int = 0  # further state for an embedding's weight, which Trainer has bitsandbytes keep in 32 bits
    paged: bool = False  # its state is in managed memory, which the driver moves to the host when the GPU fills


def _eight_bit(states: int) -> Optimizer:
    """One byte for a value, and a float32 scale for 256."""
    return Optimizer(fixed=states * (1 + 4 / 256), embedding=3 * states)


_OPTIMIZERS = {
    "adamw_torch": Optimizer(copies=2, foreach=1),
    "adamw_torch_fused": Optimizer(copies=2),
    "adamw_apex_fused": Optimizer(copies=2),
    "adamw_hf": Optimizer(copies=2, per_tensor=4),
    "adamw_bnb_8bit": _eight_bit(2),
    "adamw_8bit": _eight_bit(2),
    "adamw_torch_8bit": Optimizer(fixed=2 * (1 + 4 / 256)),
    "adamw_torch_4bit": Optimizer(fixed=2 * (0.5 + 4 / 128)),
    "ademamix": Optimizer(fixed=12),
    "ademamix_8bit": _eight_bit(3),
    "lion_32bit": Optimizer(fixed=4),
    "lion_8bit": _eight_bit(1),
    "adafactor": Optimizer(per_tensor=16),
    "adagrad": Optimizer(copies=1, foreach=2),
    "rmsprop": Optimizer(copies=1, foreach=1),
    "sgd": Optimizer(),
    "sgd_momentum": Optimizer(copies=1),
    # Those of a script's own, which update one tensor at a time.
    "one_state": Optimizer(copies=1, per_tensor=8),
    "muon_with_adamw": Optimizer(copies=1, per_tensor=8, embedding=4),
    "two_states": Optimizer(copies=2, per_tensor=8),
}


def find(name: str) -> Optimizer:
    if name.startswith("paged_"):
        return Optimizer(paged=True)
    if name not in _OPTIMIZERS:
        raise Unmodelled(Text("the optimizer {name} is not modelled", name=name))
    return _OPTIMIZERS[name]
