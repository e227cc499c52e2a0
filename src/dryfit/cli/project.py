"""The causes to ignore: those on the command line, and those under `[tool.dryfit]` in the nearest pyproject.toml."""

from __future__ import annotations

import sys
from argparse import Namespace
from difflib import get_close_matches
from pathlib import Path

from dryfit.errors import UsageError
from dryfit.text import Text


def ignored(args: Namespace) -> list[str]:
    causes = [cause for given in getattr(args, "ignore", ()) for cause in given.split(",")] + _configured()
    if causes:
        from dryfit.causes import CATALOGUE

        for cause in causes:
            if cause not in CATALOGUE:
                near = get_close_matches(cause, list(CATALOGUE), 1)
                raise UsageError(
                    Text(
                        f"cannot ignore {cause}: " + (f"did you mean {near[0]}?" if near else "see `dryfit causes`"),
                        f"无法忽略 {cause}：" + (f"是否想写 {near[0]}？" if near else "参见 `dryfit causes`"),
                    )
                )
    return causes


def _configured() -> list[str]:
    here = Path.cwd()
    path = next((p for folder in (here, *here.parents) if (p := folder / "pyproject.toml").is_file()), None)
    if path is None or b"dryfit" not in path.read_bytes():
        return []
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        causes = tomllib.loads(path.read_text("utf-8-sig")).get("tool", {}).get("dryfit", {}).get("ignore", [])
    except (ValueError, AttributeError) as error:
        raise UsageError(Text(f"cannot read {path}: {error}", f"无法读取 {path}：{error}")) from error
    if not isinstance(causes, list):
        raise UsageError(Text(f"{path}: tool.dryfit.ignore must be a list", f"{path}：tool.dryfit.ignore 必须是列表"))
    return list(map(str, causes))
