"""Remembers what the job asked for before the rehearsal replaced it, and where, and writes that as its observation."""

from __future__ import annotations

import atexit
import json
import linecache
import os
import re
import sys
import weakref
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from .. import frames, hooks, records
from ..observe.job import core_of, describe_accelerator, describe_deepspeed, plain_name, tokenizer_of, write_job
from .narrow import MARK
from .notes import around, caller, substituted
from .plan import current
from .progress import seen

_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}
_ASKS_FOR_GPU = re.compile(r"""is_available|== *["']cuda|["']cuda["'] +in\b|(use|has|is)_(cuda|gpu)""")
_NAMES_A_HALF = re.compile(r"float16|[bf][fp]16|\.half\b|autocast|\bamp\b")
_PRECISION_VARIABLE = "ACCELERATE_MIXED_PRECISION"

_places: dict[str, Any] = {}  # by section of job.json
_real: dict[str, dict[str, Any]] = {}  # by section, too
_asked: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()  # of each model
_replaced: dict[str, tuple[Any, Any]] = {}  # a Trainer argument's real value, and what stands in for it
_loader_places: dict[int, Any] = {}  # by the id of the dataset, as accelerate makes a new loader for it
_tokenizers: list[tuple[Any, Any]] = []
_templates: dict[int, Any] = {}  # with which each was loaded, by its id
_ran: list[Any] = []  # models, outermost first
_searched: set[str] = set()  # the user's files
_parts: set[int] = set()  # the ids of their modules
_recorded: set[int] = set()  # the ids of the models that ran with autograd, and so kept their activations
_defaults = ["float32"]  # the dtypes that the script has made torch's default, the latest last
_live = SimpleNamespace(trainer=None, optimizer=None, loader=None, rows=0, own_optimizer=False, final=False)


def here() -> Any:
    """The user's line that is running, or None. The `__init__` of a dataclass has no file."""
    stack = (position for position in frames.stack(sys._getframe()) if position[0].f_code.co_filename != "<string>")
    return frames.call_site(stack)[1]


def built(section: str) -> None:
    _places[section] = here()


def place_of(loader: Any) -> Any:
    """The user's line that made the first loader of the same dataset."""
    return _loader_places.get(id(getattr(loader, "dataset", None)))


def replaced(name: str, real: Any, used: Any) -> None:
    _replaced[name] = real, used


def asked_of_model(config: Any, options: dict[str, Any], default_dtype: Any) -> dict[str, Any]:
    """What a call that loads or builds a model asks for. Auto classes have moved some options into `config`."""
    default_dtype = _defaults[-1] if default_dtype == "float32" else default_dtype
    dtype = options.get("dtype") or options.get("torch_dtype") or default_dtype
    content = config.to_dict()
    if quantization := options.get("quantization_config"):
        content["quantization_config"] = quantization if isinstance(quantization, dict) else quantization.to_dict()
    if dtype == "auto":
        dtype = content.get("dtype") or content.get("torch_dtype") or "float32"
    attention = "flash_attention_2" if options.get("use_flash_attention_2") else options.get("attn_implementation")
    return {
        "config": content,
        "dtype": plain_name(dtype),
        "attention": attention or vars(config).get("_attn_implementation_internal"),
        "device_map": options.get("device_map"),
        "place": here(),
    }


def stands_in(model: Any, config: Any, asked: dict[str, Any]) -> None:
    """`model`, whose config is now `config`, is the miniature of what was `asked`."""
    _asked[model] = {**asked, "miniature": config.to_dict()}


def loaded_by(model: Any, library: str) -> None:
    """The real job gets `model` from a library that the rehearsal replaced."""
    _asked[model]["library"] = library


def _inside(outer: Any) -> list[dict[str, Any]]:
    return [_asked[module] for module in outer.modules() if module in _asked]


def is_quantized(model: Any) -> bool:
    """Whether the real job's model is, whatever its miniature is."""
    return any(asked["config"].get("quantization_config") for asked in _inside(model))


