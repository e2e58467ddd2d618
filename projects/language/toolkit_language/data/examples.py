"""Datasets of texts that are scored in part: responses, the assistant's turns, and preferences.

Each text is tokenized whole, as in use, and its scored tokens are found by their offsets.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from toolkit.config import CfgNode
from toolkit.utils import Info, UserError
from toolkit.utils.tables import read_table

from .cache import Entry, Tokenized, Tokens, in_batches
from .chat import ChatTemplate, MarkedText
from .columns import CONVERSATIONS, PROMPTS, RESPONSES, TEXTS
from .corpus import IGNORE, Batch, NextTokens, PackedText, Sample
from .encoding import Encoding
from .records import Exchange, as_messages, read_exchanges
from .sources import Source, groups_of, has_sequence


class Examples(NextTokens):
    """Samples of a prompt, its response and the end token, or of a conversation.

    Attributes:
        is_chat: Whether the chat template is applied. It is if `TEXT.CHAT` is set, if it was in
            training, or if the first record is a conversation.
    """

    responses = 1

    def __init__(self, sources: list[Source], encoding: Encoding, info: Info) -> None:
        keys = encoding.cfg.TEXT
        count = self.responses
        self.encoding = encoding
        self.is_chat = keys.CHAT or info.get("chat", False)
        columns = keys.PROMPT_COLUMN, keys.RESPONSE_COLUMN
        settings = columns, count, self.is_chat, keys.CHAT, encoding.max_length
        fate = "Their prompts teach the model to give no response."
        tokens = self.tokens = Tokens(sources, encoding, settings, self._tokenize(sources), fate)
        self.fingerprint = tokens.fingerprint
        self.is_chat = "chat" in tokens.counts
        self.lengths = tokens.lengths.reshape(-1, count).max(1) - 1
        self.is_sequence = has_sequence(sources)
        groups = groups_of(sources)
        if groups is not None:
            self.groups = groups[tokens.entries[::count]]
        elif tokens.counts["texts"] < len(self):
            self.groups = tokens.entries  # One conversation's samples stay on one side of a split.

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        tokens, scored = self.tokens.row(index)
        return {"input_ids": tokens[:-1], "labels": np.where(scored, tokens, IGNORE)[1:]}

    def _tokenize(self, sources: list[Source]) -> Iterator[Tokenized]:
        room = self.encoding.max_length + 1
        kept = len(self.encoding.tokenizer.prefix)
        for entry, rows in in_batches(self._rows, self._entries(sources)):
            shortened = []
            for first in range(0, len(rows), self.responses):
                # A row that is too long first loses the start of its prompt, down to half of
                # `room`, and then its end. Rival responses lose the same part of their prompt.
                rivals = rows[first : first + self.responses]
                excess = max(row.shape[1] for row in rivals) - room
                prompt = min(scored.argmax() for _, scored in rivals)
                dropped = range(kept, kept + min(excess, prompt - room // 2))
                shortened += [np.delete(row, dropped, 1)[:, :room] for row in rivals]
            events = {
                "texts": True,
                "chat": self.is_chat,
                "truncated": any(row.shape[1] > room for row in rows),
                "empty": any(scored.sum() < 2 for _, scored in rows),
            }
            yield entry, shortened, events

    def _entries(self, sources: list[Source]) -> Iterator[Entry]:
        is_first = True
        for source in sources:
            table = source.table_of("responses")
            for line, exchange in read_exchanges(self.encoding.cfg, table, self.responses):
                if list in map(type, [exchange.prompt, *exchange.responses]) and not self.is_chat:
                    if not is_first:
                        raise UserError(
                            f"{table.place(line)}: these are messages, but the first record is "
                            "text. Set TEXT.CHAT true."
                        )
                    self.is_chat = True
                is_first = False
                template = self.encoding.template if self.is_chat else None
                try:
                    yield Entry(source, line, self._mark(exchange, template))
                except UserError as error:
                    raise UserError(f"{table.place(line)}: {error}") from None

    def _mark(self, exchange: Exchange, template: ChatTemplate | None) -> list[MarkedText]:
        """Return the texts of a record, with their scored parts marked."""
        prompt, responses, tools = exchange
        if not template:
            texts = [f"{prompt}{response}" for response in responses]
            return [MarkedText(text, [(len(prompt), len(text))]) for text in texts]
        asked = as_messages(prompt, "user")
        marked = []
        for response in responses:
            messages = asked + as_messages(response, "assistant")
            marked += template.mark(messages, len(asked), tools)
        return marked

    def _rows(self, marked: list[MarkedText]) -> list[np.ndarray]:
        """Return each text's tokens, and whether each is scored, (2, L)."""
        tokenizer = self.encoding.tokenizer
        rows = []
        located = tokenizer.locate([each.text for each in marked])
        for (tokens, offsets), (_, spans) in zip(located, marked, strict=True):
            # A token is scored if it overlaps a span, as " blue" does in "Answer: " + "blue".
            scored = np.zeros(len(tokens), bool)
            for start, stop in spans:
                scored |= (offsets[:, 0] < stop) & (offsets[:, 1] > start) & (start < stop)
            before = []
            after = []
            if not self.is_chat:
                # Plain text gets the start and the end token, unless it spells them out itself.
                before = tokenizer.missing_prefix(tokens)
                if not before and scored[:1].all():
                    before = [tokenizer.start]
                after = tokenizer.missing_end(tokens[scored])
                if not after and not scored.any():
                    after = [tokenizer.pad]
            flags = [False] * len(before) + scored.tolist() + [True] * len(after)
            rows.append(np.array([before + tokens.tolist() + after, flags]))
        return rows


