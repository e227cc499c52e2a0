"""The model, tokenizer and adapter that a script loads."""

from __future__ import annotations

from dataclasses import replace

from packaging.version import Version

from dryfit.core.job import TO_TOKENIZER, Lora, ModelSpec
from dryfit.core.setting import UNKNOWN, Setting
from dryfit.frameworks.script.analysis import Analysis, options_of, text
from dryfit.frameworks.shared import trainer
from dryfit.frameworks.shared.trl_trainers import model as trl_model
from dryfit.readers.python.values import Object, Value, plain

_SOURCE = ("pretrained_model_name_or_path", "model_name", "model")


def _source(script: Analysis, made: Object) -> Setting[str]:
    source = script.path(text(made, *_SOURCE), made)
    if source.value is None or any(plain(made.get(name)).value for name in ("subfolder", "gguf_file")):
        return replace(source, value=None, known=False)
    return source


def read_model(script: Analysis, made: Object, tokenizer: Object | None) -> ModelSpec:
    options = options_of(
        made,
        dtype=None,
        attn_implementation=None,
        device_map=None,
        load_in_4bit=script.unsloth and made.maker.startswith("Fast"),
    )
    quantization = made.child("quantization_config", "quantization")
    quantized = options_of(quantization, load_in_4bit=False) if quantization else options
    bits = trl_model.quantization_bits(quantized)
    if not quantization and not plain(made.get("quantization_config")).known:
        bits = UNKNOWN
    dtype = (
        options.text("cast", "torch_dtype", "dtype") if options.get("cast").given else text(made, *_dtype_names(script))
    )
    own_dtype = made.maker == "LLM" or made.maker.startswith("Fast")
    adapter = script.path(options.text("adapter"), made)
    spec = ModelSpec(
        source=_source(script, made),
        revision=options.text("revision").value,
        hub="modelscope" if "modelscope" in script.library.imported else "huggingface",
        adapters=(adapter,) if adapter.value else (),
        dtype=UNKNOWN if own_dtype or made.incomplete else trainer.loaded_dtype(dtype, bits, script.environment),
        quantization_bits=bits,
        double_quantization=bool(quantized.boolean("bnb_4bit_use_double_quant").value),
        dequantizes=bool(quantized.boolean("dequantize").value),
        upcast="all" if bits.value and options.get("prepared").value else "none",
        attention=options.text("attn_implementation"),
        device_map=options.get("device_map"),
        remote_code=options.boolean("trust_remote_code"),
        rope_scaling=options.get("max_seq_length")
        if script.unsloth
        else options.get("rope_scaling", "rope_parameters"),
        resizes_embedding="resize_token_embeddings" in made.parts or made.incomplete,
    )
    if call := made.child("resize_token_embeddings", "call"):
        spec = _resized(spec, call)
    return _with_tokenizer(script, spec, tokenizer) if tokenizer else spec


def _resized(spec: ModelSpec, call: Object) -> ModelSpec:
    arguments = options_of(call, pad_to_multiple_of=None)
    rows, multiple = arguments.integer("0", "new_num_tokens"), arguments.integer("1", "pad_to_multiple_of")
    if not multiple.known:
        return replace(spec, resized_rows=UNKNOWN)
    to_tokenizer = any(call.child(name, "vocabulary size") for name in ("0", "new_num_tokens"))
    return replace(
        spec, resized_rows=TO_TOKENIZER if to_tokenizer else rows, resize_multiple=max(multiple.value or 1, 1)
    )


def _dtype_names(script: Analysis) -> tuple[str, str]:
    """The name that this release takes comes first, for a fix that has to add it."""
    version = script.environment.version("transformers")
    return ("dtype", "torch_dtype") if version and version.major >= 5 else ("torch_dtype", "dtype")


def _with_tokenizer(script: Analysis, spec: ModelSpec, made: Object) -> ModelSpec:
    options = options_of(made)
    pad = options.text("pad_token", "pad_token_id")
    return replace(
        spec,
        tokenizer=_source(script, made) if any(name in made.parts for name in _SOURCE) else UNKNOWN,
        added_tokens=options.texts("added"),
        pad_token=pad if pad.name == "pad_token" and pad.given else pad.with_value(None) if pad.given else UNKNOWN,
    )


def read_lora(script: Analysis, config: Value, release: Version) -> Lora | None:
    if not (isinstance(config, Object) and config.kind == "lora"):
        return None if plain(config).known else Lora()
    if config.maker == "ModelConfig":
        return trl_model.read_lora(options_of(config), release)
    by_unsloth = config.maker != "LoraConfig"
    options = options_of(
        config,
        r=16 if by_unsloth else 8,
        lora_dropout=0.0,
        target_modules="all-linear" if by_unsloth else None,
        modules_to_save=None,
    )
    pattern = isinstance(options.get("target_modules").value, str)
    targets = options.text("target_modules") if pattern else options.texts("target_modules")
    # Unsloth adapts attention and the MLP, unless it is told to leave one out.
    is_narrowed = by_unsloth and any(name.startswith("finetune_") for name in config.parts) and not targets.given
    elsewhere = "target_parameters" in config.parts or is_narrowed
    trains_tokens = "trainable_token_indices" in config.parts
    return Lora(
        rank=options.integer("r"),
        dora=options.boolean("use_dora"),
        dropout=options.number("lora_dropout"),
        targets=replace(targets, value=None, known=False) if elsewhere else targets,
        modules_to_save=UNKNOWN if trains_tokens else options.texts("modules_to_save"),
    )
