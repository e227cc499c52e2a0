"""The environment that carries the probe into a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from dryfit.probe.children import BOOT, with_probe
from dryfit.probe.records import FOLDER_VARIABLE
from dryfit.probe.start import PLUGINS_VARIABLE

_BASH_HOOK = str(Path(BOOT, "keep_path.bash"))


def probed_environment(env: Mapping[str, str], node: Path, plugins: Sequence[str]) -> dict[str, str]:
    probed = {
        **env,
        "PYTHONPATH": with_probe(env.get("PYTHONPATH")),
        FOLDER_VARIABLE: str(node),
        PLUGINS_VARIABLE: " ".join(plugins),
        "DRYFIT_BOOT": BOOT,
        "BASH_ENV": _BASH_HOOK,
    }
    if env.get("BASH_ENV", _BASH_HOOK) != _BASH_HOOK:
        probed["DRYFIT_BASH_ENV"] = env["BASH_ENV"]
    return probed


def probed_command(argv: Sequence[str]) -> list[str]:
    """`env PYTHONPATH=. python ...` is the one way in which a bare command replaces the path."""
    if Path(argv[0]).name != "env":
        return list(argv)
    prefix = "PYTHONPATH="
    return [prefix + with_probe(word.removeprefix(prefix)) if word.startswith(prefix) else word for word in argv]
