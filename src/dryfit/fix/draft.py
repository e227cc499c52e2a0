"""The corrected job while it is being made, and the folder that it becomes."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from dryfit.errors import UsageError
from dryfit.text import Text

LAUNCH = "launch.sh"
REQUIREMENTS = "requirements.txt"


@dataclass(frozen=True)
class Copy:
    original: Path
    before: str
    text: str


@dataclass(frozen=True)
class Draft:
    script: str
    copies: Mapping[Path, Copy] = field(default_factory=dict)  # edited text files, by their place in the folder
    written: tuple[Path, ...] = ()  # every file and folder that it needs
    requirements: Mapping[str, str] = field(default_factory=dict)  # what must be installed, by package
    changes: tuple[str, ...] = field(default=(), compare=False)


class Folder:
    """Work goes on beside `out`, under a name that only adds `suffix`, so publishing is one rename."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.suffix = f".partial-{secrets.token_hex(4)}"
        self.path = out.with_name(out.name + self.suffix)

    def final(self, text: str) -> str:
        return text.replace(self.suffix, "")

    def holds(self, path: Path) -> bool:
        return self.path in path.parents

    def place(self, name: str, within: str = "") -> Path:
        """A free path for a file of this name. Where the name is taken, the file gets a numbered folder."""
        parent = self.path / within
        folders = (parent / str(number) if number > 1 else parent for number in count(1))
        free = next(f / name for f in folders if not os.path.lexists(f / name) and f / name not in self._reserved)
        free.parent.mkdir(parents=True, exist_ok=True)
        return free

    @property
    def _reserved(self) -> tuple[Path, ...]:
        return self.path / LAUNCH, self.path / REQUIREMENTS

    def write(self, path: Path, text: str) -> None:
        path.unlink(missing_ok=True)  # it may be a link to one of the user's files
        path.write_text(text, "utf-8", "surrogateescape", newline="\n")

    def discard(self, paths: Iterable[Path]) -> None:
        for path in paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def publish(self) -> None:
        if not self.out.exists():
            self.path.rename(self.out)
            return
        # An empty folder that is there already may be someone's current folder, or a mount point.
        for entry in sorted(self.path.iterdir(), key=lambda entry: entry.name == LAUNCH):
            shutil.move(entry, self.out / entry.name)


@contextmanager
def staged(out: Path) -> Iterator[Folder]:
    """Whatever stops the work, nothing half-written stays."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise UsageError(
                Text(f"--out {out} exists and is not an empty folder", f"--out {out} 已存在且不是空文件夹")
            )
        folder = Folder(out)
        folder.path.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder.path, ignore_errors=True)
    except OSError as error:
        raise UsageError(Text(f"cannot write {out}: {error}", f"无法写入 {out}：{error}")) from error
