"""The optimizer and the learning-rate scheduler that the caller of `fit` built."""

import copy
import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from toolkit.config import Timeline
from toolkit.solver import OPTIMIZER_REGISTRY, SCHEDULER_REGISTRY, OptimizerSpec, build_optimizer
from toolkit.solver.rates import step_quietly
from toolkit.tasks import Task
from toolkit.tasks.lightning import LightningTask
from toolkit.utils import (
    Results,
    Settings,
    UserError,
    did_you_mean,
    log_caveat,
    signature_of,
    tensors_in,
)

from ..loop import HookBase
from .model import GivenModel
from .settings import Arguments, optimizer_settings, scheduler_settings

_SETTINGS = ("scheduler", "interval", "frequency", "monitor", "name", "strict")


def _given_to_fit(name: str, /, **settings: object) -> Any:
    """Records an object that was passed to `fit`. A config cannot build it.

    Args:
        name: the object's class.
        **settings: its settings.

    Returns:
        A constant schedule, beside which `fit` steps the scheduler that it was given.
    """
    if "params" in settings:
        raise UserError(f"SOLVER.OPTIMIZER records a {name} that fit was given. Name another.")
    return lambda step: 1.0


OPTIMIZER_REGISTRY.register_family("given", _given_to_fit)
SCHEDULER_REGISTRY.register_family("given", _given_to_fit)


def _is_name(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, Mapping) and "NAME" in value)


class GivenSolver:
    """`fit`'s arguments `optimizer`, `scheduler` and `lr`, or a LightningModule's own.

    The optimizer's settings and the scheduler are restored when `undo` is closed, so that
    the same objects can be passed again to resume the run.

    Attributes:
        settings: the config values that these arguments settle, by argument.
        schedules: a hook for each scheduler, once `build` has made them.
    """

    def __init__(
        self,
        given: GivenModel,
        optimizer: object,
        scheduler: object,
        lr: float | None,
        undo: ExitStack,
    ) -> None:
        self.lr = lr
        self.schedules = list[GivenSchedule]()
        self.optimizer = None if _is_name(optimizer) else optimizer
        self.scheduler = None if _is_name(scheduler) else _read_scheduler(scheduler)
        self.settings: Arguments = {
            "`lr`": {"SOLVER.BASE_LR": lr},
            "`optimizer`": {"SOLVER.OPTIMIZER": optimizer},
            "`scheduler`": {"SOLVER.SCHEDULER": scheduler},
        }
        if isinstance(given.task, LightningTask):
            if (optimizer, scheduler, lr) != (None, None, None):
                raise UserError(
                    "A LightningModule has configure_optimizers. Leave out `optimizer`, "
                    "`scheduler` and `lr`."
                )
            # This optimizer is only recorded. `build` asks again, once the run's length is known.
            given.task.timeline = Timeline(max_iter=10**6, steps_per_epoch=10**3)
            recorded = optimizer_settings(given.task.configure_optimizers()[0])
            self.settings["configure_optimizers"] = recorded | {
                "SOLVER.SCHEDULER": "constant",
                "SOLVER.WARMUP": 0,
            }
        if self.scheduler:
            self.settings["`scheduler`"] = scheduler_settings(self.scheduler)
            scheduler = self.scheduler["scheduler"]
        if isinstance(scheduler, LRScheduler):
            if optimizer is None:
                self.optimizer = scheduler.optimizer
            undo.callback(scheduler.load_state_dict, copy.deepcopy(scheduler.state_dict()))
        if self.optimizer is not None:
            self.settings["`optimizer`"] = optimizer_settings(self._optimizer_for(given.model))
        if isinstance(self.optimizer, Optimizer):
            groups = list(map(dict, self.optimizer.param_groups))
            if "initial_lr" in groups[0] and not isinstance(scheduler, LRScheduler):
                raise UserError(
                    "A scheduler is attached to the optimizer, and has set its rate. Pass it as "
                    "`scheduler`, or build the optimizer anew."
                )
            undo.callback(_restore, self.optimizer, groups)

    def _optimizer_for(self, module: nn.Module) -> Optimizer:
        optimizer = self.optimizer
        rate = {} if self.lr is None else {"lr": self.lr}
        if rate and not isinstance(getattr(optimizer, "func", optimizer), type):
            raise UserError("The `optimizer` has its own rate. Leave out `lr`, or `optimizer`.")
        if callable(optimizer):
            optimizer = optimizer(
                [each for each in module.parameters() if each.requires_grad], **rate
            )
        if not isinstance(optimizer, Optimizer):
            raise UserError(
                "`optimizer` takes a torch optimizer, a function of the parameters that returns "
                f"one, or a registered name, not {self.optimizer!r:.60}."
            )
        return optimizer

    def build(self, task: Task, spec: OptimizerSpec) -> Optimizer:
        """Return the optimizer for one of the task's specs, and make its schedule."""
        if isinstance(task, LightningTask):
            self.optimizer, scheduler = task.configure_optimizers()
            self.scheduler = _read_scheduler(scheduler)
        if self.optimizer is None:
            optimizer = build_optimizer(task.cfg, spec)
        else:
            optimizer = self._optimizer_for(spec.module)
            _check_parameters(optimizer, spec.module, task)
            _follow_parameters(optimizer)
        if self.scheduler:
            self.schedules.append(GivenSchedule(self.scheduler, optimizer))
        return optimizer


def _check_parameters(optimizer: Optimizer, module: nn.Module, task: Task) -> None:
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    own = set(module.parameters())
    if held.isdisjoint(own) or (len(task.optimizer_specs()) > 1 and held - own):
        raise UserError(
            "A built optimizer must hold this model's parameters, and be its only one. Give a "
            "function of the parameters instead, such as lambda p: torch.optim.SGD(p, 0.1)."
        )
    if any(parameter.requires_grad for parameter in held.difference(task.parameters())):
        raise UserError(
            "The optimizer has parameters that are no part of the model, so they could be neither "
            "saved nor shared between processes. Make them attributes of the model."
        )
    left = [
        name
        for name, p in task.named_parameters()
        if p.requires_grad and p in own and p not in held
    ]
    if left:
        log_caveat(
            "The optimizer lacks %d trainable parameter(s), such as %s, so they do not train. Add "
            "them to it, or freeze them with requires_grad_(False).",
            len(left),
            left[0],
        )


def _follow_parameters(optimizer: Optimizer) -> None:
    """Move an optimizer's state to the device of its parameters, if it is elsewhere."""
    for parameter, state in optimizer.state.items():
        if any(each.ndim and each.device != parameter.device for each in tensors_in(state)):
            # Loading moves it, but also replaces the groups, which a wrapped optimizer may share.
            optimizer.load_state_dict(optimizer.state_dict())
            return


def _restore(optimizer: Optimizer, groups: list[Settings]) -> None:
    for group, values in zip(optimizer.param_groups, groups, strict=False):
        group.pop("initial_lr", None)
        group.update(values)
    _follow_parameters(optimizer)


def _read_scheduler(given: object) -> Settings | None:
    """Return `fit`'s argument `scheduler` as a dict of the form that Lightning uses."""
    if given is None:
        return None
    settings = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    scheduler = settings.get("scheduler")
    if (
        settings.keys() - _SETTINGS
        or settings.get("interval", "step") not in ("step", "epoch")
        or not (isinstance(scheduler, LRScheduler) or callable(scheduler))
    ):
        raise UserError(
            "`scheduler` takes a torch LRScheduler, a function that builds one from the optimizer, "
            'a registered name, or {"scheduler": ..., "interval": "step" or "epoch"}, but not '
            f"{given!r:.80}."
        )
    return settings


