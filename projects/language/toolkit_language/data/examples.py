"""Datasets of texts that are scored in part: responses, the assistant's turns, and preferences.

Each text is tokenized whole, as in use, and its scored tokens are found by their offsets.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.config import CfgNode
from toolkit.utils import UserError

from .cache import Entry, TokenWriter
from .chat import ChatTemplate, MarkedText
from .corpus import IGNORE, NextTokens
from .encoding import Encoding
from .records import Exchange, read_exchanges
from .sources import Source
from .tokenizer import Tokenizer


class Examples(NextTokens):
    """Samples of a prompt, its response and the end token, or of a conversation.

    Args:
        is_chat: Whether to apply the chat template to plain prompts and responses too.

    Attributes:
        is_chat: Whether the chat template was applied.
    """

    responses = 1

    def __init__(
        self, cfg: CfgNode, sources: Sequence[Source], encoding: Encoding, is_chat: bool
    ) -> None:
        self.encoding = encoding
        columns = cfg.TEXT.PROMPT_COLUMN, cfg.TEXT.RESPONSE_COLUMN
        settings = columns, self.responses, is_chat, cfg.TEXT.CHAT, encoding.max_length
        self.tokens = encoding.tokens(sources, settings, lambda w: self._fill(w, cfg, is_chat))
        self.tokens.report(
            encoding.max_length, "Their prompts teach the model to give no response."
        )
        self.is_chat = self.tokens.facts["is_chat"]
        self.lengths = self.tokens.lengths.reshape(-1, self.responses).max(1) - 1
        records = self.tokens.records[:: self.responses]
        if len(np.unique(records)) < len(records):
            self.groups = records  # The samples of one conversation stay on one side of a split.

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens, scored = self.tokens.row(index)
        return {"input_ids": tokens[:-1], "labels": np.where(scored, tokens, IGNORE)[1:]}

    def _fill(self, writer: TokenWriter, cfg: CfgNode, is_chat: bool) -> None:
        for source in writer.sources:
            if source.table is None:
                raise UserError(
                    f"{source.name} is read as running text, which has no responses. Give a .jsonl "
                    "or .csv file of records."
                )
            first = itertools.islice(read_exchanges(cfg, source.table, self.responses), 1)
            is_chat |= any(exchange.is_conversation for _, exchange in first)
        writer.facts["is_chat"] = is_chat
        entries = self._entries(writer, cfg, self.encoding.template if is_chat else None)
        tokenizer, room = writer.tokenizer, self.encoding.max_length + 1
        for entry, located in writer.encode(entries, tokenizer.locate):
            record, marked = entry.extra
            rows = [_scored(*each, text) for each, text in zip(located, marked, strict=True)]
            if not is_chat:
                rows = [_framed(tokenizer, *row) for row in rows]
            # A row that is too long first loses the start of its prompt, down to half of `room`,
            # and then its end. Rival responses lose the same part of their prompt.
            excess = max(len(tokens) for tokens, _ in rows) - room
            prompt = min(int(scored.argmax()) for _, scored in rows)
            kept = len(tokenizer.prefix)
            dropped = slice(kept, kept + max(min(excess, prompt - room // 2), 0))
            for tokens, scored in rows:
                tokens, scored = np.delete(tokens, dropped), np.delete(scored, dropped)
                writer.write_row(tokens[:room], scored[:room], record)
            writer.note("texts", entry)
            if excess > 0:
                writer.note("truncated", entry)
            if any(scored.sum() < 2 for _, scored in rows):
                writer.note("empty", entry)

    def _entries(
        self, writer: TokenWriter, cfg: CfgNode, template: ChatTemplate | None
    ) -> Iterator[Entry]:
        records = itertools.count()
        for index, source in enumerate(writer.sources):
            assert source.table is not None
            for line, exchange in read_exchanges(cfg, source.table, self.responses):
                try:
                    samples = self._mark(exchange, template)
                except UserError as error:
                    raise UserError(f"{source.place(line)}: {error}") from None
                record = next(records)
                for marked in samples:
                    yield Entry(index, line, [each.text for each in marked], (record, marked))

    def _mark(self, exchange: Exchange, template: ChatTemplate | None) -> list[list[MarkedText]]:
        """Return the samples of a record. Each has one text for each response."""
        if template:
            prompt, (response,) = exchange.as_conversation()
            return [
                [each] for each in template.mark(prompt + response, len(prompt), exchange.tools)
            ]
        if exchange.is_conversation:
            raise UserError("These are messages, but the first record is text. Set TEXT.CHAT true.")
        texts = [f"{exchange.prompt}{response}" for response in exchange.responses]
        return [[MarkedText(text, [(len(exchange.prompt), len(text))]) for text in texts]]


class Preferences(Examples):
    """Samples of a `chosen` and a `rejected` response to one prompt.

    A batch of N samples has 2N rows: the chosen responses, and then the rejected ones.
    """

    responses = 2

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = super().__getitem__
        return {"chosen": row(2 * index), "rejected": row(2 * index + 1)}

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return super().collate([each[name] for name in ("chosen", "rejected") for each in samples])

    def _mark(self, exchange: Exchange, template: ChatTemplate | None) -> list[list[MarkedText]]:
        if not template:
            return super()._mark(exchange, template)
        prompt, responses = exchange.as_conversation()
        rivals = []
        for response in responses:
            *earlier, (text, spans) = template.mark(prompt + response, len(prompt), exchange.tools)
            if earlier:
                raise UserError("This chat template can compare only responses of one turn.")
            # As in TRL, what the template puts after the end token counts as part of the response.
            rivals.append(MarkedText(text, [*spans[:-1], (spans[-1][0], len(text))]))
        return [rivals]


def _scored(
    tokens: np.ndarray, offsets: np.ndarray, marked: MarkedText
) -> tuple[np.ndarray, np.ndarray]:
    """A token is scored if it overlaps a span, as " blue" does in "Answer: " + "blue"."""
    scored = np.zeros(len(tokens), dtype=bool)
    for start, stop in marked.spans:
        if start < stop:
            scored |= (offsets[:, 0] < stop) & (offsets[:, 1] > start)
    return tokens, scored


def _framed(
    tokenizer: Tokenizer, tokens: np.ndarray, scored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add the start and the end token to a plain text, unless it spells them out itself."""
    start = tokenizer.missing_prefix(tokens)
    if not start and (not len(tokens) or scored[0]):
        start = [tokenizer.start]
    end = tokenizer.missing_end(tokens[scored]) or [tokenizer.pad] * (not scored.any())
    flags = [False] * len(start) + scored.tolist() + [True] * len(end)
    return np.array([*start, *tokens, *end], dtype=np.int64), np.array(flags)
