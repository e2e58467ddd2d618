"""The dataset for text classification: texts with one label each."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.utils import CAVEAT, UserError, did_you_mean

from .cache import Entry, TokenWriter
from .columns import Role, read_columns
from .encoding import Encoding
from .sources import Source

logger = logging.getLogger(__name__)


class LabelledTexts(Dataset[dict[str, Any]]):
    """A dataset of `input_ids` (L,) and `labels`, a class index.

    Args:
        classes: The class names in index order. The default is the labels that occur, sorted.

    Raises:
        UserError: If a label is missing or not among `classes`. The message gives its file and
            line.
    """

    def __init__(
        self,
        cfg: CfgNode,
        sources: Sequence[Source],
        encoding: Encoding,
        classes: Sequence[str] | None = None,
    ) -> None:
        if running := [source.name for source in sources if source.is_running]:
            raise UserError(
                f"{running[0]} is read as running text, which has no labels. Give a .csv, .tsv or "
                ".jsonl file with a column of texts and a column of labels."
            )
        roles = Role.of(cfg, "COLUMN"), Role.of(cfg, "LABEL_COLUMN")
        self.encoding = encoding
        self.tokens = encoding.tokens(
            sources, (roles, encoding.max_length), lambda writer: _fill(writer, roles, encoding)
        )
        self.tokens.report(encoding.max_length, "They are kept, with their labels.")
        self.fingerprint = self.tokens.fingerprint
        own = self.tokens.facts["labels"]
        self.classes = sorted(own) if classes is None else list(classes)
        numbers = {name: number for number, name in enumerate(self.classes)}
        if unknown := [name for name in own if name not in numbers]:
            raise UserError(
                f"{self.tokens.first_place(f'label {unknown[0]}')}: the training data has no label "
                f"{unknown[0]!r}. Correct or delete the row. {did_you_mean(unknown[0], numbers)}"
            )
        self.labels = np.array([numbers[name] for name in own])[self.tokens.marks]
        self.lengths = np.diff(self.tokens.ends, prepend=0)
        if classes is None and len(own) > max(len(self) / 2, 20):
            text = "%s has %d different labels in %d rows. Is TEXT.LABEL_COLUMN one of classes?"
            logger.warning(text, self.tokens.name, len(own), len(self), extra=CAVEAT)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"input_ids": self.tokens.row(index), "labels": int(self.labels[index])}

    def collate(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        batch = padded([sample["input_ids"] for sample in samples], self.encoding.tokenizer.pad)
        return batch | {"labels": torch.tensor([sample["labels"] for sample in samples])}


def padded(rows: Sequence[np.ndarray], pad: int) -> dict[str, Any]:
    """Pad `rows` to the longest. Return `input_ids` and `attention_mask` (N, L), and `lengths`."""
    lengths = [len(row) for row in rows]
    tokens = pad_sequence([torch.as_tensor(row).long() for row in rows], True, pad)
    mask = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
    return {"input_ids": tokens, "attention_mask": mask.long(), "lengths": lengths}


def framed(tokens: np.ndarray, encoding: Encoding) -> tuple[np.ndarray, bool]:
    """Truncate `tokens` and add the model's special tokens. Also return whether any were cut."""
    tokenizer = encoding.tokenizer
    room = encoding.max_length - len(tokenizer.prefix) - len(tokenizer.suffix)
    whole = [*tokenizer.prefix, *tokens[:room].tolist(), *tokenizer.suffix]
    return np.array(whole or [tokenizer.pad]), len(tokens) > room


def _fill(writer: TokenWriter, roles: Sequence[Role], encoding: Encoding) -> None:
    numbers: dict[str, int] = {}
    for entry, (tokens,) in writer.encode(_entries(writer, roles)):
        row, was_cut = framed(tokens, encoding)
        writer.write(row)
        writer.end_row(numbers.setdefault(entry.extra, len(numbers)))
        writer.note("texts", entry)
        writer.note(f"label {entry.extra}", entry)
        if was_cut:
            writer.note("truncated", entry)
        if not entry.texts[0].strip():
            writer.note("empty", entry)
    writer.facts["labels"] = list(numbers)


def _entries(writer: TokenWriter, roles: Sequence[Role]) -> Iterator[Entry]:
    spellings: dict[str, tuple[str, str]] = {}
    for index, source in enumerate(writer.sources):
        for line, (text, written) in read_columns(source, roles, writer.facts["columns"]):
            where = source.place(line)
            label = _label(written, where)
            likeness = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            first, first_place = spellings.setdefault(likeness, (label, where))
            if first != label:
                raise UserError(
                    f"{where}: the label {label!r} is nearly the same as {first!r} at "
                    f"{first_place}. Spell one class one way, and two classes differently."
                )
            yield Entry(index, line, [text], label)


def _label(written: str, where: str) -> str:
    label = unicodedata.normalize("NFC", written.strip())
    if not label:
        raise UserError(f"{where}: the label is missing. Fill it in, or delete the row.")
    if "\n" in label:
        raise UserError(f"{where}: the label spans several lines. Check the row's quotes.")
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)  # pandas writes the class 3 as 3.0.
