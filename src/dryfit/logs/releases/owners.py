"""Find the package that an error without a traceback comes from, by its wording or by the names in it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from dryfit.catalog.history import history, indexed_packages
from dryfit.catalog.history.package import History
from dryfit.logs.programs import ReportedProgram, program_called
from dryfit.logs.quoted import PYTHONS_MESSAGES
from dryfit.logs.releases.providers import BASE_PACKAGE, LIBRARIES
from dryfit.logs.releases.running import day

# A class of three words or with an acronym, or a call of a function of three words.
_DISTINCTIVE = re.compile(
    r"(?a)\b(?:[A-Z]{2,}[a-z\d]*[A-Z][a-z]\w+|(?:[A-Z][a-z\d]+){3,}|_?[a-z]+(?:_[a-z\d]+){2,}(?=\())(?<!Error)\b"
)
_MOST_NAMES = 10
_MOST_COPIES = 2  # words that more programs have are a common phrase


def _programs() -> Iterator[tuple[History, ReportedProgram]]:
    for package in indexed_packages():
        if (program := program_called(package)) and (known := history(package)) and known.has_outlines:
            yield known, program


def raiser_of(message: str) -> ReportedProgram | None:
    """The program whose source had the message first. Many imitate Python's own messages."""
    if any(re.search(pattern, message) for pattern in PYTHONS_MESSAGES.values()):
        return None
    found = [(each, known, program) for known, program in _programs() for each in known.raisers(message[:300])[:1]]
    best = min((each.rank for each, _, _ in found), default=0)
    since = {program: day(known, each.versions[0]) for each, known, program in found if each.rank == best}
    return min(since, key=since.__getitem__) if 0 < len(since) <= _MOST_COPIES else None


def definer_of(error: str, text: str) -> ReportedProgram | None:
    """The program that defines a name of the error, or else of the text around it."""
    names = list(dict.fromkeys(_DISTINCTIVE.findall(f"{error}\n{text[:2000]}")))
    for name in names[:_MOST_NAMES]:
        homes = {known.package: program for known, program in _programs() if known.definers(name)}
        if BASE_PACKAGE in homes:
            continue  # every job uses its classes
        libraries = {program for package, program in homes.items() if package in LIBRARIES}
        if len(found := libraries or set(homes.values())) == 1:
            return found.pop()
    return None
