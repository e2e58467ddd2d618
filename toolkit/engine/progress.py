"""Where a run stands."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from toolkit.config import Timeline


@dataclasses.dataclass
class Progress:
    """A run's counters and stop flags, which the loop and its hooks share.

    Attributes:
        iter: the current step, from 0.
        steps_done, steps_saved: both include the steps before a resume.
        stopped_early: the current step is the last, although the timeline goes on.
        validation_pending: a signal broke this step's validation off, so resume repeats it.
        stop_agreed: all ranks know of a stop signal, and nothing is left to save.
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
        """Whether the current step completes a period of this length. 0 and None never end."""
        return bool(steps and (self.iter + 1) % steps == 0)

    def state_dict(self) -> dict[str, Any]:
        return {"validation_pending": self.validation_pending, "stopped_early": self.stopped_early}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.validation_pending = state["validation_pending"]
        self.stopped_early = state["stopped_early"]
