"""Reading runs' logged metrics, reduced to as many points as a plot can show."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from toolkit.runs.metrics import METRICS, rows_from_end, rows_of

from .runs import Run

MAX_POINTS = 2000

Rows = list[dict[str, Any]]


def read_histories(
    runs: Sequence[Run], is_wanted: Callable[[str], bool]
) -> tuple[list[tuple[Run, Rows]], list[str]]:
    """Return each run that has logged anything with its wanted metrics, and all logged names.

    The steps are divided into at most `MAX_POINTS` spans, which are the same for all these runs.
    Where a metric has several values in a span, one row holds their mean, at their mean step.
    """
    last_rows = [(run, next(rows_from_end(run.folder / METRICS), None)) for run in runs]
    lengths = [(run, last[0]["iteration"] + 1) for run, last in last_rows if last]
    span = max(math.ceil(max((steps for _, steps in lengths), default=0) / MAX_POINTS), 1)
    wanted: dict[str, bool] = {}
    histories = [
        (run, _thinned(run.folder / METRICS, span, is_wanted, wanted)) for run, _ in lengths
    ]
    return histories, list(wanted)


def _thinned(
    path: Path, span: int, is_wanted: Callable[[str], bool], wanted: dict[str, bool]
) -> Rows:
    """Read one run's rows, one per span. Record in `wanted` whether each name found is wanted."""
    sums: dict[tuple[str, int], list[float]] = {}
    for row in rows_of(path):
        step = row["iteration"]
        for name, value in row.items():
            if name not in wanted:
                wanted[name] = is_wanted(name)
            if wanted[name] and isinstance(value, int | float | None):
                each = sums.setdefault((name, step // span), [0, 0, 0.0])
                each[0] += 1
                each[1] += step
                each[2] += math.nan if value is None else value
    return [
        {"iteration": steps / count, name: total / count}
        for (name, _), (count, steps, total) in sums.items()
    ]
