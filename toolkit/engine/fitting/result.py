"""What `fit` returns."""

import collections
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.runs import read_rows
from toolkit.tasks.task import Results
from toolkit.utils import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FitResult(dict[str, dict[str, float]]):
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
        self.output_dir, self.best_step = output_dir, best_step
        rows = [{"step": row["iteration"] + 1, **row} for row in read_rows(output_dir)]
        names = dict.fromkeys(name for row in rows for name in row)
        self.history = {name: [row.get(name, math.nan) for row in rows] for name in names}

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the losses, and each validated dataset's first metric, against the step.

        Args:
            path: a file to save the figure in. A notebook shows the returned figure by itself.
        """
        panels: dict[str, list[str]] = {"loss": ["loss"]}
        for dataset, metrics in self.items():
            scores = [name for name in metrics if not name.endswith(("loss", "num_samples"))]
            shown = [name for name in metrics if name.endswith("loss")] + scores[:1]
            for name in dict.fromkeys(shown):
                if f"{dataset}/{name}" in self.history:
                    title = "loss" if name.endswith("loss") else name
                    panels.setdefault(title, []).append(f"{dataset}/{name}")
        pyplot = require("matplotlib.pyplot", extra="plots")
        figure: Figure = pyplot.figure(figsize=(5 * len(panels), 3.5), layout="constrained")
        pyplot.close(figure)  # Otherwise a notebook would show it twice.
        for number, (title, columns) in enumerate(panels.items(), 1):
            panel = figure.add_subplot(1, len(panels), number, title=title, xlabel="step")
            for column in columns:
                pairs = zip(self.history["step"], self.history[column], strict=True)
                points = [(step, value) for step, value in pairs if not math.isnan(value)]
                panel.plot(*zip(*points, strict=True), marker=".", label=column)
            panel.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a standard mapping, which `torch.load` opens without running code."""
        attributes = vars(self) | {"output_dir": str(self.output_dir)}
        return collections.OrderedDict, (), attributes, None, iter(self.items())
