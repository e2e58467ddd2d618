"""The learning-rate schedules of the HSIVI paper's code, in iterations counted from 1."""

import math
from dataclasses import dataclass

from toolkit.config import Length, Share, Timeline
from toolkit.solver import SCHEDULER_REGISTRY


@SCHEDULER_REGISTRY.register("hsivi_stepped")
@dataclass
class Stepped:
    """Warms up linearly, and multiplies the rate by `decay` after each `period`.

    Args:
        timeline: The run's timeline, which the trainer supplies.
        warmup: The length of the warm-up, in steps or as a length such as `10%`.
        decay: The factor by which the rate falls.
        period: The length between two falls, counted from the start of the run.

    Raises:
        ValueError: If `period` is shorter than one step.
    """

    timeline: Timeline
    warmup: Length = 2500
    decay: Share = 0.9
    period: Length = 3000

    def __post_init__(self) -> None:
        self._warmup = self.timeline.steps(self.warmup, "warmup")
        self._period = self.timeline.steps(self.period, "The schedule's period")
        if self._period < 1:
            raise ValueError("period must be at least one step")

    def __call__(self, step: int) -> float:
        return (step + 1) / self._warmup if step < self._warmup else self.factor(step + 1)

    def factor(self, iteration: int) -> float:
        return self.decay ** (iteration // self._period)


@SCHEDULER_REGISTRY.register("hsivi_cosine")
class Cosine(Stepped):
    """Warms up linearly, then follows half a cosine down to the last rate of `hsivi_stepped`.

    The arguments are those of `hsivi_stepped`.
    """

    def factor(self, iteration: int) -> float:
        total = self.timeline.max_iter
        last = super().factor(total)
        return last + (1 - last) * (1 + math.cos(math.pi * iteration / total)) / 2
