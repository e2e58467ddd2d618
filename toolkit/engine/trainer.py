"""The default trainer, which builds a run from a config and trains it to the end."""

import argparse
import datetime
import gc
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from toolkit.checkpoint.checkpointer import Checkpointer
from toolkit.config import CfgNode, load_config
from toolkit.config.resolving import resolve_components
from toolkit.data import BatchPlan, DatasetLike, MapLoader, TrainLoader
from toolkit.launch import watchdog
from toolkit.launch.agreement import confirm_one_job
from toolkit.runs.folder import BEST, FINAL, RESULTS, STABLE, RunFolder, periodic_name
from toolkit.solver.build import OptimizerSpec, build_optimizer, describe_groups
from toolkit.utils import (
    Preempted,
    Results,
    UserError,
    allocator,
    comm,
    events,
    log_caveat,
    logger,
    signals,
    tensors_in,
)
from toolkit.utils.arguments import refuse_conflicting_flags
from toolkit.utils.device import describe_peak_memory
from toolkit.utils.errors import Paused

from . import build, log
from .ema import Ema
from .eval_only import evaluate_weights
from .hooks import HOOK_REGISTRY
from .job import Job
from .loop import HookBase, TrainingLoop
from .parallel.meta_build import shapes_only
from .parallel.sharded import is_sharding
from .resume import (
    STARTING_FILES,
    Changes,
    ResumePoint,
    adopt_history,
    config_changes,
    find_resume_point,
    refuse_new_plugins,
    refuse_new_training,
    starting_files,
)
from .runtime import Runtime
from .scoring import results_table
from .state import TrainingState
from .step.finite import NotFinite
from .step.optimization import Optimization
from .validation import Validation
from .weights import frozen_digests, open_weights, restore_task, weights_digest
from .writers import Writer
from .writers.files import CurvesWriter, JsonWriter
from .writers.mlflow import MlflowWriter
from .writers.reporter import Reporter
from .writers.terminal import TerminalWriter
from .writers.wandb import WandbWriter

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


