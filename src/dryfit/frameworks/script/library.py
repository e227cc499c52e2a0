"""Teaches the interpreter the calls of transformers, datasets, PEFT, TRL, Unsloth and vLLM."""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from dryfit.core.setting import Origin
from dryfit.readers.options import Parsed
from dryfit.readers.python.expressions import computed
from dryfit.readers.python.interpreter import Interpreter
from dryfit.readers.python.project import Project
from dryfit.readers.python.source import last_name
from dryfit.readers.python.values import (
    UNREAD,
    External,
    Function,
    Object,
    Scope,
    Value,
    constant,
    plain,
    sequence,
    truth,
)

# By the name of the class or function: the kind of object that it makes, and its leading parameters.
_MAKERS = (
    (
        r"(SFT|DPO|KTO|GRPO|RLOO|Reward|ORPO|CPO|PPO|BCO|GKD|OnlineDPO)Config|.*TrainingArguments",
        "arguments",
        "output_dir",
    ),
    (r"DPOTrainer|KTOTrainer", "trainer", "model ref_model args"),
    (r"GRPOTrainer|RLOOTrainer", "trainer", "model reward_funcs args train_dataset"),
    (r".*Trainer", "trainer", "model args data_collator train_dataset eval_dataset"),
    (r"LoraConfig", "lora", ""),
    (r"BitsAndBytesConfig", "quantization", "load_in_8bit load_in_4bit"),
    (r"Mxfp4Config", "quantization", "modules_to_not_convert dequantize"),
    (r"GenerationConfig|SamplingParams", "dict", ""),
    (r"DataCollatorForCompletionOnlyLM", "collator", "response_template instruction_template"),
    (r"DataCollator.*", "collator", "tokenizer mlm"),
    (r"load_dataset", "dataset", "path name data_dir data_files split"),
    (r"load_from_disk", "dataset", "path"),
    (r"LLM", "model", "model"),
    (r".*ArgumentParser|TrlParser", "parser", ""),
)
_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("float16", "bfloat16", "float32")}
_CASTS = {"half": "float16", "bfloat16": "bfloat16", "float": "float32"}
_SAME_RECORDS = ("shuffle", "with_format", "to_iterable_dataset", "flatten_indices")


