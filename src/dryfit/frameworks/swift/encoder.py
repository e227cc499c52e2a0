"""Records to tokens and labels, as ms-swift's `Template.encode` makes them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dryfit.core.encoding import Copying, Encoded, Mark, Part, Record, Reject, Row, accepted, cut, kept_ids, length
from dryfit.core.stages import Exchange
from dryfit.core.text import Text
from dryfit.frameworks.shared.chat_templates import MEDIA, blocks, media_list, tokenized
from dryfit.frameworks.shared.named_templates import CLOSE, ROUGH, approximate
from dryfit.frameworks.swift import records, tools
from dryfit.frameworks.swift.images import SwiftImages
from dryfit.frameworks.swift.records import Message
from dryfit.frameworks.swift.templates import APPROXIMATIONS, Piece, Pieces, SwiftTemplate
from dryfit.readers.media.expansion import Expansion, replaced

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

Span = tuple[Piece, bool]  # and whether it is trained

_EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*")
_OUT_OF_ORDER = Text("its roles do not alternate between user and assistant")


@dataclass
class Turn:
    query: str = ""
    prompt: Pieces | None = None  # replaces the template's prompt when the turn holds tool results
    answer: list[tuple[str, bool | None]] = field(default_factory=list)  # texts, each with its own `loss` if any


@dataclass(frozen=True, kw_only=True)
class SwiftEncoder:
    template: SwiftTemplate | None  # None: approximated from the tokenizer's chat template
    mode: Literal["answers", "pairs", "labelled", "prompts"] = "answers"
    chat: bool = True
    system: str | None = None
    agent: str | None = None
    loss_scale: tuple[str, ...] = ("default",)
    max_length: int | None = None
    truncation: str = "delete"
    columns: Mapping[str, str] = field(default_factory=dict)
    strict: bool = False
    media_folders: tuple[Path, ...] = ()
    images: SwiftImages = SwiftImages()  # noqa: RUF009 (frozen)

    @property
    def margin(self) -> float:
        if self.template is None:
            return ROUGH
        inexact = not tools.is_exact(self.agent or self.template.agent_template)
        return max(self.template.margin, CLOSE * inexact)

    def encode(self, batch: Sequence[Record], tokenizer: Tokenizer | None) -> Encoded:
        template = self.template or approximate(APPROXIMATIONS, tokenizer)
        names = records.renaming(dict.fromkeys(column for record in batch for column in record), self.columns)
        stops = _stops(template, tokenizer)

        def read(record: Record) -> dict[str, list[Span]]:
            sides = self._sides({name: record.get(column) for column, name in names.items()}, expansion)
            return {side: self._spans(messages, record.get("tools"), template, stops) for side, messages in sides}

        encoded = Encoded(chooses_labels=self.chat and "all" in self.loss_scale)
        expansion = Expansion.of(tokenizer, encoded)
        encoded.image_id = None  # ms-swift spares the tokens of images when it cuts a row
        spans = list(accepted(batch, read, encoded))
        # ms-swift logs a bad record and goes on without it.
        encoded.rejections = [rejection._replace(fatal=self.strict) for rejection in encoded.rejections]
        if tokenizer:
            encoded.rows = list(self._rows(spans, template, tokenizer))
            encoded.stops = {ids[-1] for ids in tokenizer.encode(stops) if ids}
        return encoded

    def copies_texts(self, tokenizer: Tokenizer, first: Record) -> Copying:
        template = self.template or approximate(APPROXIMATIONS, tokenizer)
        thinks = template.is_thinking or bool(template.non_thinking_prefix) or "ignore_empty_think" in self.loss_scale
        endings = (piece for piece in template.suffix if isinstance(piece, str))
        thoughts = ("<think>", "</think>", template.non_thinking_prefix) if thinks else ()
        sought = {"{{QUERY}}", *_stops(template, tokenizer), *endings, *thoughts}
        return Copying(self.max_length, tuple(filter(None, sought)), trims=thinks)

    def exchange(self, record: Record) -> Exchange | None:
        names = records.renaming(record, self.columns)
        messages = records.messages_of({name: record[column] for column, name in names.items()})
        if not self.chat or not any(message["role"] == "user" for message in messages):
            return None
        plain = [{"role": message["role"], "content": message["content"]} for message in messages]
        found = Exchange.before_calls(plain, tools.as_requested(record.get("tools")))
        return found._replace(answer=None) if self.mode == "prompts" else found

    def for_messages(self) -> SwiftEncoder:
        return replace(self, mode="answers", columns={}, max_length=None)

    def _sides(self, row: Record, expansion: Expansion) -> list[tuple[str, list[Message]]]:
        messages = records.messages_of(row)
        images = self._images(row, messages, expansion)
        if self.mode == "pairs":
            rejected = records.rejected_of(row, messages)
            return [("chosen", _with_images(messages, images)), ("rejected", _with_images(rejected, images))]
        if self.mode == "labelled" and row.get("label") is None:
            raise Reject(Text("it has no label, so KTO treats it as undesirable"))
        if self.mode == "prompts" and messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        return [("", _with_images(messages, images))]

    def _images(self, row: Record, messages: list[Message], expansion: Expansion) -> list[str]:
        """Reject bad media files and surplus placeholders, and give the tokens of each image."""
        sizes = []
        for column, tag in MEDIA.items():
            if items := media_list(row.get(column)):
                sizes += expansion.sizes(column, items, self.media_folders, self.strict)
                if sum(message["content"].count(tag) for message in messages) > len(items):
                    reason = Text("it has more {tag} placeholders than {column}", tag=tag, column=column)
                    raise Reject(reason, "media-token-mismatch")
        return self.images.texts(sizes, expansion) if sizes else []

    def _spans(
        self, messages: list[Message], tool_list: object, template: SwiftTemplate, stops: tuple[str, ...]
    ) -> list[Span]:
        system = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
        turns = self._turns(messages[system is not None :], template)
        if self.chat:
            system = self._system(system, tool_list, turns[0], template)
            self._think(turns, template)
        turns = turns if template.chat_sep is not None else turns[-1:]
        everything = "all" in self.loss_scale and self.mode != "prompts"
        opening = template.system_prefix if system and self.chat and template.system_prefix else template.prefix
        spans = [(_fill(piece, system or "", "", 0), everything) for piece in opening]
        for number, turn in enumerate(turns):
            last = turn is turns[-1]
            prompt = turn.prompt or [p for p in template.prompt if last or "{{SYSTEM}}" not in p]
            spans += [(_fill(piece, system, turn.query, number), everything) for piece in prompt]
            spans += self._answer(turn, last)
            if not last and turns[number + 1].prompt is None:
                spans += [(piece, everything) for piece in template.chat_sep or ()]
            elif last and turn.answer and not turn.answer[-1][0].endswith(stops):
                spans += [(piece, True) for piece in template.suffix]
        return _merged(spans)

    def _turns(self, messages: list[Message], template: SwiftTemplate) -> list[Turn]:
        agent = self.agent or template.agent_template
        turns: list[Turn] = []
        for role, run in groupby(messages, key=lambda message: message["role"]):
            group = list(run)
            contents = [message["content"] for message in group]
            if role == "user" and not (turns and not turns[-1].answer):
                turns.append(Turn("".join(contents)))
            elif role in ("assistant", "tool_call"):
                turns = turns or [Turn()]
                texts = contents if role == "assistant" else [tools.calls(agent, contents)]
                turns[-1].answer += [(text, message.get("loss")) for text, message in zip(texts, group, strict=False)]
            elif role == "tool" and turns and turns[-1].answer:
                call, loss = turns[-1].answer[-1]
                call, prompt = tools.results(agent, template, call, contents)
                turns[-1].answer[-1] = (call, loss)
                turns.append(Turn(prompt=prompt))
            elif role == "tool" and turns:  # a result that no call asked for joins the user's message
                turns[-1].query += "".join(contents)
            else:
                raise Reject(_OUT_OF_ORDER)
        if not turns:
            raise Reject(_OUT_OF_ORDER)
        return turns

    def _system(self, system: str | None, tool_list: object, first: Turn, template: SwiftTemplate) -> str | None:
        if system is not None and not template.system_prefix and "{{SYSTEM}}" not in str(template):
            reason = Text("it has a system message, which the template does not support")
            raise Reject(reason, "chat-template-error")
        if system is None:
            system = template.default_system if self.system is None else self.system
        if tool_list and tool_list != "[]":
            system, first.query = tools.with_tools(
                self.agent or template.agent_template, tool_list, system, first.query
            )
        return system

    def _think(self, turns: list[Turn], template: SwiftTemplate) -> None:
        """Start each answer of a thinking model with an empty thought, and remove the thoughts of untrained turns."""
        only_last = "last_round" in self.loss_scale or self.mode == "prompts"
        for turn in turns:
            if turn.answer:
                text, loss = turn.answer[0]
                if only_last and turn is not turns[-1]:
                    if template.is_thinking:
                        text = template.history_thinking_prefix + text.split("</think>")[-1].strip()
                elif not text.startswith(("<think>", template.non_thinking_prefix)):
                    text = template.non_thinking_prefix + text
                turn.answer[0] = (text, loss)

    def _answer(self, turn: Turn, last: bool) -> Iterator[Span]:
        for text, loss in turn.answer:
            trained = (last or "last_round" not in self.loss_scale) if loss is None else bool(loss)
            empty = _EMPTY_THOUGHT.match(text) if "ignore_empty_think" in self.loss_scale else None
            if empty:
                yield empty[0], False
            yield text[empty.end() if empty else 0 :], trained and self.mode != "prompts"

    def _rows(
        self, batch: list[tuple[int, dict[str, list[Span]]]], template: SwiftTemplate, tokenizer: Tokenizer
    ) -> Iterator[Row]:
        pieces = [piece for _, sides in batch for spans in sides.values() for piece, _ in spans]
        texts = tokenized((piece for piece in (*pieces, *template.suffix) if isinstance(piece, str)), tokenizer)

        def ids(piece: Piece) -> list[int]:
            return texts[piece] if isinstance(piece, str) else _named_ids(piece, tokenizer)

        ending = [token for piece in template.suffix for token in ids(piece)]
        start = [(_leading(tokenizer), Mark("all" in self.loss_scale))] if template.auto_add_bos else []
        for index, sides in batch:
            rows = {
                side: _with_endings([*start, *((ids(piece), Mark(trained)) for piece, trained in spans)], ending)
                for side, spans in sides.items()
            }
            long = self.max_length is not None and max(map(length, rows.values())) > self.max_length
            for side, parts in rows.items():
                for fitted in self._fit(parts) if long else [parts]:
                    yield Row(index, _first_masked(fitted), side, dropped=long and self.truncation == "delete")

    def _fit(self, parts: list[Part]) -> list[Sequence[Part]]:
        if self.truncation == "delete":
            return [parts]
        if self.truncation != "split":
            return [cut(parts, self.max_length, "end" if self.truncation == "left" else "start")]
        return blocks(kept_ids(parts), self.max_length or 1)


def _stops(template: SwiftTemplate, tokenizer: Tokenizer | None) -> tuple[str, ...]:
    words = (word.strip() for word in (*template.stop_words, *template.suffix[-1:]) if isinstance(word, str))
    return tuple(filter(None, (*words, tokenizer.eos if tokenizer else None)))


def _with_images(messages: list[Message], images: list[str]) -> list[Message]:
    """ms-swift puts the placeholders that are missing before the first message that is not the system's."""
    if not images or not messages:
        return messages
    tag, texts = MEDIA["images"], [message["content"] for message in messages]
    first = int(len(messages) > 1 and messages[0]["role"] == "system")
    texts[first] = tag * (len(images) - sum(text.count(tag) for text in texts)) + texts[first]
    return [{**old, "content": text} for old, text in zip(messages, replaced(texts, tag, images), strict=True)]


