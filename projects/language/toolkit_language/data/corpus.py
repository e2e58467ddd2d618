"""What all datasets of causal models share, and the dataset of packed documents."""

import bisect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.utils import Info, UserError

from .cache import Entry, Tokenized, Tokens, in_batches
from .columns import joined, text_columns
from .encoding import Encoding
from .sources import BLOCK, Source

IGNORE = -100

Sample = dict[str, Any]
Batch = Mapping[str, Any]

_LEAD = 16
# A match ends where tokenizers begin a new word. The more reliable places are tried first.
_BOUNDARY = re.compile(r".*\w(?= \w)|.*\w(?=\W)|.*", re.DOTALL)


def padded(samples: Sequence[Sample], name: str, fill: int = 0) -> torch.Tensor:
    """Stack the arrays that the samples have under `name`, padded on the right to the longest."""
    return pad_sequence([torch.from_numpy(sample[name]) for sample in samples], True, fill)


class NextTokens(Dataset[Sample]):
    """A dataset of `input_ids` (L,) and `labels` (L,). A label is the next token, or `IGNORE`."""

    encoding: Encoding
    is_sequence: bool
    __len__: Callable[[], int]
    is_chat = False
    is_packed = False

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Pad on the right. A causal model cannot see that padding, so no mask is needed."""
        inputs = padded(samples, "input_ids", self.encoding.tokenizer.pad)
        labels = padded(samples, "labels", IGNORE)
        scored = torch.nonzero(labels.flatten() != IGNORE)[:, 0]
        return {"input_ids": inputs, "labels": labels, "scored": scored, "count": len(scored)}


class PackedText(NextTokens):
    """All documents joined into one token sequence by the end token, and cut into windows.

    Every token except the very first is a label in exactly one window. The training data drops a
    shorter last window, so that no batch needs padding.
    """

    is_sequence = True
    is_packed = True

    def __init__(self, sources: list[Source], encoding: Encoding, info: Info) -> None:
        self.encoding = encoding
        window = encoding.max_length
        settings = encoding.cfg.TEXT.COLUMN
        fate = "They are left out."
        self.tokens = Tokens(sources, encoding, settings, self._tokenize(sources), fate)
        self.fingerprint, count = self.tokens.fingerprint, self.tokens.counts["tokens"]
        self._starts = range(0, count - (1 if info else window), window)
        if not info and not self._starts:
            raise UserError(
                f"DATASETS.TRAIN has {count} tokens, too few for one window of {window}. Lower "
                "TEXT.MAX_LENGTH, or add text."
            )

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Sample:
        start = self._starts[index]
        tokens = self.tokens.read(start, start + self.encoding.max_length + 1)
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}

    def sample_parts(self, index: int) -> Iterator[np.ndarray]:
        """Yield the passages that begin in a window, by which overlap with other data is found.

        A copy of a document rarely lines up with the same windows. So each document is cut into
        passages of a window's length from its own start, and the last reaches back to be as long.
        """
        window, start = self.encoding.max_length, self._starts[index]
        # Each piece of a document has two rows: the special tokens before it, and its text.
        firsts, ends = self.tokens.offsets[1::2], self.tokens.offsets[2::2]
        for piece in range(bisect.bisect(ends, start), bisect.bisect_left(firsts, start + window)):
            first, end = firsts[piece], ends[piece]
            begin = start + (first - start) % window
            if begin < end:
                stop = min(begin + window, end)
                yield self.tokens.read(max(first, stop - window), stop)

    def _tokenize(self, sources: list[Source]) -> Iterator[Tokenized]:
        tokenizer = self.encoding.tokenizer
        end: list[int] = []
        pieces = (piece for source in sources for piece in _pieces(self.encoding.cfg, source))
        for entry, (lead, tokens) in in_batches(tokenizer.encode, pieces):
            is_first = not entry.texts[0]
            is_empty = not entry.texts[1]
            rows = []
            if not is_empty:
                before = end + tokenizer.missing_prefix(tokens) if is_first else []
                rows = [np.array([before]), tokens[None, len(lead) :]]
                end = tokenizer.missing_end(tokens)
            yield entry, rows, {"texts": is_first, "empty": is_empty}


def _pieces(cfg: CfgNode, source: Source) -> Iterator[Entry]:
    """Yield the documents in pieces that fit in memory and tokenize as the whole text would.

    Some tokenizers treat the start of a text specially. So an entry's texts are a "lead", the last
    characters of the previous piece, and the lead with the piece. The lead's tokens are dropped
    again. An empty document gives one entry of empty texts.
    """
    for line, blocks in _documents(cfg, source):
        lead = ""
        for piece in _between_words(blocks):
            if lead or piece.strip():
                yield Entry(source, line, [lead, lead + piece])
                lead = piece[-_LEAD:]
        if not lead:
            yield Entry(source, line, ["", ""])


def _documents(cfg: CfgNode, source: Source) -> Iterator[tuple[int, Iterator[str]]]:
    table = source.table
    if table is None:
        yield 1, source.blocks()
        return
    columns = text_columns(cfg, table, cfg.TEXT.COLUMN)
    for line, record in table.rows(columns):
        text = joined(table, line, record, columns)
        yield line, (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def _between_words(blocks: Iterator[str]) -> Iterator[str]:
    text = next(blocks, "")
    for block in blocks:
        cut = next(_BOUNDARY.finditer(text, len(text) - BLOCK // 2)).end()
        yield text[:cut]
        text = text[cut:] + block
    yield text
