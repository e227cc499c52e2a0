"""How one type of model is built: its modules' names, how they are connected, and its config's defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

# A module's role is its name in dryfit, whatever the model calls it.
MLP = ("gate", "up", "gate_up", "down")
OUTER = ("embedding", "positions", "project_in", "embedding_norm", "final_norm", "project_out", "head")

Attention = Literal["eager", "sdpa", "flash"]


@dataclass(frozen=True, kw_only=True)
class Family:
    names: Mapping[str, str]  # by role; those not in OUTER are relative to a layer
    layers: str = "model.layers"
    # "rms" multiplies by its weight after casting back, "rms-float" before. "centered" also subtracts the mean.
    norm: Literal["rms", "rms-float", "centered", "layer"] = "rms"
    norm_keeps_input: bool = False  # it scales the input itself, and not its float32 copy
    parallel: bool | str = False  # attention and MLP read the same input; a string is the config key that says so
    biases: Mapping[str, bool | str] = field(default_factory=dict)  # by role, likewise
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)  # the config's own name for a usual key; "" if it has none
    refuses: tuple[str, ...] = ()  # config keys that, if they are set, make it a model that is not described
    variants: tuple[Mapping[str, Any], ...] = ()  # changes for the configs that have the values in `when`
    conv1d: bool = False  # linear weights are stored [in, out]
    whole_qk_norm: bool = False  # over all heads at once
    partial_rotary: bool = False  # the rotated part of a head is joined to the rest, even if that is empty
    float_rotary: bool = False  # queries and keys are rotated in float32, and cast back
    joins_images: bool = False  # a tower attends to each image by itself, and joins the outputs
    alibi: bool = False  # positions are a bias of the attention scores
    attention: tuple[Attention, ...] = ("sdpa", "eager", "flash")  # the kinds that it has, its default first
    sdpa_since: str = "0"  # the release of transformers
    # In eager attention. "float" widens the scores for the softmax, and "float-scores" the queries and keys already.
    softmax: Literal["float", "float-scores", "plain"] = "float"
    keeps_attended: bool = False  # a variable holds attention's output until the layer returns
    returns_scores: bool = False  # a layer returns its attention weights too, from transformers 4.54
    copies_qkv: bool = False  # out of their joint projection, which is then freed
    scales_embedded: bool = False  # outside the embedding module
    # Its own code shifts the logits by a copy: as they are, in float32, or in float32 and then cast back.
    own_loss: Literal["", "plain", "float", "float-returned"] = ""
    halves_intermediate: bool = False  # the config's size is that of both the gate and the up projection
    loads_in_16_bits: bool = False  # whatever dtype it is asked for
    always_masks: bool = False  # each layer builds a mask for SDPA
    repeats_kv: bool = False  # for every kind of attention
    experts: str = "mlp"
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    router: str = "gate"
    float_router: bool = False  # its input and weight are cast to float32
    shared_expert: str = "shared_expert"
    shared_router: str = "shared_expert_gate"  # "" if the shared expert's output is not weighted
    stacked_experts: bool = False  # in every release and checkpoint, so that neither PEFT nor bitsandbytes sees them
    clamped_gate: bool = False  # the experts clamp both halves before their activation
    since: str = "0"  # the first release of transformers whose code for it is modelled
    own_code: bool = False  # transformers has no class for it
    lora_targets: tuple[str, ...] = ()  # PEFT's default

    def but(self, *, names: Mapping[str, str | None] | None = None, **changes: Any) -> Family:
        """Return a copy with these changes. A name of None removes that module."""
        merged = {role: name for role, name in {**self.names, **(names or {})}.items() if name}
        frozen: dict[str, Any] = {key: tuple(new) if isinstance(new, list) else new for key, new in changes.items()}
        return replace(self, names=merged, **frozen)

    def variant(self, config: Mapping[str, Any]) -> Family:
        """Return the family with the changes of every variant that the config selects."""
        found = self
        for changes in self.variants:
            if all(config.get(key, self.defaults.get(key)) == value for key, value in changes["when"].items()):
                found = found.but(**{key: value for key, value in changes.items() if key != "when"})
        return found
