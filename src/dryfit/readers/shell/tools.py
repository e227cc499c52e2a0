"""What a few small programs would print, for the command substitutions that launch scripts use.

Each takes the arguments, the standard input and the folder, and gives None for a use that it does not cover.
"""

from __future__ import annotations

import getopt
import os
import posixpath
import re
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from dryfit.readers.shell.arithmetic import Incalculable, calculate
from dryfit.readers.shell.limits import MAX_VALUE, MAX_WORDS, Limit
from dryfit.readers.shell.words import unescape

_INTEGER = re.compile(r"-?\d{1,18}")


def _line(value: object) -> str:
    return f"{value}\n"


def _refuse(*_: object) -> int:
    raise Incalculable


def _sum(tokens: list[str]) -> str | None:
    if not tokens or not all(_INTEGER.fullmatch(token) or token in tuple("+-*/%()") for token in tokens):
        return None
    try:
        return _line(calculate(" ".join(t if t in "+-*/%()" else str(int(t)) for t in tokens), _refuse, _refuse))  # type: ignore[arg-type]
    except Incalculable:
        return None


def _echo(args: list[str], stdin: str, cwd: Path) -> str:
    options = ""
    while args and re.fullmatch("-[neE]+", args[0]):
        options, args = options + args[0], args[1:]
    return (unescape(" ".join(args)) if "e" in options else " ".join(args)) + ("" if "n" in options else "\n")


def _printf(args: list[str], stdin: str, cwd: Path) -> str | None:
    count = len(re.findall(r"%[sd]|%0?\dd", args[0])) if args else 0
    if not args or count != args[0].count("%") or (count and (len(args) - 1) % count):
        return None
    if len(args) * len(args[0]) > MAX_VALUE:
        raise Limit.of_value()
    values = iter(args[1:])
    template = unescape(args[0]) * ((len(args) - 1) // count if count else 1)
    return re.sub(r"%(0?)(\d?)[sd]", lambda m: next(values, "").rjust(int(m[2] or 0), m[1] or " "), template)


def _dirname(args: list[str], stdin: str, cwd: Path) -> str | None:
    return _line(posixpath.dirname(args[-1].rstrip("/") or args[-1][:1]) or ".") if args else None


def _basename(args: list[str], stdin: str, cwd: Path) -> str | None:
    if not 0 < len(args) < 3 or args[0].startswith("-"):
        return None
    name = posixpath.basename(args[0].rstrip("/")) or args[0][:1]
    return _line(name.removesuffix(args[1] if args[1:] else "") or name)


def _realpath(args: list[str], stdin: str, cwd: Path) -> str | None:
    return _line(os.path.realpath(cwd / args[-1])) if args and "\0" not in args[-1] else None


def _seq(args: list[str], stdin: str, cwd: Path) -> str | None:
    separator = "\n"
    if args and args[0].startswith("-s"):
        separator, args = (args[0][2:], args[1:]) if args[0][2:] else ("".join(args[1:2]), args[2:])
    if not 0 < len(args) < 4 or not all(map(_INTEGER.fullmatch, args)):
        return None
    first, step, last = int(args[0]) if args[1:] else 1, int(args[1]) if args[2:] else 1, int(args[-1])
    numbers = range(first, last + (1 if step > 0 else -1), step or 1)
    if len(numbers) * len(separator or " ") > MAX_WORDS:
        raise Limit.of_words()
    return _line(separator.join(map(str, numbers)))


def _date(args: list[str], stdin: str, cwd: Path) -> str | None:
    """Today's date, as scripts use it to name an output folder."""
    if len(args) != 1 or not re.fullmatch(r"\+([\w .:-]|%[YymdHMSFTs])*", args[0], re.A):
        return None
    return _line(time.strftime(args[0][1:].replace("%s", str(int(time.time())))))


def _tr(args: list[str], stdin: str, cwd: Path) -> str | None:
    sets = [unescape(arg) for arg in args]
    if len(sets) != 2 or len(sets[1]) != 1:
        return None
    if sets[0] in ("-cd", "-dc"):
        return sets[1] * stdin.count(sets[1])
    return stdin.replace(sets[1], "") if sets[0] == "-d" else stdin.replace(*sets) if len(sets[0]) == 1 else None  # type: ignore[arg-type]


def _wc(args: list[str], stdin: str, cwd: Path) -> str | None:
    count = {"-l": stdin.count("\n"), "-w": len(stdin.split()), "-c": len(stdin)}.get(" ".join(args))
    return None if count is None else _line(count)


def _getopt(args: list[str], stdin: str, cwd: Path) -> str | None:
    """The arguments in the order and with the quotes that util-linux gives them. Optional values are not covered."""
    try:
        own, given = getopt.getopt(args, "o:l:n:aq", ["options=", "longoptions=", "name=", "alternative", "quiet"])
        letters = "".join(value for name, value in own if name in ("-o", "--options"))
        words = ",".join(value for name, value in own if name in ("-l", "--longoptions")).replace(" ", "").split(",")
        found, rest = getopt.gnu_getopt(given, letters, [word.replace(":", "=") for word in words if word])
    except getopt.GetoptError:
        return None
    if not own or "::" in letters + "".join(words):
        return None
    takes_value = {f"--{word[:-1]}" for word in words if word.endswith(":")}
    takes_value.update(f"-{letter}" for letter in re.findall("(.):", letters))
    listed = [word for name, value in found for word in ([name, value] if name in takes_value else [name])]
    return _line(" " + shlex.join([*listed, "--", *rest]))


def _awk(args: list[str], stdin: str, cwd: Path) -> str | None:
    """The output of the one awk idiom that counts the GPUs in a list."""
    counts = re.fullmatch(r"-F(.)\{printNF;?\}", "".join(args).replace(" ", ""))
    return "".join(_line(len(line.split(counts[1])) if line else 0) for line in stdin.splitlines()) if counts else None


TOOLS: dict[str, Callable[[list[str], str, Path], str | None]] = {
    "awk": _awk,
    "basename": _basename,
    "bc": lambda args, stdin, cwd: None if args else _sum(re.findall(r"\d+|\S", stdin)),
    "cat": lambda args, stdin, cwd: None if args else stdin,
    "date": _date,
    "dirname": _dirname,
    "echo": _echo,
    "expr": lambda args, stdin, cwd: _sum(args),
    "getopt": _getopt,
    "printf": _printf,
    "pwd": lambda args, stdin, cwd: _line(os.path.realpath(cwd) if args == ["-P"] else cwd),
    "readlink": lambda args, stdin, cwd: _realpath(args, stdin, cwd) if args[:1] in (["-f"], ["-e"], ["-m"]) else None,
    "realpath": _realpath,
    "seq": _seq,
    "tr": _tr,
    "wc": _wc,
}
READ_INPUT = frozenset(("awk", "bc", "cat", "tr", "wc"))
