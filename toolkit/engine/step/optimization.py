"""A task's optimizers, schedules and phases, and the state that a checkpoint keeps of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from toolkit.checkpoint.migrations import regroup_optimizer
from toolkit.checkpoint.shards import local, shard_like
from toolkit.config import Timeline
from toolkit.data import Chunk
from toolkit.launch import watchdog
from toolkit.modeling import MomentumCopy
from toolkit.solver.build import OptimizerSpec, build_optimizer, build_with_exempt, check_specs
from toolkit.solver.optimizers import match_memory_layout
from toolkit.solver.rates import RateSchedule
from toolkit.tasks import Phase
from toolkit.utils import (
    Batch,
    Metrics,
    Settings,
    State,
    UserError,
    did_you_mean,
    events,
    log_caveat,
    torch_compat,
)

from ..parallel.placement import Placement
from .capture import Capture, start_capture
from .finite import FiniteGuard
from .phase import Calls, PhaseRunner
from .proof import Proof
from .shortcuts import shortcuts_for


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

    batch: Batch = None
    phase = ""
    _capture: Capture | None = None

    def __init__(
        self,
        placement: Placement,
        timeline: Timeline,
        build: Callable[[OptimizerSpec], Optimizer] | None = None,
        storage: events.EventStorage | None = None,
    ) -> None:
        task = placement.task
        cfg = placement.runtime.cfg
        self.placement = placement
        self.timeline = timeline
        self.storage = storage or events.EventStorage()
        self.rates: dict[str, float] = {}
        self.stepped_phases: list[str] = []
        self._specs = task.optimizer_specs()
        phases = task.phases()
        check_specs(cfg, self._specs)
        _check_phases(phases, self._specs)
        self.proof = Proof(placement, shortcuts_for(placement))
        build = build or partial(build_optimizer, cfg)
        self.optimizers = {name: build(spec) for name, spec in self._specs.items()}
        self.schedules = {
            name: RateSchedule(cfg, self.optimizers[name], timeline, spec.scheduler)
            for name, spec in self._specs.items()
        }
        self._configured = {name: _settings(each) for name, each in self.optimizers.items()}
        self._frozen = {n: p for n, p in task.named_parameters() if not p.requires_grad}
        self.guard = FiniteGuard(cfg.SOLVER.SKIP_NONFINITE_STEPS, self.storage)
        self.runners = [
            PhaseRunner(phase, phases, self.optimizers, placement, self.guard) for phase in phases
        ]
        self._momentum_copies = {
            copy: self.phases_that_train(torch.nn.ModuleList(copy.sources))
            for copy in task.modules()
            if isinstance(copy, MomentumCopy)
        }

    def prepare(self, step: int, chunks: list[Chunk]) -> None:
        """Begin a step, and set its learning rates.

        Args:
            step: the number of the step, counted from 0.
            chunks: this rank's chunks of the step, as `TrainLoader.steps` yields them.
        """
        watchdog.beat()
        # A module's own __setattr__ is slow.
        self.storage.iter = vars(self.placement.task)["step"] = step
        self.batch = chunks[0].batch
        self.stepped_phases = []
        for schedule in self.schedules.values():
            schedule.apply(step)
        if step == 0:  # The copies were made before `MODEL.WEIGHTS` was loaded.
            for copy in self._momentum_copies:
                _follow(copy, momentum=0)

    def update(self, chunks: list[Chunk], after_backward: Calls = ()) -> None:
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
        placement = self.placement
        plan = placement.runtime.plan
        step = self.storage.iter
        if self.proof.is_due:
            self.proof.settle(self.runners, chunks)
            if self.runners and placement.runtime.cfg.MODEL.CAPTURE is True:
                self._capture = start_capture(
                    self.runners, [*self.optimizers.values()], after_backward
                )
        chunks = placement.laid_out(chunks)
        # `lr` is the first optimizer's rate. The others and the named groups are logged by name.
        self.rates = {}
        resting = []
        stopped = []
        for name, schedule in self.schedules.items():
            self.rates.setdefault("lr", schedule.current())
            if len(self.schedules) > 1:
                self.rates[f"lr/{name}"] = schedule.current()
            if schedule.starts:
                self.rates |= {f"lr/{key}": lr for key, lr in schedule.group_rates(step).items()}
                stopped += schedule.stopped(step)
                resting += schedule.resting(step)
        resting += stopped

        def run_phases(chunks: list[Chunk]) -> None:
            def enter_chunk(index: int) -> None:
                self.batch = chunks[index].batch
                as_planned = len(plan.chunks) == len(chunks)
                rows = plan.rows[plan.chunks[index]] if as_planned else plan.rows
                if placement.task.rows != rows:
                    placement.task.rows = rows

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
        placement.sync_buffers()
        for copy, phases in self._momentum_copies.items():
            if phases.intersection(self.stepped_phases):
                _follow(copy, copy.momentum_at(step / self.timeline.max_iter))

    def read_means(self) -> Metrics:
        """Call `check`, then return the means of what was logged since the last call.

        This method is for a loop that has no writers. Every rank must call it.

        Returns:
            The means over steps and ranks by name, such as `loss` and `grad_norm`, together with
                the latest learning rates.
        """
        self.check()
        self.storage.reduce()
        return self.summarize(self.storage.since_row.pop())

    def summarize(self, means: Metrics) -> Metrics:
        """Return `means` with the learning rates added, and the phases' summed losses as `loss`."""
        names = [f"loss{runner.suffix}" for runner in self.runners]
        losses = [means[name] for name in names if name in means]
        return ({"loss": sum(losses)} if losses else {}) | self.rates | means

    def phases_that_train(self, module: torch.nn.Module) -> set[str]:
        """Return the names of the phases whose optimizers hold any parameter of `module`."""
        parameters = set(module.parameters())
        return {each.phase.name for each in self.runners if parameters & set(each.parameters)}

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

    def observers(self) -> list[Any]:
        """Return the schedules, such as `plateau`, whose `observe` takes each validation score."""
        return [observer for each in self.schedules.values() for observer in each.observers()]

    def state_dict(self) -> State:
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

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` returned.

        If the config has changed an optimizer's setting since the state was saved, the new value is
        used.

        Raises:
            UserError: if the state does not fit the optimizers.
        """
        cfg = self.placement.runtime.cfg
        for name, optimizer in self.optimizers.items():
            try:
                saved = state["optimizers"][name]
                spec = self._specs[name]
                rebuild = partial(build_with_exempt, cfg, spec)
                if not regroup_optimizer(saved, optimizer, spec.module, rebuild):
                    # All other settings keep their saved values, including any that a hook set.
                    changes = zip(state["configured"][name], self._configured[name], strict=True)
                    for group, (old, new) in zip(saved["param_groups"], changes, strict=True):
                        group.update(new.items() - old.items())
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
        self.guard.skipped = state["skipped_steps"]
        self.rates = state["rates"]
        self.proof.verdicts = state["shortcuts"]


def _check_phases(phases: list[Phase], specs: Mapping[str, OptimizerSpec]) -> None:
    if len({phase.name for phase in phases}) != len(phases) or any(p.every < 1 for p in phases):
        raise UserError("A task's phases need distinct names, and `every` of at least 1.")
    stepped = {name: phase.name for phase in phases for name in phase.optimizers}
    for name in stepped.keys() - specs:
        raise UserError(
            f"The phase {stepped[name]} steps {name!r}, not in optimizer_specs(). "
            f"{did_you_mean(name, specs)}"
        )
    for name in specs.keys() - stepped:
        log_caveat(
            "No phase steps the optimizer %r, so its parameters do not train. Name it in the "
            "`optimizers` of a Phase.",
            name,
        )


@torch.no_grad()
def _follow(copy: MomentumCopy, momentum: float) -> None:
    """Move a copy's weights towards their sources. FSDP shards both alike, so shards suffice."""
    own, followed = (list(map(local, side)) for side in zip(*copy.pairs(), strict=True))
    torch_compat.foreach_lerp_(own, followed, 1 - momentum)


def _settings(optimizer: Optimizer) -> list[Settings]:
    return [
        {key: value for key, value in group.items() if isinstance(value, int | float | None)}
        for group in optimizer.param_groups
    ]


def _load_optimizer(optimizer: Optimizer, saved: State) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for index, parameter in enumerate(parameters):
        entry = saved["state"].get(index, {})
        entry |= {key: shard_like(value, parameter) for key, value in entry.items()}
    optimizer.load_state_dict(saved)
    match_memory_layout(optimizer)
