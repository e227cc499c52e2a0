"""Chat templates, rendered as transformers renders them."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

from dryfit.core.causes import Cause
from dryfit.core.encoding import Reject
from dryfit.core.errors import Unreadable
from dryfit.core.text import Text
from dryfit.readers.tokenizer.template_shapes import (
    REASONING,
    Message,
    Shape,
    put_together,
    take_apart,
    take_plain_apart,
)

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.template_frames import FrameMaker, TemplateFrame
    from dryfit.readers.tokenizer.template_sandbox import Sandbox

MAX_SHAPES = 4096
MAX_SHAPE_SIZE = 4096  # characters
FRAME_AT = 16  # conversations of one shape, from which a frame saves time
GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
# U+FF5C is the full-width bar in DeepSeek's markers.
_MARKER = re.compile(r"<[|\uff5c][^|\uff5c<>\s]+[|\uff5c]>|<(?:start|end)_of_turn>|\[/?INST\]")
# Unicode reserves these two for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_CONTINUE = "CONTINUE_FINAL_MESSAGE_TAG "


class TemplateRejects(Reject):
    """transformers would raise on this conversation."""

    def __init__(self, reason: str, cause: Cause = "chat-template-error", fatal: bool = True) -> None:
        super().__init__(reason, cause, fatal)


class _Raised(Exception):
    """An error that the template itself raised."""


def _raise(message: object) -> NoReturn:
    raise _Raised(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return _encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys).encode(value)


@lru_cache(maxsize=16)
def _encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> json.JSONEncoder:
    return json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_FILTERS = {"tojson": _to_json}
_FUNCTIONS = {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}


class Template:
    """A chat template. A frequent shape of conversation gets a frame, which is many times faster than Jinja."""

    def __init__(self, source: str, constants: dict[str, Any], aliases_reasoning: bool) -> None:
        self._aliases = aliases_reasoning
        self._definition = source, _FILTERS, {**_FUNCTIONS, **constants}
        self._seen = Counter[Shape]()
        self._frames: dict[Shape, TemplateFrame] = {}

    def prepare(self) -> None:
        """Compile it now. If that fails, it fails again when a conversation is rendered."""
        with suppress(Exception):
            self._sandbox, self._frame_maker  # noqa: B018

    def render(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
        shape, texts = take_apart(messages, variables)
        frame = self._frames.get(shape)
        if frame and (text := frame.fill(texts)) is not None:
            return text
        text = self._render_exact(messages, variables)
        if shape and not frame and self._has_come_up(shape):
            frame = self.frame_of(messages, variables)
            if frame and frame.fill(texts) == text:
                self._frames[shape] = frame
        return text

    def render_plain(self, conversations: Sequence[Any], variables: dict[str, Any]) -> list[str] | None:
        if (apart := take_plain_apart(conversations, variables)) is None:
            return None
        frame_of = self._frames.get
        return [
            ((frame := frame_of(shape)) and frame.fill(texts)) or self.render(messages, variables)
            for (shape, texts), messages in zip(apart, conversations, strict=True)
        ]

    def _has_come_up(self, shape: Shape) -> bool:
        """True again at each doubling of the count, since the last attempt may have failed because of one text."""
        if shape in self._seen or (len(self._seen) < MAX_SHAPES and len(str(shape)) <= MAX_SHAPE_SIZE):
            self._seen[shape] += 1
        return self._seen[shape] >= FRAME_AT and self._seen[shape].bit_count() == 1

    def frame_of(self, messages: Sequence[Message], variables: dict[str, Any]) -> TemplateFrame | None:
        """What the template makes of any conversation of this shape. None if that depends on the texts."""
        from dryfit.readers.tokenizer.template_frames import stand_ins

        shape, texts = take_apart(messages, variables)
        if not shape or shape in self._frames:
            return self._frames.get(shape)
        holed, given = put_together(shape, stand_ins(texts))
        return self._frame_maker.frame(_normalised(holed, self._aliases), len(texts), given)

    def _render_exact(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
        conversation = _normalised(messages, self._aliases)
        try:
            return self._sandbox.render({**variables, "messages": conversation})
        except Unreadable:
            raise
        except Exception as error:  # a template can raise anything that Python's operators can
            if isinstance(error, _Raised):
                said = _own_words(str(error), self._definition[0], conversation, variables)
            else:
                said = f"{type(error).__name__}: {error}"
            said = _without_text(said, conversation)
            raise TemplateRejects(Text("the chat template fails: {said}", said=said)) from error

    @cached_property
    def _sandbox(self) -> Sandbox:
        from dryfit.readers.tokenizer.template_sandbox import Sandbox

        return Sandbox(*self._definition)

    @cached_property
    def _frame_maker(self) -> FrameMaker:
        from dryfit.readers.tokenizer.template_frames import FrameMaker

        return FrameMaker(*self._definition)


@lru_cache(maxsize=16)
def compile_template(
    source: str, special_tokens: tuple[tuple[str, str], ...], spans: bool = False, aliases_reasoning: bool = True
) -> Template:
    """With `spans`, the output marks each `{% generation %}` block, for `split_spans` to find."""

    def plain_tags(match: re.Match[str]) -> str:
        before, end, after = match.groups()
        if end:
            return f"{{%{before} endif %}}{_CLOSE * spans}{{% endwith {after}%}}"
        return f"{{%{before} with %}}{_OPEN * spans}{{% if true {after}%}}"

    constants = {"tools": None, "documents": None, **dict(special_tokens)}
    return Template(GENERATION.sub(plain_tags, source), constants, aliases_reasoning)


def markers(text: str) -> set[str]:
    """The role and turn markers in a template or its output, such as `<|im_start|>`."""
    return set(_MARKER.findall(text))


def split_spans(marked: str) -> tuple[str, list[tuple[int, int]]]:
    """The text without its marks, and the characters that were generated."""
    head, *blocks = marked.split(_OPEN)
    spans, position = [], len(head)
    for block in blocks:
        generated, _, rest = block.partition(_CLOSE)
        spans.append((position, position + len(generated)))
        position += len(generated) + len(rest)
    return marked.replace(_OPEN, "").replace(_CLOSE, ""), spans


def render_continued(template: Template, messages: Sequence[Message], variables: dict[str, Any]) -> str:
    """The conversation up to the end of its last message's text, so that the model goes on with it."""
    *earlier, last = _normalised(messages, False)
    content = last.get("content")
    text = template.render([*earlier, {**last, "content": f"{content}{_CONTINUE}"}], variables)
    kept, tag, rest = text.rpartition(_CONTINUE.strip())
    if not tag or not isinstance(content, str):
        raise TemplateRejects(Text("the chat template leaves out the message to be continued"))
    return kept if rest.startswith(" ") else kept.rstrip()


