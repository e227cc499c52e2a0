"""Reads the values of a saved model or of a server's adapters: NaN, infinity, and an adapter that changes nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from dryfit.core.edits import SetModelKey
from dryfit.core.errors import Unreadable
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, Skipped, unreadable
from dryfit.core.setting import Setting
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.files import line_of
from dryfit.readers.model.adapters import SavedAdapter
from dryfit.readers.model.checkpoint import StoredTensor, read_extents
from dryfit.readers.model.model import Model
from dryfit.readers.model.values import ValueCounts, ends_of, tally
from dryfit.rules.model.adapter_keys import AS_THE_BASE
from dryfit.rules.model.keys import is_tied

NAME = Text("whether the weights are finite")
CHANGES = Text("whether the adapter changes anything")
# Masks and clipping bounds are infinite on purpose.
_MAY_BE_INFINITE = re.compile(r"mask|\.(attn|attention)\.bias$|_(min|max)$")
_NOT_TEXT = re.compile(r"vis(ion|ual)|audio|\.experts\.|projector|merger")


def check(context: Context) -> Iterator[Outcome]:
    job, model = context.job, context.model
    for adapter in context.adapters:
        if adapter.tensors:
            yield from _values(context, adapter.source, adapter.tensors, adapter)
    if model is None or model.gguf or not model.tensors or job.model.library != "transformers":
        return
    if job.task == "saved" and not job.model.adapters:
        yield from _values(context, job.model.source, model.tensors, None)
    yield from _head_not_tied(context, model, model.tensors)


def _values(
    context: Context, source: Setting[str], tensors: Mapping[str, StoredTensor], adapter: SavedAdapter | None
) -> Iterator[Outcome]:
    paths = [Path(file) for file in dict.fromkeys(tensor.file for tensor in tensors.values())]
    if not all(path.is_file() for path in paths):
        yield Skipped(NAME, Text("the weights of {label} are not on this machine", label=source.value))
        return
    try:
        tallies = tally(paths, context.target.progress)
    except Unreadable as error:
        yield unreadable(NAME, error, Evidence.of(source))
        return
    yield Checked(NAME)
    # bitsandbytes may keep its 4-bit codes in a tensor of floats.
    packed = {name.partition(".quant_state")[0] for name in tensors if ".quant_state" in name}
    bad = {
        name: found
        for name, found in tallies.items()
        if name not in packed and (found.nans or (found.infinities and not _MAY_BE_INFINITE.search(name)))
    }
    if bad:
        yield _not_finite(source, tensors, bad)
    elif adapter and adapter.is_lora and adapter.modules:
        yield Checked(CHANGES)
        yield from _zeros(adapter, tallies)


def _not_finite(source: Setting[str], tensors: Mapping[str, StoredTensor], bad: Mapping[str, ValueCounts]) -> Finding:
    nans, infinities = sum(found.nans for found in bad.values()), sum(found.infinities for found in bad.values())
    what = Text("NaN and infinity") if nans and infinities else "NaN" if nans else Text("infinity")
    is_half = not nans and all(tensors[name].dtype == "float16" for name in bad)
    places = (
        Evidence(
            Text(
                "{name}: {count:,} of {total:value(s)}",
                name=name,
                count=found.nans + found.infinities,
                total=found.values,
            ),
            tensors[name].file,
        )
        for name, found in list(bad.items())[:3]
    )
    overflow = Fix(Text("save or merge the model in bfloat16 or float32: float16 ends at 65,504"))
    return Finding(
        cause="weights-not-finite",
        message=Text(
            "{label} holds {what} in {count:,} of its {total:tensor(s)}",
            label=source.value,
            what=what,
            count=len(bad),
            total=len(tensors),
        ),
        explanation=Text("It loads without a warning. Generation then repeats one token, or fails while sampling."),
        facts={
            "count": len(bad),
            "tensor": next(iter(bad)),
            "tensors": list(bad)[:5],
            "nan": nans,
            "infinite": infinities,
        },
        evidence=(Evidence.of(source), *places),
        fixes=(*[overflow] * is_half, Fix(Text("use a checkpoint from before training diverged"))),
    )


def _zeros(adapter: SavedAdapter, tallies: Mapping[str, ValueCounts]) -> Iterator[Finding]:
    """A module adds B × A, and one of the two starts at zero."""
    zero = {
        module: name
        for module, sides in adapter.modules.items()
        for name in sides.values()
        if name in tallies and not tallies[name].nonzero
    }
    if not zero:
        return
    first = next(iter(zero.values()))
    evidence = (
        Evidence.of(adapter.source),
        Evidence(Text("{name}: all zero", name=first), adapter.tensors[first].file),
    )
    facts = {"count": len(zero), "modules": len(adapter.modules), "tensor": first}
    fixes = (Fix(Text("save the adapter after training, from the model that was trained, and check its gradients")),)
    if len(zero) == len(adapter.modules):
        trains_others = bool(adapter.config.get("modules_to_save") or adapter.config.get("trainable_token_indices"))
        yield Finding(
            cause="adapter-ineffective",
            severity="warning" if trains_others else "error",
            message=Text(
                "all {count:LoRA module(s)} of {label} add zero, as before training",
                count=len(zero),
                label=adapter.source.value,
            ),
            explanation=Text("Only the modules that it saves in full can change the answers.")
            if trains_others
            else AS_THE_BASE,
            facts=facts,
            evidence=evidence,
            fixes=fixes,
        )
    elif not all(map(_NOT_TEXT.search, zero)):  # text never reaches a vision tower, nor every expert
        yield Finding(
            cause="adapter-ineffective",
            severity="warning",
            message=Text(
                "{count:,} of the {total:LoRA module(s)} of {label} add zero, as before training",
                count=len(zero),
                total=len(adapter.modules),
                label=adapter.source.value,
            ),
            explanation=Text("No gradient reached them, or only one rank's part of the adapter was saved."),
            facts=facts,
            evidence=evidence,
            fixes=fixes,
        )


def _head_not_tied(context: Context, model: Model, tensors: Mapping[str, StoredTensor]) -> Iterator[Finding]:
    """Merging an adapter that trained the head or the embedding parts the two, and leaves the config as it was."""
    table, head = model.embedding, next((name for name in tensors if name.endswith("lm_head.weight")), None)
    if not (table and head and table.name in tensors and is_tied(model, model.architecture) and model.generates):
        return
    release = context.target.environment.version("transformers")
    is_from_5 = release.major >= 5 if release else str(model.config.get("transformers_version")).startswith("5.")
    if is_from_5 and model.config.get("tie_word_embeddings") is False:  # whatever the text config says
        return
    if tensors[head][:2] != tensors[table.name][:2] or "float" not in tensors[head].dtype:
        return
    try:
        paths = {name: Path(tensors[name].file) for name in (head, table.name)}
        ends = {ends_of(path, read_extents(path)[name]) for name, path in paths.items()}
    except Unreadable:  # such as weights on the hub
        return
    if len(ends) == 1:
        return
    source, key = context.job.model.source, "tie_word_embeddings"
    nested = [name for name in ("text_config",) if isinstance(model.config.get(name), dict)]
    yield Finding(
        cause="weights-not-loaded",
        severity="error" if release and release.major < 5 else "warning",
        message=Text("{head} differs from the embedding, but the config ties the two", head=head),
        explanation=Text(
            "transformers 4 and most servers then use one of them for both, and what the other learned is lost."
        ),
        facts={"count": 1, "tensor": head},
        evidence=(
            Evidence(head, tensors[head].file),
            Evidence(f"{key}: true", model.config_file, line_of(model.config_file, key)),
        ),
        fixes=(
            Fix(
                Text("set {key} to {value} in config.json", key=key, value="false"),
                tuple(SetModelKey(source, "config.json", key, False, within=name) for name in (None, *nested)),
            ),
        ),
    )
