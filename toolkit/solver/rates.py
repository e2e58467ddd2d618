"""Setting an optimizer's learning rates at each step."""

import dataclasses
import warnings
from typing import Any

import torch
from fvcore.common.param_scheduler import ParamScheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toolkit.config import CfgNode, Timeline
from toolkit.config.components import bind
from toolkit.utils import UserError

from .groups import GROUP_NAME
from .named_groups import read_groups
from .schedules import SCHEDULER_REGISTRY

_CYCLED = ("momentum", "betas")  # the settings, besides the rate, that torch's schedulers change


class RateSchedule:
    """Sets the rate of each parameter group for a step: its initial rate × warm-up × schedule.

    Attributes:
        schedule: the schedule of all parameter groups that have none of their own.
        by_group: the schedule of each `SOLVER.GROUPS` entry that sets `SCHEDULER` or `STOP`, by its
            name.
        starts: the first step at which each `SOLVER.GROUPS` entry trains, by its name.
        stops: the first step at which an entry no longer trains, for each entry that sets `STOP`.
    """

    def __init__(
        self, cfg: CfgNode, optimizer: torch.optim.Optimizer, timeline: Timeline, spec: Any = None
    ) -> None:
        self.optimizer, self._cfg, self._timeline = optimizer, cfg, timeline
        self._start, self._power = cfg.SOLVER.WARMUP_FACTOR, cfg.SOLVER.WARMUP_POWER
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        self._base_lr: float = optimizer.defaults.get("lr", optimizer.param_groups[0]["lr"])
        present = {group.get(GROUP_NAME) for group in optimizer.param_groups}
        named = [group for group in read_groups(cfg) if group.NAME in present]
        key = "SOLVER.GROUPS: the {} of {}".format
        self.starts = {g.NAME: timeline.steps(g.START, key("START", g.NAME)) for g in named}
        self.stops = {g.NAME: timeline.steps(g.STOP, key("STOP", g.NAME)) for g in named if g.STOP}
        for name, stop in self.stops.items():
            if stop <= self.starts[name]:
                raise UserError(f"{key('STOP', name)} is step {stop}. Set it later than its START.")
        main = spec or cfg.SOLVER.SCHEDULER
        own = {
            group.NAME: group.SCHEDULER if group.SCHEDULER.NAME else main
            for group in named
            if group.SCHEDULER.NAME or group.STOP
        }
        self._owners = set(own)
        self.by_group = {n: self._build(each, n, key("SCHEDULER", n)) for n, each in own.items()}
        self.schedule: Any = self._build(main, None, "SOLVER.SCHEDULER")

    def _build(self, spec: Any, owner: str | None, key: str) -> Any:
        timeline = self._timeline
        if owner in self.stops:
            timeline = dataclasses.replace(timeline, max_iter=self.stops[owner])
        own = {
            index: group
            for index, group in enumerate(self.optimizer.param_groups)
            if owner == (group[GROUP_NAME] if group.get(GROUP_NAME) in self._owners else None)
        }
        stand_in = _stand_in(list(own.values()) or [{"lr": self._base_lr or 1.0}])
        bound = bind(SCHEDULER_REGISTRY, spec, key)
        offered = {"cfg": self._cfg, "timeline": timeline, "optimizer": stand_in}
        offered |= dict.fromkeys(["max_iter", "T_max", "total_steps"], timeline.max_iter)
        if "epochs" in bound.arguments:  # OneCycleLR would prefer `total_steps` to it.
            del offered["total_steps"]
        schedule = bound.build(offered)
        # fvcore's schedulers take the progress of the run, which must be below 1.
        if isinstance(schedule, ParamScheduler):
            return lambda step: schedule(min(timeline.progress(step), 1 - 1e-12))
        if isinstance(schedule, ReduceLROnPlateau):
            raise UserError(f"{key}: use `plateau` in place of torch's ReduceLROnPlateau.")
        if isinstance(schedule, LRScheduler):
            return _TorchSchedule(schedule, self._base_lr or 1.0, own)
        if not callable(schedule):
            raise UserError(f"{key} must give a function of the step, not {schedule!r}.")
        return schedule

    def _warmup(self, step: int) -> float:
        if step >= self._timeline.warmup:
            return 1.0
        return float(
            self._start + (1 - self._start) * (step / self._timeline.warmup) ** self._power
        )

    def apply(self, step: int) -> None:
        """Set the learning rate of every parameter group for `step`."""
        factor = self.schedule(step)
        for index, group in enumerate(self.optimizer.param_groups):
            name, own = group.get(GROUP_NAME), factor
            schedule = self.by_group.get(name, self.schedule)
            if step >= self.stops.get(name, step + 1):
                own = 0.0
            elif isinstance(schedule, _TorchSchedule):
                own = schedule.apply(step, index, group)
            elif name in self.by_group:
                own = schedule(step)
            own = float(own) * self._warmup(step)
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * own

    def resting(self, step: int) -> list[torch.Tensor]:
        """The parameters whose group has not reached its `START`."""
        return self._members({name for name, start in self.starts.items() if step < start})

    def stopped(self, step: int) -> list[torch.Tensor]:
        """The parameters whose group has reached its `STOP`."""
        return self._members({name for name, stop in self.stops.items() if step >= stop})

    def _members(self, names: set[str]) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups
        return [p for group in groups if group.get(GROUP_NAME) in names for p in group["params"]]

    def current(self) -> float:
        """The current learning rate, taken from a group without a multiplier if there is one."""
        groups = self.optimizer.param_groups
        main = min(groups, key=lambda g: (GROUP_NAME in g, g["initial_lr"] != self._base_lr))
        return float(main["lr"])

    def group_rates(self, step: int) -> dict[str, float]:
        """The highest rate in each entry of `SOLVER.GROUPS`, or 0 before the entry's `START`."""
        rates = dict.fromkeys(self.starts, 0.0)
        for group in self.optimizer.param_groups:
            name = group.get(GROUP_NAME)
            if name in rates and step >= self.starts[name]:
                rates[name] = max(rates[name], float(group["lr"]))
        return rates

    def observers(self) -> list[Any]:
        """The schedules that have an `observe` method to receive validation scores."""
        return [s for s in (self.schedule, *self.by_group.values()) if hasattr(s, "observe")]

    def state_dict(self) -> dict[str, Any]:
        states: dict[str, Any] = {
            name: each.state_dict() if hasattr(each, "state_dict") else {}
            for name, each in {"": self.schedule, **self.by_group}.items()
        }
        return states if self.by_group else states[""]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, own in (state if self.by_group else {"": state}).items():
            if own:
                self.by_group.get(name, self.schedule).load_state_dict(own)


