"""The largest batch that a job's data can make."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dryfit.core.job import Job
from dryfit.rules.memory.plan import Batch

if TYPE_CHECKING:
    from dryfit.readers.scan import Scan

_LONGEST = 256


@dataclass(frozen=True)
class Rows:
    """Data that was read, as the model gets it. A pair is two rows."""

    count: int
    longest: tuple[int, ...]  # the few longest, longest first
    tokens: int
    ragged: bool
    labelled: int | None = None  # the longest span from a row's first label to its end
    images: tuple[int, ...] = ()  # the image tokens of the few rows that have most, most first
    image_share: float = 0  # of all tokens


def rows_of(scans: Sequence[Scan]) -> Rows:
    longest = sorted((length for scan in scans for length in scan.longest_rows(_LONGEST)), reverse=True)
    images = sum((scan.image_tokens for scan in scans), Counter[int]())
    tokens = sum(scan.tokens for scan in scans)
    return Rows(
        images=tuple(heapq.nlargest(_LONGEST, images.elements())),
        image_share=sum(size * rows for size, rows in images.items()) / (tokens or 1),
        count=sum(scan.rows for scan in scans),
        longest=tuple(longest[:_LONGEST]),
        tokens=tokens,
        ragged=len({length for scan in scans for length in scan.kept}) > 1,
        labelled=max(scan.most_labels for scan in scans) + 1,
    )


def fullest(job: Job, size: int, rows: Rows | None) -> Batch:
    """Return the batch of the `size` longest records. Without `rows`, each is as long as the job allows."""
    sequences = job.sequences
    limit = max(0, sequences.max_length.value or 0)
    count = size * (2 if job.task in ("preference", "reward") else sequences.rows_of_a_record)
    if rows is None or (limit and sequences.padding == "max_length"):
        longest, tokens, padded = limit, limit * count, rows is not None and (rows.ragged or rows.longest[0] < limit)
    elif limit and sequences.packing.value:
        longest, tokens, padded = min(limit, rows.tokens), min(limit * count, rows.tokens), False
        count = -(-tokens // longest)
    else:
        # An online method repeats each prompt.
        count = count if job.task == "online" else min(count, rows.count)
        lengths = [min(length, limit) if limit else length for length in rows.longest[:count]]
        longest, tokens, padded = (
            lengths[0],
            sum(lengths) + lengths[-1] * (count - len(lengths)),
            rows.ragged and count > 1,
        )
    ranks = max(1, job.parallel.sequence.value or 1)
    images = min(tokens, sum(rows.images[:count])) if rows else 0
    if rows and sequences.packing.value:
        images = max(images, round(tokens * rows.image_share))
    if sequences.padding == "none":
        return Batch(1, -(-tokens // ranks), image_tokens=images)
    scored = rows.labelled if rows and job.training.labelled_logits and count == 1 else None
    return Batch(count, -(-longest // ranks), padded, scored, images)
