"""What ms-swift knows of a model by its name or type: above all, its template."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dryfit.artifacts.environment import Environment

_TEMPLATE = re.compile(r"TemplateType\.(\w+)")

# Without the source. The first match wins; None leaves it to the tokenizer's chat template.
_BY_NAME = (
    (r"vl|omni|audio|vision|math|qwen3.coder|distill|embedding|reranker|guard|qwen3[._-][5-9](?![\d.]*b)", None),
    (r"qwen3.*thinking", "qwen3_thinking"),
    (r"qwen3.*(instruct|nothinking)", "qwen3_nothinking"),
    (r"qwen3", "qwen3"),
    (r"qwen2[._]5", "qwen2_5"),
    (r"qwen", "qwen"),
    (r"llama-?3[._][123]", "llama3_2"),
    (r"llama-?3", "llama3"),
)


@dataclass(frozen=True)
class Registration:
    """One `register_model` call. There are hundreds, so they are searched as text instead of being parsed."""

    model_type: str
    multimodal: bool
    text: str

    def template(self, name: str) -> str | None:
        """A group of models may have its own; the type's is written last."""
        group = next((part for part in self.text.split("ModelGroup(") if _lists(part, name)), "")
        found = _TEMPLATE.findall(group)[:1] or _TEMPLATE.findall(self.text)[-1:]
        return found[0] if found else None


def _lists(text: str, name: str) -> bool:
    return f"/{name.lower()}'" in text.lower()


def short_name(model: str) -> str:
    """`Qwen2.5-7B` of a hub id, a folder, or a snapshot in either hub's cache."""
    path = model.replace("\\", "/").rstrip("/")
    cached = re.search(r"/models--.+?--(.+?)/snapshots/", path)
    return cached[1] if cached else path.rsplit("/", 1)[-1].replace("___", ".")


def registered(model: str, model_type: str | None, environment: Environment) -> Registration | None:
    package = environment.source("swift.model.models") or environment.source("swift.llm.model.model")
    entries = _registrations(package.parent) if package else ()
    if model_type:
        return next((entry for entry in entries if entry.model_type == model_type), None)
    return next((entry for entry in entries if _lists(entry.text, short_name(model))), None)


def guess_template(model: str, model_type: str | None) -> str | None:
    for text in (short_name(model).lower(), model_type or ""):
        for pattern, template in _BY_NAME:
            if re.search(pattern, text):
                return template
    return None


@cache
def _registrations(folder: Path) -> tuple[Registration, ...]:
    calls = (text for path in folder.glob("*.py") for text in path.read_text("utf-8").split("\nregister_model(")[1:])
    found = ((re.search(r"(\w*)ModelType\.(\w+)", call), call) for call in calls)
    return tuple(Registration(kind[2], kind[1] == "MLLM", call) for kind, call in found if kind)


def known_names(kind: str, environment: Environment) -> frozenset[str]:
    """The installed release's names for `kind`, "model" or "template". Empty without its source."""
    path = environment.source(f"swift.{kind}.constant") or environment.source(f"swift.llm.{kind}.constant")
    return frozenset(re.findall(r"^\s+\w+ = '([^']+)'", path.read_text("utf-8"), re.MULTILINE) if path else ())


def registers_dataset(name: str, environment: Environment) -> bool:
    package = environment.source("swift.dataset") or environment.source("swift.llm.dataset")
    paths = [*package.parent.glob("data/*.json"), *package.parent.glob("dataset/*.py")] if package else []
    return any(re.search(rf"/{re.escape(name)}['\"]", path.read_text("utf-8")) for path in paths)