def _fill(piece: Piece, system: str | None, query: str, number: int) -> Piece:
    if not isinstance(piece, str) or "{{" not in piece:
        return piece
    piece = piece.replace("{{ROUND0}}", str(number)).replace("{{ROUND1}}", str(number + 1))
    return (piece if system is None else piece.replace("{{SYSTEM}}", system)).replace("{{QUERY}}", query)


def _merged(spans: list[Span]) -> list[Span]:
    """Join neighbouring texts with the same loss, which ms-swift tokenizes as one."""
    merged: list[Span] = []
    for piece, trained in spans:
        if merged and isinstance(piece, str) and isinstance(merged[-1][0], str) and merged[-1][1] == trained:
            merged[-1] = (merged[-1][0] + piece, trained)
        elif piece:
            merged.append((piece, trained))
    return merged


def _named_ids(piece: tuple[int | str, ...], tokenizer: Tokenizer) -> list[int]:
    found = (t if isinstance(t, int) else tokenizer.token_id(tokenizer.special.get(t[:-3])) for t in piece)
    return [token for token in found if token is not None]


def _leading(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that the tokenizer puts before a text."""
    (whole,), (bare,) = tokenizer.encode(["a"], special=True), tokenizer.encode(["a"])
    return whole[: whole.index(bare[0])] if bare and bare[0] in whole else []


def _with_endings(parts: list[Part], ending: list[int]) -> list[Part]:
    """Mark the separator after a trained answer as trained, as far as it equals the template's suffix."""
    result: list[Part] = []
    runs = groupby((part for part in parts if part[0]), key=lambda part: part[1])
    for mark, run in runs:
        ids = kept_ids(run)
        if mark == Mark.MASKED and result and ids[: len(ending)] == ending:
            result[-1] = ([*result[-1][0], *ending], Mark.TRAINED)
            ids = ids[len(ending) :]
        result.append((ids, mark))
    return result


def _first_masked(parts: Sequence[Part]) -> Sequence[Part]:
    """Mask the row's first token, which the model never predicts."""
    first = next((i for i, (_, mark) in enumerate(parts) if mark <= Mark.TRAINED), None)
    if first is None or parts[first][1] == Mark.MASKED:
        return parts
    ids = parts[first][0]
    return [*parts[:first], (ids[:1], Mark.MASKED), (ids[1:], Mark.TRAINED), *parts[first + 1 :]]
