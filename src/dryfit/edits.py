"""The changes that an automatic fix is made of. Rules describe them; `dryfit fix` applies them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from dryfit.setting import Setting


@dataclass(frozen=True)
class SetOption:
    """Change a setting where it is written, or add it to the job if it was a default."""

    setting: Setting[object]
    value: object


@dataclass(frozen=True)
class RemoveOption:
    setting: Setting[object]


@dataclass(frozen=True)
class RenameOption:
    setting: Setting[object]
    name: str
    value: object = None  # a new value too, where the new name spells it differently


@dataclass(frozen=True)
class SetEnv:
    name: str
    value: str


@dataclass(frozen=True)
class ReplaceText:
    file: str | None  # None for a command that was pasted or given after `--`
    span: tuple[int, int]
    text: str


@dataclass(frozen=True)
class Require:
    """Other package versions, such as ("trl==0.17.0", "ms-swift==3.4.0"). They are written down, never installed."""

    requirements: tuple[str, ...]


@dataclass(frozen=True)
class Retokenize:
    """Decode the token file that `setting` names with one tokenizer, and encode it with another."""

    setting: Setting[object]
    prefix: Path
    source: Path
    target: Path


@dataclass(frozen=True)
class SetAside:
    """Move the records of `file` that show `cause` to a file of their own."""

    file: Path
    cause: str


Edit = SetOption | RemoveOption | RenameOption | SetEnv | ReplaceText | Require | Retokenize | SetAside
