"""Which columns of a table hold the targets, and what their cells mean."""

import contextlib
import dataclasses
import itertools
import json
import logging
import math
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from toolkit.utils import UserError, did_you_mean
from toolkit.utils.tables import Table, column_key

from .files import composed

logger = logging.getLogger(__name__)

TargetKind = Literal["class", "numbers", "sets"]
T = TypeVar("T")
#: A value of a table, with its lists turned into tuples so that equal cells can be found.
Cell = str | int | float | tuple["Cell", ...] | None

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
_ABOUT_SPLITS = re.compile(r"k?fold|split|test|is(train|val|valid|test)")
_COORDINATE = re.compile(r"(.*[\W_])?[xyz]\d*", re.IGNORECASE)

# R, pandas, spreadsheets and databases write a missing value in these ways.
_MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_YES = ("1", "true", "yes", "y", "x")
_NO = ("0", "false", "no", "n", "")
_FLAGS = {*_YES, *_NO, "-1", *map(str.lower, _MISSING)}
_VECTOR_ENTRIES = {"0", "1", "-1", "true", "false"}
_SEPARATORS = "|;,"
_LIST = re.compile(r"\[.*\]|\{.*\}|\(.*\)", re.DOTALL)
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
    columns = table.pick(label, (), key)
    known = names or classes
    if not columns and all(map(table.find, known)):
        columns = table.pick(known, (), key)
    if columns:
        cells = _Cells(table, columns)
    else:
        cells, columns = _choose(table, kind, ignore, key)
    logger.info("%s: the targets are in %s.", table.name, ", ".join(columns))
    reader = _Reader(cells, table.pick(columns, (), key), key, names, classes)
    if kind == "class":
        return reader.read_classes()
    if kind == "numbers":
        return reader.read_numbers()
    return reader.read_sets(separator, uncertain, samples)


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

    def __init__(self, table: Table, columns: list[str]) -> None:
        self.table, self.current = table, 0
        self.numbers: list[int] = []
        self.values: dict[str, list[Cell]] = {column: [] for column in columns}
        for number, record in table.rows(columns):
            self.numbers.append(number)
            for column, values in self.values.items():
                values.append(_hashable(record.get(column)))
        if not self.numbers:
            raise UserError(f"{table.name} has no rows of data.")

    def texts(self, columns: Iterable[str]) -> set[str]:
        return {_text(value) for column in columns for value in set(self.values[column])}

    def distinct_rows(self, columns: list[str]) -> set[tuple[Cell, ...]]:
        return set(zip(*map(self.values.__getitem__, columns), strict=True))

    def are_flags(self, columns: Iterable[str]) -> bool:
        return all(text.lower() in _FLAGS for text in self.texts(columns))

    def converted(self, column: str, convert: Callable[[Cell], T]) -> list[T]:
        """Convert each distinct cell once. A ValueError becomes a UserError with its place."""
        results = {}
        for number, value in zip(self.numbers, self.values[column], strict=True):
            if value not in results:
                self.current = number
                try:
                    results[value] = convert(value)
                except ValueError as error:
                    raise UserError(f"{self.table.place(number)}: {error}") from None
        return [results[value] for value in self.values[column]]


def _stem(column: str) -> str:
    return column_key(column).rstrip("0123456789")


def _words(column: str) -> set[str]:
    return {word.lower().removesuffix("s") for word in re.findall(r"[A-Z]+[a-z]*|[a-z]+", column)}


def _is_series(columns: list[str]) -> bool:
    """Whether the names differ only in a final number, as `label` and `label_2` do."""
    return len(set(map(_stem, columns))) == 1


def usual_columns(table: Table, columns: Sequence[str]) -> list[str]:
    """Those of `columns` that have a usual name, best first, or else those of declared classes."""
    named = [column for name in LABEL_NAMES for column in columns if _stem(column) == name]
    return named or list(filter(table.class_names, columns))


