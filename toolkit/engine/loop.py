"""The training loop, and the hooks that it calls."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from toolkit.config import Length
from toolkit.data import Chunk, TrainLoader
from toolkit.tasks import Task
from toolkit.tasks.modes import chosen_modes
from toolkit.utils import Batch, Results, State, UserError, events, seeding, signals
from toolkit.utils.device import explaining_out_of_memory, forget_cudnn_dropout

from .build import build_timeline, place_task
from .runtime import Runtime
from .scoring import Scorer
from .step.optimization import Optimization
from .step.timing import StepTimer


class HookBase:
    """The base class of hooks: code that the trainer calls at fixed moments of training.

    Override the methods that you need. Every rank calls them, in this order:

        load_state_dict()                       # on resume
        before_train()                          # at every start
        for each step:
            before_epoch()                      # if an epoch begins; not repeated on resume
            before_step()
            for each phase:
                after_backward()                # gradients are synced, unscaled, unclipped
            after_step()
            after_epoch()                       # if an epoch or the run ends
            before_eval()                       # if the step is evaluated, or is the last
            after_eval(results)                 # if the step is evaluated
            state_dict()                        # if the step is saved
        after_train()                           # only when the run is complete

    At each moment, the hooks are called in the order of their list. For a run to resume exactly, a
    hook must return everything that it remembers between calls from `state_dict`.

    Attributes:
        trainer: the run's `TrainingLoop`, with `model`, `iter`, `batch`, `log` and more. It is set
            after `__init__`, and before any other method is called.
    """

    trainer: "TrainingLoop"

    def before_train(self) -> None:
        """Called once at every start, including a resume, before the first step."""

    def before_epoch(self) -> None:
        """Called before an epoch's first step. A resume within an epoch does not repeat it."""

    def before_step(self) -> None:
        """Called once the step's data is loaded and its learning rates are set.

        A hook may replace `trainer.chunks` here, or `trainer.batch` if the step has one chunk.
        """

    def after_backward(self) -> None:
        """Called in each phase, after all backward passes and before the optimizers step.

        The gradients are summed over chunks, averaged over ranks and unscaled, but not clipped.
        `trainer.phase` names the phase. An optimizer with a closure causes one more call for each
        evaluation of the closure.
        """

    def after_step(self) -> None:
        """Called after all phases of a step. `trainer.stepped_phases` lists those that updated."""

    def after_epoch(self) -> None:
        """Called after the last step of an epoch or of the run, before that step is evaluated."""

    def before_eval(self) -> None:
        """Called before each periodic evaluation, and after the last step of any run.

        The model is in training mode, and holds the weights that will be scored: the averaged ones
        if EMA is on. Changes to them, such as new BatchNorm statistics, are scored and saved.
        Random numbers that are drawn here do not affect training. If a signal interrupts the
        evaluation, the resumed run makes this call again.
        """

    def after_eval(self, results: Results) -> None:
        """Called after each periodic evaluation, including the one of `TEST.EVAL_FIRST`.

        Args:
            results: the metrics by dataset name, the same on every rank. In a run without
                validation data they are those of the test data, and must not steer the training.
        """

    def after_train(self) -> None:
        """Called before the final evaluation. It is not called if the run is stopped or fails.

        The model holds the weights that the run reports: the best ones if it has validation data,
        and their average if EMA is on. If a hook changes them, the changed weights are scored, and
        are saved as `model_final.pth`.
        """

    def state_dict(self) -> State:
        """Return what the hook must remember on resume, as tensors and plain Python values.

        Each rank's state is saved, under the name of the hook's class. A run cannot resume if its
        checkpoint has state for a class that is no longer among the hooks. A value that a
        checkpoint could not load again is refused with a `UserError`.
        """
        return {}

    def load_state_dict(self, state: State) -> None:
        """Restore what `state_dict` returned. It is not called if the saved state was empty.

        Tensors that were on an accelerator come back on the trainer's device.
        """

    def every(self, period: Length) -> bool:
        """Return whether the current step ends a period, or is the run's last step.

        Args:
            period: a number of steps such as `500`, of epochs such as `"2ep"`, or a share of the
                run such as `"10%"`. With 0, only the last step counts.

        Raises:
            UserError: if `period` is invalid, or is in epochs and the data's size is unknown.
        """
        steps = self.trainer.timeline.period(period, f"The period of {type(self).__name__}")
        return self.trainer.is_last_step or self.trainer.ends_period(steps)


