"""transformers' Trainer, and so every framework built on it: two steps, then its evaluation and its save."""

from __future__ import annotations

import copy
import math
import os
import sys
from importlib import import_module
from typing import Any

from .. import frames, hooks, records
from . import engines, progress, quantization, real_job
from .notes import around, stop, substituted
from .plan import STEPS, current
from .proofs import resume

SMALL = 2  # two rows still need padding, and two micro-batches still accumulate

# Arguments that need a GPU, the network or the whole dataset, and what stands in for them.
_REPLACED = {
    "tf32": None,
    "torch_compile": False,
    "torch_compile_backend": None,
    "torch_compile_mode": None,
    "use_liger_kernel": False,
    "use_liger_loss": False,
    "use_vllm": False,
    "activation_offloading": False,
    "precompute_ref_log_probs": False,
    "push_to_hub": False,
}
_HALF_PRECISIONS = (("fp16", "bf16"), ("fp16_full_eval", "bf16_full_eval"))

_asked_halves: dict[str, bool] = {}


def _replace(args: Any, name: str, value: object) -> None:
    if getattr(args, name, None) and getattr(args, name) != value:
        substituted(name, getattr(args, name), value)
        real_job.replaced(name, getattr(args, name), value)
        setattr(args, name, value)


def map_arguments(module: Any) -> None:
    made: set[tuple[int, int]] = set()

    def read(args: Any, name: str) -> Any:
        """The user's own code sees the real precision, as it may choose the model's dtype by it."""
        value = object.__getattribute__(args, name)
        if value is False and _asked_halves.get(name):
            return frames.is_users(sys._getframe(1).f_code.co_filename)
        return value

    hooks.patch(module.TrainingArguments, "__getattribute__", read)

    @around(module.TrainingArguments, "__post_init__")
    def finish(original: Any, args: Any) -> None:
        # Frameworks make one set of arguments from another, whose values are no longer the user's.
        if (args.per_device_train_batch_size, args.gradient_accumulation_steps) not in made:
            real_job.built("arguments")
            _remember(args)
            _small_batches(args)
            made.add((args.per_device_train_batch_size, args.gradient_accumulation_steps))
        _for_cpu(args)
        original(args)
        if args.fsdp or args.deepspeed_plugin:
            records.write("engine-asked", engine="fsdp" if args.fsdp else "deepspeed")


def _remember(args: Any) -> None:
    size, accumulation, world = args.per_device_train_batch_size, args.gradient_accumulation_steps, current().world
    records.write("arguments", batch_size=size)
    engines.real_arguments.update(
        {
            "train_micro_batch_size_per_gpu": size,
            "gradient_accumulation_steps": accumulation,
            "train_batch_size": world and size * accumulation * world,
            "fp16.enabled": bool(args.fp16 or args.fp16_full_eval),
            "bf16.enabled": bool(args.bf16 or args.bf16_full_eval),
        }
    )


def _for_cpu(args: Any) -> None:
    for name, value in _REPLACED.items():
        _replace(args, name, value)
    for pair in _HALF_PRECISIONS:
        if sum(bool(getattr(args, name)) for name in pair) == 1:  # both at once is an error, for the job to raise
            substituted("precision")
            _asked_halves.update({name: bool(getattr(args, name)) for name in pair})
            for name in pair:
                real_job.replaced(name, getattr(args, name), False)
                setattr(args, name, False)
    if args.report_to not in (None, "none", ["none"], []):
        substituted("report_to", args.report_to, "none")
    args.report_to = []
    optimizer = str(getattr(args.optim, "value", args.optim))
    if "fused" in optimizer or quantization.lacks_optimizer(optimizer):
        substituted("optim", optimizer, "adamw_torch")
        real_job.replaced("optim", args.optim, "adamw_torch")
        args.optim = "adamw_torch"


