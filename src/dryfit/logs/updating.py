"""What to try first where an error looks like a bug in a program, and no release history speaks of it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.version import Version

from dryfit.catalog.causes import CATALOGUE
from dryfit.catalog.manifests import core_packages
from dryfit.core.report import Finding, Fix
from dryfit.core.text import Text, join
from dryfit.logs.case import Case
from dryfit.logs.frames import Frame, innermost
from dryfit.logs.mentions import package_named
from dryfit.logs.programs import (
    ReportedProgram,
    failed_program,
    in_frames,
    only_library,
    outdated_caller,
    program_called,
)
from dryfit.logs.quoted import is_bug_report
from dryfit.logs.regressions import read_regression

# With these a program reports on the machine, or refuses its input, and another release would do the same.
_OF_MACHINE = re.compile(
    r"^\W*(?:[\w.]*\.)?(?:(?:OS|IO|FileNotFound|FileExists|Permission|Connection\w*|Timeout|HTTP\w*|\w+Directory"
    r"|Unicode\w+|JSONDecode)Error\b|KeyboardInterrupt|SystemExit)"
)
_REFUSAL = re.compile(
    r"^\W*(?:[\w.]*\.)?(?:(?:Value|Validation)Error\b|AssertionError\W+\w|Exception:)"
    r"|does not (?:exist|contain)|is a directory|[Nn]o such file"
)
_ALL_THE_SAME = re.compile(
    r"(?i)values to unpack|invalid literal|only (?:supports?|for)|not (?:yet |currently )?support|unsupported"
)
_CRASH = re.compile(
    r"GGML_ASSERT|SIGSEGV|Segmentation fault|panic|illegal (?:memory|instruction)|runner (?:process|has)"
)
_KEYWORD = re.compile(r"(\w+(?:\.\w+)?)\(\) got an unexpected keyword argument \W?(\w+)")
_UNDEFINED = re.compile(r"NameError: name \W(\w+)\W is not defined")
_ABSENT = re.compile(r"(?i)not found|invalid|missing|failed to (?:load|open|read)")
_CHECK_INPUT = Fix(Text("check the value, file or setting that the error names"))
_OF_CODE = ("unknown", "package-version-mismatch", "model-unsupported", "release-bug")


def with_update(finding: Finding, case: Case) -> Finding:
    """Suggest another release of the program, or a change to the user's own code, unless there is better advice."""
    page = CATALOGUE[finding.cause]
    is_general, may_be_code = finding.fixes == page.fixes, finding.cause in _OF_CODE or page.group == "tensors"
    if is_general and finding.cause == "unknown":
        finding = _for_unknown(finding, case)
    elif is_general and finding.cause == "model-unsupported":
        finding = _for_new_model(finding, case)
    elif is_general and finding.cause == "package-version-mismatch":
        finding = _for_mismatch(finding, case)
    elif is_general and page.group == "tensors":
        finding = _for_tensors(finding, case)
    undo = tuple(_undoing(case))
    return replace(finding, fixes=(*undo, *finding.fixes) if is_general and may_be_code else (*finding.fixes, *undo))


def _for_unknown(finding: Finding, case: Case) -> Finding:
    event, last = case.root.event, _last_frame(case)
    is_own = last is not None and not last.is_framework
    own = list(map(Fix, _own_mistakes(event.message, last)))
    is_quiet = case.root.role == "echo" and event.kind != "stack" and not _CRASH.search(event.message)
    if is_quiet or _OF_MACHINE.search(event.message) or "packages" in finding.facts:
        return _led_by(finding, own)
    if event.kind == "stack":
        return _for_cut_traceback(finding, case, is_own)
    if _REFUSAL.search(event.headline) and not _ALL_THE_SAME.search(event.message):
        return finding if is_own else _for_refusal(finding, case)
    if caller := outdated_caller(case):
        return _for_caller(finding, caller, case)
    if not is_own and (program := _program(case)):
        return _led_by(_updated(finding, program, case), own)
    if last and is_own and not last.file.endswith(".py"):
        own.append(Fix(Text("correct this cell; if the notebook is another project's, get its newest version")))
    elif last and is_own:
        fix = Text("correct {file}; if it is another project's, update that and install the releases that it lists")
        own.append(Fix(fix.format(file=last.file.rpartition("/")[2])))
    elif event.kind == "exception":
        fix = Text("if this is another project's code, update it, and install the library releases that it lists")
        own.append(Fix(fix))
    elif _ABSENT.search(event.message):
        own.append(_CHECK_INPUT)
    return _led_by(finding, own)


def _for_cut_traceback(finding: Finding, case: Case, ends_in_own_code: bool) -> Finding:
    """The last frame that is shown need not be the one that failed, so the user's file is not blamed."""
    rest = Fix(Text("give dryfit the traceback down to its last line"))
    finding = replace(finding, fixes=(rest, *finding.fixes[1:]))
    program = None if ends_in_own_code else _program(case)
    return _updated(finding, program, case) if program else finding


