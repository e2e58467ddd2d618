"""Tokenizers whose whole state is plain data, so that a checkpoint can hold it."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from toolkit.utils import UserError, digest, require

from ..models import repository

END = "<|endoftext|>"

State = Mapping[str, Any]
Located = tuple[np.ndarray, np.ndarray]
"""A text's tokens (L,), and the start and stop of each token's characters (L, 2)."""


class UnknownCharacterError(UserError):
    def __init__(self, character: str, where: str = "The text") -> None:
        self.character = character
        super().__init__(
            f"{where} has the character {character!r}, which the training text lacked. Remove it, "
            "or train with TEXT.TOKENIZER bytes."
        )


class Tokenizer:
    """Turns texts into token ids, and back, with a tokenizer of the `tokenizers` library.

    Attributes:
        state: Plain data from which `restore` rebuilds the tokenizer.
        special: The text of each special token, keyed by transformers' names such as `pad_token`.
        size: The highest token id plus one.
        prefix: The special tokens that a model expects before a text.
        suffix: The special tokens that a model expects after a text.
        start: The token that stands for an empty prompt, from which a model could predict nothing.
        end: The token that ends a document or a response, if there is one.
        pad: The padding token. If there is none, another token is used, since padding is masked.
        unknown: The token for text that the tokenizer does not know, or -1.
    """

    def __init__(self, state: State) -> None:
        self._backend = _library().Tokenizer.from_str(state["definition"])
        self._describe(state, state["special"], self._backend.get_vocab())
        probe = self._backend.encode("a")
        own = np.flatnonzero(np.logical_not(probe.special_tokens_mask))
        if len(own):
            self.prefix = probe.ids[: own[0]]
            self.suffix = probe.ids[own[-1] + 1 :]

    def _describe(self, state: State, special: dict[str, str], vocabulary: dict[str, int]) -> None:
        self.state = state
        self.special = special
        self.digest = digest(sorted(state.items()))
        self.size = max(vocabulary.values(), default=0) + 1
        self.prefix = []
        self.suffix = []
        ids = {name: vocabulary[text] for name, text in special.items() if text in vocabulary}
        self.start = ids.get("bos_token", ids.get("eos_token", 0))
        self.end = ids.get("eos_token", ids.get("sep_token"))
        self.pad = ids.get("pad_token", ids.get("eos_token", ids.get("unk_token", 0)))
        # GPT-2 uses one token for both "unknown" and "end".
        self.unknown = -1 if ids.get("unk_token") == self.end else ids.get("unk_token", -1)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Return the tokens of each text, without `prefix` and `suffix`."""
        encoded = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, int) for each in encoded]

    def locate(self, texts: list[str]) -> list[Located]:
        """Like `encode`, but also say where in its text each token is."""
        encoded = self._backend.encode_batch(texts, add_special_tokens=False)
        return [(np.array(each.ids, int), np.reshape(each.offsets, (-1, 2))) for each in encoded]

    def decode(self, tokens: list[int], special: bool = False) -> str:
        """Return the text of `tokens`. The special ones are left out, unless `special` is set."""
        return self._backend.decode(tokens, skip_special_tokens=not special)

    def backend(self) -> Any:
        """Return a new `tokenizers.Tokenizer` that gives the same tokens."""
        return self._backend.from_str(self.state["definition"])

    def to_transformers(self, **options: object) -> Any:
        """Return a new tokenizer of transformers that gives the same tokens."""
        return repository.library().PreTrainedTokenizerFast(
            tokenizer_object=self.backend(), **self.special | options
        )

    def missing_prefix(self, tokens: np.ndarray) -> list[int]:
        """Return `prefix`, or nothing if the text of `tokens` spells it out already."""
        return [] if tokens[: len(self.prefix)].tolist() == self.prefix else self.prefix

    def missing_end(self, tokens: np.ndarray) -> list[int]:
        """Return the end token, or nothing if there is none or the text of `tokens` ends in it."""
        if self.end is None:
            return []
        ends = np.flatnonzero(tokens == self.end)
        is_ended = len(ends) and not self.decode(tokens[ends[-1] :].tolist()).strip()
        return [] if is_ended else [self.end]


