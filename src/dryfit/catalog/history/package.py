"""One package's releases, and what each of them defines."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import msgspec
from packaging.version import Version

from dryfit.catalog.history.outline import Outline, Outlined, message_keys
from dryfit.catalog.history.shard import (
    STUB,
    IndexFile,
    KeyTable,
    ModuleHistory,
    ModuleList,
    StoredRelease,
    lookup_key,
    unpack,
)


@dataclass(frozen=True)
class PublishedRelease:
    version: Version
    date: str  # YYYY-MM-DD
    requires_python: str  # a specifier, or ""
    requires: tuple[str, ...]  # as in its metadata, with markers; those of its extras are left out
    yanked: bool
    numpy: int  # 1: built for NumPy 1, and cannot load under 2. 2: loads under both. 0: not known, or needs none
    pythons: tuple[int, ...]  # N for each Python 3.N that has a Linux wheel; empty if it needs no wheel for each
    _extras: msgspec.Raw = field(repr=False, compare=False)

    @cached_property
    def extras(self) -> tuple[str, ...]:
        """The requirements that have an `extra` marker, without those for developers."""
        return msgspec.msgpack.decode(self._extras, type=tuple[str, ...])


class Era(NamedTuple):
    """Consecutive releases in which a module has one outline."""

    versions: tuple[Version, ...]
    outline: Outline


class MessageSource(NamedTuple):
    module: str
    owner: str  # the definition that raises it
    versions: tuple[Version, ...]
    rank: int  # lower for a match of more words


class History:
    """Each part of the file is read when it is first needed. Lists of releases are oldest first."""

    def __init__(self, package: str, path: Path) -> None:
        self.package = package
        self._shard = msgspec.msgpack.decode(path.read_bytes(), type=IndexFile)
        self._chunks: dict[int, dict[str, msgspec.Raw]] = {}
        self._histories: dict[str, ModuleHistory] = {}
        self._outlines: dict[tuple[str, int], Outline] = {}
        self._definitions: dict[bytes, Outlined] = {}

    @cached_property
    def releases(self) -> tuple[PublishedRelease, ...]:
        return tuple(
            PublishedRelease(
                Version(r.version), r.date, r.requires_python, r.requires, r.yanked, r.numpy, r.pythons, r.extras
            )
            for r in unpack(self._shard.releases, list[StoredRelease])
        )

    @cached_property
    def versions(self) -> tuple[Version, ...]:
        return tuple(release.version for release in self.releases)

    @property
    def newest(self) -> Version:
        return self.versions[-1]

    def release(self, version: Version) -> PublishedRelease | None:
        """A local build, such as 2.6.0+cu124, counts as its release. A development build does not."""
        position = self._position(version)
        return None if position is None else self.releases[position]

    def is_newer(self, version: Version) -> bool:
        """Whether a release is newer than the index."""
        return Version(version.public) > self.newest

    def nearest(self, version: Version) -> Version:
        """The newest known release that is not newer than `version`, or else the oldest."""
        return self.versions[max(bisect_right(self.versions, version) - 1, 0)]

    @property
    def has_outlines(self) -> bool:
        """False for a package of which only the releases and their requirements are known."""
        return bool(self._shard.chunks)

    def modules(self, version: Version | None = None) -> list[str]:
        """The modules of one release, or those that any release had."""
        names = (name for name in self._modules if not name.endswith(STUB))
        if version is None:
            return list(names)
        position = self._position(version)
        return [] if position is None else [name for name in names if self._exists(name, position)]

    def has_module(self, module: str, version: Version) -> bool:
        """Also true of a module that has no outline: a compiled one, a namespace, or one that the index skips."""
        position = self._position(version)
        return position is not None and self._exists(module, position)

    def with_module(self, module: str) -> tuple[Version, ...]:
        return tuple(version for position, version in enumerate(self.versions) if self._exists(module, position))

    def outline(self, module: str, version: Version, stub: bool = False) -> Outline | None:
        """With `stub`, that of the module's .pyi file. Releases with the same outline give the same object."""
        module, position = module + STUB * stub, self._position(version)
        if position is None or not self._exists(module, position):
            return None
        layouts = enumerate(self._history(module).layouts)
        return next((self._outline(module, n) for n, layout in layouts if layout.start <= position < layout.end), None)

    def outlines(self, module: str, stub: bool = False) -> list[Era]:
        module += STUB * stub
        return [
            Era(self.versions[layout.start : layout.end], self._outline(module, number))
            for number, layout in enumerate(self._history(module).layouts)
        ]

    def where(self, module: str, test: Callable[[Outline], object]) -> tuple[Version, ...]:
        """The releases whose outline of the module passes a test."""
        return tuple(version for era in self.outlines(module) if test(era.outline) for version in era.versions)

    def with_name(self, module: str, name: str) -> tuple[Version, ...]:
        """The releases in which the module itself defines, assigns or imports a name, such as `Trainer.log`."""
        owner, _, last = name.rpartition(".")

        def has(outline: Outline) -> bool:
            scope = outline.definitions.get(owner)
            return name in outline.definitions or bool(scope and any(b.name == last for b in scope.bindings))

        return self.where(module, has)

    def with_word(self, word: str, *modules: str) -> tuple[Version, ...]:
        """The releases in which one of the modules has that string: a model type, a config key or a command."""

        def has(outline: Outline) -> bool:
            return any(word in definition.words for definition in outline.definitions.values())

        return tuple(sorted({version for module in modules for version in self.where(module, has)}))

    def definers(self, name: str, version: Version | None = None) -> list[str]:
        """The modules that have a top-level class or function of that name: in one release, or in any."""
        candidates = self._holders([lookup_key(name)])
        if version is None:
            return [module for module in candidates if any(t.name == name for t in self._history(module).tracks)]
        return [m for m in candidates if (outline := self.outline(m, version)) and name in outline.definitions]

    def modules_naming(self, word: str, among: Iterable[str] | None = None) -> Iterator[str]:
        """The modules whose outline has held a word anywhere, also inside a longer one. It unpacks each of them."""
        for module in self.modules() if among is None else among:
            if (stored := self._stored(module)) and word.encode() in bytes(stored):
                yield module

    def raisers(self, message: str, module: str | None = None) -> list[MessageSource]:
        """Where a printed message is raised or asserted, in one module or in any. The longest match is first."""
        ranks = {key: rank for rank, key in reversed(list(enumerate(message_keys(message))))}
        found: dict[tuple[int, str, str], list[Version]] = {}
        for name in [module] if module else self._holders(map(lookup_key, ranks)):
            for era in self.outlines(name):
                for owner, definition in era.outline.definitions.items():
                    for key in {key for _, key in definition.messages if key in ranks}:
                        found.setdefault((ranks[key], name, owner), []).extend(era.versions)
        return [MessageSource(name, owner, tuple(held), rank) for (rank, name, owner), held in sorted(found.items())]

    @cached_property
    def _positions(self) -> dict[Version, int]:
        return {version: position for position, version in enumerate(self.versions)}

    def _position(self, version: Version) -> int | None:
        return self._positions.get(Version(version.public) if version.local else version)

    @cached_property
    def _modules(self) -> dict[str, tuple[int, tuple[int, ...]]]:
        listed: ModuleList = unpack(self._shard.modules, ModuleList)
        return dict(zip(listed.names, zip(listed.chunks, listed.changes, strict=True), strict=True))

    def _exists(self, module: str, position: int) -> bool:
        return module in self._modules and bisect_right(self._modules[module][1], position) % 2 == 1

    def _history(self, module: str) -> ModuleHistory:
        if module not in self._histories:
            stored = self._stored(module)
            if stored is None:
                return ModuleHistory((), ())
            self._histories[module] = msgspec.msgpack.decode(stored, type=ModuleHistory)
        return self._histories[module]

    def _stored(self, module: str) -> msgspec.Raw | None:
        chunk, _ = self._modules.get(module, (-1, ()))
        if chunk < 0:
            return None
        if chunk not in self._chunks:
            self._chunks[chunk] = unpack(self._shard.chunks[chunk], dict[str, msgspec.Raw])
        return self._chunks[chunk][module]

    def _outline(self, module: str, number: int) -> Outline:
        if (module, number) not in self._outlines:
            history = self._history(module)
            self._outlines[module, number] = history.outline(history.layouts[number], self._definitions)
        return self._outlines[module, number]

    @cached_property
    def _lookup(self) -> tuple[list[int], tuple[int, ...], list[str]]:
        table: KeyTable = unpack(self._shard.lookup, KeyTable)
        return list(accumulate(table.steps)), table.modules, list(self._modules)

    def _holders(self, keys: Iterable[int]) -> Iterator[str]:
        """The modules that may have one of the keys. Hashes collide, so the caller confirms each."""
        hashes, modules, names = self._lookup
        found = {n for key in keys for n in modules[bisect_left(hashes, key) : bisect_right(hashes, key)]}
        return (names[number] for number in sorted(found))
