"""Handing what was logged to the writers."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from toolkit.checkpoint.snapshot import is_sharded
from toolkit.engine.writers import Writer

from .base import HookBase

logger = logging.getLogger(__name__)


class Writing(HookBase):
    """Makes a row at each `LOG_PERIOD`, validation and last step, and a summary of each epoch.

    Every rank takes part in averaging. Only rank 0 has writers.
    """

    def __init__(self, writers: Sequence[Writer]) -> None:
        self.writers = list(writers)

    def _each(self, method: str, *args: Any) -> None:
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

    def open(self, first_step: int) -> None:
        """Start the writers. What they hold from `first_step` on is from an abandoned attempt."""
        trainer = self.trainer
        self._period = trainer.timeline.period(trainer.cfg.LOG_PERIOD)
        self._each("open", trainer, first_step)

    def before_step(self) -> None:
        trainer = self.trainer
        if trainer.cfg.TENSORBOARD.IMAGES and trainer._begins_epoch():
            images = trainer.task.input_images(trainer.batch)
            if images is not None:
                trainer.log("inputs", images[:64], "image")

    def after_epoch(self) -> None:
        if self.trainer.cfg.TENSORBOARD.HISTOGRAMS:
            for name, parameter in self.trainer.model.named_parameters():
                values: Any = parameter.detach()
                values = values.full_tensor() if is_sharded(values) else values
                self.trainer.log(f"weights/{name}", values, "histogram")

    def _finish_step(self) -> None:
        trainer, storage = self.trainer, self.trainer._storage
        if storage.media:
            self.write_media()
        validation = trainer._validation
        validated = validation is not None and validation.latest.get("iteration") == trainer.iter
        periodic = self._period > 0 and (trainer.iter + 1) % self._period == 0
        row_due = periodic or validated or trainer.is_last_step
        if not (row_due or trainer._ends_epoch()):
            return
        trainer._timer.settle()
        trainer._optimization.check()
        storage.reduce()
        if row_due:
            row = {"iteration": trainer.iter, "epoch": trainer.epoch}
            timings = trainer._timer.pop_row(trainer.max_iter - trainer.iter - 1)
            self._each("write_row", row | self._complete(storage.since_row.pop()) | timings)
        if trainer._ends_epoch():
            self._each("write_epoch", trainer.epoch + 1, self._complete(storage.since_epoch.pop()))

    def _complete(self, means: dict[str, float]) -> dict[str, float]:
        """`means` with the rates, and with the sum of several phases' losses as `loss`."""
        optimization = self.trainer._optimization
        names = [f"loss{runner.suffix}" for runner in optimization.runners]
        losses = [means[name] for name in names if name in means]
        return ({"loss": sum(losses)} if losses else {}) | optimization.rates | means

    def write_media(self) -> None:
        storage = self.trainer._storage
        media, storage.media = storage.media, []
        for kind, name, value, step in media:
            self._each(f"write_{kind}", name, value, step)

    def write_first_evaluation(self, metrics: Mapping[str, float]) -> None:
        self._each("write_row", {"iteration": -1, "epoch": 0, **metrics})
        self._each("write_epoch", 0, metrics)

    def write_results(self, metrics: Mapping[str, float]) -> None:
        self.write_media()
        self._each("write_results", metrics)

    def flush(self) -> None:
        self._each("flush")

    def close(self) -> None:
        self._each("close")
        self.writers = []