def _small_batches(args: Any) -> None:
    plan, real = current(), args.gradient_accumulation_steps
    accumulation = min(real, 1 if plan.compare else SMALL)
    generations = getattr(args, "num_generations", None)
    if generations:
        # The answers to one prompt are spread over a whole step's rows, which must still divide by their number.
        rows = args.per_device_train_batch_size
        if plan.world is None or rows * real * plan.world % generations == 0:
            accumulation = next(n for n in range(1, generations + 1) if rows * n * plan.ranks % generations == 0)
        else:
            accumulation = real
    else:
        _replace(args, "per_device_train_batch_size", min(args.per_device_train_batch_size, SMALL))
        _replace(args, "per_device_eval_batch_size", min(args.per_device_eval_batch_size, SMALL))
    _replace(args, "gradient_accumulation_steps", accumulation)
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") == str(real):
        os.environ["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(accumulation)
        engines.rewritten.add("gradient_accumulation_steps")


def cap_trainer(module: Any) -> None:
    callback = type("Rehearsal", (_Cap, module.TrainerCallback), {})

    @around(module.Trainer, "train")
    def train(original: Any, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint:
            substituted("resume_from_checkpoint", resume_from_checkpoint, None)
        real_job.training_with(self)
        self.add_callback(callback)
        progress.seen.in_trainer, progress.seen.trainer = True, self
        try:
            return original(self, resume.trainers_checkpoint(), *args, **kwargs)
        except Exception as error:
            records.write("training-raised", error=type(error).__name__)
            raise
        finally:
            progress.seen.in_trainer, progress.seen.trainer = False, None
            self.remove_callback(callback)

    @around(module.Trainer, "push_to_hub")
    def push(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        substituted("upload")


class _Cap:
    """Stops the Trainer after a few steps. A callback leaves the schedule as the user wrote it."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if current().compare or current().resume:
            _without_dropout(model)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        progress.record_step()
        real_job.stepped()
        control.should_log = True
        if current().resume:
            control.should_save, control.should_evaluate = state.global_step == STEPS, False
            if state.global_step >= 2 * STEPS:
                stop("steps")
        elif state.global_step >= STEPS:
            control.should_training_stop = True
            # With "epoch" these follow by themselves.
            strategy = getattr(args, "eval_strategy", None) or args.evaluation_strategy  # its name before 4.41
            steps, ending = _real_ending(args, state)
            control.should_evaluate |= strategy == "steps" and (args.eval_steps <= steps or ending.should_evaluate)
            control.should_save |= args.save_strategy == "steps" and (args.save_steps <= steps or ending.should_save)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if state.global_step == 1 and "loss" in logs:
            numbers = {key: float(value) for key, value in logs.items() if isinstance(value, (int, float))}
            records.write("logged", numbers=numbers)
            if current().baseline:
                stop("baseline")

    def on_evaluate(self, *args: Any, **_: Any) -> None:
        records.write("evaluated")

    def on_save(self, *args: Any, **_: Any) -> None:
        records.write("saved")


def _real_ending(args: Any, state: Any) -> tuple[int, Any]:
    """At most how many steps the real job takes, and what this release does after the last."""
    library, plan, real = import_module("transformers.trainer_callback"), current(), engines.real_arguments
    steps = state.max_steps
    if args.max_steps <= 0 and real:
        rows = args.per_device_train_batch_size * args.gradient_accumulation_steps * plan.ranks
        real_rows = real["train_micro_batch_size_per_gpu"] * real["gradient_accumulation_steps"]
        epochs = math.ceil(args.num_train_epochs)
        steps = epochs * math.ceil((steps / epochs + 1) * rows / (real_rows * (plan.world or plan.ranks)))
    last = copy.copy(state)
    last.global_step = last.max_steps = steps
    return steps, library.DefaultFlowCallback().on_step_end(args, last, library.TrainerControl())


def _without_dropout(model: Any) -> None:
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith("dropout") and isinstance(value, float):
                setattr(module, name, 0.0)
