"""CUDA mapped to the CPU, NCCL to gloo, and half precision to float32.

`torch.cuda.is_available()` stays false for libraries, which would otherwise reach for the driver.
"""

from __future__ import annotations

from collections import defaultdict
from types import SimpleNamespace
from typing import Any, Callable

from .. import frames, hooks, records
from .notes import around, caller, substituted
from .plan import current

_CAPACITY = 80 << 30
_GPU = SimpleNamespace(name="rehearsal", total_memory=_CAPACITY, major=8, minor=0, multi_processor_count=1)

# What scripts call without first asking whether there is a GPU.
_CUDA_ANSWERS = {
    **dict.fromkeys(("set_device", "synchronize", "set_per_process_memory_fraction", "ipc_collect", "set_rng_state")),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached")),
    "reset_accumulated_memory_stats": None,
    "memory_stats": defaultdict(int),
    "memory_summary": "",
    "utilization": 0,
    "current_device": 0,
    "is_bf16_supported": True,
    "get_device_name": _GPU.name,
    "get_device_capability": (_GPU.major, _GPU.minor),
    "get_device_properties": _GPU,
    "mem_get_info": (_CAPACITY, _CAPACITY),
}


def _answering(answer: object) -> Callable[..., object]:
    return lambda *args, **kwargs: answer


class _Timer:
    """A CUDA event, as scripts use it to time their steps."""

    record = synchronize = wait = staticmethod(_answering(None))
    elapsed_time = staticmethod(_answering(1.0))


def _map_helpers(torch: Any) -> None:
    """The other parts of PyTorch with which a script names its GPU."""
    for kind in ("Float", "Double", "Long", "Int", "Byte", "Bool"):
        hooks.patch(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    hooks.patch(torch.cuda, "get_rng_state", lambda *args, **kwargs: torch.get_rng_state())

    hooks.patch(torch.cuda.Event, "__new__", staticmethod(_answering(_Timer())))
    hooks.patch(torch.cuda.device, "__enter__", _answering(None))
    hooks.patch(torch.cuda.device, "__exit__", _answering(False))

    @around(torch, "set_default_device")
    def set_default_device(original: Any, device: Any) -> None:
        original(None if device is None or _on_cpu(device) == "cpu" else device)


def _on_cpu(device: Any) -> Any:
    if type(device) is int or str(getattr(device, "type", device)).startswith("cuda"):
        substituted("device", "cuda", "cpu")
        return "cpu"
    return device


def _shows_gpus(question: str) -> bool:
    """Whether the caller is told that each rank has a GPU. Only the user's own code ever is."""
    if not frames.is_users(caller().co_filename):
        return False
    substituted("shown gpus" if current().shows_gpus else question)
    return current().shows_gpus


def map_devices(torch: Any) -> None:
    for name, answer in _CUDA_ANSWERS.items():
        hooks.patch(torch.cuda, name, _answering(answer))

    _map_helpers(torch)

    @around(torch.cuda, "device_count")
    def device_count(original: Any) -> Any:
        return current().ranks if _shows_gpus("gpus") else original()

    @around(torch.cuda, "is_available")
    def is_available(original: Any) -> Any:
        return _shows_gpus("cuda") or original()

    class OnCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, original: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = getattr(original, "__name__", "")
            if kwargs and kwargs.get("device") is not None:
                kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
            if name in ("cuda", "pin_memory"):
                return args[0]
            if name == "to" and len(args) > 1 and isinstance(args[1], (str, int, torch.device)):
                args = (args[0], _on_cpu(args[1]), *args[2:])
            elif name in ("device", "_parse_to") and args and type(args[0]) is int:
                args = (_on_cpu(args[0]), *args[1:])
            return original(*args, **(kwargs or {}))

    class EngineOnCpu:
        """PyTorch leaves the mode during `backward`, where checkpointing runs the job's layers again."""

        def __getattr__(self, name: str) -> Any:
            return getattr(engine, name)

        def run_backward(self, *args: Any, **kwargs: Any) -> Any:
            original = engine.run_backward  # by this name, its errors count as the job's
            with OnCpu():
                return original(*args, **kwargs)

    OnCpu().__enter__()
    engine = torch.autograd.Variable._execution_engine
    hooks.patch(torch.autograd.Variable, "_execution_engine", EngineOnCpu())

    @around(torch, "load")
    def load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(file, _on_cpu(map_location) or "cpu", *args, **kwargs)

    @around(torch.nn.Module, "to")
    def to(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return original(module, *map(widened, args), **{key: widened(value) for key, value in kwargs.items()})

    for name in ("half", "bfloat16"):
        hooks.patch(torch.nn.Module, name, torch.nn.Module.float)


def widened(dtype: Any) -> Any:
    """float32 in place of a half precision, which most CPUs emulate many times more slowly."""
    import torch

    if dtype is torch.float16 or dtype is torch.bfloat16:
        substituted("precision")
        return torch.float32
    return dtype


def map_process_groups(torch: Any) -> None:
    def on_gloo(backend: Any) -> Any:
        return "gloo" if "nccl" in str(backend) else backend

    @around(torch.distributed, "init_process_group")
    def init(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_id", None)
        return original("gloo", *args, **kwargs)

    @around(torch.distributed, "new_group")
    def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "backend": on_gloo(kwargs.get("backend"))})

    @around(torch.distributed, "barrier")
    def barrier(original: Any, *args: Any, device_ids: Any = None, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    @around(torch.nn.parallel.DistributedDataParallel, "__init__")
    def wrap(
        original: Any, self: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kw: Any
    ) -> None:
        records.write("wrapped")
        original(self, module, None, None, *args, **kw)
