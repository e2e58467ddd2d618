"""The default trainer: it builds a run from a config, and sees it through."""

import argparse
import contextlib
import dataclasses
import logging
import secrets
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from toolkit.checkpoint import load_weights
from toolkit.checkpoint.checkpointer import FINAL, Checkpointer
from toolkit.config import CfgNode, Timeline, lengths
from toolkit.data import BatchPlan, TrainLoader
from toolkit.modeling import skip_pretrained_weights
from toolkit.solver import OptimizerSpec, build_optimizer
from toolkit.solver.groups import freeze
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, seeding, signals
from toolkit.utils.errors import Preempted, describe_failure
from toolkit.utils.run_status import RESULTS, read_json

from . import environment, run_folder, tasks
from .components import resolve_components
from .conclusion import conclude
from .evaluation import build_eval_datasets
from .hooks.base import HOOK_REGISTRY, HookBase
from .hooks.ema import Ema
from .hooks.saving import Saving
from .hooks.seeding import EpochSeeding
from .hooks.timing import StepTimer
from .hooks.validation import EarlyStopping, Validation
from .hooks.writing import Writing
from .loop import TrainingLoop
from .modules import prepare_modules
from .optimization import Optimization
from .parallel import build_parallel
from .resume import Origin, config_changes, find_origin
from .run_log import FILE_ONLY, RunLog
from .runtime import build_runtime, torch_settings
from .state import frozen_digests, restore_task
from .training_state import TrainingState
from .writers import Writer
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
    """Builds everything that `cfg` describes. `train()` then runs it.

    Nothing of an earlier run in `OUTPUT_DIR` is touched until all of that has succeeded. To change
    a part, register a component, add a hook, write a `Task`, or override a `build_*` method.

    Args:
        resume: continue from `OUTPUT_DIR`, or start afresh if no checkpoint was ever written.
            Without it, a folder that holds a run is refused.
        resume_from: a checkpoint whose whole state is branched into `OUTPUT_DIR`.
        debug: leave the terminal and Ctrl-C to the debugger.

    Attributes:
        output_dir, train_dataset: as built. `TrainingLoop` lists the others.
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
        super().__init__()
        self.cfg = resolve_components(cfg)
        self.output_dir = run_folder.output_dir(self.cfg)
        self._debug, self._used = debug, False
        self._log = RunLog()
        self._held = contextlib.ExitStack()
        with self._held, self._log.attached(), self._storage.activate():
            comm.decided_by_main(self._lock)
            checkpointer = Checkpointer(self.output_dir, self.cfg.CHECKPOINT.KEEP_LAST)
            origin = find_origin(checkpointer, resume, resume_from)
            self._settle_config(origin)
            with torch_settings(self.cfg, self._runtime, training=True):
                self._build(checkpointer, origin)
            # Only its place is needed from here on, not a second copy of the weights.
            self._origin = origin and dataclasses.replace(origin, state={})
            self._held = self._held.pop_all()

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        return tasks.task_class(cfg).build_train_dataset(cfg)

    @classmethod
    def build_task(cls, cfg: CfgNode, info: Mapping[str, Any]) -> Task:
        return tasks.build_task(cfg, info)

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        return self.task.build_train_loader(dataset, plan)

    def build_optimizer(self, spec: OptimizerSpec) -> torch.optim.Optimizer:
        return build_optimizer(self.cfg, spec)

    def build_hooks(self) -> list[HookBase]:
        """The task's hooks and those of `HOOKS`. The default ones go around them."""
        named = [self.task.build(HOOK_REGISTRY, spec, "HOOKS") for spec in self.cfg.HOOKS]
        return [*self.task.hooks(), *named]

    def build_writers(self) -> list[Writer]:
        """Called on rank 0."""
        writers = [JsonWriter(), TerminalWriter(live=not self._debug)]
        writers += [TensorBoardWriter()] if self.cfg.TENSORBOARD.ENABLED else []
        return writers + ([WandbWriter()] if self.cfg.WANDB.ENABLED else [])

    def train(self) -> Results:
        """Run to the end and return the results. A stop signal saves, then raises `Preempted`."""
        if self._used:
            raise UserError("A trainer runs once. To go on, build a new one with resume=True.")
        self._used = True
        with (
            self._held,
            self._log.attached(),
            self._storage.activate(),
            torch_settings(self.cfg, self._runtime, training=True),
            contextlib.nullcontext() if self._debug else signals.deferred(),
        ):
            if comm.decided_by_main(self._is_finished):
                logger.info("The run in %s is already finished.", self.output_dir)
                return comm.broadcast(read_json(self.output_dir / RESULTS))
            self._open_folder()
            with self._recording_outcome():
                self._writers.open(self.steps_done - self._validation_pending)
                self._run()
                return conclude(self)

    @classmethod
    def test(cls, cfg: CfgNode) -> Results:
        """Score `MODEL.WEIGHTS`, else the run's last checkpoint. Writes only under `eval/`."""
        return tasks.evaluate_weights(cfg, cls.build_train_dataset, cls.build_task)

    @classmethod
    def main(cls, args: argparse.Namespace) -> Results:
        """Do what the flags of `default_argument_parser` ask. Pass it to `launch`."""
        from .defaults import run_command

        return run_command(cls, args)

    def _lock(self) -> None:
        self._held.enter_context(run_folder.lock(self.output_dir))

    def _settle_config(self, origin: Origin | None) -> None:
        """Fix the seed and the thread count, and compare the config with the resumed run's."""
        cfg, earlier = self.cfg, {}
        if cfg.SEED == -1:
            cfg.defrost()
            drawn = comm.broadcast(secrets.randbelow(2**31))
            cfg.SEED = origin.state["config"]["SEED"] if origin else drawn
            cfg.freeze()
        if origin:
            for key, change in config_changes(origin.state["config"], cfg).items():
                logger.info("Changed on resume: %s %s", key, change)
            earlier = origin.state["trainer"]["circumstances"]
        self._runtime = build_runtime(cfg, earlier)
        if self.plan.batch_size < self.plan.world_size * self.plan.accumulation_steps:
            raise UserError(
                f"SOLVER.IMS_PER_BATCH is {self.plan.batch_size}, too few for "
                f"{self.plan.world_size} process(es) with SOLVER.ACCUMULATION_STEPS "
                f"{self.plan.accumulation_steps}. It counts the samples of all of them; raise it."
            )

    def _build(self, checkpointer: Checkpointer, origin: Origin | None) -> None:
        cfg = self.cfg
        self.train_dataset, info = tasks.describe_data(cfg, self.build_train_dataset)
        self.task = self._build_weights(info, origin)
        frozen = frozen_digests(self.task) if cfg.CHECKPOINT.SKIP_FROZEN else {}
        self._summary = environment.describe_model(self.task) if comm.is_main_process() else ""
        prepare_modules(self.task, cfg, self.device)
        self._parallel = build_parallel(self.task, cfg, self.device)
        seeding.seed_all(seeding.derive_seed(cfg.SEED, "components"))
        self._loader = self.build_train_loader(self.train_dataset, self.plan)
        self.timeline = _timeline(cfg, self._loader.steps_per_epoch)
        self._optimization = Optimization(
            cfg, self._parallel, self._runtime, self.timeline, self._storage, self.build_optimizer
        )
        self._timer = StepTimer(self.plan.batch_size, self.plan.num_workers, self.device)
        self._assemble_hooks()
        circumstances = environment.circumstances(
            cfg, self._runtime, self.train_dataset, type(self)
        )
        self._state = TrainingState(self, checkpointer, circumstances, frozen)
        if origin:
            self._state.restore(origin)

    def _build_weights(self, info: dict[str, Any], origin: Origin | None) -> Task:
        cfg, model = self.cfg, self.cfg.MODEL
        if origin and origin.state["info"].get("classes") != info.get("classes"):
            raise UserError(f"DATASETS.TRAIN no longer has the classes that {origin.path} learned.")
        has_all_weights = origin is not None and not origin.state.get("frozen")
        seeding.seed_all(seeding.derive_seed(cfg.SEED, "weights"))
        with skip_pretrained_weights() if has_all_weights else comm.main_process_first():
            task = self.build_task(cfg, origin.state["info"] if origin else info)
            if model.WEIGHTS and not has_all_weights:
                load_weights(
                    task.model, model.WEIGHTS, model.WEIGHTS_KIND, model.WEIGHTS_INTO, True
                )
        if lazy := next((name for name, p in task.named_parameters() if is_lazy(p)), None):
            raise UserError(f"{lazy} is lazy. Run one batch through its module in __init__.")
        freeze(task.model, cfg.SOLVER.FREEZE)
        if origin:
            restore_task(task, origin.state, "raw", origin.path)
        return task

    def _assemble_hooks(self) -> None:
        cfg = self.cfg
        self._test_datasets = build_eval_datasets(self.task, "TEST")
        held_out = build_eval_datasets(self.task, "VAL")
        validated = held_out or self._test_datasets
        self._validation = None
        if self.task.has_evaluation(validated):
            self._validation = Validation(validated, is_test=not held_out)
        elif cfg.TEST.PATIENCE or self._optimization.follows_validation():
            raise UserError(
                "Early stopping (TEST.PATIENCE) and the plateau schedule need something to "
                "validate on. Set DATASETS.VAL."
            )
        self._ema = Ema(self.model, cfg.EMA) if cfg.EMA.ENABLED else None
        self._writers = Writing(self.build_writers() if comm.is_main_process() else [])
        self._saving = Saving()
        stopping = self._validation and EarlyStopping(self._validation, cfg.TEST.PATIENCE)
        closing = [self._ema, self._validation, stopping, self._writers, self._saving]
        self.hooks = [EpochSeeding(), *self.build_hooks(), *filter(None, closing)]
        for hook in self.hooks:
            if not isinstance(hook, HookBase):
                raise UserError(f"HOOKS: {type(hook).__name__} must be a subclass of HookBase.")
            hook.trainer = self

    def _is_finished(self) -> bool:
        own_final = self._origin and Path(self._origin.path) == self.output_dir / FINAL
        concluded = run_folder.is_finished(self.output_dir)
        return bool(own_final) and concluded and not self._has_steps_left()

    def _open_folder(self) -> None:
        """The first writes to the folder."""
        origin, checkpointer = self._origin, self._state.checkpointer
        self._log.open(self.output_dir)
        self._state.write_status("running")
        checkpointer.tidy()
        if origin and self._has_steps_left():
            checkpointer.reopen(self.steps_done - 1)
        if comm.is_main_process():
            (self.output_dir / RESULTS).unlink(missing_ok=True)
            run_folder.write_config(self.output_dir, self.cfg)
        if origin and origin.branched:
            self._state.adopt_history(origin)
        environment.log_start(self.cfg, self._runtime, self.output_dir)
        logger.info("%s", self._summary)
        if origin:
            logger.info("Resuming from %s, after %d steps.", origin.path, self.steps_done)

    @contextlib.contextmanager
    def _recording_outcome(self) -> Iterator[None]:
        try:
            try:
                yield
            finally:
                self._writers.close()
                self._state.checkpointer.wait()
        except Preempted:
            self._state.write_status("stopped")
            comm.synchronize()  # no rank may exit, and so end the job, while rank 0 still writes
            saved = self._state.steps_saved
            message = f"Stopped by a signal with {saved} steps saved. Continue with --resume."
            logger.info("%s", message, extra=FILE_ONLY)
            raise Preempted(message) from None
        except Exception as error:
            text = describe_failure(error)[1]
            logger.error("%s", text, extra=FILE_ONLY)
            with contextlib.suppress(Exception):  # the disk may be what failed
                self._state.write_status("failed", error=f"{type(error).__name__}: {error}"[:1000])
            raise
        self._state.write_status("finished")
        logger.info("The run's files are in %s", self.output_dir)


