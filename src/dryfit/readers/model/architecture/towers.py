"""Reads a model that has a vision tower beside its decoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dryfit.catalog.models import model_facts
from dryfit.core.modelling.family import OUTER, Family
from dryfit.readers.model.architecture.decoder import decoder_of
from dryfit.readers.model.architecture.families import families
from dryfit.readers.model.architecture.layout import Architecture, Module, Tower
from dryfit.readers.model.architecture.values import Config, Incomplete

_NUMBERS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "mlp_ratio", "hidden_act")


def with_tower(model_type: str, config: Mapping[str, Any]) -> Architecture:
    """Qwen2-VL's first configs have the decoder's numbers at the top."""
    text, vision = config.get("text_config") or {}, config.get("vision_config")
    if not isinstance(text, dict) or not isinstance(vision, dict):
        raise Incomplete
    facts = model_facts("towers")[model_type]
    decoder_type, encoder_type = facts["decoder"], facts["encoder"]
    if facts.get("composed"):
        decoder_type = str(text.get("model_type", decoder_type))
        encoder_type = str(vision.get("model_type", encoder_type))
    else:
        text = {**config, **text}
    if decoder_type not in families() or encoder_type not in model_facts("encoders"):
        raise Incomplete
    tying = {key: value for key, value in config.items() if key == "tie_word_embeddings"}
    text = {**facts.get("text_defaults", {}).get(decoder_type, {}), **tying, **text}
    text |= tying if facts.get("outer_ties") else {}
    family = _nested(families()[decoder_type]).but(**facts.get("decoder_changes", {}))
    decoder = decoder_of(decoder_type, Config.of(text, family))

    encoder = model_facts("encoders")[encoder_type]
    own = Config.of(vision, Family(**encoder["family"]))
    whole = Config(config, Family(names={}, defaults=facts.get("defaults", {})))
    join = {"pooling": _pooled, "merger": _merged, "projector": _projected}[facts["join"]]
    tower = join(_encoder(own, encoder), own, whole, facts, decoder.hidden)
    return replace(decoder, model_type=model_type, decoder_type=decoder_type, tower=tower)


def _nested(family: Family) -> Family:
    """Return the family with the names that it has inside a multimodal model."""

    def inside(name: str) -> str:
        return f"model.language_model.{name.partition('.')[2]}"

    names = {role: inside(name) for role, name in family.names.items() if role in OUTER and role != "head"}
    return family.but(names=names, layers=inside(family.layers), lora_targets=())


def _encoder(config: Config, facts: Mapping[str, Any]) -> Tower:
    """The layers, and the modules before and after them. One patch is one token."""
    numbers = {key: config.get(key) for key in _NUMBERS}
    body = decoder_of("", Config({**numbers, "vocab_size": 1}, config.family))
    width, patch = body.hidden, config.count("patch_size")
    frames = config.count("temporal_patch_size", otherwise=2) if config.family.joins_images else 1
    # A convolution or a bare matrix is no linear module to PEFT or bitsandbytes, so it is listed as an embedding.
    ends = [Module("", "patches", "embedding", (width, 3 * frames * patch**2), "patches" in body.biased)]
    ends += [Module("", role, "norm", (width,), config.family.norm == "layer") for role in facts["norms"]]
    if facts.get("table"):
        extra = facts.get("class_tokens", 0)
        body = replace(body, positions=(config.count("image_size") // patch) ** 2 + extra)
        ends.append(Module("", "positions", "embedding", (body.positions + extra, width)))  # and the tokens themselves
    return Tower(body, ends, 1)


def _pooled(tower: Tower, _own: Config, whole: Config, _facts: Mapping[str, Any], hidden: int) -> Tower:
    """Each token is the average of some patches."""
    width, tokens = tower.body.hidden, whole.count("mm_tokens_per_image", otherwise=256)
    ends = [Module("", "pooled_norm", "norm", (width,)), Module("", "project_out", "embedding", (hidden, width))]
    return replace(tower, ends=[*tower.ends, *ends], patches_per_token=max(1, tower.body.positions // tokens))


def _merged(tower: Tower, own: Config, _whole: Config, facts: Mapping[str, Any], hidden: int) -> Tower:
    """An MLP makes each token from a square of patches."""
    merged, tapped = own.count("spatial_merge_size", otherwise=2) ** 2, own.get("deepstack_visual_indexes")
    taps, width = tuple(tapped) if isinstance(tapped, list) else (), tower.body.hidden
    ends = [
        Module("", "positions", "embedding", (own.count("num_position_embeddings", otherwise=0), width)),
        Module("", "tap_norm", "norm", (merged * width,), own.family.norm == "layer", len(taps)),
        Module(facts["linear"][0], "project_in", "linear", (merged * width,) * 2, True, 1 + len(taps)),
        Module(facts["linear"][1], "project_out", "linear", (hidden, merged * width), True, 1 + len(taps)),
    ]
    return replace(tower, ends=[*tower.ends, *ends], patches_per_token=merged, taps=taps)


def _projected(tower: Tower, own: Config, whole: Config, facts: Mapping[str, Any], hidden: int) -> Tower:
    """An MLP makes the tokens from one layer's output. What the encoder computes after that layer is dropped."""
    body, chosen, bias = tower.body, whole.get("vision_feature_layer"), whole.says("multimodal_projector_bias")
    if type(chosen) is not int or not 0 < abs(chosen) <= body.layers:
        raise Incomplete
    width, merged = body.hidden, whole.count("spatial_merge_size") ** 2 if "patch_merger" in facts else 1
    ends = [
        Module(facts["linear"][0], "project_in", "linear", (hidden, width), bias),
        Module(facts["linear"][1], "project_out", "linear", (hidden, hidden), bias),
    ]
    if "patch_merger" in facts:
        ends.append(Module("", "merger_norm", "norm", (width,)))
        ends.append(Module(facts["patch_merger"], "merger", "linear", (width, merged * width)))
    if own.says("vision_use_head"):  # a probe, attention, a norm and an MLP, which pool the patches
        count = 4 * width**2 + 2 * width * body.intermediate + 8 * width + body.intermediate
        ends.append(Module("", "pooling_head", "norm", (count,)))
    return replace(tower, ends=[*tower.ends, *ends], patches_per_token=merged, feature_layer=chosen % (body.layers + 1))
