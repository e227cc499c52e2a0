"""What one of TRL's trainers does with the model, the data and the options that it is given."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from dryfit.core.command import Command
from dryfit.core.encoding import Encoder
from dryfit.core.errors import Unreadable
from dryfit.core.job import DataSpec, Job, Lora, ModelSpec, Parallel, Sequences, Training
from dryfit.core.report import Evidence, Outcome, unreadable
from dryfit.core.setting import UNKNOWN, Origin, Setting
from dryfit.core.text import Text
from dryfit.frameworks.shared import trainer
from dryfit.frameworks.shared.colocation import with_engine
from dryfit.frameworks.shared.memory import no_estimate, only_liger
from dryfit.frameworks.shared.trainer.training import with_generations
from dryfit.frameworks.shared.trl_trainers.assistant import SWAPS_TEMPLATES
from dryfit.frameworks.shared.trl_trainers.methods import Method, assumptions, with_transformers
from dryfit.frameworks.shared.trl_trainers.model import with_template
from dryfit.frameworks.shared.trl_trainers.preparation import TokenizerSetup
from dryfit.frameworks.shared.trl_trainers.sft import SftEncoder
from dryfit.readers.environment.packages import Environment
from dryfit.readers.hub.settings import Hub
from dryfit.readers.options import Parsed

if TYPE_CHECKING:
    from dryfit.readers.context import Context
    from dryfit.readers.feeding.feed import Feed

APPROXIMATE = 0.02  # the margin where a trainer is only approximated
OTHER_TEMPLATE = 0.1  # where the tokenizer's template stands in for the framework's, which may add to each turn

# The release in which each trainer stopped calling PEFT's prepare_model_for_kbit_training.
_PREPARES_KBIT_UNTIL = {
    "sft": Version("0.26"),
    "dpo": Version("0.29"),
    "kto": Version("1.4"),
    "reward": Version("0.26"),
}


@dataclass(frozen=True, kw_only=True)
class TrainerInputs:
    """The arguments of a trainer, from TRL's own script or from the user's."""

    method: Method
    release: Version
    options: Parsed
    model: ModelSpec
    lora: Lora | None = None
    data: tuple[DataSpec, ...] = ()
    tokenizer: TokenizerSetup
    masks_pad: bool = False  # it is given transformers' collator


def build(inputs: TrainerInputs, command: Command, environment: Environment) -> tuple[Job, list[Outcome]]:
    inputs = replace(inputs, options=_effective(inputs.options, inputs.release))
    inputs, outcomes = _templated(inputs, command)
    options, method = inputs.options, inputs.method
    shared = trainer.read_trainer(options, command, with_transformers(environment, inputs.release))
    model, lora = _cast(inputs, shared.parallel)
    encoder = _encoder(inputs, environment, command.cwd)
    role: dict[str, Any] = {"role": "prompts"} if method.task == "online" else {}
    needs = {
        "datasets": True,
        "peft": lora,
        "bitsandbytes": model.quantization_bits.value,
        "vllm": options.boolean("use_vllm").value,
    }
    job = Job(
        framework="trl",
        task=method.task,
        command=command,
        method=Setting("method", method.name, Origin("default")),
        options=options.settings,
        packages=tuple(dict.fromkeys(("trl", *shared.packages, *(name for name in needs if needs[name])))),
        model=model,
        lora=lora,
        data=tuple(replace(spec, encoder=encoder, **role) for spec in inputs.data),
        sequences=_sequences(inputs),
        training=_training(inputs, shared.training),
        parallel=shared.parallel,
        feed=_feed,
        unmodelled=_unmodelled(options),
    )
    return with_engine(job), [*outcomes, *shared.outcomes, *assumptions(environment, inputs.release)]


def _feed(context: Context) -> Feed:
    from dryfit.frameworks.shared.trl_trainers.feed import feed  # it needs NumPy

    return feed(context)


def _effective(options: Parsed, release: Version) -> Parsed:
    """The values that the configs' `__post_init__` leaves."""
    changed: dict[str, Setting[object]] = {}
    bf16, fp16, checkpointing = options.boolean("bf16"), options.boolean("fp16"), trainer.checkpointing(options)
    if bf16.known and bf16.value is None:
        changed["bf16"] = replace(bf16, value=not fp16.value if fp16.known else None, known=fp16.known)
    if checkpointing.known and checkpointing.value is None and release >= Version("0.22"):
        changed[checkpointing.name] = checkpointing.with_value(True)
    for name, default in (("max_prompt_length", 512), ("max_completion_length", None)):
        if options.get(name).value == -1:  # 0.28 marks its deprecated options so
            changed[name] = options.get(name).with_value(default)
    return replace(options, settings={**options.settings, **changed})


