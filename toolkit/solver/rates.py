"""Setting an optimizer's learning rates at each step."""

import math
import warnings
from dataclasses import replace
from typing import Any

import torch
from fvcore.common.param_scheduler import ParamScheduler
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toolkit.config import CfgNode, Timeline
from toolkit.config.components import bind
from toolkit.utils import State, UserError

from .base import Group
from .groups import GROUP_NAME, read_groups
from .schedules import SCHEDULER_REGISTRY


class RateSchedule:
    """Sets the rate of each parameter group for a step: its initial rate × warm-up × schedule.

    Attributes:
        schedules: the schedule of each `SOLVER.GROUPS` entry that sets `SCHEDULER` or `STOP`, by
            its name, and under "" that of all other parameter groups.
        schedule: the one under "".
        starts: the first step at which each `SOLVER.GROUPS` entry trains, by its name.
        stops: the first step at which an entry no longer trains, for each entry that sets `STOP`.
    """

    def __init__(
        self,
        cfg: CfgNode,
        optimizer: torch.optim.Optimizer,
        timeline: Timeline,
        spec: object = None,
    ) -> None:
        self.optimizer = optimizer
        self._timeline = timeline
        self._start = cfg.SOLVER.WARMUP_FACTOR
        self._power = cfg.SOLVER.WARMUP_POWER
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._base_lr: float = optimizer.defaults.get("lr", optimizer.param_groups[0]["lr"])
        self.starts: dict[str, int] = {}
        self.stops: dict[str, int] = {}
        self.schedules: dict[str, Any] = {"": spec or cfg.SOLVER.SCHEDULER}
        for name, entry in read_groups(cfg).items():
            if not self._groups(name):
                continue
            key = f"SOLVER.GROUPS: the STOP of {name}"
            self.starts[name] = timeline.steps(entry.START, f"SOLVER.GROUPS: the START of {name}")
            if entry.STOP:
                stop = self.stops[name] = timeline.steps(entry.STOP, key)
                if stop <= self.starts[name]:
                    raise UserError(f"{key} is step {stop}. Set it later than its START.")
                self.schedules[name] = self.schedules[""]
            if entry.SCHEDULER.NAME:
                self.schedules[name] = entry.SCHEDULER
        self.schedules = {
            name: self._build(cfg, name, each) for name, each in self.schedules.items()
        }
        self.schedule = self.schedules[""]

    def _groups(self, name: str) -> list[Group]:
        """Return the parameter groups of an entry of `SOLVER.GROUPS`."""
        return [group for group in self.optimizer.param_groups if group.get(GROUP_NAME) == name]

    def _following(self, name: str) -> list[Group]:
        """Return the parameter groups that follow one of the `schedules`."""
        if name:
            return self._groups(name)
        return [g for g in self.optimizer.param_groups if g.get(GROUP_NAME) not in self.schedules]

    def _build(self, cfg: CfgNode, name: str, spec: object) -> Any:
        key = f"SOLVER.GROUPS: the SCHEDULER of {name}" if name else "SOLVER.SCHEDULER"
        length = self.stops.get(name, self._timeline.max_iter)
        timeline = replace(self._timeline, max_iter=length)
        # A torch scheduler changes its optimizer, so it gets one with copies of the groups.
        groups = self._following(name) or [{"lr": self._base_lr}]
        stand_in = torch.optim.SGD([group | {"params": []} for group in groups], groups[0]["lr"])
        if all("betas" in group for group in groups):
            stand_in.defaults["betas"] = groups[0]["betas"]
        bound = bind(SCHEDULER_REGISTRY, spec, key)
        offered = {
            "cfg": cfg,
            "timeline": timeline,
            "optimizer": stand_in,
            "max_iter": length,
            "T_max": length,
        }
        if "epochs" not in bound.arguments:  # OneCycleLR would prefer `total_steps` to it.
            offered["total_steps"] = length
        schedule = bound.build(offered)
        # fvcore's schedulers take the progress of the run, which must be below 1.
        if isinstance(schedule, ParamScheduler):
            return lambda step: schedule(min(timeline.progress(step), 1 - 1e-12))
        if isinstance(schedule, ReduceLROnPlateau):
            raise UserError(f"{key}: use `plateau` in place of torch's ReduceLROnPlateau.")
        if isinstance(schedule, LRScheduler):
            return _TorchSchedule(schedule, groups, self._base_lr or 1.0)
        if not callable(schedule):
            raise UserError(f"{key} must give a function of the step, not {schedule!r}.")
        return schedule

    def apply(self, step: int) -> None:
        """Set the learning rate of every parameter group for `step`."""
        warmup = 1.0
        if step < self._timeline.warmup:
            warmup = self._start + (1 - self._start) * (step / self._timeline.warmup) ** self._power
        for name, schedule in self.schedules.items():
            groups = self._following(name)
            if step >= self.stops.get(name, math.inf):
                factors = [0.0] * len(groups)
            elif isinstance(schedule, _TorchSchedule):
                factors = schedule.advance(step, groups)
            else:
                factors = [schedule(step)] * len(groups)
            for group, factor in zip(groups, factors, strict=False):
                initial: Any = group.setdefault("initial_lr", group["lr"])
                group["lr"] = initial * (float(factor) * warmup)

    def resting(self, step: int) -> list[Tensor]:
        """Return the parameters whose group has not reached its `START`."""
        return self._members([name for name, start in self.starts.items() if step < start])

    def stopped(self, step: int) -> list[Tensor]:
        """Return the parameters whose group has reached its `STOP`."""
        return self._members([name for name, stop in self.stops.items() if step >= stop])

    def _members(self, names: list[str]) -> list[Tensor]:
        return [p for name in names for group in self._groups(name) for p in group["params"]]

    def current(self) -> float:
        """Return the current learning rate, from a group without a multiplier if there is one."""
        groups = self.optimizer.param_groups
        return float(
            min(groups, key=lambda g: (GROUP_NAME in g, g["initial_lr"] != self._base_lr))["lr"]
        )

    def group_rates(self, step: int) -> dict[str, float]:
        """Return the highest rate in each entry of `SOLVER.GROUPS`, or 0 before its `START`."""
        return {
            name: max(float(group["lr"]) for group in self._groups(name)) if step >= start else 0.0
            for name, start in self.starts.items()
        }

    def observers(self) -> list[Any]:
        """Return the schedules that have an `observe` method to receive validation scores."""
        return [each for each in self.schedules.values() if hasattr(each, "observe")]

    def state_dict(self) -> State:
        states: State = {
            name: getattr(each, "state_dict", dict)() for name, each in self.schedules.items()
        }
        return states if len(states) > 1 else states[""]

    def load_state_dict(self, state: State) -> None:
        for name, own in (state if len(self.schedules) > 1 else {"": state}).items():
            if own:
                self.schedules.get(name, self.schedule).load_state_dict(own)


