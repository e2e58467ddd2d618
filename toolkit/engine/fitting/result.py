"""What `fit` returns."""

import math
from collections import OrderedDict
from itertools import chain
from pathlib import Path

from PIL.Image import Image

from toolkit.runs import RunFolder, read_rows
from toolkit.runs.curves import run_chart
from toolkit.utils import Results, StrPath


class FitResult(Results):
    """The metrics by dataset name, as in `result["val"]["accuracy"]`, with the run's history.

    Attributes:
        output_dir: the run's folder.
        best_step: the number of steps after which the best weights were validated, or None if the
            run chose none.
        history: the logged values as columns by name, such as `step`, `loss` and `val/accuracy`,
            which `pandas.DataFrame` takes. A value that a row lacks is NaN.
    """

    def __init__(self, results: Results, output_dir: Path, best_step: int | None) -> None:
        super().__init__(results)
        self.output_dir = output_dir
        self.best_step = best_step
        rows = [{"step": row["iteration"] + 1, **row} for row in read_rows(output_dir)]
        names = dict.fromkeys(chain(*rows))
        self.history = {name: [row.get(name, math.nan) for row in rows] for name in names}

    def plot(self, path: StrPath | None = None) -> Image:
        """Return the picture of the loss and the main metric, which a notebook shows by itself.

        Args:
            path: a PNG, PDF or SVG file to save it in.
        """
        chart = run_chart(self.output_dir, RunFolder(self.output_dir).reported().get("metric", ""))
        if path is not None:
            chart.save(path)
        return chart.picture()

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as a standard mapping, which `torch.load` opens without running code."""
        attributes = vars(self) | {"output_dir": str(self.output_dir)}
        return OrderedDict, (), attributes, None, iter(self.items())