class Preferences(Examples):
    """Samples of a `chosen` and a `rejected` response to one prompt.

    A batch of N samples has 2N rows: the chosen responses, and then the rejected ones.
    """

    responses = 2

    def __getitem__(self, index: int) -> Sample:
        row = super().__getitem__
        return {"chosen": row(2 * index), "rejected": row(2 * index + 1)}

    def collate(self, samples: Sequence[Sample]) -> Batch:
        return super().collate([each[name] for name in ("chosen", "rejected") for each in samples])

    def _mark(self, exchange: Exchange, template: ChatTemplate | None) -> list[MarkedText]:
        rivals = super()._mark(exchange, template)
        if len(rivals) > 2:
            raise UserError("This chat template can compare only responses of one turn.")
        for text, spans in rivals:
            # As in TRL, what the template puts after the end token counts as part of the response.
            spans[-1] = spans[-1][0], len(text)
        return rivals


def documents_or_examples(sources: list[Source], encoding: Encoding, info: Info) -> NextTokens:
    """Return the sources as packed text, or as examples if they have responses."""
    by_kind = {_holds_documents(encoding.cfg, source): source for source in sources}
    if True not in by_kind or encoding.cfg.TEXT.CHAT:
        return Examples(sources, encoding, info)
    if False in by_kind:
        raise UserError(
            f"{by_kind[False].name} holds prompts and responses, but {by_kind[True].name} holds "
            "plain text. One dataset cannot mix the two: train on one after the other."
        )
    return PackedText(sources, encoding, info)


def _holds_documents(cfg: CfgNode, source: Source) -> bool:
    """Whether a source holds plain documents, and not responses. Its first record decides."""
    if source.table is None:
        return True
    has_responses = cfg.TEXT.PROMPT_COLUMN or cfg.TEXT.RESPONSE_COLUMN
    if has_responses or cfg.TEXT.COLUMN:
        return not has_responses
    first = read_table([record for _, record in islice(source.table.rows(), 1)])
    prompt = first.find(*PROMPTS)
    response = first.find(*RESPONSES)
    if first.find(*CONVERSATIONS) or (prompt and response):
        return False
    # A record with a `text` column and only a `source` or a `target` is a document with metadata.
    has_text = len(first.columns) == 1 or first.find(*TEXTS) not in (None, prompt)
    return has_text or not (prompt or response)
