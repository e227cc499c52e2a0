"""Writes what a program has built: `job.json`, the model's config and the live tokenizer."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections import Counter
from contextlib import suppress
from typing import Any, Mapping, Sequence

from .. import hooks
from .folder import JOB, MODEL, TOKENIZER

_ARGUMENTS = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"),
    *("eval_strategy", "evaluation_strategy", "fp16", "bf16", "optim", "use_liger_kernel", "use_liger_loss"),
    *("gradient_checkpointing", "activation_checkpointing", "gradient_checkpointing_kwargs", "loss_type"),
    *("max_length", "max_seq_length", "max_completion_length", "use_vllm", "activation_offloading"),
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "num_train_epochs", "max_steps"),
    *("dataloader_drop_last", "save_strategy", "save_steps", "save_only_model", "liger_kernel_config"),
)
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine", "FullyShardedDataParallel")
_ADDED_BY_WRAPPERS = re.compile(r"^base_model\.model\.|_(fsdp|checkpoint)_wrapped_module\.|_orig_mod\.|^module\.")
_NOT_ITS_OWN = re.compile(r"lora_|modules_to_save|vis|audio|image|projector|merger")  # of an adapter, or a tower
FSDP_STAGES = {"FULL_SHARD": 3, "HYBRID_SHARD": 3, "SHARD_GRAD_OP": 2, "_HYBRID_SHARD_ZERO2": 2, "NO_SHARD": 0}


def write_job(
    folder: str,
    model: Any = None,
    tokenizer: Any = None,
    trainer: Any = None,
    optimizer: Any = None,
    loader: Any = None,
    real: Mapping[str, Mapping[str, Any]] | None = None,
    places: Mapping[str, Sequence[Any]] | None = None,
) -> None:
    """Describe the objects that are given, and those that `trainer` holds. A later call replaces an earlier one.

    `real` holds, by section of job.json, values that overrule what the objects show. `places` holds, by section, the
    file and line that built it. A part that cannot be described is left out.
    """
    hooks.attempt("the job's settings", _write, folder, model, tokenizer, trainer, optimizer, loader, real, places)


def _write(
    folder: str, model: Any, tokenizer: Any, trainer: Any, optimizer: Any, loader: Any, real: Any, places: Any
) -> None:
    outer = _first(model, getattr(trainer, "model_wrapped", None), getattr(trainer, "model", None))
    tokenizer = _first(tokenizer, tokenizer_of(trainer))
    parts = {
        "model": (_model, outer),
        "adapter": (_adapter, outer),
        "tokenizer": (_tokenizer, tokenizer),
        "trainer": (_trainer, trainer),
        "arguments": (_arguments, getattr(trainer, "args", None)),
        "optimizer": (_optimizer, _first(optimizer, getattr(trainer, "optimizer", None))),
        "loader": (_loader, loader),
        "accelerator": (describe_accelerator, getattr(trainer, "accelerator", None)),
        "parallel": (_parallel, outer),
    }
    job: dict[str, Any] = {
        name: hooks.attempt(f"the job's {name}", describe, part) or {}
        for name, (describe, part) in parts.items()
        if part is not None
    }
    for name, values in (real or {}).items():
        job[name] = {**job.get(name, {}), **values}
    os.makedirs(os.path.join(folder, MODEL), exist_ok=True)
    if quantization := job.get("model", {}).get("config", {}).get("quantization_config"):
        loaded_in = (bits for bits in (4, 8) if quantization.get(f"load_in_{bits}bit"))
        job["model"]["bits"] = next(loaded_in, quantization.get("bits"))
    for name in ("config", "generation_config"):
        if content := job.get("model", {}).pop(name, None):
            _dump(content, os.path.join(folder, MODEL, f"{name}.json"))
    if tokenizer is not None:
        hooks.attempt("the job's tokenizer", _save_tokenizer, tokenizer, os.path.join(folder, TOKENIZER))
        with suppress(OSError):  # it names the other tokens at which generation stops
            shutil.copy(os.path.join(folder, MODEL, "generation_config.json"), os.path.join(folder, TOKENIZER))
    _dump({**job, "places": dict(places or {})}, os.path.join(folder, JOB))


def _first(*candidates: Any) -> Any:
    return next((each for each in candidates if each is not None), None)


def _dump(content: Any, path: str) -> None:
    """Write the file whole or not at all: the process may be ended at any moment."""
    with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
        json.dump(content, file, default=plain_name)
    os.replace(file.name, path)


def plain_name(value: Any) -> Any:
    """An enum's value, a set as a list, or a dtype as "bfloat16"."""
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    return str(getattr(value, "value", value)).replace("torch.", "")


