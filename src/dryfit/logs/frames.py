"""Parse stack frames, as Python, IPython, rich and faulthandler print them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dryfit.catalog.manifests import any_of, listed

_LINE = r"(?P<line>\d{1,9})"
_FILE = r"""(?:File ["“]?|^\s*(?=\S{1,300}\.py"))(?P<file>[^",”]{1,300})["”]?"""  # a paste may start mid-line
_PYTHON = rf"{_FILE}, line {_LINE}(?:,? in ?(?P<function>\S*)(?P<source>.*))?"
_IPYTHON = rf"^\s*File (?P<file>.{{1,300}}?):{_LINE}(?:, in (?P<function>[^(\s]+)|\s*$)"
_CELL = rf"^\s*(?P<file>(?:Cell|Input) In ?\[\d+\]),(?: line {_LINE})?(?:,? in (?P<function>[^(]+))?"
_RICH = rf"^[\s│]*(?P<file>[^\s│]{{1,300}}\.py):{_LINE} in(?: (?P<function>[^\s│]+))?"
_COLAB = r"^\s*(?P<file>\S{1,300}\.py|<ipython-input-[\w-]+>|<template>|<timed \w+>) in (?P<function>[^(]+)"
_FORMS = (_PYTHON, _IPYTHON, _CELL, _RICH, _COLAB)  # most logs need only the first compiled
_LIBRARY = re.compile(
    r"(?:site|dist)-packages|dryfit[/_]probe/|/lib(?:64)?/(?:python[\d.]*/|runpy)|^<(?!ipython)|/bin/[\w.-]+$|\.exe/",
    re.I,
)
# Libraries that are often run from a clone, and the code that comes with a model.
_CLONED = re.compile(any_of(listed("log_paths")))
_FORWARDING = re.compile(
    r"torch/(?:nn/modules/module|utils/_contextlib|autograd/grad_mode|_tensor|_ops)\.py|accelerate/hooks\.py"
    r"|paddle/nn/layer/layers\.py|/decorator\.py|deepspeed/utils/nvtx\.py|utils/_device\.py|dryfit[/_]probe/"
)
_NUMBERED = re.compile(r"^[\s│]*(?P<arrow>-+> ?|❱ )?\s*(?P<line>\d{1,9})(?: │|\s|$)")
# Colab and VS Code make paths and line numbers links, which a paste into Markdown keeps.
_LINK = re.compile(r"\[([^\[\]]{1,300})\]\((?:https?|vscode[\w-]*|file):[^\s()]{0,600}\)")


@dataclass
class Frame:
    file: str  # with forward slashes
    line: int | None
    function: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.file} in {self.function}: {self.source}"

    @property
    def is_library(self) -> bool:
        return bool(_LIBRARY.search(self.file))

    @property
    def is_framework(self) -> bool:
        """Whether it is a library's code, installed or in a clone."""
        return self.is_library or bool(_CLONED.search(self.file))

    @property
    def is_foundation(self) -> bool:
        """Whether it is the code of Python itself, or of the array libraries that everything else calls."""
        package = self.installed_in
        return package in ("torch", "numpy") or (self.is_library and not package and not _CLONED.search(self.file))

    @property
    def installed_in(self) -> str:
        """The top-level module of an installed package's frame."""
        return next(reversed(re.findall(r"(?:site|dist)-packages/(\w+)", self.file)), "")

    @property
    def is_top_level(self) -> bool:
        """Whether a traceback that starts here went all the way up. Markdown swallows `<module>`."""
        notebook = re.search(r"^(?:Cell|Input) In|ipython-input|ipykernel_", self.file) is not None
        return notebook or self.function in ("<module>", "", "_run_module_as_main")

    def add_source(self, text: str) -> None:
        """Take the frame's source line. IPython and rich print several numbered lines, and mark the one that ran."""
        text = _unlinked(text)
        numbered = _NUMBERED.match(text)
        if numbered and numbered["arrow"]:
            self.line = self.line or int(numbered["line"])
            self.source = text[numbered.end() :].strip(" │")
        elif not numbered and not self.source and text.strip(" ^~.│"):
            self.source = text.strip(" │")


def read_frame(text: str) -> Frame | None:
    if "File " not in text and " in" not in text and "Cell In" not in text:
        return None
    text = _unlinked(text)
    for form in _FORMS:
        if match := re.search(form, text):
            parts = match.groupdict()
            line = int(parts["line"]) if parts.get("line") else None
            source = (parts.get("source") or "").strip()
            return Frame(parts["file"].replace("\\", "/"), line, (parts["function"] or "").strip(), source)
    return None


def is_listing(text: str) -> bool:
    """Whether this is one of the numbered source lines that IPython and rich print."""
    return text.lstrip().startswith(("│", "╭", "╰")) or bool(_NUMBERED.match(_unlinked(text)))


def _unlinked(text: str) -> str:
    return _LINK.sub(r"\1", text) if "](" in text else text


def innermost(frames: Sequence[Frame], count: int) -> list[Frame]:
    """The last frames, without those that only pass a call on."""
    return [frame for frame in frames if not _FORWARDING.search(frame.file)][-count:]


def spell(frames: Sequence[Frame]) -> str:
    return "\n".join(map(str, frames))
