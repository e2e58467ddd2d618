"""`metrics.json`: the record of a run."""

import os
from collections.abc import Mapping

from toolkit.engine.protocol import Trainer
from toolkit.engine.run.folder import to_json
from toolkit.utils.errors import RunError
from toolkit.utils.file_io import write_text
from toolkit.utils.run_status import METRICS, read_rows

from .base import Writer


class JsonWriter(Writer):
    """One JSON object per line. A row that cannot be written is kept, and tried again."""

    essential = True

    def open(self, trainer: Trainer, first_step: int) -> None:
        self._path = trainer.output_dir / METRICS
        rows = read_rows(trainer.output_dir) if trainer.steps_done else []
        kept = [to_json(row) + "\n" for row in rows if row["iteration"] < first_step]
        write_text(self._path, "".join(kept))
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
            message = f"Cannot write {self._path}: {error.strerror}. Earlier files are intact."
            raise RunError(message) from error

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
