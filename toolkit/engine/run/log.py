"""The log: on the terminal from rank 0, and in a file from every rank."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from toolkit.config.plugins import load_plugin, loaded_plugins
from toolkit.utils import comm

FILE_ONLY = {"file_only": True}
"""Pass this as a log call's `extra` to write the record to the log file only."""


class RunLog(logging.Handler):
    """Keeps records in memory until `open`, so that a refused start does not change the log."""

    def __init__(self) -> None:
        super().__init__()
        self.caveats: list[str] = []
        self._held: list[logging.LogRecord] = []
        self._file: logging.FileHandler | None = None

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Capture the toolkit's and plugins' records from INFO up, and all other warnings."""
        plugins = [load_plugin(name).__name__.partition(".")[0] for name in loaded_plugins()]
        with contextlib.ExitStack() as undo:
            for logger in map(logging.getLogger, ["toolkit", "__main__", *plugins]):
                undo.callback(logger.setLevel, logger.level)
                logger.setLevel(logger.level or logging.INFO)
            logging.root.addHandler(self)
            undo.callback(logging.root.removeHandler, self)
            undo.callback(self._close_file)
            yield

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()

    def open(self, folder: Path) -> None:
        rank = comm.get_rank()
        path = folder / (f"log.txt.rank{rank}" if rank else "log.txt")
        self._file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        self._file.setFormatter(logging.Formatter("[%(asctime)s %(levelname)s] %(message)s"))
        for record in self._held:
            self._file.emit(record)
        self._held = []

    def repeat_caveats(self) -> None:
        for text in list(self.caveats):
            logging.getLogger(__name__).warning("%s", text)

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "caveat", False):
            if record.getMessage() in self.caveats:
                return
            self.caveats.append(record.getMessage())
        if self._file is None:
            self._held.append(record)
        else:
            self._file.emit(record)
        if comm.is_main_process() and not getattr(record, "file_only", False):
            warning = "warning: " if record.levelno >= logging.WARNING else ""
            # A closed terminal must not end the run.
            with contextlib.suppress(OSError, UnicodeError):
                print(warning + self.format(record), file=sys.stdout, flush=True)
