"""The `Job` that a program was seen to build, as `probe/observe/job.py` wrote it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dryfit.core.command import Command
from dryfit.core.encoding import Mark
from dryfit.core.errors import Unreadable
from dryfit.core.job import DataSpec, Job, Lora, ModelSpec, Parallel, Sequences, Task, Teacher, Training
from dryfit.core.setting import UNKNOWN, Origin, Setting
from dryfit.core.text import Text
from dryfit.probe.observe.folder import JOB, MODEL, TOKENIZER
from dryfit.readers.context import Context, Target
from dryfit.readers.files import Files
from dryfit.readers.opened import Shared
from dryfit.readers.options import Parsed
from dryfit.readers.options.schedule import with_schedule
from dryfit.runtime.observed.encoder import ObservedEncoder
from dryfit.runtime.observed.merging import with_read
from dryfit.runtime.observed.rows import ObservedData, datasets

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

_TRAINER_TASKS: dict[str, Task] = {
    **dict.fromkeys(("DPO", "CPO", "ORPO"), "preference"),
    **dict.fromkeys(("KTO", "BCO"), "kto"),
    **dict.fromkeys(("GRPO", "RLOO", "PPO", "OnlineDPO"), "online"),
    "Reward": "reward",
    "SFT": "sft",
}
_OPTIMIZERS = {
    **dict.fromkeys(("adam", "adamw"), "adamw_torch"),
    **dict.fromkeys(("fusedadam", "deepspeedcpuadam"), "adamw_torch_fused"),
    **dict.fromkeys(("adam8bit", "adamw8bit"), "adamw_bnb_8bit"),
    "lion": "lion_32bit",
    "lion8bit": "lion_8bit",
}
_OF_PYTORCH = ("sgd", "adagrad", "rmsprop", "adafactor")
# Any other, by how many tensors it was seen to keep for most matrices, and at most.
_BY_STATES = {(1, 1): "one_state", (1, 2): "muon_with_adamw", (2, 2): "two_states"}
_FROM_ITS_LAYER = re.compile(r"(?<=\.)\w+\.\d+\..*")
_HALVES = ("bf16", "fp16")
_SAMPLED = 64


@dataclass(frozen=True)
class Section:
    """One part of job.json, and the line of the script that built it."""

    values: Mapping[str, Any]
    origin: Origin

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def setting(self, *names: str) -> Setting[Any]:
        """The first of `names` that has a value."""
        name = next((name for name in names if self.get(name) is not None), None)
        return Setting(name, self.get(name), self.origin) if name else UNKNOWN

    def named(self, name: str, value: object) -> Setting[Any]:
        return Setting(name, value, self.origin)


@dataclass(frozen=True)
class Built:
    """The content of job.json."""

    content: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Built:
        file = folder / JOB
        return cls(json.loads(file.read_text("utf-8")) if file.is_file() else {})

    def __getitem__(self, name: str) -> Section:
        file, line, *_ = self.content.get("places", {}).get(name) or (None, None)
        return Section(self.content.get(name, {}), Origin("python", file, line))


@dataclass
class ObservedContext(Context):
    """The job's settings name its model and tokenizer as the script does, and their files are the observation's."""

    folder: Path

    def open(self, source: Setting[str]) -> Files:
        is_tokenizer = source is self.job.model.tokenizer
        if not source.value or not (folder := self.folder / (TOKENIZER if is_tokenizer else MODEL)).is_dir():
            raise Unreadable(Text("the job's model and tokenizer were not seen"))
        return Files(source.value, folder)

    def _open_tokenizer(self) -> Tokenizer:
        """The saved tokenizer already holds the tokens that the job added."""
        return replace(super()._open_tokenizer(), new_tokens=self.job.model.added_tokens.value or ())


def observed_context(folder: Path, command: Command, target: Target, read_job: Job | None = None) -> ObservedContext:
    """The job of the observation in `folder`. `read_job` is what reading the same job gave, if anything."""
    built, data = Built.read(folder), datasets(folder)
    method = next((name for name in _trainers(built) if name in _TRAINER_TASKS), None)
    task = _TRAINER_TASKS[method] if method else _task(built["model"], data)
    job = Job(
        framework="transformers",
        task=task,
        method=built["trainer"].named("trainer", method.lower()) if method else UNKNOWN,
        command=command,
        model=_model(built, folder),
        lora=_lora(built["adapter"], built["model"]),
        data=tuple(_spec(each, task) for each in data),
        sequences=_sequences(built["arguments"], data),
        training=_training(built),
        parallel=_parallel(built["parallel"], command),
        unmodelled=_unmodelled(built, task),
    )
    # What the read job has opened is kept under the same names as the observation's files.
    return ObservedContext(with_read(job, read_job) if read_job else job, replace(target, shared=Shared()), folder)


def _trainers(built: Built) -> list[str]:
    return [name.removesuffix("Trainer") for name in built["trainer"].get("classes") or ()]


def _task(model: Section, data: list[ObservedData]) -> Task:
    """The task of a plain loop or Trainer. A model of the script's own is causal if its targets are the next tokens."""
    is_causal = model.get("causal") if "causal" in model.values else any(each.shifted for each in data)
    if not is_causal:
        scores = any(name.endswith("ForSequenceClassification") for name in model.get("classes") or ())
        return "reward" if scores and data and data[0].pairs and not data[0].labelled else "other"
    if data and data[0].pairs:
        return "preference"
    return "sft" if data and _masks_prompts(data[0]) else "pretrain"