def _choose(
    table: Table, kind: TargetKind, ignore: Collection[str], key: str
) -> tuple[_Cells, list[str]]:
    """Read the columns that may be meant, and choose. Refuse if another choice could be right."""
    candidates = table.others(ignore)
    if not candidates:
        raise UserError(
            f"{table.name} has no column of labels, only {', '.join(table.columns)}. Add one, or "
            f"name it in {key}."
        )
    usual = usual_columns(table, candidates)
    # Beside `label`, a column such as `second_label` may hold labels too.
    words = {_stem(each).removesuffix("s") for each in usual if _stem(each) in LABEL_NAMES}
    usual += [each for each in candidates if each not in usual and words & _words(each)]
    if kind == "sets":
        # A column called `index` or `file` is one more label if it holds flags that repeat.
        cells = _Cells(table, [column for column in table.columns if column not in ignore])
        candidates = [
            column
            for column in cells.values
            if column in candidates or (len(cells.numbers) > 2 and cells.are_flags([column]))
        ]
    else:
        candidates = usual if usual and kind == "class" else candidates
        cells = _Cells(table, candidates)
    filled = [column for column in candidates if cells.texts([column]) != {""}] or candidates
    choose = {"class": _class_columns, "numbers": _number_columns, "sets": _set_columns}[kind]
    chosen = filled if len(filled) == 1 and not usual else choose(cells, filled, usual)
    # A single column may hold the ids of classes, but an id is no number to learn, and no flag.
    has_id = (kind == "numbers" or len(chosen) > 1) and any("id" in _words(c) for c in chosen)
    if chosen and not has_id and not any(_ABOUT_SPLITS.fullmatch(column_key(c)) for c in chosen):
        return cells, chosen
    flags = [column for column in filled if kind == "sets" and cells.are_flags([column])]
    raise UserError(
        f"{table.name}: it is not clear which of these columns to learn: {', '.join(candidates)}. "
        f"Name the right ones in {key}, such as "
        f"'{json.dumps(flags or (usual + filled)[:1], ensure_ascii=False)}'"
    )


def _class_columns(cells: _Cells, filled: list[str], usual: list[str]) -> list[str]:
    columns = usual or [each for each in filled if column_key(each) not in _ABOUT_SAMPLING]
    if cells.are_flags(columns) and not any(column_key(each) in LABEL_NAMES for each in columns):
        return columns
    # Columns such as `label` and `class_name` may say the same in other words.
    distinct = {len(set(cells.values[column])) for column in columns}
    together = len(cells.distinct_rows(columns))
    return columns[:1] if len(columns) == 1 or (usual and distinct == {together}) else []


def _number_columns(cells: _Cells, filled: list[str], usual: list[str]) -> list[str]:
    # One digit is enough, so that a column with units is refused and not passed over.
    columns = [column for column in usual if _words(column) & {"label", "target"}] or [
        column
        for column in filled
        if column_key(column) not in GROUP_NAMES
        and re.search(r"\d", "".join(cells.texts([column])))
    ]
    return columns if _is_series(columns) or all(map(_COORDINATE.fullmatch, columns)) else []


def _set_columns(cells: _Cells, filled: list[str], usual: list[str]) -> list[str]:
    plain = [column for column in filled if column_key(column) not in _ABOUT_SAMPLING]
    flags = [column for column in filled if cells.are_flags([column])]
    if not set(flags) <= set(plain) and cells.are_flags(usual or plain):
        return []  # A column of flags called `group` or `weight` may be one more label.
    if usual and set(flags) & set(plain) <= set(usual):
        return usual if _is_series(usual) else []
    if _is_series(plain):
        return plain
    # Beside columns of flags, only one of numbers above 1, such as an age, is surely no label.
    rest = cells.texts(set(plain) - set(flags)) - {"", *_MISSING}
    is_settled = set(flags) <= set(plain) and all(to_number(text) > 1 for text in rest)
    return flags if is_settled and len(flags) > 1 else []


