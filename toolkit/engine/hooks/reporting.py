"""Passing logged values to the writers, and warning about unread config keys."""

from collections.abc import Callable
from typing import Any

from toolkit.checkpoint.shards import is_sharded
from toolkit.engine.progress import Progress
from toolkit.engine.run.unread import UnreadKeys
from toolkit.engine.scoring.history import ValidationHistory
from toolkit.engine.step.optimization import Optimization
from toolkit.engine.step.timing import StepTimer
from toolkit.engine.writers.group import WriterGroup

from .base import FinishingHook


class MetricRows(FinishingHook):
    """Writes a row at each `LOG_PERIOD`, validation and last step, and a summary of each epoch.

    Every rank takes part in averaging the values, but only rank 0 has writers. `catch_up` waits for
    the device, and raises if an earlier step went wrong.
    """

    def __init__(
        self,
        writers: WriterGroup,
        progress: Progress,
        optimization: Optimization,
        timer: StepTimer,
        history: ValidationHistory,
        catch_up: Callable[[], None],
    ) -> None:
        self.writers, self.progress, self.optimization = writers, progress, optimization
        self.timer, self.history, self.catch_up = timer, history, catch_up

    def before_train(self) -> None:
        cfg = self.trainer.cfg
        self._period = self.trainer.timeline.period(cfg.LOG_PERIOD)
        self._shows_inputs = cfg.TENSORBOARD.IMAGES

    def before_step(self) -> None:
        if self._shows_inputs and self.progress.begins_epoch:
            images = self.trainer.task.input_images(self.trainer.batch)
            if images is not None:
                self.trainer.log("inputs", images[:64], "image")

    def after_epoch(self) -> None:
        if self.trainer.cfg.TENSORBOARD.HISTOGRAMS:
            for name, parameter in self.trainer.model.named_parameters():
                values: Any = parameter.detach()
                values = values.full_tensor() if is_sharded(values) else values
                self.trainer.log(f"weights/{name}", values, "histogram")

    def finish_step(self) -> None:
        progress, storage = self.progress, self.optimization.storage
        if storage.media:
            self.writers.write_media(storage)
        validated = self.history.latest.get("iteration") == progress.iter
        row_due = progress.ends_period(self._period) or validated or progress.is_last_step
        if not (row_due or progress.ends_epoch):
            return
        self.catch_up()
        storage.reduce()
        if row_due:
            row = {"iteration": progress.iter, "epoch": progress.epoch}
            means = self.optimization.summarize(storage.since_row.pop())
            timings = self.timer.pop_row(progress.timeline.max_iter - progress.iter - 1)
            self.writers.call("write_row", row | means | timings)
        if progress.ends_epoch:
            means = self.optimization.summarize(storage.since_epoch.pop())
            self.writers.call("write_epoch", progress.epoch + 1, means)


class UnreadKeyWarning(FinishingHook):
    """Warns about unread config keys after the first step, when most keys have been read."""

    def __init__(self, unread: UnreadKeys) -> None:
        self.unread = unread

    def finish_step(self) -> None:
        if self.trainer.iter == 0 and not self.trainer.is_last_step:
            self.unread.warn_early(type(self.trainer.task))
