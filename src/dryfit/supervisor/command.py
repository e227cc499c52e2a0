"""The argv and environment that start a JOB as its user would."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from dryfit.api.options import JobSource, StrPath
from dryfit.errors import UsageError
from dryfit.text import Text

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PYTHON = re.compile(r"python[\d.]*")


def command_of(job: JobSource, python: StrPath | None) -> tuple[list[str], dict[str, str]]:
    """`python` goes first on PATH, as if its environment had been activated."""
    argv, env = _argv(job), dict(os.environ)
    if python is not None:
        from dryfit.api.site import named_interpreter

        interpreter = named_interpreter(python).absolute()
        env["PATH"] = f"{interpreter.parent}{os.pathsep}{env.get('PATH', os.defpath)}"
        if _PYTHON.fullmatch(argv[0]):
            argv[0] = str(interpreter)
    if shutil.which(argv[0], path=env.get("PATH")) is None:
        raise UsageError(Text(f"{argv[0]} is not a program on PATH", f"PATH 中没有程序 {argv[0]}"))
    # Only bash can keep the probe on a PYTHONPATH that a script replaces, and it runs whatever sh runs.
    if Path(argv[0]).name == "sh" and shutil.which("bash") and _mentions_python_path(argv[1:]):
        argv[0] = "bash"
    return argv, env


def _argv(job: JobSource) -> list[str]:
    if isinstance(job, str):
        from dryfit.launch import read_script

        return ["bash", "-c", read_script(job, None, Path.cwd()).text]  # without the prompts of a paste
    if isinstance(job, os.PathLike):
        return _file_argv(Path(job))
    if len(job) == 1 and " " in job[0] and not shutil.which(job[0]):
        return ["bash", "-c", job[0]]
    return ["env", *job] if _ASSIGNMENT.match(job[0]) else list(job)


def _file_argv(file: Path) -> list[str]:
    if not file.is_file():
        raise UsageError(Text(f"{file} is not a file", f"{file} 不是文件"))
    if file.suffix.lower() == ".py":
        return ["python" if shutil.which("python") else "python3", str(file)]
    if file.suffix.lower() in (".yaml", ".yml", ".json"):
        from dryfit.api.load import read
        from dryfit.launch import invocation

        return invocation(read(file, Path.cwd()).commands[0])[0]
    with file.open("rb") as content:
        first = os.fsdecode(content.readline(1024))
    words = first[2:].split() if first.startswith("#!") else []
    if words and Path(words[0]).name == "env":
        words = [word for word in words[1:] if word != "-S"]
    return [*(words or ["bash"]), str(file)]


def _mentions_python_path(arguments: list[str]) -> bool:
    script = next((word for word in arguments if not word.startswith("-")), "")
    if "-c" in arguments:
        return "PYTHONPATH=" in script
    return Path(script).is_file() and b"PYTHONPATH=" in Path(script).read_bytes()
