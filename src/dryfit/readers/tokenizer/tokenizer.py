"""A tokenizer as `AutoTokenizer` would load it: a vocabulary, its special tokens and its chat templates."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dryfit.core.encoding import shared_length
from dryfit.core.text import Text
from dryfit.readers.files import Files
from dryfit.readers.tokenizer.files import Saved
from dryfit.readers.tokenizer.template import Template, TemplateRejects, compile_template, render_continued, split_spans
from dryfit.readers.tokenizer.template_shapes import Message
from dryfit.readers.tokenizer.vocabulary import AddedToken, PickledByFields, Vocabulary

if TYPE_CHECKING:
    from packaging.version import Version

    from dryfit.readers.media.processors import ImageProcessor

Span = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Tokenizer(PickledByFields):
    label: str
    vocabulary: Vocabulary = field(repr=False)
    special: Mapping[str, str] = field(default_factory=dict)  # "eos_token": "</s>"
    templates: Mapping[str, str] = field(default_factory=dict, repr=False)  # by name; the usual one is "default"
    config: Mapping[str, Any] = field(default_factory=dict, repr=False)
    generation_stops: tuple[int, ...] = ()
    file: str | None = None  # where its special tokens are set
    aliases_reasoning: bool = True  # from transformers 5.21, a template gets a message's reasoning under each name
    new_tokens: tuple[str, ...] = ()  # that were added to it after it was loaded
    images: ImageProcessor | None = field(default=None, repr=False)  # the processor that was saved with it

    def loaded(self) -> Tokenizer:
        """Wait for the vocabulary. Raise `Unreadable` if it cannot be loaded."""
        if self.chat_template and getattr(self.vocabulary, "is_loading", False):
            self._template(None, False, False).prepare()  # needed next, and costs nothing while waiting
        self.vocabulary.size  # noqa: B018
        return self

    def encode(self, texts: Sequence[str], special: bool = False) -> list[list[int]]:
        """`special` is transformers' `add_special_tokens`."""
        return self.vocabulary.encode(texts, special)

    def encode_views(self, texts: Sequence[str], special: bool = False) -> Sequence[Sequence[int]]:
        """A faster `encode`, for ids that are only measured, indexed and sliced: no Python object is made for each."""
        return getattr(self.vocabulary, "encode_views", self.vocabulary.encode)(texts, special)

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text, leaving out ids that the vocabulary lacks."""
        return self.vocabulary.decode([int(token) for token in ids])

    def token_id(self, text: str | None) -> int | None:
        return None if text is None else self.vocabulary.token_id(text)

    def piece(self, token: int) -> str | None:
        """The token as the vocabulary spells it."""
        return self.vocabulary.piece(token)

    @property
    def size(self) -> int:
        """The largest id, plus one."""
        return self.vocabulary.size

    @property
    def widest(self) -> Tokenizer:
        """The largest of this tokenizer and those that an encoder has derived from it."""
        return max([self, *(derived.widest for derived in self._derived.values())], key=lambda found: found.size)

    @property
    def bos(self) -> str | None:
        return self.special.get("bos_token")

    @property
    def eos(self) -> str | None:
        return self.special.get("eos_token")

    @property
    def pad(self) -> str | None:
        return self.special.get("pad_token")

    @property
    def unk(self) -> str | None:
        return self.special.get("unk_token")

    @cached_property
    def bos_id(self) -> int | None:
        return self.token_id(self.bos)

    @cached_property
    def eos_id(self) -> int | None:
        return self.token_id(self.eos)

    @cached_property
    def pad_id(self) -> int | None:
        return self.token_id(self.pad)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The ids at which generation ends."""
        return frozenset(token for token in (self.eos_id, *self.generation_stops) if token is not None)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(token for token, added in self.vocabulary.added.items() if added.special)

    @property
    def chat_template(self) -> str | None:
        return self.templates.get("default")

    def with_tokens(self, added: Iterable[str]) -> Tokenizer:
        texts = tuple(filter(None, added))

        def grown() -> Tokenizer:
            new = tuple(text for text in texts if self.token_id(text) is None)
            vocabulary = self.vocabulary.with_added([AddedToken(text) for text in texts])
            return replace(self, vocabulary=vocabulary, new_tokens=self.new_tokens + new)

        return self._derive(texts, grown)

    def with_special(self, **tokens: str | None) -> Tokenizer:
        """Such as `with_special(eos="<|im_end|>")`. A token that is new is added; None changes nothing."""
        named = {f"{name}_token": text for name, text in tokens.items() if text}
        grown = self.with_tokens(named.values())
        return self._derive(frozenset(named.items()), lambda: replace(grown, special={**self.special, **named}))

    def with_template(self, source: str) -> Tokenizer:
        return self._derive(source, lambda: replace(self, templates={"default": source}))

    def _derive(self, change: Hashable, make: Callable[[], Tokenizer]) -> Tokenizer:
        """Encoders ask for the same change with every batch, and loading a vocabulary again is slow."""
        if change not in self._derived:
            self._derived[change] = make()
        return self._derived[change]

    @cached_property
    def _derived(self) -> dict[Hashable, Tokenizer]:
        return {}

    def render(
        self,
        messages: Sequence[Message],
        tools: Any = None,
        add_generation_prompt: bool = False,
        template: str | None = None,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """`apply_chat_template(..., tokenize=False)`. Raises `TemplateRejects` where that would raise."""
        variables["add_generation_prompt"] = add_generation_prompt
        if tools is not None:
            variables["tools"] = tools
        compiled = self._template(template, tools is not None, False)
        if continue_final_message:
            return render_continued(compiled, messages, variables)
        return compiled.render(messages, variables)

    def render_plain(self, conversations: Sequence[Any]) -> list[str] | None:
        """`render` for a batch, and faster. None if one has more than roles and texts, or the template rejects it."""
        try:
            return self._template(None, False, False).render_plain(conversations, {"add_generation_prompt": False})
        except TemplateRejects:
            return None

    def render_spans(
        self,
        messages: Sequence[Message],
        tools: Any = None,
        add_generation_prompt: bool = False,
        template: str | None = None,
        **variables: Any,
    ) -> tuple[str, list[Span]]:
        """The text, and the characters inside its `{% generation %}` blocks."""
        variables.update(add_generation_prompt=add_generation_prompt, tools=tools)
        return split_spans(self._template(template, tools is not None, True).render(messages, variables))

    def _template(self, source: str | None, tools: bool, spans: bool) -> Template:
        source = source or (tools and self.templates.get("tool_use")) or self.templates.get("default")
        if not source:
            raise TemplateRejects(Text("it is a conversation, but the tokenizer has no chat template"))
        return compile_template(source, self._special_items, spans, self.aliases_reasoning)

    @cached_property
    def _special_items(self) -> tuple[tuple[str, str], ...]:
        return tuple(self.special.items())

    def token_spans(self, text: str, ids: Sequence[int], spans: Iterable[Span]) -> list[Span]:
        """The tokens of `ids`, which encode `text`, that overlap each span of its characters.

        tokenizers 1.x gives no offsets. If no token crosses an edge, the segments between the edges add up to `ids`.
        Otherwise the text is encoded up to each edge.
        """
        edges = [edge for span in spans for edge in span]
        segments = self.encode([text[start:end] for start, end in pairwise([0, *edges, len(text)])])
        if list(chain.from_iterable(segments)) == ids:
            found = list(accumulate(map(len, segments[:-1])))
        else:
            heads = self.encode([text[:edge] for edge in edges])
            found = [self._tokens_before(head, ids, partly=index % 2 == 1) for index, head in enumerate(heads)]
        return list(zip(found[::2], found[1::2], strict=True))

    def _tokens_before(self, head: list[int], ids: Sequence[int], partly: bool) -> int:
        """How many of `ids` lie within the text that `head` encodes. `partly` counts one across its end too."""
        count = shared_length(head, ids)
        left = sum(len(self.piece(token) or "") for token in head[count:])
        while left > 0 and count < len(ids):
            left -= len(self.piece(ids[count]) or "")
            count += left >= 0 or partly
        return count


def open_tokenizer(source: Files | Path, transformers: Version | None = None) -> Tokenizer:
    """`transformers` is the job's release of it; without one, the current release is assumed."""
    return loading_tokenizer(source, transformers).loaded()


def loading_tokenizer(source: Files | Path, transformers: Version | None) -> Tokenizer:
    """As `open_tokenizer`, but its vocabulary may still be loading, and may yet turn out to be unreadable."""
    if isinstance(source, Path):
        is_folder = source.is_dir()
        source = Files(str(source), source if is_folder else source.parent, only=None if is_folder else source.name)
    saved = Saved(source, rebuilds=transformers is None or transformers.major >= 5, is_assumed=transformers is None)
    vocabulary = saved.vocabulary()
    getattr(vocabulary, "start_loading", tuple)()
    aliases = transformers is None or transformers.release >= (5, 21)
    tokenizer = Tokenizer(
        source.label, vocabulary, saved.special, saved.templates(), saved.config, saved.stops(), saved.file, aliases
    )
    if "vision_config" not in saved.model_config:
        return tokenizer
    from dryfit.readers.media.processors import open_processor

    return replace(tokenizer, images=open_processor(source, saved.model_config))
