"""Runs an encoder once for each shape of record, with holes where the texts go, and makes the other rows from that.

This is for encoders that only copy a record's texts between their template's pieces, which they say with
`copies_texts`. Any record that could be treated otherwise goes through the encoder itself.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress, count, groupby, islice, repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from dryfit.core.encoding import Copying, Encoded, Encoder, Mark, Part, Record, Row, shared_length
from dryfit.core.fields import media_lookups
from dryfit.readers.scan.record_shapes import RecordGroup, by_shape, with_texts
from dryfit.readers.scan.spying import NoFrame, Segment, Spy, hole

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

FRAME_AT = 8  # records of one shape in a batch, from which a frame saves time
_new_row = partial(tuple.__new__, Row)


class _Slice(NamedTuple):
    segment: int
    skipped: int  # ids at its start, which are in an earlier part


class _RowFrame(NamedTuple):
    side: str
    parts: list[tuple[_Slice | Sequence[int], Mark]]


class _RecordFrame(NamedTuple):
    segments: dict[int, Segment]  # those that the rows use
    rows: list[_RowFrame]
    copying: Copying


class RowFrames:
    """An encoder that gives the same rows as `encoder`, though perhaps in other parts."""

    def __init__(self, encoder: Encoder, tokenizer: Tokenizer, copying: Copying) -> None:
        self._encoder, self._tokenizer, self._copying = encoder, tokenizer, copying
        self._frames: dict[Any, _RecordFrame | None] = {}
        self._verified: set[Any] = set()
        self._empty = Encoded()  # what the encoder says of a batch beside its rows

    def encode(self, records: Sequence[Record]) -> Encoded:
        rows: list[Row] = []
        left = set(range(len(records)))
        for shape, group in by_shape(records).items():
            if shape not in self._frames and len(group.indexes) >= FRAME_AT:
                self._frames[shape] = self._learn(records[group.indexes[0]])
            frame = self._frames.get(shape)
            made = self._rows(frame, _copied(group, frame.copying)) if frame else []
            if made and shape not in self._verified and not self._is_right(made, records):
                self._frames[shape] = None
            elif made:
                self._verified.add(shape)
                rows += made
                left.difference_update(map(itemgetter(0), made))
        if not rows:
            return self._encoder.encode(records, self._tokenizer)
        others = sorted(left)
        encoded = self._encoder.encode([records[i] for i in others], self._tokenizer) if others else self._empty
        rows += (_new_row((others[row.record], *row[1:])) for row in encoded.rows)
        rejections = [rejection._replace(record=others[rejection.record]) for rejection in encoded.rejections]
        return replace(encoded, rows=sorted(rows, key=itemgetter(0)), rejections=rejections)

    def _is_right(self, made: Sequence[Row], records: Sequence[Record]) -> bool:
        """Whether the first record's rows are the encoder's own."""
        real = self._encoder.encode([records[made[0].record]], self._tokenizer)
        self._empty = replace(real, rows=[], rejections=[])
        own = [row for row in made if row.record == made[0].record]
        return not real.rejections and _tokens(own) == _tokens(real.rows)

    def _learn(self, record: Record) -> _RecordFrame | None:
        spy, looked_up = Spy(self._tokenizer.vocabulary, self._copying), media_lookups.total()
        try:
            encoded = self._encoder.encode([with_texts(record, map(hole, count()))], spy.inside(self._tokenizer))
            rows = [_RowFrame(row.side, list(_framed(row.parts, spy.segments))) for row in encoded.rows]
        except NoFrame:
            return None
        is_plain = all(
            row[3:] == Row(0, ())[3:] and all(m <= Mark.TRAINED for _, m in row.parts) for row in encoded.rows
        )
        if encoded.rejections or not rows or not is_plain or media_lookups.total() > looked_up:
            return None
        if not spy.continues_its_prompts:
            return None
        used = (source.segment for row in rows for source, _ in row.parts if isinstance(source, _Slice))
        return _RecordFrame({number: spy.segments[number] for number in used}, rows, spy.copying)

    def _rows(self, frame: _RecordFrame, group: RecordGroup) -> list[Row]:
        """The rows of the records that the frame holds for. Each loop over the records runs in C."""
        if not (size := len(group.indexes)):
            return []
        filled: list[str] = []
        for pieces, _ in frame.segments.values():
            columns = (group.texts[int(p)] if place % 2 else repeat(p) for place, p in enumerate(pieces) if p)
            filled += map("".join, zip(*columns, strict=False))
        encoded = iter(self._tokenizer.encode_views(filled))
        ids = {number: list(islice(encoded, size)) for number in frame.segments}
        odd: set[int] = set()
        if len(frame.rows) > 1:  # a framework may refuse a pair whose answers are equal
            different = map(len, map(set, zip(*group.texts, strict=True)))
            odd.update(compress(count(), map(len(group.texts).__gt__, different)))
        made = []
        for side, parts in frame.rows:
            runs = [_runs(source, frame, ids, size, odd) for source, _ in parts]
            lengths = [list(map(len, run)) for run in runs]
            odd.update(place for each in lengths if not all(each) for place in range(size) if not each[place])
            if limit := self._copying.limit:
                odd.update(compress(count(), map(limit.__le__, map(sum, zip(*lengths, strict=True)))))
            alike = groupby(zip(runs, map(itemgetter(1), parts), strict=True), itemgetter(1))
            marked = zip(*(zip(_joined([run for run, _ in each]), repeat(mark)) for mark, each in alike), strict=True)
            others = map(repeat, (side, *Row(0, ())[3:]))
            made.append(list(map(_new_row, zip(group.indexes, marked, *others, strict=False))))
        kept = [place not in odd for place in range(size)] if odd else repeat(True)
        return [row for rows in made for row in compress(rows, kept)]


def _copied(group: RecordGroup, copying: Copying) -> RecordGroup:
    """The records whose texts are only copied. A search for a word's first character clears most, and is faster."""
    sought = set(copying.sought)
    for word in copying.sought:  # the rest of it may be in the shape
        sought.update(filter(None, map(str.strip, re.split("</?think>", word))))
    by_initial = [(initial, list(words)) for initial, words in groupby(sorted(sought), itemgetter(0))]
    odd: set[int] = set()
    for texts in group.texts:
        for initial, words in by_initial:
            suspects = [place for place, text in enumerate(texts) if initial in text]
            odd.update([place for word in words for place in suspects if word in texts[place]])
        kept = tuple(map(str.strip, texts)) if copying.trims else texts
        if kept != texts or not all(texts):
            odd.update(place for place, text in enumerate(texts) if not text or text != kept[place])
    return _without(group, odd)