class Library(Interpreter):
    """Records the models, tokenizers, datasets and trainers that a script makes."""

    mutable = (*Interpreter.mutable, "tokenizer", "model", "tokenized", "parser")

    def __init__(self, project: Project, options: Parsed) -> None:
        super().__init__(project)
        self.options = options
        self.made: list[Object] = []
        self.parser_files: dict[str, None] = {}  # that make a parser, or add to one
        self.trainings: list[Object] = []  # the calls of `train`

    def every(self, kind: str) -> list[Object]:
        return [made for made in self.made if made.kind == kind]

    def first(self, kind: str) -> Object | None:
        return next(iter(self.every(kind)), None)

    def _make(self, kind: str, maker: str, given: Object, parameters: str = "") -> Object:
        names = {str(index): name for index, name in enumerate(parameters.split())}
        made = Object(kind, maker, origin=given.origin, incomplete=given.incomplete, moment=self.moment)
        for name, value in given.parts.items():
            # A trainer or a generation uses its arguments as they are now, whatever the script does to them later.
            keeps = kind in ("trainer", "generation", "tokenized") and isinstance(value, Object)
            made.parts[names.get(name, name)] = value.changed() if keeps and isinstance(value, Object) else value
        made.places = {names.get(name, name): place for name, place in given.places.items()}
        if kind == "parser":
            self.parser_files[given.origin.file or ""] = None
        self.made.append(made)
        self.branches_when_made[made] = self.branches
        return made

    def attribute(self, owner: Value, name: str) -> Value:
        match owner:
            case External("torch") if name in _DTYPES:
                return constant(_DTYPES[name])
            case Object(kind="tokenizer"):
                return External(f"tokenizer.{name}")
            case Object(kind="tokenized"):
                return owner
            case Object(kind="options" | "arguments"):
                return owner.parts.get(name, UNREAD)
        return super().attribute(owner, name)

    def item(self, owner: Value, key: Value) -> Value:
        match owner:
            case Object(kind="dataset") if "split" not in owner.parts:
                return owner.changed(**{"half" if "halved" in owner.parts else "split": key})
            case Object(kind="record"):
                return Object("column", parts={"name": key})
            case Object(kind="tokenized"):
                return owner
        return super().item(owner, key)

    def merge(self, target: Object, source: Value) -> None:
        if isinstance(source, Object) and source.kind == "tokenized":
            target.parts["inputs"] = source
        else:
            super().merge(target, source)

    def unpack(self, value: Value, index: int) -> Value:
        """Every dataclass that a parser fills is read from the same options."""
        return value if isinstance(value, Object) and value.kind == "options" else super().unpack(value, index)

    def follows(self, call: ast.Call, scope: Scope) -> bool:
        return last_name(call) in ("generate", "train") or super().follows(call, scope)

    def store(self, owner: Value, name: str, value: Value, place: Origin) -> None:
        if isinstance(owner, Object) and owner.kind in ("tokenized", "dataset", "record"):
            owner.incomplete |= not (owner.kind == "tokenized" and name == "labels" and value is owner)
        else:
            super().store(owner, name, value, place)

    def call_object(self, callee: Object, given: Object) -> Value:
        match callee.kind:
            case "tokenizer":
                return self._make("tokenized", callee.maker, given.changed(tokenizer=callee), "text")
            case "model":
                return self.method(callee, "generate", given) if callee.maker == "pipeline" else UNREAD
            case "class" if callee.maker.endswith(("Trainer", "Arguments", "Config", "Parser")):
                given.parts["subclassed"] = constant(True)
                return self.call_external(External(callee.maker), given)
        return super().call_object(callee, given)

    def call_external(self, callee: External, given: Object) -> Value:
        owner = callee.dotted.split(".")[-2:][0]
        if callee.last == "from_pretrained":
            return self._pretrained(owner, given)
        for pattern, kind, parameters in _MAKERS:
            if re.fullmatch(pattern, callee.last):
                return self._make(kind, callee.last, given, parameters)
        if callee.last == "get_last_checkpoint":
            return Object("last checkpoint", parts=given.parts, origin=given.origin)
        if callee.dotted == "len" and given.child("0", "tokenizer"):
            return Object("vocabulary size")
        if callee.last.endswith(("Streamer", "DataLoader")):  # they leave their arguments unchanged
            return UNREAD
        return self._wrapping(callee, owner, given) or super().call_external(callee, given)

    def _pretrained(self, owner: str, given: Object) -> Value:
        if re.fullmatch(r"Fast\w*Model", owner):
            model = self._make("model", owner, given, "model_name max_seq_length dtype load_in_4bit")
            return sequence([model, self._make("tokenizer", owner, Object("call", origin=given.origin))])
        if owner.startswith("PeftModel") and (base := given.child("0", "model") or given.child("model", "model")):
            self.store(base, "adapter", given.setting("1", "model_id"), given.places.get("1", given.origin))
            return base
        kind = (
            "tokenizer"
            if re.search("Tokenizer|Processor", owner)
            else "model"
            if re.search("Model|For[A-Z]", owner)
            else None
        )
        return self._make(kind, owner, given, "pretrained_model_name_or_path") if kind else UNREAD

    def _wrapping(self, callee: External, owner: str, given: Object) -> Value | None:
        """The result of a function that changes and returns its model or trainer. None for any other function."""
        model = given.child("0", "model") or given.child("model", "model")
        match callee.last:
            case "get_peft_model" if model and owner.startswith("Fast"):
                self.store(
                    model, "peft_config", self._make("lora", owner, given, "model r target_modules"), given.origin
                )
            case "get_peft_model" if model:
                self.store(model, "peft_config", given.parts.get("1", given.get("peft_config")), given.origin)
            case "prepare_model_for_kbit_training" | "prepare_model_for_int8_training" if model:
                self.store(model, "prepared", constant(True), given.origin)
            case "for_inference" | "for_training" | "compile" if model:
                pass
            case "get_peft_config" | "get_quantization_config" if options := given.child("0", "options"):
                return _from_model_config(callee.last, options)
            case "train_on_responses_only" if trainer := given.child("0", "trainer") or given.child(
                "trainer", "trainer"
            ):
                trainer.parts["responses"] = self._make(
                    "collator", callee.last, given, "trainer instruction_part response_part"
                )
                return trainer
            case "pipeline" if plain(given.parts.get("0", given.get("task"))).value == "text-generation":
                return (
                    replace(model, maker="pipeline") if model else self._make("model", "pipeline", given, "task model")
                )
            case _:
                return None
        return model

    def method(self, owner: Value, name: str, given: Object) -> Value:
        match owner:
            case Object(kind="parser") if name.startswith("parse_"):
                return self._make("options", "", Object("call", parts=dict(self.options.settings)))
            case Object(kind="parser"):
                self.parser_files[given.origin.file or ""] = None
                return owner if name.endswith("_group") else UNREAD
            case Object(kind="trainer") if name == "train":
                self.trainings.append(replace(given, moment=self.moment))
            case _ if name == "backward":
                self._make("backward", "", given)
            case Object(kind="dataset"):
                return self._dataset(owner, name, given)
            case Object(kind="model"):
                return self._model(owner, name, given)
            case Object(kind="tokenizer"):
                return self._tokenizer(owner, name, given)
            case Object(kind="tokenized") if name in ("to", "cuda", "copy", "clone"):
                return owner
            case Object(kind="tokenized") if name not in ("items", "keys", "values"):
                owner.incomplete = True
            case _ if name == "resize_token_embeddings":  # of a part of a model, or of a wrapper
                for model in self.every("model"):
                    model.parts[name] = Object("call", incomplete=True)
        return super().method(owner, name, given)

    def _dataset(self, dataset: Object, name: str, given: Object) -> Value:
        if name in _SAME_RECORDS:
            return dataset.changed(shuffled=constant(True)) if name == "shuffle" else dataset
        if name == "train_test_split":
            return dataset.changed(halved=constant(True))
        if name == "select" and (first := given.child("0", "range")) and "shuffled" not in dataset.parts:
            return dataset.changed(first=first.get("count"))
        function = given.parts.get("0", given.get("function"))
        if isinstance(function, Function) and _mentions_eos(function):
            dataset = dataset.changed(ends_with_eos=constant(True))
        if name == "map" and "transformed" not in dataset.parts and "tokenized" not in dataset.parts:
            record = Object("record")
            result = self.invoke(function, Object("call", parts={"0": record}))
            is_plain = (
                isinstance(result, Object)
                and result.kind == "tokenized"
                and not (result.incomplete or record.incomplete)
            )
            if is_plain and isinstance(result, Object) and result.child("text", "column"):
                return dataset.changed(tokenized=result)
        changed = dataset.changed(transformed=constant(name))
        changed.places["transformed"] = given.origin
        return changed

    def _model(self, model: Object, name: str, given: Object) -> Value:
        cast = _CASTS.get(name) or (name == "to" and plain(given.parts.get("0", given.get("dtype"))).value)
        if cast in _CASTS.values():
            self.store(model, "cast", constant(cast), replace(given.origin, spelling=f".{name}()", value_span=None))
        elif name == "generate":
            self._make("generation", model.maker, given.changed(model=model), "inputs generation_config")
            return UNREAD
        elif name == "resize_token_embeddings":
            # `if len(tokenizer) > rows:` around it changes nothing. Any other size may or may not be set.
            to_fit = any(given.child(part, "vocabulary size") for part in given.parts)
            is_sure = self.branches <= self.branches_when_made.get(model, 0)
            model.parts[name] = given if is_sure or to_fit else Object("call", incomplete=True)
        elif name in ("add_adapter", "parameters", "named_parameters", "merge_and_unload"):
            self.store(model, name, constant(True), given.origin)
        elif name == "gradient_checkpointing_enable":
            self.store(model, "checkpointing", constant(True), replace(given.origin, value_span=None))
        elif name == "save_pretrained":
            if "merge_and_unload" in model.parts:
                self.store(model, "saved_to", given.setting("0", "save_directory"), given.places.get("0", given.origin))
            return self.escape(given)
        # PEFT turns input gradients on itself if checkpointing is already on.
        before_peft = name == "gradient_checkpointing_enable" and "peft_config" not in model.parts
        if before_peft or name in ("enable_input_require_grads", "get_input_embeddings"):
            model.parts["input_gradients"] = constant(True)
        return model if name in (*_CASTS, "to", "cuda", "cpu", "eval", "train", "merge_and_unload") else UNREAD

    def _tokenizer(self, tokenizer: Object, name: str, given: Object) -> Value:
        if name == "encode":
            return self.call_object(tokenizer, given)
        if name in ("add_tokens", "add_special_tokens"):
            written = given.parts.get("0", next(iter(given.parts.values()), UNREAD))
            named = written.parts if isinstance(written, Object) and written.kind == "dict" else {"new_tokens": written}
            for role, tokens in named.items():
                if role.endswith("_token"):
                    self.store(tokenizer, role, tokens, replace(given.origin, value_span=None))
                earlier = tokenizer.parts.get("added", constant([]))
                added = computed(lambda old, new: old + ([new] if isinstance(new, str) else new), earlier, tokens)
                self.store(tokenizer, "added", added, replace(given.origin, spelling=name, value_span=None))
        return self.escape(given) if name == "save_pretrained" else UNREAD


def _mentions_eos(function: Function) -> bool:
    return any(last_name(node).lower().startswith("eos_token") for node in ast.walk(function.node))


def _from_model_config(function: str, options: Object) -> Value:
    """The result of one of TRL's helpers, which read its ModelConfig."""
    names = ("use_peft",) if function == "get_peft_config" else ("load_in_4bit", "load_in_8bit")
    switches = [truth(options.parts.get(name, UNREAD)) for name in names]
    if not any(switches):
        return UNREAD if None in switches else constant(None)
    if function == "get_peft_config":
        return Object("lora", "ModelConfig", options.parts, options.places)
    return Object(
        "quantization", "", {**options.parts, "bnb_4bit_use_double_quant": options.get("use_bnb_nested_quant")}
    )
