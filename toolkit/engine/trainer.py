"""The default trainer, which builds a run from a config and trains it to the end."""

import argparse
import contextlib
import datetime
import logging
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint.checkpointer import Checkpointer, periodic_name
from toolkit.checkpoint.files import open_checkpoint
from toolkit.config import CfgNode, load_config
from toolkit.config.resolving import resolve_components
from toolkit.data import BatchPlan, MapLoader, TrainLoader, index_of
from toolkit.data.run_data import UNSEEN
from toolkit.launch import watchdog
from toolkit.launch.agreement import confirm_one_job
from toolkit.runs.folder import BEST, FINAL, RESULTS, STABLE, RunFolder
from toolkit.solver import OptimizerSpec, build_optimizer
from toolkit.solver.audit import describe_groups
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, signals
from toolkit.utils.device import describe_peak_memory
from toolkit.utils.errors import Paused, Preempted
from toolkit.utils.events import EventStorage
from toolkit.utils.tree import tensors_in

from . import build, log
from .build import FROM_CONFIG, TaskSource
from .ema import Ema
from .eval_only import evaluate_weights
from .hooks import HOOK_REGISTRY
from .job import Job
from .loop import HookBase, TrainingLoop
from .parallel.meta_build import shapes_only
from .parallel.sharded import is_sharding
from .resume import (
    ResumePoint,
    adopt_history,
    config_changes,
    find_resume_point,
    refuse_new_plugins,
    refuse_new_training,
)
from .runtime import Runtime
from .scoring import build_eval_datasets, results_table
from .state import TrainingState
from .step.finite import NotFinite
from .step.optimization import Optimization
from .tuning import default_setup
from .validation import Validation
from .weights import Checkpoint, frozen_digests, open_weights, restore_task, weights_digest
from .writers import Writer
from .writers.curves import CurvesWriter
from .writers.json_lines import JsonWriter
from .writers.mlflow import MlflowWriter
from .writers.reporter import Reporter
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
_DEBUG_OVERRIDES = {
    "SOLVER.MAX_ITER": 5,
    "LOG_PERIOD": 1,
    "TEST.EVAL_PERIOD": 0,
    "TEST.MAX_BATCHES": 2,
    "DATALOADER.NUM_WORKERS": 0,
    "MODEL.COMPILE": False,
    "WANDB.ENABLED": False,
    "MLFLOW.ENABLED": False,
}


