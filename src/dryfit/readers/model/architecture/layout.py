"""The modules that a family and a config's numbers give."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Literal

from dryfit.core.modelling.family import MLP, OUTER, Family

Kind = Literal["linear", "embedding", "norm"]


@dataclass(frozen=True)
class Module:
    name: str
    role: str
    kind: Kind
    shape: tuple[int, ...]  # of its weight: (outputs, inputs), (rows, width) or (width,)
    bias: bool = False
    copies: int = 1  # one for each expert, whose number stands for {} in the name
    bare: bool = False  # a parameter of another module, which neither PEFT nor bitsandbytes replaces

    @property
    def size(self) -> int:
        return prod(self.shape) * self.copies

    @property
    def bias_size(self) -> int:
        return self.shape[0] * self.copies if self.bias else 0


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    intermediate: int
    shared_intermediate: int
    dense_layers: frozenset[int]


@dataclass(frozen=True)
class Tower:
    """A vision tower. Where `body.positions` is not 0, every image has that many patches."""

    body: Architecture
    ends: Sequence[Module]  # before and after the layers
    patches_per_token: int
    taps: tuple[int, ...] = ()  # the layers whose output the decoder gets too
    feature_layer: int | None = None  # the number of layers before the output, where it is taken from the hidden states


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A decoder, laid out as its checkpoints store it."""

    model_type: str
    decoder_type: str = ""  # where it has a tower
    family: Family
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    embedding_width: int
    positions: int  # rows of a learned table, or 0
    tied: bool
    biased: frozenset[str]  # roles
    absent: frozenset[str]  # roles of the family that this config does not have
    activation: str
    parallel: bool
    norm_first: bool
    partial_rotary: bool
    attention_dropout: float
    residual_dropout: float
    embedding_dropout: float
    attention_softcap: bool
    logit_softcap: bool
    window: int | None
    sliding_layers: frozenset[int]
    experts: Experts | None
    tower: Tower | None = None  # `modules` and `tensors` leave it out

    @cached_property
    def tower_parameters(self) -> int:
        if self.tower is None:
            return 0
        modules = [*self.tower.ends, *list(self.tower.body.layer(0).values()) * self.tower.body.layers]
        return sum(module.size + module.bias_size for module in modules)

    @cached_property
    def outer(self) -> Mapping[str, Module]:
        """The modules outside the layers, by role."""
        return {role: self._module(role) for role in self._roles if role in OUTER}

    def layer(self, index: int) -> Mapping[str, Module]:
        """One layer's modules by role, named from the layer down."""
        return self._sparse if self.experts and index not in self.experts.dense_layers else self._dense

    def modules(self) -> Iterator[tuple[str, Module]]:
        """Every module that has a weight, with its full name. Bare parameters are left out."""
        yield from ((module.name, module) for module in self.outer.values())
        for index in range(self.layers):
            for module in self.layer(index).values():
                for copy in range(0 if module.bare else module.copies):
                    yield self.full_name(module, index, copy), module

    def full_name(self, module: Module, layer: int, copy: int = 0) -> str:
        return f"{self.family.layers}.{layer}.{module.name.format(copy)}"

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """What a checkpoint holds. It may leave out a tied head. Stacked experts, whose layouts vary, are left out."""
        shapes: dict[str, tuple[int, ...]] = {}
        if sinks := self._dense.get("sinks"):
            shapes = {self.full_name(sinks, index): sinks.shape for index in range(self.layers)}
        for name, module in self.modules():
            transposed = self.family.conv1d and module.kind == "linear" and module.role != "head"
            shapes[f"{name}.weight"] = module.shape[::-1] if transposed else module.shape
            if module.bias:
                shapes[f"{name}.bias"] = module.shape[:1]
        return shapes

    @cached_property
    def parameters(self) -> int:
        inner = [module for index in range(self.layers) for module in self.layer(index).values()]
        count = sum(module.size + module.bias_size for module in (*self.outer.values(), *inner))
        return count + self.tower_parameters - (self.outer["head"].size if self.tied else 0)

    @property
    def _roles(self) -> list[str]:
        return [role for role in self.family.names if role not in self.absent]

    @cached_property
    def _dense(self) -> dict[str, Module]:
        return {role: self._module(role) for role in self._roles if role not in OUTER}

    @cached_property
    def _sparse(self) -> dict[str, Module]:
        assert self.experts
        family, count, bias = self.family, self.experts.count, "experts" in self.biased
        block, shared = family.experts, self.experts.shared_intermediate
        kind: Kind = "embedding" if family.stacked_experts else "linear"  # the router is then no linear module either
        added = [Module(f"{block}.{family.router}", "router", kind, (count, self.hidden), bias)]
        routed = self._expert("expert", f"{block}.experts.{{}}", self.experts.intermediate, count)
        added += [replace(module, bias=bias, bare=family.stacked_experts) for module in routed]
        if shared:
            added += self._expert("shared", f"{block}.{family.shared_expert}", shared, 1)
        if shared and family.shared_router:
            added.append(Module(f"{block}.{family.shared_router}", "shared_router", "linear", (1, self.hidden)))
        return {module.role: module for module in (*self._dense.values(), *added) if module.role not in MLP}

    def _expert(self, kind: str, prefix: str, width: int, copies: int) -> list[Module]:
        shapes = {"gate": (width, self.hidden), "up": (width, self.hidden), "down": (self.hidden, width)}
        return [
            Module(f"{prefix}.{name}", f"{kind}_{role}", "linear", shape, copies=copies)
            for name, (role, shape) in zip(self.family.expert_names, shapes.items(), strict=True)
        ]

    def _module(self, role: str) -> Module:
        name, hidden = self.family.names[role], self.hidden
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        if role == "sinks":
            return Module(name, role, "norm", (self.heads,), bare=True)
        if role.endswith("norm"):
            width = {"q_norm": query, "k_norm": key}.get(role, hidden)
            per_head = role in ("q_norm", "k_norm") and not self.family.whole_qk_norm
            return Module(name, role, "norm", (self.head_dim if per_head else width,), self.family.norm == "layer")
        shape = {
            "embedding": (self.vocab, self.embedding_width),
            "positions": (self.positions, hidden),
            "project_in": (hidden, self.embedding_width),
            "q": (query, hidden),
            "k": (key, hidden),
            "v": (key, hidden),
            "qkv": (query + 2 * key, hidden),
            "attention_gate": (query, hidden),
            "o": (hidden, query),
            "gate": (self.intermediate, hidden),
            "up": (self.intermediate, hidden),
            "gate_up": (2 * self.intermediate, hidden),
            "down": (hidden, self.intermediate),
            "mlp_gate": (hidden, hidden),
            "project_out": (self.embedding_width, hidden),
            "head": (self.vocab, self.embedding_width),
        }[role]
        return Module(
            name, role, "embedding" if role in ("embedding", "positions") else "linear", shape, role in self.biased
        )
