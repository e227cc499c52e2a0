"""Matches LoRA targets with the model's modules, as PEFT does."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dryfit.core.edits import SetOption
from dryfit.core.report import Checked, Confidence, Evidence, Finding, Fix, Outcome, Severity, Skipped, doubted
from dryfit.core.setting import Setting
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.model.architecture import Architecture, targets
from dryfit.readers.model.architecture.families import families
from dryfit.readers.model.model import Model

NAME = Text("LoRA targets")

_HEADS = ("lm_head", "embed_out", "output_layer", "output", "score")
_TOWER = (
    *("out_proj", "fc1", "fc2", "patch_embedding", "position_embedding"),  # SigLIP's
    *("qkv", "proj", "linear_fc1", "linear_fc2", "pos_embed", "0", "2"),  # Qwen's
    *("linear_1", "linear_2", "merging_layer", "patch_conv"),  # LLaVA's and Mistral 3's
)
_TABLE = re.compile(r"embed|wte|wpe")


@dataclass(frozen=True)
class Inventory:
    """A model's modules, by full name."""

    adaptable: list[str]
    others: list[str]  # norms and containers, which PEFT refuses
    projections: tuple[str, ...]  # the short names of the layers' linear modules
    whole: bool  # otherwise transformers may know modules by other names than these


def check(context: Context) -> Iterator[Outcome]:
    lora, model = context.job.lora, context.model
    if lora is None or model is None or context.job.model.config or context.job.model.library != "transformers":
        return
    architecture, doubt = model.architecture, context.job.model.source.origin.doubt
    inventory = _described(architecture, model) if architecture else _stored(model)
    if not lora.targets.known or inventory is None:
        reason = Text("it needs the weight files")
        yield Skipped(NAME, reason if lora.targets.known else Text("the targets are unknown"))
    elif not lora.targets.value:
        yield from doubted(_defaults(context, model, architecture, _Targets(lora.targets, inventory, model)), doubt)
    else:
        yield from doubted(_given(context, architecture, _Targets(lora.targets, inventory, model)), doubt)


def _described(architecture: Architecture, model: Model) -> Inventory:
    modules = list(architecture.modules())
    adaptable = [name for name, module in modules if module.kind != "norm"]
    inner = (module for index in range(architecture.layers) for module in architecture.layer(index).values())
    linear = [m.name for m in inner if m.kind == "linear" and m.copies == 1 and "router" not in m.role]
    # transformers 5 calls every head lm_head, and every block of experts mlp.
    renamed = ["lm_head", *(name.replace("block_sparse_moe", "mlp") for name in adaptable if "block_sparse" in name)]
    if tower := architecture.tower:
        renamed += [*_TOWER, *(m.name for m in tower.body.layer(0).values() if m.kind == "linear")]
    norms = [name for name, module in modules if module.kind == "norm"]
    # Some frameworks replace stacked experts by linear modules.
    whole = not (tower or architecture.family.stacked_experts or "auto_map" in model.config)
    return Inventory(adaptable + renamed, norms + _containers(adaptable), _short(linear), whole)


def _stored(model: Model) -> Inventory | None:
    """List the modules from the weights' names, for an architecture that is not described."""
    suffix = re.compile(r"\.(q?weight|weight_packed)$")
    weights = {suffix.sub("", name): tensor for name, tensor in (model.tensors or {}).items() if suffix.search(name)}
    adaptable = [name for name, tensor in weights.items() if len(tensor.shape) != 1]
    linear = [name for name in adaptable if re.search(r"\.\d+\.", name) and not _TABLE.search(name)]
    return Inventory([*adaptable, *_HEADS], [], _short(linear), whole=False) if linear else None


def _containers(names: list[str]) -> list[str]:
    parents = {name.rpartition(".")[0] for name in names}
    return sorted(
        {".".join(parts[:end]) for parts in (p.split(".") for p in parents if p) for end in range(1, len(parts) + 1)}
    )


def _short(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.rpartition(".")[2] for name in names))


@dataclass(frozen=True)
class _Targets:
    setting: Setting[targets.Targets]
    inventory: Inventory
    model: Model

    def finding(
        self,
        message: Text,
        explanation: Text,
        corrected: tuple[str, ...] | None = None,
        severity: Severity = "error",
        confidence: Confidence = "certain",
    ) -> Finding:
        """`corrected` is the list of targets to offer; by default, every projection."""
        real = self.inventory.projections
        corrected = corrected or real
        names = " ".join(corrected)
        # Where the framework made a pattern of one name, it would do so again.
        value = rf".*\.{names}" if isinstance(self.setting.value, str) and len(corrected) == 1 else corrected
        names = value if isinstance(value, str) else names
        fix = Fix(
            Text("set the targets to {names}", names=names),
            (SetOption(self.setting, value),) if severity == "error" and self.setting.name else (),
            Text("the adapter trains {names}", names=names),
        )
        listed = Text("linear modules: {real}", real=", ".join(real))
        return Finding(
            cause="lora-target-missing",
            severity=severity,
            confidence=confidence,
            message=message,
            explanation=explanation,
            facts={"value": self.setting.value, "modules": list(real)},
            evidence=(Evidence.of(self.setting), Evidence(listed, self.model.config_file)),
            fixes=(fix,),
        )