def step_quietly(scheduler: Any, *score: float) -> None:
    """Step a torch scheduler, without its warning that the optimizer has not stepped before it."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        scheduler.step(*score)


class _TorchSchedule:
    """Runs a torch scheduler on copies of some parameter groups, and passes on the results.

    On resume the scheduler is stepped forward from step 0. It therefore needs no saved state, and a
    change to the config takes effect.

    Args:
        scheduler: a scheduler whose optimizer has the copies.
        groups: the real groups.
        base_lr: the real optimizer's learning rate, without any multiplier.
    """

    def __init__(self, scheduler: LRScheduler, groups: list[Group], base_lr: float) -> None:
        self.scheduler = scheduler
        self.step = 0
        self._latest = list(map(dict, groups))
        self._bases = [group["lr"] or base_lr for group in groups]
        # A scheduler may give all groups one absolute rate, as OneCycleLR does with max_lr. Measure
        # that rate against the base rate, so that each group keeps its multiplier.
        first, *others = [copy["lr"] for copy in scheduler.optimizer.param_groups]
        if first and set(others) == {first}:
            self._bases = [base_lr] * len(groups)

    def advance(self, step: int, groups: list[Group]) -> list[float]:
        """Give the groups any momentum that the scheduler has set, and return their factors."""
        while self.step < step:
            step_quietly(self.scheduler)
            self.step += 1
        copies = self.scheduler.optimizer.param_groups
        for group, copy, latest in zip(groups, copies, self._latest, strict=False):
            for name in latest.keys() & {"momentum", "betas"}:
                if copy[name] != latest[name]:
                    group[name] = latest[name] = copy[name]
        return [copy["lr"] / base for copy, base in zip(copies, self._bases, strict=True)]