class Characters(Tokenizer):
    """A tokenizer with one token for each of `characters`, and optionally an end token.

    It computes with NumPy, so that only `backend` needs the library.
    """

    def __init__(self, characters: str, has_end: bool, state: State | None = None) -> None:
        self._characters = characters
        self._symbols: Sequence[str] = characters  # This is how the backend spells the tokens.
        special = {"eos_token": END} if has_end else {}
        state = state or {"characters": characters, "has_end": has_end}
        self._describe(state, special, _numbered([*characters, *special.values()]))

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.full(0x110000, -1, np.int32)
        table[list(map(ord, self._characters))] = range(len(self._characters))
        return table

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = []
        for text in texts:
            tokens = self._table[np.frombuffer(text.encode("utf-32-le"), np.uint32)]
            if (tokens < 0).any():
                raise UnknownCharacterError(text[tokens.argmin()])
            encoded.append(tokens)
        return encoded

    def _places(self, tokens: np.ndarray) -> np.ndarray:
        """Return the number of the character that each token stands for."""
        return np.arange(len(tokens))

    def locate(self, texts: list[str]) -> list[Located]:
        return [(each, np.add.outer(self._places(each), [0, 1])) for each in self.encode(texts)]

    def decode(self, tokens: list[int], special: bool = False) -> str:
        symbols = [*self._characters, END if special else ""]
        return "".join(symbols[token] for token in tokens if token < self.size)

    def backend(self) -> Any:
        library = _library()
        backend = library.Tokenizer(library.models.BPE(_numbered(self._symbols), []))
        backend.add_special_tokens(list(self.special.values()))
        backend.decoder = library.decoders.Fuse()
        return backend


class Bytes(Characters):
    """A tokenizer with one token for each UTF-8 byte, so that it can encode any text."""

    def __init__(self) -> None:
        super().__init__(bytes(range(256)).decode("latin1"), True, {"bytes": True})
        self._symbols = [f"<0x{byte:02X}>" for byte in range(256)]

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def _places(self, tokens: np.ndarray) -> np.ndarray:
        return np.cumsum(tokens >> 6 != 0b10) - 1  # A character's later bytes start with 10.

    def decode(self, tokens: list[int], special: bool = False) -> str:
        return super().decode(tokens, special).encode("latin1").decode(errors="replace")

    def backend(self) -> Any:
        # With no other symbol in its vocabulary, the library falls back on bytes for all text.
        backend = super().backend()
        backend.model.byte_fallback = True
        decoders = _library().decoders
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), backend.decoder])
        return backend


def _library() -> ModuleType:
    return require("tokenizers", extra="language")


def _numbered(symbols: Sequence[str]) -> dict[str, int]:
    return {symbol: token for token, symbol in enumerate(symbols)}


def restore(state: State) -> Tokenizer:
    if "definition" in state:
        return Tokenizer(state)
    return Characters(**state) if "characters" in state else Bytes()


def published(location: str) -> Tokenizer:
    """Return the tokenizer of a model on the hub or in a folder."""
    tokenizer = repository.load_tokenizer(location)
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    definition.update(padding=None, truncation=None)
    special = sorted(tokenizer.special_tokens_map.items())
    return Tokenizer(
        {
            "definition": json.dumps(definition, ensure_ascii=False, separators=(",", ":")),
            "special": {name: text for name, text in special if isinstance(text, str)},
            "chat_template": tokenizer.chat_template,
        }
    )


def extended(
    tokenizer: Tokenizer, words: Sequence[str], markers: Sequence[str], template: str
) -> Tokenizer:
    """Return a tokenizer that has more tokens, or another chat template.

    Its state has `added`, the ids of all tokens that were asked for, and `base_size`, the size of
    the vocabulary for which the model has trained embeddings.

    Args:
        words: Tokens to add, which `decode` keeps.
        markers: Special tokens to add, which `decode` leaves out.
        template: The chat template, or "" to keep the tokenizer's own.
    """
    backend = tokenizer.backend()
    state = tokenizer.state
    token = _library().AddedToken
    present = {each.content for each in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in markers if text not in present])
    backend.add_tokens([token(text, normalized=False) for text in words if text not in present])
    return Tokenizer(
        {
            "definition": backend.to_str(),
            "special": tokenizer.special,
            "chat_template": template or state.get("chat_template"),
            "added": sorted(
                {*state.get("added", ()), *map(backend.token_to_id, [*markers, *words])}
            ),
            "base_size": state.get("base_size", tokenizer.size),
        }
    )
