"""Tokenizers whose whole state is plain data, so that a checkpoint can hold it."""

import functools
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.utils import UserError, digest, require

END = "<|endoftext|>"

Input = str | tuple[str, str]
"""What a classifier takes: a text, or a pair of texts."""


class UnknownCharacterError(UserError):
    def __init__(self, character: str, where: str = "The text") -> None:
        self.character = character
        super().__init__(
            f"{where} has the character {character!r}, which the training text lacked. Remove it, "
            "or train with TEXT.TOKENIZER bytes."
        )


class Tokenizer:
    """Turns texts into token ids, and back.

    Attributes:
        state: Plain data from which `restore` rebuilds the tokenizer.
        size: The highest token id plus one.
        prefix: The special tokens that a model expects before a text.
        suffix: The special tokens that a model expects after a text.
        special: The text of each special token, keyed by transformers' names such as `pad_token`.
    """

    state: Mapping[str, Any]
    size: int
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    special: Mapping[str, str]

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each text, without `prefix` and `suffix`."""
        raise NotImplementedError

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """The tokens (L,) of each text, and the span of each token's characters (L, 2)."""
        raise NotImplementedError

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        """The text of `tokens`. The special ones are left out, unless `special` is set."""
        raise NotImplementedError

    def special_id(self, *names: str) -> int | None:
        """Return the id of the first of the named special tokens that this tokenizer has."""
        raise NotImplementedError

    def backend(self) -> Any:
        """A new `tokenizers.Tokenizer` that gives the same tokens."""
        raise NotImplementedError

    def to_transformers(self, **options: Any) -> Any:
        """A new tokenizer of transformers that gives the same tokens."""
        kind = require("transformers", extra="language").PreTrainedTokenizerFast
        return kind(tokenizer_object=self.backend(), **{**self.special, **options})

    def missing_prefix(self, tokens: Iterable[int]) -> list[int]:
        """Return `prefix`, or nothing if the text of `tokens` spells it out already."""
        first = list(itertools.islice(tokens, len(self.prefix)))
        return [] if first == list(self.prefix) else list(self.prefix)

    def missing_end(self, tokens: np.ndarray) -> list[int]:
        """Return the end token, or nothing if there is none or the text of `tokens` ends in it."""
        if self.end is None:
            return []
        ends = np.flatnonzero(tokens == self.end)
        is_ended = len(ends) and not self.decode(tokens[ends[-1] :].tolist()).strip()
        return [] if is_ended else [self.end]

    @functools.cached_property
    def start(self) -> int:
        """The token that stands for an empty prompt, from which a model could predict nothing."""
        return self.special_id("bos_token", "eos_token") or 0

    @functools.cached_property
    def digest(self) -> str:
        return digest(sorted(self.state.items()))

    @functools.cached_property
    def end(self) -> int | None:
        """The token that ends a document or a response."""
        return self.special_id("eos_token", "sep_token")

    @functools.cached_property
    def pad(self) -> int:
        """The padding token. If there is none, another token is used, since padding is masked."""
        return self.special_id("pad_token", "eos_token", "unk_token") or 0


def restore(state: Mapping[str, Any]) -> Tokenizer:
    if "definition" in state:
        return Subwords(state)
    return Characters(state["characters"], state["has_end"]) if "characters" in state else Bytes()


def extended(
    tokenizer: Tokenizer, words: Sequence[str], markers: Sequence[str], template: str | None
) -> "Subwords":
    """Return a tokenizer that has more tokens, or another chat template.

    Its state has `added`, the ids of all tokens that were asked for, and `base_size`, the size of
    the vocabulary for which the model has trained embeddings.

    Args:
        words: Tokens to add, which `decode` keeps.
        markers: Special tokens to add, which `decode` leaves out.
        template: The chat template, or None to keep the tokenizer's own.
    """
    backend, state = tokenizer.backend(), tokenizer.state
    token = require("tokenizers", extra="language").AddedToken
    present = {each.content for each in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in markers if text not in present])
    backend.add_tokens([token(text, normalized=False) for text in words if text not in present])
    added = {*state.get("added", ()), *map(backend.token_to_id, [*markers, *words])}
    return Subwords(
        {
            "definition": backend.to_str(),
            "special": dict(tokenizer.special),
            "chat_template": template or state.get("chat_template"),
            "added": sorted(added),
            "base_size": state.get("base_size", tokenizer.size),
        }
    )


