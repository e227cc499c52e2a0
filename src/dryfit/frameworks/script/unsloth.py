"""What Unsloth changes in the job of a script that imports it."""

from __future__ import annotations

from dataclasses import replace

from dryfit.core.job import Job
from dryfit.core.setting import UNKNOWN
from dryfit.frameworks.script.analysis import options_of
from dryfit.frameworks.shared.memory import changes, no_estimate, with_unsloth
from dryfit.readers.python.values import Object

_UNMODELLED = ("full_finetuning", "fast_inference", "load_in_8bit", "load_in_fp8", "qat_scheme", "unsloth_tiled_mlp")


def under_unsloth(job: Job, loaded: Object) -> Job:
    """Unsloth chooses the precision, checkpointing, the pad token and GRPO's batch itself."""
    precision, adapter = job.training.mixed_precision, loaded.child("peft_config", "lora")
    checkpointing = options_of(adapter or loaded, use_gradient_checkpointing="unsloth").get(
        "use_gradient_checkpointing"
    )
    training = replace(
        with_unsloth(job.training, job.task in ("sft", "pretrain"), offloads=checkpointing.value == "unsloth"),
        mixed_precision=precision if precision.given else UNKNOWN,
        upcasts_trained=True,
        checkpointing=checkpointing.with_value(bool(checkpointing.value)),
        reentrant=UNKNOWN,
        generation_steps=UNKNOWN,
        eval_generations=UNKNOWN,
    )
    options = options_of(loaded)
    unusual = [name for name in _UNMODELLED if options.get(name).value]
    unusual += [] if loaded.maker.startswith("Fast") and job.task != "online" and checkpointing.known else ["Unsloth"]
    bits = UNKNOWN.with_value(None) if options.get("load_in_16bit").value else job.model.quantization_bits
    return replace(
        job,
        framework="unsloth",
        packages=("unsloth", *job.packages),
        model=replace(job.model, pads_with_eos=True, quantization_bits=bits, double_quantization=True),
        training=training,
        savings={"4-bit": changes(options, load_in_4bit=True)} if options.get("load_in_4bit").given else {},
        unmodelled=no_estimate(next(iter(unusual), None)) or job.unmodelled,
    )
