"""Writing CSV that a spreadsheet can open without running users' text as formulas."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def csv_row(cells: Iterable[object]) -> str:
    """Format one line of CSV.

    Args:
        cells: The values of the row. Text that a spreadsheet would run as a formula, such as `=A1`,
            gets a leading apostrophe.

    Returns:
        The line, with a newline at its end.
    """
    line = io.StringIO()
    # With its default line ending, the writer quotes cells that hold either "\r" or "\n".
    csv.writer(line).writerow(map(_defused, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _defused(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
