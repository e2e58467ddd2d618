"""Tables as people save them: CSV, JSON lines and Arrow behind one interface."""

import csv
import io
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import IO, Any, NamedTuple

from .aliases import StrPath
from .errors import UserError, did_you_mean, require
from .file_io import local_path, open_text

__all__ = ["TABLE_SUFFIXES", "Record", "Table", "column_key", "read_table"]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ARROW_SUFFIXES = (".parquet", ".arrow")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, *_ARROW_SUFFIXES)
"""The suffixes of the files that hold tables."""

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_START = 2**16  # The header is looked for in this many characters.
_IDENTIFIER = re.compile(
    r"(image|img|file)(id|name|path)?|id|idx|index|idcode|fname|path|unnamed.*"
)

Record = Mapping[str, Any]
"""One row of a table: its values by the names of their columns."""

Rows = Iterator[tuple[int, Record]]


def column_key(name: str) -> str:
    """Normalise a column's name, so that different spellings of it compare equal.

    Args:
        name: A name such as `Image ID`.

    Returns:
        The name in lower case, without spaces or punctuation, such as `imageid`.
    """
    return re.sub(r"[\W_]", "", name.lower())


@dataclass
class Table:
    """Records with named columns, which are read only when asked for. `read_table` returns one.

    Attributes:
        name: What messages call the table, such as its file's path.
        delimiter: The character between the cells of a CSV file. It is empty for other tables.
        source: The records or texts, if they are not read from a text file.
        unit: What the numbers of the rows count, such as `line`.
    """

    name: str
    source: Any = None
    delimiter = ""
    unit = "item"

    def rows(self, columns: Sequence[str] = ()) -> Rows:
        """Read the table from its start, skipping blank rows.

        Args:
            columns: The columns that are needed, if not all are. A record may hold more.

        Yields:
            A number for `place`, and the record. The values of a CSV file are texts without
                surrounding spaces. Those of other tables may be numbers, None, lists or dicts.

        Raises:
            UserError: If the file is malformed.
        """
        for number, item in enumerate(self.source, 1):
            if not isinstance(item, str | Mapping):
                raise UserError(
                    f"{self.place(number)} is a {type(item).__name__}. Give texts, or dicts of "
                    "them."
                )
            yield number, {"text": item} if isinstance(item, str) else item

    @cached_property
    def columns(self) -> list[str]:
        """The names of the columns. Where there is no header, finding them reads every record."""
        return list(dict.fromkeys(column for _, record in self.rows() for column in record))

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key = defaultdict(list)
        for column in self.columns:
            by_key[column_key(column)].append(column)
        return by_key

    def class_names(self, column: str) -> list[str]:
        """Return the names that the table declares for the numbers in `column`, if it has any."""
        return []

    def place(self, number: int) -> str:
        """Return the words with which a message points to the row that has this `number`."""
        return f"{self.name}, {self.unit} {number}"

    def find(self, *names: str) -> str | None:
        """Find a column by any of several names, ignoring case, spaces and punctuation.

        Args:
            *names: The names to try, in order of preference.

        Returns:
            The column that has the first matching name, or None if no name matches.

        Raises:
            UserError: If two columns have that name.
        """
        for name in filter(None, names):
            alike = self._by_key[column_key(name)]
            # Punctuation does count where it tells columns apart, as in `C++` and `C#`.
            found = [column for column in alike if column.lower() == name.lower()] or alike
            if len(found) > 1:
                raise UserError(f"{self.name}: two columns are named {name}. Rename one.")
            if found:
                return found[0]
        return None

    def pick(self, asked: Sequence[str], usual: Sequence[str], key: str) -> list[str]:
        """Find the columns that the user named, or else the one that has a usual name.

        Args:
            asked: The names that the user gave, if any.
            usual: The usual names. The first one wins over the others.
            key: The config key in which the user names the columns.

        Returns:
            The columns. The list is empty if none was asked for and none has a usual name.

        Raises:
            UserError: If a column of `asked` is missing, or several have usual names.
        """
        for name in asked:
            if self.find(name) is None:
                hint = did_you_mean(name, self.columns, list_up_to=40)
                raise UserError(f"{self.name} has no column {name!r}, which {key} names. {hint}")
        found = list(filter(None, map(self.find, asked or usual)))
        if asked or len(found) < 2:
            return found
        if self.find(usual[0]):
            return found[:1]
        raise UserError(f"{self.name} has the columns {', '.join(found)}. Name one in {key}.")

    def others(self, used: Collection[str]) -> list[str]:
        """Return the columns that are not among `used`, and do not just identify the rows."""
        return [c for c in self.columns if not (c in used or _IDENTIFIER.fullmatch(column_key(c)))]

    def text(self, number: int, record: Record, column: str) -> str:
        """Return one value of a record as text.

        Args:
            number: The record's number, from `rows`.
            record: The record.
            column: The column to read.

        Returns:
            The text, which is empty for None and NaN.

        Raises:
            UserError: If the record lacks the column, or the value is neither text nor a number.
        """
        if column not in record:
            raise UserError(
                f"{self.place(number)} has no {column!r}. Add it, or delete the record."
            )
        value = record[column]
        if not isinstance(value, str | int | float | None):
            raise UserError(
                f"{self.place(number)}: {column!r} is a {type(value).__name__}. Give one text "
                "there."
            )
        if value is None or value != value:  # Only NaN differs from itself.
            return ""
        text = str(value).replace("\r\n", "\n")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise UserError(
                f"{self.place(number)}: {column!r} holds half of a surrogate pair. Remove it."
            )
        return text


