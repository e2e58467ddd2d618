"""A run's choice of tokenizer, maximum length and token cache."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit.checkpoint import is_toolkit_checkpoint, open_checkpoint
from toolkit.config import CfgNode
from toolkit.utils import UserError, digest, file_io

from ..models import hub
from .cache import Tokens, TokenWriter
from .sources import Source
from .tokenizer import Bytes, Characters, Subwords, Tokenizer, restore

_LONGEST_AUTO = 512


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
        model = hub.location(cfg.MODEL.NAME)
        limit = hub.position_limit(hub.load_config(model)) if model else None
        if (length := cfg.TEXT.MAX_LENGTH) == "auto":
            length = earlier.get("max_length") or min(limit or _LONGEST_AUTO, _LONGEST_AUTO)
        _check_length(cfg, length, limit)
        return cls(tokenizer, length, _cache_dir(cfg))

    @classmethod
    def from_info(cls, cfg: CfgNode, info: Mapping[str, Any]) -> "Encoding":
        """Restore a run's encoding. `TEXT.MAX_LENGTH` may differ now, to evaluate or predict."""
        length, limit = cfg.TEXT.MAX_LENGTH, info["max_length"]
        if length == "auto":
            length = limit
        elif length > limit and "model_config" in info:
            _check_length(cfg, length, hub.position_limit(info["model_config"]))
        else:
            _check_length(cfg, length, limit)
        return cls(restore(info["tokenizer"]), length, _cache_dir(cfg))

    def to_info(self) -> dict[str, Any]:
        return {"tokenizer": dict(self.tokenizer.state), "max_length": self.max_length}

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


def _named_tokenizer(cfg: CfgNode, training: Sequence[Source]) -> Tokenizer:
    name = cfg.TEXT.TOKENIZER
    if name.lower() == "auto":
        name = cfg.MODEL.NAME if hub.location(cfg.MODEL.NAME) else "bytes"
    if location := hub.location(name):
        return Subwords.from_transformers(hub.load_tokenizer(location))
    if name.lower() not in ("bytes", "characters"):
        raise UserError(
            f"TEXT.TOKENIZER is {name!r}. Set it to bytes, characters or hf/<hub name or folder>."
        )
    if name.lower() == "bytes":
        return Bytes()
    is_one_document = len(training) == 1 and training[0].is_running
    return Characters(_characters_of(training, _cache_dir(cfg)), has_end=not is_one_document)


def _characters_of(sources: Sequence[Source], cache_dir: Path) -> str:
    path = cache_dir / f"{digest([source.digest for source in sources])}.json"
    if not path.exists():
        found: set[str] = set()
        for source in sources:
            if source.is_running:
                texts: Any = source.blocks()
            else:  # Add a line break, because columns are joined by one even if no cell has any.
                texts = (f"{v}\n" for _, record in source.records() for v in record.values())
            for text in texts:
                found.update(text)
        whole = (each for each in sorted(found) if not "\ud800" <= each <= "\udfff")
        file_io.write_text(path, json.dumps("".join(whole)))
    return str(json.loads(path.read_text()))
