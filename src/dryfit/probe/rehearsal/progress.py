"""Counts what the job has computed, and records what really ran it."""

from __future__ import annotations

import time
from types import SimpleNamespace
from typing import Any, Callable

from .. import records
from .notes import around, stop
from .plan import STEPS

MOST_STEPS = 16  # of a loop that is not a Trainer's, over all of its epochs
SLOW_SECONDS = 10  # of CPU time, after which fewer will do. A model of the script's own runs at its full size.

seen = SimpleNamespace(
    forwards=0,
    backwards=0,
    steps=0,
    spare_steps=0,  # that a loop may take beyond the usual, to reach the end of a short epoch
    spare_seconds=0,  # likewise, where only its steps show its rows
    in_trainer=False,
    trainer=None,
    building=False,
    engine=None,
    slow_kernel=False,
)
before_stop: list[Callable[[], None]] = []  # what is left to do when a loop has taken its steps

_ENGINES = {"DistributedDataParallel": "ddp", "DeepSpeedEngine": "deepspeed", "FullyShardedDataParallel": "fsdp"}


def watch(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def count_forward(module: Any, args: Any) -> None:
        if seen.building:
            return
        name = type(module).__name__
        seen.engine = seen.engine or _ENGINES.get(name) or ("fsdp" if name.startswith("FSDP") else None)
        if not seen.forwards:
            records.write("forward", engine=seen.engine)
        seen.forwards += 1

    def count_step(*_: Any) -> None:
        # An engine may step once for each of its groups of parameters.
        if not seen.in_trainer and seen.backwards > stepped_at[0]:
            stepped_at[0] = seen.backwards
            record_step()
            step_times.append(time.process_time())
            is_slow = seen.slow_kernel or step_times[-1] - step_times[0] > max(SLOW_SECONDS, seen.spare_seconds)
            if seen.steps >= (STEPS + 1 if is_slow else MOST_STEPS + seen.spare_steps):
                while before_stop:
                    before_stop.pop()()
                stop("steps")

    stepped_at = [0]
    step_times: list[float] = []
    torch.nn.modules.module.register_module_forward_pre_hook(count_forward)
    register_optimizer_step_post_hook(count_step)

    @around(torch.autograd, "backward")
    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        seen.backwards += 1
        return original(*args, **kwargs)


def record_step() -> None:
    import torch.distributed as dist

    seen.steps += 1
    if seen.steps <= STEPS:
        world = dist.get_world_size() if dist.is_initialized() else 1
        records.write("trained", world=world, engine=seen.engine, trainer=seen.in_trainer)
