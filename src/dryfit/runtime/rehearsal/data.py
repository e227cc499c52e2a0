"""What the pass over the whole dataset found, and how much it covered."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dryfit.catalog.causes import CATALOGUE, known_cause
from dryfit.core.causes import Cause
from dryfit.core.remedy import RUN, Remedy
from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, Skipped
from dryfit.core.text import Text, join
from dryfit.runtime.observed.rows import datasets
from dryfit.runtime.rehearsal.run_result import Record, RunResult

_MESSAGES: dict[Cause, Text] = {
    "token-id-out-of-range": Text("the job feeds token id {value} to an embedding of {limit} rows"),
    "label-out-of-range": Text("the job feeds label {value} to a model with {limit} classes"),
    "position-out-of-range": Text("the job needs {value} positions, and the model's table has {limit}"),
}
_RAISED = {
    "map": Text("the function given to `map` or `filter` raises {error} on it"),
    "loop": Text("the script raises {error} on it"),
    "dataset": Text("the dataset raises {error} when it is read"),
    "collator": Text("the collator raises {error} on it"),
    "batch": Text("the collator raises {error} on these records together"),
    "stream": Text("the loader raises {error} on the batch that holds it"),
}
_LEFT_OVER, _LAST_BATCHES = 0.1, 16  # the share and the rows that a sampler may drop to fill its batches
_ONE_RECORD = Text("Other records pass. This one may lack a field, or hold a null or a value of another form.")
_CORRECT = Fix(Text("correct or remove such records, or make the code handle them"))
_AS_LOADED = Text("Rows are counted as the loader holds them, after any shuffle, filter or packing by the job.")


def faults(result: RunResult) -> Iterator[Finding]:
    by_cause = defaultdict(list)
    for record in (*result.of("fault"), *(suspect for suspect in result.of("suspect") if _proven(result, suspect))):
        by_cause[known_cause(record["cause"])].append(record)
    for cause, records in by_cause.items():
        first = min(records, key=lambda record: record.get("records", [0]))
        found = Finding(
            cause=cause,
            message=_MESSAGES[cause].format(value=first["value"], limit=first["limit"]),
            facts={"value": first["value"], "limit": first["limit"]},
            fixes=CATALOGUE[cause].fixes,
        )
        yield _in_generation(found, first) if "call" in first else _in_rows(found, records)


def as_ruled(outcomes: Sequence[Outcome], ruled: Sequence[Outcome]) -> list[Outcome]:
    """A failed run's outcomes, with the rules' own finding for each fault in the rows that they can see too."""
    errors = [each for each in ruled if isinstance(each, Finding) and each.severity == "error"]
    by_cause = {each.cause: each for each in errors if each.cause in _MESSAGES and any(e.record for e in each.evidence)}
    return [by_cause.get(each.cause, each) if isinstance(each, Finding) else each for each in outcomes]


def silent_faults(result: RunResult, ruled: Sequence[Outcome]) -> list[Outcome]:
    """The faults of the rows that a crash does not hide. A run that reached its model has judged the model's limits."""
    found = (each for each in ruled if isinstance(each, Finding) and each.severity != "note")
    judged = _MESSAGES.keys() - (() if result.first("forward") else {"token-id-out-of-range"})
    return [each for each in found if each.cause not in judged and any(e.record for e in each.evidence)]


def as_fed(result: RunResult, ruled: Sequence[Outcome]) -> list[Outcome]:
    """The rules' outcomes for a run that finished. A hand-written loop is blamed only for what it feeds its model."""
    if any(step["trainer"] for step in result.of("trained")):
        return list(ruled)
    survived = {suspect["cause"] for suspect in result.of("suspect")}

    def is_spared(finding: Finding) -> bool:
        value, limit = finding.facts.get("value"), finding.facts.get("limit")
        is_label = finding.cause == "position-out-of-range" and isinstance(limit, int) and value == limit + 1
        return finding.cause in survived or is_label  # the last token of a row may be only a label

    kept = [each for each in ruled if not (isinstance(each, Finding) and is_spared(each))]
    return list(map(_may_be_cut, kept)) if result.first("generator") else kept


