"""Datasets for causal models: packed documents, or prompts with their responses."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.utils import UserError

from .cache import Entry, Tokens, TokenWriter
from .columns import Role, first_columns, read_columns
from .encoding import Encoding
from .sources import BLOCK, Source, blocks_of

IGNORE = -100

_LEAD = 16
# Places where tokenizers begin a new word, most reliable first. Each match ends at such a place.
_BOUNDARIES = [re.compile(each, re.DOTALL) for each in (r".*\w(?= \w)", r".*\w(?=\W)", r".*")]


class NextTokens(Dataset[dict[str, Any]]):
    """A dataset of `input_ids` (L,) and `labels` (L,). A label is the next token, or `IGNORE`."""

    tokens: Tokens
    encoding: Encoding
    is_sequence = False

    @property
    def fingerprint(self) -> str:
        return self.tokens.fingerprint

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Pad on the right. A causal model cannot see that padding, so no mask is needed."""
        inputs, labels = (
            pad_sequence([torch.from_numpy(sample[name]) for sample in samples], True, fill)
            for name, fill in (("input_ids", self.encoding.tokenizer.pad), ("labels", IGNORE))
        )
        return {"input_ids": inputs, "labels": labels, "count": int((labels != IGNORE).sum())}


def read_corpus(
    cfg: CfgNode, sources: Sequence[Source], encoding: Encoding, training: bool
) -> NextTokens:
    """Return `Pairs` if the sources have prompt and response columns, or else `PackedText`."""
    text, *pair = (Role.of(cfg, key) for key in ("COLUMN", "PROMPT_COLUMN", "RESPONSE_COLUMN"))
    by_kind = {_holds_pairs(source, text, pair): source for source in sources}
    if len(by_kind) > 1:
        raise UserError(
            f"{by_kind[True].name} holds prompts and responses, but {by_kind[False].name} holds "
            "plain text. One dataset cannot mix the two: train on one after the other."
        )
    if True in by_kind:
        return Pairs(sources, pair, encoding)
    return PackedText(sources, text, encoding, whole_windows=training)


def _holds_pairs(source: Source, text: Role, pair: Sequence[Role]) -> bool:
    if source.is_running:
        return False
    if any(role.named for role in pair) or text.named:
        return any(role.named for role in pair)
    columns = first_columns(source, [text, *pair])
    prompts, responses = (role.candidates(columns) for role in pair)
    # A record with a `text` column and only a `source` or a `target` is a document with metadata.
    has_text = len(columns) == 1 or bool({*text.candidates(columns)} - {*prompts, *responses})
    return bool(prompts and responses) or (bool(prompts or responses) and not has_text)


class PackedText(NextTokens):
    """All documents joined into one token sequence by the end token, and cut into windows.

    Every token except the very first is a label in exactly one window.

    Args:
        whole_windows: Whether to drop a shorter last window, so that no batch needs padding.
    """

    is_sequence = True

    def __init__(
        self, sources: Sequence[Source], role: Role, encoding: Encoding, whole_windows: bool
    ) -> None:
        self.encoding, self.window = encoding, encoding.max_length
        self.tokens = encoding.tokens(sources, role, lambda writer: _pack(writer, role))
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


def _pack(writer: TokenWriter, role: Role) -> None:
    tokenizer = writer.tokenizer
    for entry, (lead, tokens) in writer.encode(_pieces(writer, role)):
        if entry.extra:  # The piece begins a document.
            if writer.counts["tokens"] and tokenizer.end is not None:
                writer.write([tokenizer.end])
            writer.write(tokenizer.prefix)
        writer.write(tokens[len(lead) :])


def _pieces(writer: TokenWriter, role: Role) -> Iterator[Entry]:
    """Yield the documents in pieces that fit in memory and tokenize as the whole text would.

    Some tokenizers treat the start of a text specially. Each piece is therefore prefixed with a
    "lead", the last characters of the previous piece, and `_pack` drops the lead's tokens again.
    """
    for index, source in enumerate(writer.sources):
        for line, blocks in _documents(source, role, writer.facts["columns"]):
            writer.note("texts", start := Entry(index, line, ()))
            lead = ""
            for piece in _between_words(blocks):
                if lead or piece.strip():
                    first_line = line - lead.count("\n") * source.is_running
                    yield Entry(index, first_line, [lead, lead + piece], not lead)
                    lead = piece[-_LEAD:]
                line += piece.count("\n") * source.is_running
            if not lead:
                writer.note("empty", start)


def _documents(
    source: Source, role: Role, chosen: list[str]
) -> Iterator[tuple[int, Iterator[str]]]:
    if source.is_running:
        yield 1, source.blocks()
    else:
        yield from (
            (line, blocks_of(text)) for line, (text,) in read_columns(source, [role], chosen)
        )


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


class Pairs(NextTokens):
    """Samples of a prompt, its response and the end token. The prompt's tokens are not scored."""

    def __init__(
        self, sources: Sequence[Source], roles: Sequence[Role], encoding: Encoding
    ) -> None:
        self.encoding, length = encoding, encoding.max_length
        self.tokens = encoding.tokens(
            sources, (roles, length), lambda writer: _join(writer, roles, length + 1)
        )
        self.tokens.report(length, "Their prompts teach the model to give no response.")
        self.lengths = np.diff(self.tokens.ends, prepend=0) - 1

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens = self.tokens.row(index)
        labels = tokens[1:].copy()
        labels[: self.tokens.marks[index] - 1] = IGNORE
        return {"input_ids": tokens[:-1], "labels": labels}


def _join(writer: TokenWriter, roles: Sequence[Role], room: int) -> None:
    """Write each pair as one row of at most `room` tokens.

    A pair that is too long first loses the start of its prompt, down to half of `room`, and then
    the end of its response.
    """
    tokenizer = writer.tokenizer
    entries = (
        Entry(index, line, texts)
        for index, source in enumerate(writer.sources)
        for line, texts in read_columns(source, roles, writer.facts["columns"])
    )
    end = [] if tokenizer.end is None else [tokenizer.end]
    for entry, (asked, answered) in writer.encode(entries):
        response = [*answered.tolist(), *end] or [tokenizer.pad]
        prompt = tokenizer.opening(asked.tolist(), max(room - len(response), room // 2))
        writer.write([*prompt, *response][:room])
        writer.end_row(len(prompt))
        writer.note("texts", entry)
        if len(tokenizer.prefix) + len(asked) + len(response) > room:
            writer.note("truncated", entry)
        if not entry.texts[1].strip():
            writer.note("empty", entry)