def read_table(
    source: StrPath | Iterable[Any],
    expected: Collection[str] = (),
    name: str = "the data",
    file_suffixes: Sequence[str] = (),
) -> Table:
    """Open a table of any size.

    Args:
        source: The path of a file, a Hugging Face dataset, or a collection of dicts or of texts. A
            text becomes a record with the column `text`. A file holds JSON lines (or one JSON
            list), Parquet or Arrow if its suffix says so, and otherwise CSV. The cells of a CSV
            file may be separated by commas, semicolons, tabs or `|`.
        expected: Names that a CSV file's header is likely to have, which tell it from title rows.
        name: What messages call a source that is not a file.
        file_suffixes: The suffixes, in lower case, of the files that a CSV file lists, if it does.
            Spaces may then separate its cells too. If it has two columns it needs no header, and
            they are then called `path` and `target`.

    Returns:
        The table.

    Raises:
        UserError: If the file is unreadable or empty.
    """
    if not isinstance(source, str | os.PathLike):
        if isinstance(source, getattr(sys.modules.get("datasets"), "Dataset", ())):
            return _ArrowTable(name, source)
        return Table(name, list(source) if isinstance(source, Iterator) else source)
    path = os.path.abspath(local_path(source))
    if path.lower().endswith(_ARROW_SUFFIXES):
        return _ArrowTable(path, _read_arrow(path))
    with open_text(path) as file:
        start = file.read(_START)
        if not start.strip():
            raise UserError(f"{path} is empty.")
        if not path.lower().endswith(_JSON_SUFFIXES):
            return _CsvTable(path, start, expected, tuple(file_suffixes))
        if not start.lstrip().startswith("["):
            return _JsonLinesTable(path)
        return Table(path, _parse_json(start + file.read(), f"{path} is not valid JSON"))


def _read_arrow(path: str) -> Any:
    dataset = require("datasets", extra="datasets").Dataset
    try:
        if path.lower().endswith(".parquet"):
            return dataset.from_parquet(path)
        with open(path, "rb") as file:
            # The library writes Arrow's stream format. pandas and polars write its file format.
            if file.read(6) != b"ARROW1":
                return dataset.from_file(path)
        # Without a fingerprint, the library would hash the whole table.
        return dataset(require("pyarrow.feather", "datasets").read_table(path), fingerprint="file")
    except Exception as error:  # The library and its readers raise many types of error.
        raise UserError(f"Cannot read {path}: {error.__cause__ or error}") from None


