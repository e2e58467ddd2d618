"""A task's optimizers, schedules and phases, and the state that a checkpoint keeps of them."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from toolkit.checkpoint.migrations import regroup_optimizer
from toolkit.checkpoint.shards import shard_like
from toolkit.config import Timeline
from toolkit.data import Chunk
from toolkit.engine.parallel.placement import Placement
from toolkit.launch import watchdog
from toolkit.modeling.momentum import MomentumCopy
from toolkit.solver import OptimizerSpec, build_optimizer
from toolkit.solver.audit import check_specs
from toolkit.solver.build import build_with_exempt
from toolkit.solver.optimizers import match_memory_layout
from toolkit.solver.rates import RateSchedule
from toolkit.utils import UserError
from toolkit.utils.errors import CAVEAT
from toolkit.utils.events import EventStorage

from .capture import Capture, obstacle
from .finite import FiniteGuard
from .momentum import Follower
from .phase import PhaseRunner
from .proof import Proof
from .shortcuts import shortcuts_for

logger = logging.getLogger(__name__)


class Optimization:
    """Runs a task's training steps, for the trainer or for a loop of your own.

    For each step, call `prepare` and then `update`. Every rank must make the same calls in the same
    order. Gradient accumulation, mixed precision, gradient sync and clipping follow the task's
    config.

    Args:
        placement: the task on its device, as `place_task` returns it.
        timeline: the length of the run, as `build_timeline` returns it.
        build: a function that makes an optimizer from an `OptimizerSpec`. The default is
            `toolkit.solver.build_optimizer`.
        storage: where losses and gradient norms are logged. The default is a new, empty storage.

    Attributes:
        optimizers: the optimizers, by their names in `Task.optimizer_specs`.
        batch: the batch of the current chunk: the first after `prepare`, the last after `update`.
        phase: the name of the phase that is running, or that ran last.
        proof: which shortcuts are in use, and how each was checked.
        stepped_phases: the names of the phases that have updated weights in the current step.

    Raises:
        UserError: if two phases have the same name, a phase's `every` is below 1, a phase names an
            unknown optimizer, or the `SOLVER` settings do not suit the phases or the optimizers.
    """

    def __init__(
        self,
        placement: Placement,
        timeline: Timeline,
        build: Callable[[OptimizerSpec], torch.optim.Optimizer] | None = None,
        storage: EventStorage | None = None,
    ) -> None:
        task, cfg = placement.task, placement.runtime.cfg
        build, storage = build or functools.partial(build_optimizer, cfg), storage or EventStorage()
        self.placement, self.timeline, self.storage = placement, timeline, storage
        self.rates: dict[str, float] = {}
        self.batch: Any = None
        self.phase = ""
        self.stepped_phases: list[str] = []
        specs, phases = task.optimizer_specs(), task.phases()
        check_specs(cfg, specs)
        if len({phase.name for phase in phases}) != len(phases) or any(p.every < 1 for p in phases):
            raise UserError("A task's phases need distinct names, and `every` of at least 1.")
        self._specs = specs
        self._capture: Capture | None = None
        self.proof = Proof(placement, shortcuts_for(placement))
        self.optimizers = {name: build(spec) for name, spec in specs.items()}
        self.schedules = {
            name: RateSchedule(cfg, self.optimizers[name], timeline, spec.scheduler)
            for name, spec in specs.items()
        }
        self._configured = {name: _settings(each) for name, each in self.optimizers.items()}
        self._frozen = {n: p for n, p in task.named_parameters() if not p.requires_grad}
        self.guard = FiniteGuard(cfg.SOLVER.SKIP_NONFINITE_STEPS, storage)
        self.runners = [
            PhaseRunner(
                phase,
                phases[index + 1 :],
                self.optimizers,
                placement,
                storage,
                self.guard,
                cfg.SOLVER.CLIP_GRAD_NORM,
                suffix=f"/{phase.name}" if len(phases) > 1 else "",
            )
            for index, phase in enumerate(phases)
        ]
        self.followers = [
            Follower(copy, self.phases_that_train(torch.nn.ModuleList(copy.sources)))
            for copy in task.modules()
            if isinstance(copy, MomentumCopy)
        ]
        for name in specs.keys() - {name for phase in phases for name in phase.optimizers}:
            logger.warning(
                "No phase steps the optimizer %r, so its parameters do not train. Name it in the "
                "`optimizers` of a Phase.",
                name,
                extra=CAVEAT,
            )

    def prepare(self, step: int, chunks: list[Chunk]) -> None:
        """Begin a step, and set its learning rates.

        Args:
            step: the number of the step, counted from 0.
            chunks: this rank's chunks of the step, as `TrainLoader.steps` yields them.
        """
        watchdog.beat()
        self.storage.iter = step
        if self.placement.task.step != step:  # Setting a module's attribute is slow.
            self.placement.task.step = step
        self.batch, self.stepped_phases = chunks[0].batch, []
        for schedule in self.schedules.values():
            schedule.apply(step)
        if step == 0:
            for follower in self.followers:
                follower.start()

    def update(
        self, chunks: list[Chunk], after_backward: Sequence[Callable[[], None]] = ()
    ) -> None:
        """Run each phase that is due: its forward and backward passes, then its optimizers.

        The first call begins with the proof of the run's shortcuts, on these chunks.

        Args:
            chunks: this rank's chunks of the step.
            after_backward: functions to call after each phase's backward passes. At that moment the
                gradients are synced and unscaled, but not yet clipped.

        Raises:
            UserError: if a loss is not a single value or depends on no trained parameter, or if the
                proof fails for something that the config asks for.
            RunError: if a loss or gradient is known to be NaN or infinite, and no skips are left.
                On a GPU or with several processes, this may be reported only by the next `check`.
        """
        task, plan = self.placement.task, self.placement.runtime.plan
        if self.proof.is_due:
            self.proof.settle(self.runners, chunks)
            if self.runners and self.placement.runtime.cfg.MODEL.CAPTURE is True:
                self._start_capture(after_backward)
        chunks = self.placement.laid_out(chunks)
        self._note_rates()
        step, schedules = self.storage.iter, self.schedules.values()
        stopped = [p for each in schedules for p in each.stopped(step)]
        resting = [p for each in schedules for p in each.resting(step)] + stopped

        def run_phases(chunks: list[Chunk]) -> None:
            def enter_chunk(index: int) -> None:
                self.batch = chunks[index].batch
                as_planned = len(plan.chunks) == len(chunks)
                rows = plan.rows[plan.chunks[index]] if as_planned else plan.rows
                if task.rows != rows:
                    task.rows = rows

            for runner in self.runners:
                if (step + 1) % runner.phase.every == 0:
                    self.phase = runner.phase.name
                    if runner.run(chunks, enter_chunk, after_backward, resting, stopped):
                        self.stepped_phases.append(self.phase)

        if self._capture:
            self._capture.run(run_phases, chunks, (len(resting), len(stopped)))
            self.batch = chunks[-1].batch
            self.stepped_phases = [runner.phase.name for runner in self.runners]
        else:
            run_phases(chunks)
        self.placement.sync_buffers()
        for follower in self.followers:
            follower.follow(self.stepped_phases, step / self.timeline.max_iter)

    def _start_capture(self, after_backward: object) -> None:
        for runner in self.runners:
            if reason := obstacle(runner, after_backward):
                logger.info("The step stays eager: %s", reason)
                return
        self._capture = Capture(self.runners[0], list(self.optimizers.values()))

    def read_means(self) -> dict[str, float]:
        """Call `check`, then return the means of what was logged since the last call.

        This method is for a loop that has no writers. Every rank must call it.

        Returns:
            The means over steps and ranks by name, such as `loss` and `grad_norm`, together with
                the latest learning rates.
        """
        self.check()
        self.storage.reduce()
        return self.summarize(self.storage.since_row.pop())

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Return `means` with the learning rates added, and the phases' summed losses as `loss`."""
        names = [f"loss{runner.suffix}" for runner in self.runners]
        losses = [means[name] for name in names if name in means]
        return ({"loss": sum(losses)} if losses else {}) | self.rates | means

    def phases_that_train(self, module: torch.nn.Module) -> set[str]:
        """Return the names of the phases whose optimizers hold any parameter of `module`."""
        parameters = set(module.parameters())
        return {each.phase.name for each in self.runners if parameters & set(each.parameters)}

    def _note_rates(self) -> None:
        """Record the current learning rates for the log.

        `lr` is the first optimizer's rate. `lr/NAME` is added for each optimizer if there are
        several, and for the named parameter groups.
        """
        rates = {f"lr/{name}": schedule.current() for name, schedule in self.schedules.items()}
        first = {"lr": next(iter(rates.values()))} if rates else {}
        self.rates = first | (rates if len(rates) > 1 else {})
        for schedule in self.schedules.values():
            if schedule.starts:
                own = schedule.group_rates(self.storage.iter)
                self.rates |= {f"lr/{name}": rate for name, rate in own.items()}

    def check(self) -> None:
        """Raise if training has gone wrong since the last check. Every rank must call this method.

        Raises:
            RunError: if a loss or a gradient norm was NaN or infinite on any rank.
            UserError: if a frozen parameter was made trainable, or a parameter group was added,
                after training began.
        """
        self.guard.check()
        thawed = [name for name, parameter in self._frozen.items() if parameter.requires_grad]
        if thawed or any(
            len(each.param_groups) != len(self._configured[name])
            for name, each in self.optimizers.items()
        ):
            raise UserError(
                f"{thawed[0] if thawed else 'A parameter group'} joined training after the start, "
                "which could be neither synced nor resumed. Start with it trainable, and give it "
                "a START in SOLVER.GROUPS, or let a hook clear requires_grad in before_step."
            )

    def follows_validation(self) -> bool:
        """Return whether any schedule, such as `plateau`, needs validation scores."""
        return any(each.observers() for each in self.schedules.values())

    def observe(self, score: float) -> None:
        """Pass a validation score to the schedules that need one. A higher score must be better."""
        for each in self.schedules.values():
            for observer in each.observers():
                observer.observe(score)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizers, schedules and loss scalers, without copying it."""
        return {
            "optimizers": {name: each.state_dict() for name, each in self.optimizers.items()},
            "configured": self._configured,
            "schedules": {name: each.state_dict() for name, each in self.schedules.items()},
            "scalers": {runner.phase.name: runner.scaler.state_dict() for runner in self.runners},
            "skipped_steps": self.guard.skipped,
            "rates": self.rates,
            "shortcuts": self.proof.verdicts,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned.

        If the config has changed an optimizer's setting since the state was saved, the new value is
        used.

        Raises:
            UserError: if the state does not fit the optimizers.
        """
        for name, optimizer in self.optimizers.items():
            try:
                saved = state["optimizers"][name]
                spec = self._specs[name]
                rebuild = functools.partial(build_with_exempt, self.placement.runtime.cfg, spec)
                if not regroup_optimizer(saved, optimizer, spec.module, rebuild):
                    _apply_changes(saved, state["configured"][name], self._configured[name])
                _load_optimizer(optimizer, saved)
            except (KeyError, ValueError) as error:
                raise UserError(
                    f"The checkpoint's state does not fit the optimizer {name!r} ({error}). To "
                    "start a new run from its weights, set MODEL.WEIGHTS and a new OUTPUT_DIR."
                ) from error
            self.schedules[name].load_state_dict(state["schedules"][name])
        for runner in self.runners:
            if scaler := state["scalers"].get(runner.phase.name):
                runner.scaler.load_state_dict(scaler)
        self.guard.skipped, self.rates = state["skipped_steps"], state["rates"]
        self.proof.verdicts = dict(state["shortcuts"])


def _settings(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    simple = (bool, int, float, type(None))
    return [
        {key: value for key, value in group.items() if isinstance(value, simple)}
        for group in optimizer.param_groups
    ]


def _apply_changes(
    saved: dict[str, Any], earlier: list[dict[str, Any]], now: list[dict[str, Any]]
) -> None:
    """Overwrite the saved settings that the config has changed since the checkpoint was written.

    All other settings keep their saved values, including any that a hook set during training.
    """
    for group, old, new in zip(saved["param_groups"], earlier, now, strict=True):
        group.update({key: value for key, value in new.items() if old.get(key) != value})


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for index, parameter in enumerate(parameters):
        entry = saved["state"].get(index, {})
        for key, value in entry.items():
            entry[key] = shard_like(value, parameter)
    optimizer.load_state_dict(saved)
    match_memory_layout(optimizer)
