"""Group events into failures: the same event on many ranks is one failure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from dryfit.catalog.signature import Role
from dryfit.core.causes import Cause
from dryfit.logs.events import Event
from dryfit.logs.frames import Frame
from dryfit.logs.matching import Matcher, SignatureMatch
from dryfit.logs.progress import Progress
from dryfit.logs.quoted import first_try, is_bug_report, possible_errors, quoted_errors, raised_by
from dryfit.logs.reading import ParsedLog, Reading

_NUMBERS = re.compile(r"0x[0-9a-f]+|\d+")
_EXIT_CODE = re.compile(r"(?:code|signal)\W{1,4}\d+", re.IGNORECASE)
_HANDLED = re.compile(
    r"(?i)\b(?:retrying|will retry|falling back|fall(?:s)? ?back to|skip(?:ping)?|ignoring|ignored"
    r"|accepting|proceeding|from scratch)\b"
)
_DEVICE_ERROR = re.compile(
    r"(?i)(?:CUDA|HIP|NPU|cuDNN)[ _]?(?:driver |function )?error|CUBLAS_STATUS|device-side assert"
)


@dataclass(eq=False)
class Failure:
    events: list[Event]  # in the order read
    survived: bool
    after_finish: bool
    before_work: bool = False  # some work followed it, if too little to say that the job survived
    frames: list[Frame] = field(default_factory=list)
    match: SignatureMatch | None = None

    @property
    def event(self) -> Event:
        return self.events[0]

    @property
    def role(self) -> Role | None:
        return self.match.signature.role if self.match else None

    @property
    def cause(self) -> Cause:
        return self.match.signature.cause if self.match else "unknown"

    @property
    def ranks(self) -> list[int]:
        return list(dict.fromkeys(event.rank for event in self.events if event.rank is not None))

    @property
    def ends_process(self) -> bool:
        return any(event.ends_process for event in self.events)

    @property
    def is_warning(self) -> bool:
        """Whether the program treated it as a warning. Retries that never succeed do not count as warnings."""
        event = self.event
        stuck = len(self.events) > 1 and not self.before_work and "retrying" in event.headline.lower()
        handled = not event.frames and not stuck and bool(_HANDLED.search(event.headline))
        is_mild = event.at.level == "warning" or handled
        return event.aside or (is_mild and not self.ends_process)


def find_failures(reading: Reading) -> list[Failure]:
    """Every exception, assert and abort, and every other line that has a signature or is logged as an error."""
    failures = _matched(_merge(reading), reading)
    if failures and all(failure.event.kind == "stack" for failure in failures):
        raised = filter(None, (raised_by(failure.event) for failure in failures))
        return _matched([Failure([event], False, False, frames=event.frames) for event in raised], reading) or failures
    return failures or _quoted(reading)


def _quoted(reading: Reading) -> list[Failure]:
    """Healthy jobs print such words too, so they count only in a bug report, or in a text that shows nothing else."""
    has_trained = any(parsed.progress.advanced for parsed in reading.logs)
    if any(parsed.progress.seen for parsed in reading.logs) and not is_bug_report(reading.text, has_trained):
        return []
    events = [event for parsed in reading.logs for event in _events(parsed) if not _survived(event, parsed.progress)]
    if quoted := quoted_errors(events, reading.text):
        return _matched([Failure([event], False, False) for event in quoted], reading)
    guessed = _matched([Failure([event], False, False) for event in possible_errors(events, reading.text)], reading)
    return [failure for failure in guessed if failure.match] or guessed[:1]


def _events(parsed: ParsedLog) -> Sequence[Event]:
    return parsed.events if parsed.progress.seen else first_try(parsed.events)


def _matched(failures: list[Failure], reading: Reading) -> list[Failure]:
    _fill_missing_frames(failures)
    matcher = Matcher((failure.event.flat for failure in failures), reading.text)
    for failure in failures:
        failure.match = matcher.best(failure.event, failure.frames)
    return [
        failure
        for failure in failures
        if failure.role != "harmless"
        and (failure.match or failure.event.kind != "line" or failure.event.at.level == "error")
    ]


def _merge(reading: Reading) -> list[Failure]:
    merged: dict[tuple[object, ...], Failure] = {}
    finished = Counter(parsed.log.job for parsed in reading.logs if parsed.progress.finished)
    a_rank_finished = any(parsed.log.rank is not None and parsed.progress.finished for parsed in reading.logs)
    for parsed in reading.logs:
        # Often only rank 0 says that the job finished, and only on standard output.
        elsewhere = finished[parsed.log.job] > parsed.progress.finished
        elsewhere = elsewhere or (a_rank_finished and parsed.log.rank is not None and not parsed.progress.finished)
        for event in _events(parsed):
            survived = _survived(event, parsed.progress) or (elsewhere and not event.ends_process)
            said = event.said
            shape = _NUMBERS.sub("", said[:300]).strip()
            key = (event.kind, shape, *_EXIT_CODE.findall(said), survived, event.aside, event.at.level == "warning")
            failure = merged.setdefault(key, Failure([], survived, parsed.progress.over_by(event.position)))
            failure.events.append(event)
            failure.before_work = parsed.progress.worked_after(event.position)
    for failure in merged.values():
        failure.frames = max((event.frames for event in failure.events), key=len)
        # A report's title or prose quotes the error before the log shows it.
        if failure.frames and not failure.event.frames and failure.event.rank is None:
            failure.events.sort(key=lambda event: not event.frames)
    return list(merged.values())


def _survived(event: Event, progress: Progress) -> bool:
    position, final = event.last.position, event.ends_process
    if progress.survived(position, event.rank, final):
        return True
    if final:  # a handler at a script's top level logs the same frames that a crash prints
        return event.last.logged and progress.finished_after(position)
    return progress.closed_after(position)


def _fill_missing_frames(failures: Sequence[Failure]) -> None:
    """Give an assert, an abort or an exception without frames those of the traceback that belongs to it."""
    stacks = [failure for failure in failures if failure.frames and not failure.survived]
    on_device = [failure for failure in stacks if _DEVICE_ERROR.search(failure.event.message)]
    cut = [failure for failure in stacks if failure.event.kind == "stack"]
    for failure in failures:
        if not failure.frames and failure.event.kind != "line":
            sources = on_device + cut if failure.event.kind in ("assert", "abort") else cut
            failure.frames = sources[0].frames if sources else []