def _timeline(cfg: CfgNode, steps_per_epoch: int | None) -> Timeline:
    """The run's size. Every length in the config is resolved once, so that none fails later."""
    solver = cfg.SOLVER
    if not (solver.MAX_ITER or (solver.MAX_EPOCHS and steps_per_epoch)):
        reason = "this run has no dataset of known length" if solver.MAX_EPOCHS else "both are 0"
        raise UserError(
            f"Set SOLVER.MAX_ITER: SOLVER.MAX_EPOCHS cannot give the length, as {reason}."
        )
    timeline = Timeline(solver.MAX_ITER or solver.MAX_EPOCHS * steps_per_epoch, steps_per_epoch)
    timeline.steps(cfg.TEST.EVAL_START, "TEST.EVAL_START")
    timeline.period(cfg.TEST.EVAL_PERIOD, "TEST.EVAL_PERIOD")
    timeline.period(cfg.LOG_PERIOD, "LOG_PERIOD")
    if lengths.seconds(solver.CHECKPOINT_PERIOD) is None:
        timeline.period(solver.CHECKPOINT_PERIOD, "SOLVER.CHECKPOINT_PERIOD")
    warmup = timeline.steps(solver.WARMUP, "SOLVER.WARMUP")
    if warmup > timeline.max_iter:
        logger.warning("SOLVER.WARMUP (%d steps) is longer than the run.", warmup)
    return dataclasses.replace(timeline, warmup=warmup)
