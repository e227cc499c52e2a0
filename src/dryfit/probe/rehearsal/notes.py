"""How the parts of the rehearsal wrap a function, and say what they changed or found."""

from __future__ import annotations

import linecache
import os
import re
import sys
import traceback
from functools import wraps
from types import CodeType
from typing import Any, Callable, NoReturn

from .. import frames, hooks, records

_FOR_CPUS = re.compile(r"/cpu_accelerator\.py|/accelerators/cpu\.py|/op_builder/cpu/")  # code that no GPU job runs
_said: set[tuple[str, ...]] = set()


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace `owner.name` with the decorated function, which is given the original before the arguments."""

    def replace(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)
        of_class = isinstance(vars(owner).get(name), classmethod)
        original = original.__func__ if of_class else original

        @wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        hooks.patch(owner, name, classmethod(replacement) if of_class else replacement)
        return wrapper

    return replace


def caller() -> CodeType:
    """The code that called the function whose wrapper asks."""
    codes = (frame.f_code for frame, _ in frames.stack(sys._getframe()))
    return next(code for code in codes if not code.co_filename.startswith(os.path.dirname(__file__)))


def substituted(what: str, real: object = "", used: object = "") -> None:
    """`what` is a key of `rehearsal.substitutions`, or the name of a setting."""
    note = (what, str(real), str(used))
    if note not in _said:
        _said.add(note)
        records.write("substituted", what=what, real=note[1], used=note[2])


def gave_up(reason: str) -> SystemExit:
    """End a job that cannot be rehearsed. SystemExit passes through the job's own `except Exception`."""
    records.write("gave-up", reason=reason)
    return SystemExit(1)


def no_stand_in(name: str) -> NoReturn:
    """End a job that uses a part of a GPU-only library that nothing here imitates faithfully."""
    records.write("gave-up", lacks=name)
    raise SystemExit(1)


def fail(cause: str, **facts: object) -> NoReturn:
    """Record a fault that the real job would meet after the rehearsal's few short steps, and exit."""
    library, user = frames.site_of(sys._getframe())
    records.write("fault", cause=cause, user=user or library, **facts)
    raise SystemExit(1)


def stop(after: str) -> NoReturn:
    """End a loop that would go on for as long as the real job."""
    records.write("stopped", after=after)
    raise SystemExit(0)


def _refuses_our_keyword(error: BaseException) -> bool:
    """Whether a function refused an argument that its wrapper added, as one of an unknown release may."""
    refused = re.search(r"(?:unexpected keyword|multiple values for) argument '(\w+)'", str(error))
    calls = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-2:]
    is_wrapper = len(calls) == 2 and calls[0].f_code.co_filename == __file__ and "kwargs" in calls[0].f_locals
    return bool(refused and is_wrapper and refused[1] not in calls[0].f_locals["kwargs"])


def _is_assigned(error: str, file: str) -> bool:
    """Whether the file sets the name that a NameError quotes, on a line that has then not run."""
    name = re.search(r"'(\w+)'", error)
    return bool(name and re.search(rf"(?m)^\s+[\w, ]*\b{name[1]}\b[\w, ]*=[^=]", "".join(linecache.getlines(file))))


def record_failure() -> None:
    """The exception that ends this process, for dryfit to judge whether the rehearsal brought it about."""
    error = getattr(sys, "last_value", None)
    if error is None or type(error).__name__ in ("ChildFailedError", "CalledProcessError"):  # a launcher's
        return
    stack = traceback.extract_tb(error.__traceback__)
    last = stack[-1:]
    code = "".join(frame.line or "" for frame in last)
    # A call that a wrapper only passes on fails as it would have without the wrapper.
    ours = (
        any(os.path.dirname(frame.filename) == os.path.dirname(__file__) for frame in last) and "original(" not in code
    )
    ours = ours or _refuses_our_keyword(error)
    unset = isinstance(error, NameError) and _is_assigned(str(error), last[0].filename)
    chain: list[str] = []
    while error is not None and len(chain) < 5:
        chain.append(f"{type(error).__name__}: {str(error).strip()[:2000]}")
        error = error.__cause__
    for_cpu = any(_FOR_CPUS.search(at.filename) for at in stack)
    records.write("failed", chain=chain, code=code, ours=ours, unset=unset, for_cpu=for_cpu)
