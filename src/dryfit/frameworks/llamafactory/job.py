"""LLaMA-Factory's options as a `Job`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from dryfit.core.command import Command
from dryfit.core.edits import Edit
from dryfit.core.job import DataSpec, Job, Lora, ModelSpec, Parallel, Saving, Sequences, Task, Training
from dryfit.core.remedy import RUN
from dryfit.core.report import Outcome
from dryfit.core.setting import UNKNOWN, Origin, Setting
from dryfit.core.text import Text
from dryfit.frameworks.llamafactory import data
from dryfit.frameworks.llamafactory.data import names
from dryfit.frameworks.llamafactory.options import PACKAGE, release_for, uses_other_hub, uses_v1
from dryfit.frameworks.llamafactory.program import NAME, starts_ranks, subcommand_of
from dryfit.frameworks.llamafactory.templates import template_of
from dryfit.frameworks.shared import trainer, unread
from dryfit.frameworks.shared.memory import changes, no_estimate, with_unsloth, with_zero3
from dryfit.frameworks.shared.ranks import ranks_from_variables
from dryfit.frameworks.shared.releases import Invocation
from dryfit.frameworks.shared.settings import home_of, variables
from dryfit.frameworks.shared.trainer.resume import Resume, resuming
from dryfit.readers.context import Target
from dryfit.readers.environment.packages import Environment
from dryfit.readers.options import Parsed

if TYPE_CHECKING:
    from dryfit.readers.context import Context
    from dryfit.readers.feeding.feed import Feed

_TASKS: dict[str, Task] = {
    "pt": "pretrain",
    "sft": "sft",
    "dpo": "preference",
    "kto": "kto",
    "rm": "reward",
    "ppo": "online",
}
_ATTENTION = {
    "fa2": "flash_attention_2",
    "fa3": "flash_attention_3",
    "disabled": "eager",
    "off": "eager",
    "sdpa": "sdpa",
}
# The options that make it import a package, which it checks for at the start.
_NEEDS = {
    "use_unsloth": ("unsloth",),
    "use_galore": ("galore-torch",),
    "use_apollo": ("apollo-torch",),
    "use_badam": ("badam",),
    "use_adam_mini": ("adam-mini",),
    "use_swanlab": ("swanlab",),
    "plot_loss": ("matplotlib",),
    "predict_with_generate": ("jieba", "nltk", "rouge-chinese"),
}
_UNMODELLED = (
    *("use_kt", "use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_muon"),
    *("use_dora", "use_llama_pro", "fp8", "predict_with_generate"),
)
_BENCHMARK = Text("one of LLaMA-Factory's own scripts loads it")


def build(run: Invocation, target: Target) -> tuple[Job, list[Outcome]]:
    options = run.options
    job = Job(
        framework=NAME,
        task="other",
        command=run.command,
        options=options.settings,
        unknown_options=tuple(options.unknown),
        home=home_of(run.config),
        packages=(PACKAGE, "transformers"),
        model=_model(run),
        unmodelled=_unmodelled(run),
    )
    if run.subcommand == "eval":
        return job, [unread.dataset(options.text("task").value or "task", _BENCHMARK, RUN)]
    if run.subcommand == "export":
        from dryfit.frameworks.llamafactory.export import exporting

        return exporting(job, run), []
    if run.subcommand != "train":
        return replace(job, has_rows=run.subcommand == "v1" and not _v1_tool(run.command)), []

    command, stage = _with_ranks(run.command, target), options.text("stage")
    shared = trainer.read_trainer(options, command, run.environment)
    found = list(data.read(run))
    lora, packing = _lora(run, job.model), data.packs(options)
    job = replace(
        job,
        task=_TASKS.get(stage.value or "", "other"),
        command=command,
        method=stage,  # its ORPO and SimPO losses run in the DPO trainer
        packages=tuple(dict.fromkeys((PACKAGE, *shared.packages, *_packages(options)))),
        lora=lora,
        data=tuple(spec for spec in found if isinstance(spec, DataSpec)),
        sequences=Sequences(
            max_length=options.integer("cutoff_len"),
            packing=packing,
            shares_attention=bool(packing.value and not options.boolean("neat_packing").value),
        ),
        training=_training(run, shared.training, shared.parallel, lora),
        parallel=shared.parallel,
        feed=_feed,
        savings=_savings(options, shared.parallel),
    )
    if lora is None and job.training.upcasts_trained:
        job = replace(job, model=replace(job.model, upcast="all"))
    job = resuming(job, found, resume) if (resume := _resume(job, options)) else job
    return job, [*shared.outcomes, *(outcome for outcome in found if not isinstance(outcome, DataSpec))]


def _feed(context: Context) -> Feed:
    from dryfit.frameworks.llamafactory.feed import feed  # it needs NumPy

    return feed(context)


def _resume(job: Job, options: Parsed) -> Resume | None:
    """Unless it may overwrite its output folder, a job resumes from the newest checkpoint there."""
    named, overwrites = options.get("resume_from_checkpoint"), options.boolean("overwrite_output_dir")
    if job.task in ("reward", "online") or not options.boolean("do_train").value:  # whose value head is saved apart
        return None
    if named.value is None and (named.known or not named.given) and overwrites.known and not overwrites.value:
        return Resume(named, automatic=overwrites)
    return Resume(named) if named.value else None


def invocation_of(job: Job, environment: Environment) -> Invocation:
    """The invocation that a job was built from, without parsing its command again."""
    subcommand, _ = subcommand_of(job.command) or ("", ())
    config = Path(job.home.file) if job.home.file else None
    if uses_v1(job.command, subcommand, job.options if config else {}):
        subcommand = "v1"
    return Invocation(
        subcommand, (release_for(environment),), Parsed(job.options), job.command, environment, config, ()
    )


def _v1_tool(command: Command) -> bool:
    return any(word.text in ("chat", "merge") for word in command.args[:1])


def _with_ranks(command: Command, target: Target) -> Command:
    """`llamafactory-cli train` starts torchrun itself, with one rank for each GPU unless it is told otherwise."""
    return ranks_from_variables(command, target, one_per_gpu=True) if starts_ranks(command) else command


def _model(run: Invocation) -> ModelSpec:
    options = run.options
    adapters, bits = names(options.texts("adapter_name_or_path")), options.integer("quantization_bit")
    attention, added = options.text("flash_attn"), _own_tokens(options)
    revision = options.text("model_revision")
    return ModelSpec(
        source=options.text("model_name_or_path", "model"),
        revision=revision.value if revision.given else None,
        hub="modelscope" if uses_other_hub(run) else "huggingface",
        adapters=tuple(adapters.with_value(path) for path in adapters.value or ()),
        dtype=_dtype(run),
        quantization_bits=bits,
        double_quantization=bool(options.boolean("double_quantization").value),
        dequantizes=True,
        upcast="norms" if options.boolean("upcast_layernorm").value else "none",
        attention=attention.with_value(_ATTENTION.get(attention.value or "")),
        remote_code=Setting("trust_remote_code", True, Origin("default"))
        if run.before("0.9.2")
        else options.boolean("trust_remote_code"),
        rope_scaling=options.get("rope_scaling"),
        added_tokens=added if added.value else _template_tokens(run),
        resizes_embedding=bool(
            added.value or options.get("new_special_tokens_config").value or options.boolean("resize_vocab").value
        ),
    )


def _own_tokens(options: Parsed) -> Setting[tuple[str, ...]]:
    lists = [names(options.texts(name)) for name in ("add_tokens", "add_special_tokens", "new_special_tokens")]
    first = next((setting for setting in lists if setting.value), lists[0])
    return first.with_value(tuple(token for setting in lists for token in setting.value or ()))


def _template_tokens(run: Invocation) -> Setting[tuple[str, ...]]:
    """The stop words that reach the model. LLaMA-Factory adds them to a tokenizer that lacks them."""
    template = template_of(run)
    if template is None or run.subcommand != "train":
        return UNKNOWN
    written = "" if run.options.text("stage").value == "pt" else template.text
    used = [i for i, word in enumerate(template.stop_words) if word in written or (i == 0 and template.replace_eos)]
    # Keep the unused ones before a used one, since new tokens get their ids in order.
    return run.options.text("template").with_value(template.stop_words[: max(used, default=-1) + 1])


def _dtype(run: Invocation) -> Setting[str]:
    """Before 0.9.4 the weights were loaded in the precision of the training."""
    for name, dtype in (("bf16", "bfloat16"), ("pure_bf16", "bfloat16"), ("fp16", "float16")):
        if run.before("0.9.4") and (setting := run.options.boolean(name)).value:
            return setting.with_value(dtype)
    return Setting("weights", "auto", Origin("default"))


def _lora(run: Invocation, model: ModelSpec) -> Lora | None:
    options = run.options
    kind = options.text("finetuning_type").value
    if kind in ("full", "freeze"):
        return None
    targets, saved = names(options.texts("lora_target")), names(options.texts("additional_target"))
    if model.resizes_embedding and not saved.value:
        saved = saved.with_value(("embed_tokens", "lm_head"))
    # Training continues on a loaded adapter, which has its own targets.
    resumes = model.adapters and not options.boolean("create_new_adapter").value
    for_peft = targets.with_value("all-linear") if targets.value == ("all",) else targets
    return Lora(
        rank=options.integer("lora_rank"),
        dora=options.boolean("use_dora"),
        dropout=options.number("lora_dropout"),
        targets=UNKNOWN if resumes or kind != "lora" else for_peft,
        modules_to_save=saved,
    )


def _training(run: Invocation, training: Training, parallel: Parallel, lora: Lora | None) -> Training:
    options, stage = run.options, run.options.text("stage").value
    off, reentrant = options.boolean("disable_gradient_checkpointing"), options.boolean("use_reentrant_gc")
    sharded = (
        parallel.stage.value == 3
        if parallel.engine == "deepspeed"
        else parallel.engine != "ddp" and run.before("0.9.3")
    )
    halved = options.boolean("pure_bf16").value or options.boolean("use_badam").value
    compares = stage == "kto" or (stage == "dpo" and options.text("pref_loss").value not in ("orpo", "simpo"))
    searches = training.find_unused
    if options.boolean("use_unsloth").value:
        training = with_unsloth(training, stage in ("pt", "sft"), offloads=True)
    elif options.boolean("use_unsloth_gc").value:
        training = replace(training, kernels=frozenset({"offloaded-checkpoints"}))
    return replace(
        training,
        upcasts_trained=not halved and not (sharded and not options.integer("quantization_bit").value),
        checkpointing=training.checkpointing.with_value(not off.value or bool(training.checkpointing.value)),
        reentrant=reentrant.with_value(reentrant.value is not False and parallel.engine != "fsdp2"),
        find_unused=searches.with_value(False) if searches.value is None else searches,
        freezes_tower=options.boolean("freeze_vision_tower").value is not False,
        liger={} if options.boolean("enable_liger_kernel").value else None,
        reference_model=compares and (lora is None or bool(options.text("ref_model").value)),
    )


def _packages(options: Parsed) -> Iterator[str]:
    yield from ("datasets", "peft", "trl")
    for name, packages in _NEEDS.items():
        if options.boolean(name).value:
            yield from packages
    if options.integer("quantization_bit").value and _uses_bitsandbytes(options):
        yield "bitsandbytes"


def _uses_bitsandbytes(options: Parsed) -> bool:
    return options.text("quantization_method").value in (None, "bnb", "bitsandbytes")


def _savings(options: Parsed, parallel: Parallel) -> dict[Saving, tuple[Edit, ...]]:
    savings: dict[Saving, tuple[Edit, ...]] = {
        "checkpointing": changes(options, disable_gradient_checkpointing=False),
        "fused-attention": changes(options, flash_attn="sdpa"),
        "lora": changes(options, finetuning_type="lora", lora_rank=16, lora_target="all"),
        "4-bit": changes(options, quantization_bit=4),
        "sharding": with_zero3(options, parallel),
    }
    if parallel.engine == "ddp" and options.text("finetuning_type").value == "full":
        savings["half-weights"] = changes(options, pure_bf16=True, bf16=False)
    if options.text("stage").value in ("pt", "sft"):
        savings["fused-loss"] = changes(options, enable_liger_kernel=True)
    return savings


def _unmodelled(run: Invocation) -> str:
    options = run.options
    unusual = [name for name in _UNMODELLED if options.boolean(name).value]
    unusual += [
        v for name in ("finetuning_type", "stage") if (v := options.text(name).value) in ("freeze", "oft", "ppo")
    ]
    unusual += [] if _uses_bitsandbytes(options) else ["quantization_method"]
    unusual += [name for name in ("USE_MCA", "USE_RAY") if variables(run.command).boolean(name).value]
    return no_estimate(run.subcommand if run.subcommand != "train" else next(iter(unusual), None))