class TrainingLoop:
    """Runs a task's training steps and calls the hooks, which find it in `self.trainer`.

    The loop writes no files and evaluates nothing. `DefaultTrainer` does that between the steps of
    a loop that it owns.

    Args:
        task: the task to train. Its `cfg` sets the length of the run and the optimizers.
        loader: the source of each step's chunks, as `Task.build_train_loader` returns it.
        hooks: the hooks, in the order in which they are called.
        optimization: the `Optimization` of a task that is already placed. By default the loop
            places the task and builds one from the task's config.

    Attributes:
        cfg: the run's config.
        task: the task that is trained.
        model: the task's main module, never wrapped by DDP or `torch.compile`.
        optimizers: the optimizers by name. The default optimizer is called `model`.
        hooks: the list of hooks, which may be changed until `train` is called.
        timeline: the run's length in steps, and the steps per epoch.
        max_iter: the number of steps in the whole run, unless it stops early.
        plan: the batch sizes, and how each batch is divided among ranks and chunks.
        device: the device on which this rank trains.
        output_dir: `OUTPUT_DIR`, as a path.
        train_dataset: the training dataset, or None if there is none.
        iter: the current step, counted from 0.
        steps_done: the number of completed steps, including those before a resume.
        chunks: this rank's chunks of the current step. A hook may replace them in `before_step`.
        resumed_rng: a checkpoint's state of the global generators, which the first step gets.
        main_metric: the name of the metric that judges the weights, once it has been computed.
    """

    iter = steps_done = 0
    stopped_early = False
    main_metric = ""

    def __init__(
        self,
        task: Task,
        loader: TrainLoader,
        hooks: Sequence[HookBase] = (),
        optimization: Optimization | None = None,
    ) -> None:
        if optimization is None:
            runtime = replace(Runtime.from_config(task.cfg), plan=loader.plan)
            task.info.setdefault("modes", chosen_modes(task))
            optimization = Optimization(place_task(task, runtime), build_timeline(task.cfg, loader))
        self.task = task
        self.model = task.model
        self.loader = loader
        self.hooks = list(hooks)
        self.optimization = optimization
        self.optimizers = optimization.optimizers
        self.storage = optimization.storage
        self.runtime = runtime = optimization.placement.runtime
        self.cfg = runtime.cfg
        self.plan = runtime.plan
        self.device = runtime.device
        self.timeline = task.timeline = optimization.timeline
        self.max_iter = self.timeline.max_iter
        self.output_dir = Path(self.cfg.OUTPUT_DIR)
        self.train_dataset = getattr(loader, "dataset", None)
        self.scorer = Scorer(optimization.placement)
        self.timer = StepTimer(self.plan.batch_size, self.plan.num_workers, self.device)
        self.resumed_rng: State = {}
        self.chunks: list[Chunk] = []

    def train(self) -> None:
        """Run all steps, then call each hook's `after_train`.

        Raises:
            RunError: if a loss or a gradient becomes NaN or infinite.
        """
        with self.runtime.applied(), self.storage.activate():
            with self.running():
                while self.has_steps_left:
                    self.run_step()
            self.check()
            for hook in self.hooks:
                hook.after_train()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Call the hooks' `before_train`, and keep the loader open for `run_step` in the block."""
        for hook in self.hooks:
            hook.trainer = self
        self.task.train()
        # `before_train` runs again on every resume, so the random numbers that it draws must not
        # shift those of the training steps.
        self._seed("start")
        for hook in self.hooks:
            hook.before_train()
        if self.plan.loader_numbers:
            self.plan.loader_numbers.next = -1
        if self.resumed_rng:
            seeding.set_rng_state(self.resumed_rng)
        else:
            self._seed("step", self.steps_done)
        # A step does less work if nothing waits for its gradients, so idle hooks are left out.
        self._after_backward = [
            hook.after_backward
            for hook in self.hooks
            if getattr(hook.after_backward, "__func__", None) is not HookBase.after_backward
        ]
        cure = "Raise SOLVER.ACCUMULATION_STEPS, which keeps the batch size, and resume."
        # A half-finished step cannot be saved, so a stop signal must not interrupt one.
        with (
            explaining_out_of_memory(cure),
            signals.interruptions(allowed=False),
            closing(self._read()) as self._batches,
        ):
            yield

    def _seed(self, *parts: int | str) -> None:
        # The rank is part of the seed, so that each rank draws its own noise.
        seeding.seed_all(seeding.derive_seed(self.plan.seed, *parts, self.plan.rank))

    def _read(self) -> Generator[list[Chunk], None, None]:
        """Start the loader at the first request, so that a run with no steps left reads nothing."""
        yield from self.loader.steps(self.steps_done)

    def run_step(self) -> None:
        """Take the next step, from `before_epoch` to `after_epoch`. Call it inside `running`."""
        self.move_to(self.steps_done)
        if self.begins_epoch:
            self._seed("epoch", self.epoch)
            for hook in self.hooks:
                hook.before_epoch()
        started = self.timer.now()
        self.chunks = next(self._batches)
        loaded = self.timer.now()
        forget_cudnn_dropout(self.device)
        self.optimization.prepare(self.iter, self.chunks)
        for hook in self.hooks:
            hook.before_step()
        self.optimization.update(self.chunks, self._after_backward)
        self.steps_done += 1
        for hook in self.hooks:
            hook.after_step()
        if self.scorer.ema:
            self.scorer.ema.update(self.stepped_phases)
        # The step is timed after the hooks, because a hook may wait for the device.
        self.timer.add(started, loaded)
        if self.ends_epoch:
            for hook in self.hooks:
                hook.after_epoch()

    def move_to(self, step: int) -> None:
        """Make `step` the current one, for the hooks, the task and the logged values."""
        # A module's own __setattr__ is slow.
        self.iter = self.storage.iter = vars(self.task)["step"] = step

    def check(self) -> None:
        """Wait for the device, and raise if a step so far went wrong. All ranks must call this."""
        self.timer.settle()
        self.optimization.check()

    @property
    def epoch(self) -> int:
        """The epoch of the current step, counted from 0."""
        length = self.timeline.steps_per_epoch
        return self.iter // length if length else 0

    @property
    def has_steps_left(self) -> bool:
        """Whether the run has another step to take."""
        return self.steps_done < self.max_iter and not self.stopped_early

    @property
    def is_last_step(self) -> bool:
        """Whether the run ends after the current step, as planned or by `stop_early`."""
        return self.stopped_early or self.iter + 1 >= self.max_iter

    @property
    def begins_epoch(self) -> bool:
        """Whether the current step is the first of an epoch."""
        return self.iter == self.epoch * (self.timeline.steps_per_epoch or 0)

    @property
    def ends_epoch(self) -> bool:
        """Whether the current step is the last of an epoch, or of the run."""
        return self.is_last_step or self.ends_period(self.timeline.steps_per_epoch)

    def ends_period(self, steps: int | None) -> bool:
        """Return whether the current step completes a period of `steps`. False for 0 and None."""
        return bool(steps and (self.iter + 1) % steps == 0)

    @property
    def phase(self) -> str:
        """The name of the phase that is running, or that ran last."""
        return self.optimization.phase

    @property
    def stepped_phases(self) -> list[str]:
        """The names of the phases that have updated weights in the current step."""
        return self.optimization.stepped_phases

    @property
    def batch(self) -> Batch:
        """The current chunk's batch: the first in `before_step`, and the last after the update.

        A hook may replace the batch in `before_step`. If the step has several chunks, that raises a
        `UserError`: replace `chunks` instead.
        """
        return self.optimization.batch

    @batch.setter
    def batch(self, batch: Batch) -> None:
        if len(self.chunks) != 1:
            raise UserError(
                "With SOLVER.ACCUMULATION_STEPS a step has several batches, so a hook must replace "
                "trainer.chunks, not trainer.batch."
            )
        self.optimization.batch = batch
        self.chunks = [Chunk(batch, self.chunks[0].count)]

    def log(self, name: str, value: object, kind: events.Kind = "scalar") -> None:
        """Report a value to every writer. The arguments are those of `toolkit.utils.events.log`."""
        self.storage.put(name, value, kind)

    def stop_early(self) -> None:
        """Make the current step the run's last. Every rank must call this in the same step."""
        self.stopped_early = True

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Return a context for using the model as validation does, without affecting training.

        Inside it, the task is in eval mode, gradients are off, the model has its averaged weights
        if EMA is on, and random numbers start from the same seed each time. All ranks must enter
        it.
        """
        with self.timer.paused(), self.scorer.evaluating():
            yield
