"""The weights that each GPU of an inference engine holds, from the checkpoint's headers or else from the config."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from dryfit.readers.model.checkpoint import StoredTensor
from dryfit.readers.model.model import Model
from dryfit.readers.model.served.quantized import Quantized, quantized_as
from dryfit.readers.model.served.shape import ServedShape, whole

# How tensor parallelism divides a tensor: evenly, evenly and over data-parallel copies too, by key-value head, or not.
Split = Literal["even", "experts", "kv-heads", "none"]
Outside = Literal["embedding", "head", "tower", "rest"]

_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d{1,6})\.")
_TOWER = re.compile(r"vis(ion|ual)|audio|multi_modal|mm_projector|^mlp1\.|resampler|^vpm\.")
_NOT_LOADED = re.compile(r"inv_freq$|\.(attn|attention)\.(masked_)?bias$|(^|\.)mtp|^(talker|token2wav|code2wav)\.")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output|output_layer)\.")
_ON_EVERY_RANK = re.compile(r"norm|(^|\.)ln_|\.(gate|router|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa)\.")
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_INTEGER_BYTES = {"int64": 8, "int32": 4, "u32": 4, "i16": 2}  # every other type has 8 bits


class Holder(NamedTuple):
    layer: int | Outside
    split: Split


@dataclass(frozen=True)
class Pieces:
    bytes: Mapping[Holder, float]
    source: Literal["headers", "config", "guess"]  # a guess is from a config that is not fully understood


@dataclass(frozen=True)
class Weights:
    shape: ServedShape
    pieces: Pieces
    width: int  # bytes of a weight that is not quantized

    def on_gpu(self, layers: range, tensor: int, expert_copies: int = 1, tower: bool = True) -> int:
        """Return the bytes on a GPU of the pipeline stage that holds `layers`."""
        decoder = self.shape.decoder
        first, last = layers.start == 0, layers.stop == decoder.layers
        held = {"embedding": first or (last and decoder.tied), "head": last, "tower": tower and first, "rest": last}
        ways = {"even": tensor, "experts": tensor * expert_copies, "kv-heads": min(tensor, decoder.kv_heads), "none": 1}
        return int(
            sum(
                size / ways[split]
                for (layer, split), size in self.pieces.bytes.items()
                if (held[layer] if isinstance(layer, str) else layer in layers)
            )
        )

    def adapters(self, layers: range, tensor: int, ranks: int) -> int:
        """Return the bytes of LoRA slots for every linear layer. Of each pair of factors, only one is divided."""
        total = 0.0
        for index in layers:
            for role, module in self.shape.decoder.layer(index).items():
                if module.kind == "linear" and not role.endswith("router"):
                    divided, entire = module.shape[::-1] if role.endswith(("o", "down")) else module.shape
                    total += (divided / tensor + entire) * module.copies
        return int(total * ranks * self.width)

    @property
    def rotary_table(self) -> int:
        """The bytes of the sines and cosines of every position, which an engine computes once and keeps."""
        shape, rope = self.shape, self.shape.rope
        if shape.decoder.positions:
            return 0
        positions: float = whole(shape.config, "max_position_embeddings")
        kind = rope.get("rope_type") or rope.get("type")
        factor = shape.rope_factor
        if kind in ("yarn", "deepseek_yarn"):
            positions = (whole(rope, "original_max_position_embeddings") or positions) * factor
        elif kind in ("linear", "dynamic"):
            positions *= factor
        positions *= 4 if "mrope_section" in rope else 1  # a video's positions run ahead of its tokens
        return int(positions * (shape.latent.rotary if shape.latent else shape.decoder.head_dim) * self.width)


def pieces_of(model: Model, shape: ServedShape, width: int, quantizes_to: int | None = None) -> Pieces:
    """`quantizes_to` is the number of bits that the engine gives the linear layers of an unquantized checkpoint."""
    sizes: Counter[Holder] = Counter()
    asked = None if shape.quantization else quantizes_to
    if model.tensors and any(_LAYER.search(name) for name in model.tensors):
        for place, size in _stored(model.tensors, shape, width, asked):
            sizes[place] += int(size)
        if any(isinstance(place.layer, int) for place in sizes):
            return Pieces(sizes, "headers")
    quantized = Quantized(asked / 8) if asked else quantized_as(shape.quantization)
    sizes.clear()
    for place, size in _declared(shape, width, quantized):
        sizes[place] += int(size)
    understood = shape.known and not shape.other_cache and not (quantized and quantized.guessed)
    return Pieces(sizes, "config" if understood else "guess")


def _stored(
    tensors: Mapping[str, StoredTensor], shape: ServedShape, width: int, bits: int | None
) -> Iterator[tuple[Holder, float]]:
    decoder = shape.decoder
    for name, tensor in tensors.items():
        count, floating = prod(tensor.shape), tensor.dtype in _FLOATS
        size = count * (width if floating else _INTEGER_BYTES.get(tensor.dtype, 1))
        if _NOT_LOADED.search(name):
            continue
        if _TOWER.search(name):
            yield Holder("tower", "even"), size
        elif layer := _LAYER.search(name):  # those past the last layer predict further tokens, and no stage holds them
            split = _split(name)
            linear = bits and floating and len(tensor.shape) > 1 and split != "none"
            yield Holder(int(layer[1]), split), count * (bits or 0) / 8 if linear else size
        elif _HEAD.search(name):
            yield Holder("head", "even"), 0 if decoder.tied else size
        elif len(tensor.shape) == 2 and tensor.shape[0] >= decoder.vocab:
            yield Holder("embedding", "even"), size
        else:
            yield Holder("rest", "none"), size


def _split(name: str) -> Split:
    if ".experts." in name:
        return "experts"
    return "none" if _ON_EVERY_RANK.search(name) else "kv-heads" if re.search(r"\.[kv]_proj\.", name) else "even"


def _declared(shape: ServedShape, width: int, quantized: Quantized | None) -> Iterator[tuple[Holder, float]]:
    decoder = shape.decoder
    table = shape.vocab * decoder.embedding_width * width
    yield Holder("embedding", "even"), table
    yield Holder("head", "even"), 0 if decoder.tied else table
    yield Holder("rest", "none"), (decoder.positions + 1) * decoder.hidden * width
    yield Holder("tower", "even"), _tower_parameters(shape) * width
    layers = decoder.family.layers.replace("language_model.", "")  # as in the names that a quantization skips
    for index in range(decoder.layers):
        for role, name, count, split in _layer(shape, index):
            linear = role != "norm" and not role.endswith("router")
            each = quantized.bytes_of(f"{layers}.{index}.{name}", role) if quantized and linear else None
            yield Holder(index, split), count * (each or width)


def _layer(shape: ServedShape, index: int) -> Iterator[tuple[str, str, int, Split]]:
    """Yield each module's role, name, number of weights and split."""
    decoder, latent = shape.decoder, shape.latent
    splits: dict[str, Split] = {"k": "kv-heads", "v": "kv-heads", "router": "none", "shared_router": "none"}
    for role, module in decoder.layer(index).items():
        if module.kind == "norm":
            yield "norm", module.name, module.size, "none"
        elif not (latent and role in ("q", "k", "v", "o")):
            split = "experts" if role.startswith("expert") else splits.get(role, "even")
            yield role, module.name.format(0), module.size + module.bias_size, split
    if latent:
        hidden, heads = decoder.hidden, decoder.heads
        queries = (latent.query_rank or hidden) * heads * (latent.plain + latent.rotary)
        yield "q", "self_attn.q_b_proj", queries, "even"
        yield "k", "self_attn.kv_a_proj_with_mqa", hidden * (latent.query_rank + latent.rank + latent.rotary), "none"
        yield "v", "self_attn.kv_b_proj", latent.rank * heads * (latent.plain + latent.value), "even"
        yield "o", "self_attn.o_proj", heads * latent.value * hidden, "even"


def _tower_parameters(shape: ServedShape) -> int:
    """Exact for the towers that `Architecture` knows. For others, the layers and one projection."""
    encoder = shape.encoder
    if shape.decoder.tower_parameters or encoder is None:
        return shape.decoder.tower_parameters
    layer = encoder.width * (4 * encoder.width + (3 if encoder.gated else 2) * encoder.inner)
    return encoder.layers * layer + encoder.width * encoder.patches_per_token * shape.decoder.hidden
