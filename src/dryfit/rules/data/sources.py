"""The records that an observed job's own code was given, and how to find their texts in its rows."""

from __future__ import annotations

from collections.abc import Sequence

from dryfit.core.encoding import Record
from dryfit.core.job import DataSpec

OF_THE_ANSWER = ("output", "response", "answer", "completion", "target")
SHORTEST = 12  # letters
PIECE = 24  # letters, which no other text has by chance


def sources_of(spec: DataSpec) -> Sequence[Record]:
    return getattr(spec.encoder, "sources", ())


def letters(text: str) -> str:
    """Tokenizers and scripts change white space, punctuation and case."""
    return "".join(filter(str.isalnum, text)).lower()


def in_letters(sources: Sequence[Record]) -> list[dict[str, str]]:
    return [{name: letters(text) for name, text in record.items() if isinstance(text, str)} for record in sources]


def are_exchanges(texts: Sequence[str], sources: Sequence[Record]) -> list[bool]:
    """Whether each row holds the answer of one record only, and before it another of that record's fields."""
    records = in_letters(sources)
    answers = [
        (text, record)
        for record in records
        for name, text in record.items()
        if name.lower() in OF_THE_ANSWER and len(text) >= SHORTEST
    ]

    def is_exchange(row: str) -> bool:
        prompts = ((row.rpartition(answer)[0], record) for answer, record in answers if answer in row)
        found = [before for before, record in prompts for text in record.values() if _holds(before, text)]
        return len(set(found)) == 1

    return [is_exchange(letters(text)) for text in texts]


def _holds(prompt: str, text: str) -> bool:
    return len(text) >= SHORTEST and text in prompt
