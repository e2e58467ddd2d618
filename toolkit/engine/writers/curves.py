"""`curves.png`."""

import time

from toolkit.engine.loop import TrainingLoop
from toolkit.runs.curves import run_chart

from .base import Writer

_PERIOD_S = 60


class CurvesWriter(Writer):
    """Draws the rows of `metrics.json` when the run ends or stops, and at some checkpoints."""

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        self._trainer, self._due = trainer, time.monotonic() + _PERIOD_S

    def flush(self) -> None:
        started = time.monotonic()
        if started > self._due:
            self.close()
            # A long history is slow to read, so drawing is held to a hundredth of the time.
            self._due = started + _PERIOD_S + 100 * (time.monotonic() - started)

    def close(self) -> None:
        folder = self._trainer.output_dir
        run_chart(folder, self._trainer.main_metric).save(folder / "curves.png")