def _templated(inputs: TrainerInputs, command: Command) -> tuple[TrainerInputs, list[Outcome]]:
    path = inputs.options.text("chat_template_path")
    if not path.given or (path.known and not path.value):
        return inputs, []
    try:
        model, tokenizer = with_template(path, inputs.model, inputs.tokenizer, Hub.of(command))
    except Unreadable as error:
        return replace(inputs, data=()), [unreadable(Text("the data"), error, Evidence.of(path), part="rows")]
    return replace(inputs, model=model, tokenizer=tokenizer), []


def _cast(inputs: TrainerInputs, parallel: Parallel) -> tuple[ModelSpec, Lora | None]:
    """The dtypes that preparing a model for PEFT leaves."""
    model, lora, release = inputs.model, inputs.lora, inputs.release
    if lora is None:
        return model, None
    bits, bf16 = model.quantization_bits.value, inputs.options.boolean("bf16").value
    like_weights = replace(lora, dtype=model.dtype.value) if model.dtype.value in ("bfloat16", "float16") else lora
    sharded = parallel.stage.value == 3
    if release < _PREPARES_KBIT_UNTIL.get(inputs.method.name, Version("0")):
        if bits == 4 and sharded:
            return model, like_weights
        # In 0.25, these trainers have a function of TRL's own, which casts only the norms.
        is_own = release >= Version("0.25") and inputs.method.name not in ("dpo", "kto") and like_weights is not lora
        return replace(model, upcast="norms" if is_own or (bits == 4 and bf16) else "all") if bits else model, lora
    if bits and release >= Version("0.26") and (bf16 or release < Version("1.20")):
        return model, replace(lora, dtype="bfloat16")
    return model, like_weights if sharded and parallel.engine == "deepspeed" and release >= Version("1.7") else lora


def _max_length(inputs: TrainerInputs) -> Setting[int]:
    limit = inputs.options.integer("max_length", "max_seq_length")
    fallback = {"sft": 1024 if inputs.release < Version("0.15") else None, "kto": 512}.get(inputs.method.name)
    return limit.with_value(fallback) if limit.known and limit.value is None and fallback else limit


def _sequences(inputs: TrainerInputs) -> Sequences:
    options = inputs.options
    if inputs.method.task == "online":
        limit = (
            options.integer("max_prompt_length")
            if inputs.release < Version("0.26")
            else Setting("max_length", None, Origin("default"))
        )
        return Sequences(max_length=limit, new_tokens=options.integer("max_completion_length"))
    keeps_apart = bool(_packing(inputs)) and options.text("packing_strategy").value not in (None, "wrapped")
    flat = options.boolean("padding_free").value or (keeps_apart and inputs.release < Version("1.20"))
    return Sequences(
        max_length=_max_length(inputs),
        packing=options.boolean("packing"),
        padding="none" if flat else "longest",
        positions_restart=bool(flat or keeps_apart),
    )


def _packing(inputs: TrainerInputs) -> str | None:
    if not inputs.options.boolean("packing").value:
        return None
    keeps_overflow = Version("0.27") <= inputs.release < Version("0.29")
    return (
        "truncate"
        if inputs.options.text("packing_strategy").value in ("ffd", "bfd") and not keeps_overflow
        else "split"
    )