def _may_be_cut(outcome: Outcome) -> Outcome:
    """The loop never got a generator's later batches, so it may cut those that are too long."""
    if isinstance(outcome, Finding) and outcome.cause == "position-out-of-range":
        return replace(outcome, severity="warning", confidence="possible")
    return outcome


def _proven(result: RunResult, suspect: Record) -> bool:
    """Whether the job's own loop failed on a suspect batch: a guard caught it, or an error names the limit."""
    errors = " ".join(failure["chain"][0] for failure in result.of("failed"))
    guarded = any(violation["cause"] == suspect["cause"] for violation in result.of("violation"))
    return guarded or str(suspect["limit"]) in re.findall(r"\d+", errors)


def _in_rows(found: Finding, records: list[Record]) -> Finding:
    """The finding with its rows. Each rank checked its own share, and the ranks of one group have the same share."""
    shares = {tuple(record["records"]): record["count"] for record in records}
    count, key = sum(shares.values()), records[0]["key"]
    rows = sorted({row for share in shares for row in share})
    detail = Text("its {key} are more than the model can take", key=key)
    return replace(
        found,
        explanation=Text("Seen in {count:row(s)}. {as_loaded}", count=count, as_loaded=_AS_LOADED),
        facts={**found.facts, "count": count},
        evidence=tuple(Evidence(detail, record=row) for row in rows[:5]),
    )


def _in_generation(found: Finding, record: Record) -> Finding:
    where = Evidence(Text("call {call} of generate()", call=record["call"]), *record["user"][:2])
    if "new_tokens" not in record:
        return replace(found, evidence=(where,))
    total = f"{record['prompt']} + {record['new_tokens']} = {record['value']} > {record['limit']}"
    return replace(
        found,
        explanation=Text("Prompt and new tokens: {total}. It crashes only when an answer runs that long.", total=total),
        facts={**found.facts, "prompt": record["prompt"], "new_tokens": record["new_tokens"]},
        evidence=(where,),
    )


def at_failed_rows(result: RunResult, finding: Finding) -> Finding:
    """The diagnosis of an error in the job's data code, with the records on which it raised and the user's line."""
    raised = " ".join(line for failure in result.of("failed") for line in failure["chain"])
    # An earlier error may be one that the job caught.
    failed = next((each for each in reversed(result.of("data-failed")) if each["error"] in raised), None)
    if failed is None:
        return finding
    return _at_rows(finding, failed)


def unreached_faults(result: RunResult) -> Iterator[Finding]:
    """An error in a loader that the loop's few steps did not reach. One on its first record may lie in its set-up."""
    for failed in result.of("data-would-fail")[:1]:
        if min(failed["records"]) > 1:
            message = Text("the evaluation data raises {error}", error=failed["error"])
            found = _at_rows(Finding(cause="dataset-schema", severity="warning", message=message), failed)
            effect = Text("It is in the evaluation data, which the loop's first steps do not reach.")
            yield replace(found, confidence="likely", explanation=join([effect, found.explanation]), fixes=(_CORRECT,))


