"""Find the signs of progress in a log, to distinguish an error that the job survived from the one that ended it."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dryfit.logs.lines import Line

_FINISH = re.compile(
    r"train_runtime|\* (?:train|eval|predict) metrics \*|End time of running main|exits successfully|Pod completed"
    r"|Trainer\.fit`? stopped|worker group successfully finished|Job '\S+' succeeded|Training completed\. Do not"
    r"|End predict"
    r"|(?i:\bexit(?:ed)?(?: with)?(?: exit)? ?(?:code|status)\W{1,3}0\b)"
)
# A script's own closing message counts only at the start of a line, where a bug report's prose seldom has one.
# The escapes are Chinese for "training is complete".
_OWN_FINISH = re.compile(
    r"\W*(?:\S+(?: [-:>|]+|:) )?(?:(?:training|fine-?tuning|run|job|inference|evaluation) (?:is |has )?"
    r"(?:complete|finished|done)|(?:finished|done|completed) (?:training|successfully)|(?:all )?(?:done|finished)\W*$"
    r"|\u8bad\u7ec3(?:\u5b8c\u6210|\u7ed3\u675f)\W*$)",
    re.IGNORECASE,
)
# What a script says when it has done its work, but may also say after an epoch or as it dies.
# The escapes are Chinese for "the model is saved".
_CLOSING = re.compile(
    r"\W*(?:\S+(?: [-:>|]+|:) )?(?:(?:the |final |best )*(?:model|adapter|checkpoint|weights|results)s? (?:\w+ )?saved"
    r"|saved (?:the |final |best )*(?:model|adapter|checkpoint|weights|results)|all \w+ (?:completed?|finished|done)"
    r"|success(?:fully (?:saved|trained|finished|completed))?\b|\u6a21\u578b\u5df2?\u4fdd\u5b58)",
    re.IGNORECASE,
)
_BAR = re.compile(r"\d%\|[^|]{0,200}\| *(\d+/\d+)|\b(\d+/\d+) \[\d\d:\d\d")
_STEP = re.compile(
    r"""loss(?!_scale|_weight)\w{0,12}['"]?\s{0,4}[:= ]\s{0,4}['"]?-?\d"""
    r"|(?<![-#\w])(?:global_)?(?:step|iter|iteration)\W{1,12}\d"
    r'|" 200 OK|generation throughput|Application startup complete',
    re.IGNORECASE,
)
_PREPARING = re.compile(r"Loading|Downloading|Fetching|Map|Filter|Generating|Tokeniz|tokenizer|Converting|Captur|B/s")
# These name steps and losses without being one. A tracker prints its summary after a crash too.
_NO_PROGRESS = re.compile(r"OVERFLOW|trace cache|^wandb:|^swanlab:")
_STEPS_TO_SURVIVE = 2  # one more may be in flight when a rank dies
_INFO_LINES_TO_SURVIVE = 25
_BARS_TO_SURVIVE = 10  # a job that starts to train after a whole traceback had only printed it


MarkKind = Literal["finish", "closing", "bar", "step", "info"]


class ProgressMark(NamedTuple):
    kind: MarkKind
    position: int
    rank: int | None
    drawn: str = ""  # a bar's count, as in "3/10"


def bar_count(text: str) -> str:
    bar = _BAR.search(text)
    return bar[1] or bar[2] if bar else ""


def read_mark(line: Line, position: int) -> ProgressMark | None:
    if drawn := bar_count(line.body):
        kind: Literal["info", "bar"] = "info" if _PREPARING.search(line.body) else "bar"
        return ProgressMark(kind, position, line.rank, drawn)
    if line.level in ("warning", "error") or _NO_PROGRESS.search(line.body):
        return None
    if _FINISH.search(line.body) or _OWN_FINISH.match(line.body):
        return ProgressMark("finish", position, line.rank)
    if _STEP.search(line.body):
        return ProgressMark("step", position, line.rank)
    if _CLOSING.match(line.body):
        return ProgressMark("closing", position, line.rank)
    if line.level == "info" and "NCCL INFO" not in line.text and "Killing" not in line.body:
        return ProgressMark("info", position, line.rank)
    return None


class Progress:
    """The marks of one log."""

    def __init__(self, marks: Sequence[ProgressMark]) -> None:
        self._by_rank: dict[tuple[str, int | None], list[int]] = {}
        self._by_kind: dict[str, list[int]] = {}
        self._last_work = max((mark.position for mark in marks if mark.kind != "info" or mark.drawn), default=0)
        count, self._closed = "", 0  # the latest closing line or full bar
        for mark in marks:
            if mark.kind == "bar":
                redrawn, count = mark.drawn == count, mark.drawn  # as a bar is when its process dies
                if redrawn:
                    continue
            if mark.kind == "closing" or (mark.kind == "bar" and len(set(count.split("/"))) == 1):
                self._closed = mark.position
            self._by_rank.setdefault((mark.kind, mark.rank), []).append(mark.position)
            self._by_kind.setdefault(mark.kind, []).append(mark.position)

    @property
    def seen(self) -> bool:
        return bool(self._by_kind)

    @property
    def advanced(self) -> bool:
        return any(kind in self._by_kind for kind in ("bar", "step", "finish"))

    @property
    def finished(self) -> bool:
        return "finish" in self._by_kind

    def over_by(self, position: int) -> bool:
        """Whether the job had finished its work by then."""
        return self.finished and self._by_kind["finish"][-1] < position

    def closed_after(self, position: int) -> bool:
        """Whether any process finished, saved its result or filled its bar after `position`."""
        return self._closed > position or self.finished_after(position)

    def finished_after(self, position: int) -> bool:
        return self._by_kind.get("finish", [0])[-1] > position

    def worked_after(self, position: int) -> bool:
        """Whether any process took a step or drew a bar after `position`, if only to load a model."""
        return self._last_work > position

    def survived(self, position: int, rank: int | None, ends_process: bool) -> bool:
        """Whether the job went on after an error at `position`."""
        steps = max(self._after(position, "bar", rank), self._after(position, "step", rank))
        finished = self._after(position, "finish", rank) > 0
        if not ends_process:
            return (
                finished or steps >= _STEPS_TO_SURVIVE or self._after(position, "info", rank) >= _INFO_LINES_TO_SURVIVE
            )
        # A dying process flushes its standard output after its traceback. Bars go to standard error, in true order.
        bars = self._by_kind.get("bar", [])
        if bars and bars[0] < position:
            return finished and bars[-1] > position
        return (finished and steps > 0) or (rank is None and len(bars) >= _BARS_TO_SURVIVE)

    def _after(self, position: int, kind: str, rank: int | None) -> int:
        """Count a rank's marks after `position`. Marks without a rank count for a rank that prints none."""
        positions = self._by_kind.get(kind, [])
        if rank is not None:
            positions = self._by_rank.get((kind, rank)) or self._by_rank.get((kind, None), [])
        return len(positions) - bisect_right(positions, position)
