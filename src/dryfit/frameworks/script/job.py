"""The job that a script's source describes, or failing that, its flags."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from dryfit.core.command import Command
from dryfit.core.job import DataSpec, Job, Lora, ModelSpec, Parallel, Sequences
from dryfit.core.report import Outcome, doubted
from dryfit.core.setting import UNKNOWN
from dryfit.core.text import Text
from dryfit.frameworks.script import surroundings
from dryfit.frameworks.script.analysis import Analysis, options_of, unread
from dryfit.frameworks.script.data import named_data
from dryfit.frameworks.script.encoder import WrittenPrompts
from dryfit.frameworks.script.library import Library
from dryfit.frameworks.script.model import read_lora, read_model
from dryfit.frameworks.script.trainers import read_trained
from dryfit.frameworks.shared import trainer
from dryfit.frameworks.shared.trl_trainers.model import quantization_bits
from dryfit.readers.context import Target
from dryfit.readers.environment.packages import Environment
from dryfit.readers.options import Parsed
from dryfit.readers.python.values import Object, truth


def from_source(library: Library, command: Command, target: Target) -> tuple[Job, list[Outcome]] | None:
    """The job of the script's first trainer, else of its first generation, else of the first model that it loads."""
    kind = next((kind for kind in ("trainer", "generation", "model") if library.first(kind)), "")
    script = Analysis(library, command.cwd, target, target.environment)
    found = _first_job(script, command)
    if found is None:
        return None
    (job, outcomes), (made, *others) = found, library.every(kind)
    if kind == "trainer":
        others = others or library.trainings[1:]
    if any("saved_to" in model.parts for model in library.every("model")):
        from dryfit.frameworks.script import export

        if kind == "model" and "saved_to" in made.parts and "peft_config" not in made.parts:
            job, outcomes = export.exporting(job, made, script)
        else:
            outcomes = [*outcomes, *export.quantized_merges(script)]
    doubts = surroundings.doubts(made)
    command = replace(command, changes=(*command.changes, *surroundings.changes(made)))
    unchecked = [unread(Text("a further job of the script"), other, "job") for other in others if kind != "model"]
    return replace(job, command=command, doubts=doubts), [*doubted(outcomes, *doubts), *unchecked]


def _first_job(script: Analysis, command: Command) -> tuple[Job, list[Outcome]] | None:
    library = script.library
    if made := library.first("trainer"):
        job, outcomes = read_trained(made, script, replace(command, cwd=script.folder(made)))
        config = made.child("args", "arguments")
        # An option that was a default is added to the call that makes the config.
        return replace(job, home=config.origin if config else job.home), outcomes
    if (call := library.first("generation")) and (model := call.child("model", "model")):
        job = _generating(call, model, script, command)
        skipped: list[Outcome] = [] if job.data else [unread(Text("the prompts"), call, "rows")]
        if loop := library.first("backward"):
            skipped = [unread(Text("what the script's own loop trains on"), loop, "job"), *skipped]
        return replace(job, home=call.origin), skipped
    if model := library.first("model"):
        job = Job(
            framework="transformers",
            task="other",
            command=command,
            packages=("vllm",) if model.maker == "LLM" else ("transformers",),
            model=replace(read_model(script, model, library.first("tokenizer")), device_map=UNKNOWN),
            lora=read_lora(script, model.parts["peft_config"], Version("0")) if "peft_config" in model.parts else None,
            parallel=Parallel(processes=command.processes, nodes=command.nodes),
            unmodelled=Text("dryfit cannot tell what the script does with its model"),
        )
        return job, [unread(Text("what the script does with its model"), model, "rows")]
    return None


