"""Group log lines into events: exceptions with their frames, kernel asserts, aborts, and single lines."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from dryfit.catalog.signature import flatten
from dryfit.logs.excerpts import Excerpt
from dryfit.logs.frames import Frame, is_listing, read_frame
from dryfit.logs.lines import EXCEPTION, LONGEST, Line, author, read_row, read_rows
from dryfit.logs.progress import ProgressMark, bar_count, read_mark
from dryfit.logs.routine import Routine, shape_of
from dryfit.logs.sources import Log
from dryfit.logs.spelling import requoted

# "stack" is a traceback whose last line is missing; "line" is any other line, which may or may not show a failure.
Kind = Literal["exception", "assert", "abort", "stack", "line"]

_RAISED = re.compile(rf"[\s`*]*(?:(?<=\*)> )?(?:E {{3}})?({EXCEPTION})(?:\(\w+\))?(?::|$| {{3}}(?!.*Traceback))")
_LAST_LINE = re.compile(r"(?:\w+\.)+[A-Z]\w*[a-z](?::|$)|(?:[A-Z][a-z]+){2,}(?:: |$)|\w+(?:\.\w+)*\.error: ")
_TRACEBACK = re.compile(r"Traceback (?:\(most recent|of TorchScript)|Original Traceback")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_ASIDE = re.compile(r"Exception ignored (?:in|on|while)|--- Logging error ---|Error in atexit|Error in sys\.excepthook")
_ASSERT = re.compile(r"Assertion [`'‘]?.{1,400} failed|Device-side assertion .{1,400} failed")
_ABORT = re.compile(r"terminate called|what\(\):|Fatal Python error|thread terminated with exception")
_PADDLE = re.compile(r"(?:ResourceExhausted|InvalidArgument|External|PreconditionNotMet|OutOfRange|NotFound)Error:")
_NATIVE_FRAME = re.compile(r"\s*(?:frame #\d+:|Exception raised from |#?\d+ +0x[0-9a-f]{6})")
_NAMED_RANK = re.compile(
    r"\brank *: (\d{1,6}) \(|local_rank: (\d{1,6}) \(|[Pp]rocess (\d{1,6}) terminated|task (\d{1,6}): "
)
_SUMMARY_FIELD = re.compile(r"\s*(?:time|host|rank|exitcode|error_file|traceback) *:")
_DEATH = re.compile(
    r"exitcode ?: -?[1-9]|exits with return code|CANCELLED AT|oom.kill event|Watchdog caught|core dumped"
)
_BAR_START = re.compile(r"\s*\d+(?:%|it )")
_OWN_LINE = re.compile(
    r": line \d+: |^(?:srun|slurmstepd|bash|-bash|sh): |^Killed$|core dumped|NCCL (?:WARN|INFO)|^```"
)
# A bug report's heading. The escapes are two Chinese words for "expected".
_EXPECTED_BEHAVIOUR = re.compile(r"(?i)[#* ]+(?:expected (?:behaviou?r|results?)|\u671f\u671b|\u9884\u671f)")
_EXPECTED_LINES = 4  # lines under that heading, which say how the job should have ended
_FOLLOWING = 14  # lines of a message after its first


@dataclass(eq=False)
class Event:
    kind: Kind
    message: str
    log: Log
    at: Line
    position: int  # among the lines read from its log
    rank: int | None
    frames: list[Frame] = field(default_factory=list)
    led_to: Event | None = None  # the next exception of its chain
    aside: bool = False  # raised in a destructor or in logging, where Python prints it and goes on
    logged: bool = False  # its traceback follows a logger's line, as with `logging.exception`

    @cached_property
    def flat(self) -> str:
        """The message in the form that signatures match. Read it only once the message is complete."""
        return flatten(self.message)

    @property
    def is_exit(self) -> bool:
        """Whether this is torchrun's report of a rank's exit code."""
        return self.kind == "line" and "exitcode" in self.message

    @property
    def headline(self) -> str:
        lines = [line.strip() for line in self.message.splitlines() if line.strip()]
        return " ".join(lines[:2] if lines and lines[0].endswith((":", "'")) else lines[:1])

    @property
    def said(self) -> str:
        """The headline without its prefixes."""
        return self.at.body.strip() if self.kind == "line" else self.headline

    @property
    def last(self) -> Event:
        """The exception that ends its chain."""
        event = self
        while event.led_to:
            event = event.led_to
        return event

    @property
    def ends_process(self) -> bool:
        last = self.last
        uncaught = bool(last.frames) and last.frames[0].is_top_level and last.at.level != "warning"
        final = self.kind in ("assert", "abort") or bool(_DEATH.search(self.at.body))
        return final or (uncaught and not self.aside)


@dataclass
class _Writer:
    """What one process was in the middle of printing."""

    opened: Line | None = None  # the start of a traceback
    frames: list[Frame] = field(default_factory=list)
    since_frame: int = 0
    latest: Event | None = None
    following: int = 0  # how many more lines may belong to the latest message
    blanks: int = 0
    chained: bool = False
    aside: bool = False
    error_logged: bool = False  # its last line had a logger's level
    logged: bool = False  # the open traceback came straight after such a line


class Parser:
    """Reads the lines of one log, in order, into `events` and `marks`."""

    def __init__(self, log: Log, routine: Routine) -> None:
        self.log = log
        self._routine = routine
        self._shape: bytes | None = None  # of the row being read, if it is one line
        self.events: list[Event] = []
        self.marks: list[ProgressMark] = []
        self._writers: dict[str, _Writer] = {}
        self._position = 0
        self._expected_section_end = 0
        self._in_stopped_ranks = False  # inside torchrun's list of the ranks that it stopped
        self._summary_rank: int | None = None

    def read(self, excerpt: Excerpt) -> None:
        for number, row in read_rows(excerpt):
            shape = shape_of(row)
            if self._repeats(row, shape):
                continue
            lines = read_row(number, row)
            self._shape = shape if len(lines) == 1 else None
            for line in lines:
                self._position += 1
                if not self._summary(line):
                    self._line(line, self._writers.setdefault(line.writer, _Writer()))

    def _repeats(self, row: str, shape: bytes) -> bool:
        """Note a routine row's progress without parsing it, unless it may belong to a traceback or a message."""
        known = self._routine.known.get(shape)
        if known is None or self._position < self._expected_section_end:
            return False
        name, rank = author(row) if known.prefixed else ("", None)
        if writer := self._writers.get(name):
            if writer.opened or writer.following:
                return False
            writer.error_logged = False
        self._position += 1
        if known.mark:
            self.marks.append(ProgressMark(known.mark, self._position, rank, bar_count(row) if known.is_bar else ""))
        return True

    def finish(self) -> None:
        for writer in self._writers.values():
            self._close(writer)
        self.events.sort(key=lambda event: event.position)

    def _line(self, line: Line, writer: _Writer) -> None:
        body = line.body
        after_logger, writer.error_logged = writer.error_logged, line.level in ("error", "warning")
        if not body.strip():
            writer.blanks += 1
        elif _TRACEBACK.search(body):
            if not writer.opened or writer.since_frame > 2:  # two ranks without prefixes start theirs together
                self._close(writer)
            writer.opened, writer.following, writer.since_frame = line, 0, 0
            writer.logged = after_logger or (writer.chained and writer.logged)
        elif frame := read_frame(body):
            writer.frames.append(frame)
            writer.opened, writer.following, writer.since_frame = writer.opened or line, 0, 0
        elif _CHAINED.search(body):
            writer.chained, writer.following = True, 0
        elif _ASIDE.search(body):
            self._close(writer)
            writer.aside, writer.following = True, 0
        elif _NATIVE_FRAME.match(body):
            writer.following = 0
        elif writer.frames and is_listing(body) and not _BAR_START.match(body):
            writer.frames[-1].add_source(body)
        elif _RAISED.match(body) or (writer.frames and _LAST_LINE.match(body)):
            self._raise(line, writer)
        elif "block: [" in body or (_ASSERT.search(body) and not writer.following):
            self._add("assert", line)
        elif _ABORT.search(body) and not ("what():" in body and writer.following):
            self._close(writer)
            self._open_message(self._add("abort", line), writer)
        else:
            self._ordinary(line, writer)

    def _raise(self, line: Line, writer: _Writer) -> None:
        event = self._add("exception", line)
        event.message = requoted(event.message)
        event.frames, event.aside = writer.frames or self._paddle_frames(line, writer), writer.aside
        event.logged = writer.logged and writer.opened is not None
        # An exception quoted in another's message, as DataLoader workers and Ray do, is part of the same failure.
        if writer.latest and writer.chained:
            writer.latest.led_to = event
            event.aside = event.aside or writer.latest.aside
        writer.opened, writer.frames, writer.chained, writer.aside = None, [], False, False
        self._open_message(event, writer)

    def _paddle_frames(self, line: Line, writer: _Writer) -> list[Frame]:
        """Return the frames of a Paddle error, whose message comes after the traceback and the C++ stack."""
        bare = writer.latest
        if not (bare and _PADDLE.match(line.body) and bare.message.partition("\n")[0].endswith(":")):
            return []
        self.events.remove(bare)
        return bare.frames

    def _open_message(self, event: Event, writer: _Writer) -> None:
        writer.latest, writer.following, writer.blanks = event, _FOLLOWING, 0

    def _ordinary(self, line: Line, writer: _Writer) -> None:
        if _EXPECTED_BEHAVIOUR.match(line.body):
            self._expected_section_end = self._position + _EXPECTED_LINES
        mark = read_mark(line, self._position) if self._position > self._expected_section_end else None
        latest = writer.latest
        if writer.following and latest and not (mark and mark.kind != "info") and _continues(latest, line, writer):
            latest.message = f"{latest.message}\n{line.body}"[:LONGEST]
            writer.following, writer.blanks = writer.following - 1, 0
            return
        writer.following = 0
        writer.since_frame += 1
        if writer.frames and writer.since_frame <= 6 and _is_source(line, writer):
            writer.frames[-1].add_source(line.body)
            return
        if mark:
            self.marks.append(mark)
        if self._shape and not writer.opened and self._position > self._expected_section_end:
            self._routine.learn(self._shape, line, mark)
        if writer.opened and writer.since_frame > 40:
            self._close(writer)
        if not (mark and mark.kind == "step" and line.level == "info"):  # most of a log, and never a failure
            self._add("line", line)

    def _close(self, writer: _Writer) -> None:
        """End a traceback that never reached its exception."""
        if writer.opened:
            event = self._add("stack", writer.opened)
            event.frames, event.aside = writer.frames, writer.aside
            event.position -= writer.since_frame
        writer.opened, writer.frames = None, []

    def _summary(self, line: Line) -> bool:
        """Read torchrun's closing table, in which only the first observed failure matters."""
        body = line.body.strip()
        if body in ("Failures:", "Other Failures:") or body.startswith("Root Cause"):
            self._in_stopped_ranks = body.endswith("Failures:")
            self._writers.get(line.writer, _Writer()).following = 0
            return True
        if not _SUMMARY_FIELD.match(body) or "Traceback (" in body:
            return False
        if body.startswith("rank"):
            self._summary_rank = _named_rank(body)
        elif body.startswith("exitcode") and not self._in_stopped_ranks:
            self._add("line", line).rank = self._summary_rank
        return True

    def _add(self, kind: Kind, line: Line) -> Event:
        message = line.text if kind == "line" else line.body.strip(" `*").removeprefix("> ")
        ranks = (_named_rank(message), line.rank, self.log.rank)
        rank = next((rank for rank in ranks if rank is not None), None)
        event = Event(kind, message.strip(), self.log, line, self._position, rank)
        self.events.append(event)
        return event


def _named_rank(message: str) -> int | None:
    """Return the rank that a launcher's line names."""
    match = _NAMED_RANK.search(message)
    return int(match[match.lastindex or 0]) if match else None


def _continues(event: Event, line: Line, writer: _Writer) -> bool:
    """Whether `line` is more of the event's message: it comes straight after, through the same logger."""
    same_logger = line.level == event.at.level or line.level is None
    stamped = line.time is not None and event.at.time is None
    gap = writer.blanks > (2 if event.message.endswith(":") or line.body.startswith(" ") else 0)
    return same_logger and not stamped and not gap and not _OWN_LINE.search(line.body)


def _is_source(line: Line, writer: _Writer) -> bool:
    """Whether this is a frame's source line: it is indented, or looks like code (pastes lose their indentation)."""
    if line.level and writer.opened and line.level != writer.opened.level:
        return False
    code = writer.since_frame == 1 and re.match(
        r"(?:return|raise|assert|from|import|with|if|for) |[\w.\[\], ]+ = |[\w.]+\(", line.body
    )
    return (line.body.startswith(("  ", "\t")) and "%|" not in line.body) or bool(code)