class Subwords(Tokenizer):
    """A tokenizer of the `tokenizers` library."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.state, self.special = state, state["special"]
        self._backend = self.backend()
        self.size = max(self._backend.get_vocab().values()) + 1
        probe = self._backend.encode("a")
        own = [index for index, added in enumerate(probe.special_tokens_mask) if not added]
        if own:
            self.prefix, self.suffix = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    @classmethod
    def from_transformers(cls, tokenizer: Any) -> "Subwords":
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        definition |= {"padding": None, "truncation": None}
        special = {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
        return cls(
            {
                "definition": json.dumps(definition, ensure_ascii=False, separators=(",", ":")),
                "special": dict(sorted(special.items())),
                "chat_template": tokenizer.chat_template,
            }
        )

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int64) for encoding in encodings]

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [
            (np.array(each.ids, dtype=np.int64), np.array(each.offsets).reshape(-1, 2))
            for each in encodings
        ]

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return str(self._backend.decode(list(tokens), skip_special_tokens=not special))

    def special_id(self, *names: str) -> int | None:
        found = (self._backend.token_to_id(self.special[n]) for n in names if n in self.special)
        return next((token for token in found if token is not None), None)

    def backend(self) -> Any:
        return require("tokenizers", extra="language").Tokenizer.from_str(self.state["definition"])


class _Alphabet(Tokenizer):
    """A NumPy tokenizer with one token for each symbol, and optionally an end token after them."""

    def __init__(self, symbols: int, has_end: bool) -> None:
        self.size = symbols + has_end
        self.special = {"eos_token": END} if has_end else {}

    def special_id(self, *names: str) -> int | None:
        return self.size - 1 if any(name in self.special for name in names) else None

    def locate(self, texts: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        located = []
        for tokens in self.encode(texts):
            starts = np.cumsum(self._starts_a_character(tokens)) - 1
            located.append((tokens, np.stack([starts, starts + 1], 1)))
        return located

    def _starts_a_character(self, tokens: np.ndarray) -> np.ndarray:
        return np.ones(len(tokens), dtype=bool)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        end = END if special else ""
        runs = itertools.groupby(tokens, lambda token: token == self.end)
        return "".join(end if is_end else self._spell(run) for is_end, run in runs)

    def _spell(self, tokens: Iterable[int]) -> str:
        raise NotImplementedError

    def _backend_for(self, symbols: Sequence[str]) -> Any:
        library = require("tokenizers", extra="language")
        vocabulary = {symbol: token for token, symbol in enumerate(symbols)}
        backend = library.Tokenizer(library.models.BPE(vocabulary, merges=[]))
        backend.add_special_tokens(list(self.special.values()))
        backend.decoder = library.decoders.Fuse()
        return backend


class Characters(_Alphabet):
    """A tokenizer with one token for each of `characters`, which must be sorted."""

    def __init__(self, characters: str, has_end: bool) -> None:
        super().__init__(len(characters), has_end)
        self.state, self._characters = {"characters": characters, "has_end": has_end}, characters
        self._table = np.full(0x110000, -1, dtype=np.int32)
        self._table[_code_points(characters)] = np.arange(len(characters))

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = [self._table[_code_points(text)] for text in texts]
        for text, tokens in zip(texts, encoded, strict=True):
            if len(tokens) and tokens.min() < 0:
                raise UnknownCharacterError(text[tokens.argmin()])
        return encoded

    def _spell(self, tokens: Iterable[int]) -> str:
        return "".join(self._characters[token : token + 1] for token in tokens)

    def backend(self) -> Any:
        return self._backend_for(self._characters)


class Bytes(_Alphabet):
    """A tokenizer with one token for each UTF-8 byte, so that it can encode any text."""

    def __init__(self) -> None:
        super().__init__(256, has_end=True)
        self.state = {"bytes": True}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]

    def _starts_a_character(self, tokens: np.ndarray) -> np.ndarray:
        return np.asarray(tokens >> 6 != 0b10)  # UTF-8's later bytes of a character start with 10.

    def _spell(self, tokens: Iterable[int]) -> str:
        return bytes(token for token in tokens if token < 256).decode(errors="replace")

    def backend(self) -> Any:
        # With no other symbol in its vocabulary, the library falls back on bytes for all text.
        backend = self._backend_for([f"<0x{byte:02X}>" for byte in range(256)])
        decoders = require("tokenizers", extra="language").decoders
        backend.model.byte_fallback = True
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        return backend


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