def _cast(module: Any, dtype: Any) -> None:
    if not seen.building and plain_name(dtype) in _CASTS.values():
        adapted = any("lora_" in name for name, _ in module.named_parameters())
        for asked in _inside(module):
            asked.update(dtype=plain_name(dtype), **({"adapter_dtype": plain_name(dtype)} if adapted else {}))


def _after(owner: Any, name: str, note: Any) -> None:
    """Call `note` with the arguments of each call that has succeeded."""

    @around(owner, name)
    def noted(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hooks.attempt("the job's settings", lambda: note(*args, **kwargs))
        return result


def _looked_for_gpu() -> None:
    """Note a line on which a script that has found no GPU may have chosen another precision than it would with one."""
    file = (here() or ("",))[0]
    if file in _searched:
        return
    _searched.add(file)
    lines = [line.partition("#")[0].rstrip() for line in linecache.getlines(file)]
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""]), 1):
        if _ASKS_FOR_GPU.search(line) and _NAMES_A_HALF.search(line + following * line.endswith(":")):
            _places.setdefault("choice", (file, number))


def asked_of_precision(precision: str) -> None:
    """A trainer's own name for its precision, such as "16", "bf16-mixed" or "bf16-true"."""
    half = "bf16" if "bf16" in precision else "fp16"
    if precision.endswith("-true"):
        _real["weights"] = {"dtype": next(name for name, short in _PRECISIONS.items() if short == half)}
    else:
        _real["autocast"] = {"mixed_precision": half}
    built("autocast")