def _encoder(inputs: TrainerInputs, environment: Environment, cwd: Path) -> Encoder:
    options, release, name = inputs.options, inputs.release, inputs.method.name
    setup = inputs.tokenizer
    ends = options.text("truncation_mode").value == "keep_end" and (name != "dpo" or release >= Version("0.14"))
    common: dict[str, Any] = {
        "release": release,
        "setup": replace(
            setup, eos=options.text("eos_token").value or setup.eos, pad=options.text("pad_token").value or setup.pad
        ),
        "max_length": _max_length(inputs).value,
        "keep": "end" if ends else "start",
        "folder": cwd,
    }
    if name == "sft":
        source = environment.source("trl")
        assistant_only = bool(options.boolean("assistant_only_loss").value)
        return SftEncoder(
            text_field=options.text("dataset_text_field").value or "text",
            completion_only=options.boolean("completion_only_loss").value,
            assistant_only=assistant_only,
            packing=_packing(inputs),
            masks_pad=inputs.masks_pad,
            installed=Path(source).parent if source else None,
            margin=OTHER_TEMPLATE if assistant_only and source is None and release >= SWAPS_TEMPLATES else 0.0,
            **common,
        )
    from dryfit.frameworks.shared.trl_trainers.pairs import DpoEncoder, KtoEncoder, PromptEncoder, RewardEncoder

    prompt_limit = options.integer("max_prompt_length").value
    if name == "dpo":
        answer_limit = options.integer("max_completion_length").value
        return DpoEncoder(max_prompt_length=prompt_limit, max_completion_length=answer_limit, **common)
    if name == "kto":
        return KtoEncoder(max_prompt_length=prompt_limit or (128 if release < Version("0.27") else None), **common)
    if name == "reward":
        return RewardEncoder(**common)
    return PromptEncoder(max_prompt_length=_sequences(inputs).max_length.value, **common)


def _training(inputs: TrainerInputs, training: Training) -> Training:
    options, release, name = inputs.options, inputs.release, inputs.method.name
    kwargs = options.mapping(training.reentrant.name)
    if release >= Version("0.28") and kwargs.known and "use_reentrant" not in (kwargs.value or {}):
        training = replace(training, reentrant=kwargs.with_value(False))
    loss = options.text("loss_type").value
    chunked = name == "sft" and (
        loss == "chunked_nll" or (loss is None and release >= Version("1.7") and training.liger is None)
    )
    if chunked or (release >= Version("1.15") and name != "reward"):
        training = replace(training, loss="chunked")
    elif options.boolean("use_liger").value:
        training = replace(training, liger={})
    elif options.boolean("use_liger_loss").value:
        training = replace(training, loss="fused", liger=only_liger() if training.liger is None else training.liger)
    elif training.liger is not None and name in ("dpo", "kto", "grpo") and release >= Version("0.25"):
        training = replace(training, loss="fused")
    training = replace(training, copies_logits=name == "dpo" and Version("0.29") <= release < Version("1.6"))
    unneeded = options.boolean("precompute_ref_log_probs").value or options.number("beta").value == 0
    training = replace(training, reference_model=name not in ("sft", "reward") and not inputs.lora and not unneeded)
    return _generating(options, release, training) if inputs.method.task == "online" else training


def _generating(options: Parsed, release: Version, training: Training) -> Training:
    """0.14 takes any batch, 0.15 and 0.16 need whole groups in each step, and later releases in each round."""
    training = with_generations(options, training)
    if release < Version("0.17"):
        training = replace(
            training, generation_steps=UNKNOWN if release < Version("0.15") else Setting("", 1, Origin("default"))
        )
    checks_evaluation = Version("0.15") <= release < Version("0.20") or release >= Version("0.22")
    return training if checks_evaluation else replace(training, eval_generations=UNKNOWN)


def _unmodelled(options: Parsed) -> str:
    colocated = ("use_vllm",) if options.text("vllm_mode").value == "colocate" else ()
    names = ("activation_offloading", "use_dora", *colocated)
    return no_estimate(next((name for name in names if options.boolean(name).value), None))
