"""The job of a script that passes its model and data to a trainer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from dryfit.core.command import Command
from dryfit.core.edits import Edit, SetOption
from dryfit.core.job import DataSpec, Job, Lora, ModelSpec, Saving, Sequences
from dryfit.core.remedy import REHEARSE
from dryfit.core.report import Finding, Outcome, Skipped
from dryfit.core.setting import UNKNOWN, Origin, Setting
from dryfit.core.text import Text
from dryfit.frameworks.script.analysis import Analysis, options_of, unread, where
from dryfit.frameworks.script.arguments import read_arguments, refused_arguments
from dryfit.frameworks.script.data import read_data
from dryfit.frameworks.script.encoder import column_encoder, tokenizer_setup, trl_encoder
from dryfit.frameworks.script.model import read_lora, read_model
from dryfit.frameworks.script.resume import read_resume
from dryfit.frameworks.script.rules import check_trainer
from dryfit.frameworks.script.unsloth import under_unsloth
from dryfit.frameworks.shared import trainer
from dryfit.frameworks.shared.memory import changes
from dryfit.frameworks.shared.trainer.resume import resuming
from dryfit.frameworks.shared.trl_trainers import methods
from dryfit.frameworks.shared.trl_trainers.job import TrainerInputs, build
from dryfit.frameworks.shared.trl_trainers.methods import Method
from dryfit.frameworks.shared.trl_trainers.preparation import TokenizerSetup
from dryfit.readers.options import Parsed
from dryfit.readers.python.values import UNREAD, Object, constant, plain, truth

_BY_TRAINER = {f"{method.title}Trainer": method for method in methods.METHODS.values()}
_RECORDS = Text("the data's records")
# The release from which each trainer gives a pad token to a tokenizer that has none.
_PADS_ITSELF = {"sft": Version("0.15"), "dpo": Version("0.24")}


@dataclass(frozen=True)
class _TrainerCall:
    """A trainer's call, with what its arguments were read as."""

    call: Object
    options: Parsed
    tokenizer: Object | None
    model: ModelSpec
    lora: Lora | None
    data: list[tuple[Object, DataSpec]]


def read_trained(made: Object, script: Analysis, command: Command) -> tuple[Job, list[Outcome]]:
    method, config = _BY_TRAINER.get(made.maker), made.child("args", "arguments")
    written = () if script.unsloth else (*(config.parts if config else ()), *made.parts)
    release = methods.release_for(script.declared, [method.config] if method else [], written)
    if method:
        script = replace(script, environment=methods.with_transformers(script.declared, release))
    options = read_arguments(made, method, script, release)
    tokenizer = made.child("processing_class", "tokenizer") or made.child("tokenizer", "tokenizer")
    tokenizer = tokenizer or (None if method else script.library.first("tokenizer"))
    loaded = made.child("model", "model") or _loaded_by_trl(made, release)
    found = list(_data(made, script))
    data = [(dataset, spec) for dataset, spec in found if isinstance(spec, DataSpec)]
    given = _TrainerCall(
        made, options, tokenizer, read_model(script, loaded, tokenizer), _lora(made, loaded, script, release), data
    )
    job, seen = _trl_job(given, method, release, script, command) if method else _plain_job(given, script, command)
    outcomes = [
        *options.outcomes,
        *(other for _, other in found if isinstance(other, Finding)),
        *seen,
        *_unchecked_data(given),
    ]
    if resume := read_resume(job, script, loaded):
        job = resuming(job, outcomes, resume)
    if script.unsloth:
        return under_unsloth(job, loaded), outcomes
    if "checkpointing" in loaded.parts and not job.training.checkpointing.value:  # turned on at the model itself
        job = replace(
            job,
            training=replace(
                job.training,
                checkpointing=Setting("gradient_checkpointing", True, loaded.places["checkpointing"]),
                reentrant=UNKNOWN,
            ),
        )
    if loaded.incomplete or loaded.parts.keys() & {"parameters", "named_parameters"}:  # it may freeze or cast them
        job = replace(job, training=replace(job.training, upcasts_trained=True))
    job = replace(job, training=replace(job.training, splits_batches=True), savings=_savings(job))
    return job, [*refused_arguments(made, method, script.declared), *outcomes, *check_trainer(made, job, script)]


def _savings(job: Job) -> dict[Saving, tuple[Edit, ...]]:
    """Edits of the script's keyword arguments that save memory.

    A reentrant checkpoint would pass no gradient to an adapter.
    """
    options, model = Parsed(job.options), job.model
    found: dict[Saving, tuple[Edit, ...]] = {}
    if model.attention.given:
        found["fused-attention"] = (SetOption(model.attention, "sdpa"),)
    if job.training.checkpointing.known and job.training.checkpointing.name == "gradient_checkpointing":
        kwargs = {"use_reentrant": False}
        found["checkpointing"] = changes(options, gradient_checkpointing=True, gradient_checkpointing_kwargs=kwargs)
    if "dtype" in model.dtype.name and (model.dtype.given or model.dtype.origin.span):
        found["half-weights"] = (SetOption(model.dtype, "bfloat16"),)
    return found


def _data(made: Object, script: Analysis) -> Iterator[tuple[Object, DataSpec | Finding]]:
    if train := made.child("train_dataset", "dataset"):
        yield from ((train, found) for found in read_data(script, train, "train"))
    if held_out := made.child("eval_dataset", "dataset"):
        yield from ((held_out, found) for found in read_data(script, held_out, "eval"))


