"""The default trainer, which builds a run from a config and trains it to the end."""

import argparse
import contextlib
import dataclasses
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint.checkpointer import FINAL, Checkpointer
from toolkit.config import CfgNode
from toolkit.config.resolving import resolve_components
from toolkit.data import BatchPlan, TrainLoader
from toolkit.modeling.cpu_kernels import library as kernel_library
from toolkit.runs.folder import RESULTS, RunFolder
from toolkit.solver import OptimizerSpec, build_optimizer
from toolkit.solver.audit import describe_groups
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, signals
from toolkit.utils.arguments import TrainFlags
from toolkit.utils.events import EventStorage

from . import assembly
from .command import run_command
from .held_out import held_out_of
from .hooks.base import HOOK_REGISTRY, HookBase
from .hooks.checkpointing import CheckpointSchedule
from .hooks.ema import Ema
from .hooks.reporting import MetricRows, UnreadKeyWarning
from .hooks.seeding import EpochSeeding
from .hooks.state import HookStates
from .hooks.validation import EarlyStopping, Validation
from .loop import TrainingLoop
from .parallel.meta_build import shapes_only
from .parallel.sharded import is_sharding
from .run import environment
from .run.claim import Claim
from .run.data_record import DataRecord
from .run.log import RunLog
from .run.resume import ResumePoint, adopt_history, config_changes, find_resume_point
from .run.summary import describe_model
from .run.task_weights import frozen_digests
from .run.training_state import Part, TrainingState
from .run.unread import UnreadKeys
from .runtime import CPU_KERNELS, Runtime
from .scoring.eval_only import evaluate_weights
from .scoring.final import score_best_weights, score_last_weights
from .scoring.history import ValidationHistory
from .scoring.scorer import build_eval_datasets
from .scoring.tables import flat_metrics, results_table
from .step.optimization import Optimization
from .writers import Writer
from .writers.group import WriterGroup
from .writers.json_lines import JsonWriter
from .writers.tensorboard import TensorBoardWriter
from .writers.terminal import TerminalWriter
from .writers.wandb import WandbWriter

logger = logging.getLogger(__name__)

_DETECTRON2_METHODS = {
    "build_model": "register the model, or override build_task",
    "build_lr_scheduler": "register the schedule",
    "build_test_loader": "override Task.build_eval_loader",
    "build_evaluator": "set TEST.EVALUATORS",
    "run_step": "write a Task with its own phases",
}


