"""Compares the stored weights with the config."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dryfit.core.edits import SetModelKey
from dryfit.core.errors import Unreadable
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, Severity, Skipped, doubted
from dryfit.core.setting import Setting
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.files import line_of
from dryfit.readers.model.architecture import describe
from dryfit.readers.model.checkpoint import StoredTensor
from dryfit.readers.model.model import Model

NAME = Text("whether the weights match the config")

Shape = tuple[int, ...]

# Checkpoints differ in what they call the model around its layers.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox|llama|mistral|qwen2|gemma)\.)+")
LAYER = re.compile(r"^(?:decoder\.)?(?:layers|h)\.(\d+)\.")
# With any of these, the embedding need not be as large as the vocabulary or as wide as the model.
_UNUSUAL = re.compile(r"auto_map|is_encoder_decoder|num_codebooks|.*(embed(ding)?|emb)(_proj)?_(size|dim)|d_embed")


class Mismatch(NamedTuple):
    name: str
    stored: StoredTensor
    expected: Shape


def check(context: Context) -> Iterator[Outcome]:
    model = context.model
    # A job that gives its dimensions in its command has its framework compare them.
    if model is None or model.gguf or context.job.model.config or not model.config:
        return
    yield from _against_config(context, model)


def bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def format_shape(shape: Shape) -> str:
    return " × ".join(map(str, shape))


def depth_of(names: Mapping[str, object]) -> int:
    return max((int(found[1]) + 1 for name in names if (found := LAYER.match(bare(name)))), default=0)


def declared_shapes(model: Model, config: Mapping[str, Any]) -> dict[str, Shape]:
    """Return the shapes that `config` implies, by bare name. For an undescribed decoder, only the embedding's."""
    if architecture := describe(config):
        return {bare(name): shape for name, shape in architecture.tensors().items()}
    table, keys = model.embedding, (model.key("vocab"), model.key("hidden"))
    plain = model.text_config is model.config and not any(config[key] for key in config if _UNUSUAL.fullmatch(key))
    if plain and not model.extra_rows and table and table.name in (model.tensors or ()) and all(keys):
        return {bare(table.name): tuple(config[str(key)] for key in keys)}
    return {}


def _against_config(context: Context, model: Model) -> Iterator[Outcome]:
    if isinstance(model.weights, Unreadable):
        yield Skipped(NAME, Text("it needs the weight files"))
        return
    paddle = context.job.model.library == "paddle"
    wrong, compared = _config_mismatches(model, model.config, paddle)
    if not compared:
        kind = model.config.get("model_type")
        unknown = Text("the tensors of this {kind} model are not known", kind=kind)
        yield Skipped(NAME, Text("no tensor has a name that the config gives") if model.architecture else unknown)
        return
    doubt, ignores = context.job.model.source.origin.doubt, context.job.option("ignore_mismatched_sizes").value
    if not ignores or model.architecture:
        yield Checked(NAME)
    if wrong and not ignores:
        yield from doubted([_wrong_shapes(context.job.model.source, model, wrong, paddle)], doubt)
    elif architecture := model.architecture:
        yield from doubted(_wrong_depth(model, depth_of(model.weights), architecture.layers), doubt)


def _config_mismatches(model: Model, config: Mapping[str, Any], paddle: bool) -> tuple[list[Mismatch], int]:
    """Return the tensors whose shapes differ, and the number of tensors compared."""
    declared = declared_shapes(model, config) | (_paddle_tables(model, config) if paddle else {})
    quantised = "quantization_config" in config or "quantization" in config
    compared = [
        Mismatch(name, tensor, declared[bare(name)])
        for name, tensor in (model.tensors or {}).items()
        # Empty tensors are another rule's; quantised ones are packed.
        if bare(name) in declared and all(tensor.shape) and tensor.shape and not (quantised and is_packed(tensor))
    ]
    # Paddle stores a linear weight as [in, out].
    wrong = [m for m in compared if m.stored.shape not in (m.expected, m.expected[::-1] if paddle else None)]
    return wrong, len(compared)


def is_packed(tensor: StoredTensor) -> bool:
    return "float" not in tensor.dtype or tensor.shape[-1] == 1


def _paddle_tables(model: Model, config: Mapping[str, Any]) -> dict[str, Shape]:
    """Return the shapes of the embedding and the position table, which Paddle's models name differently."""
    architecture = describe(config)
    tables = (("embedding", model.embedding), ("positions", model.positions))
    outer = architecture.outer if architecture else {}
    return {bare(table.name): outer[role].shape for role, table in tables if table and role in outer}


def _config_change(model: Model, value: int, limit: int, paddle: bool) -> tuple[str | None, int]:
    """Return the config key and the new value that make every shape agree, if one change does that."""
    corrected: tuple[list[Mismatch], int] = [], _config_mismatches(model, model.config, paddle)[1]
    for key, number in model.config.items():
        for new in {number * value // limit, number + value - limit} if type(number) is int and limit else ():
            if new > 0 and _config_mismatches(model, {**model.config, key: new}, paddle) == corrected:
                return key, new
    return None, 0


def _wrong_shapes(source: Setting[str], model: Model, wrong: list[Mismatch], paddle: bool) -> Finding:
    name, stored, expected = wrong[0]
    value, limit = next(((a, b) for a, b in zip(stored.shape, expected, strict=False) if a != b), (0, 0))
    key, new = _config_change(model, value, limit, paddle)
    fixes = [Fix(Text("use the config.json that was saved with these weights"))]
    if key:
        # A resized embedding is the one case in which the weights are surely right.
        edit = SetModelKey(source, "config.json", key, new)
        fixes.insert(0, replace(_set(key, new), edits=(edit,) if key == "vocab_size" and not paddle else ()))
    return Finding(
        cause="checkpoint-shape-mismatch",
        confidence="certain" if model.architecture else "likely",  # an unknown architecture may size it otherwise
        message=Text(
            "{name} is stored as {shape}, but the config makes it {expected}",
            name=name,
            shape=format_shape(stored.shape),
            expected=format_shape(expected),
        ),
        explanation=Text(
            'The shapes differ in {count:tensor(s)}. Loading stops with "size mismatch".', count=len(wrong)
        ),
        facts={"value": value, "limit": limit, "count": len(wrong), "tensor": name},
        evidence=(
            Evidence(f"{name}: {format_shape(stored.shape)}", stored.file),
            _in_config(model, key),
        ),
        fixes=tuple(fixes),
    )


def _set(key: str | None, value: int) -> Fix:
    return Fix(Text("set {key} to {value} in config.json", key=key, value=value))


def _in_config(model: Model, key: str | None) -> Evidence:
    line = line_of(model.config_file, key) if key else None
    return Evidence(f"{key}: {model.text_config[key]}" if key else "", model.config_file, line)


def _wrong_depth(model: Model, stored: int, declared: int) -> Iterator[Finding]:
    predictors = model.text_config.get("num_nextn_predict_layers")  # stored after the layers, and not loaded
    if stored in (0, declared) or stored - declared == predictors:
        return
    key = model.key("layers")
    severity: Severity = "error" if stored < declared else "warning"
    missing = Text("The missing layers start at random, with only a warning.")
    unused = Text("The last layers are left out, with only a warning.")
    yield Finding(
        cause="checkpoint-shape-mismatch",
        severity=severity,
        message=Text(
            "the weights hold {stored:layer(s)}, but the config has {declared}", stored=stored, declared=declared
        ),
        explanation=missing if stored < declared else unused,
        facts={"value": stored, "limit": declared},
        evidence=(_in_config(model, key),),
        fixes=(_set(key, stored),),
    )
