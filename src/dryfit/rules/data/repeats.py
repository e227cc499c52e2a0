"""Records that the job sees twice: duplicates in the training data, and evaluation records that are trained on."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from dryfit.core.report import Checked, Evidence, Finding, Fix, Outcome, Skipped
from dryfit.core.text import Text
from dryfit.readers.context import Context
from dryfit.readers.scan import Place, Scan, fingerprints
from dryfit.readers.scan.result import EXAMPLES
from dryfit.readers.scan.symptoms import ABRUPT
from dryfit.rules.data.given_rows import is_blocks
from dryfit.rules.data.scanned import Scanned, at

DUPLICATES = Text("whether many records repeat")
OVERLAP = Text("whether evaluation records are also trained on")

MANY_REPEATS = 0.2  # of the training records; collected data often has a few percent
FEWEST_REPEATS = 50  # people try a job on a few records, pasted several times
MUCH_OVERLAP = 0.02  # of the evaluation records; less hardly moves the loss, and is a note
MUCH_IN_BLOCKS = 0.1  # of the documents in them, which may be single turns of conversations

_TASKS = ("pretrain", "sft", "preference", "kto", "reward")  # a classifier's label is not in its row
_UNSEEN_INPUTS = ("vision_config", "audio_config", "visual", "mm_vision_tower", "thinker_config")
_REPEATS, _ORIGINAL = Text("it repeats an earlier record"), Text("the first of those repeats this one")
_TRAINED, _TRAINED_AS = Text("it is also trained on"), Text("the first of those is this training record")
_LEARNED = Text("The model has learned their answers, so the evaluation loss is too low and hides overfitting.")
_SEPARATE = Fix(Text("remove these records from the training data, or evaluate on other records"))
_DEDUPLICATE = Fix(Text("remove the copies, unless these records are meant to weigh more"))
_SLICED = Text("the job takes a part of this data, and all of it was compared")
_SAMPLED = Text("only the first records were compared")


class _Hashed:
    """The hashes of several datasets in one array. A file that is listed twice is oversampled on purpose."""

    def __init__(self, datasets: Sequence[Scanned], without: Collection[Path] = ()) -> None:
        self.hashes = array("Q")
        self.owners: dict[Path, Scanned] = {}
        for data in datasets:
            for file, hashes in _uncut(data.scan):
                if file not in self.owners and file not in without:
                    self.owners[file] = data
                    self.hashes += hashes

    def place(self, index: int) -> Place:
        for file, data in self.owners.items():
            if index < (count := len(data.scan.fingerprints[file])):
                return Place(file, index + 1)
            index -= count
        raise IndexError(index)

    def first(self, value: int) -> Place:
        return self.place(self.hashes.index(value))

    def sources(self, places: Sequence[Place]) -> list[Evidence]:
        return list(dict.fromkeys(Evidence.of(self.owners[place.file].spec.source) for place in places))

    def doubts(self, places: Sequence[Place]) -> tuple[str, ...]:
        owners = [self.owners[place.file] for place in places]
        return (
            _SLICED if any(data.spec.sliced for data in owners) else "",
            _SAMPLED if any(data.scan.sampled for data in owners) else "",
        )


def _uncut(scan: Scan) -> Iterator[tuple[Path, array[int]]]:
    """Each file's hashes, without those of the longest texts if they lack a stop token: a limit may have cut them."""
    longest = max(scan.unpadded, default=0)
    if not any(size == longest and fault != ABRUPT for fault, size in scan.unended):
        yield from scan.fingerprints.items()
        return
    import numpy as np

    records, tokens, trained = map(np.asarray, (scan.sizes.records, scan.sizes.tokens, scan.sizes.trained))
    cut = records[(tokens == scan.longest) & (trained == scan.longest - 1)].astype(np.int64) - 1
    for file, hashes in scan.fingerprints.items():
        kept = array("Q", hashes)
        np.asarray(kept)[cut[(cut >= 0) & (cut < len(kept))]] = fingerprints.NONE
        cut -= len(kept)
        yield file, kept


def check(context: Context) -> Iterator[Outcome]:
    if context.job.task not in _TASKS:
        return
    read = [Scanned(context, spec, scan) for spec, scan in context.scans if isinstance(scan, Scan) and scan.kept]
    train = [data for data in read if data.spec.role == "train"]
    held_out = [data for data in read if data.spec.role == "eval" and not data.spec.carved]
    if not train:
        return
    checks = (DUPLICATES, OVERLAP) if held_out else (DUPLICATES,)
    if _hides_media(context, read):
        reason = Text("rows with the same tokens may have different images or sounds")
        yield from (Skipped(name, reason) for name in checks)
        return
    in_blocks = list(_overlap_of_blocks(train, held_out))
    yield from in_blocks
    in_source = list(_duplicates_in_source(train[0]))
    yield from in_source
    if not any(any(hashes) for data in train for _, hashes in _uncut(data.scan)):
        return  # very short texts, or blocks of a corpus
    if any(data.scan.fingerprints.records >= fingerprints.MAX_RECORDS < data.scan.records for data in read):
        reason = Text("only the first {count:record(s)} of each dataset are compared", count=fingerprints.MAX_RECORDS)
        yield from (Skipped(name, reason) for name in checks)
    else:
        yield from map(Checked, checks)
    if not in_source:
        yield from _duplicates(_Hashed([data for data in train if not data.spec.oversampled]))
    if held_out and not in_blocks:
        divided = _divided_files(train, held_out)
        yield from _overlap(_Hashed(train), _Hashed(held_out, without=divided))


