"""The counters that say how far a run has come."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from toolkit.config import Timeline


@dataclasses.dataclass
class Progress:
    """A run's counters and stop flags, which the loop and its hooks share.

    Attributes:
        iter: the current step, counted from 0.
        steps_done: the number of completed steps, including those before a resume.
        steps_saved: the number of steps in the latest checkpoint.
        stopped_early: whether the current step was made the last, before the planned end.
        validation_pending: whether a signal interrupted this step's validation, which a resume must
            then repeat.
        stop_agreed: whether all ranks know of a stop signal, and nothing is left to save.
    """

    timeline: Timeline
    iter: int = 0
    steps_done: int = 0
    steps_saved: int = 0
    stopped_early: bool = False
    validation_pending: bool = False
    stop_agreed: bool = False

    @property
    def epoch(self) -> int:
        length = self.timeline.steps_per_epoch
        return self.iter // length if length else 0

    @property
    def is_last_step(self) -> bool:
        return self.stopped_early or self.iter + 1 >= self.timeline.max_iter

    @property
    def has_steps_left(self) -> bool:
        return self.steps_done < self.timeline.max_iter and not self.stopped_early

    @property
    def begins_epoch(self) -> bool:
        return self.iter == self.epoch * (self.timeline.steps_per_epoch or 0)

    @property
    def ends_epoch(self) -> bool:
        return self.is_last_step or self.ends_period(self.timeline.steps_per_epoch)

    def ends_period(self, steps: int | None) -> bool:
        """Return whether the current step completes a period of `steps`. False for 0 and None."""
        return bool(steps and (self.iter + 1) % steps == 0)

    def state_dict(self) -> dict[str, Any]:
        return {"validation_pending": self.validation_pending, "stopped_early": self.stopped_early}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.validation_pending = state["validation_pending"]
        self.stopped_early = state["stopped_early"]
