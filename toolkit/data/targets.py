"""Which columns of a table hold the targets, and what their cells mean."""

import itertools
import json
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from toolkit.utils import UserError, did_you_mean, logger
from toolkit.utils.tables import Table, column_key

from .files import composed
from .index import class_names

TargetKind = Literal["class", "numbers", "sets"]
T = TypeVar("T")
#: A value of a table, with its lists turned into tuples so that equal cells can be found.
Cell = str | int | float | tuple["Cell", ...] | None
Split = Callable[[Cell], Sequence[Cell]]
Columns = list[str]
Labels = tuple[str, ...]

LABEL_NAMES = (
    "label",
    "labels",
    "target",
    "targets",
    "class",
    "classes",
    "classname",
    "category",
    "categories",
    "tags",
    "intent",
    "sentiment",
    "topic",
)
"""The usual names of a column of labels, in order of preference."""

GROUP_NAMES = ("group", "groupid")

_ABOUT_SAMPLING = (*GROUP_NAMES, "weight")
_ABOUT_SPLITS = re.compile(r"k?fold|split|subset|istrain|(is)?(val|valid|validation|test)")
_COORDINATE = re.compile(r"(.*[\W_])?[xyz]\d*", re.IGNORECASE)

# R, pandas, spreadsheets and databases write a missing value in these ways.
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
_YES = ("1", "true", "yes", "y", "x")
_NO = ("0", "false", "no", "n", "")
_FLAGS = {*_YES, *_NO, "-1", *map(str.lower, _MISSING)}
_VECTOR_ENTRIES = {"0", "1", "-1", "true", "false"}
_SEPARATORS = "|;,"
_LIST = re.compile(r"\[.*\]|\{.*\}|\(.*\)", re.DOTALL)
_DECIMAL_COMMA = re.compile(r"[+\-−]?\d+,\d+([eE][+-]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Targets(NamedTuple):
    """The targets of a table's N rows. `read_targets` returns them.

    Attributes:
        columns: the columns that were read.
        names: the names of the classes, or of the K numbers or labels.
        labels: for each row, the index of its class, or else its index into `vectors`.
        vectors: numbers or flags (M, K), or None for classes. Rows with the same set of labels
            share a vector, so that a dataset with many labels takes little memory.
    """

    columns: list[str]
    names: list[str]
    labels: np.ndarray
    vectors: np.ndarray | None = None


def read_targets(
    table: Table,
    kind: TargetKind,
    key: str,
    *,
    label: Sequence[str] = (),
    ignore: Collection[str] = (),
    names: Sequence[str] = (),
    classes: Sequence[str] = (),
    separator: str = "",
    uncertain: Literal[0, 1] | None = None,
    samples: Sequence[int] = (),
) -> Targets:
    """Choose a table's columns of targets, and read them.

    Columns are chosen only if `label`, their names or their contents leave no doubt.

    Args:
        table: a result of `read_table`.
        kind: whether each row has one `class`, `numbers`, or `sets` of labels.
        key: the config key in which the user names the columns, for messages.
        label: the columns that the user named, if any.
        ignore: columns that are not targets, such as the inputs.
        names: the names of a trained model's targets. Classes and listed labels are then numbered
            in this order, and columns that have these names are the ones to read.
        classes: the names of the classes, if the user gave them. A whole number that is not one of
            these names is an index into them. Columns with these names are the ones to read.
        separator: the text between the labels in one cell, if the user gave it.
        uncertain: what -1 and missing values count as in columns of 0 and 1.
        samples: for `sets`, the number of the sample that each row describes. The rows of one
            sample all get the union of their labels.

    Returns:
        The targets of every row.

    Raises:
        UserError: if it is not clear which columns to read, or a cell is missing, unknown or
            ambiguous. The message lists the columns, or gives the cell's place.
    """
    known = names or classes
    columns = table.pick(label or (known if all(map(table.find, known)) else ()), (), key)
    if columns:
        cells = _Cells(table, columns)
    else:
        cells, columns = _choose(table, kind, ignore, key)
    logger.info("%s: the targets are in %s.", table.name, ", ".join(columns))
    table.pick(columns, (), key)  # This refuses two columns of one name.
    if kind == "numbers":
        return _read_numbers(cells, columns, key)
    reader = _LabelReader(cells, columns, key, names, classes, uncertain)
    return reader.read_classes() if kind == "class" else reader.read_sets(separator, samples)


def _text(value: Cell) -> str:
    """A cell as text. pandas may write the whole number 3 as 3.0, and NumPy as 3.000e+00."""
    text = "NA" if value is None else str(value).strip()
    return re.sub(r"^(-?\d+)(\.0+|(\.0+)?[eE]\+00)$", r"\1", text)


def _hashable(raw: Any) -> Cell:
    if isinstance(raw, list):
        return tuple(map(_hashable, raw))
    if isinstance(raw, dict):  # Nested tuples are refused as labels and as numbers.
        return (tuple(raw),)
    return sys.intern(raw) if isinstance(raw, str) else raw


class _Cells:
    """Some columns of a table, in memory.

    Attributes:
        numbers: the number of each row, for `Table.place`.
        current: the number of the row whose cell `converted` is converting.
    """

    def __init__(self, table: Table, columns: Columns) -> None:
        self.table = table
        self.current = 0
        self.numbers: list[int] = []
        self.values: dict[str, list[Cell]] = {column: [] for column in columns}
        for number, record in table.rows(columns):
            self.numbers.append(number)
            for column, values in self.values.items():
                values.append(_hashable(record.get(column)))
        if not self.numbers:
            raise UserError(f"{table.name} has no rows of data.")

    def texts(self, *columns: str) -> set[str]:
        return {_text(value) for column in columns for value in set(self.values[column])}

    def distinct_rows(self, *columns: str) -> set[tuple[Cell, ...]]:
        return set(zip(*(self.values[column] for column in columns), strict=True))

    def are_flags(self, *columns: str) -> bool:
        return _FLAGS.issuperset(map(str.lower, self.texts(*columns)))

    def converted(self, column: str, convert: Callable[[Cell, str], T]) -> list[T]:
        """Convert each distinct cell once. A ValueError becomes a UserError with its place."""
        results = {}
        for number, value in zip(self.numbers, self.values[column], strict=True):
            if value not in results:
                self.current = number
                try:
                    results[value] = convert(value, column)
                except ValueError as error:
                    raise UserError(f"{self.table.place(number)}: {error}") from None
        return [results[value] for value in self.values[column]]


def _stem(column: str) -> str:
    return column_key(column).rstrip("0123456789")


def _words(column: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]+[a-z]*|[a-z]+", column)}


def _is_series(columns: Columns) -> bool:
    """Whether the names differ only in a final number, as `label` and `label_2` do."""
    return len(set(map(_stem, columns))) == 1


def usual_columns(table: Table, columns: Columns) -> Columns:
    """Those of `columns` that have a usual name, best first, or else those of declared classes."""
    named = [column for name in LABEL_NAMES for column in columns if _stem(column) == name]
    return named or list(filter(table.class_names, columns))


def _choose(
    table: Table, kind: TargetKind, ignore: Collection[str], key: str
) -> tuple[_Cells, Columns]:
    """Read the columns that may be meant, and choose. Refuse if another choice could be right."""
    candidates = table.others(ignore)
    if not candidates:
        raise UserError(
            f"{table.name} has no column of labels, only {', '.join(table.columns)}. Add one, or "
            f"name it in {key}."
        )
    usual = usual_columns(table, candidates)
    # Beside `label`, a column such as `second_label` may hold labels too.
    words = {stem.removesuffix("s") for stem in map(_stem, usual) if stem in LABEL_NAMES}
    usual += [each for each in candidates if each not in usual and words & _words(each)]
    flags = []
    if kind == "sets":
        # A column called `index` or `file` is one more label if it holds flags that repeat.
        cells = _Cells(table, [column for column in table.columns if column not in ignore])
        may_repeat = len(cells.numbers) > 2
        flags = [c for c in cells.values if cells.are_flags(c) and (may_repeat or c in candidates)]
        candidates = [column for column in cells.values if column in candidates + flags]
    else:
        candidates = usual if usual and kind == "class" else candidates
        cells = _Cells(table, candidates)
    filled = [column for column in candidates if cells.texts(column) != {""}] or candidates
    flags = [column for column in flags if column in filled]
    plain = [column for column in filled if column_key(column) not in _ABOUT_SAMPLING]
    if len(filled) == 1 and not usual:
        chosen = filled
    elif kind == "class":
        chosen = _class_columns(cells, usual or plain, bool(usual))
    elif kind == "numbers":
        chosen = _number_columns(cells, filled, usual)
    else:
        chosen = _set_columns(cells, plain, usual, flags)
    # A single column may hold the ids of classes, but an id is no number to learn, and no flag.
    has_id = (kind == "numbers" or len(chosen) > 1) and any("id" in _words(c) for c in chosen)
    if not chosen or has_id or any(map(_ABOUT_SPLITS.fullmatch, map(column_key, chosen))):
        raise UserError(
            f"{table.name}: it is not clear which of these columns to learn: "
            f"{', '.join(candidates)}. Name the right ones in {key}, such as "
            f"'{json.dumps(flags or (usual + filled)[:1], ensure_ascii=False)}'"
        )
    return cells, chosen


def _class_columns(cells: _Cells, columns: Columns, are_usual: bool) -> Columns:
    is_one_hot = cells.are_flags(*columns) and set(map(column_key, columns)).isdisjoint(LABEL_NAMES)
    if is_one_hot or len(columns) == 1:
        return columns
    # Columns such as `label` and `class_name` may say the same in other words.
    distinct = {len(set(cells.values[column])) for column in columns}
    return columns[:1] if are_usual and distinct == {len(cells.distinct_rows(*columns))} else []


def _number_columns(cells: _Cells, filled: Columns, usual: Columns) -> Columns:
    # One digit is enough, so that a column with units is refused and not passed over.
    columns = [column for column in usual if _words(column) & {"label", "target"}] or [
        column
        for column in filled
        if column_key(column) not in GROUP_NAMES and re.search(r"\d", "".join(cells.texts(column)))
    ]
    return columns if _is_series(columns) or all(map(_COORDINATE.fullmatch, columns)) else []


def _set_columns(cells: _Cells, plain: Columns, usual: Columns, flags: Columns) -> Columns:
    # A column of flags called `group` or `weight` may be one more label.
    is_doubtful = not set(flags) <= set(plain)
    if is_doubtful and cells.are_flags(*usual or plain):
        return []
    if usual and set(flags) & set(plain) <= set(usual):
        return usual if _is_series(usual) else []
    if _is_series(plain):
        return plain
    # Beside columns of flags, only one of numbers above 1, such as an age, is surely no label.
    rest = cells.texts(*set(plain) - set(flags)) - _MISSING
    is_settled = not is_doubtful and all(to_number(text) > 1 for text in rest)
    return flags if is_settled and len(flags) > 1 else []


def to_number(text: str) -> float:
    """The number that `text` spells, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _read_numbers(cells: _Cells, columns: Columns, key: str) -> Targets:
    # `1,500` is read as 1.5 only if another cell shows that commas are decimal separators. The same
    # goes for `1.500` in a file with semicolons, where it often means 1500.
    written = (each for column in columns for each in cells.values[column] if isinstance(each, str))
    telling = set(itertools.filterfalse(_MAYBE_THOUSANDS.fullmatch, written))
    wrong_marks = {","}
    if any(map(_DECIMAL_COMMA.fullmatch, telling)):
        wrong_marks = {"."}
    elif cells.table.delimiter == ";" and "." not in "".join(telling):
        wrong_marks.add(".")

    def numbers_of(value: Cell, column: str) -> list[float]:
        texts = [str(int(item) if isinstance(item, bool) else item) for item in _items(value)]
        numbers = [to_number(text.replace("−", "-").replace(",", ".")) for text in texts]
        is_finite = all(abs(number) < 3.4e38 for number in numbers)  # The model uses float32.
        width = len(_items(cells.values[column][0]))
        if not is_finite or len(numbers) != width or wrong_marks & set("".join(texts)):
            wanted = "a plain number" if width == 1 else f"{width} plain numbers"
            raise ValueError(
                f"{column} is {value!r:.80}, but TASK regression needs {wanted}, without units or "
                "a mark that may separate thousands. Correct the cell, delete the row, or name "
                f"other columns in {key}."
            )
        return numbers

    names = []
    parts = []
    for column in columns:
        parts.append(np.array(cells.converted(column, numbers_of)))
        names += _entry_names(column, parts[-1].shape[1])
    return Targets(columns, names, np.arange(len(cells.numbers)), np.hstack(parts))


@dataclass
class _LabelReader:
    """Reads labels from `columns`. The other attributes are the arguments of `read_targets`."""

    cells: _Cells
    columns: Columns
    key: str
    names: Sequence[str]
    classes: Sequence[str]
    uncertain: int | None

    def __post_init__(self) -> None:
        self._declared = self.cells.table.class_names(self.columns[0])
        self.classes = class_names(self.classes or self._declared)
        self._known = {*self.names, *self.classes}
        self._missing = _MISSING - self._known
        self._arguments = self.key.rpartition(".")[0]
        # The first spelling of each label with its row, and the key that it is sorted by.
        self._spellings: dict[str, tuple[str, int]] = {}
        self._order: dict[str, tuple[bool, Any]] = {}

    def read_classes(self) -> Targets:
        if len(self.columns) == 1:
            labels = self.cells.converted(self.columns[0], self._class)
            names = self._label_names()
        else:
            self.uncertain, names = None, sorted(class_names(self.columns))
            labels = []
            for number, own in zip(self.cells.numbers, self._flagged(self.columns), strict=True):
                if len(own) != 1:
                    raise UserError(
                        f"{self.cells.table.place(number)}: {len(own)} of the columns "
                        f"{', '.join(self.columns)} are set, but classification needs exactly one. "
                        f"Set TASK multilabel, or name other columns in {self.key}."
                    )
                labels += own
        index = {name: number for number, name in enumerate(names)}
        return Targets(self.columns, names, np.array([index[label] for label in labels]))

    def read_sets(self, separator: str, samples: Sequence[int]) -> Targets:
        cells = self.cells
        columns = self.columns
        samples = samples or range(len(cells.numbers))
        names = class_names(columns)
        if self._holds_flags():
            rows = self._flagged(columns)
        else:
            keeps_spaces = len(set(samples)) < len(samples) or len(columns) > 1
            split = self._splitter(separator, keeps_spaces)
            names = self._spread_flags(split)
            if names:
                rows = self._flagged(names)
            else:
                rows = _joined(
                    [cells.converted(c, lambda v, _: self._set(split(v))) for c in columns]
                )
                names = self._label_names()
        merged: dict[int, Labels] = {}
        for sample, own in zip(samples, rows, strict=True):
            merged[sample] = merged.get(sample, ()) + own
        distinct: dict[frozenset[str], int] = {}
        labels = [distinct.setdefault(frozenset(merged[each]), len(distinct)) for each in samples]
        index = {name: number for number, name in enumerate(names)}
        vectors = np.zeros((len(distinct), len(names)), dtype=bool)
        for present, row in distinct.items():
            vectors[row, [index[name] for name in present]] = True
        return Targets(columns, names, np.array(labels), vectors)

    def _class(self, value: Cell, column: str) -> str:
        if _text(value) in self._missing or (self._declared and value == -1):
            raise ValueError(
                f"the label is missing ({value!r}). Fill it in or delete the row. If that is a "
                "class, rename it; if a row may have no label, set TASK multilabel."
            )
        return self._label(value)

    def _set(self, items: Sequence[Cell]) -> Labels:
        # Python writes a missing set as `None`.
        missing = self._missing | {"None"} - self._known
        return tuple(self._label(item) for item in items if _text(item) not in missing)

    def _label(self, value: Cell) -> str:
        """Turn a cell, or an item of a list, into the name of a class."""
        label = composed(_text(value))
        is_number = isinstance(value, int)
        if isinstance(value, tuple) or (isinstance(value, float) and not value.is_integer()):
            raise ValueError(
                f"{value!r:.80} is no class. For numbers or sets of labels, set TASK regression or "
                "multilabel."
            )
        if re.search(r"[\x00-\x1f]", label):
            raise ValueError(
                f"the label {label!r:.80} spans several lines or has a control character. Close "
                "its quotes, or remove the character."
            )
        if self.classes and (is_number or self._declared or label not in self.classes):
            number = value if isinstance(value, int) else to_number(label)
            if number not in range(len(self.classes)):
                raise ValueError(f"{label!r} is none of the {len(self.classes)} classes.")
            label = self.classes[int(number)]
        if self.names and label not in self.names:
            raise ValueError(
                f"the training data has no label {label!r}. Correct or delete the row. "
                + did_you_mean(label, self.names)
            )
        likeness = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        first, number = self._spellings.setdefault(likeness, (label, self.cells.current))
        if first != label and label not in self._known:
            raise ValueError(
                f"the label {label!r} is nearly the same as {first!r} on {self.cells.table.unit} "
                f"{number}. Spell one class one way, and two classes differently."
            )
        self._order[label] = (False, value) if is_number else (True, label)
        return label

    def _label_names(self) -> list[str]:
        return list(self.names or self.classes or sorted(self._order, key=self._order.__getitem__))

    def _flagged(self, columns: Columns) -> Iterator[Labels]:
        """Yield the names of the columns whose flags are set, for each row."""
        uncertain = self.uncertain
        if uncertain is None and self.cells.texts(*columns) <= {"-1", "1"}:
            uncertain = 0  # Where there are only -1 and 1, as in CelebA, -1 means no.

        def name_if_set(value: Cell, column: str) -> Labels:
            text = _text(value).lower()
            is_doubtful = text not in _YES + _NO
            if text not in _FLAGS or (is_doubtful and uncertain is None):
                cure = f"Say in {self._arguments}.uncertain which it counts as."
                raise ValueError(
                    f"{column} is {_text(value)!r}, but must be 0 or 1. "
                    + (cure if text in _FLAGS else f"Correct it, or change {self.key}.")
                )
            return (composed(column),) if text in _YES or (is_doubtful and uncertain) else ()

        return _joined([self.cells.converted(column, name_if_set) for column in columns])

    def _holds_flags(self) -> bool:
        """Whether each column stands for one label. Otherwise the cells name the labels."""
        cells = self.cells
        columns = self.columns
        if len(columns) == 1 and usual_columns(cells.table, columns):
            return False
        if _is_series(columns):
            # No list of labels has the label 0 twice, so an odd cell does not make this one.
            rows = cells.distinct_rows(*columns)
            has_zeros = any(list(map(_text, row)).count("0") > 1 for row in rows)
            return has_zeros or cells.are_flags(*columns)
        return any(text.lower() in (*_YES, "0") for text in cells.texts(*columns))

    def _splitter(self, separator: str, keeps_spaces: bool) -> Split:
        """Make the function that splits a cell. A separator in any cell holds for all of them."""
        texts = self.cells.texts(*self.columns) - self._known
        written = "".join(itertools.filterfalse(_LIST.fullmatch, texts))
        marks = [separator] if separator else [mark for mark in _SEPARATORS if mark in written]
        if len(marks) > 1:
            raise UserError(
                f"{self.cells.table.name}: the labels contain both {marks[0]!r} and {marks[1]!r}. "
                f"Say which one separates them with {self._arguments}.separator."
            )

        def split(value: Cell) -> Sequence[Cell]:
            if not isinstance(value, str) or value in self._known:
                return _items(value)
            if _LIST.fullmatch(value):
                return _list_items(value)
            if marks:
                return value.split(marks[0])
            return [value] if keeps_spaces else value.split()

        return split

    def _spread_flags(self, split: Split) -> Columns:
        """If every cell is a vector such as `[0, 1, 0]`, make its entries the columns to read.

        Returns:
            The names of the entries, or [] if the cells are no such vectors.
        """
        column, *others = self.columns
        vectors = self.cells.converted(column, lambda value, _: tuple(map(_text, split(value))))
        width, *other_widths = set(map(len, vectors))
        entries = {text.lower() for vector in set(vectors) for text in vector}
        if others or other_widths or width < 2 or not entries <= _VECTOR_ENTRIES:
            return []
        names = list(self.classes or _entry_names(column, width))
        if len(set(names)) != width:
            raise UserError(f"{self._arguments}.classes must name the {width} flags.")
        self.cells.values = dict(zip(names, map(list, zip(*vectors, strict=True)), strict=True))
        return names


def _items(value: Cell) -> Sequence[Cell]:
    return value if isinstance(value, tuple) else [value]


def _joined(columns: list[list[Labels]]) -> Iterator[Labels]:
    """Yield the labels that each row has in all the columns together."""
    return (sum(row, ()) for row in zip(*columns, strict=True))


def _entry_names(column: str, width: int) -> list[str]:
    """Name the entries of the vectors in a column. A single number keeps the column's name."""
    return [composed(column)] if width == 1 else [f"{column}_{number}" for number in range(width)]


def _list_items(cell: str) -> list[str]:
    """The items of a list as JSON, Python or NumPy writes it, with or without quotes."""
    with suppress(ValueError, TypeError, RecursionError):
        return list(map(str, json.loads(cell)))
    quoted = [text[1:-1] for text in re.findall("'[^']*'|\"[^\"]*\"", cell)]
    return quoted or cell[1:-1].split("," if "," in cell else None)
