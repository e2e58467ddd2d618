"""A run's writers, called together."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from toolkit.utils.events import EventStorage

from .base import Writer

logger = logging.getLogger(__name__)


class WriterGroup:
    """Calls every writer. Errors are logged, except that an essential writer's error is raised.

    A writer is dropped if its `open` fails, or after five failures.
    """

    def __init__(self, writers: Sequence[Writer]) -> None:
        self.writers = list(writers)

    def call(self, method: str, *args: Any) -> None:
        for writer in list(self.writers):
            try:
                getattr(writer, method)(*args)
            except Exception as error:
                if writer.essential:
                    raise
                logger.warning(
                    "%s failed in %s: %r. Training goes on.", type(writer).__name__, method, error
                )
                writer.failures += 1
                if method == "open" or writer.failures >= 5:
                    logger.warning("%s is switched off.", type(writer).__name__)
                    self.writers.remove(writer)
                    with contextlib.suppress(Exception):
                        writer.close()

    def write_media(self, storage: EventStorage) -> None:
        media, storage.media = storage.media, []
        for kind, name, value, step in media:
            self.call(f"write_{kind}", name, value, step)

    def close(self) -> None:
        self.call("close")
        self.writers = []
