"""Which columns of a CSV file hold the labels, and what their cells mean."""

import contextlib
import dataclasses
import json
import logging
import math
import re
import unicodedata
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from toolkit.utils import UserError
from toolkit.utils.errors import CAVEAT
from toolkit.utils.tables import Table

from .base import ImageFiles, PathList
from .folder import class_name
from .vectors import FilesWithVectors

logger = logging.getLogger(__name__)

TargetKind = Literal["class", "numbers", "sets"]

# The names are in order of preference, spelt as `column_key` returns them.
LABEL_NAMES = (
    *("label", "class", "classname", "category", "target"),
    *("labels", "classes", "categories", "targets", "tags"),
)

_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes", "y", "x"), True)
_FLAGS |= dict.fromkeys(("0", "0.0", "false", "no", "n", ""), False)
_SEPARATORS = "|;,"
_LIST = re.compile(r"\[.*\]|\{.*\}|\(.*\)", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclasses.dataclass(frozen=True)
class Expected:
    """What is known from the training data, as a guide to reading a validation or test file.

    Attributes:
        label: the training file's `label` argument.
        separator: the training file's `separator` argument.
        images: the training file's `images` argument.
        names: the training classes, or the names of the numbers that the model learns.
    """

    label: Sequence[str] = ()
    separator: str = ""
    images: Path | None = None
    names: Sequence[str] = ()


class _Targets:
    """Base of the label readers. It chooses the label columns, and `add` then reads each row."""

    def __init__(
        self,
        table: Table,
        candidates: list[int],
        asked: Sequence[str],
        separator: str,
        expected: Expected,
        key: str,
    ) -> None:
        self.table, self.expected, self.key = table, expected, key
        self.separator = separator or expected.separator
        self._spellings: dict[str, tuple[str, int]] = {}
        known = table.find(*LABEL_NAMES)
        if asked:
            self.columns = [table.index(name) for name in asked]
        elif as_trained := self._all_of(expected.label) or self._all_of(expected.names):
            self.columns = as_trained
        elif known is not None:
            self.columns = [known]
        else:
            filled = self._columns_where(candidates, bool, every=False)
            self.columns = filled or candidates[:1]
            if len(filled) > 1:
                self.columns = self.choose(filled) if any(table.columns) else []
            if not self.columns:
                raise self.ambiguous(filled)
        self.names = [class_name(table.columns[i]) or "target" for i in self.columns]
        self.prepare()

    def prepare(self) -> None:
        """Set up what `add` needs. This is called once the columns are chosen."""
        raise NotImplementedError

    def _all_of(self, names: Sequence[str]) -> list[int]:
        found = [self.table.find(name) for name in names]
        return [] if None in found else [index for index in found if index is not None]

    def _columns_where(
        self, columns: list[int], test: Callable[[str], bool], every: bool
    ) -> list[int]:
        """The columns in which every cell passes `test` or, if `every` is false, any cell does."""
        undecided = set(columns)
        for _, cells in self.table.rows():
            if not (undecided := {i for i in undecided if test(cells[i]) == every}):
                break
        return [index for index in columns if (index in undecided) == every]

    def flag_columns(self, columns: list[int]) -> list[int]:
        return self._columns_where(columns, lambda cell: cell.lower() in _FLAGS, every=True)

    def choose(self, candidates: list[int]) -> list[int]:
        """Choose the label columns when none has a usual name. Returns [] if that is unclear."""
        raise NotImplementedError

    def ambiguous(self, candidates: list[int]) -> UserError:
        path, names = self.table.path, [self.table.columns[index] for index in candidates]
        if not any(names):
            return UserError(
                f"{path} is not a manifest. It needs rows of path,label; with other columns too, "
                "it needs a header that names them."
            )
        return UserError(
            f"{path}: it is not clear which column to learn: {', '.join(names)}. Pick one with "
            f"{self.key}.ARGS.label {names[0]}"
        )

    def report_choice(self, columns: list[int]) -> list[int]:
        if not self.expected.names:
            logger.warning(
                "%s: learning the columns %s. To pick others, list them in %s.ARGS.label.",
                *(self.table.path, ", ".join(self.table.columns[i] for i in columns), self.key),
                extra=CAVEAT,
            )
        return columns

    def name(self, where: str, line: int, text: str) -> str:
        """The class name in `text`. A name that is nearly the same as an earlier one is refused."""
        if "\n" in text or "\r" in text:
            raise UserError(f"{where}: the label spans several lines. Close its quotes.")
        if re.search(r"[\x00-\x1f]", text):
            raise UserError(f"{where}: the label {text!r} has a control character. Remove it.")
        label = class_name(re.sub(r"^(\d+)\.0+$", r"\1", text))  # pandas writes the class 3 as 3.0
        likeness = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        first, first_line = self._spellings.setdefault(likeness, (label, line))
        if first != label:
            raise UserError(
                f"{where}: the label {label!r} is nearly the same as {first!r} on line "
                f"{first_line}. Spell one class one way, and two classes differently."
            )
        return first

    def ticked(self, where: str, cells: list[str]) -> list[str]:
        """The names of the one-hot columns that are set in a row."""
        for name, index in zip(self.names, self.columns, strict=True):
            if cells[index].lower() not in _FLAGS:
                raise UserError(f"{where}: {name} is {cells[index]!r}, but must be 0 or 1.")
        pairs = zip(self.names, self.columns, strict=True)
        return [name for name, index in pairs if _FLAGS[cells[index].lower()]]

    def add(self, where: str, line: int, cells: list[str]) -> None:
        raise NotImplementedError

    def dataset(
        self, paths: PathList, weights: np.ndarray | None, groups: np.ndarray | None
    ) -> ImageFiles:
        raise NotImplementedError


class _Classes(_Targets):
    """Reads one class for each image, from a column of names or from one-hot columns."""

    def prepare(self) -> None:
        self._labels: list[str] = []

    def choose(self, candidates: list[int]) -> list[int]:
        return candidates if self.flag_columns(candidates) == candidates else []

    def add(self, where: str, line: int, cells: list[str]) -> None:
        if len(self.columns) == 1:
            if not (text := cells[self.columns[0]]):
                raise UserError(
                    f"{where}: the label is missing. Fill it in, or delete the row. If an image "
                    "may have no label or several, set TASK multilabel."
                )
            self._labels.append(self.name(where, line, text))
        elif len(ticked := self.ticked(where, cells)) == 1:
            self._labels += ticked
        else:
            raise UserError(
                f"{where}: {len(ticked)} of the columns {', '.join(self.names)} are set, but "
                "classification needs exactly one. Set TASK multilabel, or pick one column with "
                f"{self.key}.ARGS.label."
            )

    def dataset(
        self, paths: PathList, weights: np.ndarray | None, groups: np.ndarray | None
    ) -> ImageFiles:
        classes = {label: index for index, label in enumerate(sorted(set(self._labels)))}
        labels = [classes[label] for label in self._labels]
        return ImageFiles(paths, labels, list(classes), weights, groups)


class _Numbers(_Targets):
    """Reads one or several columns of finite numbers."""

    def prepare(self) -> None:
        self._values = array("d")
        # `1,500` is read as 1.5 only if another cell shows that commas are decimal separators.
        self._has_decimal_comma = self._columns_where(
            self.columns,
            lambda cell: bool(
                _DECIMAL_COMMA.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell)
            ),
            every=False,
        )
        if self.table.delimiter == ";" and not self._has_decimal_comma:
            self._warn_of_thousands()

    def _warn_of_thousands(self) -> None:
        """Warn of numbers like `1.500`. In files with semicolons, that often means 1500."""
        pointed = self._columns_where(self.columns, lambda cell: "." in cell, every=False)
        for index in self._columns_where(
            pointed,
            lambda cell: (
                "." not in cell or bool(_MAYBE_THOUSANDS.fullmatch(cell.replace(".", ",")))
            ),
            every=True,
        ):
            logger.warning(
                "%s: the points in the column %s are read as decimal points. If they separate "
                "thousands, remove them.",
                *(self.table.path, self.table.columns[index]),
                extra=CAVEAT,
            )

    def choose(self, candidates: list[int]) -> list[int]:
        # A single number is enough for a column to count as numeric. A mistyped cell is then
        # reported with its line, and does not silently remove the column.
        numeric = self._columns_where(candidates, _is_number, every=False)
        return self.report_choice(numeric) if numeric else []

    def add(self, where: str, line: int, cells: list[str]) -> None:
        for name, index in zip(self.names, self.columns, strict=True):
            text = cells[index].replace("−", "-")
            if self._has_decimal_comma:
                text = "" if "." in text else text.replace(",", ".")
            try:
                value = float(text)
            except ValueError:
                value = math.nan
            if not abs(value) < np.finfo(np.float32).max.item():
                raise UserError(
                    f"{where}: {name} is {cells[index]!r}, but TASK regression needs a plain "
                    "number such as 1234.5, without units or separators of thousands. Correct the "
                    f"cell, delete the row, or pick other columns with {self.key}.ARGS.label."
                )
            self._values.append(value)

    def dataset(
        self, paths: PathList, weights: np.ndarray | None, groups: np.ndarray | None
    ) -> ImageFiles:
        table = np.array(self._values).reshape(len(paths), -1)
        return FilesWithVectors(paths, np.arange(len(paths)), table, self.names, weights, groups)


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+\-−]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?", cell) is not None


