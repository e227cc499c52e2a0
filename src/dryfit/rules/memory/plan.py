"""A step in plain numbers: everything that its memory depends on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from packaging.version import Version

from dryfit.core.job import Parallel
from dryfit.core.modelling.custom import CustomModel
from dryfit.core.modelling.family import Attention
from dryfit.core.modelling.kernels import Kernel
from dryfit.core.modelling.tape import Dtype
from dryfit.core.remedy import RUN, Remedy
from dryfit.readers.model.architecture import Architecture, Module


class Unmodelled(Exception):
    """The job does something whose memory is not modelled, or a value that it depends on is unknown."""

    def __init__(self, reason: str, remedy: Remedy | None = RUN) -> None:
        """`remedy` is None if the remedy of another skipped check also settles this one."""
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


@dataclass(frozen=True)
class Batch:
    rows: int
    length: int
    padded: bool = False  # some rows are shorter, so attention needs a mask
    scored: int | None = None  # positions of a row that get logits, if not all
    image_tokens: int = 0  # of all rows

    @property
    def tokens(self) -> int:
        return self.rows * self.length


@dataclass(frozen=True)
class Unit:
    """One layer, or all that is outside the layers. The sets hold roles."""

    modules: Mapping[str, Module]
    adapted: frozenset[str] = frozenset()
    copied: frozenset[str] = frozenset()  # PEFT's modules_to_save: a trained copy beside the frozen original
    sliding: bool = False
    frozen: frozenset[str] = frozenset()  # by the job itself, where it has no adapter
    idle: bool = False  # the loss does not depend on it, so it gets no gradient and no optimizer state


@dataclass(frozen=True)
class Adapter:
    rank: int
    dropout: float
    dtype: Dtype


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    architecture: Architecture
    custom: CustomModel | None = None
    outer: Unit
    layers: tuple[Unit, ...]
    tower: tuple[Unit, ...] = ()  # a vision tower's ends, then its layers. Empty if no image reaches it
    dtype: Dtype
    bits: int | None = None
    double_quantization: bool = False
    unquantised: int = 0  # linear weights that a quantised checkpoint keeps whole
    upcast: Literal["none", "norms", "all"] = "none"
    adapter: Adapter | None = None
    autocast: Dtype | None = None
    attention: Attention = "sdpa"
    checkpointing: bool = False
    reentrant: bool = False
    objective: Literal["tokens", "pairs", "score"] = "tokens"
    loss: Literal["full", "chunked", "fused"] = "full"
    kernels: frozenset[Kernel] = frozenset()
    optimizer: str = "adamw_torch"
    accumulates: bool = False
    reference_pass: bool = False
    reference_model: bool = False
    teacher: StepPlan | None = None
    copies_logits: bool = False
    gathers_logits: bool = False
    training: Batch | None = None
    evaluation: Batch | None = None
    prompts: Batch | None = None
    new_tokens: int = 0
    parallel: Parallel = field(default_factory=Parallel)
    world: int = 1
    transformers: Version | None = None  # None: the current release

    def before(self, release: str) -> bool:
        """Whether the job's transformers is older than `release`."""
        return self.transformers is not None and self.transformers.release < Version(release).release

    @property
    def attention_kinds(self) -> list[Attention]:
        """Those that the model has in this release, its default first."""
        family = self.architecture.family
        return [kind for kind in family.attention if kind != "sdpa" or not self.before(family.sdpa_since)]

    @property
    def of_tower(self) -> StepPlan:
        """The same settings, with the vision tower as the model."""
        assert self.architecture.tower
        body, (ends, *layers) = self.architecture.tower.body, self.tower
        return replace(self, architecture=body, outer=ends, layers=tuple(layers), tower=(), kernels=frozenset())

    @property
    def shards(self) -> int:
        """The ranks that share one copy of what is sharded."""
        size, replicas = self.parallel.shard_size.value or 0, max(1, self.parallel.replicas.value or 1)
        return min(size, self.world) if size > 0 else max(1, self.world // replicas)

    @property
    def fused_experts(self) -> bool:
        """From 5.0, a layer's experts are two stacked tensors instead of linear modules."""
        return not self.before("5")
