"""Which releases ran: those of the environment or of a list, or else those that the frames fit."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cache, cached_property
from pathlib import Path

from packaging.version import Version

from dryfit.catalog.history import history
from dryfit.catalog.history.package import History
from dryfit.core.decoding import decode
from dryfit.core.text import Text
from dryfit.logs.frames import Frame
from dryfit.logs.reading import Reading
from dryfit.logs.releases.places import LibraryFrame, fitting_releases, locate
from dryfit.readers.environment.packages import Environment, Package, from_interpreter
from dryfit.readers.linking.turns import Turns, find_turns
from dryfit.readers.linking.view import ReleaseView
from dryfit.readers.pins.installed import LAST_RESORT

_NEVER = date.max.toordinal()
_NARROW = 180  # days
_LARGEST_SOURCE = 1 << 21


def day(known: History, version: Version) -> int:
    """When a release was published, or the nearest before it that the index has."""
    release = known.release(version) or known.release(known.nearest(version))
    assert release
    return date.fromisoformat(release.date).toordinal()


def current_on(known: History, when: int) -> Version:
    """The newest release that had been published by a day."""
    published = (each.version for each in reversed(known.releases) if not each.yanked)
    return next((version for version in published if day(known, version) <= when), known.versions[0])


def lifetime(known: History, version: Version) -> tuple[int, int]:
    """The days on which a release was the newest."""
    start = day(known, version)
    later = (day(known, each.version) for each in known.releases if each.version > version and not each.yanked)
    return start, max(min(later, default=_NEVER), start)


class RunningReleases:
    def __init__(self, frames: Sequence[Frame], reading: Reading) -> None:
        self.places = [place for frame in frames if (place := locate(frame))]
        given = reading.environment or _on_this_machine(frames)
        self.stated, self.is_from_log = given or _listed_in(reading), given is None
        self.fitting = cache(self._fitting)
        self._narrowed: dict[str, tuple[Version, ...]] = {}  # by what failed
        self._assumed: dict[str, Version] = {}

    @cached_property
    def packages(self) -> list[str]:
        """Those of the frames, innermost first."""
        return list(dict.fromkeys(place.package for place in reversed(self.places)))

    def place_of(self, frame: Frame | None) -> LibraryFrame | None:
        return next((place for place in self.places if place.frame is frame), None)

    def _fitting(self, package: str) -> tuple[tuple[Version, ...], bool]:
        places = [place for place in self.places if place.package == package]
        return fitting_releases(places) if places else ((), False)

    def is_stated(self, package: str) -> bool:
        return self.stated.version(package) is not None

    def is_published(self, known: History) -> bool:
        """Whether the stated release is one that the index has, and not an older, newer or development one."""
        stated = self.stated.version(known.package)
        return bool(stated and known.release(stated))

    def is_known(self, package: str) -> bool:
        """Whether the release is stated, or follows from the line numbers."""
        return self.is_stated(package) or self.fitting(package)[1]

    def is_narrow(self, package: str) -> bool:
        """Whether the release is stated, or the line numbers leave only some months of releases."""
        fitting, is_exact = ((), False) if self.is_stated(package) else self.fitting(package)
        known = history(package)
        is_near = known and is_exact and fitting and day(known, fitting[-1]) - day(known, fitting[0]) <= _NARROW
        return self.is_stated(package) or bool(is_near)

    def version(self, known: History) -> Version:
        """A release of the index that stands for the one that ran. It is a guess unless `is_known`."""
        package = known.package
        if stated := self.stated.version(package):
            # A development build is nearer to the release that it leads to.
            release = Version(stated.base_version)
            return release if known.release(release) else known.nearest(release)
        if package not in self._assumed:
            fitting, is_exact = self.fitting(package)
            when = _NEVER if is_exact else self.era(package) or _NEVER
            usual = current_on(known, when)
            before = [version for version in fitting if version <= usual]
            self._assumed[package] = before[-1] if before else fitting[0] if fitting else usual
        return self._assumed[package]

    def settle(
        self, known: History, fails: Callable[[Version], bool], search: Callable[..., Turns] = find_turns
    ) -> Version | None:
        """The release that ran, given that it `fails`. None if it is known and does not fail, or if none does."""
        version = self.version(known)
        if fails(version):
            return version
        if self.is_stated(known.package):
            return None
        fitting, is_exact = self.fitting(known.package)
        if is_exact:
            found = next(filter(fails, reversed(fitting)), None)
        else:
            turns = search(known, version, fails)
            sides = filter(None, (turns.earlier, turns.later))
            found = min(sides, key=lambda side: abs(day(known, side) - day(known, version)), default=None)
        if found:
            self._assumed[known.package] = found
        return found

    def narrow(self, turns: Turns) -> None:
        """Leave out the releases in which the job would not have failed."""
        package, first, last = turns.known.package, turns.earlier, turns.later
        fitting = () if self.is_stated(package) else self.fitting(package)[0]
        if between := [each for each in fitting if not (first and each <= first) and not (last and each >= last)]:
            self._narrowed[package] = tuple(between)

    def describe(self, package: str) -> str:
        """Such as `peft 0.14.0`, `peft 0.14.0 to 0.15.2`, or `peft` where the release is not known."""
        if stated := self.stated.version(package):
            return f"{package} {stated}"
        return self.span(package)

    def named(self, package: str) -> str:
        """Like `describe`, for use in a sentence."""
        described = self.describe(package)
        return Text("the installed {package}", package=package) if described == package else described

    def span(self, package: str) -> str:
        """The releases that the frames fit."""
        fitting, is_exact = self.fitting(package)
        fitting = self._narrowed.get(package, fitting)
        if not is_exact or len(fitting) < 2:
            return f"{package} {fitting[0]}" if is_exact and fitting else package
        return Text("{package} {first} to {last}", package=package, first=fitting[0], last=fitting[-1])

    def era(self, package: str) -> int | None:
        """The day, nearest to a package's release, on which most of the other libraries were the newest releases."""
        spans = [span for name, span in self._lifetimes.items() if name != package]
        if not spans:
            return None
        _, start = max((sum(first <= start <= last for first, last in spans), start) for start, _ in spans)
        end = min(last for first, last in spans if first <= start <= last)
        return min(max(start, self._lifetimes.get(package, (start,))[0]), end)

    @cached_property
    def _lifetimes(self) -> dict[str, tuple[int, int]]:
        spans = {}
        for package in {*self.stated.packages, *self.packages} - {LAST_RESORT}:
            if (known := history(package)) and known.has_outlines and self.is_known(package):
                versions = (self.version(known),) if self.is_stated(package) else self.fitting(package)[0]
                if versions:
                    spans[package] = day(known, versions[0]), lifetime(known, versions[-1])[1]
        return spans

    def days_apart(self, package: str) -> int:
        """How far a release is from the other libraries' day. It is negative for one that is older."""
        era = self.era(package)
        if era is None or package not in self._lifetimes:
            return 0
        first, last = self._lifetimes[package]
        return max(first - era, 0) + min(last - era, 0)

    def environment(self, packages: Iterable[str]) -> Environment:
        """The stated packages, with the assumed releases of those among `packages` that it does not name."""
        absent = (history(name) for name in packages if not self.is_stated(name))
        more = {known.package: Package(known.package, self.version(known)) for known in absent if known}
        return replace(self.stated, listed={**self.stated.listed, **more}) if more else self.stated

    def view(self, packages: Iterable[str], **swapped: Version) -> ReleaseView:
        """A view that reads these packages from the index."""
        releases = {known.package: self.version(known) for name in packages if (known := history(name))}
        return ReleaseView(Environment(), {**releases, **swapped})