class _Sets(_Targets):
    """Reads a set of labels for each image.

    The labels may be listed in one cell, in several columns or on several rows, or be given as
    one-hot columns.
    """

    def prepare(self) -> None:
        lists_labels = self.table.find(*LABEL_NAMES) in self.columns or not any(self.table.columns)
        if len(self.columns) == 1 and lists_labels:
            self._is_one_hot = False
        elif self._are_numbered(self.columns):
            self._is_one_hot = self.flag_columns(self.columns) == self.columns
        else:
            self._is_one_hot = True
        self._kinds: dict[tuple[str, ...], tuple[int, str, int]] = {}
        self._rows = array("q")

    def choose(self, candidates: list[int]) -> list[int]:
        if len(flags := self.flag_columns(candidates)) > 1:
            return flags if flags == candidates else self.report_choice(flags)
        return candidates if self._are_numbered(candidates) else []

    def _are_numbered(self, columns: list[int]) -> bool:
        """Whether the columns' names differ only in a final number, as label_1 and label_2 do."""
        return len({re.sub(r"[\W_]*\d+$", "", self.table.columns[i].lower()) for i in columns}) == 1

    def add(self, where: str, line: int, cells: list[str]) -> None:
        # The cells are split only after all rows are read, because a separator in any one cell
        # shows how all of them are written.
        own = self.ticked(where, cells) if self._is_one_hot else [cells[i] for i in self.columns]
        self._rows.append(self._kinds.setdefault(tuple(own), (len(self._kinds), where, line))[0])

    def dataset(
        self, paths: PathList, weights: np.ndarray | None, groups: np.ndarray | None
    ) -> ImageFiles:
        hashes = np.fromiter(map(hash, paths), np.int64, len(paths))
        _, firsts, image_of = np.unique(hashes, return_index=True, return_inverse=True)
        split = self._splitter(has_a_row_per_label=len(firsts) < len(paths))
        sets = [
            frozenset(self.name(where, line, text) for cell in cells for text in split(cell))
            for cells, (_, where, line) in self._kinds.items()
        ]
        merged = [frozenset[str]()] * len(firsts)
        for image, row in zip(image_of.tolist(), self._rows, strict=True):
            merged[image] = merged[image] | sets[row] if merged[image] else sets[row]
        names = self.names if self._is_one_hot else sorted(frozenset[str]().union(*sets))
        every = FilesWithVectors.of_sets(
            paths, [merged[i] for i in image_of], names, weights, groups
        )
        return every.select(np.sort(firsts))

    def _splitter(self, has_a_row_per_label: bool) -> Callable[[str], list[str]]:
        texts = {cell for cells in self._kinds for cell in cells if not _LIST.fullmatch(cell)}
        texts -= set(self.expected.names)
        marks = [mark for mark in _SEPARATORS if any(mark in text for text in texts)]
        if len(marks) > 1 and not (self.separator or self._is_one_hot):
            raise UserError(
                f"{self.table.path}: the labels contain both {marks[0]!r} and {marks[1]!r}. Say "
                f"which one separates them with {self.key}.ARGS.separator."
            )
        mark = self.separator or next(iter(marks), None)
        is_whole = self._is_one_hot or (not mark and (has_a_row_per_label or len(self.columns) > 1))

        def split(cell: str) -> list[str]:
            if self._is_one_hot or (cell and cell in self.expected.names):
                return [cell]
            parts = (
                _list_items(cell)
                if _LIST.fullmatch(cell)
                else [cell]
                if is_whole
                else cell.split(mark)
            )
            return [part.strip() for part in parts if part.strip()]

        return split


def _list_items(cell: str) -> list[str]:
    """The items of a list as JSON, Python or NumPy writes it, with or without quotes."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return [str(item) for item in json.loads(cell)]
    if quoted := re.findall("'[^']*'|\"[^\"]*\"", cell):
        return [text[1:-1] for text in quoted]
    return cell[1:-1].split("," if "," in cell else None)


READERS: dict[TargetKind, type[_Targets]] = {"class": _Classes, "numbers": _Numbers, "sets": _Sets}
