"""Facts about model types, tokenizer classes and prompts, in the TOML files beside this one."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any, Literal

from dryfit.catalog.causes import read_toml

Facts = Literal["encoders", "families", "gguf", "headings", "model_types", "tokenizers", "towers"]


@cache
def model_facts(name: Facts) -> dict[str, Any]:
    return read_toml(Path(__file__).with_name(f"{name}.toml"))


def gguf_layout(architecture: str) -> list[str]:
    """The words on an architecture's line of gguf_layouts.txt. Empty if it has no line."""
    lines = Path(__file__).with_name("gguf_layouts.txt").read_text("utf-8").splitlines()[1:]
    return next((line.split()[1:] for line in lines if line.partition(" ")[0] == architecture), [])