def step_quietly(scheduler: Any, *score: float) -> None:
    """Step a torch scheduler, without its warning that the optimizer has not stepped before it."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        scheduler.step(*score)


def _stand_in(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """A dummy optimizer with the settings of `groups`, for a torch scheduler to modify."""
    left_out = ("params", "param_names", "initial_lr")
    copies = [{k: v for k, v in group.items() if k not in left_out} for group in groups]
    optimizer = torch.optim.SGD(
        [{**g, "params": [torch.zeros(())]} for g in copies], groups[0]["lr"]
    )
    if all("betas" in group for group in groups):
        optimizer.defaults["betas"] = groups[0]["betas"]
    return optimizer


class _TorchSchedule:
    """Runs a torch scheduler on a dummy optimizer, and copies the results to the real groups.

    On resume the scheduler is stepped forward from step 0. It therefore needs no saved state, and a
    change to the config takes effect.

    Args:
        scheduler: a scheduler that was built on the optimizer from `_stand_in`.
        base_lr: the real optimizer's learning rate, without any multiplier.
        groups: the real groups that the dummy copies, by their index in the real optimizer.
    """

    def __init__(
        self, scheduler: LRScheduler, base_lr: float, groups: dict[int, dict[str, Any]]
    ) -> None:
        self.scheduler, self.step = scheduler, 0
        copies = scheduler.optimizer.param_groups
        self._copies = dict(zip(groups, copies, strict=False))
        self._bases = {index: group["lr"] or base_lr for index, group in groups.items()}
        self._first_base = next(iter(self._bases.values()), base_lr)
        self._latest = {i: {k: g[k] for k in _CYCLED if k in g} for i, g in groups.items()}
        # A scheduler may give all groups one absolute rate, as OneCycleLR does with max_lr. Measure
        # that rate against the base rate, so that each group keeps its multiplier.
        if len({copy["lr"] for copy in copies}) == 1 and copies[0]["lr"]:
            self._bases = dict.fromkeys(groups, base_lr if len(groups) > 1 else self._first_base)

    def __call__(self, step: int) -> float:
        while self.step < step:
            step_quietly(self.scheduler)
            self.step += 1
        return float(self.scheduler.optimizer.param_groups[0]["lr"] / self._first_base)

    def apply(self, step: int, index: int, group: dict[str, Any]) -> float:
        """Copy any momentum that the scheduler has set into `group`, and return its rate factor."""
        factor = self(step)
        if index not in self._copies:
            return factor
        copy = self._copies[index]
        latest = self._latest[index]
        for name, value in latest.items():
            if copy[name] != value:
                group[name] = latest[name] = copy[name]
        return float(copy["lr"] / self._bases[index])