def to_number(text: str) -> float:
    """The number that `text` spells, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


@dataclasses.dataclass
class _Reader:
    """Reads the chosen `columns`. The other attributes are the arguments of `read_targets`."""

    cells: _Cells
    columns: list[str]
    key: str
    names: Sequence[str]
    classes: Sequence[str]

    def __post_init__(self) -> None:
        declared = self.cells.table.class_names(self.columns[0])
        self._is_declared = bool(declared)
        self.classes = [composed(str(name)) for name in self.classes or declared]
        self._known = {*self.names, *self.classes}
        self._arguments = self.key.rpartition(".")[0]
        # The first spelling of each label with its row, and the key that it is sorted by.
        self._spellings: dict[str, tuple[str, int]] = {}
        self._order: dict[str, tuple[bool, Any]] = {}

    def _is_missing(self, value: Cell) -> bool:
        return _text(value) in ("", *_MISSING) and _text(value) not in self._known

    def _label(self, value: Cell) -> str:
        """Turn a cell, or an item of a list, into the name of a class."""
        label = composed(_text(value))
        is_number = isinstance(value, int)
        if isinstance(value, tuple) or (isinstance(value, float) and not value.is_integer()):
            raise ValueError(
                f"{value!r:.80} is no class. For numbers or sets of labels, set TASK regression or "
                "multilabel."
            )
        if "\n" in label:
            raise ValueError("the label spans several lines. Close its quotes.")
        if re.search(r"[\x00-\x1f]", label):
            raise ValueError(f"the label {label!r} has a control character. Remove it.")
        if self.classes and (is_number or self._is_declared or label not in self.classes):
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
            place = self.cells.table.place(number).rpartition(", ")[2]
            raise ValueError(
                f"the label {label!r} is nearly the same as {first!r} on {place}. "
                "Spell one class one way, and two classes differently."
            )
        self._order[label] = (False, value) if is_number else (True, label)
        return label

    def _label_names(self) -> list[str]:
        return list(self.names or self.classes or sorted(self._order, key=self._order.__getitem__))

    def _flags(self, uncertain: int | None) -> Iterable[tuple[bool, ...]]:
        """Each row's flags. Where there are only -1 and 1, as in CelebA, -1 means no."""
        if uncertain is None and self.cells.texts(self.columns) <= {"-1", "1"}:
            uncertain = 0

        def flags_of(column: str) -> list[bool]:
            def flag(value: Cell) -> bool:
                text = _text(value).lower()
                if text in _YES or text in _NO:
                    return text in _YES
                if text in _FLAGS and uncertain is not None:
                    return bool(uncertain)
                cure = f"Say in {self._arguments}.uncertain which it counts as."
                raise ValueError(
                    f"{column} is {_text(value)!r}, but must be 0 or 1. "
                    + (cure if text in _FLAGS else f"Correct it, or change {self.key}.")
                )

            return self.cells.converted(column, flag)

        return zip(*map(flags_of, self.columns), strict=True)

    def read_classes(self) -> Targets:
        def label_of(value: Cell) -> str:
            if self._is_missing(value) or (self._is_declared and value == -1):
                raise ValueError(
                    f"the label is missing ({value!r}). Fill it in or delete the row. If that is a "
                    "class, rename it; if a row may have no label, set TASK multilabel."
                )
            return self._label(value)

        if len(self.columns) == 1:
            labels = self.cells.converted(self.columns[0], label_of)
        else:
            labels, own = [], list(map(composed, self.columns))
            self._order = {name: (True, name) for name in own}
            self.names = self.classes = ()
            for number, flags in zip(self.cells.numbers, self._flags(None), strict=True):
                if sum(flags) != 1:
                    raise UserError(
                        f"{self.cells.table.place(number)}: {sum(flags)} of the columns "
                        f"{', '.join(own)} are set, but classification needs exactly one. Set TASK "
                        f"multilabel, or name other columns in {self.key}."
                    )
                labels.append(own[flags.index(True)])
        index = {name: number for number, name in enumerate(self._label_names())}
        return Targets(self.columns, list(index), np.array([index[label] for label in labels]))

    def read_numbers(self) -> Targets:
        parts = [self._numbers(column) for column in self.columns]
        names = []
        for column, part in zip(self.columns, parts, strict=True):
            width = part.shape[1]
            names += [composed(column)] if width == 1 else _numbered(column, width)
        return Targets(self.columns, names, np.arange(len(parts[0])), np.concatenate(parts, 1))

    def _numbers(self, column: str) -> np.ndarray:
        """The numbers (N, K) in a column. K is 1 unless its cells are lists."""
        written = [value for each in self.columns for value in set(self.cells.values[each])]
        # `1,500` is read as 1.5 only if another cell shows that commas are decimal separators. The
        # same goes for `1.500` in a file with semicolons, where it often means 1500.
        telling = [v for v in written if isinstance(v, str) and not _MAYBE_THOUSANDS.fullmatch(v)]
        if any(re.fullmatch(r"[+\-−]?\d+,\d+([eE][+-]?\d+)?", text) for text in telling):
            wrong = "."
        elif self.cells.table.delimiter == ";" and not any("." in text for text in telling):
            wrong = ".,"
        else:
            wrong = ","
        first = self.cells.values[column][0]
        width = len(first) if isinstance(first, tuple) else 1

        def numbers_of(value: Cell) -> list[float]:
            items = value if isinstance(value, tuple) else [value]
            texts = [str(int(item) if isinstance(item, bool) else item) for item in items]
            numbers = [to_number(text.replace("−", "-").replace(",", ".")) for text in texts]
            is_finite = all(abs(number) < 3.4e38 for number in numbers)  # The model uses float32.
            if not is_finite or len(numbers) != width or set(wrong) & set("".join(texts)):
                wanted = "a plain number" if width == 1 else f"{width} plain numbers"
                raise ValueError(
                    f"{column} is {value!r:.80}, but TASK regression needs {wanted}, without units "
                    "or a mark that may separate thousands. Correct the cell, delete the row, or "
                    f"name other columns in {self.key}."
                )
            return numbers

        return np.array(self.cells.converted(column, numbers_of))

    def read_sets(self, separator: str, uncertain: int | None, samples: Sequence[int]) -> Targets:
        has_repeats = len(set(samples)) < len(samples)
        columns, names = self.columns, list(map(composed, self.columns))
        if not self._holds_flags():
            split = self._splitter(separator, keeps_spaces=has_repeats or len(columns) > 1)
            names = self._spread_flags(split)
        if names:
            rows = (itertools.compress(names, flags) for flags in self._flags(uncertain))
        else:
            lists = [self.cells.converted(c, lambda v: self._labels(split(v))) for c in columns]
            rows = (itertools.chain(*row) for row in zip(*lists, strict=True))  # type: ignore[misc]
            names = self._label_names()
        sets: Iterable[frozenset[str]] = map(frozenset, rows)
        if has_repeats:
            merged: dict[int, frozenset[str]] = {}
            for sample, own in zip(samples, sets, strict=True):
                merged[sample] = own.union(merged.get(sample, ()))
            sets = (merged[sample] for sample in samples)
        distinct: dict[frozenset[str], int] = {}
        labels = np.array([distinct.setdefault(own, len(distinct)) for own in sets])
        index = {name: number for number, name in enumerate(names)}
        vectors = np.zeros((len(distinct), len(names)), dtype=bool)
        for own, row in distinct.items():
            vectors[row, [index[name] for name in own]] = True
        return Targets(columns, names, labels, vectors)

    def _holds_flags(self) -> bool:
        """Whether each column stands for one label. Otherwise the cells name the labels."""
        if len(self.columns) == 1 and usual_columns(self.cells.table, self.columns):
            return False
        if _is_series(self.columns):
            # No list of labels has the label 0 twice, so an odd cell does not make this one.
            rows = self.cells.distinct_rows(self.columns)
            has_zeros = any(list(map(_text, row)).count("0") > 1 for row in rows)
            return has_zeros or self.cells.are_flags(self.columns)
        return any(text.lower() in _YES or text == "0" for text in self.cells.texts(self.columns))

    def _labels(self, items: Sequence[Cell]) -> list[str]:
        present = [item for item in items if not self._is_missing(item)]
        # Python writes a missing set as `None`.
        return [self._label(item) for item in present if item != "None" or item in self._known]

    def _splitter(self, separator: str, keeps_spaces: bool) -> Callable[[Cell], Sequence[Cell]]:
        """Make the function that splits a cell. A separator in any cell holds for all of them."""
        texts = [t for t in self.cells.texts(self.columns) - self._known if not _LIST.fullmatch(t)]
        marks = [mark for mark in _SEPARATORS if any(mark in text for text in texts)]
        marks = [separator] if separator else marks
        if len(marks) > 1:
            raise UserError(
                f"{self.cells.table.name}: the labels contain both {marks[0]!r} and {marks[1]!r}. "
                f"Say which one separates them with {self._arguments}.separator."
            )

        def split(value: Cell) -> Sequence[Cell]:
            if isinstance(value, tuple):
                return value
            if not isinstance(value, str) or value in self._known:
                return [value]
            if _LIST.fullmatch(value):
                return _list_items(value)
            if marks:
                return value.split(marks[0])
            return [value] if keeps_spaces else value.split()

        return split

    def _spread_flags(self, split: Callable[[Cell], Sequence[Cell]]) -> list[str]:
        """If every cell is a vector such as `[0, 1, 0]`, make its entries the columns to read.

        Returns:
            The names of the entries, or [] if the cells are no such vectors.
        """
        column, *others = self.columns
        vectors = self.cells.converted(column, lambda value: tuple(map(_text, split(value))))
        widths = set(map(len, vectors))
        entries = {text.lower() for vector in set(vectors) for text in vector}
        if others or len(widths) > 1 or widths <= {0, 1} or not entries <= _VECTOR_ENTRIES:
            return []
        self.columns = _numbered(column, len(vectors[0]))
        if self.classes and len(self.classes) != len(self.columns):
            raise UserError(f"{self._arguments}.classes must name the {len(self.columns)} flags.")
        self.cells.values = dict(
            zip(self.columns, map(list, zip(*vectors, strict=True)), strict=True)
        )
        return list(self.classes or self.columns)


def _numbered(column: str, count: int) -> list[str]:
    return [f"{column}_{number}" for number in range(count)]


def _list_items(cell: str) -> list[str]:
    """The items of a list as JSON, Python or NumPy writes it, with or without quotes."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return [str(item) for item in json.loads(cell)]
    quoted = re.findall("'[^']*'|\"[^\"]*\"", cell)
    if quoted:
        return [text[1:-1] for text in quoted]
    return cell[1:-1].split("," if "," in cell else None)