def _hides_media(context: Context, datasets: Sequence[Scanned]) -> bool:
    """Whether the rows come as ids, for a model that takes other inputs beside them."""
    config = context.model.config if context.model else {}
    return any(data.scan.pretokenized for data in datasets) and any(config.get(key) for key in _UNSEEN_INPUTS)


def _divided_files(train: Sequence[Scanned], held_out: Sequence[Scanned]) -> set[Path]:
    """The files of which training and evaluation each take their own part, as in `train[:90%]` and `train[90%:]`."""
    return {
        file
        for one in train
        for other in held_out
        if one.spec.sliced or other.spec.sliced
        for file in one.scan.fingerprints.keys() & other.scan.fingerprints.keys()
    }


def _duplicates(train: _Hashed) -> Iterator[Finding]:
    total = len(train.hashes)
    count, indexes = fingerprints.repeats(train.hashes, EXAMPLES)
    if count < max(FEWEST_REPEATS, MANY_REPEATS * total):
        return
    pairs = [(train.place(index), train.first(train.hashes[index])) for index in indexes]
    places = [place for pair in pairs for place in pair]
    yield Finding(
        cause="duplicate-records",
        severity="warning",
        message=Text("{count:,} of {total:,} training records repeat an earlier one", count=count, total=total),
        explanation=Text("They have the same tokens. The model sees them several times in each epoch, and overfits."),
        facts={"count": count, "total": total, "records": [copy.record for copy, _ in pairs]},
        evidence=(*_both(pairs, _REPEATS, _ORIGINAL), *train.sources(places)),
        fixes=(_DEDUPLICATE,),
        doubts=train.doubts(places),
    )


def _duplicates_in_source(data: Scanned) -> Iterator[Finding]:
    """For rows that cannot show it: blocks cut their documents anywhere, and a stream may hold several epochs."""
    total, distinct = getattr(data.spec.encoder, "source_repeats", (0, 0))
    count, is_stream = total - distinct, data.spec.oversampled and data.spec.uncounted
    if count >= max(FEWEST_REPEATS, MANY_REPEATS * total) and (is_stream or is_blocks(data.scan)):
        yield Finding(
            cause="duplicate-records",
            severity="warning",
            confidence="likely",
            message=Text("{count:,} of {total:,} training records repeat an earlier one", count=count, total=total),
            explanation=Text("They have the same texts in the dataset that the job makes its rows of."),
            facts={"count": count, "total": total},
            evidence=(Evidence.of(data.spec.source),),
            fixes=(_DEDUPLICATE,),
        )


def _overlap(train: _Hashed, held_out: _Hashed) -> Iterator[Finding]:
    shared = set(held_out.hashes).intersection(train.hashes) - {fingerprints.NONE}
    if not shared:
        return
    count, total = sum(value in shared for value in held_out.hashes), len(held_out.hashes)
    found = islice(((index, value) for index, value in enumerate(held_out.hashes) if value in shared), EXAMPLES)
    pairs = [(held_out.place(index), train.first(value)) for index, value in found]
    evaluated, trained = zip(*pairs, strict=True)
    yield Finding(
        cause="train-eval-overlap",
        severity="warning" if count >= MUCH_OVERLAP * total else "note",
        message=Text(
            "the training data also holds {count:,} of {total:evaluation record(s)}", count=count, total=total
        ),
        explanation=_LEARNED,
        facts={
            "count": count,
            "total": total,
            "records": [place.record for place in evaluated],
            "train_records": [place.record for place in trained],
        },
        evidence=(
            *_both(pairs, _TRAINED, _TRAINED_AS),
            *dict.fromkeys([*held_out.sources(evaluated), *train.sources(trained)]),
        ),
        fixes=(_SEPARATE,),
        doubts=(*held_out.doubts(evaluated), *train.doubts(trained)),
    )


def _overlap_of_blocks(train: Sequence[Scanned], held_out: Sequence[Scanned]) -> Iterator[Finding]:
    """Compare the documents inside packed blocks. One that the evaluation repeats may be a system message."""
    blocks = [data for data in train if is_blocks(data.scan)]
    if not blocks or _divided_files(train, held_out):
        return
    found = [(value, Place(file, record)) for data in held_out for value, file, record in data.scan.documents.each()]
    counts = Counter(value for value, _ in found)
    evaluated = {value: place for value, place in found if counts[value] == 1}
    trained: dict[int, Place] = {}
    for value, file, record in (document for data in blocks for document in data.scan.documents.each()):
        if value in evaluated:
            trained.setdefault(value, Place(file, record))
    count, total = len(trained), len(evaluated)
    if count < max(2, MUCH_IN_BLOCKS * total):
        return
    pairs = sorted({evaluated[value]: place for value, place in trained.items()}.items())[:EXAMPLES]
    yield Finding(
        cause="train-eval-overlap",
        severity="warning",
        confidence="likely",
        message=Text(
            "the training data also holds {count:,} of {total:,} documents in the evaluation's packed blocks",
            count=count,
            total=total,
        ),
        explanation=_LEARNED,
        facts={"count": count, "total": total, "records": [place.record for place, _ in pairs]},
        evidence=(
            *_both(pairs, Text("a document in it is also trained on"), Text("the first of those is in this block")),
            *dict.fromkeys(Evidence.of(data.spec.source) for data in (*held_out, *blocks)),
        ),
        fixes=(_SEPARATE,),
    )


def _both(pairs: Sequence[tuple[Place, Place]], first: Text, second: Text) -> Iterator[Evidence]:
    """The records at fault, and then the one that the first of them equals."""
    yield from (at(place, first) for place, _ in pairs)
    yield at(pairs[0][1], second)
