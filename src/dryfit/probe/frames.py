"""Which lines of a stack matter: the user's own, and the library line that made the call."""

from __future__ import annotations

import fnmatch
import os
import re
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Iterable, Iterator, Optional, Tuple

Place = Tuple[str, int, str]  # file, line, function
Position = Tuple[FrameType, int]
Site = Tuple[Optional[Place], Optional[Place]]  # the library's line, and the user's

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# A job loads the probe alone, under another name. `dryfit.check(trainer)` has the whole package on the stack.
_OWN = os.path.dirname(os.path.dirname(__file__) if __name__.startswith("dryfit.") else __file__) + os.sep
_INSTALLED = re.compile(r"/(site|dist)-packages/|/transformers_modules/|/bin/[\w-]+$")
# These only pass a call on, so the line that called them says more.
_PLUMBING = re.compile(
    r"-packages/(torch|paddle|accelerate|deepspeed/(comm|utils))/|/torchinductor_|^<(frozen|eval_with_key)"
)


def is_own(file: str) -> bool:
    return file.startswith(_OWN)


@lru_cache(maxsize=None)
def is_plumbing(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and not _INSTALLED.search(file)
    return standard or is_own(file) or bool(_PLUMBING.search(file))


@lru_cache(maxsize=None)
def is_users(file: str) -> bool:
    return not (is_plumbing(file) or _INSTALLED.search(file) or _is_installed_elsewhere(file))


def _is_installed_elsewhere(file: str) -> bool:
    """Whether the file belongs to a package that `pip install --target` has put on `PYTHONPATH`."""
    for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        package, inside, _ = file[len(folder) + 1 :].partition(os.sep)
        if folder and inside and file.startswith(folder + os.sep):
            with suppress(OSError):
                if fnmatch.filter(os.listdir(folder), f"{package}-*.dist-info"):
                    return True
    return False


def stack(frame: FrameType | None) -> Iterator[Position]:
    """The frames of the stack, innermost first."""
    while frame is not None:
        yield frame, frame.f_lineno
        frame = frame.f_back


def place(frame: FrameType, line: int) -> Place:
    file = frame.f_code.co_filename
    return file if file.startswith(("/", "<")) else os.path.abspath(file), line, frame.f_code.co_name


def site_of(frame: FrameType | None) -> Site:
    """The `call_site` of a running frame. Line numbers are slow to read, and plumbing needs none."""
    while frame is not None and is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    return call_site(stack(frame))


def call_site(positions: Iterable[Position]) -> Site:
    """The innermost caller that isn't plumbing, and the innermost line of the user's own."""
    caller = None
    for frame, line in positions:
        file = frame.f_code.co_filename
        if caller is None and not is_plumbing(file):
            caller = place(frame, line)
        if is_users(file):
            return caller, place(frame, line)
    return caller, None