def _unchecked_data(given: _TrainerCall) -> Iterator[Skipped]:
    call = given.call
    if not any(spec.role == "train" for _, spec in given.data):
        yield unread(_RECORDS, call, "rows")
    elif (
        not call.child("eval_dataset", "dataset") and truth(call.parts.get("eval_dataset", constant(None))) is not False
    ):
        yield unread(Text("the evaluation data"), call, "rows")
    for dataset, _ in given.data:
        if "transformed" in dataset.parts:
            step, place = plain(dataset.parts["transformed"]).value, where(dataset, "transformed")
            reason = Text(
                "the script changes them with .{step}() ({place}), which only `dryfit rehearse` can follow",
                step=step,
                place=place,
            )
            yield Skipped(_RECORDS, reason, "rows", REHEARSE)


def _loaded_by_trl(made: Object, release: Version) -> Object:
    """The call of `from_pretrained` that a trainer makes for a model's name."""
    config = made.child("args", "arguments", "options") or Object(
        "arguments", incomplete=not plain(made.get("args")).known
    )
    kwargs = config.child("model_init_kwargs", "dict") or Object(
        "dict", incomplete=not plain(config.get("model_init_kwargs")).known
    )
    loaded = replace(kwargs.changed(model=made.setting("model")), moment=made.moment)
    if "quantization_config" in made.parts:
        loaded.parts["quantization_config"] = made.parts["quantization_config"]
    if release >= Version("0.26"):
        loaded.parts.pop("device_map", None)  # it drops the map where that would clash
    if release >= Version("0.27") and not loaded.parts.keys() & {"dtype", "torch_dtype"}:
        loaded.parts["dtype"] = Setting("dtype", "float32", Origin("default"))
    return loaded


def _lora(made: Object, loaded: Object, script: Analysis, release: Version) -> Lora | None:
    if "peft_config" in made.parts and truth(made.parts["peft_config"]) is not False:
        return read_lora(script, made.parts["peft_config"], release)
    return read_lora(
        script, UNREAD if loaded.parts.keys() & {"adapter", "add_adapter"} else loaded.get("peft_config"), release
    )


def _trl_job(
    given: _TrainerCall, method: Method, release: Version, script: Analysis, command: Command
) -> tuple[Job, list[Outcome]]:
    options, setup = given.options, tokenizer_setup(given.tokenizer)
    limit = options.integer("max_length", "max_seq_length")
    if script.unsloth and not limit.given and (loaded := given.call.child("model", "model")):
        options = Parsed({**options.settings, limit.name: loaded.setting("max_seq_length", default=2048)})
    needs_pad = (
        given.tokenizer
        and setup
        and release < _PADS_ITSELF.get(method.name, Version("0"))
        and not options.get("packing").value
    )
    inputs = TrainerInputs(
        method=method,
        release=release,
        options=options,
        model=replace(given.model, pads_with_eos=not needs_pad),
        lora=given.lora,
        data=tuple(spec for _, spec in given.data),
        tokenizer=setup or TokenizerSetup(),
        masks_pad=given.call.child("data_collator", "collator") is not None,
    )
    job, outcomes = build(inputs, command, script.declared)
    data = []
    for (dataset, _), spec in zip(given.data, job.data, strict=False):
        as_loaded = setup is not None and not dataset.parts.keys() & {"transformed", "tokenized"}
        encoder = trl_encoder(spec.encoder, given.call, options, script.unsloth) if as_loaded else None
        data.append(replace(spec, encoder=encoder))
    return replace(job, data=tuple(data)), outcomes


def _plain_job(given: _TrainerCall, script: Analysis, command: Command) -> tuple[Job, list[Outcome]]:
    shared = trainer.read_trainer(given.options, command, script.environment)
    loaded = given.call.child("model", "model")
    causal = given.call.maker == "Trainer" and loaded is not None and loaded.maker.endswith(("CausalLM", "LMHeadModel"))
    call = script.library.first("tokenized")
    tokenizing = options_of(call, padding=False, truncation=False, max_length=None) if call else Parsed()
    padding = tokenizing.get("padding").value
    pads = padding not in (None, False, "do_not_pad") or given.call.child("data_collator", "collator")
    needs = {"peft": "peft" in script.library.imported, "bitsandbytes": given.model.quantization_bits.value}
    unmodelled = Text("dryfit predicts memory for causal language models")
    job = Job(
        framework="transformers",
        task="pretrain" if causal else "other",
        command=command,
        options=given.options.settings,
        packages=(*shared.packages, *(name for name in needs if needs[name])),
        model=replace(given.model, pads_with_eos=not (pads and given.tokenizer and not given.tokenizer.incomplete)),
        lora=given.lora,
        data=tuple(
            replace(spec, encoder=column_encoder(dataset, given.call) if causal else None)
            for dataset, spec in given.data
        ),
        sequences=Sequences(
            max_length=_length_limit(tokenizing, given.tokenizer),
            padding="max_length" if padding == "max_length" else "longest",
        ),
        training=shared.training,
        parallel=shared.parallel,
        unmodelled="" if causal else unmodelled,
    )
    return job, list(shared.outcomes)


def _length_limit(tokenizing: Parsed, tokenizer: Object | None) -> Setting[int]:
    """The limit of the call that tokenizes, else the one that the script gives its tokenizer."""
    truncation, limit = tokenizing.get("truncation"), tokenizing.integer("max_length")
    own = options_of(tokenizer).integer("model_max_length") if tokenizer else UNKNOWN
    uncut = truncation.known and not truncation.value
    if uncut or (truncation.value and limit.value) or not 0 < (own.value or 0) < 2**24:
        return limit if truncation.value else UNKNOWN
    if truncation.value and limit.known:
        return own
    doubt = Text("the script is taken to cut rows at its tokenizer's limit")
    return replace(own, origin=replace(own.origin, doubt=doubt))
