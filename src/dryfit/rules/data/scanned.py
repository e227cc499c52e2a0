"""A dataset's scan, with methods that turn its faults into findings and fixes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dryfit.core.causes import Cause
from dryfit.core.edits import SetAside, is_few
from dryfit.core.encoding import Mark
from dryfit.core.job import DataSpec
from dryfit.core.report import Confidence, Evidence, Finding, Fix, Severity
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.scan import Fault, Place, Scan
from dryfit.readers.scan.result import EXAMPLES, Sample
from dryfit.readers.tokenizer.formats import has_turns
from dryfit.rules.data.given_rows import with_endings
from dryfit.rules.data.sources import are_exchanges, sources_of

_IMAGE_MARKERS = 3  # a masked image has at most a start, a placeholder and an end
_APPROXIMATE = Text("the framework's template is only approximated")
_SAMPLED = Text("only the first records were read, and the rest may differ")


def at(place: Place, detail: str) -> Evidence:
    return Evidence(detail, str(place.file), record=place.record)


def has_masked_prompt(sample: Sample) -> bool:
    """Whether trained tokens follow masked text. Some scripts train the markers around a masked prompt."""
    trained = [index for index, (_, mark) in enumerate(sample.parts) if mark is Mark.TRAINED]
    if not trained:
        return False
    between = (ids for ids, mark in sample.parts[trained[0] : trained[-1]] if mark is Mark.MASKED)
    is_more_than_bos = sum(len(ids) for ids, _ in sample.parts[: trained[0]]) > 1
    return is_more_than_bos or any(len(set(ids)) > _IMAGE_MARKERS for ids in between)


@dataclass(frozen=True)
class Scanned:
    context: Context
    spec: DataSpec
    scan: Scan
    pooled: tuple[Scanned, ...] = ()  # the datasets that it adds up, if several; `spec` is then the first one's

    @property
    def parts(self) -> tuple[Scanned, ...]:
        return self.pooled or (self,)

    @property
    def margin(self) -> float:
        return max((part.spec.encoder.margin for part in self.parts if part.spec.encoder), default=0.0)

    @property
    def has_labels(self) -> bool:
        """Whether the job trains on the rows' own tokens."""
        return self.context.job.task in ("pretrain", "sft", "preference", "kto") and self.spec.role != "prompts"

    @cached_property
    def texts(self) -> list[str]:
        """The sampled rows as text. Without a tokenizer they are empty."""
        tokenizer = self.context.tokenizer
        known = range(tokenizer.size) if tokenizer else ()
        return [tokenizer.decode(filter(known.__contains__, s.ids)) if tokenizer else "" for s in self.scan.samples]

    @cached_property
    def has_written_turns(self) -> bool:
        """Whether most sampled records are a question and its answer that were joined into one row beforehand."""
        samples = self.scan.samples
        if self.scan.pretokenized and self.context.job.task == "preference":
            return True  # the sides of a pair are answers, whatever marks them
        if self.scan.pretokenized:
            known = zip(samples, self.texts, are_exchanges(self.texts, sources_of(self.spec)), strict=True)
            found = [is_exchange or has_masked_prompt(s) or has_turns(text) for s, text, is_exchange in known]
        else:
            found = [any(has_turns(value) for value in s.record.values() if type(value) is str) for s in samples]
        return 2 * sum(found) >= max(len(found), 1)

    def count(self, *faults: Fault) -> int:
        return min(
            sum(self.scan.faults[fault].count for fault in faults if fault in self.scan.faults), self.scan.records
        )

    def severity(self, count: int) -> Severity:
        """The severity of a silent fault: an error if it affects at least half of the training records."""
        return "error" if 2 * count >= self.scan.records and self.spec.role != "eval" else "warning"

    def share(self, count: int) -> Text:
        """Such as "3 of 200 records"."""
        total = self.scan.records
        if self.scan.sampled:
            return Text("{count:,} of {total:sampled record(s)}", count=count, total=total)
        if count == total:
            everything = Text("all {total:,} records", total=total)
            return everything if total > 1 else Text("the only record")
        return Text("{count:,} of {total:,} records", count=count, total=total)

    def finding(
        self,
        faults: Sequence[Fault],
        message: str,
        *,
        severity: Severity | None = None,
        confidence: Confidence | None = None,
        explanation: str = "",
        facts: Mapping[str, object] | None = None,
        evidence: Sequence[Evidence] = (),
        fixes: Sequence[Fix] = (),
        cause: Cause | None = None,
    ) -> Finding:
        """One finding for `faults`, which lists the first records with their reasons. No record may have two."""
        count = self.count(*faults)
        places = sorted(
            (place, fault) for fault in faults if fault in self.scan.faults for place in self.scan.faults[fault].first
        )[:EXAMPLES]
        return Finding(
            cause=cause or faults[0].cause,
            message=message,
            severity=severity or ("error" if faults[0].fatal else self.severity(count)),
            confidence=confidence or "certain",
            doubts=(
                _APPROXIMATE if self.margin and confidence != "certain" else "",
                _SAMPLED if self.scan.sampled and not faults[0].fatal else "",
            ),
            explanation=explanation,
            facts={
                "count": count,
                "sampled" if self.scan.sampled else "total": self.scan.records,
                "records": [p.record for p, _ in places],
                **(facts or {}),
            },
            evidence=(
                *(at(place, fault.reason) for place, fault in places),
                *evidence,
                *dict.fromkeys(Evidence.of(part.spec.source) for part in self.parts if part.count(*faults)),
            ),
            fixes=tuple(fixes),
        )

    def set_aside(self, *faults: Fault) -> list[Fix]:
        """The fix that moves these records aside. None if they are most of the data: then the job is wrong."""
        count = self.count(*faults)
        if not count or 2 * count > self.scan.records or self.scan.sampled:
            return []
        files = {file: None for fault in faults if fault in self.scan.faults for file in self.scan.faults[fault].files}
        is_local = all(part.spec.files for part in self.parts if part.count(*faults))
        edits = tuple(SetAside(file, faults[0].cause) for file in files if is_local)
        left = self.scan.records - count
        return [
            Fix(
                Text("set {count:record(s)} aside", count=count),
                edits,
                Text("{left:record(s)} left", left=left),
                safe=is_few(count, self.scan.records),
            )
        ]


def encoded_data(context: Context) -> list[Scanned]:
    """The scans of all datasets, merged by role, so that a wrong limit or tokenizer is reported once."""
    groups: dict[tuple[bool, str, bool], list[Scanned]] = {}
    for spec, scan in context.scans:
        if isinstance(scan, Scan) and scan.lengths:
            key = spec.role == "eval", spec.role, scan.pretokenized
            groups.setdefault(key, []).append(Scanned(context, spec, with_endings(scan, context)))
    pools = []
    for _, parts in sorted(groups.items()):
        whole = Scan()
        for part in parts:
            whole.extend(part.scan, 0)
        pools.append(Scanned(context, parts[0].spec, whole, tuple(parts)))
    return pools
