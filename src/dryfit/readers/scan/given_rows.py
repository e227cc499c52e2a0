"""What can be wrong with a row that comes as ids, with padding and labels that no encoder of dryfit's made."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from itertools import takewhile
from operator import eq

from dryfit.core.encoding import Mark, Part, Row, cut, kept_ids, length, marked
from dryfit.readers.scan import symptoms
from dryfit.readers.scan.result import Fault

_RUN = 3  # equal tokens at an edge, from which they are padding; two may be a doubled BOS or EOS


def misalignment(row: Row) -> Fault | None:
    """How the row's labels differ from its ids, if most of them do. A template may swap a few for EOS."""
    if not row.labels or len(row.labels) != length(row.parts) or _lines_up(row):
        return None
    ids, labels = kept_ids(row.parts), row.labels[1:]  # nothing predicts the first token
    labelled = sum(label >= 0 for label in labels)
    same, ahead = sum(map(eq, labels, ids[1:])), sum(map(eq, labels, ids[2:]))
    # Padding equals itself under any shift, so the counts are compared with each other first.
    if ahead > same + 1 and ahead >= labelled - 1:
        return symptoms.SHIFTED
    others = [(place, label) for place, label in enumerate(labels) if label >= 0 and label != ids[place + 1]]
    if len({label for _, label in others}) == 1 and others[_RUN - 1 :] and others[_RUN - 1][0] - others[0][0] < _RUN:
        return symptoms.FILLED_LABELS
    return symptoms.OTHER_LABELS if labelled > 1 and 2 * same < labelled else None


def as_meant(row: Row) -> Row:
    """A row whose labels are masked with a token's id, as if they were masked with -100."""
    ids = kept_ids(row.parts)
    filler = next(label for label, token in zip(row.labels[1:], ids[1:], strict=True) if 0 <= label != token)
    # The filler may be EOS, which is then rightly the label at the end of an answer.
    columns = zip(ids, row.labels, (filler, *row.labels), strict=False)
    is_meant = [label == token and not label == before == filler for token, label, before in columns]
    spans = [run.span() for run in re.finditer(b"\x01+", bytes(is_meant))]
    return row._replace(parts=marked(ids, spans), labels=(), trained_padding=0)


def _lines_up(row: Row) -> bool:
    start = 0
    for ids, mark in row.parts:
        if mark is Mark.TRAINED and row.labels[start : start + len(ids)] != ids:
            return False
        start += len(ids) if mark <= Mark.TRAINED else 0
    return True


def unpadded(row: Row, pad: int | None, stops: Set[int]) -> tuple[list[Part], int]:
    """The row's own tokens, and how many positions of its padding have a label.

    A batch may have no attention mask, or one of all ones. Where the pad token stops generation, the first one after
    the text counts as the row's EOS.
    """
    parts = [part for part in row.parts if part[1] <= Mark.TRAINED and part[0]]
    trained = row.trained_padding
    if parts and _may_be_padded(parts[0][0], parts[-1][0], pad, stops):
        ids = kept_ids(parts)
        left = _run(ids) if ids[0] in (pad, *stops) else 0
        right = _run(ids[::-1]) if ids[-1] in (pad, *stops, 0) else 0
        left *= _RUN <= left < len(ids)
        right = right - (ids[-1] in stops) if right >= _RUN or ids[-1] == pad else 0
        if left or right:
            marked = cut(cut(parts, len(ids) - right), len(ids) - right - left, "end")
            trained += sum(len(run) for run, mark in marked if mark is Mark.CUT_TRAINED)
            parts = [part for part in marked if part[1] <= Mark.TRAINED]
    if row.trained_padding and pad is not None and pad in stops:
        trained -= 1
        if parts and stops.isdisjoint(parts[-1][0][-symptoms.TAIL :]):
            parts.append(([pad], Mark.TRAINED))
    return parts, trained


def _may_be_padded(head: Sequence[int], tail: Sequence[int], pad: int | None, stops: Set[int]) -> bool:
    """A quick test of a row's first and last part, which clears a row that ends in a single EOS."""
    if len(head) < 2 or len(tail) < 2:
        return True
    return head[0] == head[1] or tail[-1] == tail[-2] or (tail[-1] == pad and pad not in stops)


def _run(ids: Sequence[int]) -> int:
    return len(list(takewhile(ids[0].__eq__, ids)))


def closes_with(parts: Sequence[Part], pad: int | None) -> bool:
    """Whether the last answer ends in a single pad token that has a label."""
    last = next(ids for ids, mark in reversed(parts) if mark is Mark.TRAINED and ids)
    return len(last) > 1 and last[-1] == pad != last[-2]


def answer_length(parts: Sequence[Part]) -> int:
    """The length of the last trained part. 0 if no prompt comes before it."""
    for index in range(len(parts) - 1, 0, -1):
        if parts[index][1]:
            return len(parts[index][0]) if index > 1 or len(parts[0][0]) > 1 else 0
    return 0


def ending(parts: Sequence[Part], stops: Set[int], special: Set[int]) -> tuple[Fault | None, int | None]:
    """As `symptoms.ending`, but also for a row without labels, and one whose last answer alone has no EOS."""
    last = next((ids for ids, mark in reversed(parts) if mark), None)
    if last is None:
        return symptoms.NO_LABELS, None
    if not stops or not stops.isdisjoint(last[-symptoms.TAIL :]):
        return None, None
    fault, token = symptoms.ending(parts, stops, special)
    return fault or (symptoms.UNFINISHED if parts[-1][1] else None), token
