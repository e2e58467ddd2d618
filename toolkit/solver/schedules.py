"""Learning-rate schedules: functions from the step to a factor for `SOLVER.BASE_LR`."""

import bisect
import math
from collections.abc import Callable
from typing import Any

from toolkit.config import Length, Timeline
from toolkit.utils import Registry

SCHEDULER_REGISTRY = Registry("scheduler")
"""Callables that return a schedule, `step -> factor`. They may name `timeline` and `max_iter`.

Warm-up multiplies the result. A schedule with state has `state_dict` and `load_state_dict`; one
with `observe(score)` is told each validation's score, higher being better. An fvcore
`ParamScheduler`, or a torch `LRScheduler` that names `optimizer`, may be registered as it is.
"""

Schedule = Callable[[int], float]


def _check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")


def _half_cosine(progress: float, min_factor: float) -> float:
    return min_factor + (1 - min_factor) * (1 + math.cos(math.pi * progress)) / 2


@SCHEDULER_REGISTRY.register()
def constant() -> Schedule:
    """The base rate throughout."""
    return lambda step: 1.0


@SCHEDULER_REGISTRY.register()
def polynomial(timeline: Timeline, power: float = 0.9, min_factor: float = 0.001) -> Schedule:
    """Falls as (1 − progress)^power to `min_factor`."""
    _check_share("min_factor", min_factor)
    if power < 0:
        raise ValueError(f"power must not be negative, but is {power}")
    return lambda step: min_factor + (1 - min_factor) * (1 - timeline.progress(step)) ** power


@SCHEDULER_REGISTRY.register()
def linear(timeline: Timeline, min_factor: float = 0.001) -> Schedule:
    """Falls in a straight line to `min_factor`."""
    return polynomial(timeline, 1.0, min_factor)


@SCHEDULER_REGISTRY.register()
def cosine(timeline: Timeline, min_factor: float = 0.001) -> Schedule:
    """Falls along half a cosine to `min_factor`."""
    _check_share("min_factor", min_factor)
    return lambda step: _half_cosine(timeline.progress(step), min_factor)


@SCHEDULER_REGISTRY.register()
def multistep(
    timeline: Timeline, milestones: tuple[Length, ...] = ("50%", "75%"), gamma: float = 0.1
) -> Schedule:
    """Multiplies by `gamma` at each milestone, counted from the start of the run."""
    if gamma < 0:
        raise ValueError(f"gamma must not be negative, but is {gamma}")
    steps = sorted(timeline.steps(milestone, "A milestone") for milestone in milestones)
    return lambda step: float(gamma ** bisect.bisect_right(steps, step))


@SCHEDULER_REGISTRY.register()
def sgdr(
    timeline: Timeline, period: Length = "10ep", growth: float = 1.0, min_factor: float = 0.001
) -> Schedule:
    """Cosine cycles with restarts. The first lasts `period`, each next `growth` times as long."""
    _check_share("min_factor", min_factor)
    length = timeline.steps(period, "sgdr's period")
    if length < 1 or growth < 1:
        raise ValueError("period must be at least one step, and growth at least 1")
    unit = timeline.steps(period) if str(period).endswith("ep") else 1
    unit = math.gcd(unit, timeline.steps_per_epoch or 1)  # whole epochs stay whole
    starts = [timeline.warmup]
    while starts[-1] <= timeline.max_iter:
        starts.append(starts[-1] + length)
        length = math.floor(length // unit * growth) * unit

    def schedule(step: int) -> float:
        step = min(max(step, timeline.warmup), timeline.max_iter)
        cycle = bisect.bisect_right(starts, step)
        start, end = starts[cycle - 1 : cycle + 1]
        return _half_cosine((step - start) / (end - start), min_factor)

    return schedule


@SCHEDULER_REGISTRY.register(name="plateau")
class ReduceOnPlateau:
    """Multiplies by `gamma` after more than `patience` validations without a better score."""

    def __init__(
        self,
        gamma: float = 0.1,
        patience: int = 2,
        threshold: float = 1e-4,
        min_factor: float = 0.0,
    ) -> None:
        _check_share("gamma", gamma)
        _check_share("min_factor", min_factor)
        if patience < 0 or threshold < 0:
            raise ValueError("patience and threshold must not be negative")
        self.gamma, self.patience = gamma, patience
        self.threshold, self.min_factor = threshold, min_factor
        self.factor = 1.0
        self.best: float | None = None
        self.waited = 0

    def __call__(self, step: int) -> float:
        return self.factor

    def observe(self, score: float) -> None:
        bar = -math.inf if self.best is None else self.best + abs(self.best) * self.threshold
        if score > bar:
            self.best, self.waited = score, 0
            return
        self.waited += 1
        if self.waited > self.patience:
            self.factor, self.waited = max(self.factor * self.gamma, self.min_factor), 0

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self.factor, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.factor, self.best, self.waited = state["factor"], state["best"], state["waited"]
