"""Encodes a batch as one text with a special token between its texts, and cuts the ids apart at that token.

tokenizers 1.x spends as much on each result and its buffer as on a short text.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from dryfit.readers.tokenizer.vocabulary import AddedToken

_EDGES = ("ab", "ab ", " ab", "", "\nab\n", " ", "7", "\u0301.", "ab")
_MOST_SEPARATORS = 4  # to try


class _Separator(NamedTuple):
    token: int
    content: str


class JoinedEncoder:
    def __init__(self, engine: Any, added: Mapping[int, AddedToken]) -> None:
        self._engine = engine
        # Some tokenizers put a space before a text, but none after a special token.
        alone, tried = self._apart(_EDGES, False), islice(_separators(added), _MOST_SEPARATORS)
        self._separators = [separator for separator in tried if self._joined(_EDGES, separator) == alone]

    def encode(self, texts: Sequence[str], special: bool) -> list[memoryview]:
        while texts and not special and self._separators:
            if views := self._joined(texts, self._separators[0]):
                return views
            self._separators = self._separators[1:]  # the data holds it
        return self._apart(texts, special)

    def _apart(self, texts: Sequence[str], special: bool) -> list[memoryview]:
        encodings = self._engine.encode_batch(list(texts), add_special_tokens=special)
        return [np.from_dlpack(encoding.ids_dlpack).data for encoding in encodings]

    def _joined(self, texts: Sequence[str], separator: _Separator) -> list[memoryview] | None:
        ids = np.from_dlpack(self._engine.encode(separator.content.join(texts), add_special_tokens=False).ids_dlpack)
        ends = np.flatnonzero(ids == separator.token)
        if len(ends) != len(texts) - 1:
            return None
        view, bounds = ids.data, zip([0, *(ends + 1).tolist()], [*ends.tolist(), len(ids)], strict=True)
        return [view[start:end] for start, end in bounds]


def _separators(added: Mapping[int, AddedToken]) -> Iterator[_Separator]:
    """Tokens that are matched wherever they stand, and change nothing beside them. The last ones are the rarest."""
    if any(token.single_word for token in added.values()):
        return
    for number, token in sorted(added.items(), reverse=True):
        content = token.content
        starts = tuple(content[:end] for end in range(1, len(content)))
        overlaps = sum(content in other.content or other.content.endswith(starts) for other in added.values())
        is_exact = not (token.normalized or token.lstrip or token.rstrip) and content.split() == [content]
        if is_exact and overlaps == 1 and not content.endswith(starts):
            yield _Separator(number, content)
