"""Variables that are meant for the job, and never reach it."""

from __future__ import annotations

import re

from dryfit.launch import findings
from dryfit.launch.record import Record
from dryfit.launch.state import State
from dryfit.launch.tokens import Slip
from dryfit.launch.traced import Spot

# Only the job reads these, so setting one without exporting it does nothing.
JOB_VARIABLE = re.compile(
    r"\w+_VISIBLE_DEVICES|NPROC_PER_NODE|NNODES|NODE_RANK|MASTER_(ADDR|PORT)|FORCE_TORCHRUN|USE_HF|"
    r"(VIDEO_)?MAX_PIXELS|PYTORCH_\w+|NCCL_\w+|OMP_NUM_THREADS|USE_MODELSCOPE_HUB"
)
_ASSIGNMENTS = re.compile(r"""(?:[\s\\]|#[^\n]*\n|\w+=(?:"[^"]*"|'[^']*'|[^\s"'])*(?=\s))*""")


def export_what_was_meant(state: State, record: Record, command: Spot) -> None:
    """Just above the command, such a variable has lost its backslash. Elsewhere it only earns a warning."""
    text = command.file.text
    idle = {
        name: variable.spot
        for name, variable in state.variables.items()
        if variable.spot and not variable.exported and JOB_VARIABLE.fullmatch(name)
        if not re.search(rf"\$\{{?[#!]?{name}\b|\(\([^\n]{{0,200}}\b{name}\b", variable.spot.file.text)
    }
    above = {
        name: spot
        for name, spot in idle.items()
        if spot.file is command.file and 0 < command.start - spot.end < 2000
        if _ASSIGNMENTS.fullmatch(text, spot.end, command.start)
    }
    if above and not ("NPROC_PER_NODE" in above or _shows_lost_backslash(record, above, command)):
        above = {}
    for name in above:
        state.export(name)
    if above:
        spot, mended = _mend(above, command)
        record.slips[spot] = Slip("unexported", spot.start, spot.end, mended)
    if rest := {name: spot for name, spot in idle.items() if name not in above}:
        record.say(findings.not_exported(rest, *_mend(rest, command)))


def _shows_lost_backslash(record: Record, above: dict[str, Spot], command: Spot) -> bool:
    """The assignments around it are continued, or the command has lost backslashes too."""
    text, start = command.file.text, min(spot.start for spot in above.values())
    continued = "\\\n" in text[max(start - 2, 0) : command.start] or re.match(
        r"\w+=", text[command.start : command.end]
    )
    return bool(continued) or any(command.start <= spot.start < command.end for spot in record.slips)


def _mend(names: dict[str, Spot], command: Spot) -> tuple[Spot, str | None]:
    """A line of `export` before the command, where the command begins a line."""
    before = command.file.text[: command.start].rpartition("\n")[2]
    return command._replace(end=command.start), None if before.strip() else f"export {' '.join(names)}\n{before}"
