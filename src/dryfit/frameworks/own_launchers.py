"""What frameworks share that start torchrun themselves, from environment variables."""

from __future__ import annotations

import os
from dataclasses import replace

from dryfit.job.command import Command
from dryfit.options import Parsed
from dryfit.setting import Origin, Setting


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