def _runs(
    source: _Slice | Sequence[int], frame: _RecordFrame, ids: dict[int, list[Sequence[int]]], size: int, odd: set[int]
) -> list[Sequence[int]]:
    """One part's ids for each record. Adds to `odd` those whose segment does not start as the frame's does."""
    if not isinstance(source, _Slice):
        return [_like(source, next(iter(ids.values()), [[]])[0])] * size
    whole, skipped = ids[source.segment], source.skipped
    if not skipped:
        return whole
    start = _like(frame.segments[source.segment].start[:skipped], whole[0])
    odd.update(compress(count(), map(start.__ne__, map(itemgetter(slice(skipped)), whole))))
    return list(map(itemgetter(slice(skipped, None)), whole))


def _joined(runs: list[list[Any]]) -> Iterable[Sequence[int]]:
    """For each record, its ids in these neighbouring parts."""
    if len(runs) == 1:
        return runs[0]
    if not isinstance(first := runs[0][0], memoryview):
        return map(list, map(chain.from_iterable, zip(*runs, strict=True)))
    kind: Any = first.format
    return [memoryview(joined).cast(kind) for joined in map(b"".join, zip(*runs, strict=True))]


def _like(ids: Sequence[int], other: Sequence[int]) -> Sequence[int]:
    """The ids as a list or as a buffer, whichever the tokenizer gives."""
    return memoryview(array(other.format, ids)) if isinstance(other, memoryview) else list(ids)


def _framed(parts: Sequence[Part], segments: Sequence[Segment]) -> Iterator[tuple[_Slice | Sequence[int], Mark]]:
    for ids, mark in parts:
        fixed: list[int] = []
        for token, run in groupby(ids):
            if token >= 0:
                fixed += run
                continue
            if len(list(run)) != 2:
                raise NoFrame
            start = segments[-token - 1].start
            here = shared_length(start[::-1], fixed[::-1])
            if before := fixed[: len(fixed) - here]:
                yield before, mark
            yield _Slice(-token - 1, len(start) - here), mark
            fixed = []
        if fixed:
            yield fixed, mark


def _without(group: RecordGroup, places: set[int]) -> RecordGroup:
    if not places:
        return group
    kept = [place not in places for place in range(len(group.indexes))]
    return RecordGroup(list(compress(group.indexes, kept)), [tuple(compress(texts, kept)) for texts in group.texts])


def _tokens(rows: Sequence[Row]) -> list[Any]:
    return [(row[2:], [(token, mark) for ids, mark in row.parts for token in ids]) for row in rows]