def _at_rows(finding: Finding, failed: Record) -> Finding:
    lengths = dict(zip(failed["records"], failed["lengths"], strict=False))
    wrong = _RAISED[failed["stage"]].format(error=failed["error"])
    details = {row: Text("{tokens:token(s)}; {wrong}", tokens=size, wrong=wrong) for row, size in lengths.items()}
    rows = [Evidence(details.get(row, wrong), failed["file"], record=row) for row in failed["records"]]
    known = {(Path(each.file).name, each.line) for each in finding.evidence if each.file}
    if failed["user"] and (Path(failed["user"][0]).name, failed["user"][1]) not in known:
        rows.append(Evidence(Text("raises {error}", error=failed["error"]), *failed["user"][:2]))
    finding = replace(
        finding, evidence=(*finding.evidence, *rows), facts={"records": failed["records"], **finding.facts}
    )
    # Where other records are fine, it is not the names of the columns that are wrong.
    if not (failed["others_pass"] and finding.cause in ("dataset-schema", "unknown")):
        return finding
    message = Text(
        "the job's data code raises {error} on record {first}", error=failed["error"], first=failed["records"][0]
    )
    return replace(finding, message=message, explanation=_ONE_RECORD, fixes=(_CORRECT,))


def coverage(result: RunResult) -> Iterator[Outcome]:
    """How much of each dataset was observed."""
    for data in datasets(result.observation):
        rows, total = data.records, data.total
        if any(sweep["written"] for sweep in result.of("sweep")) or result.first("generator"):
            yield Checked(Text("{rows:row(s)} through the collator, uncut", rows=rows), "rows")
        else:
            yield Checked(Text("{rows:row(s)} as the model got them", rows=rows), "rows")
        if not data.labelled and result.first("trained") and data.spec.role != "eval":
            yield Skipped(Text("the labels"), Text("the job makes them after the collator, or they are not tokens"))
        is_unscored = not (result.first("trained") or getattr(data.spec.encoder, "scores_padding", False))
        if data.labelled and is_unscored and data.spec.role == "train":
            yield Skipped(Text("whether the padding is trained"), Text("the job's loss was not seen"))
        if data.whole and total and total - rows > _LEFT_OVER * total + _LAST_BATCHES:
            drawn = Text("the job's sampler gave {rows:,} of {total:,} records in one epoch", rows=rows, total=total)
            yield Skipped(Text("the rest of the dataset"), drawn)
        if not data.whole and any(sweep["written"] or total for sweep in result.of("sweep")):
            covered = Text("the stream did not end within {rows:,} rows, and may be endless", rows=rows)
            if total:
                covered = Text("{rows:,} of {total:,} rows were covered", rows=rows, total=total)
            yield Skipped(
                Text("the rest of the dataset"),
                Text("{covered}; raise --data-seconds, or run `dryfit check`", covered=covered)
                if total
                else Text("{covered}; if it has more records, raise --data-seconds", covered=covered),
                "rows",
                more_time(result, total / max(rows, 1) if total else None),
            )
    is_counted = any(data.total and data.spec.role != "eval" for data in datasets(result.observation))
    if not is_counted and any(sweep["rows"] and not sweep["written"] for sweep in result.of("sweep")):
        yield Skipped(Text("the ids and lengths of the dataset"), Text("its collator gives no token ids"), "rows", RUN)
    for key in sorted({record["key"] for record in result.of("unread")}):
        reason = Text("the model also trains on it, and dryfit takes another field of the batch for the rows")
        yield Skipped(Text("the rows in `{key}`", key=key), reason, "rows", RUN)
    for suspect in {record["cause"]: record for record in result.of("suspect")}.values():
        key, value, limit = suspect["key"], suspect["value"], suspect["limit"]
        yield Skipped(
            Text("what the loop does to each batch"),
            Text(
                "the loader gives {key} that reach {value}, where the model's limit is {limit}; the loop was given "
                "one such batch, and did not fail",
                key=key,
                value=value,
                limit=limit,
            ),
        )


def more_time(result: RunResult, factor: float | None = None) -> Remedy:
    """A rehearsal with time for `factor` times as many rows, plus 50%."""
    if factor is None:
        return Remedy("rehearse", ("--data-seconds SECONDS",))
    seconds = math.ceil(1.5 * factor * result.launch.plan.data_seconds)
    return Remedy("rehearse", (f"--data-seconds {seconds}", *[f"--timeout {2 * seconds}"] * (seconds > 300)))
