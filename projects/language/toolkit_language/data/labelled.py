"""The dataset for text classification: texts, or pairs of texts, with one label each."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from toolkit.data import read_targets
from toolkit.utils import Info

from .cache import Entry, Tokenized, Tokens, in_batches
from .columns import read_inputs, text_columns
from .corpus import Batch, Sample, padded
from .encoding import Encoding
from .sources import Source, groups_of, has_sequence


class LabelledTexts(Dataset[Sample]):
    """A dataset of `input_ids` (L,), `token_type_ids` (L,) and `labels`, a class index.

    Attributes:
        classes: The model's classes, or for the training data the labels that occur, sorted.
        has_pairs: Whether each input is a pair of texts.

    Raises:
        UserError: If a label is missing or not among the model's classes. The message gives its
            file and line.
    """

    def __init__(self, sources: list[Source], encoding: Encoding, info: Info) -> None:
        self.encoding = encoding
        cfg = encoding.cfg
        known = info.get("classes", [])
        columns = []
        labels = []
        names = set()
        label_columns = []
        for source in sources:
            table = source.table_of("labels")
            columns.append(text_columns(cfg, table, cfg.TEXT.COLUMN))
            found = read_targets(
                table,
                "class",
                "TEXT.LABEL_COLUMN",
                label=cfg.TEXT.LABEL_COLUMN,
                ignore=columns[-1],
                names=known,
            )
            labels += [found.names[number] for number in found.labels]
            names.update(found.names)
            label_columns += found.columns
        self.groups = groups_of(sources, label_columns)
        self.is_sequence = has_sequence(sources)
        self.classes = known or sorted(names)
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers[name] for name in labels])
        self.has_pairs = cfg.TEXT.PAIR and len(columns[0]) == 2
        settings = columns, self.has_pairs, encoding.max_length
        fate = "They are kept, with their labels."
        self.tokens = Tokens(sources, encoding, settings, self._tokenize(sources, columns), fate)
        self.fingerprint = self.tokens.fingerprint
        self.lengths = self.tokens.lengths

    def _tokenize(self, sources: list[Source], columns: list[list[str]]) -> Iterator[Tokenized]:
        entries = (
            Entry(source, line, [text])
            for source, own in zip(sources, columns, strict=True)
            for line, text in read_inputs(source.table_of("labels"), own, self.has_pairs)
        )
        for entry, [(row, is_cut)] in in_batches(self.encoding.frame, entries):
            is_empty = not "".join(entry.texts[0]).strip()
            yield entry, [row], {"texts": True, "truncated": is_cut, "empty": is_empty}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        return sample_of(self.tokens.row(index), int(self.labels[index]))

    def collate(self, samples: Sequence[Sample]) -> Batch:
        return batch_of(samples, self.encoding.tokenizer.pad)


def sample_of(row: np.ndarray, label: int = 0) -> Sample:
    """Make a sample of tokens and their types (2, L)."""
    return {"input_ids": row[0], "token_type_ids": row[1], "labels": label}


def batch_of(samples: Sequence[Sample], pad: int) -> Batch:
    """Pad the samples to the longest, and add `attention_mask` (N, L) and the list `lengths`."""
    lengths = [len(sample["input_ids"]) for sample in samples]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {
        "input_ids": padded(samples, "input_ids", pad),
        "token_type_ids": padded(samples, "token_type_ids"),
        "attention_mask": mask.long(),
        "lengths": lengths,
        "labels": torch.tensor([sample["labels"] for sample in samples]),
    }
