"""Reading CSV files as people save them: with any usual separator, title rows and blank rows."""

import csv
import dataclasses
import io
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator

from .errors import UserError, did_you_mean
from .file_io import read_text

__all__ = ["Table", "column_key", "read_table"]

MAX_TABLE_BYTES = 512 * 2**20

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_START = 2**16

Row = tuple[int, list[str]]


def column_key(name: str) -> str:
    """Normalise a column's name, so that different spellings of it compare equal.

    Args:
        name: A name such as `Image ID`.

    Returns:
        The name in lower case, without spaces or punctuation, such as `imageid`.
    """
    return re.sub(r"[\W_]", "", name.lower())


@dataclasses.dataclass
class Table:
    """A CSV file whose separator and header are known. `read_table` returns one.

    Attributes:
        path: The file's absolute path, for messages.
        text: The whole text of the file.
        delimiter: The character that separates the cells.
        columns: The names in the header. If the file has no header, each name is empty.
        header_line: The number of the line after which the data starts, counted from 1.
    """

    path: str
    text: str = dataclasses.field(repr=False)
    delimiter: str
    columns: list[str]
    header_line: int

    def find(self, *names: str) -> int | None:
        """Find a column by any of several names, ignoring case, spaces and punctuation.

        Args:
            *names: The names to try, in order of preference.

        Returns:
            The index of the column that has the first matching name, or None if no name matches.

        Raises:
            UserError: If two columns have that name.
        """
        keys = [column_key(column) for column in self.columns]
        for name in names:
            if self.columns.count(name) == 1 and not name.isalnum():  # `C++` is not `C#`
                return self.columns.index(name)
            if keys.count(key := column_key(name)) > 1:
                raise UserError(
                    f"{self.path}, line {self.header_line}: two columns are named {name}. "
                    "Rename one."
                )
            if key in keys:
                return keys.index(key)
        return None

    def index(self, name: str) -> int:
        """Find a column that must exist, such as one that the user named.

        Args:
            name: The column's name, which is compared as in `find`.

        Returns:
            The column's index.

        Raises:
            UserError: If no column has this name, or two columns have it.
        """
        if (found := self.find(name)) is None:
            hint = did_you_mean(name, filter(None, self.columns), list_up_to=40)
            raise UserError(f"{self.path} has no column {name!r}. {hint}".rstrip())
        return found

    def rows(self) -> Iterator[Row]:
        """Iterate over the rows of data, skipping blank rows.

        Yields:
            The line number, and one cell for each column. Cells are stripped of surrounding spaces,
                and a short row is filled with empty cells.

        Raises:
            UserError: If a row has too many cells, or a quote that is not closed.
        """
        width = len(self.columns)
        try:
            for line, cells in _rows(self.text, self.delimiter, strict=True):
                if line <= self.header_line:
                    continue
                if any(cells[width:]):
                    raise UserError(
                        f"{self.path}, line {line}: more than {width} columns. "
                        f"Put a value that contains {self.delimiter!r} in double quotes."
                    )
                yield line, cells[:width] + [""] * (width - len(cells))
        except csv.Error as error:
            raise UserError(f"{self.path} is not valid CSV: {error}. Check its quotes.") from None


def read_table(
    path: str | os.PathLike[str],
    expected: Collection[str] = (),
    is_data: Callable[[list[str]], bool] = lambda cells: False,
) -> Table:
    """Read a CSV file of up to 512 MiB, and detect its separator and its header.

    The separator may be a comma, a semicolon, a tab or `|`. Title rows above the header are
    skipped: the header is the first full row that has an `expected` name, or else the first full
    row.

    Args:
        path: The file to read.
        expected: Names that the header is likely to have.
        is_data: A function that takes a row's cells, and returns true if the row cannot be a
            header. If it is true of the first full row, the file has no header.

    Returns:
        The table. Its rows are parsed only when `Table.rows` is called.

    Raises:
        UserError: If the file is unreadable, too large or empty.
    """
    name = os.path.abspath(path)
    text = read_text(path, MAX_TABLE_BYTES)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may hold a whole document
    known = {column_key(each) for each in expected}
    layouts = []
    for delimiter in _DELIMITERS:
        rows = list(itertools.islice(_rows(text[:_START], delimiter), 2 * _MAX_TITLE_ROWS))
        if rows:
            layouts.append((*_find_header(rows, known, is_data), delimiter))
    if not layouts:
        raise UserError(f"{name} is empty.")
    _, (line, cells), delimiter = max(layouts, key=lambda layout: layout[0])
    if is_data(cells):
        return Table(name, text, delimiter, [""] * _width(cells), line - 1)
    return Table(name, text, delimiter, cells[: _width(cells)], line)


def _find_header(
    rows: list[Row], known: set[str], is_data: Callable[[list[str]], bool]
) -> tuple[tuple[int, ...], Row]:
    """Return a score for how well a separator split these rows, and the table's first row."""
    data = next((index for index, (_, cells) in enumerate(rows) if is_data(cells)), None)
    above = rows[:_MAX_TITLE_ROWS][:data]
    widths = [_width(cells) for _, cells in rows[data:]]
    usual = max(widths, key=lambda width: (widths.count(width), width))
    is_split = int(usual > 1 or any(_width(cells) > 1 for _, cells in above))

    def names_known(row: Row) -> int:
        return len(known & set(map(column_key, row[1]))) if _width(row[1]) >= usual else 0

    # A row that names two expected columns is a header even if the data has too many cells.
    named = [row for row in above if len(known & set(map(column_key, row[1]))) > 1]
    if named := named or list(filter(names_known, above)):
        return (2 + is_split, widths.count(usual)), named[0]
    fit = is_split, data is not None, widths.count(usual)
    full = [row for row in above if sum(map(bool, row[1])) >= max(usual - 1, min(usual, 2))]
    if data is None:
        return fit, next(iter(full), rows[0])
    return fit, full[-1] if full and full[-1] is above[-1] else rows[data]


def _width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells) if cell) + 1


def _rows(text: str, delimiter: str, strict: bool = False) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells
