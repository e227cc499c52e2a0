"""What the dates and the requirements of a report's releases suggest, where nothing shows the fault itself."""

from __future__ import annotations

from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dryfit.catalog.history import history
from dryfit.catalog.history.package import History
from dryfit.core.report import Fix
from dryfit.core.text import Text
from dryfit.logs.reading import Reading
from dryfit.logs.releases.apart import APART
from dryfit.logs.releases.providers import LIBRARIES, required_name
from dryfit.logs.releases.running import RunningReleases, current_on, day, lifetime
from dryfit.readers import pins
from dryfit.readers.pins.solver import Allowed

_OUTDATED = 90  # days


class StatedRelease:
    """A program's release that the report or the environment states."""

    def __init__(self, known: History, stated: Version, reading: Reading) -> None:
        self.known, self.stated, self.running = known, stated, RunningReleases([], reading)
        self.version = self.running.version(known)
        self.name = f"{known.package} {stated}"

    @classmethod
    def of(cls, package: str, reading: Reading) -> StatedRelease | None:
        known, stated = history(package), reading.mentions.by_package.get(package)
        return cls(known, stated, reading) if known and stated and not known.is_newer(stated) else None

    @property
    def age(self) -> str:
        """A sentence on a release that is long outdated."""
        days = day(self.known, self.known.newest) - day(self.known, self.version)
        if days < _OUTDATED:
            return ""
        return Text(
            "{release} is {months:month(s)} or more behind {newest}, the newest release that dryfit knows.",
            release=self.name,
            months=days // 30,
            newest=self.known.newest,
        )

    def unmet_requirements(self) -> Iterator[Fix]:
        """A development build may have the requirements of the release before it or of the one after."""
        if self.stated < self.known.versions[0]:
            return
        around = [self._requirements(version) for version in (self.known.nearest(self.stated), self.version)]
        for package, allowed in around[-1].items():
            ran = self.running.stated.version(package)
            needs = [each.get(package, SpecifierSet()) for each in around]
            if ran and not any(need.contains(ran.base_version) for need in needs):
                for fix in self._pins(package, allowed):
                    summary = Text(
                        "{install}: {release} does not allow {other}",
                        install=fix.summary,
                        release=self.name,
                        other=f"{package} {ran}",
                    )
                    yield Fix(summary, fix.edits)

    def libraries_of_its_time(self) -> Iterator[Fix]:
        """The way back for the library that came out longest after the program, if that was months."""
        until = lifetime(self.known, self.version)[1]
        stated = (history(name) for name in LIBRARIES if self.running.is_stated(name) and name != self.known.package)
        days = {known: day(known, self.running.version(known)) for known in stated if known}
        newest = max(days, key=days.__getitem__, default=None)
        if newest and days[newest] - until >= APART and self.stated >= self.known.versions[0]:
            then = current_on(newest, until)
            for fix in self._pins(newest.package, SpecifierSet(f"<={then}")):
                summary = Text(
                    "take {package} from the time of {release}: {install}",
                    package=newest.package,
                    release=self.name,
                    install=fix.summary,
                )
                yield Fix(summary, fix.edits)

    def _requirements(self, version: Version) -> dict[str, SpecifierSet]:
        release = self.known.release(version)
        lines = (line for line in (release.requires if release else ()) if ";" not in line)
        return {name: Requirement(line).specifier for line in lines if (name := required_name(line)) in LIBRARIES}

    def _pins(self, package: str, allowed: Allowed) -> list[Fix]:
        return list(pins.fixes(self.running.stated, {package: allowed}))[:1]


def patch_after(package: str, version: Version) -> Version | None:
    """The last patch release that soon followed a release. Such releases mostly repair regressions."""
    known = history(package)
    if not (known and known.release(version)):
        return None
    later = (each.version for each in known.releases if each.version > version and not each.yanked)
    patches = (each for each in later if each.release[:2] == version.release[:2])
    return max((each for each in patches if day(known, each) - day(known, version) <= APART // 2), default=None)
