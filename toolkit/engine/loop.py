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
from toolkit.utils import comm, seeding, signals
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

_CLOSING_MOMENTS = ("after_step", "after_epoch", "_finish_step")
_MOMENTS = ("before_epoch", "before_step", "after_backward", "after_eval", *_CLOSING_MOMENTS)


class TrainingLoop:
    """Steps a task's phases and calls the hooks. It knows no model, dataset or task by name.

    Attributes:
        cfg, task, hooks, timeline: as built.
        iter: the current step, from 0. `epoch` is its epoch, from 0.
        steps_done: steps completed, including those before a resume.
        chunks: this rank's chunks of the current step. A hook may replace them in `before_step`.
        batch: the chunk being worked on: the first in `before_step`, and later the last.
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
        self.batch: Any = None
        self.phase = ""
        self.stepped_phases: list[str] = []
        self._storage = EventStorage()
        self._stopped_early = False
        self._next_call: str | None = None  # where in a step's closing calls a signal broke off
        self._resumed_rng: dict[str, Any] | None = None
        self._calls: dict[str, list[Callable[..., None]]] = {}

    @property
    def model(self) -> torch.nn.Module:
        """The task's main module, never wrapped."""
        return self.task.model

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
        with averaged, self._parallel.whole(), evaluation_mode(self.task, self._runtime):
            yield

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
        if self._next_call is not None:
            self._close_step()
        cure = "Raise SOLVER.ACCUMULATION_STEPS, which keeps the batch size, and resume."
        with contextlib.ExitStack() as stack:
            stack.enter_context(explaining_out_of_memory(cure))
            steps = self._loader.steps(self.steps_done)
            stack.callback(getattr(steps, "close", lambda: None))
            while self.steps_done < self.max_iter and not self._stopped_early:
                if self._saving.stop_agreed:
                    raise Preempted
                self._run_step(steps)
                self._close_step()

    def _start(self) -> None:
        plan = self.plan
        if self._next_call is None and self.steps_done < self.max_iter and not self._stopped_early:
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
        with signals.interruptions(allowed=False):  # half a step could not be saved
            if self._begins_epoch():
                self._call("before_epoch")
            started = time.perf_counter()
            self.chunks = next(steps)
            loaded = time.perf_counter()
            self.batch = self.chunks[0].batch
            self.stepped_phases = []
            self._optimization.set_rates(self.iter)
            self._call("before_step")
            for runner in self._optimization.runners:
                if (self.iter + 1) % runner.phase.every == 0:
                    self.phase = runner.phase.name
                    if runner.run(self.chunks, self._enter_chunk, self._after_backward):
                        self.stepped_phases.append(self.phase)
            self._parallel.sync_buffers()
        self.steps_done += 1
        self._timer.add(started, loaded)

    def _enter_chunk(self, index: int) -> None:
        self.batch = self.chunks[index].batch
        chunks = self.plan.chunks
        self.task.rows = self.plan.rows[
            chunks[index] if len(chunks) == len(self.chunks) else slice(None)
        ]

    def _after_backward(self) -> None:
        self._call("after_backward")

    def _close_step(self) -> None:
        """Make the calls that follow an update. A signal may break one off; resume repeats it."""
        skip_to, self._next_call = self._next_call, None
        for moment in _CLOSING_MOMENTS:
            if moment == "after_epoch" and not self._ends_epoch() and moment not in (skip_to or ""):
                continue
            for index, call in enumerate(self._calls[moment]):
                if skip_to is not None and skip_to != f"{moment}:{index}":
                    continue
                skip_to, mark = None, self._storage.mark()
                try:
                    call()
                except Preempted:
                    self._storage.rewind(mark)
                    self._next_call = f"{moment}:{index}"
                    self._state.save([periodic_name(self.iter)])
                    raise
