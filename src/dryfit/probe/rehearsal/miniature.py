"""The model that stands in for the real one. It is written to a folder, and the library's own loader loads it."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
import weakref
from contextlib import contextmanager
from typing import Any, Iterator

from .. import records
from . import quantization, real_job
from .devices import widened
from .narrow import MARK, narrow, parts
from .notes import around, gave_up, substituted
from .plan import current
from .progress import seen

HEAD_WIDTHS = (4, 16)  # tried in turn
MOST_PARAMETERS = 400_000_000
SMALL_ENOUGH = 50_000_000  # a model that the script builds from a config is left alone below this

models: weakref.WeakSet[Any] = weakref.WeakSet()

_HUB_OPTIONS = ("cache_dir", "revision", "subfolder", "token", "force_download", "local_files_only", "proxies")
_WEIGHT_OPTIONS = ("variant", "use_safetensors", "gguf_file", "max_memory", "_commit_hash")
_written: dict[tuple[type, str], tuple[str, Any]] = {}


@contextmanager
def _building() -> Iterator[None]:
    """Mark the models that are made inside as the miniature, or parts of it."""
    before, seen.building = seen.building, True
    try:
        yield
    finally:
        seen.building = before


def substitute_models(module: Any) -> None:
    base = module.PreTrainedModel

    @around(base, "from_pretrained")
    def from_pretrained(original: Any, cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        with _building():
            loaded = _load(original, cls, pretrained_model_name_or_path, args, kwargs)
        models.add(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    @around(base, "_from_config")
    def from_config(original: Any, cls: Any, config: Any, **kwargs: Any) -> Any:
        if seen.building:
            return original(cls, config, **kwargs)
        asked = real_job.asked_of_model(config, kwargs, "auto" if _loads_as_saved() else "float32")
        model = original(cls, config, **_for_cpu(kwargs, config))
        real_job.stands_in(model, model.config, asked)
        return model

    @around(base, "__init__")
    def construct(original: Any, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        """A model made from a config, to train from scratch. Its layers are built after this call."""
        if not seen.building and not hasattr(config, MARK):
            asked = real_job.asked_of_model(config, {}, "float32")
            _for_cpu({}, config)
            if _rough_size(config) > SMALL_ENOUGH:
                records.write("miniature", model=type(self).__name__, widths=narrow(config, HEAD_WIDTHS[-1]))
            for part in parts(config):
                setattr(part, MARK, True)
            models.add(self)
            real_job.stands_in(self, config, asked)
        original(self, config, *args, **kwargs)


def _loads_as_saved() -> bool:
    """From 5.0, transformers gives a model its config's dtype unless it is told another."""
    import transformers

    return int(transformers.__version__.split(".")[0]) >= 5


def _rough_size(config: Any) -> int:
    return sum(
        12 * getattr(part, "hidden_size", 0) ** 2 * getattr(part, "num_hidden_layers", 0) for part in parts(config)
    )


def _for_cpu(options: dict[str, Any], config: Any) -> dict[str, Any]:
    """The loader's options without those that need a GPU. Auto classes have moved some into `config` already."""
    import torch
    from transformers.modeling_utils import is_deepspeed_zero3_enabled  # its own module moved in 4.32

    options = dict(options)
    for name in ("use_kernels", "use_flash_attention_2"):
        if options.get(name):
            substituted(name, True, False)
            options[name] = False
    if options.get("device_map") not in (None, "cpu"):
        substituted("device_map", options["device_map"], "cpu")
        # ZeRO-3 refuses any device map, and must get one to refuse.
        options["device_map"] = "cpu" if is_deepspeed_zero3_enabled() else None
    for name in ("dtype", "torch_dtype"):
        if options.get(name) is not None:
            widened(getattr(torch, str(options[name]), options[name]))
            options[name] = torch.float32
    if "attn_implementation" in options:
        options["attn_implementation"] = _attention(options["attn_implementation"])
    for part in parts(config) if config is not None else ():
        for name in ("_attn_implementation_internal", "_attn_implementation"):
            if name in vars(part):
                vars(part)[name] = _attention(vars(part)[name])
        for name in {"dtype", "torch_dtype"} & set(vars(part)):
            widened(vars(part)[name])
            vars(part)[name] = torch.float32
    return options


def _attention(name: Any) -> Any:
    if isinstance(name, str) and ("flash" in name or "flex" in name or "/" in name):
        substituted("attention", name)
        return None  # the library's own choice: sdpa where the model has it
    return name


