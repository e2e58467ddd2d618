"""The dataset for text classification: texts, or pairs of texts, with one label each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.data import read_targets
from toolkit.utils import UserError
from toolkit.utils.tables import Table

from .cache import Entry, TokenWriter
from .columns import joined, text_columns
from .encoding import Encoding
from .sources import Source
from .tokenizer import Input


class LabelledTexts(Dataset[dict[str, Any]]):
    """A dataset of `input_ids` (L,), `token_type_ids` (L,) and `labels`, a class index.

    Args:
        classes: The class names in index order. The default is the labels that occur, sorted.

    Attributes:
        has_pairs: Whether each input is a pair of texts.

    Raises:
        UserError: If a label is missing or not among `classes`. The message gives its file and
            line.
    """

    def __init__(
        self,
        cfg: CfgNode,
        sources: Sequence[Source],
        encoding: Encoding,
        classes: Sequence[str] = (),
    ) -> None:
        tables = [source.table for source in sources if source.table]
        if len(tables) < len(sources):
            running = next(source for source in sources if not source.table)
            raise UserError(
                f"{running.name} is read as running text, which has no labels. Give a .csv, .tsv "
                "or .jsonl file with a column of texts and a column of labels."
            )
        columns = [text_columns(cfg, table) for table in tables]
        options = {"key": "TEXT.LABEL_COLUMN", "label": cfg.TEXT.LABEL_COLUMN, "names": classes}
        targets = [
            read_targets(table, "class", ignore=texts, **options)
            for table, texts in zip(tables, columns, strict=True)
        ]
        self.classes = list(classes) or sorted({name for each in targets for name in each.names})
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.concatenate(
            [np.array([numbers[name] for name in each.names])[each.labels] for each in targets]
        )
        self.has_pairs = cfg.TEXT.PAIR and len(columns[0]) == 2
        self.encoding = encoding

        def fill(writer: TokenWriter) -> None:
            entries = (
                Entry(index, line, [text])
                for index, table in enumerate(tables)
                for line, text in read_inputs(table, columns[index], self.has_pairs)
            )
            for entry, ((tokens, types, was_cut),) in writer.encode(entries, encoding.frame):
                writer.write_row(tokens, types)
                writer.note("texts", entry)
                if was_cut:
                    writer.note("truncated", entry)
                if not "".join(entry.texts[0]).strip():
                    writer.note("empty", entry)

        self.tokens = encoding.tokens(sources, (columns, self.has_pairs, encoding.max_length), fill)
        self.tokens.report(encoding.max_length, "They are kept, with their labels.")
        self.fingerprint, self.lengths = self.tokens.fingerprint, self.tokens.lengths

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        tokens, types = self.tokens.row(index)
        return {"input_ids": tokens, "token_type_ids": types, "labels": int(self.labels[index])}

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        rows = [(sample["input_ids"], sample["token_type_ids"]) for sample in samples]
        labels = torch.tensor([sample["labels"] for sample in samples])
        return padded(rows, self.encoding.tokenizer.pad) | {"labels": labels}


def read_inputs(table: Table, columns: list[str], as_pairs: bool) -> Iterator[tuple[int, Input]]:
    """Yield each record's number, and its text or its pair of texts."""
    if as_pairs and len(columns) != 2:
        raise UserError(f"The model takes pairs. Name two columns of {table.name} in TEXT.COLUMN.")
    for number, record in table.rows(columns):
        if as_pairs:
            first, second = (table.text(number, record, column) for column in columns)
            yield number, (first, second)
        else:
            yield number, joined(table, number, record, columns)


def padded(rows: Sequence[Sequence[Any]], pad: int) -> dict[str, Any]:
    """Pad rows, each of tokens and their types, to the longest.

    Returns:
        `input_ids`, `token_type_ids` and `attention_mask` (N, L), and the list `lengths`.
    """
    lengths = [len(row[0]) for row in rows]
    tokens = pad_sequence([torch.as_tensor(row[0]).long() for row in rows], True, pad)
    types = pad_sequence([torch.as_tensor(row[1]).long() for row in rows], True)
    mask = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
    inputs = {"input_ids": tokens, "token_type_ids": types, "attention_mask": mask.long()}
    return inputs | {"lengths": lengths}
