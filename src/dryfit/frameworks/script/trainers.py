"""A script that hands its model and data to a trainer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dryfit.artifacts.environment import Environment
from dryfit.frameworks import trainer
from dryfit.frameworks.script.encoders import AfterMarker, ColumnEncoder
from dryfit.frameworks.script.parts import Reader, text, tokenizer_setup, unread, where
from dryfit.frameworks.script.values import UNREAD, Thing, constant, plain, truth
from dryfit.frameworks.trainer.releases import release_of
from dryfit.frameworks.trl import methods
from dryfit.frameworks.trl.job import APPROXIMATE, Handed, build
from dryfit.frameworks.trl.preparation import Release, TokenizerSetup
from dryfit.job.command import Command
from dryfit.job.encoding import Encoder
from dryfit.job.spec import DataSpec, Job, Lora, ModelSpec, Sequences
from dryfit.options import Parsed, Schema, findings, parse_config
from dryfit.report import Evidence, Finding, Fix, Outcome, Skipped
from dryfit.setting import UNKNOWN, Setting
from dryfit.text import Text

_BY_TRAINER = {f"{method.title}Trainer": method for method in methods.METHODS.values()}
# What Unsloth, and TRL before 0.13, take on the trainer itself.
_MOVED_TO_CONFIG = (
    "max_seq_length",
    "dataset_text_field",
    "packing",
    "dataset_num_proc",
    "beta",
    "max_length",
    "max_prompt_length",
)
_OPTIONS = Text("the trainer's options", "训练器的选项")
_RECORDS = Text("the data's records", "数据中的记录")


def read_trained(made: Thing, reader: Reader, command: Command) -> tuple[Job, list[Outcome]]:
    method = _BY_TRAINER.get(made.maker)
    arguments = made.thing("args", "arguments", "options")
    config_class = [f"{method.title}Config"] if method else []
    release = methods.release_for(
        reader.environment,
        config_class,
        [*(arguments.parts if arguments and arguments.kind == "arguments" else ()), *made.parts],
    )
    if method:
        reader = replace(reader, environment=methods.with_transformers(reader.environment, release))
    options = _options(made, arguments, config_class, reader, release)
    tokenizer = made.thing("processing_class", "tokenizer") or made.thing("tokenizer", "tokenizer")
    tokenizer = tokenizer or (None if method else reader.library.first("tokenizer"))
    model, lora = _model(made, tokenizer, options, reader, release)
    found = [
        (dataset, spec)
        for name, role in (("train_dataset", "train"), ("eval_dataset", "eval"))
        if (dataset := made.thing(name, "dataset"))
        for spec in reader.data(dataset, role)  # type: ignore[arg-type]
    ]
    data = [(dataset, spec) for dataset, spec in found if isinstance(spec, DataSpec)]
    outcomes: list[Outcome] = [*options.outcomes, *(spec for _, spec in found if isinstance(spec, Finding))]
    outcomes += [] if data else [unread(_RECORDS, made)]
    outcomes += [] if reader.unsloth else _refused_arguments(made, reader.declared)
    if method:
        setup = tokenizer_setup(tokenizer)
        collator = made.thing("data_collator", "collator")
        handed = Handed(
            method=method,
            release=release,
            options=options,
            model=model,
            lora=lora,
            data=tuple(spec for _, spec in data),
            tokenizer=setup or TokenizerSetup(),
            masks_pad=collator is not None,
        )
        job, seen = build(handed, command, reader.declared)
        readable = setup is not None and _is_plain(made, options)
        encoders = [_around(spec.encoder, made, reader) if readable else None for spec in job.data]
        encoders = [
            None if _is_changed(dataset) else encoder for (dataset, _), encoder in zip(data, encoders, strict=False)
        ]
        job = replace(job, data=tuple(replace(s, encoder=e) for s, e in zip(job.data, encoders, strict=True)))
    else:
        job, seen = _plain_job(made, options, model, lora, data, reader, command)
    outcomes += [*seen, *_transformed(data)]
    return _unsloth(job) if reader.unsloth else _with_uncertainty(job, made), outcomes


def _options(made: Thing, arguments: Thing | None, classes: list[str], reader: Reader, release: Release) -> Parsed:
    """The config that the trainer is handed, over the defaults of the config that it would make of it."""
    environment = reader.declared
    schema = (
        methods.schema_of(classes, environment, release) if classes else trainer.arguments(environment, seq2seq=True)
    )
    defaults = parse_config({}, schema).settings
    moved = {name: made.setting(name) for name in _MOVED_TO_CONFIG if name in made.parts}
    if arguments and arguments.kind == "options":
        return Parsed({**defaults, **arguments.options().settings, **moved})
    if arguments is None or arguments.open:
        if arguments is None and plain(made.get("args")).known:
            return Parsed({**defaults, **moved})
        defaults = {name: replace(setting, value=None, known=False) for name, setting in defaults.items()}
    written = arguments.options().settings if arguments else {}
    own = _own_schema(arguments, schema, environment) if arguments and not reader.unsloth else Schema()
    parsed = parse_config(
        {n: s for n, s in written.items() if n != "subclassed"},
        own,
        renames=methods.renames(own) if own.complete else None,
        converts=False,
    )
    given = {
        name: setting
        for name, setting in parsed.settings.items()
        if setting.given or name in written or not arguments or not arguments.open
    }
    unknown = tuple(
        unread(Text(f"the value of {name}", f"{name} 的值"), arguments or made)
        for name, s in written.items()
        if not s.known and name in _CHECKED
    )
    checked = tuple(o for o in parsed.outcomes if own.flags)
    lost = (unread(_OPTIONS, made),) if arguments is None or arguments.open else ()
    return Parsed({**defaults, **given, **moved}, outcomes=(*checked, *unknown, *lost))


_CHECKED = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "bf16",
    "fp16",
    "deepspeed",
    "max_length",
    "max_seq_length",
    "num_generations",
)


def _own_schema(arguments: Thing, wanted: Schema, environment: Environment) -> Schema:
    """Of the class that the script calls, which for a TRL trainer may be plain TrainingArguments."""
    if arguments.maker in ("TrainingArguments", "Seq2SeqTrainingArguments"):
        schema = trainer.arguments(environment, seq2seq=arguments.maker.startswith("Seq"))
    elif arguments.maker.removesuffix("Config") + "Trainer" in _BY_TRAINER:
        schema = wanted
    else:
        schema = replace(wanted, complete=False)
    # Attributes that are set afterwards need not be fields.
    later = any(place.span is None for name, place in arguments.places.items() if name not in schema)
    return replace(schema, complete=False) if "subclassed" in arguments.parts or later else schema


def _refused_arguments(made: Thing, environment: Environment) -> Iterator[Finding]:
    """Arguments of the trainer itself that its release no longer takes."""
    is_trl = made.maker in _BY_TRAINER
    version = environment.version("trl" if is_trl else "transformers")
    if version is None or "subclassed" in made.parts or not (is_trl or made.maker in ("Trainer", "Seq2SeqTrainer")):
        return
    release = release_of(version)
    refused: dict[str, str | None] = (
        {"tokenizer": "processing_class"} if release >= ((0, 16) if is_trl else (5, 0)) else {}
    )
    if is_trl and release >= (0, 13):
        refused |= dict.fromkeys(_MOVED_TO_CONFIG)
    for name in refused.keys() & made.parts.keys():
        setting = replace(made.setting(name), origin=made.places.get(name, made.origin))
        config = made.maker.replace("Trainer", "Config")
        move = Fix(Text(f"give it to {config} instead", f"改为传给 {config}"))
        yield Finding(
            cause="unknown-flag",
            message=Text(
                f"{made.maker} takes no argument {name} in release {version}",
                f"{version} 版的 {made.maker} 不接受参数 {name}",
            ),
            facts={"flag": name} | ({"suggestion": refused[name]} if refused[name] else {}),
            evidence=(Evidence(f"{name}=…", setting.origin.file, setting.origin.line),),
            fixes=(findings.rename(setting, new, Schema()) if (new := refused[name]) else move,),
        )


def _model(
    made: Thing, tokenizer: Thing | None, options: Parsed, reader: Reader, release: Release
) -> tuple[ModelSpec, Lora | None]:
    loaded = made.thing("model", "model")
    if loaded is None:  # TRL loads it by its name
        kwargs = options.get("model_init_kwargs")
        inner = made.thing("args", "arguments", "options")
        loaded = (inner and inner.thing("model_init_kwargs", "dict")) or Thing(
            "dict", open=not kwargs.known and kwargs.given
        )
        loaded = loaded.changed(
            model=made.setting("model"), **{n: made.parts[n] for n in ("quantization_config",) if n in made.parts}
        )
        if release >= (0, 26):
            loaded.parts.pop("device_map", None)  # it drops the map where that would clash
        if release >= (0, 27) and not loaded.parts.keys() & {"dtype", "torch_dtype"} and not loaded.open:
            loaded.parts["dtype"] = Setting("dtype", "float32")
    config = made.parts.get("peft_config")
    if config is None or plain(config) == constant(None):
        config = UNREAD if loaded.parts.keys() & {"adapter", "add_adapter"} else loaded.get("peft_config")
    return reader.model(loaded, tokenizer), reader.lora(config, release)


def _is_plain(made: Thing, options: Parsed) -> bool:
    """Whether the trainer prepares the records in its own way."""
    collator = made.thing("data_collator", "collator")
    known_collator = (
        collator.maker in ("DataCollatorForLanguageModeling", "DataCollatorForCompletionOnlyLM")
        if collator
        else plain(made.get("data_collator")).known
    )
    tokenizer_read = all(
        made.thing(name, "tokenizer") or plain(made.get(name)).known for name in ("tokenizer", "processing_class")
    )
    deciding = (
        "max_length",
        "max_seq_length",
        "packing",
        "dataset_text_field",
        "assistant_only_loss",
        "dataset_kwargs",
    )
    return (
        known_collator
        and tokenizer_read
        and plain(made.get("formatting_func")).known
        and "subclassed" not in made.parts
        and not options.get("dataset_kwargs").value
        and all(options.settings[name].known for name in deciding if name in options.settings)
    )


def _is_changed(dataset: Thing) -> bool:
    return bool(dataset.parts.keys() & {"transformed", "tokenized"})


def _around(encoder: Encoder | None, made: Thing, reader: Reader) -> Encoder | None:
    if encoder is None:
        return None
    if reader.unsloth:  # which rewrites the trainer, and gives the tokenizer a pad token of its own
        encoder = replace(
            encoder, margin=APPROXIMATE, **({"masks_pad": False} if hasattr(encoder, "masks_pad") else {})
        )  # type: ignore[type-var]
    collator = made.thing("responses", "collator") or made.thing("data_collator", "collator")
    if collator is None or collator.maker == "DataCollatorForLanguageModeling":
        return encoder
    response = text(collator, "response_template", "response_part")
    instruction = text(collator, "instruction_template", "instruction_part")
    is_text = isinstance(collator.setting("response_template", "response_part").value, str) and instruction.known
    return (
        AfterMarker(encoder, response.value, instruction.value, reader.unsloth) if is_text and response.value else None
    )


def _transformed(data: list[tuple[Thing, DataSpec]]) -> Iterator[Skipped]:
    for dataset, _ in data:
        if "transformed" in dataset.parts:
            step, place = plain(dataset.parts["transformed"]).value, where(dataset, "transformed")
            reason = Text(
                f"the script changes them with .{step}() ({place}), which only `dryfit rehearse` can follow",
                f"脚本用 .{step}() 改变了它们（{place}），只有 `dryfit rehearse` 能跟踪",
            )
            yield Skipped(_RECORDS, reason)


def _plain_job(
    made: Thing,
    options: Parsed,
    model: ModelSpec,
    lora: Lora | None,
    data: list[tuple[Thing, DataSpec]],
    reader: Reader,
    command: Command,
) -> tuple[Job, list[Outcome]]:
    shared = trainer.read_trainer(options, command, reader.environment)
    loaded, collator = made.thing("model", "model"), made.thing("data_collator", "collator")
    causal = made.maker == "Trainer" and loaded is not None and ("CausalLM" in loaded.maker or "LMHead" in loaded.maker)
    calls = [
        dataset.thing("tokenized", "tokenized") if "transformed" not in dataset.parts else None for dataset, _ in data
    ]
    call = next(filter(None, calls), None) or reader.library.first("tokenized")
    given = call.options(padding=False, truncation=False, max_length=None) if call else Parsed()
    pads = given.get("padding").value not in (None, False, "do_not_pad") or collator is not None
    tokenizer = reader.library.first("tokenizer")
    job = Job(
        framework="transformers",
        task="pretrain" if causal else "other",
        command=command,
        options=options.settings,
        packages=(
            *shared.packages,
            *(("peft",) if lora and lora.rank.known else ()),
            *(("bitsandbytes",) if model.quantization_bits.value else ()),
        ),
        model=replace(model, pads_with_eos=not pads or tokenizer is None or tokenizer.open),
        lora=lora,
        data=tuple(
            replace(spec, encoder=_column(one) if one and causal else None)
            for (_, spec), one in zip(data, calls, strict=True)
        ),
        sequences=Sequences(
            max_length=given.integer("max_length") if truth(given.get("truncation")) else UNKNOWN,
            padding="max_length" if given.get("padding").value == "max_length" else "longest",
        ),
        training=shared.training,
        parallel=shared.parallel,
        unmodelled=""
        if causal
        else Text("dryfit predicts memory for causal language models", "dryfit 只预测因果语言模型的显存"),
    )
    return job, list(shared.outcomes)


def _column(call: Thing) -> Encoder | None:
    options = call.options(truncation=False, max_length=None, add_special_tokens=True)
    column, setup = call.thing("text", "column"), tokenizer_setup(call.thing("tokenizer", "tokenizer"))
    name = text(column, "name").value if column else None
    understood = {
        "text",
        "tokenizer",
        "truncation",
        "max_length",
        "add_special_tokens",
        "padding",
        "return_tensors",
        "return_special_tokens_mask",
        "return_attention_mask",
    }
    if name is None or setup is None or call.parts.keys() - understood:
        return None
    if not all(options.get(option).known for option in ("truncation", "max_length", "add_special_tokens")):
        return None
    limit = options.integer("max_length").value
    truncates = bool(options.get("truncation").value) or (
        "truncation" not in call.parts and "padding" not in call.parts and bool(limit)
    )
    return ColumnEncoder(name, bool(options.get("add_special_tokens").value), truncates, limit, setup)


def _with_uncertainty(job: Job, made: Thing) -> Job:
    """A script that goes through the model's parameters, or hands it to other code, may freeze or cast them."""
    loaded = made.thing("model", "model")
    if loaded is None or not (loaded.open or loaded.parts.keys() & {"parameters", "named_parameters"}):
        return job
    return replace(job, training=replace(job.training, upcasts_trained=True))


def _unsloth(job: Job) -> Job:
    """Unsloth settles precision, attention and checkpointing itself."""
    return replace(
        job,
        framework="unsloth",
        packages=("unsloth", *job.packages),
        model=replace(job.model, pads_with_eos=True),
        training=replace(
            job.training, reentrant=UNKNOWN, upcasts_trained=True, generation_steps=UNKNOWN, eval_generations=UNKNOWN
        ),
        unmodelled=Text("dryfit has no model of the memory of Unsloth's kernels", "dryfit 无法预测 Unsloth 算子的显存"),
    )