def _load(original: Any, cls: Any, source: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    from transformers.utils import cached_file

    settings = quantization.taken_from(options)
    given = {**options, "quantization_config": settings}
    config = options.pop("config", None)
    adapter = (options.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
    options = _for_cpu(options, None)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    if not hasattr(config, "to_diff_dict"):
        config, options = cls.config_class.from_pretrained(
            config or source, return_unused_kwargs=True, **hub, **options
        )
    quantized = settings or vars(config).get("quantization_config")
    asked = real_job.asked_of_model(
        config, given, "auto" if _loads_as_saved() else "float16" if quantized else "float32"
    )
    config = copy.deepcopy(config)
    _for_cpu({}, config)
    if hasattr(config, MARK):  # a checkpoint that this rehearsal saved, or a part of the miniature
        folder = source if os.path.isdir(str(source)) and _saved_here(source) else _write(cls, config, args, source)[0]
    else:
        settings = quantized
        vars(config).pop("quantization_config", None)
        folder, config = _write(cls, config, args, source)
        generation = source and cached_file(
            str(source), "generation_config.json", _raise_exceptions_for_missing_entries=False, **hub
        )
        if generation:
            shutil.copyfile(generation, os.path.join(folder, "generation_config.json"))
    options = {name: value for name, value in options.items() if name not in (*_WEIGHT_OPTIONS, "state_dict")}
    loaded = original(cls, folder, *args, config=config, **quantization.on_cpu(settings), **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    _finish(model, str(source), adapter)
    real_job.stands_in(model, model.config, asked)
    return loaded


def _saved_here(folder: str) -> bool:
    with open(os.path.join(folder, "config.json"), "rb") as file:
        return MARK.encode() in file.read()


def _finish(model: Any, source: str, adapter: str | None) -> None:
    import torch

    model.name_or_path = model.config._name_or_path = source  # libraries look for the tokenizer there
    if adapter:
        from peft import PeftConfig

        substituted("adapter", adapter)
        model.add_adapter(PeftConfig.from_pretrained(adapter))
    if current().compare:
        torch.manual_seed(0)  # adapters are initialised next


def _write(cls: Any, config: Any, args: tuple[Any, ...], source: Any) -> tuple[str, Any]:
    """A folder that holds the miniature, and its config. It lies inside the confinement, and goes with it."""
    import torch
    from safetensors.torch import save_file

    key = (cls, config.to_json_string())
    if key not in _written:
        real = _count(cls, config, args)  # a config that the real job cannot build fails here, as the job's error
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # the same weights on every rank, and in every run
            model, small, widths = _build(cls, config, args, real)
        folder = tempfile.mkdtemp(prefix="miniature-")
        tied = {name for name, _ in model.named_parameters(remove_duplicate=False)} - set(
            dict(model.named_parameters())
        )
        weights = {name: value.contiguous() for name, value in model.state_dict().items() if name not in tied}
        save_file(weights, os.path.join(folder, "model.safetensors"), {"format": "pt"})
        small.to_json_file(os.path.join(folder, "config.json"))
        kept = sum(parameter.numel() for parameter in model.parameters())
        records.write("miniature", model=str(source), real=real, parameters=kept, widths=widths)
        _written[key] = folder, small
    folder, small = _written[key]
    return folder, copy.deepcopy(small)


def _count(cls: Any, config: Any, args: tuple[Any, ...]) -> int:
    import torch

    with torch.device("meta"):
        return sum(parameter.numel() for parameter in cls(copy.deepcopy(config), *args).parameters())


def _build(cls: Any, config: Any, args: tuple[Any, ...], real: int) -> tuple[Any, Any, dict[int, int]]:
    """The narrowest miniature that works, so that a later failure is the job's and not the miniature's."""
    problem = ""
    for width in (*HEAD_WIDTHS, None):
        small = copy.deepcopy(config)
        widths = narrow(small, width or 1 << 30) if not hasattr(small, MARK) else {}
        try:
            size = _count(cls, small, args) if real > MOST_PARAMETERS else real
            if size > MOST_PARAMETERS:
                problem = problem or f"it would have {size:,} parameters"
                break
            model = cls(copy.deepcopy(small), *args).float()
            if width:
                _try(model)
            return model, small, widths
        except Exception as error:
            problem = problem or f"{type(error).__name__}: {error}".splitlines()[0]
    raise gave_up(f"{cls.__name__}: {problem}")


def _try(model: Any) -> None:
    import torch

    if model.main_input_name == "input_ids":
        ids = torch.arange(4)[None]
        decoder = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", False) else {}
        with torch.no_grad():
            model.eval()(input_ids=ids, **decoder)


def substitute_adapters(module: Any) -> None:
    if not hasattr(module.PeftModel, "load_adapter"):  # a repository may hold its own copy of an early PEFT
        return

    @around(module.PeftModel, "load_adapter")
    def load_adapter(original: Any, self: Any, model_id: Any, *args: Any, **kwargs: Any) -> Any:
        """A trained adapter has the real model's widths. Its tensors are left out where they don't fit."""
        substituted("adapter", model_id)
        load = self.load_state_dict

        def load_what_fits(tensors: Any, *others: Any, **options: Any) -> Any:
            own = self.state_dict()
            fitting = {name: each for name, each in tensors.items() if own.get(name, each).shape == each.shape}
            return load(fitting, *others, **options)

        vars(self)["load_state_dict"] = load_what_fits
        try:
            return original(self, model_id, *args, **kwargs)
        finally:
            del vars(self)["load_state_dict"]
