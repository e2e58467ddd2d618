"""What all datasets of causal models share, and the dataset of packed documents."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.utils import UserError
from toolkit.utils.tables import read_table

from .cache import Entry, Tokens, TokenWriter
from .columns import CONVERSATIONS, PROMPTS, RESPONSES, TEXTS, joined, text_columns
from .encoding import Encoding
from .sources import BLOCK, Source

IGNORE = -100

_LEAD = 16
# Places where tokenizers begin a new word, most reliable first. Each match ends at such a place.
_BOUNDARIES = [re.compile(each, re.DOTALL) for each in (r".*\w(?= \w)", r".*\w(?=\W)", r".*")]


class NextTokens(Dataset[dict[str, Any]]):
    """A dataset of `input_ids` (L,) and `labels` (L,). A label is the next token, or `IGNORE`."""

    tokens: Tokens
    encoding: Encoding
    is_sequence = False
    is_chat = False

    @property
    def fingerprint(self) -> str:
        return self.tokens.fingerprint

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Pad on the right. A causal model cannot see that padding, so no mask is needed."""
        inputs, labels = (
            pad_sequence([torch.from_numpy(sample[name]) for sample in samples], True, fill)
            for name, fill in (("input_ids", self.encoding.tokenizer.pad), ("labels", IGNORE))
        )
        scored = torch.nonzero(labels.flatten() != IGNORE)[:, 0]
        return {"input_ids": inputs, "labels": labels, "scored": scored, "count": len(scored)}


def holds_documents(cfg: CfgNode, source: Source) -> bool:
    """Whether a source holds plain documents, and not responses. Its first record decides."""
    keys = cfg.TEXT
    if source.table is None:
        return True
    if keys.COLUMN or keys.PROMPT_COLUMN or keys.RESPONSE_COLUMN:
        return not (keys.PROMPT_COLUMN or keys.RESPONSE_COLUMN)
    first = read_table([record for _, record in itertools.islice(source.table.rows(), 1)])
    prompt, response = first.find(*PROMPTS), first.find(*RESPONSES)
    if first.find(*CONVERSATIONS) or (prompt and response):
        return False
    # A record with a `text` column and only a `source` or a `target` is a document with metadata.
    has_text = len(first.columns) == 1 or first.find(*TEXTS) not in (None, prompt)
    return has_text or not (prompt or response)


class PackedText(NextTokens):
    """All documents joined into one token sequence by the end token, and cut into windows.

    Every token except the very first is a label in exactly one window.

    Args:
        whole_windows: Whether to drop a shorter last window, so that no batch needs padding.
    """

    is_sequence = True

    def __init__(
        self, cfg: CfgNode, sources: Sequence[Source], encoding: Encoding, whole_windows: bool
    ) -> None:
        self.encoding, self.window = encoding, encoding.max_length
        self.tokens = encoding.tokens(sources, cfg.TEXT.COLUMN, lambda writer: _pack(writer, cfg))
        self.tokens.report(self.window, "They are left out.")
        count = self.tokens.counts["tokens"]
        whole, rest = divmod(count - 1, self.window)
        self._size = whole + (rest > 0 and not whole_windows)
        if whole_windows and not whole:
            raise UserError(
                f"{self.tokens.name} has {count} tokens, too few for one window of {self.window}. "
                "Lower TEXT.MAX_LENGTH, or add text."
            )

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not 0 <= index < self._size:
            raise IndexError(index)
        tokens = self.tokens.read(index * self.window, (index + 1) * self.window + 1)
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}


def _pack(writer: TokenWriter, cfg: CfgNode) -> None:
    tokenizer = writer.tokenizer
    latest: np.ndarray | None = None
    for entry, (lead, tokens) in writer.encode(_pieces(writer, cfg), tokenizer.encode):
        if entry.extra:  # The piece begins a document.
            end = [] if latest is None else tokenizer.missing_end(latest)
            writer.write(end + tokenizer.missing_prefix(tokens))
        writer.write(tokens[len(lead) :])
        latest = tokens


def _pieces(writer: TokenWriter, cfg: CfgNode) -> Iterator[Entry]:
    """Yield the documents in pieces that fit in memory and tokenize as the whole text would.

    Some tokenizers treat the start of a text specially. Each piece is therefore prefixed with a
    "lead", the last characters of the previous piece, and `_pack` drops the lead's tokens again.
    """
    for index, source in enumerate(writer.sources):
        for line, blocks in _documents(cfg, source):
            writer.note("texts", start := Entry(index, line, ()))
            lead = ""
            for piece in _between_words(blocks):
                if lead or piece.strip():
                    first_line = line if source.table else line - lead.count("\n")
                    yield Entry(index, first_line, [lead, lead + piece], not lead)
                    lead = piece[-_LEAD:]
                line += 0 if source.table else piece.count("\n")
            if not lead:
                writer.note("empty", start)


def _documents(cfg: CfgNode, source: Source) -> Iterator[tuple[int, Iterator[str]]]:
    if source.table is None:
        yield 1, source.blocks()
        return
    columns = text_columns(cfg, source.table)
    for line, record in source.table.rows(columns):
        text = joined(source.table, line, record, columns)
        yield line, (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def _between_words(blocks: Iterator[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        rest += block
        if len(rest) > BLOCK:
            matches = (boundary.match(rest, len(rest) - BLOCK // 2) for boundary in _BOUNDARIES)
            cut = next(filter(None, matches)).end()
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest
