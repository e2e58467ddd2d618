"""A run's learning curves."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from toolkit.utils.chart import Chart, Curve

from .metrics import METRICS, rows_of
from .status import read_status

_MAX_POINTS = 2000


def read_curves(folder: Path, is_wanted: Callable[[str], bool]) -> dict[str, Curve]:
    """Return a curve against the number of steps for each logged name. Unwanted ones are empty.

    The run is divided into at most 2,000 spans. The values and steps in each are averaged.
    """
    span = math.ceil(read_status(folder).get("max_iter", 0) / _MAX_POINTS) or 1
    is_wanted = cache(is_wanted)
    curves: dict[str, dict[float, float]] = {}
    sums: dict[tuple[str, int], list[float]] = defaultdict(lambda: [0, 0, 0])
    for row in rows_of(folder / METRICS):
        for name, value in row.items():
            curves[name] = {}
            if is_wanted(name) and isinstance(value, int | float | None):
                each = sums[name, row["iteration"] // span]
                each[0] += 1
                each[1] += row["iteration"] + 1
                each[2] += math.nan if value is None else value
    for (name, _), (count, steps, total) in sums.items():
        curves[name][steps / count] = total / count
    return dict(curves)


def run_chart(folder: Path, metric: str) -> Chart:
    """Draw a run's loss and its main `metric`, in training and on each dataset that is scored."""
    panels: dict[str, dict[str, list[Curve]]] = {"loss": {}}
    curves = read_curves(folder, lambda name: f"/{name}".endswith(("/loss", f"/{metric}")))
    for name, curve in curves.items():
        if curve:
            title = metric if f"/{name}".endswith(f"/{metric}") else "loss"
            label = name.removesuffix(title).removesuffix("/") or "training"
            panels.setdefault(title, {})[label] = [curve]
    return Chart(panels, "step")
