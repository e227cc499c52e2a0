"""What frameworks share that have a launcher of their own, and are often run from a clone."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from dryfit.artifacts.environment import parse_version
from dryfit.job.command import Command
from dryfit.options import Parsed
from dryfit.setting import Origin, Setting

RANK_LAUNCHERS = ("torchrun", "deepspeed", "accelerate")  # under these, a framework starts no ranks itself


def variables(command: Command) -> Parsed:
    """What the job exports, over what it would inherit from the shell that started dryfit."""
    inherited = {name: Setting(name, value, Origin("env", spelling=name)) for name, value in os.environ.items()}
    return Parsed({**inherited, **command.env})


def ranks_from(command: Command, otherwise: Setting[int]) -> Command:
    """With the ranks that NPROC_PER_NODE and NNODES ask for. `otherwise` stands for the first where it is not set."""
    exported = variables(command)
    processes, nodes = exported.integer("NPROC_PER_NODE"), exported.integer("NNODES")
    return replace(
        command,
        processes=processes if processes.given else otherwise,
        nodes=nodes if nodes.given else Setting("NNODES", 1),
    )


def clone_version(path: Path | None) -> Version | None:
    """The version that a module of a clone states, where no metadata does."""
    found = path and re.search(r"""^(?:__version__|VERSION) = ['"](.+)['"]""", path.read_text("utf-8"), re.MULTILINE)
    return parse_version(found[1]) if found else None


def home_of(config: Path | None) -> Origin:
    """Where `fix` adds an option: in the job's config if it has one."""
    return Origin("json" if config.suffix == ".json" else "yaml", str(config)) if config else Origin("flag")