def tokenizer_of(trainer: Any) -> Any:
    """The tokenizer that a trainer or its collator holds, if any."""
    own = vars(trainer) if trainer is not None else {}  # `Trainer.tokenizer` logs a warning in some releases
    for held in (own.get("processing_class"), own.get("tokenizer"), own.get("data_collator")):
        for each in (held, getattr(held, "tokenizer", None)):
            if hasattr(each, "convert_tokens_to_ids") and hasattr(each, "get_vocab"):
                return each
    return None


def _save_tokenizer(tokenizer: Any, folder: str) -> None:
    """Save it once, as a large vocabulary takes a second."""
    if os.path.isdir(folder):
        return
    draft = f"{folder}.{os.getpid()}"
    try:
        is_processor = not hasattr(tokenizer, "convert_tokens_to_ids")
        (tokenizer.tokenizer if is_processor else tokenizer).save_pretrained(draft)
        os.rename(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _tokenizer(tokenizer: Any) -> dict[str, Any]:
    return {"source": str(getattr(tokenizer, "name_or_path", "")) or type(tokenizer).__name__}


def _classes(thing: Any) -> list[str]:
    return [kind.__name__ for kind in type(thing).__mro__]


def core_of(model: Any) -> Any:
    """The outermost transformers model inside `model`, or else the model without its engine's wrapper."""
    found = next((module for module in model.modules() if "PreTrainedModel" in _classes(module)), None)
    while found is None and type(model).__name__ in _WRAPPERS:
        model = model.module
    model = getattr(model, "_forward_module", model)  # the module that a trainer's own wrapper holds
    return _first(found, model)


def plain_parameter_name(name: str) -> str:
    """The name without what engines and adapters put before it."""
    return _ADDED_BY_WRAPPERS.sub("", _ADDED_BY_WRAPPERS.sub("", name))


def _size(parameter: Any) -> int:
    return int(getattr(parameter, "ds_numel", None) or parameter.numel())  # ZeRO-3 leaves an empty tensor


def _commonest_dtype(parameters: Any) -> str | None:
    sizes: Counter[str] = Counter()
    for parameter in parameters:
        if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
            sizes[plain_name(parameter.dtype)] += _size(parameter)
    return max(sizes, key=sizes.__getitem__, default=None)


def _model(outer: Any) -> dict[str, Any]:
    model = core_of(outer)
    # Tied weights count under each name. Before torch 2, `named_parameters` has no `remove_duplicate`.
    named = (pair for name, module in model.named_modules() for pair in module.named_parameters(name, recurse=False))
    own = [(_ADDED_BY_WRAPPERS.sub("", name), each) for name, each in named if not _NOT_ITS_OWN.search(name)]
    weights = {name[: -len(".weight")]: each.requires_grad for name, each in own if name.endswith(".weight")}
    config = model.config if "PreTrainedModel" in _classes(model) else None
    checkpointed = [module for module in model.modules() if vars(module).get("gradient_checkpointing")]
    options = getattr(checkpointed and vars(checkpointed[0]).get("_gradient_checkpointing_func"), "keywords", {})
    described = {
        "classes": _classes(model),
        "source": str(getattr(config, "_name_or_path", "")) or type(model).__name__,
        "dtype": _commonest_dtype(each for _, each in own),
        "frozen": [name for name, is_trained in weights.items() if not is_trained],
        "trained": [name for name, is_trained in weights.items() if is_trained],
        "trains_tower": any(each.requires_grad for name, each in model.named_parameters() if "vis" in name),
        "checkpointing": bool(checkpointed) or any("CheckpointWrapper" in _classes(each) for each in outer.modules()),
        "reentrant": options.get("use_reentrant"),
    }
    if config is None:
        rows = [module.num_embeddings for module in model.modules() if hasattr(module, "num_embeddings")]
        return {**described, "config": {"model_type": type(model).__name__, "vocab_size": max(rows, default=None)}}
    generation = getattr(model, "generation_config", None)
    return {
        **described,
        "config": config.to_dict(),
        "generation_config": generation and generation.to_diff_dict(),
        "causal": bool(model.can_generate()) and not getattr(config, "is_encoder_decoder", False),
        "attention": getattr(config, "_attn_implementation", None),
        "device_map": getattr(model, "hf_device_map", None),
    }


def _adapter(outer: Any) -> dict[str, Any]:
    configs = next((each.peft_config for each in outer.modules() if getattr(each, "peft_config", None)), None)
    modules = {_ADDED_BY_WRAPPERS.sub("", name): each for name, each in core_of(outer).named_modules()}
    dtype = _commonest_dtype(each for name, each in outer.named_parameters() if "lora_" in name)
    if configs is None:
        return {**_own_lora(modules), "dtype": dtype} if dtype else {}
    config = next(iter(configs.values())) if isinstance(configs, dict) else configs  # one alone before PEFT 0.3
    return {
        "kind": "DORA" if getattr(config, "use_dora", False) else plain_name(config.peft_type),
        "r": getattr(config, "r", None),
        "lora_dropout": getattr(config, "lora_dropout", None),
        "target_modules": [name for name, each in modules.items() if "lora_A" in each._modules],
        "modules_to_save": [name for name, each in modules.items() if "modules_to_save" in each._modules],
        "trains_tokens": bool(getattr(config, "trainable_token_indices", None)),
        "dtype": dtype,
    }


def _own_lora(modules: Mapping[str, Any]) -> dict[str, Any]:
    """A LoRA of the script's own, or loralib's: layers that hold a weight and two matrices named `lora_…`."""
    ranks = {}
    for name, layer in modules.items():
        shapes = {key: tuple(getattr(each, "ds_shape", each.shape)) for key, each in _parameters_beside_lora(layer)}
        low = [shape for key, shape in shapes.items() if key.startswith("lora_") and len(shape) == 2]
        full = [size for key, shape in shapes.items() if not key.startswith("lora_") for size in shape]
        if len(low) == 2:
            ranks[name] = next((size for size in low[0] if size not in full), min(low[0]))
    if not ranks:
        return {}
    return {"kind": "LORA", "r": max(ranks.values()), "target_modules": list(ranks), "modules_to_save": []}


def _parameters_beside_lora(layer: Any) -> Any:
    return layer.named_parameters() if any("lora_" in key for key in (*layer._parameters, *layer._modules)) else ()


def _trainer(trainer: Any) -> dict[str, Any]:
    return {"classes": _classes(trainer), "reference_model": getattr(trainer, "ref_model", None) is not None}


def _arguments(arguments: Any) -> dict[str, Any]:
    return {name: vars(arguments)[name] for name in _ARGUMENTS if name in vars(arguments)}


def _optimizer(optimizer: Any) -> dict[str, Any]:
    for _ in range(3):  # accelerate and DeepSpeed each wrap it
        optimizer = vars(optimizer).get("optimizer", optimizer)
    defaults = getattr(optimizer, "defaults", {})
    # A scheduler keeps each group's peak as `initial_lr`.
    peaks = (group.get("initial_lr", group.get("lr")) for group in getattr(optimizer, "param_groups", ()))
    rates = [float(peak) for peak in peaks if peak is not None]
    return {
        "class": type(optimizer).__name__,
        "lr": max(rates, default=None),
        "fused": bool(defaults.get("fused")),
        "momentum": bool(defaults.get("momentum")),
        "states": _states(optimizer),
        "paged": bool(getattr(optimizer, "is_paged", False)),
        "bits": getattr(getattr(optimizer, "args", None), "optim_bits", None),
    }


def _states(optimizer: Any) -> list[int] | None:
    """How many tensors like itself it keeps for most matrices, and at most. None if some have another form."""
    counts: Counter[int] = Counter()
    for parameter, state in getattr(optimizer, "state", {}).items():
        held = [each for each in state.values() if not isinstance(each, (bool, int, float)) and _is_large(each)]
        if any(getattr(each, "shape", None) != parameter.shape or each.dtype != parameter.dtype for each in held):
            return None
        counts[len(held)] += parameter.ndim == 2
    return [counts.most_common(1)[0][0], max(counts)] if sum(counts.values()) else None


def _is_large(value: Any) -> bool:
    return not hasattr(value, "numel") or value.numel() > 1


def _loader(loader: Any) -> dict[str, Any]:
    """accelerate moves the batch size into a sampler, or into a stream that it wraps."""
    sampler = getattr(loader, "batch_sampler", None)
    holders = (loader, sampler, getattr(sampler, "batch_sampler", None))
    drops = any(getattr(holder, "drop_last", False) for holder in holders)
    return {"batch_size": _first(*(getattr(holder, "batch_size", None) for holder in holders)), "drop_last": drops}


def describe_accelerator(accelerator: Any) -> dict[str, Any]:
    described = {"gradient_accumulation_steps": accelerator.gradient_accumulation_steps}
    with suppress(AttributeError):  # a later TrainingArguments resets the state that all accelerators share
        described["mixed_precision"] = accelerator.mixed_precision
    return described


def describe_deepspeed(config: Mapping[str, Any]) -> dict[str, Any]:
    """The layout and precision that a DeepSpeed config asks for."""
    zero = config.get("zero_optimization") or {}
    zero = zero if isinstance(zero, dict) else {"stage": 1}
    offloads = [(zero.get(key) or {}).get("device", "none") != "none" for key in ("offload_optimizer", "offload_param")]
    halves = [key for key in ("fp16", "bf16", "bfloat16") if (config.get(key) or {}).get("enabled") is True]
    return {
        "engine": "deepspeed",
        "stage": zero.get("stage", 0),
        "offload_optimizer": offloads[0] or bool(zero.get("cpu_offload")),
        "offload_parameters": offloads[1],
        "mixed_precision": next((key.replace("bfloat", "bf") for key in halves), None),
    }


def _parallel(outer: Any) -> dict[str, Any]:
    import torch.distributed as dist

    world = {"world": dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1}
    if "DeepSpeedEngine" in _classes(outer):
        config = outer.config if isinstance(outer.config, Mapping) else outer._config._param_dict  # or it is a path
        return {**world, **describe_deepspeed(config), "accumulation": outer.gradient_accumulation_steps()}
    first = [each for each in outer.modules() if type(each).__name__ == "FullyShardedDataParallel"]
    second = [each._get_fsdp_state()._fsdp_param_group for each in outer.modules() if "FSDPModule" in _classes(each)]
    if first:
        engine, stage = "fsdp", FSDP_STAGES[first[0].sharding_strategy.name]
        offloads = bool(first[0].cpu_offload.offload_params)
    elif groups := [group for group in second if group is not None]:
        engine, stage = "fsdp2", 3 if any(group.post_forward_mesh_info is not None for group in groups) else 2
        offloads = type(groups[0].offload_policy).__name__ == "CPUOffloadPolicy"
    else:
        return world
    return {**world, "engine": engine, "stage": stage, "offload_optimizer": offloads, "offload_parameters": offloads}
