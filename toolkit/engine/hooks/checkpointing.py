"""When to save: periodically, at a new best, at the end, and on a stop signal."""

import time
from collections.abc import Callable, Sequence

from toolkit.checkpoint.checkpointer import BEST, FINAL, periodic_name
from toolkit.config import lengths
from toolkit.engine.run.claim import Claim
from toolkit.engine.run.training_state import TrainingState
from toolkit.engine.scoring.history import ValidationHistory
from toolkit.utils import comm, signals

from .base import FinishingHook


class CheckpointSchedule(FinishingHook):
    """Saves checkpoints. In each step, the ranks agree here whether a signal or timer needs one.

    `before_saving` is called before each save, and raises if the state must not be saved.
    """

    def __init__(
        self,
        state: TrainingState,
        history: ValidationHistory,
        before_saving: Callable[[], None],
        claim: Claim,
    ) -> None:
        self.state, self.history, self.before_saving = state, history, before_saving
        self.progress, self.claim = state.progress, claim

    def before_train(self) -> None:
        period = self.trainer.cfg.SOLVER.CHECKPOINT_PERIOD
        self._seconds = lengths.seconds(period)
        self._steps = self.trainer.timeline.period(period) if self._seconds is None else 0
        self._last_save = time.monotonic()
        if self.progress.steps_done == 0:
            self.state.check()

    def finish_step(self) -> None:
        progress = self.progress
        self.claim.check_now_and_then()
        overdue = bool(self._seconds) and time.monotonic() - self._last_save >= (self._seconds or 0)
        signalled, overdue = comm.any_rank(signals.stop_requested(), overdue)
        progress.stop_agreed, last = signalled, progress.is_last_step
        # The best checkpoint is written first, so that no later one refers to a best that is
        # missing.
        names = [BEST] if self.history.best.get("iteration") == progress.iter else []
        if overdue or progress.ends_period(self._steps) or (signalled and not last):
            names.append(periodic_name(progress.iter))
            self._last_save = time.monotonic()
        if last:
            names.append(FINAL)
        if names:
            self.save(names, self.trainer.cfg.CHECKPOINT.BACKGROUND and not (signalled or last))

    def finish_interrupted(self) -> None:
        self.save([periodic_name(self.progress.iter)])

    def save(self, names: Sequence[str], background: bool = False) -> None:
        self.claim.check()
        self.before_saving()
        # A slow disk is not a hang, so the other ranks wait for rank 0 to write without a timeout.
        self.state.checkpointer.wait()
        comm.wait_for_all()
        self.state.save(names, background)
        steps = self.progress.iter + 1
        self.state.checkpointer.when_written(lambda: self.claim.saved(steps))
        comm.wait_for_all()
