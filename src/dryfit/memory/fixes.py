"""Finds and ranks the sets of changes that make a job fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, reduce

from dryfit.edits import Edit, SetOption
from dryfit.job.spec import Job
from dryfit.memory.levers import Change, Lever
from dryfit.memory.planning import Givens, plan_of
from dryfit.memory.step import peak
from dryfit.report import Fix
from dryfit.text import Text, join, size, zh

_MOST = 4

Choice = dict[int, int]  # for each lever that is pulled, how far


def ranked(job: Job, givens: Givens, levers: Sequence[Lever], fits: Callable[[int], bool]) -> tuple[Fix, ...]:
    """Each fix is enough by itself. One ranks by its most intrusive change."""

    @cache
    def peak_of(*pulled: tuple[int, int]) -> int:
        changed = reduce(lambda job, step: levers[step[0]][step[1]].apply(job), pulled, job)
        return peak(plan_of(changed, givens)).bytes

    def enough(choice: Choice) -> bool:
        return fits(peak_of(*sorted(choice.items())))

    strongest = {index: len(lever) - 1 for index, lever in enumerate(levers)}
    candidates = [{index: step} for index, step in strongest.items()]
    # Pull one lever after the other until it fits; then again, doing without each of those that it took.
    first = _gathered(strongest, enough)
    others = [_gathered({i: step for i, step in strongest.items() if i != left}, enough) for left in sorted(first)[-1:]]
    found = {tuple(sorted(_eased(c, enough).items())) for c in (*candidates, first, *others) if c and enough(c)}
    best = sorted(found, key=lambda pulled: (pulled[-1][0], len(pulled), pulled))[:_MOST]
    return tuple(_fix([levers[index][step] for index, step in pulled], peak_of(*pulled)) for pulled in best)


def _gathered(available: Choice, enough: Callable[[Choice], bool]) -> Choice:
    """The shortest run of levers that is enough, less those that it can spare. Empty if there is none."""
    choice: Choice = {}
    for index, step in available.items():
        choice[index] = step
        if enough(choice):
            break
    else:
        return {}
    for index in list(choice)[-2::-1]:
        without = {other: step for other, step in choice.items() if other != index}
        choice = without if enough(without) else choice
    return choice


def _eased(choice: Choice, enough: Callable[[Choice], bool]) -> Choice:
    """Each lever no further than it has to go, the most intrusive first."""
    for index in sorted(choice, reverse=True):
        milder = ({**choice, index: step} for step in range(choice[index]))
        choice = next((candidate for candidate in milder if enough(candidate)), choice)
    return choice


def _fix(changes: Sequence[Change], allocated: int) -> Fix:
    steps = join((change.summary for change in changes), Text(", ", "，"))
    return Fix(
        Text(f"{steps}: the peak falls to about {size(allocated)}", f"{zh(steps)}：峰值降至约 {size(allocated)}"),
        _merged([edit for change in changes for edit in change.edits]),
        join((change.consequence for change in changes), Text("; ", "；")),
    )


def _merged(edits: Sequence[Edit]) -> tuple[Edit, ...]:
    """Of two values for one option, the later stands."""
    keys = [(edit.setting.name, edit.setting.origin) if isinstance(edit, SetOption) else edit for edit in edits]
    return tuple(dict(zip(keys, edits, strict=True)).values())
