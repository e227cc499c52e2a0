"""How a text marks the turns of a conversation, and how a model's own chat template does."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dryfit.catalog.models import model_facts
from dryfit.readers.tokenizer.template import TemplateRejects, markers

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

_ASKS, _ANSWERS = ("|".join(model_facts("headings")[kind]) for kind in ("question", "answer"))
_HEADING = r"(?:### ?|(?<![A-Za-z]))(?:{0}) ?[:\uff1a]|### ?(?:{0})\n|\[\|(?:{0})\|\]|(?<!\S)[<\[](?:{0})[>\]]:"
_QUESTION, _ANSWER = (re.compile(_HEADING.format(words), re.IGNORECASE) for words in (_ASKS, _ANSWERS))
_SURE_ANSWER = re.compile(r"### ?(?:Response|Answer|Assistant):|(?<=\n)(?:Response|Assistant):(?= )")
_BASE_NAME = re.compile(r"[^/][-_.](?:base|pt)(?:[-_][^/]*)?(?:/snapshots/\w+)?/?$", re.IGNORECASE)
_CHAT_NAME = re.compile(r"(?:instruct|chat|[-_]it\b)[^/]*(?:/snapshots/\w+)?/?$", re.IGNORECASE)


def headings(text: str) -> list[str]:
    """The headings of a question and its answer, such as `### Instruction:`. Empty if the text has no such pair."""
    question = _QUESTION.search(text)
    answer = _SURE_ANSWER.search(text) or (question and _ANSWER.search(text, question.end()))
    return [found[0].strip() for found in (question, answer) if found] if answer else []


def has_turns(text: str) -> bool:
    return len(markers(text) - {"<|endoftext|>"}) > 1 or bool(headings(text))


@dataclass(frozen=True)
class ChatFormat:
    """What the tokenizer's chat template writes around a question and its answer."""

    tokenizer: Tokenizer
    markers: frozenset[str]
    opener: str  # between the two
    closer: str  # after the answer

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> ChatFormat | None:
        if not tokenizer.chat_template:
            return None
        try:
            text = tokenizer.render([{"role": "user", "content": "@@"}, {"role": "assistant", "content": "@@"}])
        except TemplateRejects:
            text = ""
        _, opener, closer = gaps if len(gaps := text.split("@@")) == 3 else ("", "", "")
        return cls(tokenizer, frozenset(markers(tokenizer.chat_template) | markers(text)), opener, closer)

    @property
    def signs(self) -> list[str]:
        """Texts that show the format. EOS is none, since any format ends in it."""
        added = (token.content for token in self.tokenizer.vocabulary.added.values())
        tokens = {*self.markers, *(text for text in added if text.strip() and text in self.opener)}
        ends = {self.tokenizer.piece(token) for token in self.tokenizer.stop_ids} | {self.tokenizer.pad}
        return sorted(tokens - ends) or self.opener.replace(self.tokenizer.eos or "", "").strip().splitlines()[-1:]

    @property
    def ending(self) -> str:
        """The marker that ends an answer."""
        return next(iter(self.closer.split()), "")

    @property
    def header(self) -> str:
        """What opens an answer, without the end of the question before it, and without an empty reasoning."""
        opener = self.opener.strip().removeprefix(self.ending).partition("<think>")[0].strip()
        return opener if markers(opener) else ""

    def is_used_in(self, text: str) -> bool:
        """BOS does not count where it starts a record: it may also be the token that opens a turn."""
        if bos := self.tokenizer.bos:
            start = rf"(?:^|{re.escape(self.tokenizer.eos or bos)})(?:{re.escape(bos)}(?!system|user))+"
            text = re.sub(start, "", text)
        return any(sign in text for sign in self.signs)

    def opens_answer_twice(self, text: str) -> bool:
        """Whether the last two turns of the text are both answers."""
        turns = [{"role": role, "content": "@@"} for role in ("user", "assistant", "user")]
        try:
            asking = self.tokenizer.render(turns).split("@@")[2:3]
        except TemplateRejects:
            return False
        answers = text.split(self.opener.strip()) if self.opener.strip() else []
        return len(answers) > 2 and bool(asking) and asking[0].strip() not in answers[-2]

    def is_of_base_model(self, name: str) -> bool:
        """Whether the model only carries the template: its name says so, or it does not stop where a turn ends."""
        if _BASE_NAME.search(name):
            return True
        (ending,) = self.tokenizer.encode([self.closer])
        ends_turns = not self.tokenizer.special_ids.isdisjoint(ending)
        return ends_turns and self.tokenizer.stop_ids.isdisjoint(ending) and not _CHAT_NAME.search(name)
