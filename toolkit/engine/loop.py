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
    """Steps a task's phases and calls the hooks. It knows no model, dataset or task by name.

    By itself it writes no file and evaluates nothing. Hooks see it as a `protocol.Trainer`.

    Args:
        optimization: by default, the one that the task's config describes.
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
        """Run all steps. There are no results, since a bare loop does not evaluate."""
        with self._runtime.applied(), self._storage.activate():
            self._run_steps()
            self._optimization.check()
            for hook in self.hooks:
                hook.after_train()
        return {}

    def _run_steps(self) -> None:
        """Raises Preempted, once the hooks have saved, if a signal comes before the end."""
        progress = self._progress
        self._start()
        cure = "Raise SOLVER.ACCUMULATION_STEPS, which keeps the batch size, and resume."
        with contextlib.ExitStack() as stack:
            stack.enter_context(explaining_out_of_memory(cure))
            stack.enter_context(signals.interruptions(allowed=False))  # half a step cannot be saved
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
        for moment in _MOMENTS:  # a step need not call the methods that do nothing
            calls, idle = [getattr(hook, moment) for hook in self.hooks], getattr(HookBase, moment)
            self._calls[moment] = [c for c in calls if getattr(c, "__func__", None) is not idle]
        self._finishing = [hook for hook in self.hooks if isinstance(hook, FinishingHook)]
        goes_on = progress.has_steps_left and not progress.validation_pending
        self._move_to(progress.steps_done if goes_on else progress.iter)
        self.task.train()
        # A start's own random numbers must not shift those of the run that it continues.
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
        self._timer.add(started, loaded)  # after the hooks, since one may wait for the device
        if progress.ends_epoch:
            self._call("after_epoch")

    def _finish_step(self) -> None:
        """Validate, write and save. A signal may break the validation off; resume repeats it."""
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
        self._progress.iter = self._storage.iter = self.task.step = step

    def _call(self, moment: str) -> None:
        for call in self._calls[moment]:
            call()

    # What hooks use. `protocol.Trainer` documents it.

    @property
    def model(self) -> torch.nn.Module:
        return self.task.model

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return self._optimization.optimizers

    @property
    def plan(self) -> BatchPlan:
        return self._runtime.plan

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def iter(self) -> int:
        return self._progress.iter

    @property
    def epoch(self) -> int:
        return self._progress.epoch

    @property
    def steps_done(self) -> int:
        return self._progress.steps_done

    @property
    def max_iter(self) -> int:
        return self.timeline.max_iter

    @property
    def is_last_step(self) -> bool:
        return self._progress.is_last_step

    @property
    def phase(self) -> str:
        return self._optimization.phase

    @property
    def stepped_phases(self) -> list[str]:
        return self._optimization.stepped_phases

    @property
    def batch(self) -> Any:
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
        self._storage.put(name, value, kind)

    def stop_early(self) -> None:
        self._progress.stopped_early = True

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        with self._timer.paused(), self._scorer.evaluating():
            yield