def _listed_in(reading: Reading) -> Environment:
    listed = {
        name: Package(name, found.value, Path(found.origin.file or "-"), found.origin.line or 1)
        for name, found in reading.mentions.versions.items()
    }
    python = listed.pop("python", None)
    return Environment(python=python.version if python else None, listed=listed)


def _on_this_machine(frames: Sequence[Frame]) -> Environment | None:
    """The environment that the frames' paths lead to, if its files still have the frames' lines."""
    installed = [frame for frame in frames if "/site-packages/" in frame.file and frame.source]
    sites = Counter(frame.file.partition("/site-packages/")[0] for frame in installed if "/torch/" not in frame.file)
    if not sites:
        return None
    python = Path(sites.most_common(1)[0][0]).parent.parent / "bin" / "python"
    is_same = os.path.isfile(python) and all(map(is_on_disk, installed))  # noqa: PTH113 (Path's raises for odd names)
    return from_interpreter(python) if is_same else None


def is_on_disk(frame: Frame) -> bool:
    """Whether the frame's file is on this machine, and has the frame's source at its line."""
    with suppress(OSError, ValueError, IndexError):
        path = Path(frame.file)
        if frame.line and frame.source and path.is_file() and path.stat().st_size < _LARGEST_SOURCE:
            return decode(path.read_bytes()).split("\n")[frame.line - 1].strip() == frame.source
    return False