def _own_mistakes(message: str, last: Frame | None) -> Iterator[Text]:
    is_own = last is not None and not last.is_framework
    if (keyword := _KEYWORD.search(message)) and (is_own or (last is None and keyword[1].endswith("__init__"))):
        called = keyword[1].removesuffix(".__init__")
        yield Text("remove {name} where {function} is called or made", name=keyword[2], function=called)
    if (undefined := _UNDEFINED.search(message)) and is_own:
        fix = Text("define {name} before this line, or correct its spelling; in a notebook, run the earlier cells")
        yield fix.format(name=undefined[1])


def _for_refusal(finding: Finding, case: Case) -> Finding:
    """The input comes first. A program may still refuse what a later release of it takes."""
    program = _program(case)
    return _led_by(_updated(finding, program, case) if program else finding, [_CHECK_INPUT])


def _for_new_model(finding: Finding, case: Case) -> Finding:
    program = next(reversed(in_frames(case.frames)), None) or _raiser(case) or failed_program(case)
    if program is None:
        return finding
    upgrade = Text("upgrade {program} to a release that supports the model", program=program.title)
    return replace(finding, fixes=(Fix(upgrade), *finding.fixes[1:]))


def _for_mismatch(finding: Finding, case: Case) -> Finding:
    program = outdated_caller(case) or failed_program(case)
    return _for_caller(finding, program, case) if program and not program.is_library else finding


def _for_caller(finding: Finding, program: ReportedProgram, case: Case) -> Finding:
    update = Text("update {program}, and install the library releases that it lists", program=program.title)
    return _updated(finding, program, case, update)


def _for_tensors(finding: Finding, case: Case) -> Finding:
    """A server makes all its tensors itself. A trainer chooses their sizes, and the dtypes within its own code."""
    program, last = failed_program(case), _last_frame(case)
    if program is None or program.is_library or (last and not last.is_framework):
        return finding
    if program.serves:
        other = Text("try the model's original files, with the server's default dtype and on one GPU")
        return _updated(replace(finding, fixes=(Fix(other),)), program, case)
    is_inside = last is not None and in_frames([last]) == [program] and program.package not in core_packages()
    if finding.cause == "shape-mismatch" or (is_inside and finding.cause == "dtype-mismatch"):
        return _updated(finding, program, case)
    return _led_by(_updated(replace(finding, fixes=()), program, case), finding.fixes)


def _updated(finding: Finding, program: ReportedProgram, case: Case, update: str = "") -> Finding:
    """Lead with the update, and with what the program's stated release shows."""
    if not update and program.package == "transformers" and _has_other_code(case):
        update = Text(
            "install the {program} release that the project or the model names, often an older one; "
            "if they name none, update {program}"
        ).format(program=program.title)
    update = update or Text(
        "if the job's own inputs are right, update {program}; if this began with an update, undo that"
    ).format(program=program.title)
    if program.package and program.package in case.mentions.versions:
        from dryfit.logs.releases.ages import StatedRelease

        if release := StatedRelease.of(program.package, case.reading):
            finding = replace(finding, explanation=join([finding.explanation, release.age]))
            return _led_by(finding, [*release.unmet_requirements(), Fix(update), *release.libraries_of_its_time()])
    return _led_by(finding, [Fix(update)])


def _has_other_code(case: Case) -> bool:
    """Whether more than one script calls the library, or may: other projects subclass and patch it."""
    own = {frame.file for frame in case.frames if not frame.is_framework}
    return len(own) != 1 and not (case.frames and case.frames[0].is_top_level and not own)


def _undoing(case: Case) -> Iterator[Fix]:
    """The reporter says that an update brought the error."""
    text = case.reading.text
    said = read_regression(text) if is_bug_report(text) or text.count("\n") < 3 else None
    if said is None:
        return
    named = (
        (program_called(said.package) or ReportedProgram(said.package, package_named(said.package)))
        if said.package
        else None
    )
    program = named or _program(case)
    if program is None:
        return
    if program.package and said.fails:
        from dryfit.logs.releases.ages import patch_after

        if patch := patch_after(program.package, Version(said.fails)):
            summary = Text("upgrade {program} to {patch}, which followed {release} within a month")
            yield Fix(summary.format(program=program.title, patch=patch, release=said.fails))
    if said.worked:
        yield Fix(Text("go back to {program} {release}, which worked", program=program.title, release=said.worked))
    else:
        yield Fix(Text("go back to {program} before {release}", program=program.title, release=said.fails))


def _program(case: Case) -> ReportedProgram | None:
    if (program := failed_program(case)) or case.frames or case.root.event.kind != "exception":
        return program
    from dryfit.logs.releases.owners import definer_of

    around = case.reading.text if is_bug_report(case.reading.text) or len(case.reading.text) < 500 else ""
    return _raiser(case) or definer_of(case.first.headline, around) or only_library(case)


def _raiser(case: Case) -> ReportedProgram | None:
    from dryfit.logs.releases.owners import raiser_of

    return raiser_of(case.first.headline)


def _last_frame(case: Case) -> Frame | None:
    """The innermost frame outside Python and torch, which fail on what they are given."""
    frames = innermost(case.frames, len(case.frames))[::-1]
    return next((frame for frame in frames if not frame.is_foundation), next(iter(frames), None))


def _led_by(finding: Finding, fixes: Sequence[Fix]) -> Finding:
    return replace(finding, fixes=(*fixes, *finding.fixes))
