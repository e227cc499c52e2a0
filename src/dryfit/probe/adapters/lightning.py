"""Lightning's Trainer and Fabric on the CPU: the accelerator, devices, precision and strategy that they ask for."""

from __future__ import annotations

import inspect
import re
from importlib import import_module
from typing import Any

from .. import hooks, records
from ..rehearsal.launchers import knowing
from ..rehearsal.loaders import latest
from ..rehearsal.notes import around, substituted
from ..rehearsal.proofs import schedule
from ..rehearsal.real_job import asked_of_precision

_CONNECTORS = ("_AcceleratorConnector", "AcceleratorConnector", "_Connector")
_SHARDS = re.compile(r"deepspeed|fsdp|sharded|model_?parallel", re.IGNORECASE)  # Lightning has these on GPUs only
_FULL_PRECISIONS = ("None", "32", "32-true", "64", "64-true")

_with_deepspeed: set[str] = set()  # the packages in which DeepSpeed's strategy runs on the CPU


def map_connector(module: Any) -> None:
    package = re.sub(r"\.(trainer\.)?connector.*", "", module.__name__)

    @around(next(getattr(module, name) for name in _CONNECTORS if hasattr(module, name)), "__init__")
    def construct(original: Any, self: Any, *args: Any, **options: Any) -> None:
        if "distributed_backend" in (signature := inspect.signature(original)).parameters:
            _construct_early(original, signature.bind(self, *args, **options).arguments)
            return
        if options.get("accelerator") != "cpu":
            substituted("device", "cuda", "cpu")
        strategy = _strategy(options.get("strategy"), package)
        options.update(accelerator="cpu", devices=_ranks(options), num_nodes=1, strategy=strategy)
        options.update({name: None for name in ("gpus", "auto_select_gpus") if name in options})  # before 2.0
        if options.get("sync_batchnorm"):
            substituted("sync_batchnorm", True, False)
            options["sync_batchnorm"] = False
        if str(options.get("precision")) not in _FULL_PRECISIONS:
            substituted("precision")
            asked_of_precision(str(options["precision"]))
            options["precision"] = 32
        options["plugins"] = _without_precision(options.get("plugins"))
        original(self, *args, **options)


def _construct_early(original: Any, options: dict[str, Any]) -> None:
    """Before 1.5, `gpus` and the name of a backend choose both the device and the strategy."""
    ranks = _ranks(options)
    substituted("device", "cuda", "cpu")
    if str(options["precision"]) not in _FULL_PRECISIONS:
        substituted("precision")
        asked_of_precision(str(options["precision"]))
    on_cpu = {"gpus": None, "auto_select_gpus": False, "num_nodes": 1, "num_processes": ranks, "precision": 32}
    backend = dict.fromkeys({"distributed_backend", "accelerator"} & set(options), "ddp_cpu" if ranks > 1 else None)
    original(**{**options, **on_cpu, **backend, "sync_batchnorm": False})


def count_steps(module: Any) -> None:
    @around(module.Trainer, "fit")
    def fit(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        schedule.counted_by(lambda: self.estimated_stepping_batches)
        return original(self, *args, **kwargs)


def validate_early(module: Any) -> None:
    """Validate at the end of an epoch that was cut, as callbacks and schedulers need its metrics."""
    loop = getattr(module, "_TrainingEpochLoop", None) or module.TrainingEpochLoop

    @around(loop, "_should_check_val_fx")
    def is_due(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        is_its_epoch = (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        return original(self, *args, **kwargs) or (trainer.enable_validation and is_its_epoch and latest.is_last())


def map_deepspeed(lightning: Any) -> None:
    """Let Lightning 1 run DeepSpeed itself: scripts of that time edit `trainer.strategy.config`."""
    package = lightning.__name__
    if lightning.__version__.startswith("1.") and hasattr(lightning, "strategies"):  # from 1.6
        strategy, cpu = map(import_module, (f"{package}.strategies.deepspeed", f"{package}.accelerators.cpu"))
        hooks.patch(strategy, "CUDAAccelerator", cpu.CPUAccelerator)
        _with_deepspeed.add(package)


def _ranks(options: dict[str, Any]) -> int:
    """The ranks to start. Lightning starts them itself, unless a launcher already has."""
    world = _count(options.get("gpus") or options.get("devices")) * int(options.get("num_nodes") or 1)
    plan = knowing(world)
    records.write("launched", world=plan.world, ranks=plan.ranks)
    return plan.ranks


def _count(devices: Any) -> int:
    """How many devices are named, as in `8`, `"8"`, `[0, 1]` or `"0,1"`. All that there are count as one."""
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    if isinstance(devices, (list, tuple)):
        return len(devices)
    return max(1, int(devices)) if str(devices).isdigit() else 1


def _strategy(strategy: Any, package: str) -> Any:
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    if not _SHARDS.search(name) or ("deepspeed" in name.lower() and package in _with_deepspeed):
        return strategy
    substituted("library", name, "DDP")
    # As with sharding, a parameter may get no gradient.
    return import_module(f"{package}.strategies").DDPStrategy(find_unused_parameters=True)


def _without_precision(plugins: Any) -> Any:
    given = plugins if isinstance(plugins, (list, tuple)) else [plugins] * (plugins is not None)
    kept = [plugin for plugin in given if not any("Precision" in kind.__name__ for kind in type(plugin).__mro__)]
    if len(kept) < len(given):
        substituted("precision")
    return kept or None
