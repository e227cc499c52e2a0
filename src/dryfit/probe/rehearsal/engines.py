"""Makes accelerate and DeepSpeed run on the CPU what they would run on GPUs."""

from __future__ import annotations

import inspect
import os
from importlib import import_module
from typing import Any

from .. import hooks, records
from .fsdp import without_sharding
from .notes import around, substituted
from .plan import current
from .real_job import deepspeed_config

# What the user's TrainingArguments held before the rehearsal changed them, by DeepSpeed's keys.
real_arguments: dict[str, Any] = {}
rewritten: set[str] = set()  # keys that have agreed with them, and now hold the rehearsal's value


def map_accelerate(state: Any) -> None:
    has_backend_step = hasattr(state.PartialState, "_prepare_backend")  # older releases choose it in `__init__`

    # Left alone, each rank finds no GPU and trains by itself. Asking AcceleratorState for the CPU would drop DeepSpeed.
    @around(state.PartialState, "__init__")
    def join(original: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("backend", None)
        is_first = not state.PartialState._shared_state
        original(self, cpu or not has_backend_step, *args, **kwargs)
        is_launched = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and "LOCAL_RANK" in os.environ
        if is_launched and (self.num_processes == 1 or not has_backend_step):
            import_module("deepspeed.comm").init_distributed("gloo")  # as accelerate does on GPUs, even for one rank
        elif is_first and not cpu:
            _group_of_one()

    if has_backend_step:

        @around(state.PartialState, "_prepare_backend")
        def prepare(original: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
            return original(self, True)

    @around(state.AcceleratorState, "__init__")
    def start(original: Any, self: Any, mixed_precision: Any = None, *args: Any, **kwargs: Any) -> None:
        plugin = kwargs.get("fsdp_plugin")
        if plugin is not None:
            records.write("engine-asked", engine="fsdp")
        if {str(mixed_precision), os.environ.pop("ACCELERATE_MIXED_PRECISION", "no")} - {"None", "no"}:
            substituted("precision")
        if plugin is not None and current().unsharded:
            without_sharding(plugin)
            os.environ.pop("ACCELERATE_USE_FSDP", None)
            kwargs["fsdp_plugin"] = plugin = None
        original(self, None, *args, **kwargs)
        if self.distributed_type != state.DistributedType.MULTI_CPU:
            return
        # On CPUs accelerate drops FSDP, and its older releases drop DeepSpeed too.
        if plugin is not None:
            self.fsdp_plugin, self.distributed_type = plugin, state.DistributedType.FSDP
        elif vars(self).get("deepspeed_plugin") is not None:
            self.distributed_type = state.DistributedType.DEEPSPEED
        state.PartialState._shared_state["distributed_type"] = self.distributed_type


def _group_of_one() -> None:
    """Under a launcher, accelerate makes a process group for one GPU, and none for one CPU."""
    distributed = import_module("torch.distributed")
    is_launched = all(name in os.environ for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))
    is_alone = os.environ.get("WORLD_SIZE") == "1" and os.environ.get("LOCAL_RANK") == "0"
    if is_launched and is_alone and not distributed.is_initialized():
        distributed.init_process_group("gloo")


def skip_shared_memory_op(comm: Any) -> None:
    hooks.patch(comm, "build_shm_op", lambda: None)  # an optional speed-up that takes over a minute to compile


def count_devices(module: Any) -> None:
    """Some releases count a CPU's devices with `numactl`, which a machine with GPUs need not have."""
    if "LOCAL_RANK" in os.environ:
        hooks.patch(module.CPU_Accelerator, "device_count", lambda _: current().ranks)


def map_initialize(deepspeed: Any) -> None:
    @around(deepspeed, "initialize")
    def initialize(original: Any, args: Any = None, *rest: Any, **kwargs: Any) -> Any:
        if getattr(args, "device_rank", 0) is None:  # the CPU has no index, and DeepSpeed compares it with 0
            del args.device_rank
        return original(args, *rest, **kwargs)


def replace_adam(module: Any) -> None:
    """Put PyTorch's Adam in place of the compiled ones that a script builds itself."""
    import torch

    def plain(compiled: Any) -> type:
        signature = inspect.signature(compiled)

        def construct(self: Any, *args: Any, **kwargs: Any) -> None:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            settings = {name: call.arguments[name] for name in ("lr", "betas", "eps", "weight_decay")}
            substituted("deepspeed optimizer", compiled.__name__, "torch.optim")
            torch.optim.AdamW.__init__(self, call.args[0], **settings)

        return type(compiled.__name__, (torch.optim.AdamW,), {"__init__": construct, "__module__": compiled.__module__})

    for name in ("FusedAdam", "DeepSpeedCPUAdam"):
        hooks.patch(module, name, plain(getattr(module, name)))


def _without_kernels(config: dict[str, Any]) -> None:
    """Turn off offloading and DeepSpeed's own Adam, which need compiled kernels."""
    zero: Any = config.get("zero_optimization")
    for key in ("offload_optimizer", "offload_param", "cpu_offload") if isinstance(zero, dict) else ():
        offload = zero.pop(key, None)
        if offload is True or (isinstance(offload, dict) and offload.get("device", "none") != "none"):
            substituted(f"deepspeed {key}", "on", "off")
    optimizer = config.get("optimizer") or {}
    if str(optimizer.get("type")).lower() in ("adam", "adamw"):
        optimizer.setdefault("params", {})["torch_adam"] = True
        config["zero_allow_untested_optimizer"] = True
        substituted("deepspeed optimizer", "FusedAdam", "torch.optim")


def map_accelerate_config(module: Any) -> None:
    @around(module.HfDeepSpeedConfig, "set_stage_and_offload")
    def read(original: Any, self: Any) -> None:
        _without_kernels(self.config)
        original(self)


def watch_plugin(module: Any) -> None:
    @around(module.DeepSpeedPlugin, "set_mixed_precision")
    def fill(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        """Where the config leaves it open, the precision is the rehearsal's, and need not agree with the user's."""
        halves = {half: self.deepspeed_config.get(half) or {} for half in ("fp16", "bf16")}
        rewritten.update(f"{half}.enabled" for half, own in halves.items() if own.get("enabled", "auto") == "auto")
        original(self, *args, **kwargs)


def map_deepspeed_config(module: Any) -> None:
    @around(module.DeepSpeedConfig, "__init__")
    def read(original: Any, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        config = deepspeed_config(config)
        if isinstance(config, dict):
            _without_kernels(config)
            _for_few_ranks(config)
        original(self, config, *args, **kwargs)


def _for_few_ranks(config: dict[str, Any]) -> None:
    for key in ("fp16", "bf16", "bfloat16"):
        if (config.get(key) or {}).get("enabled"):
            config[key] = {"enabled": False}
            substituted("precision")
    plan, size, accumulation = current(), config.get("train_micro_batch_size_per_gpu"), "gradient_accumulation_steps"
    if isinstance(size, int) and isinstance(config.get(accumulation), int):
        on_each_rank = size * config[accumulation]
        if plan.world is None or config.get("train_batch_size") == on_each_rank * plan.world:
            config.pop("train_batch_size", None)
    # Buckets are sized for the real model, and are allocated whole.
    zero = config.get("zero_optimization")
    if isinstance(zero, dict):
        for key in ("reduce_bucket_size", "allgather_bucket_size"):
            zero[key] = min(zero.get(key, 10**7), 10**7) if zero.get(key) != "auto" else "auto"


def compare_with_real_arguments(module: Any) -> None:
    """Make transformers compare a DeepSpeed config with the user's arguments, not the rehearsal's."""
    if module.HfTrainerDeepSpeedConfig.__module__ != module.__name__:  # from 4.32, the old module only forwards
        return

    @around(module.HfTrainerDeepSpeedConfig, "fill_match")
    def fill_match(original: Any, self: Any, key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        node, name = self.find_config_node(key)
        if key not in real_arguments:
            original(self, key, value, *args, **kwargs)
        elif node is not None and name in node:
            if real_arguments[key] is not None and not (key in rewritten and node[name] == value):
                original(self, key, real_arguments[key], *args, **kwargs)
            node[name] = value
            rewritten.add(key)
