"""The datasets of an observation: the rows that the probe wrote, as `DataSpec`s that the scan reads like any other."""

from __future__ import annotations

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from dryfit.core.encoding import Record
from dryfit.core.job import DataSpec
from dryfit.core.setting import Origin, Setting
from dryfit.core.text import Text
from dryfit.probe.observe.folder import SOURCES
from dryfit.probe.observe.marks import LabelChoice
from dryfit.runtime.observed.encoder import ObservedEncoder

_RECORD = re.compile(rb'\{"record":(\d+),')


@dataclass(frozen=True, kw_only=True)
class ObservedData:
    """One dataset. Its file has a line for each record that was seen, in the order of their numbers."""

    spec: DataSpec
    file: Path
    records: int  # that were seen
    total: int | None  # None for a stream
    whole: bool
    width: int  # of the widest batch
    fixed_width: bool  # all batches have that width
    labelled: bool  # it is known which tokens are trained
    shifted: bool  # a row's last token is only a label
    pairs: bool
    packed: bool
    rows_of_a_record: int  # the most
    limit: Setting[int] | None  # at which the tokenizer cut texts


def datasets(folder: Path) -> list[ObservedData]:
    """The datasets in the order in which the job used them, those for training first."""
    shares: dict[int, list[Path]] = defaultdict(list)
    for index in sorted(folder.glob("rows-*.*.json")):
        shares[int(index.name.partition(".")[0].removeprefix("rows-"))].append(index)
    found = [_dataset(folder / f"rows-{number}.jsonl", shares[number]) for number in sorted(shares)]
    return sorted(found, key=lambda data: data.spec.role == "eval")


def data_specs(folder: Path) -> tuple[DataSpec, ...]:
    return tuple(data.spec for data in datasets(folder))


def training_shares(folder: Path) -> list[Iterator[bytes]]:
    """For each rank, the token ids of each record that it took from the first dataset for training."""

    def ids(part: Path) -> Iterator[bytes]:
        with part.open("rb") as lines:
            yield from (line.rpartition(b'"ids":')[2] for line in lines)

    trained = [data.file.stem for data in datasets(folder) if data.spec.role != "eval"]
    return [ids(part) for name in trained[:1] for part in sorted(folder.glob(f"{name}.*.part"))]


def record_number(file: Path, line: int) -> int:
    """The dataset's own number of the record that the scan calls `line`. They differ if some were not seen."""
    with _numbers_file(file).open("rb") as numbers:
        numbers.seek(8 * (line - 1))
        return array("q", numbers.read(8))[0]


def line_of(file: Path, record: int) -> int | None:
    """The reverse of `record_number`. None if the record was not seen."""
    numbers = array("q", _numbers_file(file).read_bytes())
    return numbers.index(record) + 1 if record in numbers else None


def _numbers_file(file: Path) -> Path:
    return file.with_suffix(".numbers")


def _dataset(file: Path, indexes: Sequence[Path]) -> ObservedData:
    shares = [json.loads(index.read_bytes()) for index in indexes]
    facts: dict[str, Any] = {key: value for share in reversed(shares) for key, value in share.items() if value}
    if not _numbers_file(file).exists():
        _join(file, [index.with_suffix(".part") for index in indexes], bool(facts.get("numbered")))
    scored = bool(facts.get("as_loaded") or facts.get("scored"))
    masks_more = bool(facts.get("masks_more"))
    labelled = bool(facts.get("labelled") or facts.get("shifted_twice") or (scored and facts.get("causal", True)))
    labelled = labelled and not facts.get("pieces")
    causal = next((share["causal"] for share in shares if "causal" in share), None)
    limit = Setting("max_length", facts["cut"][0], _origin(facts["cut"][1])) if "cut" in facts else None
    choice = LabelChoice(*facts["choice"]) if "choice" in facts and not masks_more else None
    encoder = ObservedEncoder(
        causal=causal,
        as_loaded=bool(facts.get("as_loaded")),
        scores_padding=scored and not masks_more,
        masks_padding=bool(facts.get("masks_padding") or (choice and not facts.get("keeps_padding"))),
        choice=choice and choice._replace(roles=tuple(choice.roles)),
        chooses_labels=not masks_more,
        hides_last=all(share.get("hides_last") for share in shares),
        unmasked=bool(facts.get("unmasked")),
        ignored=next(iter(facts.get("ignored", ())), None),
        pieces=bool(facts.get("pieces")),
        shifted_twice=bool(facts.get("shifted_twice")),
        cut_at=limit.value if limit else None,
        sources=_sources(file.with_name(SOURCES)),
        source_repeats=tuple(facts.get("source_repeats", (0, 0))),
    )
    whole = all(share["whole"] for share in shares)
    is_eval, total = facts["role"] == "eval", facts.get("total")
    records = _numbers_file(file).stat().st_size // 8
    name = facts.get("name") or ("eval_dataset" if is_eval else "train_dataset")
    spec = DataSpec(
        source=Setting(name, name, _origin(facts.get("place"))),
        files=(file,),
        role="eval" if is_eval else "train" if labelled and causal is not False else "prompts",
        format="jsonl",
        reader="json-lines",
        # A stream that did not end may have begun its next epoch. Pieces of different records may be alike.
        oversampled=not (total or whole) or encoder.pieces,
        draws=total if total and total > records else None,
        uncounted="" if total else Text("the job streams its data"),
        temporary=True,
        encoder=encoder,
    )
    width = max(share["width"] for share in shares)
    return ObservedData(
        spec=spec,
        file=file,
        records=records,
        total=total,
        whole=whole,
        width=width,
        fixed_width=all(share.get("fixed_width") and share["width"] == width for share in shares),
        labelled=labelled and (bool(facts.get("labelled")) or not masks_more),
        shifted=bool(facts.get("shifted")) and not encoder.shifted_twice,
        pairs=bool(facts.get("pairs")),
        packed=bool(facts.get("packed")),
        rows_of_a_record=max(share.get("rows_of_a_record", 1) for share in shares),
        limit=limit,
    )


def _sources(file: Path) -> tuple[Record, ...]:
    """A process that was killed may have left half a line."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.is_file() else ()
    return tuple(map(json.loads, lines))


def _origin(place: Sequence[Any] | None) -> Origin:
    return Origin("python", *place[:2]) if place else Origin("default")


def _join(file: Path, parts: Sequence[Path], numbered: bool) -> None:
    """Write each record of all shares once, in order. Only the lines' offsets are held in memory."""
    with ExitStack() as stack:
        shares = [stack.enter_context(part.open("rb")) for part in parts]
        if not numbered:  # the ranks of one group read the same stream
            shares = list({tuple(islice(share, 8)): share for share in shares}.values())
        places: dict[int, int] = {}
        for which, share in enumerate(shares):
            for record, offset in _offsets(share):
                own = record if numbered else (record - 1) * len(shares) + which + 1
                places.setdefault(own, offset * len(shares) + which)
        numbers = array("q", sorted(places))
        with file.open("wb") as joined:
            for record in numbers:
                offset, which = divmod(places[record], len(shares))
                shares[which].seek(offset)
                joined.write(shares[which].readline())
    _numbers_file(file).write_bytes(numbers.tobytes())


def _offsets(share: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each line's record and offset. A process that was killed may have left half a line."""
    offset = share.seek(0)
    for line in share:
        if line.endswith(b"\n") and (found := _RECORD.match(line)):
            yield int(found[1]), offset
        offset += len(line)