class DefaultTrainer:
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
        source: replaces the first two builders and `task_class`. `fit` passes its objects in it.

    Attributes:
        cfg: the run's config.
        task: the task that is trained.
        model: the task's main module.
        train_dataset: the training dataset, or None if there is none.
        hooks: the list of hooks, which may be changed until `train` is called.
        loop: the `TrainingLoop`, which counts the steps. Hooks find it in `self.trainer`. Its
            attributes, such as `optimizers`, can be read from the trainer too.
        output_dir: `OUTPUT_DIR`, as a path.
        stop_at: a length such as `"25%"`, at which `train` saves the run and raises `Preempted`.

    Raises:
        UserError: if the config or the data is invalid, if `OUTPUT_DIR` is in use by another job or
            holds a run that is not being resumed, or if a key that may not change on resume has
            changed.
    """

    def __init__(
        self,
        cfg: CfgNode,
        resume: bool = False,
        resume_from: str | None = None,
        debug: bool = False,
        source: TaskSource | None = None,
    ) -> None:
        cfg = resolve_components(cfg)
        self.folder = RunFolder.of(cfg)
        self.output_dir = self.folder.path
        self.stop_at: str | None = None
        self._debug, self._started = debug, time.monotonic()
        self._has_run = self._is_finished = self._is_changed = False
        self._log = log.RunLog()
        self._storage = EventStorage()
        self._checkpointer = Checkpointer(
            self.output_dir, cfg.CHECKPOINT.KEEP_LAST, is_sharding(cfg)
        )
        with contextlib.ExitStack() as held, self._log.attached(), self._storage.activate():
            self._job = held.enter_context(Job(cfg))
            self._resume_point: ResumePoint | None
            self._resume_point, start = find_resume_point(self._checkpointer, resume, resume_from)
            self.cfg = build.settle_config(cfg, start.state if start else None)
            changes = config_changes(start.state["config"], self.cfg) if start else {}
            earlier = start.state["trainer"]["environment"] if start else {}
            self._runtime = Runtime.from_config(self.cfg, earlier)
            self.plan, self.device = self._runtime.plan, self._runtime.device
            with self._runtime.applied():
                self._build(source or self._source(), start)
                if self._resume_point and start:
                    self._resume(self._resume_point, start, changes)
            # The folder stays locked until `train` ends.
            self._held = held.pop_all()

    def __getattr__(self, name: str) -> Any:
        """Let a script or a builder read whatever a hook can, such as `max_iter`."""
        if "loop" not in vars(self):
            raise AttributeError(f"The trainer has no attribute {name!r}, or not yet.")
        return getattr(self.loop, name)

    @classmethod
    def _source(cls) -> TaskSource:
        for name, cure in _DETECTRON2_METHODS.items():
            if name in dir(cls):
                raise UserError(
                    f"DefaultTrainer never calls {cls.__name__}.{name}. Instead, {cure}. If your "
                    "own code calls that method, rename it."
                )
        return TaskSource(cls.task_class, cls.build_train_dataset, cls.build_task)

    @classmethod
    def task_class(cls, cfg: CfgNode) -> type[Task]:
        """Return the class that `TASK` names. Its `describe` is called before the task is built.

        Raises:
            UserError: if the name is unknown, or is not that of a `Task` subclass.
        """
        return FROM_CONFIG.task_class(cfg)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        """Return `DATASETS.TRAIN` as one dataset, or None for a task that needs no data.

        Rank 0 runs this method before the other ranks, so it must not communicate with them.
        """
        return FROM_CONFIG.dataset(cfg)

    @classmethod
    def build_task(cls, cfg: CfgNode, info: Mapping[str, Any]) -> Task:
        """Build the task that `TASK` names, on the CPU. The trainer loads `MODEL.WEIGHTS` later.

        Args:
            cfg: the run's config.
            info: what `Task.describe` found out about the data. On resume, the checkpoint's `info`.
        """
        return FROM_CONFIG.task(cfg, info)

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """Build the datasets of one split. Under `test`, use only `cfg`, `task` and `model`.

        Args:
            split: `"VAL"` or `"TEST"`.

        Returns:
            The datasets, by the names under which their results are reported. The trainer adds the
                part that is held out of the training data, if any.
        """
        return self.task.build_eval_datasets(split)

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
        """Return the task's hooks, followed by those that `HOOKS` names."""
        named = [self.task.build(HOOK_REGISTRY, spec, "HOOKS") for spec in self.cfg.HOOKS]
        return [*self.task.hooks(), *named]

    def build_writers(self) -> list[Writer]:
        """Return the writers. Only rank 0 calls this method.

        The defaults write to `metrics.json`, `curves.png` and the terminal, and to TensorBoard,
        Weights & Biases and MLflow if the config enables them.
        """
        writers = [JsonWriter(), TerminalWriter(live=not self._debug), CurvesWriter()]
        if self.cfg.TENSORBOARD.ENABLED:
            # Importing TensorBoard takes time, which other commands should not pay.
            from .writers.tensorboard import TensorBoardWriter

            writers.append(TensorBoardWriter())
        if self.cfg.WANDB.ENABLED:
            writers.append(WandbWriter())
        if self.cfg.MLFLOW.ENABLED:
            writers.append(MlflowWriter())
        return writers

    def train(self) -> Results:
        """Train to the end, evaluate, and write `results.json`. Every rank must call this method.

        The results are those of the best weights if there is validation data, and otherwise of the
        last. Afterwards the task holds those weights. A resumed run that is already finished
        returns its stored results, unless its test data or its settings have changed.

        Returns:
            The metrics by dataset name, as in `results["test"]["accuracy"]`. The dict is empty if
                there was nothing to evaluate.

        Raises:
            Preempted: after a stop signal or Ctrl-C, once a checkpoint has been saved.
            RunError: if a loss or gradient becomes NaN or infinite, or a checkpoint cannot be
                written.
            UserError: if this trainer has already run, or a mistake shows only during training.
        """
        if self._has_run:
            raise UserError("A trainer runs once. To go on, build a new one with resume=True.")
        self._has_run = True
        self.loop.hooks = self.hooks
        with (
            self._held,
            self._log.attached(),
            self._storage.activate(),
            self._runtime.applied(),
            contextlib.nullcontext() if self._debug else signals.deferred(ends_process=False),
        ):
            if self._is_finished:
                logger.info("The run in %s is already finished.", self.output_dir)
                restore_task(self.task, open_weights(self.cfg, self.output_dir), "auto", False)
                return comm.broadcast(self.folder.results())
            self._open_folder()
            with self._job.recording_outcome():
                try:
                    self._run_steps()
                    return self._conclude()
                except NotFinite as error:
                    self._blame_data(error.step)
                    raise
                finally:
                    self._reporter.close()
                    self._checkpointer.wait()

    @classmethod
    def test(cls, cfg: CfgNode) -> Results:
        """Evaluate stored weights as `evaluate_weights` does, using this class's builders.

        The weights are `MODEL.WEIGHTS`, or else those that the run in `OUTPUT_DIR` reported. Files
        are written only under `OUTPUT_DIR/eval/`.

        Returns:
            The metrics by dataset name.

        Raises:
            UserError: if there are no weights or no data to evaluate, or the weights do not fit.
        """

        def build_datasets(task: Task, split: str) -> dict[str, Any]:
            # There is no run, so this trainer has only the attributes that describe the task.
            trainer = cls.__new__(cls)
            trainer.cfg, trainer.task, trainer.model = task.cfg, task, task.model
            return build_eval_datasets(task, split, trainer.build_eval_datasets)

        return evaluate_weights(cfg, cls._source(), build_datasets)

    @classmethod
    def main(cls, args: argparse.Namespace) -> Results:
        """Load the config, then train or evaluate as the flags ask. Pass this method to `launch`.

        Args:
            args: the flags, as parsed by `default_argument_parser()`.

        Returns:
            The results of `train`, or those of `test` with `--eval-only`.
        """
        cfg = load_config(args.config_file, args.opts)
        with watchdog.watching(cfg.DISTRIBUTED.TIMEOUT):
            default_setup(cfg, args)
            modes = {
                "--resume": args.resume,
                "--resume-from": args.resume_from,
                "--eval-only": args.eval_only,
                "--debug": args.debug,
                "--stop-at": args.stop_at,
            }
            confirm_one_job(cfg, modes)
            if args.debug:
                with _debugging(cfg, args.eval_only):
                    return cls.test(cfg) if args.eval_only else cls(cfg, debug=True).train()
            if args.eval_only:
                return cls.test(cfg)
            try:
                trainer = cls(cfg, resume=args.resume, resume_from=args.resume_from)
                trainer.stop_at = args.stop_at
                return trainer.train()
            except Paused as stop:
                if comm.is_main_process():
                    print(f"{stop} Continue with --resume.")
                return {}
            except Preempted as stop:
                raise Preempted(f"{stop} Continue with --resume.") from None

    def unread_keys(self) -> list[str]:
        """Return the config keys that were set and never read. Every rank must call this method."""
        return log.unread_keys(self.cfg)

    def _build(self, source: TaskSource, start: Checkpoint | None) -> None:
        cfg = self.cfg
        is_branch = bool(self._resume_point and self._resume_point.branched)
        task, dataset = build.build_task_and_data(cfg, source, start, True, is_branch)
        self.task, self.model, self.train_dataset = task, task.model, dataset
        digests = frozen_digests(task, everywhere=cfg.CHECKPOINT.SKIP_FROZEN)
        with shapes_only(task):
            self._summary = log.describe_model(task) if comm.is_main_process() else ""
        placement = build.place_task(task, self._runtime)
        loader = self.build_train_loader(dataset, self.plan)
        self.timeline = build.build_timeline(cfg, loader)
        optimization = Optimization(placement, self.timeline, self.build_optimizer, self._storage)
        self.loop = loop = TrainingLoop(task, loader, optimization=optimization)
        self.hooks = loop.hooks
        schedules = [each.schedule for each in optimization.schedules.values()]
        self._decay_starts = {getattr(schedule, "decay_start", 0) for schedule in schedules}
        # The loader may hold a wrapped dataset. Hooks get the original.
        loop.train_dataset = dataset
        loop.scorer.ema = self._build_ema(is_new=start is None)
        self._reporter = Reporter(loop, self.build_writers() if comm.is_main_process() else [])
        self._test = build_eval_datasets(task, "TEST", self.build_eval_datasets)
        self._val = build_eval_datasets(task, "VAL", self.build_eval_datasets)
        task.splits.record(self._val, self._test)
        # The evaluators write their reports into a folder with the name of the dataset.
        comm.decided_by_main(lambda: self.folder.refuse_if_occupied(True, self._test))
        self._validation = Validation(loop, self._val, self._test, is_new=start is None)
        self._state = TrainingState(
            loop,
            self._validation,
            self._reporter,
            self._job,
            self._checkpointer,
            log.environment(placement, type(self)),
            digests,
        )
        for hook in self.build_hooks():
            if not isinstance(hook, HookBase):
                raise UserError(f"HOOKS: {type(hook).__name__} must be a subclass of HookBase.")
            hook.trainer = loop
            self.hooks.append(hook)

    def _build_ema(self, is_new: bool) -> Ema | None:
        settings, steps = self.cfg.EMA, self.timeline.max_iter
        if not settings.ENABLED:
            return None
        phases = self.loop.optimization.phases_that_train(self.model)
        ema = Ema(self.model, settings, phases)
        periods = [phase.every for phase in self.task.phases() if phase.name in phases]
        updates = steps // min(periods, default=1)
        if is_new and not self._debug and not ema.is_trained_after(updates):
            raise UserError(
                f"With EMA.DECAY {settings.DECAY} and no warm-up, the average would still be "
                f"{settings.DECAY**updates:.0%} the initial weights after the run's {steps} steps, "
                "and it is the average that is scored. Set EMA.WARMUP ratio, or lower EMA.DECAY."
            )
        return ema

    def _resume(self, point: ResumePoint, start: Checkpoint, changes: dict[str, str]) -> None:
        """Restore the training state, and find out whether the run's results still stand."""
        loop = self.loop
        self._state.restore(start)
        for key, change in changes.items():
            logger.info("Changed on resume: %s %s", key, change)
        given = self.task.info.get(build.GIVEN), start.state["info"].get(build.GIVEN)
        self._is_changed = bool(changes.keys() - {"OUTPUT_DIR", "PLUGINS"}) or given[0] != given[1]
        if loop.has_steps_left:
            stable = self.output_dir / STABLE
            if stable.exists() and any("SOLVER.MAX_" in key for key in changes):
                logger.warning(
                    "The rate had begun to decay, and jumps with the run's new length. To avoid "
                    "that, continue from %s in another OUTPUT_DIR, with --resume-from.",
                    stable,
                )
            return
        # A shorter length ends a run that was stopped, and the same length may be spelt anew.
        if not point.ended or loop.max_iter == loop.steps_done:
            changes = {key: text for key, text in changes.items() if "SOLVER.MAX_" not in key}
        refuse_new_training(changes, self._validation.chooses)
        is_finished = point.ended and comm.decided_by_main(self.folder.is_finished)
        if is_finished or point.branched:
            earlier = start.state["trainer"]["environment"]
            refuse_new_plugins(changes, earlier, self._state.environment)
        # Any other change may affect the results, so they are computed again.
        self._is_finished = is_finished and not (self._is_changed or self.task.splits.tests_changed)

    def _open_folder(self) -> None:
        """Mark the run as running and prepare its folder. No earlier code changes a run's files."""
        point, loop, path = self._resume_point, self.loop, self.output_dir
        self._job.begin(0 if point and point.branched else loop.steps_done, loop.max_iter)
        self._log.open(path)
        if comm.is_main_process():
            (path / RESULTS).unlink(missing_ok=True)
            if point and point.ended and Path(point.path).name != FINAL:
                (path / FINAL).unlink()  # It holds what a hook made of the weights after training.
            self.folder.write_config(self.cfg)
        self._checkpointer.tidy()
        if point and loop.has_steps_left:
            self._checkpointer.reopen(loop.steps_done - 1)
        if point and point.branched:
            best = self._validation.best.get("iteration")
            found = comm.decided_by_main(lambda: adopt_history(point.path, path, best))
            if best is not None and not found:
                text = "The best weights up to %s are gone; the branch finds its own."
                logger.warning(text, point.path)
                self._validation.best = {}
        log.log_start(self.cfg, self._runtime, path)
        logger.info("Data: %s", self._describe_sizes())
        logger.info("%s", f"{self._summary}\n{describe_groups(self.optimizers)}".strip())
        if point:
            logger.info("Resuming from %s, after %d steps.", point.path, loop.steps_done)

    def _describe_sizes(self) -> str:
        parts = []
        datasets = [("training", self.train_dataset), *self._val.items(), *self._test.items()]
        for name, dataset in datasets:
            if dataset is not None:
                size = index_of(dataset).size
                parts.append(f"{name} of unknown size" if size is None else f"{name} {size:,}")
        return ", ".join(parts) or "none"

    def _run_steps(self) -> None:
        """Take the remaining steps. After a stop signal, save and raise `Preempted`."""
        loop = self.loop
        stop = loop.timeline.steps(self.stop_at, "--stop-at") if self.stop_at else loop.max_iter
        self._reporter.call("open", loop, loop.steps_done - self._validation.pending)
        with loop.running():
            if loop.steps_done == 0:
                if results := self._validation.before_first_step():
                    self._reporter.report_start(results)
                self._state.check()
            if self._validation.pending:
                must_stop = self._finish_step()
            else:
                must_stop = comm.any_rank(signals.stop_requested())[0]
            while loop.has_steps_left:
                if must_stop:
                    raise Preempted
                if loop.steps_done >= stop:
                    self._pause(is_on_time=loop.steps_done == stop > 0)
                loop.run_step()
                must_stop = self._finish_step()
        if not self._state.has_saved_final:
            self._state.save([FINAL])

    def _blame_data(self, step: int) -> None:
        """Raise a UserError if a step whose loss was not finite had a NaN in its data."""
        chunks = self.loop.chunks
        if step != self.loop.iter and isinstance(self.loop.loader, MapLoader):
            chunks = next(self.loop.loader.steps(step))
        floats = [each for each in tensors_in(chunks) if each.is_floating_point()]
        if comm.any_rank(any(each.isnan().any() for each in floats))[0]:
            raise UserError(
                f"The training data of step {step} has a NaN, and its loss or gradient was not "
                "finite. Fill in or drop such samples, or pass over them with "
                "SOLVER.SKIP_NONFINITE_STEPS."
            ) from None

    def _pause(self, is_on_time: bool) -> None:
        """Save the run, and record its validation score for `toolkit sweep --prune`."""
        loop, facts = self.loop, {}
        if loop.iter < loop.steps_done:  # Otherwise the run has just begun or been resumed.
            self._state.save([periodic_name(loop.iter)])
        if is_on_time and self._validation.chooses:
            facts["score"] = self._validation.score_at_pause()
        comm.decided_by_main(lambda: self.folder.record_stop(str(self.stop_at), facts))
        raise Paused

    def _finish_step(self) -> bool:
        """Validate, report and save. Return whether a signal has asked the run to stop."""
        loop, mark = self.loop, self._storage.mark()
        self._validation.pending = False
        try:
            evaluated = self._validation.run_if_due()
        except Preempted:
            self._storage.rewind(mark)
            self._validation.pending = True
            self._state.save([periodic_name(loop.iter)])
            raise
        self._reporter.report_step(evaluated)
        if loop.iter == 0 and not loop.is_last_step:
            log.warn_of_unread(self.cfg, log.unread_after_first_step(self.task))
        if loop.steps_done in self._decay_starts:
            self._state.save([STABLE])
        return self._state.save_if_due(evaluated)

    def _conclude(self) -> Results:
        """Choose the weights to report, score them, and write the results.

        If the run is stopped here, a resume does all of it again.
        """
        loop, scorer = self.loop, self.loop.scorer
        name, validated = self._load_best_weights()
        # From here on the model itself holds the weights that are scored.
        ema, scorer.ema = scorer.ema, None
        drops_average = False
        if ema and name == FINAL:
            drops_average = not ema.is_trained_after(ema.updates)
            if drops_average:
                logger.info("The run ended before its average was trained, so that is not scored.")
            else:
                ema.swap()
        iteration, tested = self.task.step, self._validation.test_results
        if self._call_after_train() or drops_average:
            loop.move_to(loop.iter)
            self._state.save_changed_weights()
            name, validated, tested = FINAL, None, None
        # A stored validation may have been computed under other settings.
        if validated is None or self._is_changed:
            validated = scorer.score(self._val) if self._val else {}
        if tested is None:
            has_test = self._test if self._val else self._validation.enabled
            tested = scorer.score(self._test, self.output_dir) if has_test else {}
        tested = scorer.with_overlap(tested, self._test)
        validated = scorer.with_overlap(validated, self._val)
        results = {_beside(tested, key): metrics for key, metrics in validated.items()} | tested
        self._reporter.report_results(results)
        self._reporter.close()
        if comm.is_main_process():
            facts = {"weights": name, "iteration": iteration, "metric": loop.main_metric}
            lower = {m: self.task.lower_is_better(m) for each in results.values() for m in each}
            self.folder.write_results(results, facts | {"lower_is_better": lower})
        if results:
            table = results_table(results)
            logger.info("Results of %s, after %d steps:\n%s", name, iteration + 1, table)
        took = datetime.timedelta(seconds=round(time.monotonic() - self._started))
        logger.info("Took %s. Peak memory: %s.", took, describe_peak_memory(self.device))
        self._log.repeat_caveats()
        log.warn_of_unread(self.cfg, self.unread_keys())
        return results

    def _load_best_weights(self) -> tuple[str, Results | None]:
        """Return the name of the checkpoint to report, and its validation results if known."""
        validation = self._validation
        if not validation.chooses:
            return FINAL, {}
        if not validation.best:
            is_current = validation.latest.get("iteration") == self.loop.iter
            return FINAL, validation.latest["results"] if is_current else None
        best = self.output_dir / BEST
        try:
            # The file is opened lazily, so this only verifies it.
            comm.decided_by_main(lambda: open_checkpoint(best)["iteration"])
        except UserError as error:
            logger.warning("%s The last weights are scored instead.", error)
            return FINAL, None
        state = open_checkpoint(best, is_sharding(self.cfg), verify=False)
        if state["iteration"] != validation.best["iteration"]:
            text = "%s is from steps that were abandoned on a resume, and scored best then."
            logger.warning(text, BEST)
        restore_task(self.task, Checkpoint(str(best), state), "auto", verify=False)
        return BEST, state["trainer"]["validation"]["best"]["results"]

    def _call_after_train(self) -> bool:
        """Call the hooks' `after_train`, and return whether they changed the task's weights."""
        if not self.hooks:
            return False
        before = weights_digest(self.task)
        for hook in self.hooks:
            hook.after_train()
        return comm.any_rank(weights_digest(self.task) != before)[0]


def _beside(tested: Results, name: str) -> str:
    """Name a validation result so that it differs from the test results."""
    dataset = name.removesuffix(UNSEEN)
    return name.replace(dataset, f"{dataset}_val", 1) if dataset in tested else name


@contextlib.contextmanager
def _debugging(cfg: CfgNode, eval_only: bool) -> Iterator[None]:
    """Change `cfg` to that of a few steps in a folder that is removed after the block."""
    if eval_only and not cfg.MODEL.WEIGHTS:
        raise UserError("--debug works in a throw-away folder, so --eval-only needs MODEL.WEIGHTS.")
    with tempfile.TemporaryDirectory(prefix="toolkit-debug-") as folder:
        cfg.defrost()
        for key, value in (_DEBUG_OVERRIDES | {"OUTPUT_DIR": comm.broadcast(folder)}).items():
            cfg.merge_from_list([key, value])
        cfg.freeze()
        yield
    print("That folder was temporary, and is removed.")
