"""Turning arrays, pandas objects, texts as labels and rows of tokens into tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from toolkit.utils import TARGET_KEYS, Batch, UserError

from .files import composed


def is_column(value: object) -> bool:
    """Return whether `value` is a tensor, an array, a series or a frame."""
    return hasattr(value, "__array__") and getattr(value, "ndim", 0) > 0


@dataclass
class Encoding:
    """How one model's data becomes tensors. The first data that it sees settles the names.

    Attributes:
        dtype: the type for floating-point numbers that are not in a tensor yet.
        keeps_integers: whether a frame of whole numbers stays so, as an embedding needs.
        classes: the labels that were given as text, in the order of their numbers.
        features: the columns of the first frame, in the order in which the model gets them.
        known_classes: the classes that the model was trained on before. Their order is kept.
        known_features: the same for its columns.
        pad_token: the token that fills up short rows of `input_ids`.
    """

    dtype: torch.dtype = torch.float32
    keeps_integers: bool = False
    classes: list[str] = field(default_factory=list)
    features: list[Any] = field(default_factory=list)
    known_classes: Sequence[str] = ()
    known_features: Sequence[Any] = ()
    pad_token: int = 0

    def classes_with(self, labels: Iterable[Any]) -> list[str]:
        """Return the known classes, followed by any others among `labels`."""
        distinct = set(labels)
        if not all(isinstance(label, str) for label in distinct):
            raise UserError("Some labels are text, and others are missing or are not. Mend them.")
        names = sorted(set(map(composed, distinct)))
        self.classes = self.classes or _in_known_order(names, self.known_classes)
        return list(dict.fromkeys([*self.classes, *names]))

    def inputs(self, column: Any) -> Any:
        """Convert a column, or a tuple or a dict of columns."""
        if isinstance(column, tuple):
            return [self.inputs(part) for part in column]
        if isinstance(column, Mapping):
            return {name: self.inputs(part) for name, part in column.items()}
        if not hasattr(column, "columns"):
            return self._tensor(column)
        others = column.select_dtypes(exclude=["number", "bool"]).columns
        if len(others):
            raise UserError(
                f"The columns {list(others)} do not hold numbers. Drop them, or encode them, as "
                "with pandas.get_dummies."
            )
        are_integers = all(dtype.kind in "iu" for dtype in column.dtypes)
        return self._tensor(column.to_numpy(int if are_integers and self.keeps_integers else float))

    def ordered(self, frame: Any) -> Any:
        """Return a frame with the columns of the first frame, in the same order."""
        self.features = self.features or _in_known_order(list(frame), self.known_features)
        if set(frame) != set(self.features):
            raise UserError(
                f"The model takes the columns {self.features}, but this frame has "
                f"{list(frame)}. Give it the same ones."
            )
        return frame if list(frame) == self.features else frame[self.features]

    def targets(self, column: Any) -> tuple[Any, list[str]]:
        """Convert targets. Also return their classes, if they are text."""
        if isinstance(column, Tensor | tuple | Mapping):
            return self.inputs(column), []
        if len(getattr(column, "columns", ())) == 1:
            column = column.iloc[:, 0]
        values = np.asarray(column, dtype=None if is_column(column) else object)
        if any(isinstance(value, str) for value in values.flat[:1000]):
            classes = self.classes_with(values.flat)
            return number_labels(values.flat, classes).view(values.shape), classes
        targets = self._tensor(column)
        return targets if targets.is_floating_point() else targets.long(), []

    def _tensor(self, column: object) -> Tensor:
        if isinstance(column, Tensor):
            return column
        try:
            array = np.asarray(column)
            # torch needs an array that it may write to, in C's order and with positive strides.
            dtype = float if array.dtype == object else array.dtype
            tensor = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"A column of the data is not an array of numbers: {error}. Encode it, or give a "
                "Dataset with a collate function."
            ) from None
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def collate_rows(self, rows: list[dict[str, Any]]) -> Batch:
        """Collate dicts that hold lists, as a Hugging Face dataset gives them, and pad tokens."""
        is_ragged = len({len(row.get("input_ids", ())) for row in rows}) > 1
        if is_ragged and "attention_mask" not in rows[0]:
            raise UserError("The rows of input_ids differ in length. Give them an attention_mask.")
        fills = {"input_ids": self.pad_token, **dict.fromkeys(TARGET_KEYS, -100)}
        batch: dict[str, Any] = {}
        for name, first in rows[0].items():
            batch[name] = [row[name] for row in rows]
            if isinstance(first, str) or (isinstance(first, list) and str in map(type, first)):
                continue
            tensors = list(map(self._tensor, batch[name]))
            is_padded = "input_ids" in rows[0] and np.ndim(first)
            batch[name] = (
                pad_sequence(tensors, True, fills.get(name, 0))
                if is_padded
                else torch.stack(tensors)
            )
        return batch


def _in_known_order(names: list[Any], known: Sequence[object]) -> list[Any]:
    return list(known) if set(names) <= set(known) else names


def number_labels(labels: Iterable[str], classes: Sequence[str]) -> Tensor:
    numbers = {name: number for number, name in enumerate(classes)}
    return torch.tensor([numbers[composed(label)] for label in labels])