def _defaults(context: Context, model: Model, architecture: Architecture | None, job: _Targets) -> Iterator[Outcome]:
    kind = model.config.get("model_type")
    installed = targets.installed_defaults(context.target.environment)
    if installed is None and not (architecture and architecture.family.lora_targets):
        yield Skipped(
            NAME,
            Text("PEFT's defaults depend on its version: pass --python"),
        )
        return
    if installed is None:
        return
    yield Checked(NAME)
    # For stacked experts PEFT rewrites the targets first, and then no longer sees that there were none.
    if kind not in installed or (kind == "mixtral" and _stacks_experts(context)):
        yield job.finding(
            Text("the job names no LoRA targets, and PEFT has none for {kind}", kind=kind),
            Text('PEFT stops with "Please specify `target_modules`".'),
        )


def _given(context: Context, architecture: Architecture | None, job: _Targets) -> Iterator[Outcome]:
    wanted, inventory = job.setting.value or (), job.inventory
    written = wanted if isinstance(wanted, str) else ", ".join(wanted)
    if targets.is_all_linear(wanted):  # it fits any model
        return
    try:
        matches = targets.matcher(wanted)
    except re.error as error:
        message = Text("the LoRA target {written} is not a valid regular expression", written=written)
        yield Checked(NAME)
        yield job.finding(message, Text("Python says: {error}.", error=error))
        return
    found = any(map(matches, inventory.adaptable))
    # Loading may put a prefix before the stored names, which only a plain name cannot miss.
    if not found and not inventory.whole and (isinstance(wanted, str) or any("." in name for name in wanted)):
        yield Skipped(NAME, Text("this model's full module names are not known"))
        return
    yield Checked(NAME)
    refused = next(filter(matches, inventory.others), None) if inventory.whole else None
    if refused and not _is_saved(context, refused):
        yield job.finding(
            Text("the LoRA targets match {refused}, which is not a linear layer", refused=refused),
            Text('PEFT stops with "Target module ... is not supported".'),
        )
    elif not found:
        yield _none_found(job, written)
    elif not isinstance(wanted, str):
        yield from _some_found(context, architecture, job, wanted)


def _is_saved(context: Context, name: str) -> bool:
    saved = context.job.lora.modules_to_save.value if context.job.lora else None
    return any(f".{part}." in f".{name}." for part in saved or ())


def _none_found(job: _Targets, written: str) -> Finding:
    pattern = Text("no module's whole name matches the pattern {written}", written=written)
    listed = Text("the model has no module named {written}", written=written)
    return job.finding(
        pattern if isinstance(job.setting.value, str) else listed,
        Text('PEFT stops with "Target modules ... not found".'),
        _intended(re.split(r"[,\s]+", written), job.inventory.projections),
        confidence="certain" if job.inventory.whole else "likely",
    )


def _intended(names: list[str], real: tuple[str, ...]) -> tuple[str, ...] | None:
    """Return the intended names if all of `names` are typos. Another model's module name is not a typo."""
    foreign = set(_short([name for family in families().values() for name in family.names.values()])) - set(real)
    close = [[] if name in foreign else difflib.get_close_matches(name, real, 1, cutoff=0.8) for name in names]
    return tuple(dict.fromkeys(match[0] for match in close)) if all(close) else None


def _some_found(
    context: Context, architecture: Architecture | None, job: _Targets, wanted: tuple[str, ...]
) -> Iterator[Finding]:
    if architecture and architecture.experts and not architecture.family.stacked_experts and _stacks_experts(context):
        pair = set(architecture.family.expert_names[:2])
        if len(named := pair & set(wanted)) == 1:
            (one,), (other,) = named, pair - named
            yield job.finding(
                Text("the LoRA targets name {one} but not {other}", one=one, other=other),
                Text("transformers stacks the two for all experts, so PEFT needs both."),
                (*wanted, other),
            )
            return
    idle = [name for name in wanted if not any(map(targets.matcher((name,)), job.inventory.adaptable))]
    if idle and job.inventory.whole and job.setting.given:
        names = ", ".join(idle)
        yield job.finding(
            Text("the LoRA targets {names} match no module, and are ignored", names=names),
            Text("PEFT says nothing as long as one target matches."),
            severity="warning",
        )


def _stacks_experts(context: Context) -> bool:
    transformers, peft = (context.target.environment.version(name) for name in ("transformers", "peft"))
    return bool(transformers and peft and transformers.major >= 5 and peft.release >= (0, 19))
