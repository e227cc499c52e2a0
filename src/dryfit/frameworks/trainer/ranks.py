"""The ranks of a command line that starts accelerate or torchrun itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from dryfit.context import Site
from dryfit.job.command import Command
from dryfit.job.spec import Parallel
from dryfit.launch import visible_devices
from dryfit.options import Parsed
from dryfit.setting import UNKNOWN, Origin, Setting


def launched(command: Command, given: Mapping[str, Setting[object]], site: Site, on_cpu: bool = False) -> Command:
    """The command with the launcher's options `given`: as many ranks as they say, else one for each GPU."""
    launcher = Parsed(given)
    nodes = launcher.integer("num_machines", "nnodes")
    nodes = nodes if nodes.given else Setting("num_machines", 1, Origin("default"))
    processes, total = launcher.integer("nproc_per_node"), launcher.integer("num_processes")
    if total.given:
        each = total.value // nodes.value if total.value and nodes.value else None
        processes = replace(total, value=each or None, known=bool(each))
    elif not processes.given:
        processes = Setting("num_processes", 1, Origin("default")) if on_cpu else _one_for_each_gpu(command, site)
    return replace(command, launcher_options=given, processes=processes, nodes=nodes)


def _one_for_each_gpu(command: Command, site: Site) -> Setting[int]:
    if (visible := visible_devices(command.env)).value:
        return visible
    if site.this_machine:
        return Setting("num_processes", len(site.this_machine.gpus) or 1, Origin("default"))
    return Setting("num_processes", 1, Origin("assumed"))


def without_guess(parallel: Parallel) -> Parallel:
    """One GPU is a fair guess for a plain job, and none for a job that shards or splits its model."""
    is_split = parallel.engine != "ddp" or (parallel.sequence.value or 1) > 1 or (parallel.tensor.value or 1) > 1
    return (
        replace(parallel, processes=UNKNOWN) if is_split and parallel.processes.origin.syntax == "assumed" else parallel
    )
