"""`metrics.json`: the record of a run."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from toolkit.engine.loop import TrainingLoop
from toolkit.runs.metrics import METRICS, rows_from_end, to_json
from toolkit.utils.errors import RunError
from toolkit.utils.file_io import atomic_write, write_text

from .base import Writer


class JsonWriter(Writer):
    """Writes one JSON object per line. A row that cannot be written is kept and tried again.

    If the row still cannot be written at the next checkpoint, `flush` raises and the run ends.
    """

    essential = True

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        self._path = trainer.output_dir / METRICS
        earlier = rows_from_end(self._path) if trainer.steps_done else ()
        end = next((end for row, end in earlier if row["iteration"] < first_step), 0)
        _cut_back(self._path, end)
        self._file = self._path.open("ab", buffering=0)
        self._unwritten = b""

    def write_row(self, row: Mapping[str, float]) -> None:
        self._unwritten += to_json(row).encode() + b"\n"
        try:
            self._drain()
        except OSError:
            return

    def _drain(self) -> None:
        while self._unwritten:
            self._unwritten = self._unwritten[self._file.write(self._unwritten) :]

    def flush(self) -> None:
        try:
            self._drain()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise _cannot_write(self._path, error) from error

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def _cut_back(path: Path, end: int) -> None:
    """Truncate the file after the row that ends at the byte `end`, without rewriting other rows."""
    if end == 0:
        write_text(path, "")
        return
    # Another run's folder may link to the same file, so make a private copy first.
    if path.is_symlink() or path.stat().st_nlink > 1:
        with path.open("rb") as shared, atomic_write(path) as own:
            shutil.copyfileobj(shared, own)
    try:
        with path.open("r+b") as file:
            file.seek(end)
            file.write(b"\n")
            file.truncate()
    except OSError as error:
        raise _cannot_write(path, error) from error


def _cannot_write(path: Path, error: OSError) -> RunError:
    return RunError(f"Cannot write {path}: {error.strerror}. Earlier files are intact.")
