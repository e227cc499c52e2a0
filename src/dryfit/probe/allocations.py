"""Recognises a failed allocation under its many names, while the process can still be asked what was free."""

from __future__ import annotations

import ast
import linecache
import re
import sys
from contextlib import suppress
from traceback import walk_tb
from types import FrameType
from typing import Any

from . import frames, records, steps

_NAMES = (
    ("pinned", r"cudaHostAlloc|cudaHostRegister|pinned memory"),
    ("host", r"DefaultCPUAllocator|^_?\w*MemoryError(?<!OutOfMemoryError)|std::bad_alloc|Cannot allocate memory"),
    ("gpu", r"(CUDA|HIP|NPU|XPU)( error:| failure \d*| driver error:)? '?out of memory|Out of memory error on GPU"),
    ("gpu", r"CU(BLAS|DNN|SPARSE|SOLVER)_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation"),
)
# These mean a failed allocation only when the line that raised them allocates.
_DISGUISES = r"CUDA driver error: invalid argument|NVML_SUCCESS == r INTERNAL ASSERT FAILED"
_SIZE = re.compile(r"(?:allocate|memory of) ([\d.]+) ?(bytes|[KMGTPE]?i?B)\b", re.IGNORECASE)
_FACTORY = re.compile(r"(new_)?(empty|zeros|ones|full|rand|randn)(_like)?")
_ARITHMETIC = (ast.Name, ast.Attribute, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Starred)
_SYNTAX = (*_ARITHMETIC, ast.Subscript, ast.Slice, ast.Index, ast.keyword, ast.operator, ast.unaryop, ast.Load)
_SIZE_QUERIES = ("numel", "nelement", "size", "len", "int", "list", "tuple", "max", "min")


def record(error: BaseException) -> None:
    for link in _chain(error):
        text = f"{type(link).__name__}: {link}"
        positions = list(walk_tb(link.__traceback__))[::-1]
        named = next(((pool, match) for pool, name in _NAMES for match in re.finditer(name, text)), None)
        disguise = re.search(_DISGUISES, text)
        if not positions or not (named or disguise):
            continue
        requested = _stated_size(text) or _computed_size(*positions[0])
        if named:
            pool, match = named
        elif disguise and requested:
            pool, match = "gpu", disguise
        else:
            continue
        caller, user = frames.call_site(positions)
        free = _free_on_gpu() if pool == "gpu" else _free_on_host()
        fields = {"pool": pool, "name": match[0], "disguised": not named, "requested": requested, "free": free}
        records.write("allocation", caller=caller, user=user, step=steps.current(), **fields)
        return


def _chain(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__  # not __context__: an allocation that the job recovered from did not end it
    return links


def _stated_size(text: str) -> int | None:
    match = _SIZE.search(text)
    return int(float(match[1]) * 1024 ** "BKMGTPE".index(match[2][0].upper())) if match else None


def _computed_size(frame: FrameType, line: int) -> int | None:
    """Repeat the line's `torch.empty(...)` on the meta device, if its arguments are plain arithmetic on sizes."""
    with suppress(Exception):
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))):
            if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or 0) and _allocates(node):
                node.keywords = [keyword for keyword in node.keywords if keyword.arg not in ("device", "pin_memory")]
                node.keywords.append(ast.keyword("device", ast.Constant("meta")))
                code = compile(ast.fix_missing_locations(ast.Expression(node)), "<allocation>", "eval")
                tensor = eval(code, frame.f_globals, frame.f_locals)
                return int(tensor.numel() * tensor.element_size())
    return None


def _allocates(call: ast.Call) -> bool:
    inner = [node for node in ast.walk(call) if node is not call]
    return bool(_FACTORY.fullmatch(_name(call))) and all(
        _name(node) in _SIZE_QUERIES if isinstance(node, ast.Call) else isinstance(node, _SYNTAX) for node in inner
    )


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _free_on_gpu() -> int | None:
    torch: Any = sys.modules.get("torch")
    with suppress(Exception):  # the context may have died with the error
        if torch.cuda.is_initialized():
            return int(torch.cuda.mem_get_info()[0])
    return None


def _free_on_host() -> int | None:
    """The least of what the machine, the container and `ulimit -v` have left."""
    import resource

    left = []
    with suppress(OSError, ValueError):
        left.append(_number("/proc/meminfo", r"MemAvailable:\s+(\d+)") * 1024)
    with suppress(OSError, ValueError):
        left.append(_number("/sys/fs/cgroup/memory.max") - _number("/sys/fs/cgroup/memory.stat", r"\banon (\d+)"))
    with suppress(OSError, ValueError):
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        if limit != resource.RLIM_INFINITY:
            left.append(limit - _number("/proc/self/status", r"VmSize:\s+(\d+)") * 1024)
    return min(left, default=None)


def _number(path: str, pattern: str = r"(\d+)") -> int:
    with open(path) as file:
        match = re.search(pattern, file.read())
    return int(match[1] if match else "")
