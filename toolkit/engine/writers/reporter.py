"""Passing a run's logged values to its writers."""

from contextlib import suppress
from typing import Any

from toolkit.checkpoint.shards import is_sharded
from toolkit.utils import Results, logger

from ..loop import TrainingLoop
from ..scoring import flat_metrics
from .base import Writer

_MAX_FAILURES = 5


class Reporter:
    """Writes a row at each `LOG_PERIOD`, evaluation and last step, and a summary of each epoch.

    Every rank takes part in averaging the values, but only rank 0 has writers.
    """

    def __init__(self, loop: TrainingLoop, writers: list[Writer]) -> None:
        self.loop = loop
        self.writers = list(writers)
        self._period = loop.timeline.period(loop.cfg.LOG_PERIOD, "LOG_PERIOD")

    def call(self, method: str, *args: object) -> None:
        """Call a method of every writer. Errors are logged, unless the writer is essential."""
        for writer in list(self.writers):
            try:
                getattr(writer, method)(*args)
            except Exception as error:
                if writer.essential:
                    raise
                name = type(writer).__name__
                logger.warning("%s failed in %s: %r. Training goes on.", name, method, error)
                writer.failures += 1
                if method == "open" or writer.failures >= _MAX_FAILURES:
                    logger.warning("%s is switched off.", name)
                    self.writers.remove(writer)
                    with suppress(Exception):
                        writer.close()

    def report_start(self, results: Results) -> None:
        """Write the evaluation that precedes the first step."""
        self.call("write_row", {"iteration": -1, "epoch": 0, **flat_metrics(results)})
        self.call("write_epoch", 0, flat_metrics(results))

    def report_step(self, evaluated: bool) -> None:
        loop = self.loop
        storage = loop.storage
        ends_epoch = loop.ends_epoch
        if loop.begins_epoch and loop.cfg.TENSORBOARD.IMAGES and loop.chunks:
            images = loop.task.input_images(loop.chunks[0].batch)
            if images is not None:
                loop.log("inputs", images[:64], "image")
        if ends_epoch and loop.cfg.TENSORBOARD.HISTOGRAMS:
            for name, parameter in loop.model.named_parameters():
                values: Any = parameter.detach()
                values = values.full_tensor() if is_sharded(values) else values
                loop.log(f"weights/{name}", values, "histogram")
        self._write_media()
        row_due = loop.ends_period(self._period) or evaluated or loop.is_last_step
        if not (row_due or ends_epoch):
            return
        loop.check()
        storage.reduce()
        if row_due:
            means = loop.optimization.summarize(storage.since_row.pop())
            timings = loop.timer.pop_row(loop.max_iter - loop.steps_done)
            self.call("write_row", {"iteration": loop.iter, "epoch": loop.epoch} | means | timings)
        if ends_epoch:
            means = loop.optimization.summarize(storage.since_epoch.pop())
            self.call("write_epoch", loop.epoch + 1, means)

    def report_results(self, results: Results) -> None:
        self._write_media()
        self.call("write_results", flat_metrics(results))
        self.close()

    def _write_media(self) -> None:
        storage = self.loop.storage
        media = storage.media
        storage.media = []
        for kind, name, value, step in media:
            self.call(f"write_{kind}", name, value, step)

    def close(self) -> None:
        self.call("close")
        self.writers = []
