"""What the ranks' collectives show: who is missing, who is in another call, and a trainer's known gather."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from dryfit.causes import CATALOGUE, defects
from dryfit.logs.case import Case, place, quote
from dryfit.logs.events import Event
from dryfit.logs.frames import Frame
from dryfit.report import Finding
from dryfit.text import Text, join

_WORK = re.compile(r"SeqNum=(\d{1,20}), OpType=(\w+)(?:, NumelIn=(\d{1,20}))?")
_GROUP = re.compile(r"PG (?:ID|GUID) [1-9]|PG [1-9]")
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED", "ALLTOALL_BASE", "ALLTOALL")
_PREFERENCE_TRAINER = re.compile(r"trl/trainer/(?:cpo|orpo)_trainer\.py")
_WHOLE_LOGITS = re.compile(r"gather_for_metrics\(policy_\w+_logits\)")


def compare_waits(finding: Finding, case: Case) -> Finding:
    """Each rank that times out says which call it was in."""
    waits: dict[int, tuple[Event, re.Match[str]]] = {}
    for event in (event for failure in case.failures for event in failure.events):
        if event.rank is not None and (work := _WORK.search(event.message)):
            waits.setdefault(event.rank, (event, work))
    calls: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, (_, work) in waits.items():
        calls[work.groups("")].append(rank)
    comparable = not any(call[1] in _POINT_TO_POINT for call in calls) and not _GROUP.search(case.reading.text)
    if len(calls) > 1 and len({call[0] for call in calls}) == 1 and comparable:
        odd, *_, usual = sorted(calls.values(), key=len)
        reason = Text(
            f"At the same sequence number, {name_ranks(odd)} made another call than {name_ranks(usual)}.",
            f"在同一个序号上，{name_ranks(odd)} 的调用与 {name_ranks(usual)} 不同。",
        )
        evidence = (quote(waits[odd[0]][0]), quote(waits[usual[0]][0]))
        return replace(case.recast(finding, "collective-mismatch", reason), evidence=evidence, facts={"rank": odd[0]})
    facts = {key: value for key, value in finding.facts.items() if key != "rank"}  # that rank only waited
    absent = absent_ranks(case, waits)
    if not absent:
        return replace(finding, facts=facts)
    message = Text(
        f"{len(waits)} ranks timed out waiting in a collective, and {name_ranks(absent)} reported nothing",
        f"{len(waits)} 个 rank 在集合通信中等待超时，而 {name_ranks(absent)} 没有任何报告",
    )
    suspect = replace(finding.evidence[0], rank=absent[0], line=None, detail=Text("reports no timeout", "没有报告超时"))
    return replace(finding, message=message, facts={**facts, "rank": absent[0]}, evidence=(suspect, *finding.evidence))


def absent_ranks(case: Case, waiting: Iterable[int]) -> list[int]:
    """The few ranks that did not time out. Where many did not, the log is only a part and tells nothing."""
    present = set(waiting)
    stated = case.mentions.number("world_size")
    seen = [event.rank for parsed in case.reading.logs for event in parsed.events if event.rank is not None]
    world = max(max(seen, default=0) + 1, stated.value or 0 if stated else 0)
    few = len(present) > 1 and world - len(present) <= max(1, world // 8)
    return sorted(set(range(world)) - present) if few else []


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as `rank 0-2, 5`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    return "rank " + ", ".join("-".join(map(str, run)) for run in runs)


def logits_gather(finding: Finding, case: Case) -> Finding:
    """Whether the failure lies in TRL's gather of whole logits. Any rank's traceback may be the one that shows it."""
    stacks = (failure.frames for failure in case.failures if not failure.survived)
    frame = next(filter(None, (_gathering(frames) for frames in stacks)), None)
    version = case.mentions.by_package.get("trl")
    defect = defects.LOGITS_GATHER
    if frame is None or not (_WHOLE_LOGITS.search(frame.source) or version is None or defect.affects(version)):
        return finding
    reason = Text(
        "The traceback passes through the gather of TRL's CPO or ORPO trainer.",
        "调用栈经过了 TRL 的 CPO 或 ORPO 训练器中的收集操作。",
    )
    found = case.recast(finding, defect.cause, reason)
    return replace(
        found,
        message=join([Text("trl 0.14 to 0.16", "trl 0.14 至 0.16"), defect.effect]),
        explanation=join([found.explanation, CATALOGUE[defect.cause].misleading]),
        evidence=(finding.evidence[0], place(frame, Text("gathers in", "收集位置："))),
        fixes=defects.logits_gather_fixes(case.mentions.by_package, {} if case.under_swift else None),
    )


def _gathering(frames: list[Frame]) -> Frame | None:
    for frame, called in pairwise(frames):
        of_logits = not frame.source or _WHOLE_LOGITS.search(frame.source)
        if _PREFERENCE_TRAINER.search(frame.file) and called.function.startswith("gather") and of_logits:
            return frame
    return None
