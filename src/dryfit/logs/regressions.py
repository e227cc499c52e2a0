"""What a bug report says about an update after which the job began to fail."""

from __future__ import annotations

import re
from dataclasses import dataclass

from dryfit.logs.mentions import package_named
from dryfit.logs.programs import program_called

_RELEASE = r"[`'\"]?v?(\d{1,4}(?:\.\d{1,4}){1,2}(?:\.post\d{1,3})?)(?![.,]?\d|\s?[BbGgMm]\b)"
_NAME = r"(?:([A-Za-z][A-Za-z_.-]{1,30}?)(?: version)?(?: ?==? ?| ))?"
# The escapes are Chinese for "from", "upgrade", "update", "to", "version" and "after".
_UPDATE_ZH = r"(?:\u5347\u7ea7|\u66f4\u65b0)"
_FROM_TO = (
    rf"(?i)(?:upgrad|updat)(?:e|ed|ing) (?:of |the |my )?{_NAME}from {_NAME}{_RELEASE}\W? to {_NAME}{_RELEASE}",
    rf"{_NAME}\u4ece ?{_NAME}{_RELEASE} ?(?:\u7248\u672c)?{_UPDATE_ZH}[\u5230\u81f3] ?{_NAME}{_RELEASE}",
)
_TO = (
    rf"(?i)\b(?:after|since) (?:I |we |an? |the )?(?:upgrad|updat)(?:e|ed|ing) (?:of |the |my )?"
    rf"{_NAME}to {_NAME}{_RELEASE}",
    rf"{_NAME}(?:([A-Za-z][A-Za-z_-]{{1,30}}))?(?:\u81ea\u52a8)?{_UPDATE_ZH}[\u5230\u81f3] ?"
    rf"{_RELEASE} ?(?:\u7248\u672c)?\u4e4b?\u540e",
)
_WORKED = (
    rf"(?i)\b(?:work(?:s|ed)|was working|r[au]ns? fine|was fine)(?: fine| well| ok)? (?:in|on|with|under) (?:version )?"
    rf"{_NAME}{_RELEASE}"
)
# An update that was tried as a remedy did not cause the error. The escapes are Chinese for "still" and "the same".
_STILL = r"(?i)\bstill\b|\bsame (?:error|issue|problem)|persist|\u4ecd|\u4f9d[\u7136\u65e7]|\u8fd8\u662f|\u540c\u6837"
_HINTS = ("pgrad", "pdat", "work", " fine", "\u5347\u7ea7", "\u66f4\u65b0")
_FILLERS = ("version", "release", "it", "the", "latest", "v")


@dataclass(frozen=True)
class Regression:
    """At least one of the releases is known. `package` is as the report spells it, and empty if it names none."""

    package: str
    worked: str
    fails: str


def read_regression(report: str) -> Regression | None:
    lines = (line[:1000] for line in report.splitlines() if any(hint in line for hint in _HINTS))
    found = [each for line in lines if (each := _in_line(line))]
    return max(found, key=lambda each: bool(each.worked) + bool(each.fails), default=None)


def _in_line(line: str) -> Regression | None:
    if not re.search(_STILL, line):
        for pattern in _FROM_TO:
            if said := re.search(pattern, line):
                return Regression(_package(said[1], said[2], said[4]), said[3], said[5])
        for pattern in _TO:
            if said := re.search(pattern, line):
                return Regression(_package(said[1], said[2]), "", said[3])
    said = re.search(_WORKED, line)
    is_denied = said and re.search(r"(?i)(?:not|n't|never|longer|to|should|make it) $", line[: said.start()])
    name = _package(said[1]) if said else ""
    is_package = not name or package_named(name) or program_called(name)  # and no model or system
    return Regression(name, said[2], "") if said and is_package and not is_denied else None


def _package(*names: str | None) -> str:
    return next((name.lower().replace("_", "-") for name in names if name and name.lower() not in _FILLERS), "")
