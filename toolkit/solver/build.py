"""An optimizer joined with its schedule."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from fvcore.common.param_scheduler import ParamScheduler
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toolkit.config import CfgNode, Timeline, build_component
from toolkit.config.components import bind, parameters, takes_any_argument
from toolkit.utils import UserError

from .groups import parameter_groups
from .optimizers import OPTIMIZER_REGISTRY
from .schedules import SCHEDULER_REGISTRY, Schedule


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    """What one of a task's optimizers trains. A field left at None follows `SOLVER`.

    Attributes:
        module: the optimizer takes those of its parameters that require a gradient.
        optimizer, scheduler: a name, or `{NAME, ARGS}`.
        lr_multipliers: factors by name pattern, which `SOLVER.LR_MULTIPLIERS` takes priority over.
        no_decay: name patterns that get no weight decay.
    """

    module: nn.Module
    lr: float | None = None
    weight_decay: float | None = None
    optimizer: Any = None
    scheduler: Any = None
    lr_multipliers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    no_decay: Sequence[str] = ()


def build_optimizer(cfg: CfgNode, spec: OptimizerSpec, **offered: Any) -> torch.optim.Optimizer:
    """The optimizer for `spec`, with the rates and decays of its parameter groups set."""
    solver = cfg.SOLVER
    lr = solver.BASE_LR if spec.lr is None else spec.lr
    decay = solver.WEIGHT_DECAY if spec.weight_decay is None else spec.weight_decay
    bound = bind(OPTIMIZER_REGISTRY, spec.optimizer or solver.OPTIMIZER, "SOLVER.OPTIMIZER")
    accepted = _accepted_arguments(bound.factory)
    if decay and "weight_decay" not in accepted:
        raise UserError(
            f"SOLVER.WEIGHT_DECAY is {decay}, but the optimizer {bound.name} takes no "
            "weight_decay. Set it to 0, or choose another optimizer."
        )
    lr, decay = bound.arguments.get("lr", lr), bound.arguments.get("weight_decay", decay)
    bound.arguments |= {k: v for k, v in {"lr": lr, "weight_decay": decay}.items() if k in accepted}
    multipliers = dict(solver.LR_MULTIPLIERS)
    multipliers |= {k: v for k, v in spec.lr_multipliers.items() if k not in multipliers}
    groups = parameter_groups(
        spec.module, multipliers, solver.DECAY_NORMS_AND_BIASES, spec.no_decay
    )
    if not groups:
        raise UserError("There is nothing to train: every parameter is frozen. See SOLVER.FREEZE.")
    for group in groups:
        if (factor := group.pop("lr_multiplier")) != 1:
            group["lr"] = lr * factor
        if not group.pop("decayed") and decay:
            group["weight_decay"] = 0.0
    # An optimizer written for a flat list of parameters works as long as one group is enough.
    params = groups[0]["params"] if [list(group) for group in groups] == [["params"]] else groups
    optimizer: torch.optim.Optimizer = bound.build({"cfg": cfg, **offered, "params": params})
    return optimizer


def _accepted_arguments(factory: Any) -> set[str]:
    """With `**kwargs`, an optimizer also takes what it passes them on to."""
    names = set(parameters(factory))
    if takes_any_argument(factory):
        parents = [
            kind for kind in getattr(factory, "__mro__", ())[1:-1] if "__init__" in vars(kind)
        ]
        passed_on = _accepted_arguments(parents[0]) if parents else {"defaults"}
        names |= {"lr", "weight_decay"} if "defaults" in passed_on else passed_on
    return names


class RateSchedule:
    """Sets an optimizer's learning rates for each step: base rate × warm-up × schedule."""

    def __init__(
        self, cfg: CfgNode, optimizer: torch.optim.Optimizer, timeline: Timeline, spec: Any = None
    ) -> None:
        self.optimizer = optimizer
        self._warmup = timeline.warmup
        self._start, self._power = cfg.SOLVER.WARMUP_FACTOR, cfg.SOLVER.WARMUP_POWER
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        self._base_lr: float = optimizer.defaults.get("lr", optimizer.param_groups[0]["lr"])
        stand_in = torch.optim.SGD([torch.zeros(())], lr=self._base_lr or 1.0)
        schedule = build_component(
            SCHEDULER_REGISTRY,
            spec or cfg.SOLVER.SCHEDULER,
            "SOLVER.SCHEDULER",
            cfg=cfg,
            timeline=timeline,
            max_iter=timeline.max_iter,
            optimizer=stand_in,
        )
        self.schedule: Any = _as_function_of_step(schedule, timeline)

    def factor(self, step: int) -> float:
        factor = float(self.schedule(step))
        if step < self._warmup:
            factor *= self._start + (1 - self._start) * (step / self._warmup) ** self._power
        return factor

    def apply(self, step: int) -> None:
        factor = self.factor(step)
        for group in self.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor

    def current(self) -> float:
        """The rate in use: that of the parameters without a multiplier, if there are any."""
        groups = self.optimizer.param_groups
        return float(min(groups, key=lambda group: group["initial_lr"] != self._base_lr)["lr"])

    def state_dict(self) -> dict[str, Any]:
        return self.schedule.state_dict() if hasattr(self.schedule, "state_dict") else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.schedule.load_state_dict(state)


def _as_function_of_step(schedule: Any, timeline: Timeline) -> Schedule:
    if isinstance(schedule, ParamScheduler):  # it takes progress, and refuses exactly 1
        return lambda step: schedule(min(timeline.progress(step), 1 - 1e-12))
    if isinstance(schedule, ReduceLROnPlateau):
        raise UserError("SOLVER.SCHEDULER: use `plateau` in place of torch's ReduceLROnPlateau.")
    if isinstance(schedule, LRScheduler):
        return _SteppedSchedule(schedule)
    if not callable(schedule):
        raise UserError(f"SOLVER.SCHEDULER must give a function of the step, not {schedule!r}.")
    function: Schedule = schedule
    return function


class _SteppedSchedule:
    """Reads factors off a torch scheduler that drives a stand-in optimizer, once per step.

    On resume it is stepped forward from 0, which needs no saved state and follows a changed config.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        self.step = 0

    def __call__(self, step: int) -> float:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            while self.step < step:
                self.scheduler.step()
                self.step += 1
        optimizer = self.scheduler.optimizer
        return float(optimizer.param_groups[0]["lr"] / optimizer.defaults["lr"])
