"""`Job` and its parts. A framework fills in what it knows; `UNKNOWN` makes the rules that need a value skip."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from dryfit.core.command import Command
from dryfit.core.edits import Edit, SetOption
from dryfit.core.encoding import Encoder
from dryfit.core.modelling.kernels import Kernel, Liger
from dryfit.core.setting import UNKNOWN, Origin, Setting

if TYPE_CHECKING:
    from packaging.version import Version

    from dryfit.core.modelling.custom import CustomModel
    from dryfit.core.resume import Resume
    from dryfit.core.rollout import Rollout
    from dryfit.core.serving import Serving
    from dryfit.core.stages import Export

# "preference" trains on pairs (DPO, CPO, ORPO, SimPO); "online" generates while it trains (GRPO, PPO).
# "saved" is a saved model that is checked by itself; "export" merges, quantizes or converts one.
Task = Literal[
    "pretrain", "sft", "preference", "kto", "reward", "online", "generate", "saved", "export", "serve", "other"
]
Saving = Literal["checkpointing", "fused-loss", "half-weights", "fused-attention", "lora", "4-bit", "sharding"]
TO_TOKENIZER: Setting[int] = Setting("resized_rows", None)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    source: Setting[str] = UNKNOWN  # a folder, a weight file or a hub id
    config: Mapping[str, object] | None = None  # where the command gives the dimensions, not a config.json
    overrides: Mapping[str, object] | None = None  # values that the command gives for keys of the config.json
    own_types: frozenset[str] = frozenset()  # the model types that the framework knows without transformers
    custom: CustomModel | None = None  # where the framework implements the model itself
    library: Literal["transformers", "paddle", "gguf"] = "transformers"  # whose conventions its checkpoint follows
    revision: str | None = None
    hub: str | None = "huggingface"  # or "modelscope", or the hub of a manifest; None: it takes paths only
    tokenizer: Setting[str] = UNKNOWN  # where it is not the model's own
    adapters: tuple[Setting[str], ...] = ()  # trained adapters that are loaded on top
    dtype: Setting[str] = UNKNOWN  # as loaded: "float32", "bfloat16", "float16", or "auto" (the config's)
    quantization_bits: Setting[int] = UNKNOWN
    double_quantization: bool = False
    dequantizes: bool = False  # it loads an MXFP4 checkpoint in 16 bits
    upcast: Literal["none", "norms", "all"] = "none"  # which unquantized weights k-bit preparation makes float32
    attention: Setting[str] = UNKNOWN  # "eager", "sdpa", "flash_attention_2", "flash_attention_3"
    device_map: Setting[object] = UNKNOWN
    remote_code: Setting[bool] = UNKNOWN
    rope_scaling: Setting[object] = UNKNOWN
    added_tokens: Setting[tuple[str, ...]] = UNKNOWN  # that the job adds to the tokenizer
    resizes_embedding: bool = False  # to the tokenizer's size, or to `resized_rows`
    resized_rows: Setting[int] = TO_TOKENIZER
    resize_multiple: int = 1  # that size is rounded up to a multiple of this
    pad_token: Setting[str] = UNKNOWN  # that the job gives the tokenizer
    replaced_template: str | None = None  # the model's own chat template, where the job gave its tokenizer another
    pads_with_eos: bool = True  # where the tokenizer has no pad token

    @property
    def spreads(self) -> bool:
        """Whether its device map may spread it over several GPUs."""
        value = self.device_map.value
        if isinstance(value, Mapping):
            return len(set(map(str, value.values()))) > 1
        return value in ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: Setting[int] = UNKNOWN
    dropout: Setting[float] = UNKNOWN
    targets: Setting[tuple[str, ...] | str] = UNKNOWN  # as PEFT takes them: names, "all-linear" or a pattern
    modules_to_save: Setting[tuple[str, ...]] = UNKNOWN
    dora: Setting[bool] = UNKNOWN
    dtype: str = "float32"


@dataclass(frozen=True, kw_only=True)
class Load:
    """A call of `datasets.load_dataset` on local files, which builds all its splits."""

    folder: Path | None = None  # whose file names make the splits
    card: Path | None = None  # the README.md that the call would read
    files: tuple[tuple[str, tuple[Path, ...]], ...] = ()  # or each split with its files, as the job lists them
    loader: str | None = None  # "json"; None: the files' extensions decide
    builds: bool = True  # False if it streams, or is given options that change how files are read
    takes_all: bool = False  # it returns every split, and so refuses an empty one


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """One dataset. `files` is empty for a hub id or a path that does not exist."""

    source: Setting[str]
    files: tuple[Path, ...] = ()
    hub_id: str | None = None
    subset: str | None = None
    split: str | None = None
    role: Literal["train", "eval", "prompts"] = "train"
    format: Literal["jsonl", "json", "parquet", "csv", "text", "arrow"] | None = None  # None: by extension
    reader: Literal["datasets", "json-lines"] = "datasets"  # whose strictness applies to BOMs and blank rows
    load: Load | None = None
    csv_nulls: bool = True  # whether empty cells and `NA` are read as null
    first: int | None = None  # only this many records are used, from the start
    oversampled: bool = False  # the job may draw a record several times on purpose, as a stream does for each epoch
    draws: int | None = None  # the job uses this many records, drawn at random from those in the files
    uncounted: str = ""  # why the job's number of records is not known from the files, if so
    carved: bool = False  # evaluation rows that the framework split off the training data
    sliced: bool = False  # the job uses a part, as in `train[90%:]`, and all of it is read
    temporary: bool = False  # dryfit wrote the files for this one command
    encoder: Encoder | None = None


@dataclass(frozen=True, kw_only=True)
class Sequences:
    max_length: Setting[int] = UNKNOWN  # the encoder's limit; for generation, on the prompt
    new_tokens: Setting[int] = UNKNOWN
    stops_at_limit: bool = False  # generation ends at the model's last position, whatever `new_tokens` says
    packing: Setting[bool] = UNKNOWN
    positions_restart: bool = False  # in a packed row, each record counts its positions from 0
    shares_attention: bool = False  # the job asks for packing in which records attend to each other
    shifted: bool = False  # a row's last token is only a label, and takes no position
    rows_of_a_record: int = 1  # in a batch, apart from the two of a pair
    may_shorten: bool = True  # a lower `max_length` may be offered to save memory
    padding: Literal["longest", "max_length", "none"] = "longest"


@dataclass(frozen=True)
class Teacher:
    """A frozen model that gives its logits for each batch."""

    config: Mapping[str, Any]
    dtype: str
    attention: str | None


@dataclass(frozen=True, kw_only=True)
class Training:
    batch_size: Setting[int] = UNKNOWN  # on each device
    eval_batch_size: Setting[int] = UNKNOWN
    accumulation: Setting[int] = UNKNOWN
    evaluates: bool = False
    mixed_precision: Setting[str] = UNKNOWN  # "bf16", "fp16" or "no"
    upcasts_trained: bool = False  # the weights that are trained become float32, whatever they were loaded as
    frozen: tuple[str, ...] = ()  # without an adapter, the modules that are not trained, by the ends of their names
    freezes_tower: bool = False  # a vision tower is neither trained nor given an adapter
    optimizer: Setting[str] = UNKNOWN  # by transformers' names, such as "adamw_torch"
    checkpointing: Setting[bool] = UNKNOWN
    reentrant: Setting[bool] = UNKNOWN
    find_unused: Setting[bool] = UNKNOWN  # DDP's search for unused parameters; None: on under LoRA only
    loss: Literal["full", "chunked", "fused"] = "full"  # fused with the head. Liger may fuse a full one
    liger: Liger | None = None  # None: it is not used
    kernels: frozenset[Kernel] = frozenset()  # the framework's own
    in_16_bits: bool = False  # it loads and computes in 16 bits, whatever the checkpoint and the job say
    labelled_logits: bool = False  # logits are made only where there are labels
    copies_logits: bool = False  # a preference loss shifts a copy of the logits, and keeps both
    reference_model: bool = False  # a second copy of the weights is held
    splits_batches: bool = False  # a single process takes one batch for each GPU that it sees, as DataParallel does
    teacher: Teacher | None = None  # of a script's own distillation or preference loss
    generations: Setting[int] = UNKNOWN  # for each prompt
    generation_steps: Setting[int] = UNKNOWN  # batches that are generated at once and must hold whole groups
    generation_batch: Setting[int] = UNKNOWN  # the same in rows over all ranks, where the job sets that instead
    eval_generations: Setting[int] = UNKNOWN  # known only where the evaluation batch must hold whole groups
    output_dir: Setting[str] = UNKNOWN
    checkpoints_kept: Setting[int] = UNKNOWN  # 0: nothing is saved
    dataloader_workers: Setting[int] = UNKNOWN
    learning_rate: Setting[float] = UNKNOWN  # at its peak
    scheduler: Setting[str] = UNKNOWN  # by transformers' names, such as "cosine"
    warmup_steps: Setting[int] = UNKNOWN  # where it is above 0, `warmup_ratio` does not count
    warmup_ratio: Setting[float] = UNKNOWN
    epochs: Setting[float] = UNKNOWN
    max_steps: Setting[int] = UNKNOWN  # None: `epochs` decides
    drop_last: Setting[bool] = UNKNOWN  # an epoch's last batch is left out unless it is full
    save_strategy: Setting[str] = UNKNOWN  # "no", "steps", "epoch" or "best"
    save_steps: Setting[float] = UNKNOWN  # below 1, a share of all steps
    save_only_model: Setting[bool] = UNKNOWN  # a checkpoint has no optimizer or scheduler
    saves_result: bool = True  # the trained model is saved once more at the end, beside the checkpoints


@dataclass(frozen=True, kw_only=True)
class Parallel:
    processes: Setting[int] = UNKNOWN  # on each node
    nodes: Setting[int] = UNKNOWN
    port: Setting[int] = UNKNOWN
    on_cpu: bool = False
    engine: Literal["ddp", "fsdp", "fsdp2", "deepspeed"] = "ddp"
    stage: Setting[int] = UNKNOWN  # what is sharded, in ZeRO's numbers, for FSDP too
    shard_size: Setting[int] = UNKNOWN  # the ranks that share one copy, where that is not all of them
    replicas: Setting[int] = UNKNOWN  # or the number of copies, where the job sets that instead
    syncs_each_batch: bool = False  # gradients are reduced after every micro-batch
    offload_optimizer: bool = False
    offload_parameters: bool = False
    deepspeed: Mapping[str, Setting[object]] = field(default_factory=dict)  # its config, by dotted key
    deepspeed_expected: Mapping[str, Setting[object]] = field(default_factory=dict)  # the trainer's values for them
    sequence: Setting[int] = UNKNOWN
    ring_attention: bool = False  # sequence parallelism then needs no divisible head count
    copies_kv_heads: bool = True  # ranks may share a key-value head; otherwise their count must be divisible too
    tensor: Setting[int] = UNKNOWN

    @property
    def world_size(self) -> int | None:
        if self.processes.value is None or self.nodes.value is None:
            return None
        return self.processes.value * self.nodes.value


@dataclass(frozen=True, kw_only=True)
class Job:
    framework: str
    task: Task
    command: Command
    method: Setting[str] = UNKNOWN  # "dpo", "cpo", "grpo"
    options: Mapping[str, Setting[object]] = field(default_factory=dict)  # by the framework's own names
    unknown_options: tuple[str, ...] = ()  # written, but not among the options that the program is known to take
    # The framework's releases that the job may run on, oldest first, where the adapter has narrowed them down.
    releases: tuple[Version, ...] = ()
    home: Origin = field(default_factory=lambda: Origin("flag"))  # where `fix` adds an option that was a default
    packages: tuple[str, ...] = ()  # distributions that it needs, the framework's own first
    model: ModelSpec = field(default_factory=ModelSpec)
    lora: Lora | None = None
    data: tuple[DataSpec, ...] = ()
    has_rows: bool = True  # false for an export, a server or a chat
    sequences: Sequences = field(default_factory=Sequences)
    training: Training = field(default_factory=Training)
    parallel: Parallel = field(default_factory=Parallel)
    serving: Serving | None = None
    resume: Resume | None = None
    rollout: Rollout | None = None
    other_models: tuple[Setting[str], ...] = ()  # that it loads as well: a critic, a reference or a reward model
    feed: Callable[[Any], Any] | None = None  # from the job's `Context` to its `Feed`, where that is not Trainer's
    export: Export | None = None
    savings: Mapping[Saving, tuple[Edit, ...]] = field(default_factory=dict)  # the edits that turn each on
    unmodelled: str = ""  # why its memory cannot be predicted, if so
    doubts: tuple[str, ...] = ()  # why the program may not build this job, such as a branch that may not be taken

    @property
    def to_sdpa(self) -> tuple[Edit, ...]:
        """The edits that choose SDPA. Some frameworks have a switch for each kind of attention, not one option."""
        attention = self.model.attention
        by_name = (SetOption(attention, "sdpa"),) if attention.name == "attn_implementation" else ()
        return self.savings.get("fused-attention", by_name)

    def option(self, name: str) -> Setting[object]:
        """An option by the framework's name, unknown if the job has no such option."""
        return self.options.get(name) or Setting(name, None, known=False)


# The fields of `Job` whose own fields a condition may name, as in "job.parallel.engine".
PARTS_OF_JOB = {"model": ModelSpec, "lora": Lora, "sequences": Sequences, "training": Training, "parallel": Parallel}
