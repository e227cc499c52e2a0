"""TRL's ModelConfig, and what its own scripts do to the tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from packaging.version import Version

from dryfit.core.edits import Edit, SetOption
from dryfit.core.errors import Unreadable
from dryfit.core.job import Lora, ModelSpec, Saving
from dryfit.core.report import Evidence, Finding, Fix
from dryfit.core.setting import Origin, Setting
from dryfit.core.text import Text
from dryfit.frameworks.shared import trainer
from dryfit.frameworks.shared.memory import changes
from dryfit.frameworks.shared.template_files import TemplateSection
from dryfit.frameworks.shared.trl_trainers.preparation import TokenizerSetup
from dryfit.readers.config.file import read_utf8
from dryfit.readers.environment.packages import Environment
from dryfit.readers.files import open_files
from dryfit.readers.hub.settings import Hub
from dryfit.readers.options import Parsed, children

TEMPLATES = TemplateSection(__file__, "templates", TokenizerSetup)
_LOADING = ("dtype", "torch_dtype", "attn_implementation", "load_in_4bit", "load_in_8bit")
# The release from which a method's script hands those options to the model.
_READS_MODEL_CONFIG: dict[str, Version] = {
    "grpo": Version("0.26"),
    "reward": Version("1.5"),
    "rloo": Version("1.5"),
    "kto": Version("1.8"),
}
# The releases in which a method's script gives ChatML to a tokenizer that has no template.
_ADDS_CHATML = {"sft": (Version("0.17"), Version("0.23")), "kto": (Version("0"), Version("0.22"))}


def read_model(method: str, release: Version, options: Parsed, environment: Environment) -> ModelSpec:
    kwargs = children(options.mapping("model_init_kwargs"))
    if release < _READS_MODEL_CONFIG.get(method, Version("0")):
        unset: dict[str, Setting[object]] = {name: Setting(name, None, Origin("default")) for name in _LOADING}
        loading = Parsed({**unset, **(kwargs if method != "kto" and release >= Version("0.22") else {})})
    else:
        loading = Parsed({**options.settings, **(kwargs if release >= Version("1.14") else {})})
    bits = quantization_bits(loading)
    return ModelSpec(
        source=options.text("model_name_or_path"),
        revision=options.text("model_revision").value,
        dtype=trainer.loaded_dtype(loading.text("dtype", "torch_dtype"), bits, environment),
        quantization_bits=bits,
        double_quantization=bool(loading.boolean("use_bnb_nested_quant").value),
        attention=loading.text("attn_implementation"),
        remote_code=options.boolean("trust_remote_code"),
    )


def ignored_options(method: str, release: Version, options: Parsed, doubt: str) -> Iterator[Finding]:
    written = [setting for name in _LOADING if (setting := options.get(name)).given and setting.value]
    if written and release < (since := _READS_MODEL_CONFIG.get(method, Version("0"))):
        names, newer = ", ".join(setting.name for setting in written), str(since)
        yield Finding(
            cause="unknown-flag",
            severity="warning",
            message=Text(
                "this release's {method} script takes {names}, but loads the model without it",
                method=method,
                names=names,
            ),
            evidence=tuple(map(Evidence.of, written)),
            doubts=(doubt,),
            fixes=(Fix(Text("use TRL {newer} or later", newer=newer)),),
        )


def quantization_bits(options: Parsed) -> Setting[int]:
    four, eight = options.boolean("load_in_4bit"), options.boolean("load_in_8bit")
    return eight.with_value(8) if eight.value else four.with_value(4 if four.value else None)


def read_lora(options: Parsed, release: Version) -> Lora | None:
    if not options.boolean("use_peft").value:
        return None
    names = options.texts("lora_target_modules")
    targets: Setting[tuple[str, ...] | str] = names
    # One name alone becomes a pattern, which PEFT matches against a module's whole path.
    if (
        names.value
        and len(names.value) == 1
        and (release < Version("1.17") or not re.fullmatch(r"[\w.]+", names.value[0]))
    ):
        targets = names.with_value(names.value[0])
    if options.get("lora_target_parameters").value:
        targets = replace(names, value=None, known=False)
    return Lora(
        rank=options.integer("lora_r"),
        dora=options.boolean("use_dora"),
        dropout=options.number("lora_dropout"),
        targets=targets,
        modules_to_save=options.texts("lora_modules_to_save"),
    )


def script_tokenizer(method: str, release: Version, model: ModelSpec, hub: Hub) -> tuple[ModelSpec, TokenizerSetup]:
    first, until = _ADDS_CHATML.get(method, (Version("0"), Version("0")))
    if first <= release < until and _lacks_template(model, hub):
        chatml = TEMPLATES["chatml"]
        added = Setting("chat template", chatml.added, Origin("default"))
        return replace(model, added_tokens=added, resizes_embedding=True), chatml
    return model, TokenizerSetup(
        pad_is_eos=method == "sft" and release < Version("0.15"),
        fallback_template=TEMPLATES["simple"].template if method == "dpo" and release < Version("0.24") else None,
    )


def _lacks_template(model: ModelSpec, hub: Hub) -> bool:
    try:
        files = open_files(model.source.value or "", hub, revision=model.revision)
        config = files.json("tokenizer_config.json")
        return config is not None and not config.get("chat_template") and not files.path("chat_template.jinja")
    except Unreadable:
        return False


def with_template(
    named: Setting[str], model: ModelSpec, setup: TokenizerSetup, hub: Hub
) -> tuple[ModelSpec, TokenizerSetup]:
    """`chat_template_path` names a Jinja file, or a tokenizer whose template and added tokens are copied."""
    from dryfit.readers.tokenizer.tokenizer import open_tokenizer

    path = named.value
    if path is None:
        raise Unreadable(Text("{name} is known only when the job starts", name=named.name))
    if path.endswith((".jinja", ".j2")):
        if not (hub.cwd / path).is_file():
            raise Unreadable(Text("the chat template {path} does not exist", path=path), "chat-template-error")
        return model, replace(setup, template=read_utf8(hub.cwd / path, "chat-template-error"))
    source = open_tokenizer(open_files(path, hub))
    added = tuple(filter(None, map(source.piece, sorted(source.vocabulary.added))))
    return replace(model, resizes_embedding=True), TokenizerSetup(
        template=source.chat_template, eos=source.eos, added=added
    )


def savings(method: str, options: Parsed, release: Version) -> dict[Saving, tuple[Edit, ...]]:
    dtype = options.get("dtype", "torch_dtype")
    found: dict[Saving, tuple[Edit, ...]] = {
        "checkpointing": (SetOption(trainer.checkpointing(options), True),),
        "fused-attention": changes(options, attn_implementation="sdpa"),
        "lora": changes(options, use_peft=True, lora_r=16, lora_target_modules="all-linear"),
        "4-bit": changes(options, load_in_4bit=True),
    }
    if release < Version("0.28") and not options.get("gradient_checkpointing_kwargs").given:
        found["checkpointing"] += changes(options, gradient_checkpointing_kwargs={"use_reentrant": False})
    if release < Version("1.7") and method == "sft":
        found["fused-loss"] = changes(options, use_liger_kernel=True)
    if not options.boolean("fp16").value:
        found["half-weights"] = (SetOption(dtype, "bfloat16"),)
    if release < _READS_MODEL_CONFIG.get(method, Version("0")):
        return {name: edits for name, edits in found.items() if name in ("checkpointing", "lora")}
    return found