def _normalised(messages: Sequence[Message], aliases_reasoning: bool) -> list[Message]:
    """Return the messages as a template gets them: without null fields, and perhaps with reasoning under both names."""
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise TemplateRejects(
            Text("the conversation is empty, or is not a list of messages"),
            "dataset-schema",
        )
    result = []
    for message in messages:
        if None in message.values():
            message = {key: value for key, value in message.items() if value is not None}
        if aliases_reasoning and not message.keys().isdisjoint(REASONING):
            reasoning = next(message[key] for key in REASONING if key in message)
            message = {"thinking": reasoning, **message, REASONING[0]: reasoning}
        result.append(message)
    return result


def _own_words(said: str, source: str, messages: Sequence[Message], variables: dict[str, Any]) -> str:
    """A template's message without the words that it took from the record, quoted or not. A plain role stays."""
    roles = (role for message in messages if re.fullmatch(r"[a-z_]{1,20}", role := str(message.get("role"))))
    own = {*re.findall(r"\w+", source), *roles}
    record = repr((messages, variables))

    def word(match: re.Match[str]) -> str:
        is_index = match[0].isdecimal() and len(match[0]) < 4 and match[0] not in record
        return match[0] if match[0] in own or is_index else "…"

    return re.sub(r"…(?:[^\w'\"]*…)+", "…", re.sub(r"\w+", word, _without_text(said, messages)))


def _without_text(said: str, messages: Sequence[Message]) -> str:
    """Remove the messages' texts from a template's error, since shared reports must not quote them."""
    for message in messages:
        content = message.get("content")
        if isinstance(content, str) and len(content) > 12:  # shorter ones would match the error's own words
            said = said.replace(content, "…")
    return " ".join(said.split())[:240]