class DefaultTrainer(build.TaskSource):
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

    stop_at: str | None = None
    _has_run = _is_finished = _is_changed = False

    def __init__(
        self,
        cfg: CfgNode,
        resume: bool = False,
        resume_from: str | None = None,
        debug: bool = False,
    ) -> None:
        self._refuse_detectron2_methods()
        cfg = resolve_components(cfg)
        self.folder = RunFolder.of(cfg)
        self.output_dir = self.folder.path
        self._debug = debug
        self._started = time.monotonic()
        self._log = log.RunLog()
        self._storage = events.EventStorage()
        self._job = Job(self.output_dir)
        self._checkpointer = Checkpointer(
            self.output_dir, cfg.CHECKPOINT.KEEP_LAST, is_sharding(cfg), self._job.saved
        )
        with self._log, self._storage.activate(), ExitStack() as held:
            for warning in confirm_one_job(cfg, {}):
                log_caveat("%s", warning)
            held.enter_context(self._job)
            start = self._start = find_resume_point(cfg, self._checkpointer, resume, resume_from)
            state = start.state if start else {}
            self.cfg = build.settle_config(cfg, state)
            changes = config_changes(state, self.cfg) if start else {}
            self._earlier = state["trainer"]["environment"] if start else {}
            self._runtime = Runtime.from_config(self.cfg, self._earlier)
            self.plan = self._runtime.plan
            self.device = self.plan.device
            with self._runtime.applied():
                self._build(start)
                if start:
                    self._resume(start, changes)
            # Free the checkpoint's tensors.
            state.clear()  # type: ignore[attr-defined]
            # The folder stays locked until `train` ends.
            self._held = held.pop_all()

    def _build(self, start: ResumePoint | None) -> None:
        cfg = self.cfg
        files = comm.decided_by_main(lambda: starting_files(cfg, self._earlier))
        task, dataset = build.build_task_and_data(cfg, self, start, defer=True)
        self.task = task
        self.model = task.model
        self.train_dataset = dataset
        digests = frozen_digests(task)
        with shapes_only(task):
            self._summary = log.describe_model(task) if comm.is_main_process() else ""
        placement = build.place_task(task, self._runtime)
        loader = self.build_train_loader(dataset, self.plan)
        self.timeline = build.build_timeline(cfg, loader)
        optimization = Optimization(placement, self.timeline, self.build_optimizer, self._storage)
        self.loop = loop = TrainingLoop(task, loader, optimization=optimization)
        loop.train_dataset = dataset  # The loader may hold a wrapped dataset.
        if cfg.EMA.ENABLED:
            loop.scorer.ema = Ema(task.model, cfg.EMA, optimization.phases_that_train(task.model))
            if not (start or self._debug):
                loop.scorer.ema.refuse_short_run(task, loop.max_iter)
        self._reporter = Reporter(loop, self.build_writers() if comm.is_main_process() else [])
        test = build.eval_datasets(self, "TEST")
        val = build.eval_datasets(self, "VAL")
        task.splits.record(val, test)
        # The evaluators write their reports into a folder with the name of the dataset.
        comm.decided_by_main(lambda: self.folder.refuse_if_occupied(True, test))
        self._validation = Validation(loop, val, test, is_new=not start)
        environment = log.environment(self._runtime, type(self)) | {STARTING_FILES: files}
        self._state = TrainingState(
            loop,
            self._validation,
            self._reporter,
            self._job,
            self._checkpointer,
            environment,
            digests,
        )
        self.hooks = loop.hooks
        for hook in self.build_hooks():
            if not isinstance(hook, HookBase):
                raise UserError(f"HOOKS: {type(hook).__name__} must be a subclass of HookBase.")
            hook.trainer = loop
            self.hooks.append(hook)

    def __getattr__(self, name: str) -> Any:
        """Let a script or a builder read whatever a hook can, such as `max_iter`."""
        if "loop" not in vars(self):
            raise AttributeError(f"The trainer has no attribute {name!r}, or not yet.")
        return getattr(self.loop, name)

    @classmethod
    def _refuse_detectron2_methods(cls) -> None:
        for name, cure in _DETECTRON2_METHODS.items():
            if name in dir(cls):
                raise UserError(
                    f"DefaultTrainer never calls {cls.__name__}.{name}. Instead, {cure}. If your "
                    "own code calls that method, rename it."
                )

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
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
        deferring = nullcontext() if self._debug else signals.deferred(ends_process=False)
        with self._log, deferring, self._held, self._storage.activate(), self._runtime.applied():
            if self._is_finished:
                logger.info("The run in %s is already finished.", self.output_dir)
                restore_task(self.task, open_weights(self.cfg, self.output_dir), "auto", False)
                return comm.broadcast(self.folder.results())
            self._open_folder()
            self._reporter.call("open", self.loop, self.steps_done - self._validation.pending)
            try:
                self._run_steps()
                return self._conclude()
            except NotFinite as error:
                _blame_data(self.loop, error.step)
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
        cls._refuse_detectron2_methods()
        # There is no run, so this trainer gets only the attributes that describe the task.
        return evaluate_weights(cfg, cls.__new__(cls))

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

    def _resume(self, start: ResumePoint, changes: Changes) -> None:
        """Restore the training state, and find out whether the run's results still stand."""
        loop = self.loop
        self._state.restore(start.state)
        for key, change in changes.items():
            logger.info("Changed on resume: %s %s", key, change)
        has_other_objects = self.task.info.get(build.GIVEN) != start.state["info"].get(build.GIVEN)
        self._is_changed = bool(changes.keys() - {"OUTPUT_DIR", "PLUGINS"}) or has_other_objects
        but_length = {key: changes[key] for key in changes if "SOLVER.MAX_" not in key}
        if loop.has_steps_left:
            stable = self.output_dir / STABLE
            if stable.exists() and changes != but_length:
                logger.warning(
                    "The rate had begun to decay, and jumps with the run's new length. To avoid "
                    "that, continue from %s in another OUTPUT_DIR, with --resume-from.",
                    stable,
                )
            return
        # A shorter length ends a run that was stopped, and the same length may be spelt anew.
        if not start.ended or loop.max_iter == loop.steps_done:
            changes = but_length
        refuse_new_training(changes, self._validation.chooses)
        is_finished = start.ended and comm.decided_by_main(self.folder.is_finished)
        if is_finished or start.branched:
            refuse_new_plugins(changes, self._earlier, self._state.environment)
        # Any other change may affect the results, so they are computed again.
        self._is_finished = is_finished and not (self._is_changed or self.task.splits.tests_changed)

    def _open_folder(self) -> None:
        """Mark the run as running and prepare its folder. No earlier code changes a run's files."""
        start = self._start
        loop = self.loop
        validation = self._validation
        path = self.output_dir
        self._job.begin(loop.steps_done if start and not start.branched else 0, loop.max_iter)
        if comm.is_main_process():
            (path / RESULTS).unlink(missing_ok=True)
            if start and start.ended and not start.path.endswith(FINAL):
                (path / FINAL).unlink()  # It holds what a hook made of the weights after training.
            self.folder.write_config(self.cfg)
            self._checkpointer.tidy()
            if loop.has_steps_left:
                self._checkpointer.reopen(loop.steps_done - 1)
        self._log.begin(self._runtime, path)
        log.log_sizes({"training": self.train_dataset}, validation.val, validation.test)
        logger.info("%s", f"{self._summary}\n{describe_groups(self.optimizers)}".strip())
        if start:
            logger.info("Resuming from %s, after %d steps.", start.path, loop.steps_done)
            if start.branched:
                validation.best = comm.decided_by_main(
                    lambda: adopt_history(start.path, path, validation.best)
                )

    def _run_steps(self) -> None:
        """Take the remaining steps. After a stop signal, save and raise `Preempted`."""
        loop = self.loop
        stop = loop.timeline.steps(self.stop_at, "--stop-at") if self.stop_at else loop.max_iter
        schedules = loop.optimization.schedules.values()
        self._decay_starts = {getattr(each.schedule, "decay_start", 0) for each in schedules}
        with loop.running():
            if loop.steps_done == 0:
                if results := self._validation.before_first_step():
                    self._reporter.report_start(results)
                self._state.check()
            if self._validation.pending:
                must_stop = self._finish_step()
            elif loop.has_steps_left:
                must_stop = comm.any_rank(signals.stop_requested())[0]
            else:
                self._state.save([FINAL])
            while loop.has_steps_left:
                if must_stop:
                    raise Preempted
                if loop.steps_done >= stop:
                    self._pause(is_on_time=loop.steps_done == stop > 0)
                loop.run_step()
                must_stop = self._finish_step()

    def _pause(self, is_on_time: bool) -> None:
        """Save the run, and record its validation score for `toolkit sweep --prune`."""
        loop = self.loop
        facts = {}
        if loop.iter < loop.steps_done:  # Otherwise the run has just begun or been resumed.
            self._state.save([periodic_name(loop.iter)])
        if is_on_time and self._validation.chooses:
            facts["score"] = self._validation.score_at_pause()
        comm.decided_by_main(lambda: self.folder.record_stop(str(self.stop_at), facts))
        raise Paused

    def _finish_step(self) -> bool:
        """Validate, report and save. Return whether a signal has asked the run to stop."""
        loop = self.loop
        mark = self._storage.mark()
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
        loop = self.loop
        validation = self._validation
        name = BEST if validation.load_best_weights() else FINAL
        # From here on the model itself holds the weights that are scored.
        ema = loop.scorer.ema
        loop.scorer.ema = None
        drops_average = ema and name == FINAL and not ema.is_trained()
        if drops_average:
            logger.info("The run ended before its average was trained, so that is not scored.")
        elif ema and name == FINAL:
            ema.swap()
        iteration = self.task.step
        if self._call_after_train() or drops_average:
            loop.move_to(loop.iter)
            self._state.save_changed_weights()
            name = FINAL
            validation.known = None
        if self._is_changed and validation.chooses:
            validation.known = None  # The stored validation was computed under other settings.
        results = validation.final_results()
        self._reporter.report_results(results)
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
        logger.info("The run's files are in %s", self.cfg.OUTPUT_DIR)
        return results

    def _call_after_train(self) -> bool:
        """Call the hooks' `after_train`, and return whether they changed the task's weights."""
        if not self.hooks:
            return False
        before = weights_digest(self.task)
        for hook in self.hooks:
            hook.after_train()
        return comm.any_rank(weights_digest(self.task) != before)[0]


