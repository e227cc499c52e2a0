"""The one function that scans a shard, in this process, in another, or on another machine."""

from __future__ import annotations

import gc
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import filterfalse
from operator import countOf
from typing import TYPE_CHECKING, Any

from dryfit.core.encoding import IGNORED_LABEL, Encoded, Encoder, Mark, Part, Record, Row, kept_ids, length
from dryfit.core.fields import kind_name, media_lookups
from dryfit.core.text import Text
from dryfit.readers.data.records import DataFile
from dryfit.readers.data.records.batch import Broken, RecordBatch, too_deep
from dryfit.readers.scan import given_rows, symptoms
from dryfit.readers.scan.columns import Ragged, columns
from dryfit.readers.scan.empty_answers import EMPTY_ANSWER, EMPTY_IN_BLOCK, empty_answers
from dryfit.readers.scan.fingerprints import is_buffer, whole_rows
from dryfit.readers.scan.omissions import Omissions
from dryfit.readers.scan.result import (
    EXAMPLES,
    MAX_COLUMNS,
    SAMPLES,
    BadIds,
    Column,
    Fault,
    Place,
    Sample,
    Scan,
    Sighting,
    Tally,
)

if TYPE_CHECKING:
    from dryfit.readers.scan.row_frames import RowFrames
    from dryfit.readers.tokenizer.tokenizer import Tokenizer


_NO_IDS: Sequence[int] = ()
_WORTH_FRAMES = 1 << 19  # bytes in a shard


@dataclass(frozen=True)
class Task:
    """What is the same for every shard."""

    encoder: Encoder | None
    tokenizer: Tokenizer | None
    id_limit: int | None = None
    examples: int = EXAMPLES
    finds_columns: bool = True  # only datasets wants one kind of value in each
    image_id: int | None = None  # the token that stands for a piece of an image


@dataclass(frozen=True)
class Shard:
    file: DataFile
    size: int  # its share of the file's bytes
    part: range | None = None
    loaded: Sequence[RecordBatch] | None = None  # for a file that can only be read from its start
    late: bool = False  # after the part from which datasets infers its schema


def scan_shard(task: Task, shard: Shard) -> Scan:
    """Records are numbered from the start of the shard."""
    scanner = _Scanner(task, shard)
    batches = (batch for batch, _ in shard.file.batches(shard.part)) if shard.loaded is None else shard.loaded
    looked_up = media_lookups.total()
    with _no_collection():
        try:
            for batch in batches:
                scanner.add(batch)
        except RecursionError as error:
            raise too_deep(shard.file.path) from error
    scanner.scan.opened_media = media_lookups.total() > looked_up
    return scanner.scan


def unusable(value: object) -> Fault | None:
    """The fault of a value that is not a record. None for a record."""
    if isinstance(value, dict):
        return None
    if isinstance(value, Broken):
        return Fault("dataset-corrupt", value.reason, True)
    kind = kind_name(type(value))
    return Fault("dataset-schema", Text("the record is {kind}, not an object", kind=kind), True)


def _outside(ids: Collection[int], limit: int) -> list[int]:
    if not ids or 0 <= min(ids) <= max(ids) < limit:
        return []
    return [token for token in ids if not 0 <= token < limit]


