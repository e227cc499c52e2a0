"""Records to tokens and labels, as LLaMA-Factory's data processors make them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from dryfit.core.encoding import Copying, Encoded, Mark, Part, Record, Reject, Row, accepted, cut
from dryfit.core.fields import media
from dryfit.core.stages import Exchange
from dryfit.core.text import Text
from dryfit.frameworks.llamafactory import templates, tools
from dryfit.frameworks.llamafactory.images import FactoryImages
from dryfit.frameworks.llamafactory.records import Example, Format, Message
from dryfit.frameworks.llamafactory.templates import BOS, CONTENT, EOS, FactoryTemplate, Slots, TokenSlot
from dryfit.frameworks.shared.chat_templates import MEDIA, blocks, tokenized
from dryfit.frameworks.shared.named_templates import CLOSE, ROUGH
from dryfit.readers.media.expansion import UNMODELLED, Expansion, replaced

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.tokenizer import Tokenizer

Mode = Literal["text", "turns", "pairs", "labelled", "prompts"]


class SlotPair(NamedTuple):
    source: Slots
    target: Slots


Ids = tuple[list[int], list[int]]  # of a turn's source and target


@dataclass(frozen=True, kw_only=True)
class FactoryEncoder:
    format: Format
    template: FactoryTemplate | None  # None: approximated from the tokenizer's chat template
    name: str | None = None  # of the template
    mode: Mode = "turns"
    cutoff: int = 2048
    packing: bool = False
    train_on_prompt: bool = False
    mask_history: bool = False
    thinking: bool | None = True
    system: str | None = None
    tool_format: str | None = None
    media_folders: tuple[Path, ...] = ()
    images: FactoryImages = FactoryImages()  # noqa: RUF009 (frozen)

    @property
    def margin(self) -> float:
        if self.mode == "text":
            return 0
        if self.template is None:
            return ROUGH
        uses_tools = bool(self.format.columns.get("tools"))
        inexact = uses_tools and not tools.is_exact(self.tool_format or self.template.tool_format)
        return max(self.template.margin, CLOSE * inexact)

    def encode(self, records: Sequence[Record], tokenizer: Tokenizer | None) -> Encoded:
        template = self._template(tokenizer)
        present = {column for record in records for column in record}
        encoded = Encoded(chooses_labels=self.train_on_prompt and self.mode == "turns")
        if self.thinking is False:
            encoded.leaves_out.add("reasoning")
        expansion = Expansion.of(tokenizer, encoded)

        def read(record: Record) -> list[list[SlotPair]]:
            return self._sides(self.format.read(record, present), template, expansion)

        batch = list(accepted(records, read, encoded))
        if tokenizer is None:
            return encoded
        tokenizer = _with_stop_words(tokenizer, template)
        encoded.stops = {
            i for word in (*template.stop_words, tokenizer.eos) if (i := tokenizer.token_id(word)) is not None
        }
        if self.mode == "text":
            encoded.rows = list(self._documents([(i, str(sides[0][0].source[0])) for i, sides in batch], tokenizer))
            encoded.stops |= set(tokenizer.encode([self._ending(tokenizer)])[0][-1:])
        else:
            encoded.rows = list(self._rows(batch, template, tokenizer))
        return encoded

    def copies_texts(self, tokenizer: Tokenizer, first: Record) -> Copying:
        template = self._template(tokenizer)
        sought = [word.strip() or word for word in template.thought_words] if template.reasons else []
        sought += MEDIA.values() if template.media else ()
        sought += ["detailed thinking o"] if self.format.formatting == "openai" else []
        return Copying(self.cutoff, tuple(filter(None, sought)), trims=template.reasons)

    def saved(self, tokenizer: Tokenizer) -> Tokenizer:
        return as_saved(tokenizer, self._template(tokenizer))

    def exchange(self, record: Record) -> Exchange | None:
        if self.mode == "text":
            return None
        example = self.format.read(record, record.keys() | set(map(str, self.format.needed.values())))
        turns = [*example.prompt, *example.responses[: self.mode != "prompts"]]
        turns = [Message("system", example.system)] * bool(example.system) + turns
        return Exchange.before_calls([turn._asdict() for turn in turns], tools.as_requested(example.tools))

    def for_messages(self) -> FactoryEncoder:
        tags = {"role_tag": "role", "content_tag": "content"} | {f"{r}_tag": r for r in ("system", "user", "assistant")}
        form = Format("sharegpt", columns={"messages": "messages"}, tags=tags)
        return replace(self, format=form, mode="turns", cutoff=FactoryEncoder.cutoff)

    def _template(self, tokenizer: Tokenizer | None) -> FactoryTemplate:
        template = self.template or templates.from_tokenizer(tokenizer, named=self.name is not None)
        if self.system is not None:
            template = replace(template, default_system=self.system)
        if self.tool_format:
            function: Slots = (CONTENT,) if template.efficient_eos else (CONTENT, EOS)
            template = replace(template, tool_format=self.tool_format, function=function)
        return template

    def _sides(self, example: Example, template: FactoryTemplate, expansion: Expansion) -> list[list[SlotPair]]:
        if self.mode == "text":
            return [[SlotPair((example.prompt[0].content,), ())]]
        responses = example.responses
        if self.mode == "prompts":
            responses = responses[:1] or [Message("assistant", "")]
        elif self.mode == "labelled" and not example.labelled:
            reason = Text("it has no true or false in the column that kto_tag names")
            raise Reject(reason, fatal=False)
        elif len(responses) != (2 if self.mode == "pairs" else 1):
            raise Reject(Text("its answer is missing or is of the wrong type"), fatal=False)
        self._check_media(example, [*example.prompt, responses[0]], template)
        sides = [[*example.prompt, response] for response in responses]
        if any(example.media.values()) and (images := self._images(example, expansion)):
            sides = [_with_images(messages, images) for messages in sides]
        return [self._turns(messages, example, template) for messages in sides]

    def _images(self, example: Example, expansion: Expansion) -> list[str]:
        """Check the media files, and give the tokens of each image."""
        folders, processor = self.media_folders, expansion.processor
        sizes = [size for column in MEDIA for size in expansion.sizes(column, example.media[column], folders, True)]
        if self.images.crops:
            expansion.leaves_out(UNMODELLED)
        return expansion.framed([self.images.resized(size, processor) for size in sizes])

    def _check_media(self, example: Example, messages: list[Message], template: FactoryTemplate) -> None:
        # An approximated template may belong to a text model, which treats a placeholder as plain text.
        counts = bool(template.media) and (self.template is not None or any(map(self.format.columns.get, MEDIA)))
        for column, tag in MEDIA.items():
            items = example.media[column]
            if items and column not in template.media:
                reason = Text("it has {column}, which the template does not support", column=column)
                raise Reject(reason, "media-token-mismatch")
            if counts:
                media((message.content for message in messages), tag, items, column)

    def _turns(self, messages: list[Message], example: Example, template: FactoryTemplate) -> list[SlotPair]:
        system = example.system or template.default_system
        opening: Slots = ()
        if system or example.tools:
            listed = tools.listing(template.tool_format, example.tools) if example.tools else ""
            opening = _filled(template.system, system + listed)
        only_last = self.mask_history or self.mode != "turns"
        turns = []
        for number, (asked, answer) in enumerate(zip(messages[::2], messages[1::2], strict=True)):
            history = only_last and 2 * number + 2 < len(messages)
            source = template.observation if asked.role == "observation" and template.observation else template.user
            if number == 0 and template.system_in_user:
                source = template.prefix + _filled(source, "".join(map(str, opening[:1])) + asked.content)
            else:
                source = (template.prefix + opening if number == 0 else ()) + _filled(source, asked.content, number)
            turns.append(self._answered(source, answer, template, history))
        return turns

    def _answered(self, source: Slots, answer: Message, template: FactoryTemplate, history: bool) -> SlotPair:
        """The whole turn. A reasoning template strips thoughts from history, and adds an empty one if needed."""
        content = answer.content
        if template.reasons and (history or self.thinking is False):
            while thought := tools.between(template.thought_words, content):
                content = content.replace(thought[0], "")
            content = content.lstrip("\n")
        if answer.role == "function":
            target = _filled(template.function or template.assistant, tools.call(template, content))
        else:
            target = _filled(template.assistant, content)
        if not template.reasons or history or any(word.strip() in content for word in template.thought_words):
            return SlotPair(source, target)
        empty = ("".join(template.thought_words),)
        return SlotPair(source, empty + target) if self.thinking else SlotPair(source + empty, target)

    def _rows(
        self, batch: list[tuple[int, list[list[SlotPair]]]], template: FactoryTemplate, tokenizer: Tokenizer
    ) -> Iterator[Row]:
        slots = (slot for _, sides in batch for turns in sides for turn in turns for half in turn for slot in half)
        texts = tokenized((slot for slot in slots if isinstance(slot, str)), tokenizer)

        def ids(half: Slots) -> list[int]:
            joined: list[int] = []
            for slot in half:
                joined += texts[slot] if isinstance(slot, str) else _token(slot, tokenizer)
            return joined

        ending = _token(EOS, tokenizer) if template.efficient_eos else []
        for index, sides in batch:
            encoded = [[(ids(turn.source), ids(turn.target)) for turn in turns] for turns in sides]
            if self.mode == "turns":
                yield Row(index, self._conversation(encoded[0], ending))
            else:
                yield from self._last_turns(index, encoded, ending)

    def _conversation(self, turns: list[Ids], ending: list[int]) -> list[Part]:
        """Fit the turns into the limit one by one, starting from the last if only that one is trained."""
        room, order = self.cutoff - len(ending), -1 if self.mask_history else 1
        fitted: list[list[Part]] = []
        for number, (source, target) in enumerate(turns[::order]):
            kept_source, kept_target = kept_lengths(len(source), len(target), room) if room > 0 else (0, 0)
            room -= kept_source + kept_target
            prompt: list[Part] = [(source, Mark(self.train_on_prompt))]
            if ending and number:  # the token that opens the next turn is labelled as EOS
                prompt = [(source[:1], Mark.TRAINED), (source[1:], Mark.MASKED)]
            answer = (target, Mark(not (self.mask_history and number)))
            fitted.append([*cut(prompt, kept_source), *cut([answer], kept_target)])
        parts = [part for turn in fitted[::order] for part in turn]
        return [part for part in (*parts, (ending, Mark.TRAINED)) if part[0]]

    def _last_turns(self, index: int, sides: list[list[Ids]], ending: list[int]) -> Iterator[Row]:
        """Rows whose prompt is everything before the last answer. Both sides of a pair keep the same part of it."""
        prompt = [token for turn in sides[0] for half in turn for token in half]
        prompt = prompt[: len(prompt) - len(sides[0][-1][1])]
        answers = [turns[-1][1] + ending for turns in sides]
        kept_prompt, kept_answer = kept_lengths(len(prompt), max(map(len, answers)), self.cutoff)
        for side, answer in zip(("chosen", "rejected") if self.mode == "pairs" else ("",), answers, strict=True):
            trained = [] if self.mode == "prompts" else cut([(answer, Mark.TRAINED)], kept_answer)
            yield Row(index, [*cut([(prompt, Mark.MASKED)], kept_prompt), *trained], side)

    def _ending(self, tokenizer: Tokenizer) -> str:
        return "<|end_of_text|>" if self.name == "llama3" else tokenizer.eos or ""

    def _documents(self, batch: list[tuple[int, str]], tokenizer: Tokenizer) -> Iterator[Row]:
        start = (tokenizer.bos or "") if tokenizer.config.get("add_bos_token") and not self.packing else ""
        encoded = tokenizer.encode([start + text + self._ending(tokenizer) for _, text in batch])
        for (index, _), ids in zip(batch, encoded, strict=True):
            for parts in blocks(ids, self.cutoff) if self.packing else [cut([(ids, Mark.TRAINED)], self.cutoff)]:
                yield Row(index, parts)


def kept_lengths(source: int, target: int, limit: int) -> tuple[int, int]:
    """How many tokens of a prompt and of its answer are kept. One that takes under half the limit is kept whole.

    Adapted from LLaMA-Factory's `infer_seqlen` (Apache License 2.0; see NOTICE).
    """
    if 2 * target >= limit:
        target = min(target, limit - source if 2 * source < limit else int(limit * (target / (source + target))))
    return min(source, max(limit - target, 0)), target


def _with_images(messages: list[Message], images: list[str]) -> list[Message]:
    texts = replaced((message.content for message in messages), MEDIA["images"], images)
    return [Message(message.role, text) for message, text in zip(messages, texts, strict=True)]


def _filled(slots: Slots, content: str, number: int = 0) -> Slots:
    return tuple(
        slot.replace("{{idx}}", str(number), 1).replace(CONTENT, content, 1) if isinstance(slot, str) else slot
        for slot in slots
    )


def _token(token: TokenSlot, tokenizer: Tokenizer) -> list[int]:
    texts = [tokenizer.special.get(token[0])] if token in (BOS, EOS) else [token[0], tokenizer.unk]
    return [found for text in texts if (found := tokenizer.token_id(text)) is not None][:1]


def _with_stop_words(tokenizer: Tokenizer, template: FactoryTemplate) -> Tokenizer:
    """The tokenizer after LLaMA-Factory has added the stop words that it lacks, and set its EOS."""
    eos = template.stop_words[0] if template.replace_eos and template.stop_words else tokenizer.eos or "<|endoftext|>"
    if missing := [word for word in (eos, *template.stop_words) if tokenizer.token_id(word) is None]:
        tokenizer = tokenizer.with_tokens(dict.fromkeys(missing))
    return tokenizer if eos == tokenizer.eos else tokenizer.with_special(eos=eos)


def as_saved(tokenizer: Tokenizer, template: FactoryTemplate) -> Tokenizer:
    """The tokenizer that LLaMA-Factory saves. It keeps its chat template, unless the template replaces that."""
    tokenizer = _with_stop_words(tokenizer, template)
    keeps = tokenizer.chat_template and not template.replace_jinja_template
    return tokenizer if keeps else tokenizer.with_template(templates.as_jinja(template, tokenizer))
