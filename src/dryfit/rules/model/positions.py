"""Compares the longest sequence that the job can make with the model's positions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dryfit.core.edits import SetOption
from dryfit.core.errors import Unreadable
from dryfit.core.job import Job
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, Skipped
from dryfit.core.setting import Setting
from dryfit.core.text import Text, join
from dryfit.readers.context import Context
from dryfit.readers.model.model import Model

CHECK = Text("whether lengths fit the model's positions")


@dataclass(frozen=True)
class _Longest:
    """The longest row, or prompt. Without data to read, it is the most that the job's own limit allows."""

    tokens: int
    evidence: tuple[Evidence, ...]
    measured: bool
    margin: float = 0
    count: int | None = None  # of the rows that are too long


def check(context: Context) -> Iterator[Outcome]:
    job, model = context.job, context.model
    if model is None or job.task == "other" or job.model.config:
        return
    table = model.positions
    limit = table.usable if table else _nominal(job, model)
    if not limit:
        return
    generates = job.task in ("generate", "online") and not job.sequences.stops_at_limit
    new = (job.sequences.new_tokens.value or 0) if generates else 0
    # The last token of a generation is never fed back, and that of a shifted row is only a label.
    room = limit + (job.task == "generate" and new > 0) + job.sequences.shifted - new
    longest = _longest(context, room, counts_padding=table is not None)
    if longest is None or (generates and not new and longest.tokens <= room):
        if table:
            yield Skipped(CHECK, Text("the lengths that the job can reach are not known"))
        return
    if table or longest.measured:  # without a table, only rows that were read can be too long
        yield Checked(CHECK)
    if longest.tokens * (1 + longest.margin) > room and (table or (longest.measured and longest.tokens > room)):
        yield _overrun(job, model, limit, longest, new, room)


def _nominal(job: Job, model: Model) -> int | None:
    """Return the length that a rotary model was trained for, or None if the job or its config extends it."""
    config = model.text_config
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    extended = isinstance(scaling, dict) and scaling.get("factor") and scaling.get("rope_type") != "llama3"
    return None if extended or job.model.rope_scaling.value or config.get("alibi") else model.number("positions")


def _longest(context: Context, room: int, counts_padding: bool) -> _Longest | None:
    """Padding can overrun a table. A model without one only computes values for it that nothing uses."""
    sequences = context.job.sequences
    bound = sequences.max_length
    bounded = (Evidence.of(bound),) if bound.value else ()
    scans = [(spec, scan) for spec, scan in context.scans if not isinstance(scan, Unreadable) and scan.longest]
    if not scans:
        return (
            _Longest(bound.value, bounded, measured=False)
            if bound.value
            else _Longest(1, (), False)
            if room < 2
            else None
        )
    spec, scan = max(scans, key=lambda pair: pair[1].longest)
    margin = spec.encoder.margin if spec.encoder else 0
    if bound.value and scan.longest <= room and context.job.task not in ("generate", "online"):
        total = sum(length * rows for _, scan in scans for length, rows in scan.kept.items())
        packed = sequences.packing.value and not sequences.positions_restart
        if packed or (counts_padding and sequences.padding == "max_length"):
            return _Longest(min(bound.value, total) if packed else bound.value, bounded, measured=True)
    count = sum(scan.count_over(room) for _, scan in scans)
    place = scan.longest_at
    detail = Text("has {longest} tokens", longest=scan.longest)
    if count > 1:
        detail = Text("{detail}; {count:row(s)} are too long", detail=detail, count=count)
    record = Evidence(detail, place and str(place.file), record=place and place.record, doubt=spec.source.origin.doubt)
    # A row that was cut has exactly the limit's length, whatever the template.
    return _Longest(scan.longest, (record, *bounded), True, 0 if scan.longest == bound.value else margin, count)


def _overrun(job: Job, model: Model, limit: int, longest: _Longest, new: int, room: int) -> Finding:
    table, total = model.positions, longest.tokens + new
    sure = longest.tokens * (1 - longest.margin) > room if longest.measured else room < 2
    if new:
        message = Text("generation can run past the model's {limit} positions", limit=limit)
        why: str = Text(
            "{tokens} prompt + {new} new = {total} > {limit}. It takes an answer that runs long, in any row of the "
            "batch, which is why it looks random.",
            tokens=longest.tokens,
            new=new,
            total=total,
            limit=limit,
        )
    else:
        message = Text("rows reach {total} tokens, but the model has {limit} positions", total=total, limit=limit)
        why = ""
    if table:
        rows = Text("position table: {rows} rows", rows=table.rows)
        if table.reserved:
            rows = Text("{rows}, {reserved} of them reserved", rows=rows, reserved=table.reserved)
        source = Evidence(rows, table.file)
        shows = Text(
            'On a GPU it shows as "device-side assert triggered" or "CUDA error(719), unspecified launch failure".'
        )
    else:
        source = Evidence(f"{model.key('positions')}: {limit}", model.config_file)
        shows = Text("It has no position table to overrun, but was not trained that far.")
    new_tokens = (Evidence.of(job.sequences.new_tokens),) if new else ()
    return Finding(
        cause="position-out-of-range",
        severity="error" if table and (sure or (longest.measured and longest.tokens > room)) else "warning",
        confidence="certain" if sure else "likely" if longest.measured and longest.tokens > room else "possible",
        message=message,
        explanation=join((why, shows)),
        facts={"value": total, "limit": limit}
        | ({"prompt_tokens": longest.tokens, "new_tokens": new} if new else {})
        | ({"count": longest.count} if longest.count else {}),
        evidence=(*longest.evidence, *new_tokens, source),
        doubts=(job.model.source.origin.doubt,),
        fixes=(_fix(job, limit, longest.tokens, new, automatic=table is not None),),
    )


def _fix(job: Job, limit: int, tokens: int, new: int, automatic: bool) -> Fix:
    bound, new_tokens = job.sequences.max_length, job.sequences.new_tokens
    changes: list[tuple[Setting[int], int]]
    if not new:
        changes, effect = [(bound, limit)], Text("longer rows are cut or dropped")
    elif tokens < limit:
        changes, effect = [(new_tokens, limit - tokens)], Text("longer answers are cut")
    else:
        kept = min(new, limit // 2)
        changes = [(bound, limit - kept), *([(new_tokens, kept)] if kept < new else [])]
        effect = Text("longer prompts and answers are cut")
    if not all(setting.name for setting, _ in changes):
        return Fix(Text("keep each sequence within {limit} tokens", limit=limit))
    phrases = (Text("set {name} to {value}", name=setting.name, value=value) for setting, value in changes)
    edits = tuple(SetOption(*change) for change in changes) if automatic else ()
    return Fix(join(phrases, Text(" and ")), edits, effect, safe=True)
