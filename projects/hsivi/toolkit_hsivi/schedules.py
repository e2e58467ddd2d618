"""The learning-rate schedules of the HSIVI paper's code, in iterations counted from 1."""

import math
from collections.abc import Callable

from toolkit.config import Length, Share, Timeline
from toolkit.solver import SCHEDULER_REGISTRY

Schedule = Callable[[int], float]


def _after_warmup(schedule: Schedule, warmup: int) -> Schedule:
    return lambda step: (step + 1) / warmup if step < warmup else schedule(step + 1)


def _stairs(timeline: Timeline, decay: float, period: Length) -> Schedule:
    steps = timeline.steps(period, "The schedule's period")
    if steps < 1:
        raise ValueError("period must be at least one step")
    return lambda iteration: decay ** (iteration // steps)


@SCHEDULER_REGISTRY.register()
def hsivi_stepped(
    timeline: Timeline, warmup: Length = 2500, decay: Share = 0.9, period: Length = 3000
) -> Schedule:
    """Warms up linearly, and multiplies the rate by `decay` after each `period`.

    Args:
        timeline: The run's timeline, which the trainer supplies.
        warmup: The length of the warm-up, in steps or as a length such as `10%`.
        decay: The factor by which the rate falls.
        period: The length between two falls, counted from the start of the run.

    Raises:
        ValueError: If `period` is shorter than one step.
    """
    return _after_warmup(_stairs(timeline, decay, period), timeline.steps(warmup, "warmup"))


@SCHEDULER_REGISTRY.register()
def hsivi_cosine(
    timeline: Timeline, warmup: Length = 2500, decay: Share = 0.9, period: Length = 3000
) -> Schedule:
    """Warms up linearly, then follows half a cosine down to the last rate of `hsivi_stepped`.

    Args:
        timeline: The run's timeline, which the trainer supplies.
        warmup: The length of the warm-up, in steps or as a length such as `10%`.
        decay: The final factor is `decay` to the power of the number of whole periods in the run.
        period: The length of one such period.

    Raises:
        ValueError: If `period` is shorter than one step.
    """
    last = _stairs(timeline, decay, period)(timeline.max_iter)

    def cosine(iteration: int) -> float:
        return last + (1 - last) * (1 + math.cos(math.pi * iteration / timeline.max_iter)) / 2

    return _after_warmup(cosine, timeline.steps(warmup, "warmup"))
