"""The training loop. `DefaultTrainer` assembles a whole run around it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from toolkit.data import BatchPlan, Chunk, TrainLoader
from toolkit.tasks import Task
from toolkit.tasks.modes import chosen_modes
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, seeding, signals
from toolkit.utils.device import explaining_out_of_memory
from toolkit.utils.errors import Preempted
from toolkit.utils.events import Kind

from .assembly import build_timeline, place_task
from .hooks.base import FinishingHook, HookBase
from .progress import Progress
from .runtime import Runtime
from .scoring.scorer import Scorer
from .step.optimization import Optimization
from .step.timing import StepTimer

_MOMENTS = ("before_epoch", "before_step", "after_backward", "after_step", "after_epoch")


class TrainingLoop:
    """Runs a task's training steps and calls the hooks, and does nothing else.

    The loop writes no files, evaluates nothing and keeps no moving average: `DefaultTrainer` adds
    those as hooks. Hooks get the loop as `self.trainer`, with the interface
    `toolkit.engine.protocol.Trainer`.

    Args:
        task: the task to train. Its `cfg` sets the length of the run and the optimizers.
        loader: the source of each step's chunks, as `Task.build_train_loader` returns it.
        hooks: the hooks, in the order in which they are called.
        optimization: the `Optimization` of a task that is already placed. By default the loop
            places the task and builds one from the task's config.

    Attributes:
        cfg: the run's config.
        task: the task that is trained.
        hooks: the list of hooks, which may be changed until `train` is called.
        timeline: the run's length in steps, and the steps per epoch.
        output_dir: `OUTPUT_DIR`, as a path.
        train_dataset: the training dataset, or None if there is none.
        chunks: this rank's chunks of the current step. A hook may replace them in `before_step`.
    """

    def __init__(
        self,
        task: Task,
        loader: TrainLoader,
        hooks: Sequence[HookBase] = (),
        optimization: Optimization | None = None,
    ) -> None:
        if optimization is None:
            runtime = dataclasses.replace(Runtime.from_config(task.cfg), plan=loader.plan)
            task.info.setdefault("modes", chosen_modes(task))
            optimization = Optimization(place_task(task, runtime), build_timeline(task.cfg, loader))
        self.cfg, self.task, self.hooks = optimization.placement.runtime.cfg, task, list(hooks)
        self.timeline, self.output_dir = optimization.timeline, Path(self.cfg.OUTPUT_DIR)
        self.train_dataset = getattr(loader, "dataset", None)
        self.chunks: list[Chunk] = []
        self._loader, self._optimization = loader, optimization
        self._runtime, self._storage = optimization.placement.runtime, optimization.storage
        self._progress = Progress(self.timeline)
        self._scorer = Scorer(optimization.placement)
        self._timer = StepTimer(self.plan.batch_size, self.plan.num_workers, self.device)
        self._generators = seeding.ResumedGenerators()
        self._calls: dict[str, list[Callable[[], None]]] = {}

    def train(self) -> Results:
        """Run all steps, then call each hook's `after_train`.

        Returns:
            An empty dict, because a bare loop does not evaluate.

        Raises:
            RunError: if a loss or a gradient becomes NaN or infinite.
        """
        with self._runtime.applied(), self._storage.activate():
            self._run_steps()
            self._optimization.check()
            for hook in self.hooks:
                hook.after_train()
        return {}

    def _run_steps(self) -> None:
        """Run the remaining steps. After a stop signal, let the hooks save and raise Preempted."""
        progress = self._progress
        self._start()
        cure = "Raise SOLVER.ACCUMULATION_STEPS, which keeps the batch size, and resume."
        with contextlib.ExitStack() as stack:
            stack.enter_context(explaining_out_of_memory(cure))
            # A half-finished step cannot be saved, so a stop signal must not interrupt one.
            stack.enter_context(signals.interruptions(allowed=False))
            if progress.validation_pending:
                self._finish_step()
            steps = self._loader.steps(progress.steps_done)
            stack.callback(getattr(steps, "close", lambda: None))
            while progress.has_steps_left:
                if progress.stop_agreed:
                    raise Preempted
                self._run_step(steps)
                self._finish_step()

    def _start(self) -> None:
        plan, progress = self.plan, self._progress
        for hook in self.hooks:
            hook.trainer = self
        # To save time in each step, leave out the methods that a hook does not override.
        for moment in _MOMENTS:
            calls, idle = [getattr(hook, moment) for hook in self.hooks], getattr(HookBase, moment)
            self._calls[moment] = [c for c in calls if getattr(c, "__func__", None) is not idle]
        self._finishing = [hook for hook in self.hooks if isinstance(hook, FinishingHook)]
        goes_on = progress.has_steps_left and not progress.validation_pending
        self._move_to(progress.steps_done if goes_on else progress.iter)
        self.task.train()
        # `before_train` runs again on every resume, so the random numbers that it draws must not
        # shift those of the training steps.
        seeding.seed_all(seeding.derive_seed(plan.seed, "start", plan.rank))
        for hook in self.hooks:
            hook.before_train()
        if plan.loader_numbers:
            plan.loader_numbers.stop_counting()
        self._generators.apply(seeding.derive_seed(plan.seed, "step", self.steps_done, plan.rank))
        progress.stop_agreed = comm.any_rank(signals.stop_requested())[0]

    def _run_step(self, steps: Iterator[list[Chunk]]) -> None:
        progress, optimization = self._progress, self._optimization
        self._move_to(progress.steps_done)
        if progress.begins_epoch:
            self._call("before_epoch")
        started = time.perf_counter()
        self.chunks = next(steps)
        loaded = time.perf_counter()
        optimization.prepare(progress.iter, self.chunks)
        self._call("before_step")
        optimization.update(self.chunks, self._calls["after_backward"])
        progress.steps_done += 1
        self._call("after_step")
        # The step is timed after the hooks, because a hook may wait for the device.
        self._timer.add(started, loaded)
        if progress.ends_epoch:
            self._call("after_epoch")

    def _finish_step(self) -> None:
        """Validate, log and save. If a signal interrupts the validation, a resume repeats it."""
        mark = self._storage.mark()
        self._progress.validation_pending = False
        try:
            for hook in self._finishing:
                hook.finish_step()
        except Preempted:
            self._storage.rewind(mark)
            self._progress.validation_pending = True
            for hook in self._finishing:
                hook.finish_interrupted()
            raise

    def _move_to(self, step: int) -> None:
        self._progress.iter = self._storage.iter = step
        object.__setattr__(self.task, "step", step)  # A module's own __setattr__ is slow.

    def _call(self, moment: str) -> None:
        for call in self._calls[moment]:
            call()

    # The interface that hooks use: `protocol.Trainer`.

    @property
    def model(self) -> torch.nn.Module:
        """The task's main module, never wrapped by DDP or `torch.compile`."""
        return self.task.model

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """The optimizers by name. The default optimizer is called `model`."""
        return self._optimization.optimizers

    @property
    def plan(self) -> BatchPlan:
        """The batch sizes, and how each batch is divided among ranks and chunks."""
        return self._runtime.plan

    @property
    def device(self) -> torch.device:
        """The device on which this rank trains."""
        return self._runtime.device

    @property
    def iter(self) -> int:
        """The current step, counted from 0."""
        return self._progress.iter

    @property
    def epoch(self) -> int:
        """The epoch of the current step, counted from 0."""
        return self._progress.epoch

    @property
    def steps_done(self) -> int:
        """The number of completed steps, including those before a resume."""
        return self._progress.steps_done

    @property
    def max_iter(self) -> int:
        """The number of steps in the whole run, unless it stops early."""
        return self.timeline.max_iter

    @property
    def is_last_step(self) -> bool:
        """Whether the run ends after the current step, as planned or by `stop_early`."""
        return self._progress.is_last_step

    @property
    def phase(self) -> str:
        """The name of the phase that is running, or that ran last."""
        return self._optimization.phase

    @property
    def stepped_phases(self) -> list[str]:
        """The names of the phases that have updated weights in the current step."""
        return self._optimization.stepped_phases

    @property
    def batch(self) -> Any:
        """The current chunk's batch: the first in `before_step`, and the last after the update.

        A hook may replace the batch in `before_step`. If the step has several chunks, that raises a
        `UserError`: replace `chunks` instead.
        """
        return self._optimization.batch

    @batch.setter
    def batch(self, batch: Any) -> None:
        if len(self.chunks) != 1:
            raise UserError(
                "With SOLVER.ACCUMULATION_STEPS a step has several batches, so a hook must replace "
                "trainer.chunks, not trainer.batch."
            )
        self._optimization.batch, self.chunks = batch, [Chunk(batch, self.chunks[0].count)]

    def log(self, name: str, value: Any, kind: Kind = "scalar") -> None:
        """Report a value to every writer. The arguments are those of `toolkit.utils.events.log`."""
        self._storage.put(name, value, kind)

    def stop_early(self) -> None:
        """Make the current step the run's last. Every rank must call this in the same step."""
        self._progress.stopped_early = True

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Return a context for using the model as validation does, without affecting training.

        Inside it, the task is in eval mode, gradients are off, the model has its averaged weights
        if EMA is on, and random numbers start from the same seed each time. All ranks must enter
        it.
        """
        with self._timer.paused(), self._scorer.evaluating():
            yield