def _generating(call: Object, model: Object, script: Analysis, command: Command) -> Job:
    config = call.child("generation_config", "dict") or call.child("sampling_params", "dict")
    options = Parsed(
        {**options_of(model).settings, **(options_of(config).settings if config else {}), **options_of(call).settings}
    )
    inputs = call.child("inputs", "tokenized") or call.child("input_ids", "tokenized")
    tokenizer = inputs.child("tokenizer", "tokenizer") if inputs else script.library.first("tokenizer")
    given = options_of(inputs, truncation=False, padding=False) if inputs else Parsed()
    limit = given.integer("max_length") if truth(given.get("truncation")) else UNKNOWN
    new = options.integer("max_new_tokens")
    spec, engine = read_model(script, model, tokenizer), model.maker == "LLM"
    pads = truth(given.get("padding")) and tokenizer is not None and not tokenizer.incomplete
    job = Job(
        framework="vllm" if engine else "transformers",
        task="generate",
        command=command,
        options=options.settings,
        packages=("vllm",) if engine else ("transformers",),
        model=replace(spec, pads_with_eos=not pads),
        parallel=Parallel(
            processes=command.processes, nodes=command.nodes, tensor=options.integer("tensor_parallel_size")
        ),
    )
    if engine:  # which ends each answer at the model's last position
        return replace(job, unmodelled=Text("vLLM fills the GPU with its cache"))
    if not new.given:  # `max_length` counts the prompt too
        return replace(job, sequences=Sequences(new_tokens=options.integer("max_length")))
    prompts = _written_prompts(inputs or call, limit.value) if inputs or model.maker == "pipeline" else ()
    return replace(job, data=prompts, sequences=Sequences(max_length=limit, new_tokens=new))


def _written_prompts(call: Object, limit: int | None) -> tuple[DataSpec, ...]:
    written = call.setting("text", "inputs")
    prompts = written.value if isinstance(written.value, list) else [written.value]
    if not (prompts and all(isinstance(prompt, str) for prompt in prompts) and call.origin.file):
        return ()
    source = written.with_value(Path(call.origin.file).name)
    encoder = WrittenPrompts(tuple(map(str, prompts)), limit)
    return (
        DataSpec(
            source=source, files=(Path(call.origin.file),), role="prompts", format="text", first=1, encoder=encoder
        ),
    )


def unfollowed(options: Parsed, command: Command, framework: str) -> Job:
    """The job of a script of which only the options and the ranks are known."""
    return Job(
        framework=framework,
        task="other",
        command=command,
        options=options.settings,
        parallel=Parallel(processes=command.processes, nodes=command.nodes),
        unmodelled=Text("dryfit cannot tell how the script loads its model"),
    )


def from_flags(options: Parsed, command: Command, environment: Environment) -> tuple[Job, list[Outcome]]:
    """The job that the flags usually mean. The script may use them differently, so only their files are checked."""
    shared = trainer.read_trainer(options, command, environment)
    source = options.text("model_name_or_path", "model_path", "pretrained_model_name_or_path")
    adapters = options.boolean("use_peft", "use_lora", "lora_enable").value or options.get("lora_r", "lora_rank").given
    job = Job(
        framework="transformers",
        task="other",
        command=command,
        options=options.settings,
        packages=shared.packages,
        model=ModelSpec(
            source=source if source.value else UNKNOWN,
            tokenizer=options.text("tokenizer_name", "tokenizer_name_or_path"),
            quantization_bits=quantization_bits(options),
            attention=options.text("attn_implementation"),
            remote_code=options.boolean("trust_remote_code"),
            resizes_embedding=True,
        ),
        lora=Lora(rank=options.integer("lora_r", "lora_rank")) if adapters else None,
        data=tuple(named_data(options, command.cwd)),
        sequences=Sequences(
            max_length=options.integer("model_max_length", "max_seq_length", "max_length", "block_size")
        ),
        training=replace(shared.training, reentrant=UNKNOWN, upcasts_trained=True),
        parallel=shared.parallel,
        unmodelled=Text("dryfit cannot tell how the script loads its model"),
    )
    return job, list(shared.outcomes)
