"""Encodes each word once and remembers its ids, which is several times as fast as tokenizers 0.x on most text.

A word here is what lies between two spaces that each follow a visible character. Most pre-tokenizers split there too,
so a text's ids are those of its words. Many also split between a letter and a mark, as in `self|.name|(text`. A new
word is then put together from such parts, which are far more often known.
"""

from __future__ import annotations

import re
import string
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, product
from typing import Any

from dryfit.readers.tokenizer.vocabulary import AddedToken

Encode = Callable[[Sequence[str], bool], list[list[int]]]
Split = Callable[[str], list[str]]

_split = re.compile(r" (?<=\S )").split
_MOST_WORDS = 200_000  # about 40 MB
_LONGEST_KEPT = 64  # characters; a longer word, as in Chinese text, will not come again
_KINDS = ("ab", "Ab", "AB", "7", "1234", ".", "),", "'s", "'", "\u4e2d\u6587", "e\u0301", "\u0301", "_", "/", "😀", "▁")
_GAPS = ("", " ", "  ", "\n", "\n\n", " \n", "\n ", "\t", "\r\n", "\u3000")
_MARKS = frozenset(string.punctuation + "\n") - {"'"}  # an apostrophe may belong to its word


def word_cache(engine: Any, added: Collection[AddedToken], encode: Encode) -> WordCache | None:
    """None unless this tokenizer gives a text the ids of its words. Its own pre-tokenizer is tried on each edge."""
    is_local = engine.normalizer is None or type(engine.normalizer).__name__ == "NFC"
    if not is_local or engine.pre_tokenizer is None or any(t.rstrip or _split(t.content)[1:] for t in added):
        return None
    text = "".join(f"{before} {gap}{after}" for before, gap, after in product(_KINDS, _GAPS, _KINDS))
    first, *others = _split(text)
    if not _are_apart(engine, [first, *(f" {word}" for word in others)]):
        return None
    sample = engine.encode("ab")
    own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    if not own or sample.ids[own[0] : own[-1] + 1] != encode(["ab"], False)[0]:
        return None
    return WordCache(encode, _into_parts(engine, added), sample.ids[: own[0]], sample.ids[own[-1] + 1 :])


def _into_parts(engine: Any, added: Collection[AddedToken]) -> Split | None:
    """Splits a word before each mark that follows a letter, unless an added token has that mark after a letter."""
    marks = sorted(_MARKS.difference(*(re.findall("(?s)(?<=[A-Za-z]).", token.content) for token in added)))
    if not marks or any(token.single_word for token in added):
        return None
    split = re.compile(f"(?=[{re.escape(''.join(marks))}])(?<=[A-Za-z])").split
    text = "".join(f"{before}{mark}{after}" for before, mark, after in product(("ab", " AB"), marks, _KINDS + _GAPS))
    return split if _are_apart(engine, split(text)) else None


def _are_apart(engine: Any, texts: Sequence[str]) -> bool:
    """Whether the pre-tokenizer makes the same pieces of these texts, one by one and joined."""

    def pieces(text: str) -> Iterable[str]:
        return (piece for piece, _ in engine.pre_tokenizer.pre_tokenize_str(text))

    return list(pieces("".join(texts))) == list(chain.from_iterable(map(pieces, texts)))


def _spelled(ids: Sequence[int]) -> str:
    """The bytes of the ids as characters, which are joined faster."""
    return array("Q", ids).tobytes().decode("latin-1")


class WordCache:
    """`before` and `after` are the special tokens that the tokenizer puts around a text."""

    def __init__(self, encode: Encode, into_parts: Split | None, before: Sequence[int], after: Sequence[int]) -> None:
        self._encode, self._into_parts = encode, into_parts
        self._around = _spelled(before), _spelled(after)
        self._bare, self._spaced = _WordIds(self._spell, ""), _WordIds(self._spell, " ")

    def encode(self, texts: Sequence[str], special: bool) -> list[memoryview]:
        before, after = self._around if special else ("", "")
        bare, spaced = self._bare, self._spaced.__getitem__
        return [
            memoryview(f"{before}{bare[next(words)]}{''.join(map(spaced, words))}{after}".encode("latin-1")).cast("Q")
            for words in map(iter, map(_split, texts))
        ]

    def _spell(self, space: str, word: str) -> str:
        head, *others = self._into_parts(word) if self._into_parts else [word]
        if others:
            return (self._spaced if space else self._bare)[head] + "".join(map(self._bare.__getitem__, others))
        return _spelled(self._encode([space + word], False)[0])


class _WordIds(dict[str, str]):
    """The ids of each word that follows `space`."""

    def __init__(self, spell: Callable[[str, str], str], space: str) -> None:
        self._spell, self._space = spell, space

    def __missing__(self, word: str) -> str:
        spelled = self._spell(self._space, word)
        if len(word) <= _LONGEST_KEPT:
            if len(self) >= _MOST_WORDS:
                self.clear()
            self[word] = spelled
        return spelled
