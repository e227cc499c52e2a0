"""Finds rows whose last answer is only white space and the tokens that close it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from dryfit.core.encoding import Mark, Part, Reject, Row, kept_ids
from dryfit.core.errors import Unreadable
from dryfit.core.text import Text
from dryfit.readers.scan.fingerprints import packed
from dryfit.readers.scan.result import Fault

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

EMPTY_ANSWER = Fault("dataset-schema", Text("the answer is empty"))
EMPTY_IN_BLOCK = Fault("dataset-schema", Text("an answer inside it is empty"))

_QUESTION, _ANSWER = "Qzqx", "Azqx"
_HEADING = re.compile(r"((### ?|\n\n)(Response|Answer)|(?<![A-Za-z])(Assistant|ASSISTANT)|<\|\w+\|>):\Z")
# A script may put each answer into a turn of its own, with the turn's opening.
_BARE_TURN = re.compile(r"\s*(<\|\w+\|>\s*)+(user|assistant)(\s*<\|\w+\|>)*\s*")
_SPELLED_END = re.compile(r"(?i)\s*(</s>|<\W?\w*(eo[sdt]|end)\w*\W?>)\s*")
_SPELLED = 16  # tokens, more than such a marker takes
_WORD, _BLANK, _OPENS = range(3)  # a token that opens may be the last one before an answer
_OPENING = 32  # tokens, more than any template puts between a question and its answer


@lru_cache(maxsize=1)
def empty_answers(tokenizer: Tokenizer, stops: frozenset[int]) -> EmptyAnswers:
    """The same for every shard, because it remembers which tokens are blank."""
    return EmptyAnswers(tokenizer, stops)


class _Kinds(dict[int, int]):
    """What each token is. Of the special tokens, only those that close a turn are blank: others may be answers."""

    def __init__(self, tokenizer: Tokenizer, closing: frozenset[int], opening: str) -> None:
        super().__init__(dict.fromkeys(closing, _BLANK))
        self._tokenizer, self._opening = tokenizer, opening

    def __missing__(self, token: int) -> int:
        text = self._tokenizer.decode([token]) if token >= 0 else ""
        if word := text.strip():
            kind = _OPENS if word.endswith(":") or self._opening.endswith(word) else _WORD
        else:  # a decoder may strip a lone space, and an id that the tokenizer lacks has no text either
            kind = _BLANK if text or (token >= 0 and self._tokenizer.piece(token) == "▁") else _WORD
        self[token] = kind
        return kind


class EmptyAnswers:
    """For one tokenizer. `stops` are the ids at which generation ends."""

    def __init__(self, tokenizer: Tokenizer, stops: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        opening_line, closing = _around_an_answer(tokenizer)
        opening = opening_line.strip()
        self._opening = _dense(tokenizer.decode(tokenizer.encode([opening])[0]))  # as a row would decode
        self._ends = stops | tokenizer.special_ids.intersection(tokenizer.encode([closing])[0][:1])
        self._kinds = _Kinds(tokenizer, self._ends, self._opening)
        (turn,), (opened,) = tokenizer.encode([opening_line + closing]), tokenizer.encode([opening_line])
        end = next((at for at in range(len(opened), len(turn)) if turn[at] in self._ends), None)
        # From the last special token before the answer, as what precedes that may be merged with the question.
        start = max((at for at, token in enumerate(opened) if token in tokenizer.special_ids), default=0)
        self._empty_turn = packed([(turn[start : end + 1], Mark.TRAINED)]) if opening and end else None
        self._is_word = lru_cache(maxsize=None)(lambda token: tokenizer.decode([token]).strip().isalpha())

    def records(self, rows: Sequence[Row]) -> Iterator[int]:
        """The records that have one. The last word clears nearly every row: keep this loop lean."""
        kinds = self._kinds
        for row in rows:
            try:
                (ids, mark), at = row.parts[-1], -2  # the last token ends the row, or follows its end
                if not mark and row.parts[-2][1] == Mark.TRAINED:
                    ids, at = row.parts[-2][0], -1
                while (kind := kinds[ids[at]]) == _BLANK:
                    at -= 1
                if not kind:
                    continue
            except IndexError:
                pass
            # An empty rejected answer is a fair example of a bad one.
            if row.side != "rejected" and self._is_empty(row.parts):
                yield row.record

    def is_given_empty(self, parts: Sequence[Part], may_be_open: bool = False) -> bool:
        """For a row that came as ids, without its padding. Its script may spell out the EOS of another model.

        `may_be_open`: no other rule asks for an EOS, as in the rows of a reward model.
        """
        ids, mark = parts[-1]
        if mark and len(parts) > 1 and len(ids) <= _SPELLED:
            words = [token for token in ids if self._kinds[token] != _BLANK]
            text = self._tokenizer.decode(words) if len(words) > 1 and min(words) >= 0 else ""
            if _SPELLED_END.fullmatch(text) or _BARE_TURN.fullmatch(text):
                return True
        may_be_open = may_be_open and self._kinds[ids[-1]] != _WORD
        return (may_be_open or len(ids) < 2 or self._kinds[ids[-2]] != _WORD) and self._is_empty(parts, may_be_open)

    def holds_an_empty_turn(self, parts: Sequence[Part]) -> bool:
        """Whether the chat template's form of an empty answer stands anywhere in the row."""
        return self._empty_turn is not None and self._empty_turn in packed(parts)

    def ends_in_a_word(self, parts: Sequence[Part]) -> bool:
        """Whether the last answer has no punctuation before the tokens that close it."""
        for token in reversed(next(ids for ids, mark in reversed(parts) if mark)):
            if self._kinds[token] != _BLANK:
                return token >= 0 and self._is_word(token)
        return False

    def _is_empty(self, parts: Sequence[Part], may_be_open: bool = False) -> bool:
        trained = [index for index, (ids, mark) in enumerate(parts) if mark == Mark.TRAINED and ids]
        if not trained or any(mark == Mark.CUT_TRAINED for _, mark in parts):
            return False
        first = last = trained[-1]
        while first and parts[first - 1][1] == Mark.TRAINED:
            first -= 1
        answer = [token for ids, _ in parts[first : last + 1] for token in ids[-2 * _OPENING :]]
        end = len(answer)
        while end and self._kinds[answer[end - 1]] == _BLANK:
            end -= 1
        if self._ends.isdisjoint(answer[end:]) and not may_be_open:
            return False  # the turn is left open, or its end has no label, which other rules report
        if not end:
            return len(kept_ids(parts[:first])) > 1  # a blank document has no prompt
        # The row is trained whole, or from the start of the answer's header.
        before = [token for ids, mark in parts[:first] if mark == Mark.MASKED for token in ids[-_OPENING:]]
        text = self._tokenizer.decode([*before, *answer[:end]][-_OPENING:]).rstrip()
        return bool((self._opening and _dense(text).endswith(self._opening)) or _HEADING.search(text))


def _dense(text: str) -> str:
    """Without white space, which a tokenizer may add after a special token, or lose."""
    return "".join(text.split())


def _around_an_answer(tokenizer: Tokenizer) -> tuple[str, str]:
    """What the chat template puts between a question and its answer, and after the answer."""
    try:
        text = tokenizer.render([{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}])
    except (Reject, Unreadable):
        return "", ""
    opening, found, closing = text.rpartition(_QUESTION)[2].partition(_ANSWER)
    return (opening, closing.strip()) if found and _QUESTION in text else ("", "")