def _spec(data: ObservedData, task: Task) -> DataSpec:
    """Pairs are trained on even without labels: a reward model needs none, and a preference loss may make its own."""
    is_pairs = task == "reward" or (task == "preference" and data.pairs)
    return replace(data.spec, role="train") if is_pairs and data.spec.role == "prompts" else data.spec


def _masks_prompts(data: ObservedData) -> bool:
    assert data.spec.encoder
    with data.file.open("rb") as lines:
        rows = data.spec.encoder.encode(list(map(json.loads, islice(lines, _SAMPLED))), None).rows
    return any(row.parts[0][1] == Mark.MASKED and len(row.parts[0][0]) > 1 for row in rows if row.parts)


def _sequences(arguments: Section, data: list[ObservedData]) -> Sequences:
    limit = arguments.setting("max_length", "max_seq_length")
    sequences = Sequences(max_length=limit, new_tokens=arguments.setting("max_completion_length"))
    if not data:
        return sequences
    first = data[0]
    # A limit that rows exceed was one on a part of them, such as the prompt.
    limits = [each for each in (limit, first.limit) if each and each.value and each.value >= first.width]
    limit = next(iter(limits), limit if first.packed else UNKNOWN)
    if not limit.value and (first.fixed_width or first.packed):
        limit = Setting("length", first.width, first.spec.source.origin)
    encoder = first.spec.encoder
    return replace(
        sequences,
        max_length=limit,
        packing=Setting("packing", first.packed, first.spec.source.origin),
        positions_restart=first.packed,
        # A model that is given the labels shifts them itself.
        shifted=first.shifted and isinstance(encoder, ObservedEncoder) and not encoder.causal,
        rows_of_a_record=first.rows_of_a_record,
        may_shorten=False,
        padding="max_length" if first.fixed_width and limit.value == first.width else "longest",
    )


def _model(built: Built, folder: Path) -> ModelSpec:
    model, tokenizer = built["model"], built["tokenizer"]
    return ModelSpec(
        source=model.named("model", model.get("source")),
        tokenizer=tokenizer.named("tokenizer", tokenizer.get("source") if (folder / TOKENIZER).is_dir() else None),
        replaced_template=tokenizer.get("replaced_template"),
        hub=None,
        dtype=_dtype(built),
        added_tokens=model.named("added tokens", tuple(added)) if (added := model.get("added_tokens")) else UNKNOWN,
        quantization_bits=model.named("bits", model.get("bits")),
        upcast="all" if model.get("upcast") else "none",
        attention=model.named("attn_implementation", model.get("attention")),
        device_map=model.named("device_map", model.get("device_map")),
    )


def _dtype(built: Built) -> Setting[str]:
    dtype, asked = built["model"].setting("dtype"), built["choice"]
    if not asked.origin.file or dtype.value != "float32":
        return dtype
    doubt = Text("the script may choose half precision where it finds a GPU")
    return replace(dtype, origin=replace(asked.origin, doubt=doubt))


def _lora(adapter: Section, model: Section) -> Lora | None:
    if not adapter.get("kind"):
        return None
    # Modules that the script unfreezes itself are trained in full as well.
    saved = [*adapter.get("modules_to_save"), *(model.get("trained") or ())]
    saved += ["trainable_tokens"] * bool(adapter.get("trains_tokens"))
    return Lora(
        rank=adapter.setting("r"),
        dropout=adapter.setting("lora_dropout"),
        targets=adapter.named("target_modules", _ends(adapter.get("target_modules"))),
        modules_to_save=adapter.named("modules_to_save", _ends(saved)),
        dtype=adapter.get("dtype") or "float32",
    )


def _ends(modules: list[str]) -> tuple[str, ...]:
    """Names of modules without the part before their layer, which differs between releases and heads."""
    return tuple(found[0] if (found := _FROM_ITS_LAYER.search(name)) else name.rpartition(".")[2] for name in modules)


