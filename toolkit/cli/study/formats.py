"""Formatting a table as text, Markdown, LaTeX or CSV, with users' text escaped in each."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from toolkit.utils.csv_text import csv_row
from toolkit.utils.output import printable

from .names import show
from .table import Group, Score, Table

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row it would be read as an argument of the line break
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def _number(value: float, like: float) -> str:
    return f"{value:.2e}" if 0 < abs(like) < 1e-2 or abs(like) >= 1e6 else f"{value:.4f}"


def _score_text(group: Group, metric: str) -> str:
    score = group.score(metric)
    if not isinstance(score, Score):
        return score or ""
    text = _number(score.mean, score.mean)
    if score.deviation is not None:
        text += f" ± {_number(score.deviation, score.mean)}"
    return text if score.count == group.seeds else f"{text} (n={score.count})"


def _render(table: Table, style: str, escape: Callable[[str], str]) -> str:
    rows = [[*table.key_titles, "status", "seeds", *table.metrics]]
    for group in table.groups:
        scores = [_score_text(group, metric) for metric in table.metrics]
        rows.append([*map(show, group.values), group.status, str(group.seeds), *scores])
    header, *body = [[escape(printable(cell)) for cell in row] for row in rows]
    return tabulate(body, header, style, disable_numparse=True) + "\n"


def as_text(table: Table) -> str:
    return _render(table, "simple", str)


def as_markdown(table: Table) -> str:
    return _render(table, "github", lambda cell: _MARKDOWN.sub(r"\\\g<0>", cell))


def as_latex(table: Table) -> str:
    return _render(table, "latex_raw", lambda cell: cell.translate(str.maketrans(_LATEX)))


def as_csv(table: Table) -> str:
    """Return the table as CSV, with full keys and each metric's exact mean, deviation and count."""
    parts = [f"{metric}{part}" for metric in table.metrics for part in ("", " std", " n")]
    rows: list[list[Any]] = [[*table.keys, "status", "seeds", *parts]]
    for group in table.groups:
        row = [value if type(value) in (int, float) else show(value) for value in group.values]
        row += [group.status, group.seeds]
        for score in map(group.score, table.metrics):
            row += dataclasses.astuple(score) if isinstance(score, Score) else [score, None, None]
        rows.append(row)
    return "".join(map(csv_row, rows))


FORMATS = {"text": as_text, "markdown": as_markdown, "latex": as_latex, "csv": as_csv}