def default_setup(cfg: CfgNode, args: argparse.Namespace | None = None) -> None:
    """Check the flags and the config's components, and tune this process for training.

    The tuning changes glibc's memory allocator, unless a `MALLOC_*` variable is set, and exempts
    all existing objects from garbage collection. Both affect the whole process, so the constructor
    of `DefaultTrainer` leaves this call to the script. `DefaultTrainer.main` makes the call.

    Args:
        cfg: the config, which is not changed.
        args: the flags, as parsed by `default_argument_parser()`, if the script has any.

    Raises:
        UserError: if the flags conflict, or a component or one of its arguments is invalid.
    """
    refuse_conflicting_flags(args)
    resolve_components(cfg)
    allocator.tune(keep_freed=not cfg.DISTRIBUTED.FSDP)
    gc.freeze()  # Otherwise the garbage collector would scan every imported object repeatedly.


def _blame_data(loop: TrainingLoop, step: int) -> None:
    """Raise a UserError if a step whose loss was not finite had such data too."""
    chunks = loop.chunks
    if step != loop.iter and isinstance(loop.loader, MapLoader):
        chunks = next(loop.loader.steps(step))
    if comm.any_rank(not all(each.isfinite().all() for each in tensors_in(chunks)))[0]:
        raise UserError(
            f"The training data of step {step} has a NaN or an infinity, and its loss or gradient "
            "was not finite. Mend or drop such samples, or pass over them with "
            "SOLVER.SKIP_NONFINITE_STEPS."
        ) from None


@contextmanager
def _debugging(cfg: CfgNode, eval_only: bool) -> Iterator[None]:
    """Change `cfg` to that of a few steps in a folder that is removed after the block."""
    if eval_only and not cfg.MODEL.WEIGHTS:
        raise UserError("--debug works in a throw-away folder, so --eval-only needs MODEL.WEIGHTS.")
    with tempfile.TemporaryDirectory(prefix="toolkit-debug-") as folder:
        cfg.defrost()
        cfg.OUTPUT_DIR = comm.broadcast(folder)
        for pair in _DEBUG_OVERRIDES.items():
            cfg.merge_from_list(pair)
        cfg.freeze()
        yield
    print("That folder was temporary, and is removed.")