class DefaultTrainer(TrainingLoop):
    """Builds everything that a config describes, then trains, validates, saves and evaluates.

    The constructor locks `OUTPUT_DIR` and builds the parts. It leaves an earlier run in that folder
    untouched, so a mistake in the config cannot damage the run. Call `train` to start. In a job
    with several processes, every rank builds its own trainer.

    To change a part, use the first of these that is enough: register a component, add a hook, write
    a `Task`, or override a builder. The builders are called in this order:

        build_train_dataset(cfg)
        build_task(cfg, info)               # info = task_class(cfg).describe(cfg, dataset)
        build_train_loader(dataset, plan)
        build_optimizer(spec)               # once for each of the task's optimizers
        build_writers()                     # on rank 0 only
        build_eval_datasets(split)          # for "TEST", then for "VAL"
        build_hooks()

    Args:
        cfg: the config. The trainer works on a frozen copy, `self.cfg`.
        resume: continue the run in `OUTPUT_DIR`, or start a new one if no checkpoint was ever
            written there. If False, a folder that already holds a run is refused.
        resume_from: the path of a checkpoint whose whole training state is continued in
            `OUTPUT_DIR`, as a branch. With `resume`, a checkpoint in `OUTPUT_DIR` takes priority.
        debug: show no live progress bar and install no signal handlers, so that a debugger can use
            the terminal and Ctrl-C.

    Raises:
        UserError: if the config or the data is invalid, if `OUTPUT_DIR` is in use by another job or
            holds a run that is not being resumed, or if a key that may not change on resume has
            changed.
    """

    def __init_subclass__(cls) -> None:
        for name in _DETECTRON2_METHODS.keys() & vars(cls).keys():
            cure = _DETECTRON2_METHODS[name]
            warnings.warn(f"DefaultTrainer never calls {name}; instead, {cure}.", stacklevel=2)

    def __init__(
        self,
        cfg: CfgNode,
        resume: bool = False,
        resume_from: str | None = None,
        debug: bool = False,
    ) -> None:
        cfg = resolve_components(cfg)
        self.output_dir = RunFolder.of(cfg).path
        self._debug, self._used = debug, False
        self._log, self._storage = RunLog(), EventStorage()
        self._checkpointer = Checkpointer(
            self.output_dir, cfg.CHECKPOINT.KEEP_LAST, is_sharding(cfg)
        )
        self._held = contextlib.ExitStack()
        with self._held, self._log.attached(), self._storage.activate():
            self._claim = self._held.enter_context(Claim(cfg))
            start = find_resume_point(self._checkpointer, resume, resume_from)
            self.cfg = assembly.settle_config(cfg, start.state["config"] if start else None)
            if start:
                for key, change in config_changes(start.state["config"], self.cfg).items():
                    logger.info("Changed on resume: %s %s", key, change)
            earlier = start.state["trainer"]["circumstances"] if start else {}
            self._runtime = Runtime.from_config(self.cfg, earlier)
            with self._runtime.applied():
                self._build(start)
            # Keep the checkpoint's path, but drop its second copy of the weights.
            self._resumed_from = start and dataclasses.replace(start, state={})
            self._held = self._held.pop_all()

    @classmethod
    def task_class(cls, cfg: CfgNode) -> type[Task]:
        """Return the class that `TASK` names. Its `describe` is called before the task is built.

        Raises:
            UserError: if the name is unknown, or is not that of a `Task` subclass.
        """
        return assembly.task_class(cfg)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        """Return `DATASETS.TRAIN` as one dataset, or None for a task that needs no data.

        Rank 0 runs this method before the other ranks, so it must not communicate with them.
        """
        return assembly.build_train_dataset(cfg)

    @classmethod
    def build_task(cls, cfg: CfgNode, info: Mapping[str, Any]) -> Task:
        """Build the task that `TASK` names, on the CPU. The trainer loads `MODEL.WEIGHTS` later.

        Args:
            cfg: the run's config.
            info: what `Task.describe` found out about the data. On resume, the checkpoint's `info`.
        """
        return assembly.build_task(cfg, info)

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """Build the datasets of one split.

        Args:
            split: `"VAL"` or `"TEST"`.

        Returns:
            The datasets, by the names under which their results are reported. If the task has no
                validation data, `"VAL"` gives the part that was held out of the training data, if
                any.
        """
        own = self.task.build_eval_datasets(split)
        return own or (held_out_of(self.train_dataset) if split == "VAL" else {})

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        """Return the loader of the training steps. The default is `Task.build_train_loader`.

        Args:
            dataset: the training dataset, or None for a task that needs no data.
            plan: the batch size, and this rank's share of each batch.
        """
        return self.task.build_train_loader(dataset, plan)

    def build_optimizer(self, spec: OptimizerSpec) -> torch.optim.Optimizer:
        """Build the optimizer for one entry of `Task.optimizer_specs`, following `SOLVER`.

        The trainer applies the learning-rate schedule to the optimizer that this method returns.
        """
        return build_optimizer(self.cfg, spec)

    def build_hooks(self) -> list[HookBase]:
        """Return the task's hooks, followed by those that `HOOKS` names.

        The trainer adds its own hooks: seeding before these, and EMA, validation, logging and
        saving after them.
        """
        named = [self.task.build(HOOK_REGISTRY, spec, "HOOKS") for spec in self.cfg.HOOKS]
        return [*self.task.hooks(), *named]

    def build_writers(self) -> list[Writer]:
        """Return the writers. Only rank 0 calls this method.

        The defaults write to `metrics.json` and the terminal, and to TensorBoard and Weights &
        Biases if the config enables them.
        """
        writers = [JsonWriter(), TerminalWriter(live=not self._debug)]
        writers += [TensorBoardWriter()] if self.cfg.TENSORBOARD.ENABLED else []
        return writers + ([WandbWriter()] if self.cfg.WANDB.ENABLED else [])

    def train(self) -> Results:
        """Train to the end, evaluate, and write `results.json`. Every rank must call this method.

        With validation data, the results are those of the best weights, which are loaded back into
        the task. Otherwise they are those of the last weights. A resumed run that is already
        finished returns its stored results.

        Returns:
            The metrics by dataset name, as in `results["test"]["accuracy"]`. The dict is empty if
                there was nothing to evaluate.

        Raises:
            Preempted: after a stop signal or Ctrl-C, once a checkpoint has been saved.
            RunError: if a loss or gradient becomes NaN or infinite, or a checkpoint cannot be
                written.
            UserError: if this trainer has already run, or a mistake shows only during training.
        """
        if self._used:
            raise UserError("A trainer runs once. To go on, build a new one with resume=True.")
        self._used = True
        with (
            self._held,
            self._log.attached(),
            self._storage.activate(),
            self._runtime.applied(),
            contextlib.nullcontext() if self._debug else signals.deferred(ends_process=False),
        ):
            if comm.decided_by_main(self._is_finished):
                logger.info("The run in %s is already finished.", self.output_dir)
                return comm.broadcast(RunFolder(self.output_dir).results())
            self._open_folder()
            with self._claim.recording_outcome():
                try:
                    first_step = self.steps_done - self._progress.validation_pending
                    self._writers.call("open", self, first_step)
                    self._run_steps()
                    return self._conclude()
                finally:
                    self._writers.close()
                    self._checkpointer.wait()

    @classmethod
    def test(cls, cfg: CfgNode) -> Results:
        """Evaluate stored weights as `evaluate_weights` does, using this class's builders.

        The weights are `MODEL.WEIGHTS`, or else the last checkpoint in `OUTPUT_DIR`. Files are
        written only under `OUTPUT_DIR/eval/`.

        Returns:
            The metrics by dataset name.

        Raises:
            UserError: if there are no weights or no data to evaluate, or the weights do not fit.
        """
        return evaluate_weights(cfg, cls.build_train_dataset, cls.build_task)

    @classmethod
    def main(cls, args: argparse.Namespace) -> Results:
        """Load the config, then train or evaluate as the flags ask. Pass this method to `launch`.

        Args:
            args: the flags, as parsed by `default_argument_parser()`.

        Returns:
            The results of `train`, or those of `test` with `--eval-only`.
        """
        return run_command(TrainFlags.of(args), cls, cls.test)

    def _build(self, start: ResumePoint | None) -> None:
        cfg = self.cfg
        task, dataset = assembly.build_task_and_data(
            cfg, self.build_train_dataset, self.build_task, start, self.task_class(cfg), defer=True
        )
        self.task, self.train_dataset = task, dataset  # The later builders may use both.
        frozen = frozen_digests(task) if cfg.CHECKPOINT.SKIP_FROZEN else {}
        with shapes_only(task):
            self._summary = describe_model(task) if comm.is_main_process() else ""
        placement = assembly.place_task(task, self._runtime)
        loader = self.build_train_loader(dataset, self.plan)
        self.timeline = assembly.build_timeline(cfg, loader)
        optimization = Optimization(placement, self.timeline, self.build_optimizer, self._storage)
        super().__init__(task, loader, optimization=optimization)
        # The loop took the loader's dataset, which may be a changed one. Hooks get the original.
        self.train_dataset = dataset
        self._unread = UnreadKeys(cfg)
        self._history = ValidationHistory()
        self._writers = WriterGroup(self.build_writers() if comm.is_main_process() else [])
        self._test_datasets = build_eval_datasets(task, "TEST", self.build_eval_datasets)
        val_datasets = build_eval_datasets(task, "VAL", self.build_eval_datasets)
        validation = self._build_validation(val_datasets)
        ema = None
        if cfg.EMA.ENABLED:
            ema = Ema(self.model, cfg.EMA, optimization.phases_that_train(self.model))
            self._scorer.averaging = ema.swapped_in
        parts = [
            Part(None, DataRecord(cfg, dataset, val_datasets, self._test_datasets)),
            Part(None, optimization),
            Part("events", self._storage),
            Part(None, self._progress),
            Part(None, self._unread, per_rank=True),
            Part("rng", self._generators, per_rank=True),
            Part("loader", loader, per_rank=True),
            Part(None, HookStates(lambda: self.hooks, self.device), per_rank=True),
        ]
        facts = environment.circumstances(cfg, self._runtime, dataset, type(self))
        facts[CPU_KERNELS] = placement.cpu_kernels
        state = TrainingState(
            placement,
            self._progress,
            parts,
            self._checkpointer,
            facts,
            frozen,
            ema.averages if ema else None,
        )
        rows = MetricRows(
            self._writers, self._progress, optimization, self._timer, self._history, self._catch_up
        )
        self._saver = CheckpointSchedule(state, self._history, self._before_saving, self._claim)
        closing = [
            *([ema] if ema else []),
            *validation,
            rows,
            UnreadKeyWarning(self._unread),
            self._saver,
        ]
        self.hooks = [EpochSeeding(), *self.build_hooks(), *closing]
        for hook in self.hooks:
            if not isinstance(hook, HookBase):
                raise UserError(f"HOOKS: {type(hook).__name__} must be a subclass of HookBase.")
            hook.trainer = self
        if start:
            self._move_to(start.state["iteration"])
            state.restore(start)
            if ema:
                ema.load_averages(start.state["ema"])

    def _build_validation(self, held_out: dict[str, Any]) -> list[HookBase]:
        patience = self.cfg.TEST.PATIENCE
        self._validation = None
        if self.task.has_evaluation(datasets := held_out or self._test_datasets):
            given = self._history, self._optimization, self._writers, self._catch_up
            self._validation = Validation(self._scorer, datasets, not held_out, *given)
            return [self._validation, EarlyStopping(self._history, patience)]
        if patience or self._optimization.follows_validation():
            raise UserError(
                "Early stopping (TEST.PATIENCE) and the plateau schedule need something to "
                "validate on. Set DATASETS.VAL."
            )
        return []

    def _catch_up(self) -> None:
        self._timer.settle()
        self._optimization.check()

    def _before_saving(self) -> None:
        self._catch_up()
        self._optimization.guard.check_weights(self.task, self.iter)
        self._writers.call("flush")
        if kernel_library.has_failed():  # A resumed run must go on without the kernels too.
            self._saver.state.circumstances[CPU_KERNELS] = False

    def _is_finished(self) -> bool:
        own_final = self._resumed_from and Path(self._resumed_from.path) == self.output_dir / FINAL
        concluded = RunFolder(self.output_dir).is_finished()
        return bool(own_final) and concluded and not self._progress.has_steps_left

    def _open_folder(self) -> None:
        """Mark the run as running and prepare its folder. No earlier code changes a run's files."""
        start, folder = self._resumed_from, self.output_dir
        self._claim.begin(self._progress)
        self._log.open(folder)
        self._checkpointer.tidy()
        if start and self._progress.has_steps_left:
            self._checkpointer.reopen(self.steps_done - 1)
        if comm.is_main_process():
            (folder / RESULTS).unlink(missing_ok=True)
            RunFolder(folder).write_config(self.cfg)
        if start and start.branched:
            best = self._history.best.get("iteration")
            if (
                not comm.decided_by_main(lambda: adopt_history(start, folder, best))
                and best is not None
            ):
                logger.warning(
                    "The best weights up to %s are gone; the branch finds its own.", start.path
                )
                self._history.best = {}
        environment.log_start(self.cfg, self._runtime, folder)
        logger.info(
            "%s", "\n".join(filter(None, [self._summary, describe_groups(self.optimizers)]))
        )
        if start:
            logger.info("Resuming from %s, after %d steps.", start.path, self.steps_done)

    def _conclude(self) -> Results:
        """Evaluate and write the results. If the run is stopped here, a resume does both again."""
        self._checkpointer.wait()
        if not comm.decided_by_main((self.output_dir / FINAL).exists):
            # A run that was resumed with a length it had already reached has no final checkpoint.
            self._saver.save([FINAL])
        given = self._scorer, self._history, self._test_datasets, self.output_dir
        results: Results = {}
        weights: dict[str, Any] = {"weights": FINAL, "iteration": self.iter}
        if self._validation and self._validation.is_test:
            results = score_last_weights(*given)
        elif self._validation:
            results, weights = score_best_weights(*given)
        for hook in self.hooks:
            hook.after_train()
        self._writers.write_media(self._storage)
        self._writers.call("write_results", flat_metrics(results))
        self._writers.close()
        if comm.is_main_process():
            RunFolder(self.output_dir).write_results(results, weights)
        if results:
            source = f"{weights['weights']}, after {weights['iteration'] + 1} steps"
            logger.info("Results of %s:\n%s", source, results_table(results))
        self._log.repeat_caveats()
        self._unread.warn()
        return results
