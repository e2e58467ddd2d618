"""Choosing and reading the image and target columns of a Hugging Face dataset."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from toolkit.utils import did_you_mean, require

from .base import UNLABELLED
from .folder import class_name
from .label_columns import TargetKind

_IMAGE_NAMES = ("image", "img")
_LABEL_NAMES = ("label", "labels", "class", "category", "target")


class Targets(NamedTuple):
    """The targets of a dataset.

    Attributes:
        values: class indices (N,), numbers or flags (N, K), or None if the targets are masks.
        names: the names of the classes, or of the K numbers or flags.
        mask_column: the column that holds the masks, if any.
    """

    values: np.ndarray | None
    names: Sequence[str] = ()
    mask_column: str | None = None


class Columns:
    """Reads the columns of `rows`, a `datasets.Dataset`. `where` names the dataset in errors."""

    def __init__(self, rows: Any, where: str) -> None:
        self.rows, self.where = rows, where
        self._library = require("datasets", extra="datasets")

    def image(self, asked: str | None) -> str:
        """The name of the column of images."""
        found = self._of_type(self._library.Image)
        if not found:
            raise ValueError(
                f"{self.where} has no column of the type Image, only "
                f"{', '.join(self.rows.column_names)}. Convert one with cast_column."
            )
        likely = [name for name in found if name.lower() in _IMAGE_NAMES] or found
        chosen = likely[0] if asked is None and len(likely) == 1 else asked
        if chosen not in found:
            raise ValueError(
                f"{self.where} has images in {', '.join(found)}. Name one column in ARGS.image."
            )
        return str(chosen)

    def undecoded(self, names: Sequence[str]) -> Any:
        """Return just the image columns `names`, with each cell as a file's `bytes` or `path`."""
        rows = self.rows.with_format(None).select_columns(names)
        for name in names:
            rows = rows.cast_column(name, self._library.Image(decode=False))
        return rows

    def values(self, name: str, argument: str) -> list[Any]:
        """The values of the column that `ARGS.<argument>` names. An empty cell is refused."""
        values = self._cells(name, argument)
        if None in values:
            raise ValueError(f"{self.where} has no {name} in row {values.index(None)}.")
        return values

    def texts(self, name: str, argument: str) -> list[str]:
        texts = self.values(name, argument)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"ARGS.{argument}: the column {name} must hold one text in each row.")
        return texts

    def targets(
        self,
        asked: Sequence[str] | None,
        image: str,
        kind: TargetKind,
        classes: Sequence[str],
        model_targets: Sequence[str],
    ) -> Targets | None:
        """Read the columns `asked`, or else the likely label column. None means no labels."""
        names = self._likely_labels(image) if asked is None else list(asked)
        if not names and kind == "class":
            return None
        if not names or (len(names) > 1 and (asked is None or kind == "class")):
            raise ValueError(
                f"{self.where} has the columns {', '.join(self.rows.column_names)}. Name the one "
                "to learn in ARGS.label, or set that to [] if the task needs no labels."
            )
        if kind == "numbers" or len(names) > 1:
            return self._numbers(names)
        if kind == "sets":
            return self._sets(names[0], classes, model_targets)
        if names[0] not in self._of_type(self._library.Image):
            return self._classes(names[0], classes)
        if not classes:
            raise ValueError(
                f"the column {names[0]} of {self.where} holds masks. List the names of their "
                "numbers in ARGS.classes, or set ARGS.label to [] if the task needs no labels."
            )
        return Targets(None, classes, names[0])

    def _of_type(self, feature_type: type) -> list[str]:
        return [name for name, each in self.rows.features.items() if isinstance(each, feature_type)]

    def _cells(self, name: str, argument: str) -> list[Any]:
        if name not in self.rows.column_names:
            hint = did_you_mean(name, self.rows.column_names)
            raise ValueError(f"ARGS.{argument}: {self.where} has no column {name!r}. {hint}")
        return list(self.rows.select_columns([name]).with_format("arrow")[:][name].to_pylist())

    def _likely_labels(self, image: str) -> list[str]:
        named = [name for name in self.rows.column_names if name.lower() in _LABEL_NAMES]
        return [name for name in named if name != image] or self._of_type(self._library.ClassLabel)

    def _named(
        self, column: str, labels: Sequence[Any], classes: Sequence[str]
    ) -> tuple[list[str], dict[Any, int]]:
        """The names of a column's classes, and a dict from each of `labels` to its class index."""
        feature = self.rows.features[column]
        names = classes or getattr(getattr(feature, "feature", feature), "names", ())
        kinds = set(map(type, labels))
        if not kinds <= {int, bool, str}:
            raise ValueError(
                f"the column {column} of {self.where} holds no classes. For numbers or sets of "
                "labels, set TASK regression or multilabel; for no labels, set ARGS.label to []."
            )
        distinct = sorted(set(labels))
        names = [class_name(str(name)) for name in names]
        if names and str not in kinds:
            known: dict[Any, int] = {number: number for number in range(len(names))}
        else:
            spelt = {label: class_name(str(label)) for label in distinct}
            names = names or list(dict.fromkeys(spelt.values()))
            index = {name: number for number, name in enumerate(names)}
            known = {label: index[name] for label, name in spelt.items() if name in index}
        if unknown := [label for label in distinct if label not in known]:
            raise ValueError(
                f"the column {column} of {self.where} holds {unknown[0]!r}, which is none of its "
                f"{len(names)} classes."
            )
        return names, known

    def _classes(self, column: str, classes: Sequence[str]) -> Targets | None:
        labels = self._cells(column, "label")
        # The hub marks the hidden labels of a test split with -1. In other columns -1 may be a
        # class.
        blanks = (
            (None, "", UNLABELLED) if self._hides_with_minus_one(column, labels) else (None, "")
        )
        missing = [row for row, label in enumerate(labels) if label in blanks]
        if len(missing) == len(labels):
            return None
        if missing:
            raise ValueError(
                f"{self.where} has no {column} in {len(missing)} row(s), such as row {missing[0]}. "
                "Filter those out, or set ARGS.label to [] if the task needs no labels."
            )
        names, index = self._named(column, labels, classes)
        return Targets(np.array([index[label] for label in labels], dtype=np.int64), names)

    def _hides_with_minus_one(self, column: str, labels: list[Any]) -> bool:
        is_declared = column in self._of_type(self._library.ClassLabel)
        return is_declared or all(label == UNLABELLED for label in labels)

    def _sets(self, column: str, classes: Sequence[str], model_targets: Sequence[str]) -> Targets:
        cells = [
            cell if isinstance(cell, list) else [cell] for cell in self.values(column, "label")
        ]
        labels = [label for cell in cells for label in cell]
        if _are_flags(cells, labels):
            names = classes or [f"{column}_{number}" for number in range(len(cells[0]))]
            return Targets(np.array(cells, dtype=bool), names)
        own, index = self._named(column, labels, classes)
        place = {name: number for number, name in enumerate(model_targets or own)}
        if unknown := sorted({own[index[label]] for label in set(labels)} - set(place)):
            raise ValueError(f"{self.where} has the label {unknown[0]!r}, which training lacks.")
        table = np.zeros((len(cells), len(place)), dtype=bool)
        for row, cell in zip(table, cells, strict=True):
            row[[place[own[index[label]]] for label in cell]] = True
        return Targets(table, list(place))

    def _numbers(self, columns: Sequence[str]) -> Targets:
        parts, names = [], []
        for column in columns:
            cells = self.values(column, "label")
            try:
                part = np.array(cells, dtype=np.float64).reshape(len(cells), -1)
            except (TypeError, ValueError):
                raise ValueError(
                    f"the column {column} of {self.where} must hold a number, or equally many, in "
                    "each row."
                ) from None
            if len(wrong := np.flatnonzero(~np.isfinite(part).all(axis=1))):
                raise ValueError(f"{self.where} has no finite {column} in row {wrong[0]}.")
            width = part.shape[1]
            names += [column] if width == 1 else [f"{column}_{number}" for number in range(width)]
            parts.append(part)
        return Targets(np.concatenate(parts, axis=1), names)


def _are_flags(cells: list[list[Any]], labels: list[Any]) -> bool:
    """Whether each row is a vector with a 0 or 1 for every label, not a list of class numbers.

    A list of class numbers would hold ints, and would not repeat any of them.
    """
    if len(set(map(len, cells))) != 1 or not all(label in (0, 1) for label in labels):
        return False
    return any(len(set(cell)) < len(cell) for cell in cells) or int not in set(map(type, labels))
