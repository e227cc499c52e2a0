"""Compares the names of a model's stored tensors with those that its architecture loads."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from dryfit.core.edits import RenameTensors, SetModelKey
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, doubted
from dryfit.core.setting import Setting
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.files import line_of
from dryfit.readers.model.architecture import Architecture
from dryfit.readers.model.checkpoint import StoredTensor
from dryfit.readers.model.model import Model
from dryfit.readers.model.names import VALUE_HEAD, difference, unwrapped
from dryfit.rules.model.files import empty_tensors
from dryfit.rules.model.weights import LAYER, bare, depth_of

NAME = Text("whether the loader finds each tensor by its name")

_OF_ADAPTER = re.compile(r"\.lora_(embedding_)?[AB]\b")
_ADAPTER_LEVEL = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")
# Buffers that older releases saved, and what loaders pass over on purpose.
_IGNORED = re.compile(
    r"rotary_emb\.|\.(attn|attention)\.((masked_)?bias|causal_mask)$|position_ids$|(^|\.)mtp|scale|zero_point"
    r"|e_score_correction_bias$"
)
_PACKED = re.compile(r"\.(qweight|weight_packed|W_q|codes|trellis|q_weight|_data)$|quant_state")
_SPARSE = re.compile(r"\.experts\.|\.gate\.weight$|\.router\.")
_HEADS = r"ForCausalLM|LMHeadModel|ForConditionalGeneration|Model|For(Sequence|Token)Classification"


def check(context: Context) -> Iterator[Outcome]:
    model, spec = context.model, context.job.model
    if not (model and model.tensors) or spec.library != "transformers" or spec.config or spec.custom:
        return
    if not any(empty_tensors(model.tensors, Evidence.of(spec.source))):  # which is the first thing to fix
        yield from doubted(_check(context, model, model.tensors), spec.source.origin.doubt)


def _check(context: Context, model: Model, tensors: Mapping[str, StoredTensor]) -> Iterator[Outcome]:
    architecture = standard_architecture(model)
    own_code = "auto_map" in model.config
    # A few models, such as Phi-4-multimodal, are built with adapters.
    if not own_code and not any("lora" in key and not key.endswith("_rank") for key in model.config):
        if unmerged := [name for name in tensors if _OF_ADAPTER.search(name)]:
            yield Checked(NAME)
            yield _unmerged(context, tensors, unmerged)
            return
        names = {old: new.replace(".base_layer.", ".") for old, new in _unwrapped(tensors).items()}
    else:
        names = _unwrapped(tensors)
    if architecture and not architecture.tower_parameters:
        names = _without_foreign_prefix(names, architecture)
    yield Checked(NAME)
    if any(old != new for old, new in names.items()):
        yield misnamed(context, context.job.model.source, tensors, names)
    elif architecture:
        yield from _against_architecture(context, model, architecture, tensors)
    else:
        yield from _unexpected(context, tensors, [name for name in tensors if not own_code and _is_wrappers_head(name)])
        if not own_code and _lacks_head(context, model, tensors):
            yield _no_head(context, model, "lm_head.weight", sure=False)


def _unwrapped(tensors: Collection[str]) -> dict[str, str]:
    return unwrapped(tensors, "pretrained_model.", "base_model.model.")


def _is_wrappers_head(name: str) -> bool:
    return name.startswith("v_head.summary.")


def standard_architecture(model: Model) -> Architecture | None:
    """The architecture, if transformers' own class for it loads the model, so that every tensor's name is known."""
    kind = str(model.config.get("model_type")).removesuffix("_text").replace("_", "")
    is_own = re.fullmatch(f"(FSDP)?{re.escape(kind)}(Text)?({_HEADS})", model.class_name.replace("_", ""), re.I)
    return model.architecture if (is_own or not model.class_name) and "auto_map" not in model.config else None


def _without_foreign_prefix(names: dict[str, str], architecture: Architecture) -> dict[str, str]:
    """transformers takes a name with or without the model's own prefix, such as `model.`, and with no other."""
    own = architecture.family.layers.partition(".")[0] + "."
    layers, head = architecture.family.layers.removeprefix(own), architecture.outer["head"].name
    starts = Counter(name.partition(f"{layers}.0.")[0] for name in names.values() if f".{layers}.0." in f".{name}")
    if not starts or starts.keys() & {own, ""}:
        return names
    # Beside a text model's layers there may be a vision tower's.
    embedding = architecture.outer["embedding"].name.removeprefix(own) + ".weight"
    foreign = next((start for start in starts if start + embedding in names.values()), None)
    if foreign is None:
        return names

    def repaired(name: str) -> str:
        if found := re.search(rf"(?<![^.]){re.escape(head)}\.\w+$", name):
            return found[0]
        return own + name.removeprefix(foreign) if name.startswith(foreign) else name

    return {old: repaired(new) for old, new in names.items()}


