"""The training loop. `DefaultTrainer` assembles what it runs on."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from toolkit.checkpoint.checkpointer import periodic_name
from toolkit.config import CfgNode, Timeline
from toolkit.data import BatchPlan, Chunk, TrainLoader
from toolkit.tasks import Task
from toolkit.utils import UserError, comm, seeding, signals
from toolkit.utils.errors import Preempted
from toolkit.utils.events import EventStorage, Kind

from .evaluation import evaluation_mode
from .hooks.base import HookBase
from .hooks.ema import Ema
from .hooks.saving import Saving
from .hooks.timing import StepTimer
from .optimization import Optimization
from .parallel import Parallel
from .runtime import Runtime, explaining_out_of_memory

if TYPE_CHECKING:
    from .training_state import TrainingState

_MOMENTS = (
    *("before_epoch", "before_step", "after_backward"),
    *("after_step", "after_epoch", "after_eval", "_finish_step"),
)


class TrainingLoop:
    """Steps a task's phases and calls the hooks. It knows no model, dataset or task by name.

    Attributes:
        cfg, task, hooks, timeline: as built.
        iter: the current step, from 0. `epoch` is its epoch, from 0.
        steps_done: steps completed, including those before a resume.
        chunks: this rank's chunks of the current step. A hook may replace them in `before_step`.
        phase: the name of the phase that is running, or that ran last.
        stepped_phases: the phases that have updated their weights in the current step.
    """

    cfg: CfgNode
    task: Task
    hooks: list[HookBase]
    timeline: Timeline
    _runtime: Runtime
    _parallel: Parallel
    _loader: TrainLoader
    _optimization: Optimization
    _ema: Ema | None
    _saving: Saving
    _state: "TrainingState"
    _timer: StepTimer

    def __init__(self) -> None:
        self.iter = self.epoch = self.steps_done = 0
        self.chunks: list[Chunk] = []
        self._batch: Any = None
        self.phase = ""
        self.stepped_phases: list[str] = []
        self._storage = EventStorage()
        self._stopped_early = False
        self._validation_pending = False
        self._resumed_rng: dict[str, Any] | None = None
        self._calls: dict[str, list[Callable[..., None]]] = {}

    @property
    def model(self) -> torch.nn.Module:
        """The task's main module, never wrapped."""
        return self.task.model

    @property
    def batch(self) -> Any:
        """The chunk being worked on: the first in `before_step`, and after the update the last."""
        return self._batch

    @batch.setter
    def batch(self, batch: Any) -> None:
        if len(self.chunks) != 1:
            raise UserError(
                "With SOLVER.ACCUMULATION_STEPS a step has several batches, so a hook must replace "
                "trainer.chunks, not trainer.batch."
            )
        self._batch, self.chunks = batch, [Chunk(batch, self.chunks[0].count)]

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """By name. A task with one calls it `model`."""
        return self._optimization.optimizers

    @property
    def plan(self) -> BatchPlan:
        return self._runtime.plan

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def max_iter(self) -> int:
        return self.timeline.max_iter

    @property
    def is_last_step(self) -> bool:
        return self._stopped_early or self.iter + 1 >= self.timeline.max_iter

    def log(self, name: str, value: Any, kind: Kind = "scalar") -> None:
        """Report a value to every writer, as `toolkit.utils.events.log` does."""
        self._storage.put(name, value, kind)

    def stop_early(self) -> None:
        """Make the current step the run's last. Every rank must call it at the same step."""
        self._stopped_early = True

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Use the model as validation does, without affecting training. All ranks must enter.

        Inside, the task is in eval mode, without gradients, with the averaged weights if EMA is
        on, and with random numbers that start from the same seed each time.
        """
        averaged = self._ema.swapped_in() if self._ema else contextlib.nullcontext()
        with (
            self._timer.paused(),
            averaged,
            self._parallel.whole(),
            evaluation_mode(self.task, self._runtime),
        ):
            yield

    def _has_steps_left(self) -> bool:
        return self.steps_done < self.max_iter and not self._stopped_early

    def _begins_epoch(self) -> bool:
        return self.iter == self.epoch * (self.timeline.steps_per_epoch or 0)

    def _ends_epoch(self) -> bool:
        length = self.timeline.steps_per_epoch
        return self.is_last_step or (length is not None and (self.iter + 1) % length == 0)

    def _move_to(self, step: int) -> None:
        self.iter = self._storage.iter = self.task.step = step
        self.epoch = step // self.timeline.steps_per_epoch if self.timeline.steps_per_epoch else 0

    def _call(self, moment: str, *args: Any) -> None:
        for call in self._calls[moment]:
            call(*args)

    def _run(self) -> None:
        """Train to the end. Raises Preempted, after saving, if a signal comes first."""
        for moment in _MOMENTS:
            calls = [getattr(hook, moment) for hook in self.hooks]
            idle = getattr(HookBase, moment)
            self._calls[moment] = [c for c in calls if getattr(c, "__func__", None) is not idle]
        self._start()
        cure = "Raise SOLVER.ACCUMULATION_STEPS, which keeps the batch size, and resume."
        with contextlib.ExitStack() as stack:
            stack.enter_context(explaining_out_of_memory(cure))
            stack.enter_context(signals.interruptions(allowed=False))  # half a step cannot be saved
            if self._validation_pending:
                self._finish_step()
            steps = self._loader.steps(self.steps_done)
            stack.callback(getattr(steps, "close", lambda: None))
            while self._has_steps_left():
                if self._saving.stop_agreed:
                    raise Preempted
                self._run_step(steps)
                self._finish_step()

    def _start(self) -> None:
        plan = self.plan
        if self._has_steps_left() and not self._validation_pending:
            self._move_to(self.steps_done)
        self.task.train()
        # A start's own random numbers must not shift those of the run that it continues.
        seeding.seed_all(seeding.derive_seed(plan.seed, "start", plan.rank))
        for hook in self.hooks:
            hook.before_train()
        if self.steps_done == 0:
            self._state.check()
        if self._resumed_rng is not None:
            seeding.set_rng_state(self._resumed_rng)
        else:
            seeding.seed_all(seeding.derive_seed(plan.seed, "step", self.steps_done, plan.rank))
        self._saving.stop_agreed = comm.any_rank(signals.stop_requested())[0]

    def _run_step(self, steps: Iterator[list[Chunk]]) -> None:
        self._move_to(self.steps_done)
        if self._begins_epoch():
            self._call("before_epoch")
        started = time.perf_counter()
        self.chunks = next(steps)
        loaded = time.perf_counter()
        self._batch = self.chunks[0].batch
        self.stepped_phases = []
        self._optimization.set_rates(self.iter)
        self._call("before_step")
        self._optimization.note_rates()
        for runner in self._optimization.runners:
            if (self.iter + 1) % runner.phase.every == 0:
                self.phase = runner.phase.name
                if runner.run(self.chunks, self._enter_chunk, self._after_backward):
                    self.stepped_phases.append(self.phase)
        self._parallel.sync_buffers()
        self.steps_done += 1
        self._call("after_step")
        self._timer.add(started, loaded)  # after the hooks, since one may wait for the device
        if self._ends_epoch():
            self._call("after_epoch")

    def _enter_chunk(self, index: int) -> None:
        self._batch = self.chunks[index].batch
        chunks = self.plan.chunks
        self.task.rows = self.plan.rows[
            chunks[index] if len(chunks) == len(self.chunks) else slice(None)
        ]

    def _after_backward(self) -> None:
        self._call("after_backward")

    def _finish_step(self) -> None:
        """Validate, write and save. A signal may break the validation off; resume repeats it."""
        mark = self._storage.mark()
        self._validation_pending = False
        try:
            self._call("_finish_step")
        except Preempted:
            self._storage.rewind(mark)
            self._validation_pending = True
            self._state.save([periodic_name(self.iter)])
            raise
