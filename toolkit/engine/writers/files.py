"""The record of a run in its folder: `metrics.json`, and its picture `curves.png`."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolkit.runs.curves import run_chart
from toolkit.runs.metrics import METRICS, rows_from_end, to_json
from toolkit.utils import RunError, file_io

from ..loop import TrainingLoop
from .base import Metrics, Writer

_DRAWING_PERIOD_S = 60


class JsonWriter(Writer):
    """Writes one JSON object per line. A row that cannot be written is kept and tried again.

    If the row still cannot be written at the next checkpoint, `flush` raises and the run ends.
    """

    essential = True
    _unwritten = b""

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        path = self._path = trainer.output_dir / METRICS
        earlier = rows_from_end(path) if trainer.steps_done else ()
        end = next((end for row, end in earlier if row["iteration"] < first_step), 0)
        if not end:
            file_io.write_text(path, "")
        elif path.is_symlink() or path.stat().st_nlink > 1:
            # Another run's folder may link to the same file, so make a private copy first.
            with path.open("rb") as shared, file_io.atomic_write(path) as own:
                shutil.copyfileobj(shared, own)
        with self._explaining():
            self._file = path.open("r+b", buffering=0)
            if end:  # Drop the later rows, without rewriting the others.
                self._file.seek(end)
                self._file.write(b"\n")
                self._file.truncate()

    def write_row(self, row: Metrics) -> None:
        self._unwritten += to_json(row).encode() + b"\n"
        with suppress(OSError):
            self._drain()

    def flush(self) -> None:
        with self._explaining():
            self._drain()
            os.fsync(self._file)

    def close(self) -> None:
        self._file.close()

    def _drain(self) -> None:
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write {self._path}: {error.strerror}. Earlier files are intact."
            ) from error


class CurvesWriter(Writer):
    """Draws the rows of `metrics.json` when the run ends or stops, and at some checkpoints."""

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        self._trainer = trainer
        self._due = time.monotonic() + _DRAWING_PERIOD_S

    def flush(self) -> None:
        started = time.monotonic()
        if started > self._due:
            self.close()
            # A long history is slow to read, so drawing is held to a hundredth of the time.
            self._due = started + _DRAWING_PERIOD_S + 100 * (time.monotonic() - started)

    def close(self) -> None:
        folder = self._trainer.output_dir
        run_chart(folder, self._trainer.main_metric).save(folder / "curves.png")
