"""Showing progress: a live bar on a terminal, and plain lines in other output and in the log."""

import datetime
import logging
import sys
from collections.abc import Mapping
from typing import Any

from toolkit.engine.log import FILE_ONLY
from toolkit.engine.loop import TrainingLoop
from toolkit.engine.scoring import format_number

from .base import Writer

logger = logging.getLogger(__name__)


class TerminalWriter(Writer):
    def __init__(self, live: bool = True) -> None:
        self._live = live and sys.stdout.isatty()
        self._bar: Any = None

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        self._timeline, self._noun = trainer.timeline, trainer.task.sample_noun
        if self._live:
            from rich.progress import BarColumn, Progress

            # There is no refresh thread, because a loader worker that was forked while that thread
            # held a lock would hang.
            columns = ("{task.fields[where]}", BarColumn(), "{task.fields[how]}")
            self._bar = Progress(*columns, auto_refresh=False, transient=True)
            self._task = self._bar.add_task(
                "", total=trainer.max_iter, completed=first_step, where="starting", how=""
            )
            self._bar.start()

    def write_row(self, row: Mapping[str, float]) -> None:
        done, timeline = int(row["iteration"]) + 1, self._timeline
        where = f"step {done}/{timeline.max_iter}"
        if timeline.steps_per_epoch:
            epochs = -(-timeline.max_iter // timeline.steps_per_epoch)
            where = f"epoch {row['epoch'] + 1}/{epochs}  {where}"
        parts = [f"loss {format_number(row['loss'])}"] if "loss" in row else []
        if "time/eta" in row:
            parts.append(f"{row['time/images_per_s']:,.0f} {self._noun}/s")
            parts.append(f"ETA {datetime.timedelta(seconds=round(row['time/eta']))}")
        if self._bar is not None:
            how = "  ".join(parts)
            self._bar.update(self._task, completed=done, where=where, how=how, refresh=True)
        shown = [name for name in row if name.startswith("loss/") or name == "lr"]
        if done == 0:
            shown = [name for name in row if "/" in name]
        parts[1:1] = [f"{name} {row[name]:.4g}" for name in shown]
        logger.info(
            "%s", "  ".join([where, *parts]), extra=FILE_ONLY if self._bar and done else None
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
