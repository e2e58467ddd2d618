"""A study's learning curves: a panel for each metric, and a line for each row of the table."""

import textwrap
from collections.abc import Sequence

from toolkit.runs.curves import read_curves
from toolkit.utils import UserError
from toolkit.utils.chart import COLOURS, Chart, Curve

from .runs import Run
from .table import Table, matches, select_metrics, union

MAX_PANELS = 12
AXES = ("epoch", "step", "samples")


def study_chart(table: Table, patterns: Sequence[str], axis: str | None) -> Chart | None:
    """Draw as many of the table's first rows as there are colours. Return None if none has begun.

    Args:
        patterns: The metrics to draw. By default, the loss and those of the table that were logged.
        axis: One of `AXES`, or None to use epochs if all runs count them.
    """
    # An unfinished run has no results, but its curve of accuracy is still wanted.
    wanted = patterns or ["loss", *(table.metrics or ["*/accuracy"])]
    lines = {}
    for number, group in enumerate(table.groups[: len(COLOURS)], 1):
        label = textwrap.shorten(group.label, 110, placeholder=f" … (row {number})")
        lines[label] = [
            (run, read_curves(run.folder, lambda name: any(matches(name, p) for p in wanted)))
            for run in group.runs
        ]
    begun = [(run, curves) for runs in lines.values() for run, curves in runs if curves]
    logged = union(curves for _, curves in begun)
    if patterns:
        metrics = select_metrics(patterns, logged)
    else:
        scores = table.metrics or [name for name in logged if matches(name, "*/accuracy")]
        metrics = [name for name in ("loss", *scores) if name in logged][:MAX_PANELS]
    if len(metrics) > MAX_PANELS:
        raise UserError(f"--curves matches {len(metrics)} metrics; the limit is {MAX_PANELS}.")
    in_epochs = all(
        run.config.get("SOLVER.MAX_EPOCHS") and "max_iter" in run.status for run, _ in begun
    )
    if axis == "epoch" and not in_epochs:
        raise UserError("Some runs have no SOLVER.MAX_EPOCHS. Use --x-axis samples or step.")
    axis = axis or ("epoch" if in_epochs else "step")
    panels = {
        metric: {
            label: [along(axis, run, curves[metric]) for run, curves in runs if metric in curves]
            for label, runs in lines.items()
        }
        for metric in metrics
    }
    return Chart(panels, axis) if panels else None


def along(axis: str, run: Run, curve: Curve) -> Curve:
    """Convert a curve's positions from steps to the unit of `axis`."""
    unit = run.config["SOLVER.IMS_PER_BATCH"] if axis == "samples" else 1
    if axis == "epoch":
        unit = run.config["SOLVER.MAX_EPOCHS"] / run.status["max_iter"]
    return {steps * unit: value for steps, value in curve.items()}