def _training(built: Built) -> Training:
    arguments, model, loader = built["arguments"], built["model"], built["loader"]
    if arguments.values:
        size = arguments.setting("per_device_train_batch_size")
        accumulation = arguments.setting("gradient_accumulation_steps")
    else:
        size = loader.setting("batch_size") if loader.get("batch_size") else built["loop"].setting("batch_size")
        counts = [built[name].setting("accumulation") for name in ("parallel", "loop")]
        counts.append(built["accelerator"].setting("gradient_accumulation_steps"))
        accumulation = max(counts, key=lambda count: count.value or 0)
    checkpointing = arguments.setting("gradient_checkpointing", "activation_checkpointing")
    is_chunked, choices = arguments.get("loss_type") == "chunked_nll", arguments.get("liger_kernel_config")
    training = Training(
        batch_size=size,
        eval_batch_size=arguments.setting("per_device_eval_batch_size"),
        accumulation=accumulation,
        evaluates=arguments.setting("eval_strategy", "evaluation_strategy").value not in (None, "no"),
        frozen=() if built["adapter"].get("kind") else _ends(model.get("frozen") or []),
        freezes_tower=not model.get("trains_tower"),
        mixed_precision=_mixed_precision(built),
        optimizer=_optimizer(built["optimizer"]) if built["optimizer"].get("class") else arguments.setting("optim"),
        checkpointing=checkpointing if checkpointing.value else model.setting("checkpointing"),
        reentrant=model.setting("reentrant"),
        loss="fused" if arguments.get("use_liger_loss") else "chunked" if is_chunked else "full",
        liger=(choices if isinstance(choices, dict) else {}) if arguments.get("use_liger_kernel") else None,
        reference_model=bool(built["trainer"].get("reference_model")),
        splits_batches=bool(built["trainer"].values) and not model.get("library"),
        teacher=_teacher(built),
    )
    if arguments.values:
        training = with_schedule(
            training, Parsed({name: arguments.named(name, v) for name, v in arguments.values.items()})
        )
    else:
        training = replace(training, drop_last=loader.setting("drop_last"))
    has_own = built["optimizer"].get("class") and built["optimizer"].get("lr")
    return replace(training, learning_rate=built["optimizer"].setting("lr")) if has_own else training


def _teacher(built: Built) -> Teacher | None:
    seen = built["model"].get("teacher")
    return Teacher(**seen) if seen and not built["trainer"].get("reference_model") else None


def _mixed_precision(built: Built) -> Setting[str]:
    asked = [built["arguments"].named(half, half) for half in _HALVES if built["arguments"].get(half)]
    asked += [built[name].setting("mixed_precision") for name in ("accelerator", "parallel", "autocast")]
    return next((each for each in asked if each.value in _HALVES), built["arguments"].named("mixed_precision", "no"))


def _optimizer(optimizer: Section) -> Setting[str]:
    """The optimizer under the name that transformers has for it."""
    kind = optimizer.get("class").lower()
    name = _OPTIMIZERS.get(kind, kind)
    if optimizer.get("paged"):
        name = f"paged_{kind.removeprefix('paged')}"
    elif name == "adamw_torch":
        name = "adamw_bnb_8bit" if optimizer.get("bits") == 8 else name + "_fused" * optimizer.get("fused")
    elif name == "sgd" and optimizer.get("momentum"):
        name = "sgd_momentum"
    elif kind not in _OPTIMIZERS and kind not in _OF_PYTORCH:
        name = _BY_STATES.get(tuple(optimizer.get("states") or ()), name)
    return optimizer.named("optimizer", name)


def _parallel(parallel: Section, command: Command) -> Parallel:
    layout = Parallel(
        processes=command.processes,
        nodes=command.nodes,
        engine=parallel.get("engine") or "ddp",
        stage=parallel.setting("stage") if isinstance(parallel.get("stage"), int) else UNKNOWN,
        offload_optimizer=bool(parallel.get("offload_optimizer")),
        offload_parameters=bool(parallel.get("offload_parameters")),
    )
    if parallel.get("world") in (None, layout.world_size):
        return layout
    return replace(layout, processes=parallel.setting("world"), nodes=Setting("nodes", 1, Origin("default")))


def _unmodelled(built: Built, task: Task) -> str:
    """Why the job's memory cannot be predicted, if so."""
    model, kind = built["model"], built["adapter"].get("kind")
    name, *bases = model.get("classes") or [""]
    if name and "PreTrainedModel" not in bases:
        return Text("{name} is no transformers model, so its layers are not known", name=name)
    if name and not model.get("causal") and task != "reward":
        return Text("dryfit predicts memory for causal language models")
    if model.get("library"):  # which a rehearsal replaced
        return Text("dryfit cannot estimate memory with {feature}", feature=model.get("library"))
    if kind not in (None, "LORA"):
        return Text("{kind} adapters are not modelled", kind=kind)
    if (model.get("others") or 0) > bool(built["trainer"].get("reference_model") or model.get("teacher")):
        return Text("the job runs a second model, whose memory is not modelled")
    return ""