def misnamed(
    context: Context, source: Setting[str], tensors: Mapping[str, StoredTensor], names: Mapping[str, str]
) -> Finding:
    """The finding for tensors that load only under these other names."""
    changed = {old: new for old, new in names.items() if old != new}
    old = next((name for name in changed if re.search(r"\.\d+\.", name)), next(iter(changed)))
    extra, lacking = difference(old, changed[old])
    if extra and lacking:
        problem = Text("have `{extra}` where the loader expects `{lacking}`", extra=extra, lacking=lacking)
    else:
        problem = Text("have an extra `{extra}`", extra=extra) if extra else Text("lack `{lacking}`", lacking=lacking)
    explanation = (
        Text("The server refuses to start, or leaves those weights random.")
        if context.job.serving
        else Text("transformers only warns, and gives those weights random values.")
    )
    edits = (RenameTensors(source, tuple(changed.items())),) if len(set(names.values())) == len(names) else ()
    return Finding(
        cause="weights-not-loaded",
        message=Text(
            "the names of {count:,} of the {total:tensor(s)} in {label} {problem}",
            count=len(changed),
            total=len(tensors),
            label=source.value,
            problem=problem,
        ),
        explanation=explanation,
        facts={"count": len(changed), "tensor": old, "expected": changed[old]},
        evidence=(
            Evidence.of(source),
            Evidence(Text("stored as {name}", name=old), tensors[old].file),
            Evidence(Text("loaded as {name}", name=changed[old])),
        ),
        fixes=(Fix(Text("rename the tensors"), edits),),
    )


def _unmerged(context: Context, tensors: Mapping[str, StoredTensor], unmerged: list[str]) -> Finding:
    is_whole = any(_ADAPTER_LEVEL.search(name) for name in tensors) or len(unmerged) < len(tensors) / 2
    return Finding(
        cause="weights-not-loaded",
        message=Text(
            "the model was saved with its adapter unmerged: {count:,} of its {total:tensor(s)} are LoRA matrices",
            count=len(unmerged),
            total=len(tensors),
        ),
        explanation=Text(
            "transformers only warns. It drops the adapter, and gives random values to each weight under `base_layer`."
        ),
        facts={"count": len(unmerged), "tensor": unmerged[0]},
        evidence=(Evidence.of(context.job.model.source), Evidence(unmerged[0], tensors[unmerged[0]].file)),
        fixes=(
            Fix(Text("merge before saving: `model.merge_and_unload().save_pretrained(FOLDER)`"))
            if is_whole
            else Fix(Text("save the adapter with the PEFT model's own `save_pretrained`")),
        ),
    )


def _against_architecture(
    context: Context, model: Model, architecture: Architecture, tensors: Mapping[str, StoredTensor]
) -> Iterator[Finding]:
    expected = {bare(name): name for name in architecture.tensors()}
    stored = {bare(name): name for name in tensors}
    quantized = "quantization_config" in model.config or "quantization" in model.config
    quantized = quantized or any(map(_PACKED.search, stored))
    # Another rule compares the numbers of layers.
    depth = min(depth_of(tensors) or architecture.layers, architecture.layers)
    release = context.target.environment.version("transformers")
    # From transformers 5, all experts of a layer may be stored in two tensors.
    is_fused = any(".experts.gate_up_proj" in name for name in stored) and not (release and release.major < 5)
    is_fused = is_fused or architecture.family.stacked_experts

    def is_compared(name: str) -> bool:
        layer = LAYER.match(name)
        return not (layer and int(layer[1]) >= depth) and not (is_fused and _SPARSE.search(name))

    modules = {name.rpartition(".")[0] for name in stored}
    modules |= {name.partition(".weight.")[0] for name in stored}
    absent = [
        name
        for name in expected
        if name not in stored and is_compared(name) and not (quantized and name.rpartition(".")[0] in modules)
    ]
    head, embedding = (bare(architecture.outer[role].name) for role in ("head", "embedding"))
    if is_tied(model, architecture) and f"{head}.weight" in stored:
        absent = [name for name in absent if name != f"{embedding}.weight"]  # either of the two may be stored
    missing = [expected[name] for name in absent if not name.startswith(f"{head}.")]
    known = {name.rpartition(".")[0] for name in expected}
    extra = [
        full
        for name, full in stored.items()
        if name not in expected and is_compared(name) and not _IGNORED.search(name)
        if not (quantized and (name.rpartition(".")[0] in known or ".weight." in name))
        if (model.generates and not architecture.tower_parameters) or _is_wrappers_head(name)
    ]
    if missing:
        yield _missing(context, model, tensors, missing, extra)
    elif f"{head}.weight" in absent and _needs_head(context, model) and not is_tied(model, architecture):
        yield _no_head(context, model, f"{head}.weight", sure=bool(model.class_name))
    else:
        yield from _unexpected(context, tensors, extra)


