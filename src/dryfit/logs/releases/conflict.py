"""What the release history says about a crash."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dryfit.core.causes import Cause
from dryfit.core.report import Confidence, Fix
from dryfit.logs.frames import Frame
from dryfit.logs.releases.running import RunningReleases
from dryfit.readers.pins.solver import Allowed


@dataclass(frozen=True)
class Crash:
    message: str  # as printed, with the exception's class
    flat: str
    frames: list[Frame]
    cause: Cause  # that the log's signatures give
    running: RunningReleases
    programs: tuple[str, ...] = ()  # the packages that a text without a traceback names, the likeliest first


@dataclass(frozen=True, kw_only=True)
class ReleaseAnswer:
    """Without a `cause`, it only adds to the finding that the signatures gave."""

    cause: Cause | None = "package-version-mismatch"
    confidence: Confidence = "likely"
    message: str = ""
    reasons: tuple[str, ...] = ()
    ways: Mapping[str, Allowed] = field(default_factory=dict)  # it is enough that one package moves into its releases
    advice: tuple[Fix, ...] = ()  # fixes that install nothing, and come before the pins
    last_resorts: tuple[Fix, ...] = ()  # those that come after them
    packages: tuple[str, ...] = ()  # that disagree
    name: str = ""  # what is missing or refused
