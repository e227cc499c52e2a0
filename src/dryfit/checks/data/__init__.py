"""The rules about a job's data sets, from their files to the labels that the model is trained on."""

from __future__ import annotations

from collections.abc import Iterator

from dryfit.context import Context
from dryfit.errors import Unreadable
from dryfit.report import Evidence, Outcome, Skipped, unreadable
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
        yield from loading.check(data)
        yield from records.check(data)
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
