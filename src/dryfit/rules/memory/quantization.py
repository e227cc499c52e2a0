"""How a job's weights are quantised, by the job or in its checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dryfit.core.job import Job
from dryfit.core.text import Text
from dryfit.readers.environment.packages import Environment
from dryfit.readers.model.architecture import Architecture
from dryfit.rules.memory.plan import Unmodelled


def stored_method(config: Mapping[str, Any]) -> object:
    """Return the checkpoint's method of quantisation, or None."""
    stored = config.get("quantization_config")
    return stored.get("quant_method", "bitsandbytes") if isinstance(stored, dict) else None


def quantisation(job: Job, config: Mapping[str, Any], environment: Environment) -> tuple[int | None, bool]:
    """Return the bits, and whether the scales are quantised too. A checkpoint's own method comes before the job's."""
    method, bits = stored_method(config), job.model.quantization_bits.value or None
    if method is None:
        if bits not in (None, 4, 8):
            raise Unmodelled(Text("{bits}-bit weights are not modelled", bits=bits))
        return bits, job.model.double_quantization
    if method == "mxfp4":
        # transformers also dequantizes where it lacks the package that loads the kernels.
        if job.model.dequantizes or environment.has("kernels") is False:
            return None, False
        raise Unmodelled(
            Text("MXFP4 weights are modelled only with Mxfp4Config(dequantize=True), which training needs")
        )
    if method != "bitsandbytes":
        raise Unmodelled(Text("{method} quantisation is not modelled", method=method))
    stored = config["quantization_config"]
    return 4 if stored.get("load_in_4bit") else 8, bool(stored.get("bnb_4bit_use_double_quant"))


def unquantised(model: Architecture, config: Mapping[str, Any]) -> int:
    """Return the number of linear weights that a quantised checkpoint keeps whole."""
    stored = config.get("quantization_config")
    listed = stored.get("llm_int8_skip_modules") if isinstance(stored, dict) else None
    if not (listed and isinstance(listed, list)):
        return 0
    return sum(
        module.size
        for index in range(model.layers)
        for module in model.layer(index).values()
        if module.kind == "linear" and any(f".{name}." in f".{model.full_name(module, index)}." for name in listed)
    )
