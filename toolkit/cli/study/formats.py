"""Formatting a table as text, Markdown, LaTeX, CSV or JSON, with users' text escaped in each."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from tabulate import tabulate

from toolkit.runs.metrics import to_json
from toolkit.utils import csv_row, printable

from .names import short_keys, show
from .table import Group, Table
from .verdicts import Difference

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


def _number(value: float, like: float, sign: str = "") -> str:
    is_extreme = 0 < abs(like) < 1e-2 or abs(like) >= 1e6
    return f"{value:{sign}.2e}" if is_extreme else f"{value:{sign}.4f}"


def _score_text(group: Group, metric: str) -> str:
    score = group.score(metric)
    mean = score["mean"]
    count = score.get("n")
    if not count:
        return mean or ""
    text = " ± ".join(_number(each, mean) for each in (mean, score["std"]) if each is not None)
    return text if count == group.seeds else f"{text} (n={count})"


def tables(table: Table) -> Iterator[list[list[str]]]:
    """Yield the rows of the scores and, if there is a baseline, of the differences from it."""
    rows = [[*short_keys(table.keys).values(), "status", "seeds", *table.metrics]]
    for group in table.groups:
        scores = [_score_text(group, metric) for metric in table.metrics]
        rows.append([*map(show, group.config.values()), group.status, str(group.seeds), *scores])
    yield rows
    if table.baseline is None:
        return
    title = f"against {table.baseline.label}"
    rows = [[title, "metric", "pairs", "difference", "95% interval", "verdict"]]
    for metric in table.metrics:
        like = max(table.baseline.numbers(metric).values(), default=1)
        for group in table.groups:
            if metric in group.differences:
                *numbers, pairs, verdict, seeds = group.differences[metric]
                mean, low, high = (_number(number, like, "+") for number in numbers)
                interval = f"{low} to {high}" if pairs > 1 else ""
                if seeds:
                    verdict += f"; about {seeds} seeds would"
                rows.append([group.label, metric, str(pairs), mean, interval, verdict])
    yield rows


def notes(table: Table) -> list[str]:
    """Return the sentences that belong below the table."""
    found = []
    if table.baseline:
        count = sum(len(group.differences) for group in table.groups)
        found.append(
            f"Runs are paired by seed and fold. A verdict allows for all {count} comparison(s), so "
            "it needs more than an interval that leaves out 0."
        )
    if best := table.best():
        caveat = "" if best["validated"] else " (a test score, so it is optimistic for this run)"
        found.append(f"Best run by {best['metric']}{caveat}: {best['checkpoint']}")
    return found


def render(rows: list[list[str]], style: str) -> str:
    """Format rows in one of tabulate's styles. It escapes HTML itself, but no other markup."""
    header, *body = [[_escaped(printable(cell), style) for cell in row] for row in rows]
    return tabulate(body, header, style, disable_numparse=True) + "\n"


def _escaped(cell: str, style: str) -> str:
    if style == "github":
        return _MARKDOWN.sub(r"\\\g<0>", cell)
    return cell.translate(str.maketrans(_LATEX)) if style == "latex_raw" else cell


def as_markup(table: Table, style: str) -> str:
    return "\n".join(render(rows, style) for rows in tables(table))


def as_text(table: Table) -> str:
    return as_markup(table, "simple") + "".join(f"{printable(note)}\n" for note in notes(table))


def _exact_scores(group: Group, metric: str) -> dict[str, object]:
    difference = group.differences.get(metric)
    return group.score(metric) | (difference._asdict() if difference else {})


def as_csv(table: Table) -> str:
    """Return the table as CSV, with full keys and exact numbers."""
    parts = ["mean", "std", "n"]
    if table.baseline:
        parts += Difference._fields
    titles = [f"{name} {part}".removesuffix(" mean") for name in table.metrics for part in parts]
    lines = [csv_row([*table.keys, "status", "seeds", *titles])]
    for group in table.groups:
        row = [each if type(each) in (int, float) else show(each) for each in group.config.values()]
        row += [group.status, group.seeds]
        for metric in table.metrics:
            row += map(_exact_scores(group, metric).get, parts)
        lines.append(csv_row(row))
    return "".join(lines)


def as_json(table: Table) -> str:
    rows = [
        {
            "config": group.config,
            "status": group.status,
            "seeds": group.seeds,
            "runs": [str(run.folder) for run in group.runs],
            "baseline": group is table.baseline,
            "metrics": {metric: _exact_scores(group, metric) for metric in table.metrics},
        }
        for group in table.groups
    ]
    return to_json({"rows": rows, "best": table.best()}, indent=2) + "\n"


FORMATS: dict[str, Callable[[Table], str]] = {
    "text": as_text,
    "markdown": partial(as_markup, style="github"),
    "latex": partial(as_markup, style="latex_raw"),
    "csv": as_csv,
    "json": as_json,
}
