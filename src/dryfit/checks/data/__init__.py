"""The rules about a job's data sets, from their files to the labels that the model is trained on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from dryfit.context import Context
from dryfit.errors import Unreadable
from dryfit.report import Evidence, Finding, Outcome, Skipped, unreadable
from dryfit.text import Text

DATA = Text("the data", "数据")
ENCODING = Text("the data's tokens and labels", "数据的 token 与标签")


def check(context: Context) -> Iterator[Outcome]:
    if not context.job.data:
        return
    from dryfit.checks.data import labels, lengths, loading, records, template
    from dryfit.checks.data.scanned import Scanned

    for spec, scan in context.scans:
        if isinstance(scan, Unreadable):
            yield unreadable(DATA, scan, Evidence.of(spec.source))
            continue
        data = Scanned(context, spec, scan)
        yield from _once(list(loading.check(data)), records.check(data))
        if scan.lengths:
            yield from lengths.check(data)
            yield from labels.check(data)
            yield from template.check(data)
        elif spec.encoder is None:
            reason = Text("dryfit cannot tell how this job encodes its records", "dryfit 无法确定该任务如何编码记录")
            yield Skipped(ENCODING, reason)
        elif isinstance(context.opened_tokenizer, Unreadable):
            yield Skipped(ENCODING, context.opened_tokenizer.message)
    yield from lengths.histogram(context)


def _once(refusals: list[Outcome], rejections: Iterable[Outcome]) -> Iterator[Outcome]:
    """Records at which the loader stops are not a second mistake for what the framework would do with them."""
    yield from refusals
    stops = {_start(found) for found in refusals if isinstance(found, Finding) and found.severity == "error"}
    yield from (found for found in rejections if not (isinstance(found, Finding) and _start(found) in stops))


def _start(finding: Finding) -> tuple[object, ...]:
    return finding.cause, finding.evidence[0].file, finding.evidence[0].record
