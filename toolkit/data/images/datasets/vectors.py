"""Images whose target is a vector: several numbers, or a 0 or 1 for each label."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np

from toolkit.data.subsets import refuse_unknown
from toolkit.utils import UserError

from .base import ImageFiles


class FilesWithVectors(ImageFiles):
    """Image files whose items are (PIL image, float32 vector).

    `labels` holds, for each image, the number of its row in `table`. Images with the same set of
    labels share a row, so that a dataset with many labels takes little memory.

    Args:
        files: the images. Their `labels` are rows of `table`, and their `classes` name its columns.
        table: the target vectors (rows, K): numbers, or booleans for sets of labels.
    """

    def __init__(self, files: ImageFiles, table: np.ndarray) -> None:
        super().__init__(files.paths, files.labels, (), files.weights, files.groups)
        self.table = table
        self.target_names = files.classes

    def target(self, index: int) -> np.ndarray:
        return self.table[self.labels[index]].astype(np.float32)

    def with_columns(self, names: Sequence[str], key: str) -> Self:
        """Return a dataset with its targets in the order of `names`. `key` names it."""
        own = self.target_names
        is_sets = self.table.dtype == bool
        if own == list(names) or (not is_sets and len(own) == len(names) == 1):
            return self
        if not is_sets and set(own) != set(names):
            raise UserError(
                f"{key} has the numbers {', '.join(own)}, but the model learns {', '.join(names)}. "
                "Give its file those columns."
            )
        used = [own[column] for column in np.flatnonzero(self.table[np.unique(self.labels)].any(0))]
        refuse_unknown(sorted(set(used) - set(names)), used, names, key)
        column_of = {name: column for column, name in enumerate(own)}
        # Add a column of zeros, which serves for the labels that this dataset lacks.
        padded = np.pad(self.table, ((0, 0), (0, 1)))
        other = copy.copy(self)
        other.table = padded[:, [column_of.get(name, -1) for name in names]]
        other.target_names = list(names)
        return other


def with_one_table(parts: Sequence[FilesWithVectors]) -> list[FilesWithVectors]:
    """Return the datasets with a table in common, whose columns are matched by name."""
    names = parts[0].target_names
    if parts[0].table.dtype == bool:
        names = list(dict.fromkeys(name for part in parts for name in part.target_names))
    matched = [copy.copy(part.with_columns(names, "DATASETS.TRAIN")) for part in parts]
    table = np.concatenate([part.table for part in matched])
    start = 0
    for part in matched:
        part.labels = part.labels + start
        start += len(part.table)
        part.table = table
    return matched