class GivenSchedule(HookBase):
    """Gives an optimizer the rates that a plain loop with its scheduler would.

    On resume the scheduler is stepped forward from its start, so that only the scores that a
    `ReduceLROnPlateau` has seen need saving. A scheduler's own state may hold functions.
    """

    def __init__(self, settings: Settings, optimizer: Optimizer) -> None:
        scheduler = settings["scheduler"]
        self.scheduler: Any = scheduler(optimizer) if callable(scheduler) else scheduler
        if getattr(self.scheduler, "optimizer", None) is not optimizer:
            raise UserError("`scheduler` must give a scheduler of the optimizer that trains.")
        self.settings = settings
        self.follows_scores = isinstance(self.scheduler, ReduceLROnPlateau)
        self.scores: list[float] = []
        self._steps = 0
        self._period = settings.get("frequency", 1)
        self._groups = list(map(dict, optimizer.param_groups))

    def check(self, timeline: Timeline, validates: bool) -> None:
        """Refuse a scheduler that this run cannot step as its author meant."""
        name = type(self.scheduler).__name__
        steps_per_epoch = timeline.steps_per_epoch
        if self.follows_scores:
            if not validates:
                raise UserError(f"{name} needs validation data. Give `val`.")
            if self.scheduler.mode == "max" and not self.settings.get("monitor"):
                raise UserError(
                    f'Name the metric that {name} follows: scheduler={{"scheduler": scheduler, '
                    '"monitor": "accuracy"}.'
                )
            return
        if self.settings.get("interval") == "epoch":
            if not steps_per_epoch:
                raise UserError(f"{name} is to step once an epoch, but a stream has no epochs.")
            self._period *= steps_per_epoch
        elif "interval" not in self.settings and _may_count_epochs(self.scheduler, timeline):
            raise UserError(
                f"{name} may count epochs or batches here. Say which is meant: "
                'scheduler={"scheduler": scheduler, "interval": "epoch"}, or "step".'
            )
        needed = timeline.max_iter // self._period
        if getattr(self.scheduler, "total_steps", needed) < needed:
            raise UserError(f"{name} is too short for the run. Give it total_steps={needed}.")

    def before_step(self) -> None:
        groups = self.scheduler.optimizer.param_groups
        # The trainer has just set its own rates.
        for group, values in zip(groups, self._groups, strict=False):
            group.update(values)
        done = len(self.scores) if self.follows_scores else self.trainer.iter
        while self._steps + self._period <= done:
            self._steps += self._period
            step_quietly(self.scheduler, *self.scores[self._steps - 1 : self._steps])
            self._groups = list(map(dict, groups))

    def after_eval(self, results: Results) -> None:
        if self.follows_scores and self.trainer.steps_done:
            metrics = next(iter(results.values()))
            name = self.settings.get("monitor") or "loss"
            if name not in metrics:
                raise UserError(
                    f"The scheduler monitors {name!r}, which the validation does not report. "
                    f"{did_you_mean(name, metrics)}"
                )
            self.scores.append(metrics[name])

    def state_dict(self) -> Settings:
        return {"scores": list(self.scores)} if self.scores else {}

    def load_state_dict(self, state: Settings) -> None:
        self.scores = list(state["scores"])


def _may_count_epochs(scheduler: LRScheduler, timeline: Timeline) -> bool:
    """Return whether a script could have stepped this scheduler once an epoch, with other rates."""
    settings = vars(scheduler)
    steps = timeline.max_iter
    epochs = math.ceil(steps / (timeline.steps_per_epoch or 1))
    if epochs == steps or isinstance(scheduler, OneCycleLR | CyclicLR):  # These are for batches.
        return False
    if "_schedulers" in settings:  # The last part of a sequence lasts until the end of the run.
        return _may_count_epochs(settings["_schedulers"][-1], timeline)
    if "lr_lambdas" in settings:  # Only the name of its argument says what a function counts.
        return "".join(signature_of(settings["lr_lambdas"][0]).parameters).startswith("e")
    if "total_iters" in settings:  # It may be a warm-up, which is short beside the run.
        return settings["total_iters"] <= epochs
    lengths = [settings[key] for key in ("T_max", "T_0", "step_size") if key in settings]
    lengths += settings.get("milestones", ())
    if not lengths:
        return "gamma" in settings
    # Lengths that are far too short for the steps may be those of a script with more epochs.
    return min(lengths) <= epochs or 10 * max(lengths) < steps
