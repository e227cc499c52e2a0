"""The versions and settings that a log or a bug report mentions."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

from dryfit.catalog.log_hints import all_hints
from dryfit.catalog.manifests import any_of, listed, manifests
from dryfit.core.setting import Origin, Setting
from dryfit.logs.excerpts import Excerpt

if TYPE_CHECKING:
    from dryfit.readers.environment.packages import Environment

_ALIASES = {"pytorch": "torch", "hf hub": "huggingface-hub"}
_ALIASES |= {name: m.package for m in manifests() for name in m.spellings if m.package}
_PACKAGE_NAMES = (
    *(*listed("package"), *listed("related_packages"), *_ALIASES, "torch", "python", "bitsandbytes"),
    *("flash-attn", "xtuner", "paddlepaddle-gpu", "paddlepaddle", "tokenizers", "numpy", "triton"),
    *("huggingface-hub", "pyarrow", "fsspec", "pydantic", "safetensors"),
)
_PACKAGES = any_of(_PACKAGE_NAMES).replace(r"\-", "[-_]")
# These patterns are slow to compile, and most short logs need none.
_NUMBER = r"\d{1,4}(?:\.\d{1,8}){1,2}(?:\.?(?:dev|post|rc|a|b)\d{1,12}|\.dev\b)?(?:\+[\w.]{0,40}\w)?"
# `pip freeze`, `pip list`, `pip show`, `transformers-cli env` and prose. A requirement such as `peft>=0.13` is no
# version. The escapes are Chinese for "version is", and the full-width colon.
_VERSION = rf"""(?axi)(?<![\w/.-])(?P<name>{_PACKAGES})
    [`'"*]{{0,2}}(?:[ _.`\n]{{1,3}}version(?:_{{1,2}}|[ ]is)?|[ ]?\u7684?\u7248\u672c[\u4e3a\u662f]?)?
    [`'"*]{{0,2}}(?:[ ]?(?:==?|[:\uff1a])[ ]{{0,40}}|[ ]{{1,60}}
    |(?<=[\u672c\u4e3a\u662f])|-?(?=v?\d+\.\d+\.\d))[`'"(]?v?
    (?P<number>{_NUMBER})"""
# Weaker signs: "version 0.7.1 of peft", and the folder of an egg or of an unpacked release.
_OF_PACKAGE = rf"(?ai)\bversion [`'\"]?v?(?P<number>{_NUMBER})(?:\.0)?[`'\"]? of (?P<name>[\w-]{{2,20}})"
_IN_PATH = (
    rf"(?a)[/\\](?P<name>[A-Za-z_-]{{2,20}})-v?(?P<number>{_NUMBER})(?:-py[\w.-]{{1,40}}\.egg)?[/\\](?!lib|bin|Lib)"
)
_NOT_INSTALLED = re.compile(
    r"(?i)install(?!ed)|requires?|upgrade|downgrade|deprecated|removed|since|will be|(?:Collecting|Downloading|cached) "
    r"|work(?:s|ed) (?:\w+ )?(?:in|on|with) "
)
_NAMES = (
    "sequence_parallel_(?:size|degree)|ulysses_sequence_parallel_size|context_parallel_size|rlhf_type|vocab_size"
    "|max_position_embeddings|n_positions|world_size|nproc_per_node"
) + "".join(f"|{hints.generation.prompt}" for hints in all_hints() if hints.generation)
_SETTING = rf"""(?<![\w-])(?:--)?({_NAMES})['"]?(?:[ ]?[=:,][ ]?|[ ])['"]?(\d{{1,9}}\b|[a-z]{{2,8}}\b)"""
_LONGEST_REPORT = 1 << 16  # characters
_WORDS = {max(name.lower().split("-"), key=len) for name in _PACKAGE_NAMES}
_WORDS |= {re.split(r"\W", name)[0] for name in _NAMES.split("|")}


@dataclass(frozen=True)
class Mentions:
    versions: Mapping[str, Setting[Version]]
    settings: Mapping[str, Setting[str]]

    def number(self, *names: str) -> Setting[int] | None:
        found = (self.settings.get(name) for name in names)
        return next((s.with_value(int(s.value)) for s in found if s and s.value and s.value.isdigit()), None)

    @property
    def by_package(self) -> dict[str, Version | None]:
        return {name: setting.value for name, setting in self.versions.items()}


def read_mentions(excerpts: Sequence[tuple[str | None, Excerpt]]) -> Mentions:
    """Return the first mention of each version and setting. In a thread, later ones are other people's."""
    versions: dict[str, Setting[Version]] = {}
    settings: dict[str, Setting[str]] = {}
    for file, excerpt in excerpts:
        text = excerpt.text
        if not _holds_a_name(text):
            continue
        for match in _version_matches(text):
            name = package_named(match["name"])
            if name and name not in versions and not _is_advice(text, match.start()):
                with suppress(InvalidVersion):
                    versions[name] = Setting(name, Version(match["number"]), _origin(file, excerpt, match))
        for match in re.finditer(_SETTING, text):
            if match[1] not in settings and (match[2].isdigit() or match[1] == "rlhf_type"):
                settings[match[1]] = Setting(match[1], match[2], _origin(file, excerpt, match))
    return Mentions(versions, settings)


def package_named(spelling: str) -> str | None:
    """The package that a report means by a name, if it is one whose version is read."""
    name = spelling.lower().replace("_", "-")
    return _ALIASES.get(name, name) if name in _PACKAGE_NAMES else None


def _version_matches(text: str) -> Iterator[re.Match[str]]:
    yield from re.finditer(_VERSION, text)
    if len(text) < _LONGEST_REPORT:
        yield from re.finditer(_OF_PACKAGE, text) if " of " in text else ()
        yield from re.finditer(_IN_PATH, text)


def _holds_a_name(text: str) -> bool:
    """Whether the text names any package or setting. This is much faster than the patterns."""
    lower = text.lower()
    return any(word in lower for word in _WORDS)


def versions_in(environment: Environment) -> Iterator[tuple[str, Setting[Version]]]:
    """The versions in an environment of the packages that a log might mention."""
    for name, package in environment.packages.items():
        if package.version and re.fullmatch(_PACKAGES, name):
            yield name, Setting(name, package.version, Origin("yaml", *environment.listed_at(name)))


def _is_advice(text: str, at: int) -> bool:
    return bool(_NOT_INSTALLED.search(text[max(at - 60, 0) : at].rpartition("\n")[2]))


def _origin(file: str | None, excerpt: Excerpt, match: re.Match[str]) -> Origin:
    return Origin("yaml", file, excerpt.line + excerpt.text.count("\n", 0, match.start()))
