"""When to save: periodically, at a new best, at the end, and on a stop signal."""

import time

from toolkit.checkpoint.checkpointer import BEST, FINAL, periodic_name
from toolkit.config import lengths
from toolkit.utils import comm, signals

from .base import HookBase


class Saving(HookBase):
    """Also where the ranks agree, once a step, on whether a signal or the clock calls for a save.

    Attributes:
        stop_agreed: the step was saved because of a signal, and the run should now exit.
    """

    stop_agreed = False

    def before_train(self) -> None:
        period = self.trainer.cfg.SOLVER.CHECKPOINT_PERIOD
        self._seconds = lengths.seconds(period)
        self._steps = self.trainer.timeline.period(period) if self._seconds is None else 0
        self._last_save = time.monotonic()

    def _finish_step(self) -> None:
        trainer = self.trainer
        overdue = bool(self._seconds) and time.monotonic() - self._last_save >= (self._seconds or 0)
        signalled, overdue = comm.any_rank(signals.stop_requested(), overdue)
        self.stop_agreed = signalled
        periodic = overdue or (self._steps > 0 and (trainer.iter + 1) % self._steps == 0)
        names = []  # the best goes first, so that no resumable state refers to a missing one
        if trainer._validation and trainer._validation.best.get("iteration") == trainer.iter:
            names.append(BEST)
        if periodic or (signalled and not trainer.is_last_step):
            names.append(periodic_name(trainer.iter))
            self._last_save = time.monotonic()
        if trainer.is_last_step:
            names.append(FINAL)
        if names:
            unhurried = not (signalled or trainer.is_last_step)
            trainer._state.save(names, background=unhurried and trainer.cfg.CHECKPOINT.BACKGROUND)
