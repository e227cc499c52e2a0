"""Axolotl's options as a `Job`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from dryfit.core.command import Command
from dryfit.core.edits import Edit
from dryfit.core.job import DataSpec, Job, Lora, ModelSpec, Parallel, Saving, Sequences, Task, Training
from dryfit.core.report import Outcome
from dryfit.core.setting import UNKNOWN, Origin
from dryfit.frameworks.axolotl.data import read_data
from dryfit.frameworks.axolotl.kernels import with_kernels
from dryfit.frameworks.shared import trainer
from dryfit.frameworks.shared.memory import changes, no_estimate, with_zero3
from dryfit.frameworks.shared.trainer.resume import Resume, resuming
from dryfit.readers.context import Target
from dryfit.readers.job_gpus import visible
from dryfit.readers.options import Parsed, children

if TYPE_CHECKING:
    from dryfit.readers.context import Context
    from dryfit.readers.feeding.feed import Feed

_TASKS: dict[str | None, Task] = {
    None: "sft",
    "kto": "kto",
    **dict.fromkeys(("dpo", "ipo", "orpo", "simpo"), "preference"),
    **dict.fromkeys(("grpo", "gdpo"), "online"),
}
# TrainingArguments' names for Axolotl's.
_TRAINER_NAMES = {
    "per_device_train_batch_size": "micro_batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "num_train_epochs": "num_epochs",
}
_ATTENTION = {"flash_attention": "flash_attention_2", "sdp_attention": "sdpa", "eager_attention": "eager"}
_UNMODELLED = (
    "activation_offloading",
    "layer_offloading",
    "unfrozen_parameters",
    "gptq",
    "qat",
    "fp8",
    "peft_use_dora",
    "lisa_n_layers",
    "processor_type",
    "model_quantization_config",
    "tiled_mlp",
    "quantize_moe_experts",
    "lora_target_parameters",
)


def build(options: Parsed, command: Command, target: Target, file: str) -> tuple[Job, list[Outcome]]:
    options = _with_precision(options, command, target)
    shared = trainer.read_trainer(_as_arguments(options), command, target.environment)
    found = list(read_data(options, command.cwd, target.environment))
    lora, method = _lora(options), options.text("rl")
    grpo = Parsed(children(options.get("trl")))
    packing = options.boolean("sample_packing")
    job = Job(
        framework="axolotl",
        task=_task(options),
        command=command,
        method=method,
        options=options.settings,
        home=Origin("yaml", str(command.cwd / file)),
        packages=("axolotl", *shared.packages, *(("peft",) if lora else ())),
        model=_model(options),
        lora=lora,
        data=tuple(spec for spec in found if isinstance(spec, DataSpec)),
        sequences=Sequences(
            max_length=options.integer("sequence_len"),
            new_tokens=grpo.integer("max_completion_length"),
            packing=packing,
            positions_restart=bool(packing.value),
            padding="max_length" if options.boolean("pad_to_sequence_len").value and not packing.value else "longest",
        ),
        training=_training(options, grpo, shared.training, lora),
        parallel=_parallel(options, shared.parallel),
        feed=_feed,
        savings={**_savings(options), "sharding": with_zero3(options, shared.parallel)},
        unmodelled=_unmodelled(options),
    )
    named, automatic = options.text("resume_from_checkpoint"), options.boolean("auto_resume_from_checkpoints")
    if named.value or automatic.value:
        job = resuming(job, found, Resume(named, automatic=None if named.value else automatic))
    return job, [*options.outcomes, *shared.outcomes, *(other for other in found if not isinstance(other, DataSpec))]


def _feed(context: Context) -> Feed:
    from dryfit.frameworks.axolotl.feed import feed  # it needs NumPy

    return feed(context)


def _with_precision(options: Parsed, command: Command, target: Target) -> Parsed:
    """Resolve the precision. `bf16: auto` is on if the GPU has bf16 and fp16 is off; `bf16: true` turns fp16 off."""
    bf16, fp16 = options.get("bf16"), options.boolean("fp16")
    if bf16.value == "auto":
        gpus = target.named_gpus or [
            gpu for case in visible(command, target.this_machine) for gpu in case if gpu.computes
        ]
        has_bf16 = not any(gpu.lacks_bf16 for gpu in gpus)
        on = has_bf16 and not fp16.value
        half = not on and fp16.value is not False
    else:
        on = bool(options.boolean("bf16").value)
        half = bool(fp16.value) and not on
    return replace(options, settings={**options.settings, "bf16": bf16.with_value(on), "fp16": fp16.with_value(half)})


def _as_arguments(options: Parsed) -> Parsed:
    settings = {**options.settings, **{theirs: options.get(ours) for theirs, ours in _TRAINER_NAMES.items()}}
    if settings["per_device_eval_batch_size"].value is None:
        settings["per_device_eval_batch_size"] = options.get("eval_batch_size").with_value(
            options.get("micro_batch_size").value
        )
    total, micro = options.integer("batch_size").value, options.integer("micro_batch_size").value
    if total and micro and not options.get("gradient_accumulation_steps").given:
        settings["gradient_accumulation_steps"] = options.get("gradient_accumulation_steps").with_value(total // micro)
    if options.get("warmup_steps").value is not None:
        settings["warmup_ratio"] = options.get("warmup_ratio").with_value(None)
    elif options.get("warmup_ratio").value is None:  # 3% of the steps, and at most 100
        settings["warmup_ratio"] = options.get("warmup_ratio").with_value(0.03)
    if options.get("save_steps").value:
        settings["save_strategy"] = options.get("save_strategy").with_value("steps")
    elif saves := (options.number("saves_per_epoch").value or 0) * (options.number("num_epochs").value or 0):
        settings["save_steps"] = options.get("saves_per_epoch").with_value(1 / saves if saves > 1 else None)
        settings["save_strategy"] = options.get("save_strategy").with_value("steps" if saves > 1 else "epoch")
    elif options.get("save_strategy").value is None:
        settings["save_strategy"] = options.get("save_strategy").with_value("epoch")
    if (kept := options.get("save_total_limit")).known and not kept.value:
        settings["save_total_limit"] = kept.with_value(4)
    if not options.get("fsdp").value:
        settings["fsdp"] = options.get("fsdp_config").with_value(bool(options.get("fsdp_config").value))
    return Parsed(settings)


def _task(options: Parsed) -> Task:
    if (
        options.get("reward_model").value
        or options.get("process_reward_model").value
        or options.get("num_labels").value
    ):
        return "reward" if options.get("reward_model").value else "other"
    kinds = {
        Parsed(children(entry)).get("type").value == "completion"
        for entry in children(options.get("datasets")).values()
    }
    if options.get("pretraining_dataset").value or True in kinds:
        return "pretrain"
    return _TASKS.get(options.text("rl").value, "other")


def _model(options: Parsed) -> ModelSpec:
    four, eight = options.boolean("load_in_4bit"), options.boolean("load_in_8bit")
    bits = eight.with_value(8) if eight.value else four.with_value(4 if four.value else None)
    bf16 = options.boolean("bf16", "bfloat16") if options.get("bfloat16").value else options.boolean("bf16")
    half = options.boolean("fp16").value or options.boolean("float16").value or eight.value
    switch = next((options.boolean(name) for name in _ATTENTION if options.boolean(name).value), None)
    special = Parsed(children(options.get("special_tokens")))
    tokens = options.texts("tokens")
    added = (*(text for name in special.settings for text in special.texts(name).value or ()), *(tokens.value or ()))
    adapter = options.text("lora_model_dir")
    return ModelSpec(
        source=options.text("base_model"),
        revision=options.text("revision_of_model").value,
        tokenizer=options.text("tokenizer_config"),
        adapters=(adapter,) if adapter.value else (),
        dtype=bf16.with_value(
            "bfloat16" if bf16.value or options.get("bfloat16").value else "float16" if half else "float32"
        ),
        quantization_bits=bits,
        double_quantization=bits.value == 4,
        attention=switch.with_value(_ATTENTION[switch.name]) if switch else options.text("attn_implementation"),
        remote_code=options.boolean("trust_remote_code"),
        rope_scaling=options.get("rope_scaling", "overrides_of_model_config", "model_config"),
        added_tokens=UNKNOWN
        if options.get("added_tokens_overrides").value
        else (tokens if tokens.given else options.get("special_tokens")).with_value(added),
        resizes_embedding=True,
        pad_token=special.text("pad_token"),
    )


def _lora(options: Parsed) -> Lora | None:
    if options.text("adapter").value not in ("lora", "qlora"):
        return None
    pattern = isinstance(options.get("lora_target_modules").value, str)
    targets = options.text("lora_target_modules") if pattern else options.texts("lora_target_modules")
    if options.boolean("lora_target_linear").value:
        targets = options.get("lora_target_linear").with_value("all-linear")
    elif options.get("lora_target_parameters").value or options.get("lora_model_dir").value:
        targets = UNKNOWN
    trains_tokens = options.get("peft_trainable_token_indices").value
    return Lora(
        rank=options.integer("lora_r"),
        dora=options.boolean("peft_use_dora"),
        dropout=options.number("lora_dropout"),
        targets=targets,
        modules_to_save=UNKNOWN if trains_tokens else options.texts("lora_modules_to_save"),
    )


def _training(options: Parsed, grpo: Parsed, training: Training, lora: Lora | None) -> Training:
    method, kwargs = options.text("rl").value, options.mapping("gradient_checkpointing_kwargs")
    if kwargs.value is None:
        training = replace(
            training, reentrant=kwargs.with_value(method is None and not options.get("unfrozen_parameters").value)
        )
    if method is None:  # outside RL it tells DDP not to look for unused parameters, unless asked to
        training = replace(training, find_unused=training.find_unused.with_value(bool(training.find_unused.value)))
    return replace(
        with_kernels(training, options),
        evaluates=bool(options.number("val_set_size").value or options.get("test_datasets").value),
        freezes_tower=bool(options.boolean("freeze_mm_modules").value),
        upcasts_trained=lora is not None or not options.get("fp16").given,
        reference_model=method in ("dpo", "ipo", "kto") and lora is None,
        generations=grpo.integer("num_generations") if method == "grpo" else UNKNOWN,
        generation_steps=training.accumulation,
        generation_batch=grpo.integer("generation_batch_size"),
    )


def _parallel(options: Parsed, parallel: Parallel) -> Parallel:
    version = (
        options.integer("fsdp_version").value
        or Parsed(children(options.get("fsdp_config"))).integer("fsdp_version").value
    )
    engine = parallel.engine if parallel.engine in ("ddp", "deepspeed") else "fsdp2" if version == 2 else "fsdp"
    return replace(
        parallel,
        engine=engine,
        sequence=options.integer("context_parallel_size", "sequence_parallel_degree"),
        ring_attention=True,
        tensor=options.integer("tensor_parallel_size"),
        replicas=options.integer("dp_replicate_size") if options.get("dp_replicate_size").given else parallel.replicas,
    )


def _savings(options: Parsed) -> dict[Saving, tuple[Edit, ...]]:
    switched = {name: False for name in _ATTENTION if options.boolean(name).value}
    sdpa: dict[str, object] = {**switched, "sdp_attention": True} if switched else {"attn_implementation": "sdpa"}
    return {
        "fused-attention": changes(options, **sdpa),
        "checkpointing": changes(options, gradient_checkpointing=True),
        "lora": changes(options, adapter="lora", lora_r=16, lora_alpha=32, lora_target_linear=True),
        "4-bit": changes(options, load_in_4bit=True, load_in_8bit=False),
    }


def _unmodelled(options: Parsed) -> str:
    name = next((name for name in _UNMODELLED if options.get(name).value), None)
    if options.text("adapter").value not in (None, "lora", "qlora"):
        name = "adapter"
    return no_estimate(name)
