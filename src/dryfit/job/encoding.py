"""How a framework turns records into tokens and labels. The scan, the data rules and `show` see only this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

Record = Mapping[str, Any]


class Mark(IntEnum):
    MASKED = 0  # seen by the model, no loss
    TRAINED = 1
    CUT_MASKED = 2  # removed by the length limit
    CUT_TRAINED = 3


Part = tuple[Sequence[int], Mark]


class Row(NamedTuple):
    """One sequence, whole: cut tokens are still there, marked. A preference pair gives two rows."""

    record: int  # index into the records that were handed to the encoder
    parts: Sequence[Part]
    side: str = ""  # "chosen" or "rejected"
    dropped: bool = False  # the framework leaves it out for its length


class Rejection(NamedTuple):
    """A record that the framework cannot use. Those with the same cause and reason become one finding."""

    record: int
    cause: str
    reason: str  # holds no training text
    fatal: bool = True  # the job crashes on it; otherwise the framework skips it or trains on it wrongly


@dataclass
class Encoded:
    rows: list[Row] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)


class Encoder(Protocol):
    """Picklable, because the scan sends it to other processes and machines."""

    @property
    def margin(self) -> float:
        """0 if the ids equal the framework's; else the fraction by which a length may be off."""

    def encode(self, records: Sequence[Record], tokenizer: Any) -> Encoded:
        """`tokenizer` is the job's `artifacts.tokenizer.Tokenizer`. Without one it is None: give rejections only."""