def watch_torch(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def moved(module: Any, *args: Any, **kwargs: Any) -> None:
        for dtype in (each for each in (*args, kwargs.get("dtype")) if isinstance(each, torch.dtype)):
            _cast(module, dtype)

    def autocast(_: Any, device_type: str = "cuda", dtype: Any = None, enabled: bool = True, *a: Any, **k: Any) -> None:
        if enabled and not seen.building and "autocast" not in _real and plain_name(dtype or "float16") in _PRECISIONS:
            _real["autocast"] = {"mixed_precision": _PRECISIONS[plain_name(dtype or "float16")]}
            built("autocast")

    def optimizer(made: Any, *args: Any, **kwargs: Any) -> None:
        if not _live.final:
            _live.optimizer = made
            built("optimizer")

    def iterated(loader: Any) -> None:
        if not seen.backwards and torch.is_grad_enabled():
            _live.loader = loader

    @around(torch, "set_default_dtype")
    def set_default(original: Any, dtype: Any) -> None:
        if plain_name(dtype) in _CASTS.values() and frames.is_users(caller().co_filename):
            _defaults.append(plain_name(dtype))
            if dtype != torch.float32:
                substituted("precision")
            dtype = torch.float32
        original(dtype)

    _after(torch.cuda, "is_available", _looked_for_gpu)
    for name, dtype in _CASTS.items():
        _after(torch.nn.Module, name, lambda module, dtype=dtype: _cast(module, dtype))
    _after(torch.nn.Module, "to", moved)
    _after(torch.autocast, "__init__", autocast)
    _after(torch.optim.Optimizer, "__init__", optimizer)
    loader = torch.utils.data.DataLoader
    _after(loader, "__init__", lambda made, *a, **k: _loader_places.setdefault(id(made.dataset), here()))
    _after(loader, "__iter__", iterated)
    torch.nn.modules.module.register_module_forward_pre_hook(_running)
    register_optimizer_step_post_hook(lambda *_: None if seen.in_trainer or not seen.backwards else stepped())
    atexit.register(write)


def watch_tokenizers(module: Any) -> None:
    def made(tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        # A fast tokenizer may be converted from a slow one, which the script never gets.
        if _tokenizers and tokenizer.is_fast and not _tokenizers[-1][0].is_fast and _tokenizers[-1][1] == here():
            _tokenizers.pop()
        _tokenizers.append((tokenizer, here()))
        _templates[id(tokenizer)] = getattr(tokenizer, "chat_template", None)

    _after(module.PreTrainedTokenizerBase, "__init__", made)


def watch_adapters(module: Any) -> None:
    def adapted(_: Any, model: Any, *args: Any, autocast_adapter_dtype: bool = True, **kwargs: Any) -> None:
        built("adapter")
        for asked in _inside(model) if not autocast_adapter_dtype else ():
            asked["adapter_dtype"] = asked["dtype"]

    _after(module.PeftModel, "__init__", adapted)


def watch_upcasts(module: Any) -> None:
    def prepared(model: Any, *args: Any, **kwargs: Any) -> None:
        for asked in _inside(model):
            asked.update({"upcast": True} if asked["config"].get("quantization_config") else {"dtype": "float32"})

    if hasattr(module, "prepare_model_for_kbit_training"):  # from PEFT 0.4
        _after(module, "prepare_model_for_kbit_training", prepared)


def watch_accelerate(module: Any) -> None:
    launched = os.environ.get(_PRECISION_VARIABLE)  # the rehearsal removes it

    def started(accelerator: Any, *args: Any, mixed_precision: Any = None, **kwargs: Any) -> None:
        precision = plain_name(mixed_precision or launched or "no")
        _real["accelerator"] = {**describe_accelerator(accelerator), "mixed_precision": precision}
        built("accelerator")

    _after(module.Accelerator, "__init__", started)


def asked_of_engine(**values: Any) -> bool:
    """Remember what FSDP was asked for. The first value of each name counts. True if one was new."""
    known = _real.get("parallel", {})
    _real["parallel"] = {**values, **known}
    _places.setdefault("parallel", here())
    return bool(values.keys() - known.keys())


def deepspeed_config(config: Any) -> Any:
    """The content of a config that is given as a path. If it cannot be read, DeepSpeed will say why."""
    if isinstance(config, str):
        with suppress(OSError, ValueError), open(config) as file:
            return json.load(file)
    return config


def _note_deepspeed(config: Any) -> None:
    """The first sight of a config counts, as the rehearsal then changes it in place."""
    config = deepspeed_config(config)
    if isinstance(config, dict) and "parallel" not in _real:
        _real["parallel"] = describe_deepspeed(config)
        built("parallel")


def watch_deepspeed(module: Any) -> None:
    @around(module.DeepSpeedConfig, "__init__")
    def read(original: Any, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        hooks.attempt("the job's settings", _note_deepspeed, config)
        original(self, config, *args, **kwargs)


def watch_accelerate_config(module: Any) -> None:
    @around(module.HfDeepSpeedConfig, "set_stage_and_offload")
    def read(original: Any, self: Any) -> None:
        hooks.attempt("the job's settings", _note_deepspeed, self.config)
        original(self)


def training_with(trainer: Any) -> None:
    if not _live.final:
        _live.trainer, _live.own_optimizer = trainer, trainer.optimizer is not None
        write()


def pad_tokens() -> set[int]:
    """The pad token of each of the job's tokenizers."""
    return {each.pad_token_id for each, _ in _tokenizers} - {None}


def _running(module: Any, args: Any) -> None:
    """Note a forward pass. Kept are the modules that are no part of one that ran before."""
    if _live.final or seen.building:
        return
    if hasattr(module, "num_embeddings") and args and getattr(args[0], "ndim", 0) == 2 and not seen.backwards:
        _live.rows = max(_live.rows, len(args[0]))  # for a loop that makes its batches without a DataLoader
    if hasattr(module, "can_generate") and sys.modules["torch"].is_grad_enabled() and _is_trainable(module):
        _recorded.add(id(module))
    if id(module) not in _parts and next(module.parameters(), None) is not None:
        _ran.append(module)
        _parts.update(map(id, module.modules()))


def _is_trainable(model: Any) -> bool:
    return any(each.requires_grad for each in model.parameters())


def stepped() -> None:
    """The first optimizer step is done, so all that training needs has been built."""
    if not _live.final:
        _real["loop"] = {"accumulation": seen.backwards, "batch_size": _live.rows or None}
        write()
        _live.final = True


def write() -> None:
    if not _live.final and not records.rank() and not current().baseline and (_asked or _ran):
        hooks.attempt("the job's settings", _write)


def _trained_model() -> Any:
    if _live.trainer is not None:
        return _live.trainer.model_wrapped
    optimized = {id(each) for group in getattr(_live.optimizer, "param_groups", ()) for each in group["params"]}
    # A script that calls a model's parts itself has run those, and not the model.
    candidates = sorted((*_ran, *_asked), key=lambda each: not _inside(each))
    trained = (each for each in candidates if any(id(parameter) in optimized for parameter in each.parameters()))
    return next(trained, next(iter(candidates), None))


def _write() -> None:
    model, trainer = _trained_model(), _live.trainer
    if model is None:
        return
    core = core_of(model)
    real = {**_real, "parallel": {**_real.get("parallel", {}), "world": None}}  # dryfit knows the real launch
    places = {**_places, "loader": place_of(_live.loader)}
    if asked := _asked.get(core):
        places["model"] = asked["place"]
        real["model"] = {name: asked.get(name) for name in ("dtype", "attention", "device_map", "upcast", "library")}
        real["model"]["config"] = _as_changed(asked["config"], asked["miniature"], core.config.to_dict())
        real["model"]["others"] = len(_configs(map(core_of, _ran)) - _configs(model.modules()))
        real["model"].update(_real.get("weights", {}), teacher=_teacher(model, asked))
        if "adapter_dtype" in asked:
            real["adapter"] = {"dtype": asked["adapter_dtype"]}
    if trainer is not None:
        arguments = vars(trainer.args)
        real["arguments"] = {name: pair[0] for name, pair in _replaced.items() if arguments.get(name) == pair[1]}
        real["optimizer"] = {} if _live.own_optimizer else {"class": None}
    tokenizer, places["tokenizer"] = _tokenizer(core)
    loaded = _templates.get(id(tokenizer))
    if isinstance(loaded, str) and loaded != tokenizer.chat_template:
        real["tokenizer"] = {"replaced_template": loaded}
    if asked and tokenizer is not None:
        before, after = (each.get("vocab_size") or 0 for each in (asked["config"], real["model"]["config"]))
        real["model"]["added_tokens"] = tokenizer.convert_ids_to_tokens(list(range(before, min(after, len(tokenizer)))))
    loader = _live.loader if trainer is None else None
    write_job(current().observation, model, tokenizer, trainer, _live.optimizer, loader, real, places)


def _teacher(trained: Any, own: dict[str, Any]) -> dict[str, Any] | None:
    """The one other language model that has run, if the job does not train it. It may be a copy of the trained one."""
    others = {id(core): core for core in map(core_of, _ran) if _configs([core]) - _configs(trained.modules())}
    if len(others) != 1:
        return None
    (other,) = others.values()
    asked = _asked.get(other) or (own if other.config.to_dict() == core_of(trained).config.to_dict() else None)
    if not asked or not other.can_generate() or id(other) in _recorded:
        return None
    config = _as_changed(asked["config"], asked["miniature"], other.config.to_dict())
    return {"config": config, "dtype": asked["dtype"], "attention": asked["attention"]}


def _configs(modules: Any) -> set[int]:
    """One number for each transformers model, however many of its parts are among `modules`."""
    return {id(each.config) for each in modules if hasattr(getattr(each, "config", None), "to_diff_dict")}


def _tokenizer(model: Any) -> tuple[Any, Any]:
    """The trainer's tokenizer, else the first that came with the model, else the first; and its place."""
    held, source = tokenizer_of(_live.trainer), getattr(model, "name_or_path", None)
    ranked = sorted(_tokenizers, key=lambda pair: (pair[0] is not held, pair[0].name_or_path != source))
    tokenizer, place = ranked[0] if ranked else (None, None)
    return held if held is not None else tokenizer, place


def _as_changed(real: dict[str, Any], before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The real config with what the job has since changed in the miniature's, such as the size of the vocabulary."""
    changed = dict(real)
    for key, value in now.items():
        if all(isinstance(each.get(key), dict) for each in (real, before, now)):
            changed[key] = _as_changed(real[key], before[key], value)
        elif value != before.get(key) and key not in (MARK, "dtype", "torch_dtype"):
            changed[key] = value
    return changed
