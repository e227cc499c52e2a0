"""The stored weights against the config, and a trained adapter against its base."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dryfit.artifacts.architecture import describe
from dryfit.artifacts.checkpoint import Tensor
from dryfit.artifacts.files import Files
from dryfit.artifacts.model import ADAPTER_WEIGHT_NAMES, Model, read_weights
from dryfit.context import Context
from dryfit.errors import Unreadable
from dryfit.report import Checked, Evidence, Finding, Fix, Outcome, Severity, Skipped
from dryfit.setting import Setting
from dryfit.text import Text, plural, zh

SHAPES = Text("the weights against the config", "权重与配置是否一致")
ADAPTER = Text("the adapter against its base", "适配器与基座模型是否匹配")

Shape = tuple[int, ...]

# Checkpoints differ in what they call the model around its layers.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|gpt_neox|llama|mistral|qwen2|gemma)\.)+")
_LAYER = re.compile(r"^(?:decoder\.)?(?:layers|h)\.(\d+)\.")
_FACTOR = re.compile(r"\.lora_([AB])(?:\.\w+)?\.weight$")


class Mismatch(NamedTuple):
    name: str
    stored: Tensor
    expected: Shape


def check(context: Context) -> Iterator[Outcome]:
    model = context.model
    # A job that gives its dimensions in its command has its framework compare them.
    if model is None or context.job.model.config or not model.config:
        return
    yield from _against_config(context, model)
    for source in (context.job.model.source, *context.job.model.adapters):
        yield from _adapter(context, model, source)


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _spelt(shape: Shape) -> str:
    return " × ".join(map(str, shape))


def _depth(names: Mapping[str, object]) -> int:
    return max((int(found[1]) + 1 for name in names if (found := _LAYER.match(_bare(name)))), default=0)


def _declared(model: Model) -> dict[str, Shape]:
    """The shapes that the config implies, by bare name. Of an architecture that is not described, its two tables."""
    if architecture := describe(model.config):
        return {_bare(name): shape for name, shape in architecture.tensors().items()}
    shapes: dict[str, Shape] = {}
    factored = any(key in model.text_config for key in ("word_embed_proj_dim", "embedding_size", "dim_model_base"))
    if "auto_map" not in model.config and model.text_config is model.config and model.tensors and not factored:
        table, vocab, hidden = model.embedding, model.number("vocab"), model.number("hidden")
        if table and vocab and hidden and table.name in model.tensors and not model.config.get("is_encoder_decoder"):
            shapes[_bare(table.name)] = (vocab, hidden)
    return shapes


def _against_config(context: Context, model: Model) -> Iterator[Outcome]:
    if isinstance(model.weights, Unreadable):
        yield Skipped(SHAPES, Text("it needs the weight files", "需要权重文件"))
        return
    declared = _declared(model)
    paddle = context.job.model.hub == "paddle"
    if paddle:
        declared |= _paddle_tables(model)
    quantised = "quantization_config" in model.config or "quantization" in model.config
    compared = [
        Mismatch(name, tensor, declared[_bare(name)])
        for name, tensor in model.weights.items()
        # Empty tensors are another rule's; quantised ones are packed.
        if _bare(name) in declared and all(tensor.shape) and tensor.shape and not (quantised and _is_packed(tensor))
    ]
    if not compared:
        kind = model.config.get("model_type")
        yield Skipped(SHAPES, Text(f"the tensors of this {kind} model are not known", f"不了解这种 {kind} 模型的张量"))
        return
    yield Checked(SHAPES)
    # Paddle stores a linear weight as [in, out].
    wrong = [m for m in compared if m.stored.shape not in (m.expected, m.expected[::-1] if paddle else None)]
    if wrong and not context.job.option("ignore_mismatched_sizes").value:
        yield _wrong_shapes(model, wrong)
    elif architecture := describe(model.config):
        yield from _wrong_depth(model, _depth(model.weights), architecture.layers)


def _is_packed(tensor: Tensor) -> bool:
    return "float" not in tensor.dtype or tensor.shape[-1] == 1


def _paddle_tables(model: Model) -> dict[str, Shape]:
    """PaddleNLP has names of its own for them."""
    architecture = describe(model.config)
    tables = (("embedding", model.embedding), ("positions", model.positions))
    outer = architecture.outer if architecture else {}
    return {_bare(table.name): outer[role].shape for role, table in tables if table and role in outer}


def _wrong_shapes(model: Model, wrong: list[Mismatch]) -> Finding:
    name, stored, expected = wrong[0]
    value, limit = next(((a, b) for a, b in zip(stored.shape, expected, strict=False) if a != b), (0, 0))
    keys = [key for key, number in model.text_config.items() if type(number) is int and number == limit]
    key = next((key for key in keys if re.search("size|dim|embd|inner|positions?", key)), None)
    fixes = [Fix(Text("use the config.json that was saved with these weights", "改用与这些权重一同保存的 config.json"))]
    if key:
        fixes.append(Fix(Text(f"set {key} to {value} in config.json", f"将 config.json 中的 {key} 改为 {value}")))
    return Finding(
        cause="checkpoint-shape-mismatch",
        message=Text(
            f"{name} is stored as {_spelt(stored.shape)}, but the config makes it {_spelt(expected)}",
            f"{name} 存储的形状为 {_spelt(stored.shape)}，而按配置应为 {_spelt(expected)}",
        ),
        explanation=Text(
            f'The shapes differ in {plural(len(wrong), "tensor")}. Loading stops with "size mismatch".',
            f"共有 {len(wrong)} 个张量形状不符。加载时会报“size mismatch”。",
        ),
        facts={"value": value, "limit": limit, "count": len(wrong), "tensor": name},
        evidence=(
            Evidence(f"{name}: {_spelt(stored.shape)}", stored.file),
            _in_config(model, key),
        ),
        fixes=tuple(fixes),
    )


def _in_config(model: Model, key: str | None) -> Evidence:
    path = model.files.local("config.json")
    lines = path.read_text("utf-8-sig").splitlines() if path else []
    line = next((number for number, text in enumerate(lines, 1) if f'"{key}"' in text), None)
    return Evidence(f"{key}: {model.text_config[key]}" if key else "", model.config_file, line)


def _wrong_depth(model: Model, stored: int, declared: int) -> Iterator[Finding]:
    if stored in (0, declared):
        return
    key = model.key("layers")
    severity: Severity = "error" if stored < declared else "warning"
    missing = Text("The missing layers start at random, with only a warning.", "缺少的层会被随机初始化，且只给出警告。")
    unused = Text("The last layers are left out, with only a warning.", "最后几层不会被加载，且只给出警告。")
    yield Finding(
        cause="checkpoint-shape-mismatch",
        severity=severity,
        message=Text(
            f"the weights hold {plural(stored, 'layer')}, but the config has {declared}",
            f"权重中有 {stored} 层，而配置中是 {declared} 层",
        ),
        explanation=missing if stored < declared else unused,
        facts={"value": stored, "limit": declared},
        evidence=(_in_config(model, key),),
        fixes=(Fix(Text(f"set {key} to {stored} in config.json", f"将 config.json 中的 {key} 改为 {stored}")),),
    )


def _adapter(context: Context, model: Model, source: Setting[str]) -> Iterator[Outcome]:
    try:
        files = context.open(source)
        config = files.json("adapter_config.json")
        tensors = read_weights(files, ADAPTER_WEIGHT_NAMES) if config else {}
    except Unreadable as error:
        yield Skipped(ADAPTER, error.message)
        return
    if not config:
        return
    base = _declared(model) | {
        _bare(name): tensor.shape for name, tensor in (model.tensors or {}).items() if not _is_packed_matrix(tensor)
    }
    wrong, compared = _adapter_mismatches(context, tensors, base, config)
    depth, layers = _depth(tensors), model.number("layers")
    if not compared:
        yield Skipped(ADAPTER, Text("no tensor of the adapter could be compared", "适配器中没有可供比对的张量"))
        return
    yield Checked(ADAPTER)
    if wrong:
        name, stored, expected = wrong[0]
        problem = Text(
            f"its {_bare(name)} is {_spelt(stored.shape)}, where {_spelt(expected)} is needed",
            f"其 {_bare(name)} 的形状为 {_spelt(stored.shape)}，而需要的是 {_spelt(expected)}",
        )
        value, limit = next((a, b) for a, b in zip(stored.shape, expected, strict=True) if a != b)
        yield _wrong_base(
            context, source, files, config, problem, {"value": value, "limit": limit, "count": len(wrong)}
        )
    elif layers and depth > layers and not config.get("layer_replication"):
        problem = Text(f"it has {depth} layers, and the model {layers}", f"它有 {depth} 层，而模型只有 {layers} 层")
        yield _wrong_base(context, source, files, config, problem, {"value": depth, "limit": layers})


def _is_packed_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) != 2 or not all(tensor.shape) or _is_packed(tensor)


def _adapter_mismatches(
    context: Context, tensors: Mapping[str, Tensor], base: Mapping[str, Shape], config: Mapping[str, Any]
) -> tuple[list[Mismatch], int]:
    """And how many tensors were compared."""
    compared = []
    for name, tensor in tensors.items():
        factor = _FACTOR.search(name)
        shape = base.get(_bare(re.sub(r"\.(base_layer|modules_to_save)\.", ".", _FACTOR.sub(".weight", name))))
        if shape is None or len(shape) != 2 or len(tensor.shape) != 2 or not all(tensor.shape):
            continue
        vocabulary = not _LAYER.match(_bare(name))
        if vocabulary and context.job.model.resizes_embedding:
            continue
        if factor:
            outputs, inputs = shape[::-1] if config.get("fan_in_fan_out") and not vocabulary else shape
            rank = tensor.shape[factor[1] == "B"]
            rank = config["r"] if type(config.get("r")) is int and not config.get("rank_pattern") else rank
            shape = (rank, inputs) if factor[1] == "A" else (outputs, rank)
        compared.append(Mismatch(name, tensor, shape))
    return [m for m in compared if m.stored.shape != m.expected], len(compared)


def _wrong_base(
    context: Context,
    source: Setting[str],
    files: Files,
    config: Mapping[str, Any],
    problem: Text,
    facts: dict[str, int],
) -> Finding:
    own, given = config.get("base_model_name_or_path"), context.job.model.source
    return Finding(
        cause="checkpoint-shape-mismatch",
        message=Text(
            f"the adapter does not fit this base model: {problem}", f"适配器与此基座模型不匹配：{zh(problem)}"
        ),
        explanation=Text(
            "It was trained on another model, or on one whose embedding had been resized for new tokens.",
            "它是在另一个模型上训练的，或者训练时曾为新增 token 扩充过词嵌入。",
        ),
        facts=facts,
        evidence=(
            *map(Evidence.of, dict.fromkeys((source, given))),
            Evidence(f"base_model_name_or_path: {own}", f"{files.label}/adapter_config.json"),
        ),
        fixes=(Fix(Text(f"load it on the model that it was trained on, {own}", f"在训练它时所用的模型 {own} 上加载")),),
    )