def _parse_json(text: str, complaint: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{complaint} ({error}).") from None


class _JsonLinesTable(Table):
    unit = "line"

    def rows(self, columns: Sequence[str] = ()) -> Rows:
        with open_text(self.name) as file:
            for line, text in enumerate(file, 1):
                if text.isspace():
                    continue
                complaint = f'{self.place(line)} must be one whole object, such as {{"text": "Hi"}}'
                record = _parse_json(text.rstrip(), complaint)
                if not isinstance(record, dict):
                    raise UserError(f"{complaint}.")
                yield line, record


class _ArrowTable(Table):
    unit = "row"

    @cached_property
    def columns(self) -> list[str]:
        return list(self.source.features)

    def rows(self, columns: Sequence[str] = ()) -> Rows:
        batches = self.source.select_columns(columns or self.columns).with_format("arrow")
        return enumerate(record for batch in batches.iter(1000) for record in batch.to_pylist())

    def class_names(self, column: str) -> list[str]:
        feature = self.source.features[column]
        # A column of lists declares the type of their items as its `feature`.
        return list(getattr(getattr(feature, "feature", feature), "names", ()))


class _Layout(NamedTuple):
    """How the start of a CSV file reads with one delimiter.

    Attributes:
        merit: Whether the header has an expected name, whether there are several columns, whether a
            cell is a file's name, and how many rows have the most common `width`.
        line: The number of the line with the header or, if there is none, the first row of data.
        cells: The cells on that line.
    """

    merit: tuple[bool, bool, bool, int]
    delimiter: str
    width: int
    line: int
    cells: list[str]


class _CsvTable(Table):
    unit = "line"

    def __init__(
        self, path: str, start: str, expected: Collection[str], file_suffixes: tuple[str, ...]
    ) -> None:
        csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.
        self.name = path
        self._file_suffixes = file_suffixes
        self._expected = set(map(column_key, expected))
        # The first of equally good delimiters wins.
        delimiters = "\t" + _DELIMITERS if path.lower().endswith(".tsv") else _DELIMITERS
        layout = max((self._layout(start, each) for each in delimiters), key=attrgetter("merit"))
        if len(layout.cells) == 1:
            layout = self._layout(start, " " if file_suffixes else delimiters[0])
        _, self.delimiter, width, self._header_line, header = layout
        if self._has_file(header):
            self._header_line -= 1
            header = ["path" if self._has_file([cell]) else "target" for cell in header]
            if sorted(header) != ["path", "target"]:
                raise UserError(
                    f"{path} is not a manifest. It needs rows of path,label; with other columns "
                    "too, it needs a header that names them."
                )
        elif self.delimiter == " " and len(header) < width and not self._count(header[:1]):
            header.insert(0, "path")  # CelebA's header names only the attributes.
        self.columns = [column or f"Unnamed: {index}" for index, column in enumerate(header)]

    def _has_file(self, cells: list[str]) -> bool:
        return any(cell.lower().endswith(self._file_suffixes) for cell in cells)

    def _count(self, cells: list[str]) -> int:
        """How many of the expected names are among `cells`."""
        return len(self._expected.intersection(map(column_key, cells)))

    def _layout(self, start: str, delimiter: str) -> _Layout:
        lines = islice(self._lines(io.StringIO(start), delimiter), 2 * _MAX_TITLE_ROWS)
        rows = [(line, _without_empty_end(cells)) for line, cells in lines] or [(1, [""])]
        data = next((i for i, (_, cells) in enumerate(rows) if self._has_file(cells)), None)
        above = rows[:_MAX_TITLE_ROWS][:data]
        widths = [len(cells) for _, cells in rows[data:]]
        width = max(widths, key=lambda each: (widths.count(each), each))
        # A row with two expected names is the header even if the data has too many cells.
        named = [row for row in above if self._count(row[1]) > 1]
        named += [row for row in above if self._count(row[1]) and len(row[1]) >= width]
        full = [row for row in above if sum(map(bool, row[1])) >= max(width - 1, min(width, 2))]
        if named or data is None:
            line, cells = [*named, *full, *rows][0]
        else:
            line, cells = above[-1] if above and above[-1] in full else rows[data]
        merit = bool(named), len(cells) > 1, data is not None, widths.count(width)
        return _Layout(merit, delimiter, width, line, cells)

    def _lines(
        self, file: IO[str], delimiter: str, **dialect: Any
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the cells of each row that is not blank."""
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, **dialect)
        for row in reader:
            cells = [cell.strip() for cell in row]
            if delimiter == " ":
                # A file's name at the start of a row may contain spaces.
                end = next((i for i, cell in enumerate(cells, 1) if self._has_file([cell])), 1)
                cells[:end] = [" ".join(cells[:end])]
            if any(cells):
                yield reader.line_num, cells

    @cached_property
    def _quoting(self) -> int:
        """Whether quotes enclose cells, or are part of the text.

        Spreadsheets and pandas quote the cells of a TSV file as in CSV, but most other programs
        do not. Quotes are text if they are unbalanced, or would merge whole rows into one.
        """
        if self.delimiter != "\t":
            return csv.QUOTE_MINIMAL
        tabs = len(self.columns) - 1
        with open_text(self.name) as file:
            try:
                for line, cells in self._lines(file, "\t", strict=True):
                    lines = [each for each in "\t".join(cells).split("\n") if each]
                    is_merged = len(lines) > 1 or len(cells) <= tabs
                    if is_merged and not tabs:
                        raise UserError(
                            f"{self.place(line)}: the quotes may enclose one text of several "
                            "lines, or belong to several texts. Save the table as .csv or .jsonl."
                        )
                    if is_merged and all(each.count("\t") >= tabs for each in lines):
                        return csv.QUOTE_NONE
            except csv.Error:
                return csv.QUOTE_NONE
        return csv.QUOTE_MINIMAL

    def rows(self, columns: Sequence[str] = ()) -> Rows:
        width = len(self.columns)
        line = 0
        with open_text(self.name) as file:
            lines = self._lines(file, self.delimiter, strict=True, quoting=self._quoting)
            try:
                for line, cells in lines:
                    if line <= self._header_line:
                        continue
                    if any(cells[width:]):
                        raise UserError(
                            f"{self.place(line)}: more than {width} columns. "
                            f"Put a value that contains {self.delimiter!r} in double quotes."
                        )
                    yield line, dict(zip(self.columns, cells + [""] * width, strict=False))
            except csv.Error as error:
                raise UserError(
                    f"{self.name} is not valid CSV after line {line}: {error}. Check its quotes."
                ) from None


def _without_empty_end(cells: list[str]) -> list[str]:
    while not cells[-1]:
        cells.pop()
    return cells
