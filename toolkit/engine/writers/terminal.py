"""Showing progress: a live bar on a terminal or in a notebook, and plain lines elsewhere."""

import html
import math
import re
import sys
import time
from datetime import timedelta

from toolkit.runs.status import FILE_ONLY
from toolkit.utils import logger

from ..loop import TrainingLoop
from ..scoring import format_number
from .base import Metrics, Writer

_NOTEBOOK_PERIOD_S = 0.1  # A notebook's server drops output that comes much faster.


class _TerminalBar:
    def __init__(self, total: int) -> None:
        from rich.progress import BarColumn, Progress

        # There is no refresh thread, because a loader worker that was forked while that thread held
        # a lock would hang.
        columns = "{task.fields[where]}", BarColumn(), "{task.fields[how]}"
        self._progress = Progress(*columns, auto_refresh=False, transient=True)
        self._task = self._progress.add_task("", total=total, where="", how="")
        self._progress.start()

    def update(self, done: int, where: str, how: str) -> None:
        self._progress.update(self._task, completed=done, where=where, how=how, refresh=True)

    def close(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """One output of the cell, which is replaced as the run goes on. It needs no widgets."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._shown = 0.0
        self._content = {"text/plain": ""}
        self._output = sys.modules["IPython.display"].display(
            self._content, raw=True, display_id=True
        )

    def update(self, done: int, where: str, how: str) -> None:
        bar = f'<progress value="{done}" max="{self._total}"></progress>'
        text = f"{where}  {how}"
        self._content = {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}
        if time.monotonic() - self._shown > _NOTEBOOK_PERIOD_S:
            self.close()

    def close(self) -> None:
        """Show the latest state."""
        self._shown = time.monotonic()
        self._output.update(self._content, raw=True)


class TerminalWriter(Writer):
    _bar: _TerminalBar | _NotebookBar | None = None

    def __init__(self, live: bool = True) -> None:
        self._live = live

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        self._steps = trainer.max_iter
        self._noun = trainer.task.sample_noun
        self._epochs = math.ceil(self._steps / (trainer.timeline.steps_per_epoch or math.inf))
        ipython = sys.modules.get("IPython")
        is_notebook = ipython and hasattr(ipython.get_ipython(), "kernel")
        if self._live and (is_notebook or sys.stdout.isatty()):
            self._bar = (_NotebookBar if is_notebook else _TerminalBar)(self._steps)
            self._bar.update(first_step, "starting", "")

    def write_row(self, row: Metrics) -> None:
        done = int(row["iteration"]) + 1
        where = f"step {done}/{self._steps}"
        if self._epochs:
            where = f"epoch {row['epoch'] + 1}/{self._epochs}  {where}"
        parts = [f"loss {format_number(row['loss'])}"] if "loss" in row else []
        if "time/eta" in row:
            rate = row["time/images_per_s"]
            speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
            parts.append(f"{speed} {self._noun}/s  ETA {timedelta(seconds=round(row['time/eta']))}")
        if self._bar:
            self._bar.update(done, where, "  ".join(parts))
        # The row before the first step has only validation metrics.
        shown = "loss/.*|lr" if done else ".*/.*"
        parts[1:1] = [f"{name} {row[name]:.4g}" for name in row if re.fullmatch(shown, name)]
        logger.info(
            "%s", "  ".join([where, *parts]), extra=FILE_ONLY if self._bar and done else None
        )

    def write_epoch(self, epochs_done: int, means: Metrics) -> None:
        if self._epochs and "loss" in means:
            loss = format_number(means["loss"])
            logger.info("epoch %d/%d: training loss %s", epochs_done, self._epochs, loss)

    def close(self) -> None:
        if self._bar:
            self._bar.close()
