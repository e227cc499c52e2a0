"""bitsandbytes really quantizes the miniature, if its release runs on a CPU. Other methods need their own kernels."""

from __future__ import annotations

import re
from importlib import metadata
from typing import Any

from .. import hooks
from . import real_job
from .notes import around, caller, substituted

_BITSANDBYTES_ON_CPU = (0, 46)
_OPTIMIZERS_ON_CPU = (0, 50)
_OPTIMIZERS = re.compile(r"paged|bnb|lion|ademamix|^adamw_8bit")
_TRANSFORMERS_ON_CPU = (4, 45)  # earlier releases refuse to call bitsandbytes unless they find a GPU
_REFUSES = re.compile(r"/transformers/(modeling_utils|quantizers/quantizer_bnb_\w+|utils/import_utils)\.py$")
_REFUSING = ("is_bitsandbytes_available", "from_pretrained", "validate_environment")
_FLAGS = ("load_in_4bit", "load_in_8bit")


def _is_before(package: str, release: tuple[int, int]) -> bool:
    """False for a package that is not installed, so that the job's own import fails."""
    try:
        return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:2])) < release
    except metadata.PackageNotFoundError:
        return False


def allow_cpu(torch: Any) -> None:
    if not _is_before("transformers", _TRANSFORMERS_ON_CPU) or _is_before("bitsandbytes", _BITSANDBYTES_ON_CPU):
        return

    @around(torch.cuda, "is_available")
    def is_available(original: Any) -> Any:
        code = caller()
        return (code.co_name in _REFUSING and bool(_REFUSES.search(code.co_filename))) or original()


def accept_backend(module: Any) -> None:
    """From 4.45, transformers took a CPU for bitsandbytes only with Intel's extension, which that no longer needs."""
    if hasattr(module, "_validate_bnb_multi_backend_availability"):
        hooks.patch(module, "_validate_bnb_multi_backend_availability", lambda *args, **kwargs: True)


def lacks_optimizer(name: str) -> bool:
    """Whether a Trainer's optimizer is one of bitsandbytes, in a release that has none for the CPU."""
    return bool(_OPTIMIZERS.search(name)) and _is_before("bitsandbytes", _OPTIMIZERS_ON_CPU)


def keep_unpacked(module: Any) -> None:
    """With AVX-512, bitsandbytes repacks a 4-bit weight to evaluate it, which a miniature is too narrow for."""
    if hasattr(module, "has_avx512bf16"):
        hooks.patch(module, "has_avx512bf16", lambda: False)


def prepare_as_quantized(module: Any) -> None:
    """PEFT lets gradients through the checkpoints of a frozen model only if that is quantized."""
    if not hasattr(module, "prepare_model_for_kbit_training"):
        return

    @around(module, "prepare_model_for_kbit_training")
    def prepare(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not real_job.is_quantized(model) or any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8)):
            return original(model, *args, **kwargs)
        model.is_loaded_in_8bit = True
        try:
            return original(model, *args, **kwargs)
        finally:
            del model.is_loaded_in_8bit


def taken_from(options: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the quantization from a loader's options, and return it. Before 5.0, flags could stand for a config."""
    settings = options.pop("quantization_config", None)
    if _is_before("transformers", (5, 0)):
        flags = {name: options.pop(name) for name in list(options) if name in _FLAGS or name.startswith("bnb_4bit_")}
        if settings is None and any(map(flags.get, _FLAGS)):
            return {"quant_method": "bitsandbytes", **flags}
    return _plain(settings)


def _plain(settings: Any) -> dict[str, Any] | None:
    return settings if settings is None or isinstance(settings, dict) else settings.to_dict()  # type: ignore[no-any-return]


def on_cpu(settings: Any) -> dict[str, Any]:
    """The loader's options for the quantization that can be kept."""
    from transformers import BitsAndBytesConfig

    plain = _plain(settings)
    if plain is None:
        return {}
    if not any(map(plain.get, _FLAGS)) or _is_before("bitsandbytes", _BITSANDBYTES_ON_CPU):
        substituted("quantization", getattr(plain.get("quant_method"), "value", plain.get("quant_method")), None)
        return {}
    wide = {"bnb_4bit_compute_dtype": "float32"}
    if plain.get("bnb_4bit_quant_storage", "uint8") != "uint8":
        wide["bnb_4bit_quant_storage"] = "float32"
    return {"quantization_config": BitsAndBytesConfig.from_dict({**plain, **wide}, return_unused_kwargs=False)}