def is_tied(model: Model, architecture: Architecture | None) -> bool:
    """Releases differ in whether the outer or the text config decides."""
    keys = ("tie_word_embeddings", "shared_input_output_embedding")
    said = (config.get(key) for config in (model.config, model.text_config) for key in keys)
    return any(said) or bool(architecture and architecture.tied)


def _needs_head(context: Context, model: Model) -> bool:
    return model.generates and context.job.task not in ("reward", "other")


def _lacks_head(context: Context, model: Model, tensors: Mapping[str, StoredTensor]) -> bool:
    """For any architecture: the config asks for a head of its own, and no second tensor has the vocabulary's size."""
    table = model.embedding
    is_untied = model.config.get("tie_word_embeddings") is False and not is_tied(model, None)
    if not (is_untied and table and table.name in tensors and model.class_name.endswith("ForCausalLM")):
        return False
    others = (
        name
        for name, tensor in tensors.items()
        if name != table.name and (table.rows in tensor.shape or "head" in name)
    )
    return _needs_head(context, model) and not any(others)


def _no_head(context: Context, model: Model, head: str, sure: bool) -> Finding:
    source, key = context.job.model.source, "tie_word_embeddings"
    tying = Fix(
        Text("if the head was trained tied to the embedding, set tie_word_embeddings to true"),
        (SetModelKey(source, "config.json", key, True),),
        Text("the embedding becomes the head, which is right only if the two were trained as one"),
    )
    return Finding(
        cause="weights-not-loaded",
        confidence="certain" if sure else "likely",
        message=Text("{head} is not stored, and the config does not tie it to the embedding", head=head),
        explanation=Text("The head gets random values, so the model writes noise. A server may refuse to start."),
        facts={"count": 1, "tensor": head},
        evidence=(Evidence.of(source), Evidence(f"{key}: false", model.config_file, line_of(model.config_file, key))),
        fixes=(Fix(Text("save the whole model again, and not only its inner `model`")), tying),
    )


def _missing(
    context: Context, model: Model, tensors: Mapping[str, StoredTensor], missing: list[str], extra: list[str]
) -> Finding:
    instead = [Evidence(Text("stored, but not loaded: {name}", name=name), tensors[name].file) for name in extra[:1]]
    return Finding(
        cause="weights-not-loaded",
        message=Text(
            "the weights lack {count:tensor(s)} of a {kind} model, first {name}",
            count=len(missing),
            kind=model.config.get("model_type"),
            name=missing[0],
        ),
        explanation=Text("transformers only warns, and gives those weights random values."),
        facts={"count": len(missing), "tensor": missing[0], "tensors": missing[:5]},
        evidence=(
            Evidence.of(context.job.model.source),
            Evidence(
                f"model_type: {model.config.get('model_type')}",
                model.config_file,
                line_of(model.config_file, "model_type"),
            ),
            *instead,
        ),
        fixes=(
            Fix(Text("save the whole model again, with `save_pretrained`")),
            Fix(Text("use the config.json that was saved with these weights")),
        ),
    )


def _unexpected(context: Context, tensors: Mapping[str, StoredTensor], extra: list[str]) -> Iterator[Finding]:
    job, only_value_head = context.job, all(map(VALUE_HEAD.match, extra))
    if not extra or (only_value_head and job.task not in ("saved", "serve")):  # a trainer may load that itself
        return
    refused = bool(job.serving and job.serving.strict_names)
    drop = RenameTensors(job.model.source, tuple((name, None) for name in extra))
    yield Finding(
        cause="weights-not-loaded",
        severity="error" if refused else "warning",
        confidence="certain" if only_value_head else "likely",
        message=Text(
            "the model has no place for {count:stored tensor(s)}, first {name}", count=len(extra), name=extra[0]
        ),
        explanation=Text('The server stops with "There is no module or parameter named".')
        if refused
        else Text("transformers drops them with a warning, and some servers refuse to start."),
        facts={"count": len(extra), "tensor": extra[0], "tensors": extra[:5]},
        evidence=(Evidence.of(job.model.source), Evidence(extra[0], tensors[extra[0]].file)),
        fixes=(
            Fix(Text("drop the value head, which only training uses"), (drop,))
            if only_value_head
            else Fix(Text("drop them"), (drop,), Text("whatever they learned is lost")),
            Fix(Text("use the config.json that was saved with these weights")),
        ),
    )
