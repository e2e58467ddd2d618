"""A run's choice of tokenizer and maximum length."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.checkpoint import is_toolkit_checkpoint, open_checkpoint
from toolkit.config import CfgNode
from toolkit.utils import Info, UserError, digest, file_io

from ..models import repository
from .chat import CHATML, CHATML_TOKENS, ChatTemplate
from .columns import Input
from .sources import Source
from .tokenizer import Bytes, Characters, Tokenizer, extended, published, restore

_LONGEST_AUTO = 512
_LONGEST_AUTO_CHAT = 2048


class Encoding:
    """How a run turns texts into tokens.

    Args:
        info: The facts that `choose` found. `TEXT.MAX_LENGTH` may have changed since then, to
            evaluate or predict.
    """

    transient_state = ("info",)  # `toolkit check` compares the task's own.

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        self.cfg = cfg
        self.info = info
        self.tokenizer = restore(info["tokenizer"])
        asked = cfg.TEXT.MAX_LENGTH
        self.max_length = info["max_length"] if asked == "auto" else asked
        limit = _limit(info, info["max_length"])
        if self.max_length > limit:
            raise UserError(
                f"TEXT.MAX_LENGTH is {self.max_length}, but {cfg.MODEL.NAME} takes at most {limit} "
                "tokens. Lower it."
            )

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def _pair_backend(self) -> Any:
        backend = self.tokenizer.backend()
        backend.enable_truncation(self.max_length)
        return backend

    def frame(self, inputs: Sequence[Input]) -> list[tuple[np.ndarray, bool]]:
        """Tokenize a classifier's inputs, with the special tokens that its model expects.

        A text that is too long loses its end. Of a pair, the longer text is shortened first.

        Returns:
            For each input, its tokens and their types (2, L), and whether any were cut off.
        """
        tokenizer = self.tokenizer
        framed = []
        texts = [each for each in inputs if isinstance(each, str)]
        if not texts:
            pairs = self._pair_backend.encode_batch_fast(inputs)
            return [(np.array([pair.ids, pair.type_ids]), bool(pair.overflowing)) for pair in pairs]
        suffix = tokenizer.suffix
        for tokens in tokenizer.encode(texts):
            own = tokenizer.missing_prefix(tokens) + tokens.tolist()
            if suffix and own[-len(suffix) :] == suffix:
                del own[-len(suffix) :]
            room = self.max_length - len(suffix)
            whole = own[:room] + suffix or [tokenizer.pad]
            framed.append((np.array([whole, [0] * len(whole)]), len(own) > room))
        return framed


def choose(cfg: CfgNode, training: list[Source]) -> Encoding:
    """Return the configured encoding. A `characters` tokenizer is built from `training`."""
    state = open_checkpoint(cfg.MODEL.WEIGHTS, verify=False) if cfg.MODEL.WEIGHTS else {}
    earlier = state["info"] if is_toolkit_checkpoint(state) else {}
    tokenizer = _named_tokenizer(cfg, training, earlier)
    words = cfg.TEXT.ADDED_TOKENS
    template = cfg.TEXT.CHAT_TEMPLATE
    if template.lower() == "chatml":
        tokenizer = extended(tokenizer, words, CHATML_TOKENS, CHATML)
    elif template or words:
        tokenizer = extended(tokenizer, words, (), template and file_io.read_text(template))
    if tokenizer.size > earlier.get("vocab_size", tokenizer.size):
        raise UserError(
            "MODEL.WEIGHTS has no embeddings for the new tokens. Export it with --format "
            "transformers, and set MODEL.NAME to hf/ and that folder."
        )
    info = {"tokenizer": tokenizer.state, "vocab_size": tokenizer.size, "pad_token": tokenizer.pad}
    location = repository.location(cfg.MODEL.NAME)
    length = cfg.TEXT.MAX_LENGTH
    if location:
        info.update(model_location=location, model_config=repository.load_config(location))
    if length == "auto":
        longest = _LONGEST_AUTO_CHAT if cfg.TEXT.CHAT else _LONGEST_AUTO
        length = earlier.get("max_length", min(_limit(info, longest), longest))
    return Encoding(cfg, info | {"max_length": length})


def _limit(info: Info, default: int) -> float:
    """Return the most tokens that an `hf/` model takes, and `default` for any other model."""
    return repository.position_limit(info["model_config"]) if "model_config" in info else default


def cache_dir(cfg: CfgNode) -> Path:
    return Path(cfg.TEXT.CACHE_DIR or file_io.cache_dir() / "tokens")


def _named_tokenizer(cfg: CfgNode, training: list[Source], earlier: Info) -> Tokenizer:
    name = cfg.TEXT.TOKENIZER
    kind = name.lower()
    if "tokenizer" in earlier and kind in ("auto", "characters"):
        # The stored weights only fit the token numbering that they were trained with.
        return restore(earlier["tokenizer"])
    location = repository.location(cfg.MODEL.NAME if kind == "auto" else name)
    if location:
        return published(location)
    if kind in ("auto", "bytes"):
        return Bytes()
    if kind != "characters":
        raise UserError(
            f"TEXT.TOKENIZER is {name!r}. Set it to bytes, characters or hf/<hub name or folder>."
        )
    path = cache_dir(cfg) / f"{digest([source.digest for source in training])}.characters"
    if not path.exists():
        found: set[str] = set()
        for source in training:
            for _, text in source.lines():
                found.update(text)
        # Half of a surrogate pair is no character. It is refused when its text is read.
        file_io.write_bytes(path, "".join(sorted(found)).encode(errors="ignore"))
    is_one_document = len(training) == 1 and not training[0].table
    return Characters(path.read_bytes().decode(), has_end=not is_one_document)
