"""Which program failed, by the traceback's paths or by the names in a bug report."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from dryfit.catalog.manifests import frameworks, manifests
from dryfit.logs.case import Case
from dryfit.logs.frames import Frame
from dryfit.logs.names import caller_of

_OF_NAMES = re.compile(r"\(\) got an unexpected keyword|cannot import name|module \S+ has no attribute")
# These start other programs, so a traceback that begins in one is not about it.
_LAUNCHERS = re.compile(
    r"torch|ray|hydra|click|typer|fire|uvicorn|uvloop|starlette|fastapi|anyio|gradio|streamlit|IPython|ipykernel\w*"
    r"|traitlets|tornado|multiprocess|debugpy|pip|setuptools"
)
# A line of a package list.
_LISTED = re.compile(r"(?im)^[-* `]{0,8}[\w -]{2,30}?`?(?: version)?[=: ]{1,60}v?\d[\w.+-]{0,40}[ \r]{0,9}$")
_CHECKLIST = re.compile(r"(?m)^[ ]{0,8}[-*] \[[ xX]{1,3}\].*$")  # an issue template names the same programs each time
_OF_PYTHON = re.compile(r"(?:Attribute|Type|Name|Import|UnboundLocal)Error\b")
_IN_ERROR = 3  # a name in the error or the title counts as this many elsewhere
_READ = 1 << 18  # characters


@dataclass(frozen=True)
class ReportedProgram:
    title: str
    package: str | None = None
    module: str | None = None
    is_library: bool = False  # a script calls it, and has chosen its models and tensors
    serves: bool = False


@cache
def _known() -> dict[str, ReportedProgram]:
    """The programs by each name that a log or a report has for them."""
    known: dict[str, ReportedProgram] = {}
    for manifest in manifests():
        if not (manifest.package or manifest.executables):
            known |= {name: ReportedProgram(name, name, name) for name in manifest.gpu_modules}
            continue
        serves = manifest.engine or not manifest.package
        program = ReportedProgram(
            manifest.title, manifest.package, manifest.module, manifest not in frameworks(), serves
        )
        names = (manifest.title, manifest.module, *manifest.old_modules, *manifest.spellings, *manifest.executables)
        known |= {name.lower(): program for name in names if name}
    return known


def program_called(name: str) -> ReportedProgram | None:
    """An add-on such as `acme-zoo` counts as `acme`."""
    return _known().get(name) or _known().get(name.partition("-")[0])


def in_frames(frames: Sequence[Frame]) -> list[ReportedProgram]:
    """The known programs in a traceback, outermost first."""
    folders = (folder for frame in frames if frame.is_framework for folder in frame.file.split("/")[:-1])
    return list(dict.fromkeys(_known()[folder] for folder in folders if folder in _known()))


def failed_program(case: Case) -> ReportedProgram | None:
    """The outermost program in the traceback. Failing that, the one that the text is about."""
    return _started(case.frames) or next(iter(in_frames(case.frames) or named_in(case)), None)


def _started(frames: Sequence[Frame]) -> ReportedProgram | None:
    """An installed program that dryfit does not know, and that ran with no script of the user's."""
    if not (frames and frames[0].is_top_level and all(frame.is_framework for frame in frames)):
        return None
    installed = filter(None, (frame.installed_in for frame in frames))
    name = next((name for name in installed if not _LAUNCHERS.fullmatch(name)), None)
    is_known = name in _known() or any(not program.is_library for program in in_frames(frames[:3]))
    return ReportedProgram(name) if name and not is_known else None


def outdated_caller(case: Case) -> ReportedProgram | None:
    """An installed package that dryfit does not know, and whose own code used a name that is not there."""
    said, caller = case.root.event.flat, caller_of(case.frames)
    if not (caller and _OF_NAMES.search(said)) or caller.is_foundation or "partially initialized" in said:
        return None
    name, word = caller.installed_in, said.rpartition(" ")[2]
    is_typed = any(f"{word}=" in frame.source for frame in case.frames if not frame.is_framework)
    return ReportedProgram(name) if name and not (is_typed or name in _known() or _LAUNCHERS.fullmatch(name)) else None


def named_in(case: Case) -> list[ReportedProgram]:
    """The programs that the text names, the likeliest first. The libraries, which most reports list, do not count."""
    text = _CHECKLIST.sub("", case.reading.text[:_READ])
    prose, error = _LISTED.sub("", text), _title(text) + "\n" + case.first.at.text
    scores: Counter[ReportedProgram] = Counter()
    lower = text.lower()
    for name, program in _known().items():
        if not program.is_library and name in lower and _count(name, text):
            scores[program] += 1 + 2 * (_count(name, prose) + _IN_ERROR * _count(name, error))
    marked = (program_called(manifest.title.lower()) for manifest in manifests() if manifest.is_marked_in(text))
    named = [program for program, _ in scores.most_common()]
    if _OF_PYTHON.match(case.first.headline):  # a compiled program does not raise these
        named.sort(key=lambda program: not program.package)
    return list(dict.fromkeys((*filter(None, marked), *named)))


def only_library(case: Case) -> ReportedProgram | None:
    """The library that a report's title names, or the only one whose release it states."""
    libraries = {name: program for name, program in _known().items() if program.is_library}
    title = _title(case.reading.text).replace(case.first.headline, "")
    for found in (
        {program for name, program in libraries.items() if _count(name, title)},
        {program for program in libraries.values() if program.package in case.mentions.versions},
    ):
        if len(found) == 1:
            return found.pop()
    return None


def _title(text: str) -> str:
    return text.lstrip()[:300].partition("\n")[0]


def _count(name: str, text: str) -> int:
    """A name may start a class's name. As the owner in a model's id, it is not about the program."""
    word = rf"(?<![A-Za-z])(?i:{re.escape(name)})(?![a-z])"
    return len(re.findall(word, text)) - len(re.findall(rf"(?<![\w/.-]){word}/[A-Za-z][\w.]*-\w", text))
