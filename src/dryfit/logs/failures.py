"""Events to failures: the same event on many ranks is one failure, read against the catalogue's signatures."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from dryfit.causes import CATALOGUE
from dryfit.causes.signature import Role, Signature, flatten
from dryfit.logs.events import Event
from dryfit.logs.frames import Frame, innermost, spell
from dryfit.logs.reading import Reading

_PARTICULARS = re.compile(r"0x[0-9a-f]+|\d+")
_EXIT_CODE = re.compile(r"(?:code|signal)\W{1,4}\d+", re.IGNORECASE)
_SHRUGGED_OFF = re.compile(
    r"(?i)\b(?:retrying|will retry|falling back|fall(?:s)? ?back to|skipping|ignoring|ignored)\b"
)
_DEVICE_ERROR = re.compile(
    r"(?i)(?:CUDA|HIP|NPU|cuDNN)[ _]?(?:driver |function )?error|CUBLAS_STATUS|device-side assert"
)
_ROLES: tuple[Role, ...] = ("harmless", "cause", "lasting", "warning", "disguise", "echo")
_NEARBY = 3  # frames that a signature's `at` looks at


@dataclass(frozen=True)
class Match:
    signature: Signature
    facts: dict[str, int | str]


@dataclass(eq=False)
class Failure:
    events: list[Event]  # in the order read
    survived: bool
    after_finish: bool
    frames: list[Frame] = field(default_factory=list)
    match: Match | None = None

    @property
    def event(self) -> Event:
        return self.events[0]

    @cached_property
    def flat(self) -> str:
        return flatten(self.event.message)

    @property
    def role(self) -> Role | None:
        return self.match.signature.role if self.match else None

    @property
    def cause(self) -> str:
        return self.match.signature.cause if self.match else "unknown"

    @property
    def ranks(self) -> list[int]:
        return list(dict.fromkeys(event.rank for event in self.events if event.rank is not None))

    @property
    def ends_process(self) -> bool:
        return any(event.ends_process for event in self.events)

    @property
    def is_warning(self) -> bool:
        """Whether the program itself took it lightly."""
        event = self.event
        lightly = event.at.level == "warning" or (not event.frames and bool(_SHRUGGED_OFF.search(event.headline)))
        return event.aside or (lightly and not self.ends_process)


def find_failures(reading: Reading) -> list[Failure]:
    """Every exception, assert and abort, and every other line that has a signature or is logged as an error."""
    failures = _merge(reading)
    _lend_frames(failures)
    everything = "\n".join(failure.flat for failure in failures).lower()
    present = [s for page in CATALOGUE.values() for s in page.signatures if s.keyword in everything]
    matcher = _Matcher(present, reading.text)
    for failure in failures:
        failure.match = matcher.best(failure)
    return [
        failure
        for failure in failures
        if failure.role != "harmless"
        and (failure.match or failure.event.kind != "line" or failure.event.at.level == "error")
    ]


def _merge(reading: Reading) -> list[Failure]:
    merged: dict[tuple[object, ...], Failure] = {}
    finished = Counter(parsed.log.job for parsed in reading.logs if parsed.progress.finished)
    for parsed in reading.logs:
        finished_in_twin = finished[parsed.log.job] > parsed.progress.finished
        for event in parsed.events:
            survived = parsed.progress.survived(event.last.position, event.rank, event.ends_process)
            survived = survived or (finished_in_twin and not event.ends_process)
            said = event.said
            shape = _PARTICULARS.sub("", said[:300]).strip()
            key = (event.kind, shape, *_EXIT_CODE.findall(said), survived, event.aside, event.at.level == "warning")
            merged.setdefault(key, Failure([], survived, parsed.progress.over_by(event.position))).events.append(event)
    for failure in merged.values():
        failure.frames = max((event.frames for event in failure.events), key=len)
        # A report's title or prose quotes the error before the log shows it.
        if failure.frames and not failure.event.frames and failure.event.rank is None:
            failure.events.sort(key=lambda event: not event.frames)
    return list(merged.values())


def _lend_frames(failures: Sequence[Failure]) -> None:
    """A kernel has no Python stack: it gets that of the call that met its error. So does a paste's cut exception."""
    stacks = [failure for failure in failures if failure.frames and not failure.survived]
    on_device = [failure for failure in stacks if _DEVICE_ERROR.search(failure.event.message)]
    cut = [failure for failure in stacks if failure.event.kind == "stack"]
    for failure in failures:
        if not failure.frames and failure.event.kind != "line":
            lenders = on_device + cut if failure.event.kind in ("assert", "abort") else cut
            failure.frames = lenders[0].frames if lenders else []


class _Matcher:
    def __init__(self, signatures: Sequence[Signature], log: str) -> None:
        self._signatures = signatures
        self._log = log
        self._in_log: dict[str, bool] = {"": True}

    def best(self, failure: Failure) -> Match | None:
        """The strongest signature, with the facts of all that name the same cause."""
        matches = sorted(self._matches(failure), key=_strength)
        if not matches:
            return None
        alike = (match.facts for match in matches if match.signature.cause == matches[-1].signature.cause)
        return Match(matches[-1].signature, {key: value for facts in alike for key, value in facts.items()})

    def _matches(self, failure: Failure) -> Iterator[Match]:
        lower = failure.flat.lower()
        for signature in self._signatures:
            facts = signature.read(failure.flat) if signature.keyword in lower else None
            if facts is not None and self._holds(signature, failure):
                yield Match(signature, facts)

    def _holds(self, signature: Signature, failure: Failure) -> bool:
        message, nearby = failure.event.message, spell(innermost(failure.frames, _NEARBY))
        if signature.role == "harmless" and signature.keyword not in flatten(failure.event.headline).lower():
            return False
        asked = ((signature.reads, message), (signature.at, nearby), (signature.under, spell(failure.frames)))
        if not all(re.search(pattern, text) for pattern, text in asked if pattern):
            return False
        if signature.unless and re.search(signature.unless, f"{message}\n{nearby}"):
            return False
        if signature.near not in self._in_log:
            self._in_log[signature.near] = bool(re.search(signature.near, self._log))
        return self._in_log[signature.near]


def _strength(match: Match) -> tuple[object, ...]:
    """A wrapper's message often quotes the real error, so a named cause beats a disguise, and that an echo."""
    signature = match.signature
    named = signature.cause != "unknown" or signature.role != "echo"
    return -_ROLES.index(signature.role), named, signature.confidence != "possible", signature.specificity
