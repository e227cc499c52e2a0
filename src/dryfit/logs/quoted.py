"""Errors that a bug report quotes without their class, or in the middle of a sentence."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dryfit.catalog.log_hints import is_known_error
from dryfit.logs.events import Event
from dryfit.logs.lines import EXCEPTION
from dryfit.logs.spelling import requoted

# Python's own messages tell their class.
PYTHONS_MESSAGES = {
    "TypeError": r"[\w.*]{1,200}\(\) ?(?:got an unexpected keyword|got multiple values|missing \d+ required|takes \d)"
    r"|\W?\w{1,100}\W? object is not (?:subscriptable|iterable|callable)|unsupported operand type"
    r"|(?:string|list|tuple) indices must be|(?i:u)nexpected keyword argument \W\w",
    "AttributeError": r"(?:module \W?[\w.]{1,200}\W?|\W?\w{1,100}\W?(?: object)?) has no attribute \W?\w",
    "ImportError": r"(?i:c)annot import name \W?\w",
    "ModuleNotFoundError": r"(?i:n)o module named \W?\w",
    "NameError": r"name \W\w{1,100}\W is not defined",
    "UnboundLocalError": r"local variable \W\w{1,100}\W (?:referenced before|where it is not)",
    "ValueError": r"(?i:too many|not enough) values to unpack|invalid literal for int",
    "IndexError": r"(?:list|tuple|string) index out of range",
}
_MESSAGES = {
    **PYTHONS_MESSAGES,
    "RuntimeError": r"error loading model\b|failed to quantize|llama runner process |Error: \w|\"error\": ?[\"{]"
    r"|\"object\": ?\"error\"",
}
# As in a title's `KeyError "x"`, in `raise ValueError(f"x")`, or with a full-width colon or a space in the class.
_NAMED = rf"""(?<![A-Za-z\d_.])({EXCEPTION}|(?:Value|Type|Runtime|Key) Error)(?:[ (]f?(?=["'])|\uff1a ?| : )"""
# The escapes are the shell's words in Chinese.
_NO_COMMAND = (
    r"(?<![A-Za-z\d_./-])([a-z][a-z\d.-]{1,30})[:\uff1a] ?(?:command not found|\u672a\u627e\u5230\u547d\u4ee4)"
)
_CLASS = r"(?:[a-z_]\w{0,60}\.){1,8}(?:(?:[A-Z][a-z]+){2,8}|(?<=exc\.)[A-Z]\w+): "  # not all end in Error
_BARE_CLASS = rf"(?<![A-Za-z\d_.])(?<!except )(?!Exception){EXCEPTION}(?![A-Za-z\d_])"
_RAISES = re.compile(r"""(?:raise (?P<kind>[\w.]+)\(|assert .{1,300}?, )f?(["'])(?P<said>.{8,400}?)\2\)?$""")
# The escapes are Chinese for "reports an error", "error" and "goes wrong".
_COMPLAINT = (
    r"(?i)(?<![a-z-])(?:bug|errors?|fail(?:s|ed|ing)?|crash(?:es|ed)?|not working)\b"
    r"|\u62a5\u9519|\u9519\u8bef|\u51fa\u9519"
)
_NO_COMPLAINT = r"(?i)\b(?:no|0|without(?: any)?) (?:errors?|fail)|\b0 failed|(?:errors?|failed)\W{1,3}0\b"
_LOGGED = r"\b(?:ERROR|WARN(?:ING)?|INFO)\b|\d\d:\d\d:\d\d|^[a-z_]+: "
_TEMPLATE = (
    r"(?im)^(?:#{2,3} |\*\*)(?:describe the|what is the issue|what model would|system info|reproduction|.*\bbug\b)"
)
_FAULT = (
    r"(?i)\b(?:(?:does not|doesn't) (?:exist|contain|match|support|have)|is only for|only supports?|unsupported"
    r"|not (?:found|supported|set|implemented|allowed)|invalid \w|missing \w|failed (?:to|for|with)|unable to"
    r"|cannot \w|must be)"
)
# An HTTP status, Go's message for a file, and a quotation that opens as an error does.
_OTHER_ERROR = r"(?i:\berror\b\D{0,40}\b(?:4[012]\d|50\d)\b)|^open \S*/\S+(?::|$)|^Error \w+ing\b"
_ANOTHER_TRY = r"\b(?:I(?: have|.ve)? also|[Aa]lso I) (?:tr[iy]|r[au]n)|\u6211(?:\u4e5f|\u53c8|\u8fd8)\u5c1d?\u8bd5"
_GOES_ON = r"(?i)[,.;] (?:so )?(?:using|use the default|defaulting|creating|downloading|will |continuing)"
_CHINESE = r"[\u3000-\u303f\u4e00-\u9fff\uff0c\uff1b\uff1f\uff01]+"
_SHORT = 200  # lines
_ONE_MESSAGE = 3  # lines of a text that holds nothing but its error


def is_bug_report(text: str, needs_heading: bool = False) -> bool:
    """Whether a person wrote the text: it is short, and opens with a complaint or has an issue template's heading."""
    if text.count("\n") > _SHORT:
        return False
    opening = "\n".join(line for line in text.strip().split("\n", 4)[:4] if not re.search(_LOGGED, line))
    complains = not needs_heading and re.search(_COMPLAINT, re.sub(_NO_COMPLAINT, "", opening))
    return bool(complains or re.search(_TEMPLATE, text))


def quoted_errors(events: Sequence[Event], text: str) -> list[Event]:
    """The exceptions that the lines quote. Failing that, in a short text, the lines that dryfit has advice for."""
    lines = _plain(events)
    if (found := list(filter(None, map(_as_exception, lines)))) or len(lines) > _SHORT:
        return [replace(event, message=requoted(event.message)) for event in found]
    if is_bug_report(text):  # its author may have found the cause in a warning
        warned = (event for event in events if event.kind == "line" and event.at.level == "warning")
        lines += [replace(event, at=replace(event.at, level=None)) for event in warned]
    return [replace(event, kind="exception") for event in lines if is_known_error(event.message, text)]


def first_try(events: Sequence[Event]) -> Sequence[Event]:
    """The lines of a report up to where its author, having quoted an error, turns to something else that they tried."""
    if len(events) > _SHORT or any(event.frames for event in events):
        return events
    turns = (at for at, event in enumerate(events) if re.search(_ANOTHER_TRY, event.message))
    quoted = (at for at in turns if any(event.kind != "line" or _as_exception(event) for event in events[:at]))
    return events[: next(quoted, None)]


def possible_errors(events: Sequence[Event], text: str) -> Iterator[Event]:
    """The parts of a bug report that read like an error's message: a quotation, a line, or a class alone."""
    lines = _plain(events)
    is_one_message = sum(bool(line.strip()) for line in text.split("\n", 20)) <= _ONE_MESSAGE
    if not (is_one_message or is_bug_report(text)):
        return
    parts = [(event, part) for event in lines for part in _parts(event.message) if not re.search(_GOES_ON, part)]
    for pattern in (_FAULT, _BARE_CLASS, _OTHER_ERROR):
        yield from (replace(event, kind="exception", message=part) for event, part in parts if re.search(pattern, part))


def raised_by(stack: Event) -> Event | None:
    """The exception of a traceback that was cut off before its last line, if the last frame's source spells it."""
    source = stack.frames[-1].source if stack.frames else ""
    raises = _RAISES.match(source)
    message = f"{raises['kind'] or 'AssertionError'}: {raises['said']}" if raises else ""
    message = message or "AssertionError" * source.startswith("assert ")
    return replace(stack, kind="exception", message=message) if message else None


def _plain(events: Sequence[Event]) -> list[Event]:
    return [event for event in events if event.kind == "line" and event.at.level not in ("info", "warning")]


def _parts(line: str) -> list[str]:
    """A line's quotations, then its stretches between Chinese prose. A template's checklist holds no error."""
    if re.match(r"#|- \[|Write your|What the bug", line):
        return []
    return [part.strip(" :\uff1a") for part in (*re.findall(r"`([^`]{20,})`", line), *re.split(_CHINESE, line))]


def _as_exception(event: Event) -> Event | None:
    if absent := re.search(_NO_COMMAND, event.message):
        return replace(event, message=f"bash: {absent[1]}: command not found")
    for name, message in _MESSAGES.items():
        if found := re.search(rf"(?<![A-Za-z\d_.])(?:{message})", event.message):
            return replace(event, kind="exception", message=f"{name}: {event.message[found.start() :]}")
    if named := re.search(_NAMED, event.message):
        return replace(event, kind="exception", message=f"{named[1].replace(' ', '')}: {event.message[named.end() :]}")
    dotted = re.search(rf"(?:^|(?<=[\"'`])){_CLASS}", event.message)
    return replace(event, kind="exception", message=event.message[dotted.start() :]) if dotted else None
