"""Learning-rate schedules: functions from the step to a factor for `SOLVER.BASE_LR`."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import lr_scheduler

from toolkit.config import Length, NonNegative, Share, Timeline
from toolkit.utils import Registry, State

_OF_TORCH = {name.lower(): getattr(lr_scheduler, name) for name in lr_scheduler.__all__}


SCHEDULER_REGISTRY = Registry(
    "scheduler", lambda name: _OF_TORCH.get(name.lower()), "any class of torch.optim.lr_scheduler"
)
"""The learning-rate schedules that `SOLVER.SCHEDULER` can name.

An entry is a class or function that returns a schedule: a callable from the step to a factor for
the learning rate. The entry receives `timeline`, `max_iter` and `cfg` if its signature names them.
The trainer multiplies the factor by the warm-up, so a schedule need not implement warm-up.

A schedule that keeps state must have `state_dict` and `load_state_dict`. A schedule that has
`observe(score)` receives the score of each validation, signed so that higher is better.

An fvcore `ParamScheduler` can be registered unchanged. So can a torch `LRScheduler` with a
parameter named `optimizer`, except `ReduceLROnPlateau`, which `plateau` replaces. torch's own
schedulers are found by name. They step once per update, and `T_max` and `total_steps` default to
the length of the run.
"""

Schedule = Callable[[int], float]


def _half_cosine(progress: float, min_factor: float) -> float:
    return min_factor + (1 - min_factor) * (1 + math.cos(math.pi * progress)) / 2


@SCHEDULER_REGISTRY.register()
def constant() -> Schedule:
    """Keeps the base rate throughout.

    Returns:
        A function that gives the factor 1 for every step.
    """
    return lambda step: 1.0


@SCHEDULER_REGISTRY.register()
def polynomial(timeline: Timeline, power: NonNegative = 0.9, min_factor: Share = 0.001) -> Schedule:
    """Lowers the rate as (1 − progress)^power, down to `min_factor`.

    Progress runs from 0 at the end of the warm-up to 1 at the end of the run.

    Args:
        timeline: the length of the run and of its warm-up. The trainer supplies it.
        power: the exponent. 1 gives a straight line.
        min_factor: the final learning rate, as a fraction of the base rate.

    Returns:
        A function from the step to the factor that multiplies the learning rate.
    """
    return lambda step: min_factor + (1 - min_factor) * (1 - timeline.progress(step)) ** power


@SCHEDULER_REGISTRY.register()
def linear(timeline: Timeline, min_factor: Share = 0.001) -> Schedule:
    """Lowers the rate in a straight line after the warm-up, down to `min_factor`.

    Args:
        timeline: the length of the run and of its warm-up. The trainer supplies it.
        min_factor: the final learning rate, as a fraction of the base rate.

    Returns:
        A function from the step to the factor that multiplies the learning rate.
    """
    return polynomial(timeline, 1.0, min_factor)


@SCHEDULER_REGISTRY.register()
def cosine(timeline: Timeline, min_factor: Share = 0.001) -> Schedule:
    """Lowers the rate along half a cosine after the warm-up, down to `min_factor`.

    Args:
        timeline: the length of the run and of its warm-up. The trainer supplies it.
        min_factor: the final learning rate, as a fraction of the base rate.

    Returns:
        A function from the step to the factor that multiplies the learning rate.
    """
    return lambda step: _half_cosine(timeline.progress(step), min_factor)


@SCHEDULER_REGISTRY.register()
def wsd(timeline: Timeline, decay: Length = "20%", min_factor: Share = 0.001) -> Any:
    """Keeps the base rate after the warm-up, then lowers it in a straight line at the run's end.

    Until the decay, the rate does not depend on the run's length. The trainer keeps the last such
    step as `model_stable.pth`, from which a longer run can go on without its rate jumping back up.

    Args:
        timeline: the length of the run and of its warm-up. The trainer supplies it.
        decay: the length of the decay, in steps (`500`), epochs (`2ep`) or a share of the run.
        min_factor: the final learning rate, as a fraction of the base rate.

    Returns:
        A function from the step to the factor that multiplies the learning rate.

    Raises:
        UserError: if `decay` is not a valid length, or is in epochs and the run has none.
    """
    start = max(timeline.max_iter - timeline.steps(decay, "wsd's decay"), timeline.warmup)
    schedule: Any = linear(replace(timeline, warmup=start), min_factor)
    schedule.decay_start = start
    return schedule


@SCHEDULER_REGISTRY.register()
def multistep(
    timeline: Timeline, milestones: tuple[Length, ...] = ("50%", "75%"), gamma: NonNegative = 0.1
) -> Schedule:
    """Multiplies the rate by `gamma` at each milestone.

    Args:
        timeline: the length of the run and of its warm-up. The trainer supplies it.
        milestones: points in the run, counted from its start and so including the warm-up. Each is
            a number of steps (`500`), of epochs (`30ep`), or a share of the run (`50%`).
        gamma: the factor that each milestone applies.

    Returns:
        A function from the step to the factor that multiplies the learning rate.

    Raises:
        UserError: if a milestone is not a valid length, or is in epochs and the run has none.
    """
    steps = sorted(timeline.steps(milestone, "A milestone") for milestone in milestones)
    return lambda step: gamma ** bisect_right(steps, step)


@SCHEDULER_REGISTRY.register()
def sgdr(
    timeline: Timeline, period: Length = "10ep", growth: float = 1.0, min_factor: Share = 0.001
) -> Schedule:
    """Repeats a cosine decay, returning to the base rate at the start of each cycle.

    Args:
        timeline: the length of the run and of its warm-up. The trainer supplies it.
        period: the length of the first cycle, which starts after the warm-up. It is a number of
            steps (`500`), of epochs (`10ep`), or a share of the run (`25%`).
        growth: each cycle is this many times as long as the one before, rounded down. If `period`
            is a whole number of epochs, so is every cycle.
        min_factor: the learning rate at the end of a cycle, as a fraction of the base rate.

    Returns:
        A function from the step to the factor that multiplies the learning rate.

    Raises:
        ValueError: if `period` is under one step, or `growth` is below 1.
        UserError: if `period` is not a valid length, or is in epochs and the run has none.
    """
    length = timeline.steps(period, "sgdr's period")
    if length < 1 or growth < 1:
        raise ValueError("period must be at least one step, and growth at least 1")
    # Cycles are rounded to this unit, so that a period in whole epochs grows by whole epochs.
    unit = math.gcd(length, timeline.steps_per_epoch or 1) if str(period).endswith("ep") else 1
    starts = [timeline.warmup]
    while starts[-1] <= timeline.max_iter:
        starts.append(starts[-1] + length)
        length = math.floor(length // unit * growth) * unit

    def schedule(step: int) -> float:
        step = min(max(step, timeline.warmup), timeline.max_iter)
        cycle = bisect_right(starts, step)
        start, end = starts[cycle - 1 : cycle + 1]
        return _half_cosine((step - start) / (end - start), min_factor)

    return schedule


@SCHEDULER_REGISTRY.register("plateau")
@dataclass
class ReduceOnPlateau:
    """Multiplies the rate by `gamma` when the validation score stops improving.

    Args:
        gamma: the factor of each reduction, from 0 to 1.
        patience: how many validations in a row may pass without improvement. The next one without
            improvement reduces the rate, and the count starts again.
        threshold: a score is an improvement only if it beats the best score by more than this
            fraction of the best score's magnitude.
        min_factor: the lowest learning rate, as a fraction of the base rate.
    """

    gamma: Share = 0.1
    patience: NonNegative = 2
    threshold: NonNegative = 1e-4
    min_factor: Share = 0.0

    def __post_init__(self) -> None:
        self.factor = 1.0
        self.waited = 0
        self.best: float | None = None

    def __call__(self, step: int) -> float:
        return self.factor

    def observe(self, score: float) -> None:
        """Record the score of one validation. A higher score is better."""
        bar = -math.inf if self.best is None else self.best + abs(self.best) * self.threshold
        self.waited += 1
        if score > bar:
            self.best = score
            self.waited = 0
        elif self.waited > self.patience:
            self.factor = max(self.factor * self.gamma, self.min_factor)
            self.waited = 0

    def state_dict(self) -> State:
        return {"factor": self.factor, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)
