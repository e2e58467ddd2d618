"""Learning curves: a panel for each metric, and a line for each row of the table."""

import collections
import dataclasses
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.utils import UserError, require
from toolkit.utils.file_io import atomic_write
from toolkit.utils.output import printable

from .histories import Rows, read_histories
from .names import show
from .runs import Run
from .table import Group, Score, Table, matches, select_metrics

MAX_LINES = 20
MAX_PANELS = 12
AXES = ("epoch", "step", "samples")

_COLUMNS = 3
_COLOURS = 10  # in matplotlib's cycle; further lines are dashed


@dataclasses.dataclass
class Curve:
    x: list[float]
    scores: list[Score]


def mean_curve(runs: Sequence[tuple[Run, Rows]], metric: str, axis: str) -> Curve:
    """Return the curve of `metric`, averaged at each point over the runs that logged it there."""
    points = collections.defaultdict(list)
    for run, rows in runs:
        for row in rows:
            if metric in row:
                points[_position(run, row["iteration"] + 1, axis)].append(row[metric])
    return Curve(sorted(points), [Score.of(points[x]) for x in sorted(points)])


def _position(run: Run, steps: float, axis: str) -> float:
    if axis == "epoch":
        return float(steps * run.config["SOLVER.MAX_EPOCHS"] / run.max_iter)
    return float(steps * (run.config["SOLVER.IMS_PER_BATCH"] if axis == "samples" else 1))


def _choose_axis(runs: Sequence[Run], axis: str | None) -> str:
    in_epochs = all(run.config.get("SOLVER.MAX_EPOCHS") and run.max_iter for run in runs)
    if axis == "epoch" and not in_epochs:
        raise UserError("Some runs have no SOLVER.MAX_EPOCHS. Use --x-axis samples or step.")
    return axis or ("epoch" if in_epochs else "step")


def _choose_metrics(table: Table, logged: list[str], patterns: Sequence[str]) -> list[str]:
    if patterns:
        return select_metrics(patterns, logged)
    validated = [name for name in table.metrics if name in logged]
    validated = validated or [name for name in logged if name.endswith("/accuracy")]
    return [name for name in ("loss", *validated) if name in logged][:MAX_PANELS]


def _label(table: Table, group: Group) -> str:
    pairs = zip(table.key_titles, map(show, group.values), strict=True)
    text = ", ".join(f"{title} {value}" for title, value in pairs if value)
    return textwrap.shorten(printable(text), 110, placeholder=" …") or "all runs"


def draw_curves(table: Table, path: Path, patterns: Sequence[str], axis: str | None) -> None:
    """Draw the table's first `MAX_LINES` rows to `path`, whose suffix gives the file format."""
    figure = require("matplotlib.figure", extra="plots").Figure(layout="constrained")
    kind = path.suffix.lower().lstrip(".")
    if kind not in ("png", "pdf", "svg"):
        raise UserError(f"--plot is {path}; expected a name that ends in .png, .pdf or .svg.")
    candidates = patterns or ["loss", "*/accuracy"]

    def is_wanted(name: str) -> bool:
        return name in table.metrics or any(matches(name, pattern) for pattern in candidates)

    lines = []
    names: dict[str, None] = {}
    for group in table.groups[:MAX_LINES]:
        runs, own_names = read_histories(group.runs, is_wanted)
        if runs:
            lines.append((_label(table, group), runs))
        names |= dict.fromkeys(own_names)
    histories, logged = [history for _, runs in lines for history in runs], list(names)
    if not (metrics := _choose_metrics(table, logged, patterns)):
        raise UserError("There is nothing to plot: no run has logged a loss yet.")
    if len(metrics) > MAX_PANELS:
        raise UserError(f"--curves matches {len(metrics)} metrics; the limit is {MAX_PANELS}.")
    axis = _choose_axis([run for run, _ in histories], axis)
    columns = min(len(metrics), _COLUMNS)
    height = math.ceil(len(metrics) / columns)
    handles = []
    for index, metric in enumerate(metrics):
        panel = figure.add_subplot(height, columns, index + 1)
        curves = [mean_curve(runs, metric, axis) for _, runs in lines]
        handles = _draw_panel(panel, curves, metric, axis)
    labels = [label for label, _ in lines]
    width = max(4.8 * columns, 8)
    across = max(min(int(width * 12 / (max(map(len, labels)) + 8)), len(labels)), 1)
    legend = figure.legend(
        handles, labels, loc="outside lower center", ncols=across, frameon=False, fontsize=9
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.set_size_inches(width, 3.6 * height + 0.22 * math.ceil(len(labels) / across))
    with atomic_write(path) as file:
        figure.savefig(file, format=kind, dpi=110)


def _draw_panel(panel: Any, curves: Sequence[Curve], metric: str, axis: str) -> list[Any]:
    handles = []
    for number, curve in enumerate(curves):
        colour, style = f"C{number % _COLOURS}", "-" if number < _COLOURS else "--"
        means = [score.mean for score in curve.scores]
        marker = "." if len(means) < 30 else ""
        handles += panel.plot(curve.x, means, color=colour, linestyle=style, marker=marker)
        low, high = ([s.mean + sign * (s.deviation or 0) for s in curve.scores] for sign in (-1, 1))
        panel.fill_between(curve.x, low, high, color=colour, alpha=0.15, linewidth=0)
    values = [score.mean for curve in curves for score in curve.scores]
    if "loss" in metric and values and min(values) > 0 and max(values) > 20 * min(values):
        panel.set_yscale("log")  # otherwise one diverged run would flatten the other curves
    panel.set_title(metric, parse_math=False)
    panel.set_xlabel(axis)
    panel.grid(alpha=0.3)
    return handles
