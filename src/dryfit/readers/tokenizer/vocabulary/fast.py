"""`tokenizer.json`, run by the tokenizers library. Only this module handles both its 0.x and 1.x APIs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from threading import Thread
from typing import TYPE_CHECKING, Any

import tokenizers

from dryfit.core.errors import Unreadable
from dryfit.core.text import Text
from dryfit.readers.tokenizer.vocabulary import AddedToken, PickledByFields, unknown
from dryfit.readers.tokenizer.vocabulary.words import WordCache, word_cache

if TYPE_CHECKING:
    from dryfit.readers.tokenizer.vocabulary.joined import JoinedEncoder

COMPILES = hasattr(tokenizers.Tokenizer, "compile")

_in_bulk = ContextVar("in_bulk", default=False)


@dataclass(frozen=True)
class FastVocabulary(PickledByFields):
    label: str
    json: str
    listed: tuple[AddedToken, ...] = ()  # the added tokens that `json` holds
    extra: tuple[AddedToken, ...] = ()

    def start_loading(self) -> None:
        """tokenizers 1.x loads without the interpreter's lock, so other work can go on meanwhile."""
        if COMPILES:
            self._loading  # noqa: B018

    @property
    def is_loading(self) -> bool:
        return "_loading" in vars(self) and self._loading[0].is_alive()

    @cached_property
    def _loading(self) -> tuple[Thread, list[Any]]:
        loaded: list[Any] = []

        def load() -> None:
            with suppress(Unreadable):  # `_engine` tries again, and raises it
                loaded.append(self._load())

        thread = Thread(target=load)
        thread.start()
        return thread, loaded

    @cached_property
    def _engine(self) -> Any:
        if "_loading" not in vars(self):
            return self._load()
        thread, loaded = self._loading
        thread.join()
        return loaded[0] if loaded else self._load()

    def _load(self) -> Any:
        try:
            engine = tokenizers.Tokenizer.from_str(self.json)
            for special, run in groupby(self.extra, lambda token: token.special):
                # Before 0.14, AddedToken takes no `special`.
                fields = ({key: value for key, value in token._asdict().items() if key != "special"} for token in run)
                add = engine.add_special_tokens if special else engine.add_tokens
                add([tokenizers.AddedToken(**entry) for entry in fields])
            return engine.compile() if COMPILES else engine
        except Exception as error:  # 0.x raises a bare Exception
            version = tokenizers.__version__
            raise Unreadable(
                Text(
                    "tokenizers {version} cannot load the tokenizer of {label}: {error}",
                    version=version,
                    label=self.label,
                    error=error,
                )
            ) from error

    @cached_property
    def size(self) -> int:
        tokens: int = self._engine.get_vocab_size()
        if all(map(self._engine.id_to_token, range(tokens))):  # no gaps, and much faster than listing the vocabulary
            return tokens
        return int(max(self._engine.get_vocab().values(), default=-1)) + 1

    @cached_property
    def added(self) -> dict[int, AddedToken]:
        return {self._engine.token_to_id(token.content): token for token in (*self.listed, *self.extra)}

    def encode(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        if not COMPILES and _in_bulk.get() and self._bulk:
            return [view.tolist() for view in self._bulk.encode(texts, special)]
        return self._lists(texts, special)

    def encode_views(self, texts: Sequence[str], special: bool) -> Sequence[Sequence[int]]:
        return self._bulk.encode(texts, special) if _in_bulk.get() and self._bulk else self._lists(texts, special)

    def _lists(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        # From 0.20, encode_batch_fast skips the offsets.
        encode_batch = getattr(self._engine, "encode_batch_fast", self._engine.encode_batch)
        return [encoding.ids for encoding in encode_batch(list(texts), add_special_tokens=special)]

    @cached_property
    def _bulk(self) -> JoinedEncoder | WordCache | None:
        if not COMPILES:
            return word_cache(self._engine, self.added.values(), self._lists)
        from dryfit.readers.tokenizer.vocabulary.joined import JoinedEncoder

        return JoinedEncoder(self._engine, self.added)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._engine.decode([token for token in ids if 0 <= token < self.size], skip_special_tokens=False))

    def token_id(self, piece: str) -> int | None:
        return self._engine.token_to_id(piece)  # type: ignore[no-any-return]

    def piece(self, token: int) -> str | None:
        return self._engine.id_to_token(token) if 0 <= token < self.size else None

    def with_added(self, tokens: Sequence[AddedToken]) -> FastVocabulary:
        new = unknown(tokens, (*self.listed, *self.extra))
        return replace(self, extra=self.extra + new) if new else self


@contextmanager
def in_bulk() -> Iterator[None]:
    """For a large scan, which has a process on every core: use the ways that take time to set up."""
    with ExitStack() as stack:
        stack.callback(_in_bulk.set, _in_bulk.get())
        _in_bulk.set(True)
        if COMPILES:  # 0.x reads its number of threads only from the environment
            stack.callback(tokenizers.set_max_threads, tokenizers.get_max_threads())
            tokenizers.set_max_threads(1)
        yield