def _all_within(parts: Sequence[Sequence[int]], limit: int) -> bool:
    """So for nearly every batch, which is therefore tested as a whole."""
    buffers = list(filter(is_buffer, parts))
    if buffers:
        import numpy as np

        if np.frombuffer(b"".join(buffers), np.uint64).max(initial=0) >= limit:
            return False
    lists = () if len(buffers) == len(parts) else filterfalse(is_buffer, parts)
    return not _outside(set[int]().union(*lists), limit)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Lists of ids hold no cycles, and the collector would spend a quarter of the time walking them."""
    threshold = gc.get_threshold()
    gc.set_threshold(max(threshold[0], 100_000))
    try:
        yield
    finally:
        gc.set_threshold(*threshold)


class _Scanner:
    def __init__(self, task: Task, shard: Shard) -> None:
        self.task = task
        self.shard = shard
        self.scan = Scan(compressed={shard.file.path: shard.file.compressed} if shard.file.compressed else {})
        self._numbers: Sequence[int] = ()  # of the records that the encoder was handed
        self._frames: RowFrames | None = None
        self._last_noted: dict[Fault, int] = {}
        self._stripped: dict[int, Row] = {}  # by `id`, this batch's rows that had padding which no mask hides
        self._last_open = 0  # the number of the last pair with a side that has no EOS
        self._omissions = Omissions(task.encoder, task.tokenizer) if task.encoder and task.tokenizer else None

    def add(self, batch: RecordBatch) -> None:
        scan, first = self.scan, self.scan.records + 1
        for quirk, index in batch.quirks:
            scan.quirks.setdefault(quirk, Place(self.shard.file.path, first + index))
        self._numbers = range(first, first + len(batch.records))
        scan.records += len(batch.records)
        records = batch.records if set(map(type, batch.records)) <= {dict} else self._objects(batch.records)
        if records and not scan.fields:
            scan.fields = tuple(records[0])
        if self.task.finds_columns and self.shard.file.layout in ("json", "json-lines", "csv"):
            self._add_columns(records)
        for column in map(Column._make, batch.schema[:MAX_COLUMNS]):
            scan.columns.setdefault(column, Sighting(Place(self.shard.file.path, first), self.shard.late))
        if not self.task.encoder or not records:
            return
        encoded = self._encode(self.task.encoder, records)
        scan.pretokenized |= encoded.pretokenized
        for rejection in encoded.rejections:
            self._note(Fault(rejection.cause, rejection.reason, rejection.fatal), rejection.record)
        self._stripped.clear()
        rows, kept_lengths = self._add_rows(encoded)
        self._compare_sides(rows, kept_lengths)
        self._check_ids(rows, encoded.pretokenized)
        self._check_images(rows, encoded)
        self._add_samples(rows, records, encoded)
        lost = self._omissions.find(records, encoded.leaves_out) if self._omissions and not encoded.pretokenized else {}
        for index in sorted(lost.keys() & {row.record for row in rows}) if lost else ():
            self._note(symptoms.OMITTED[lost[index]], index)
        self._check_records(records, rows, encoded, lost)

    def _encode(self, encoder: Encoder, records: Sequence[Record]) -> Encoded:
        tokenizer = self.task.tokenizer
        may_frame = self._frames is None and self.shard.size >= _WORTH_FRAMES and hasattr(encoder, "copies_texts")
        if tokenizer and may_frame and (copying := encoder.copies_texts(tokenizer, records[0])):  # type: ignore[attr-defined]
            from dryfit.readers.scan.row_frames import RowFrames

            self._frames = RowFrames(encoder, tokenizer, copying)
        return self._frames.encode(records) if self._frames else encoder.encode(records, tokenizer)

    def _add_samples(self, rows: Sequence[Row], records: Sequence[Record], encoded: Encoded) -> None:
        scan = self.scan
        scan.causal &= encoded.causal
        chooses = any(row.labels for row in rows[:1]) if encoded.chooses_labels is None else encoded.chooses_labels
        scan.chooses_labels |= chooses
        for row in rows[: SAMPLES - len(scan.samples)]:
            parts = self._unpadded(row, encoded)[0] if encoded.pretokenized else row.parts
            kept: list[Part] = [(list(ids), mark) for ids, mark in parts if mark <= Mark.TRAINED and ids]
            scan.samples.append(Sample(self._place(row.record), records[row.record], kept))

    def _place(self, index: int) -> Place:
        return Place(self.shard.file.path, self._numbers[index])

    def _note(self, fault: Fault, index: int) -> None:
        """Both rows of a pair may show a fault; it is one record."""
        if self._last_noted.get(fault) != self._numbers[index]:
            self._last_noted[fault] = self._numbers[index]
            tally = self.scan.tally(fault)
            tally.count += 1
            if len(tally.first) < self.task.examples:
                tally.first.append(self._place(index))

    def _objects(self, values: Sequence[Any]) -> list[dict[str, Any]]:
        for index, value in enumerate(values):
            if fault := unusable(value):
                self._note(fault, index)
        self._numbers = [number for number, value in zip(self._numbers, values, strict=True) if type(value) is dict]
        return [value for value in values if type(value) is dict]

    def _add_columns(self, records: Sequence[dict[str, Any]]) -> None:
        known = self.scan.columns
        new = set(columns(records)).difference(known)
        # Only the batch as a whole shows that a field is absent from some records.
        valued = {column.path for column in (*new, *known) if column.kind is not type(None)}
        new = {column for column in new if column.kind is not type(None) or column.path not in valued}
        for index, record in enumerate(records):
            if not new or len(known) >= MAX_COLUMNS:
                return
            ragged = (column for column in new if column.kind is Ragged)
            for column in sorted({*new.intersection(columns([record])), *ragged}, key=str):
                known[column] = Sighting(self._place(index), self.shard.late)
                new.remove(column)

    def _add_rows(self, encoded: Encoded) -> tuple[list[Row], list[int]]:
        """Measure each row, and give those that reach the model with their lengths. Keep this loop lean."""
        scan, tokenizer = self.scan, self.task.tokenizer
        stops = self._stops(encoded)
        bos = tokenizer.bos_id if tokenizer else None
        rows, lengths, kept_lengths, predicted = [], [], [], []
        is_given = encoded.pretokenized
        longest, most_labels = scan.longest, scan.most_labels
        for row in encoded.rows:
            sizes = [0, 0, 0, 0]  # by Mark
            unlabelled_start = 0
            head = tail = _NO_IDS
            for ids, mark in row.parts:
                sizes[mark] += len(ids)
                if mark <= 1 and ids:
                    head = head or ids
                    if mark:
                        tail = ids
                    elif not tail:
                        unlabelled_start += len(ids)
            masked, trained, cut_masked, cut_trained = sizes
            kept = masked + trained
            lengths.append(kept + cut_masked + cut_trained)
            if row.dropped:
                unlabelled = symptoms.LABELS_CUT if cut_trained else symptoms.NO_LABELS
                self._note(symptoms.DROPPED if trained else unlabelled, row.record)
                continue
            rows.append(row)
            kept_lengths.append(kept)
            predicted.append(trained if unlabelled_start or not trained else trained - 1)
            if kept > longest:
                longest, scan.longest_at = kept, self._place(row.record)
            if kept - unlabelled_start > most_labels:
                most_labels = kept - unlabelled_start
            if is_given:
                self._check_given(row, encoded, kept, trained, cut_trained)
            elif not trained:
                self._note(symptoms.LABELS_CUT if cut_trained else symptoms.NO_LABELS, row.record)
            elif cut_trained:
                self._note(symptoms.ANSWER_CUT, row.record)
            elif stops and stops.isdisjoint(tail[-symptoms.TAIL :] if len(tail) > symptoms.TAIL else tail[-1:]):
                self._check_ending(row, stops)
            if kept > 1 and head[0] == bos and (head if len(head) > 1 else kept_ids(row.parts))[1] == bos:
                self._note(symptoms.BOS_TWICE, row.record)
        scan.lengths.update(lengths)
        scan.kept.update(kept_lengths)
        scan.sizes.add([self._numbers[row[0]] for row in rows], kept_lengths, predicted)
        scan.longest, scan.most_labels = longest, most_labels
        return rows, kept_lengths

    def _check_ending(self, row: Row, stops: frozenset[int]) -> None:
        special = self.task.tokenizer.special_ids if self.task.tokenizer else frozenset()
        fault, token = symptoms.ending(row.parts, stops, special)
        if fault:
            self._note(fault, row.record)
            self.scan.ending = token if self.scan.ending is None else self.scan.ending

    def _check_records(
        self, records: Sequence[Record], rows: Sequence[Row], encoded: Encoded, lost: Container[int]
    ) -> None:
        """Hash each record's rows, and look for empty answers. In the `lost` records, the template is to blame."""
        if not (tokenizer := self.task.tokenizer) or not encoded.causal:
            return
        stops = self._stops(encoded)
        if stripped := self._stripped:
            rows = [stripped.get(id(row), row) for row in rows]
        whole = whole_rows(rows, stops) if encoded.pretokenized else rows
        self.scan.fingerprints.add(self.shard.file.path, self.scan.records, self._numbers, records, whole)
        if encoded.pretokenized:
            return  # `_check_given` has looked, without their padding
        for record in empty_answers(tokenizer, stops).records(rows):
            if record not in lost:
                self._note(EMPTY_ANSWER, record)

    def _check_images(self, rows: Sequence[Row], encoded: Encoded) -> None:
        self.scan.uncounted |= encoded.uncounted
        if (image := self.task.image_id) is not None:
            counts = (sum(countOf(ids, image) for ids, mark in row.parts if mark <= Mark.TRAINED) for row in rows)
            self.scan.image_tokens.update(filter(None, counts))
        for row in rows if encoded.image_id is not None else ():
            if any(mark > Mark.TRAINED and encoded.image_id in ids for ids, mark in row.parts):
                self._note(symptoms.IMAGE_CUT, row.record)

    def _stops(self, encoded: Encoded) -> frozenset[int]:
        return self.task.tokenizer.stop_ids | encoded.stops if self.task.tokenizer else frozenset()

    def _unpadded(self, row: Row, encoded: Encoded) -> tuple[list[Part], int]:
        tokenizer = self.task.tokenizer
        return given_rows.unpadded(row, tokenizer.pad_id if tokenizer else None, self._stops(encoded))

    def _check_given(self, row: Row, encoded: Encoded, kept: int, trained: int, cut_trained: int) -> None:
        """Check a row that comes as ids. It gets no fault that only follows from another."""
        scan, tokenizer = self.scan, self.task.tokenizer
        if encoded.causal and (fault := given_rows.misalignment(row)):
            self._note(fault, row.record)
            if fault != symptoms.FILLED_LABELS:
                return
            row = given_rows.as_meant(row)
        parts, trained_padding = self._unpadded(row, encoded)
        if trained_padding > 1:  # a script may close each answer with one pad token, or a second EOS
            self._note(symptoms.PADDING, row.record)
        special = tokenizer.special_ids if tokenizer else frozenset()
        stops = self._stops(encoded)
        fault, token = given_rows.ending(parts, stops, special)
        if fault == symptoms.EOS_MISSING and tokenizer and given_rows.closes_with(row.parts, tokenizer.pad_id):
            fault, token = symptoms.EOS_OTHER, tokenizer.pad_id
        if cut_trained or (row.truncated and fault):
            self._note(symptoms.ANSWER_CUT if trained else symptoms.LABELS_CUT, row.record)
        elif encoded.causal:
            scan.ending = token if scan.ending is None else scan.ending
            if tokenizer and fault != symptoms.NO_LABELS:
                answers = empty_answers(tokenizer, stops)
                if row.side != "rejected" and answers.is_given_empty(parts, may_be_open=bool(row.side)):
                    self._note(EMPTY_ANSWER, row.record)
                elif stops and not fault and answers.ends_in_a_word(parts):
                    fault = symptoms.ABRUPT
                elif fault in (symptoms.UNFINISHED, symptoms.EOS_MISSING) and answers.holds_an_empty_turn(parts):
                    self._note(EMPTY_IN_BLOCK, row.record)
            size = length(parts)
            if size < kept and stops and fault in (None, symptoms.ABRUPT):  # without its EOS, it may have been cut
                self._stripped[id(row)] = row._replace(parts=parts)
            self._add_ending(row, parts, size, fault)
            if fault == symptoms.UNFINISHED:  # as nearly every block is that holds a whole document
                scan.documents.add(self.shard.file.path, self._numbers[row.record], row, stops)

    def _add_ending(self, row: Row, parts: Sequence[Part], size: int, fault: Fault | None) -> None:
        scan, answer = self.scan, given_rows.answer_length(parts)
        scan.unpadded[size] += 1
        scan.answers[answer] += 1
        if not fault:
            return
        if row.side and fault in (symptoms.EOS_MISSING, symptoms.UNFINISHED):
            scan.open_pairs += self._last_open == self._numbers[row.record]
            self._last_open = self._numbers[row.record]
        for tallies, key in ((scan.unended, (fault, size)), (scan.unended_answers, (fault, answer))):
            tally = tallies.get(key) or tallies.setdefault(key, Tally())
            tally.count += 1
            if len(tally.first) < EXAMPLES:
                tally.first.append(self._place(row.record))
        if fault == symptoms.NO_LABELS:  # `fix` finds the records to set aside by their faults
            self._note(fault, row.record)

    def _compare_sides(self, rows: Sequence[Row], lengths: Sequence[int]) -> None:
        chosen = {row.record: place for place, row in enumerate(rows) if row.side == "chosen"}
        for row, size in zip(rows, lengths, strict=True) if chosen else ():
            place = chosen.get(row.record) if row.side == "rejected" else None
            if place is None or lengths[place] != size:
                continue
            other = rows[place]
            if kept_ids(row.parts) == kept_ids(other.parts):
                whole, others = ([token for ids, _ in side.parts for token in ids] for side in (row, other))
                self._note(symptoms.SAME_SIDES if whole == others else symptoms.SAME_WHEN_CUT, row.record)

    def _check_ids(self, rows: Sequence[Row], pretokenized: bool) -> None:
        limit, tokenizer = self.task.id_limit, self.task.tokenizer
        # If no id that the tokenizer can emit reaches the table's end, no text can overflow it.
        if limit is None or not (pretokenized or (tokenizer and tokenizer.widest.size > limit)):
            return
        is_clean = _all_within([ids for row in rows for ids, mark in row.parts if mark <= Mark.TRAINED], limit)
        for row in rows:
            if not is_clean and (bad := _outside(kept_ids(row.parts), limit)):
                self._note_ids(symptoms.BAD_ID, row, bad)
            elif row.labels and (bad := [t for t in row.labels if not 0 <= t < limit and t != IGNORED_LABEL]):
                self._note_ids(symptoms.BAD_LABEL, row, bad)

    def _note_ids(self, fault: Fault, row: Row, bad: list[int]) -> None:
        self._note(fault, row.record)
        self.scan.add_bad_ids(fault, BadIds(bad[0], max(bad), len(bad)))
