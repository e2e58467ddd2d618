"""A run's choice of tokenizer, maximum length and token cache."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.checkpoint import is_toolkit_checkpoint, open_checkpoint
from toolkit.config import CfgNode
from toolkit.utils import UserError, digest, file_io

from ..models import repository
from .cache import Tokens, TokenWriter
from .chat import CHATML, CHATML_TOKENS, ChatTemplate
from .sources import Source
from .tokenizer import Bytes, Characters, Input, Subwords, Tokenizer, extended, restore

_LONGEST_AUTO = 512
_LONGEST_AUTO_CHAT = 2048


@dataclasses.dataclass(frozen=True)
class Encoding:
    tokenizer: Tokenizer
    max_length: int
    cache_dir: Path

    @classmethod
    def choose(cls, cfg: CfgNode, training: Sequence[Source]) -> "Encoding":
        """Return the configured encoding. A `characters` tokenizer is built from `training`."""
        earlier = _info_of_weights(cfg)
        if "tokenizer" in earlier and cfg.TEXT.TOKENIZER.lower() in ("auto", "characters"):
            # The stored weights only fit the token numbering that they were trained with.
            tokenizer = restore(earlier["tokenizer"])
        else:
            tokenizer = _named_tokenizer(cfg, training)
        tokenizer = _with_additions(cfg, tokenizer)
        if tokenizer.size > earlier.get("vocab_size", tokenizer.size):
            raise UserError(
                "MODEL.WEIGHTS has no embeddings for the new tokens. Export it with --format "
                "transformers, and set MODEL.NAME to hf/ and that folder."
            )
        model = repository.location(cfg.MODEL.NAME)
        limit = repository.position_limit(repository.load_config(model)) if model else None
        if (length := cfg.TEXT.MAX_LENGTH) == "auto":
            longest = _LONGEST_AUTO_CHAT if cfg.TEXT.CHAT else _LONGEST_AUTO
            length = earlier.get("max_length") or min(limit or longest, longest)
        _check_length(cfg, length, limit)
        return cls(tokenizer, length, _cache_dir(cfg))

    @classmethod
    def from_info(cls, cfg: CfgNode, info: Mapping[str, Any]) -> "Encoding":
        """Restore a run's encoding. `TEXT.MAX_LENGTH` may differ now, to evaluate or predict."""
        length, limit = cfg.TEXT.MAX_LENGTH, info["max_length"]
        if length == "auto":
            length = limit
        elif length > limit and "model_config" in info:
            _check_length(cfg, length, repository.position_limit(info["model_config"]))
        else:
            _check_length(cfg, length, limit)
        return cls(restore(info["tokenizer"]), length, _cache_dir(cfg))

    def to_info(self) -> dict[str, Any]:
        return {"tokenizer": dict(self.tokenizer.state), "max_length": self.max_length}

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @functools.cached_property
    def _pair_backend(self) -> Any:
        backend = self.tokenizer.backend()
        backend.enable_truncation(self.max_length)
        return backend

    def frame(self, inputs: Sequence[Input]) -> list[tuple[np.ndarray, np.ndarray, bool]]:
        """Tokenize a classifier's inputs, with the special tokens that its model expects.

        A text that is too long loses its end. Of a pair, the longer text is shortened first.

        Returns:
            For each input, its tokens, their types, and whether any were cut off.
        """
        tokenizer, framed = self.tokenizer, []
        texts = [each for each in inputs if isinstance(each, str)]
        if len(texts) < len(inputs):
            pairs = self._pair_backend.encode_batch_fast(list(inputs))
            return [(np.array(p.ids), np.array(p.type_ids), bool(p.overflowing)) for p in pairs]
        for tokens in tokenizer.encode(texts):
            prefix, suffix = tokenizer.missing_prefix(tokens), list(tokenizer.suffix)
            own = tokens.tolist()
            if suffix and own[-len(suffix) :] == suffix:
                del own[-len(suffix) :]
            room = self.max_length - len(prefix) - len(suffix)
            whole = np.array([*prefix, *own[:room], *suffix] or [tokenizer.pad])
            framed.append((whole, np.zeros_like(whole), len(own) > room))
        return framed

    def tokens(
        self, sources: Sequence[Source], settings: Any, fill: Callable[[TokenWriter], None]
    ) -> Tokens:
        """Return the sources' tokens. `fill` runs only if none are cached for these `settings`."""
        return Tokens(self.cache_dir, sources, self.tokenizer, settings, fill)


def _check_length(cfg: CfgNode, length: int, limit: int | None) -> None:
    if limit and length > limit:
        raise UserError(
            f"TEXT.MAX_LENGTH is {length}, but {cfg.MODEL.NAME} takes at most {limit} tokens. "
            "Lower it."
        )


def _cache_dir(cfg: CfgNode) -> Path:
    return Path(cfg.TEXT.CACHE_DIR or file_io.cache_dir() / "tokens")


def _info_of_weights(cfg: CfgNode) -> Mapping[str, Any]:
    state = open_checkpoint(cfg.MODEL.WEIGHTS, verify=False) if cfg.MODEL.WEIGHTS else {}
    return state["info"] if is_toolkit_checkpoint(state) else {}


def _with_additions(cfg: CfgNode, tokenizer: Tokenizer) -> Tokenizer:
    words, template = cfg.TEXT.ADDED_TOKENS, cfg.TEXT.CHAT_TEMPLATE
    if template.lower() == "chatml":
        return extended(tokenizer, words, CHATML_TOKENS, CHATML)
    if template or words:
        return extended(tokenizer, words, (), template and file_io.read_text(template))
    return tokenizer


def _named_tokenizer(cfg: CfgNode, training: Sequence[Source]) -> Tokenizer:
    name = cfg.TEXT.TOKENIZER
    if name.lower() == "auto":
        name = cfg.MODEL.NAME if repository.location(cfg.MODEL.NAME) else "bytes"
    if location := repository.location(name):
        return Subwords.from_transformers(repository.load_tokenizer(location))
    if name.lower() not in ("bytes", "characters"):
        raise UserError(
            f"TEXT.TOKENIZER is {name!r}. Set it to bytes, characters or hf/<hub name or folder>."
        )
    if name.lower() == "bytes":
        return Bytes()
    is_one_document = len(training) == 1 and not training[0].table
    return Characters(_characters_of(training, _cache_dir(cfg)), has_end=not is_one_document)


def _characters_of(sources: Sequence[Source], cache_dir: Path) -> str:
    path = cache_dir / f"{digest([source.digest for source in sources])}.json"
    if not path.exists():
        found: set[str] = set()
        for source in sources:
            if source.table is None:
                texts: Any = source.blocks()
            else:  # Add a line break, because columns are joined by one even if no cell has any.
                texts = (f"{v}\n" for _, record in source.table.rows() for v in record.values())
            for text in texts:
                found.update(text)
        whole = (each for each in sorted(found) if not "\ud800" <= each <= "\udfff")
        file_io.write_text(path, json.dumps("".join(whole)))
    return str(json.loads(path.read_text()))
