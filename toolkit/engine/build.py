"""Building the parts of a run from a config. Each part gets its own random seed."""

import secrets
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

from torch import nn

from toolkit.checkpoint.files import Checkpoint, is_toolkit_checkpoint
from toolkit.checkpoint.migrations import with_replaced_settings
from toolkit.config import CfgNode, Timeline, build_component, reads
from toolkit.config.components import look_up
from toolkit.config.resolving import resolve_components
from toolkit.data import DatasetLike, Datasets, TrainLoader, building_data, holds_out, index_of
from toolkit.data.run_data import HELD_OUT, RunData, record_in
from toolkit.modeling import skip_pretrained_weights
from toolkit.solver.groups import freeze
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.tasks.modes import chosen_modes
from toolkit.utils import CheckpointState, Info, UserError, comm, logger, seeding
from toolkit.utils.device import can_sync_batch_norm, profits_from_amp, select

from .initialization import inherited_preprocessing, initialize_from_data
from .parallel.meta_build import build_on_meta
from .parallel.placement import Placement, Replicated
from .parallel.sharded import Sharded, is_sharding
from .precision import sync_batch_norms, widen_trained_weights
from .resume import ResumePoint
from .runtime import Runtime
from .step.compilation import compile_task
from .step.recomputation import recompute_activations
from .weights import load_model, open_weights, restore_task

# The key in a task's `info` under which `fit` records the names of the objects that it was given.
GIVEN = "given"


def settle_config(cfg: CfgNode, checkpoint: CheckpointState | None = None) -> CfgNode:
    """Return the frozen copy of `cfg` that a run uses.

    The components' names and arguments are checked, and paths are made absolute. A `SEED` of -1
    and a `SOLVER.AMP.ENABLED` of `auto` are replaced by values that all ranks share. The copy
    records which of its keys are read. Every rank must call this function.

    Args:
        cfg: the config, which is not changed.
        checkpoint: the contents of the checkpoint that is continued or scored, if any. Its run's
            choices for those two keys are kept.

    Raises:
        UserError: if a component is unknown, or its arguments are invalid.
    """
    cfg = with_replaced_settings(resolve_components(cfg), checkpoint["info"] if checkpoint else {})
    cfg.defrost()
    amp = cfg.SOLVER.AMP
    if checkpoint and cfg.SEED == -1:
        cfg.SEED = checkpoint["config"]["SEED"]
    if checkpoint and amp.ENABLED == "auto":
        amp.ENABLED = checkpoint["config"]["SOLVER"]["AMP"]["ENABLED"]
    if cfg.SEED == -1:
        cfg.SEED = comm.broadcast(secrets.randbelow(2**31))
    if amp.ENABLED == "auto":
        amp.ENABLED = comm.broadcast(profits_from_amp(select(cfg.MODEL.DEVICE)))
    cfg.freeze()
    reads.track(cfg)
    return cfg


class TaskSource:
    """Where a run or an evaluation gets its task and its data. By default, that is the config."""

    cfg: CfgNode
    task: Task
    model: nn.Module

    @classmethod
    def task_class(cls, cfg: CfgNode) -> type[Task]:
        """Return the class that `TASK` names. Its `describe` is called before the task is built.

        Raises:
            UserError: if the name is unknown, or is not that of a `Task` subclass.
        """
        found = look_up(TASK_REGISTRY, cfg.TASK.NAME, "TASK")
        if not (isinstance(found, type) and issubclass(found, Task)):
            raise UserError(f"TASK: {cfg.TASK.NAME} must be a subclass of toolkit.tasks.Task.")
        return found

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> DatasetLike | None:
        """Return `DATASETS.TRAIN` as one dataset, or None for a task that needs no data.

        Rank 0 runs this method before the other ranks, so it must not communicate with them.
        """
        return cls.task_class(cfg).build_train_dataset(cfg)

    @classmethod
    def build_task(cls, cfg: CfgNode, info: Info) -> Task:
        """Build the task that `TASK` names, on the CPU. The trainer loads `MODEL.WEIGHTS` later.

        Args:
            cfg: the run's config.
            info: what `Task.describe` found out about the data. On resume, the checkpoint's `info`.
        """
        return build_component(TASK_REGISTRY, cfg.TASK, "TASK", cfg=cfg, info=info)

    def build_eval_datasets(self, split: str) -> Datasets:
        """Build the datasets of one split. Under `test`, use only `cfg`, `task` and `model`.

        Args:
            split: `"VAL"` or `"TEST"`.

        Returns:
            The datasets, by the names under which their results are reported. The trainer adds the
                part that is held out of the training data, if any.
        """
        return self.task.build_eval_datasets(split)


def eval_datasets(source: TaskSource, split: str) -> Datasets:
    """Build and check the datasets of `split`. Those of `"VAL"` include what is held out."""
    task = source.task
    held_out = task.splits.held_out if split == "VAL" else None
    with building_data(task.cfg, split):
        datasets = dict(source.build_eval_datasets(split))
        if held_out is not None:
            datasets[HELD_OUT] = task.checked(held_out, f"DATASETS.VAL: {HELD_OUT}")
    if held_out is not None and len(datasets) > 1 and task.splits.is_new:
        raise UserError(
            f"The run has validation data already, so {holds_out(task.cfg)} is not needed. Set it "
            "to 0. A task need not read that key, because the trainer splits the data."
        )
    for name, dataset in datasets.items():
        if index_of(dataset).size == 0:
            raise UserError(f"DATASETS.{split}: {name} has no samples.")
    return datasets


def describe_data(
    cfg: CfgNode, source: TaskSource, data: RunData, weights: Checkpoint | None
) -> Info:
    """Return the `info` of the training data, with the preprocessing that `weights` expect."""
    kind = source.task_class(cfg)
    dataset = data.train
    if kind.needs_data and dataset is None:
        raise UserError(f"DATASETS.TRAIN is empty, but the task {cfg.TASK.NAME} needs data.")
    with building_data(cfg, "TRAIN"):
        info = kind.describe(cfg, dataset)
    return info | inherited_preprocessing(cfg, info, weights.state) if weights else info


def build_task(
    cfg: CfgNode,
    info: Info,
    purpose: Literal["training", "evaluation", "inference"],
    source: TaskSource,
    checkpoint: Checkpoint | None,
    weights: Checkpoint | None = None,
    dataset: DatasetLike | None = None,
    defer: bool = False,
) -> Task:
    """Build a task with its weights, on the CPU, for a run, `--eval-only` or `load_task`.

    Args:
        cfg: the config.
        info: the facts about the training data.
        purpose: `training` adds the modules that only training needs, and lets `weights` lack the
            head. `inference` prepares the task to run without autocast.
        source: makes the task.
        checkpoint: a checkpoint of this task, whose whole state is restored.
        weights: instead of `checkpoint`, a file with weights for the model alone.
        dataset: the training data, for modules that are initialised from it.
        defer: leave large parameters on the meta device, for FSDP to shard.
    """
    training = purpose == "training"
    adds_modules = training or (
        purpose == "evaluation" and source.task_class(cfg).evaluates_with_training_modules
    )
    # What a checkpoint leaves out is rebuilt as the run first built it, from its starting weights.
    from_start = training or not weights
    if checkpoint:
        state = checkpoint.state
        if not training:
            checkpoint.refuse_if_partial()
        from_start = "frozen" in state or (adds_modules and "training_only" in state)
        first = cfg.MODEL.WEIGHTS if training else state["config"]["MODEL"]["WEIGHTS"]
        if from_start and first:
            weights = open_weights(cfg, first)

    def build() -> Task:
        with nullcontext() if from_start else skip_pretrained_weights():
            task = source.build_task(cfg, info)
        if weights and not from_start and len(task.state_dict()) > len(task.model.state_dict()):
            # The file has nothing for the task's other modules, so they need pretrained weights.
            task = source.build_task(cfg, info)
        widen_trained_weights(task, cfg, frozen_too=purpose == "inference")
        if training and not checkpoint and (modes := chosen_modes(task)):
            # The modes are stored because they depend on the initial weights, which a resumed run
            # no longer has.
            task.info["modes"] = modes
        if weights:
            load_model(task, weights, strict=not from_start)
        if training:
            for name, parameter in task.named_parameters():
                if nn.parameter.is_lazy(parameter):
                    raise UserError(f"{name} is lazy. Run a batch through its module in __init__.")
            if from_start:
                initialize_from_data(task, dataset, sharded=defer)
        if adds_modules:
            freeze(task.model, cfg.SOLVER.FREEZE)
            if not task.training_only:  # `fit` may be given a task that it has trained before.
                before = dict(task.named_children())
                task.build_training_modules()
                task.training_only = [n for n, _ in task.named_children() if n not in before]
        if checkpoint:
            restore_task(task, checkpoint, "raw" if training else cfg.MODEL.WEIGHTS_KIND)
        return task

    seeding.seed_all(seeding.derive_seed(cfg.SEED, "weights"))
    # Pretrained weights may have to be downloaded, which one rank should do for all.
    with comm.main_process_first() if from_start else nullcontext():
        return build_on_meta(build) if defer else build()


def build_task_and_data(
    cfg: CfgNode,
    source: TaskSource | None = None,
    start: ResumePoint | None = None,
    defer: bool = False,
) -> tuple[Task, DatasetLike]:
    """Build the training dataset, then the task with the weights that training starts from.

    This loads `MODEL.WEIGHTS`, initialises the modules that ask for data, and applies
    `SOLVER.FREEZE`. Every rank must call the function.

    Args:
        cfg: the config, as `settle_config` returns it.
        source: where the task and its data come from. Only `DefaultTrainer` passes one.
        start: the checkpoint that the run resumes from. Only `DefaultTrainer` passes one.
        defer: under FSDP, leave large parameters on the meta device until `place_task` gives each
            rank its shard. They must not be read or changed before then.

    Returns:
        The task, on the CPU, and its training dataset, which is None for a task without data.

    Raises:
        UserError: if the data is missing or invalid, if the weights do not fit the model, or if a
            lazy module has not been initialised.
    """
    source = source or TaskSource()
    state = start.state if start else None
    is_own = not (start and start.branched)
    data = RunData(cfg, source.task_class(cfg), source.build_train_dataset, state, is_own)
    weights = None
    if cfg.MODEL.WEIGHTS and not start:
        weights = open_weights(cfg, cfg.MODEL.WEIGHTS)
        if is_toolkit_checkpoint(weights.state):
            data.inherited = record_in(weights.state)
    info = describe_data(cfg, source, data, weights)
    if start:
        if start.state["info"].get("classes") != info.get("classes"):
            raise UserError(f"DATASETS.TRAIN no longer has the classes that {start.path} learned.")
        info = start.state["info"]
    defer = defer and is_sharding(cfg)
    task = build_task(cfg, info, "training", source, start, weights, data.train, defer)
    task.splits = data
    return task, data.train


def place_task(task: Task, runtime: Runtime) -> Placement:
    """Move `task` to its device, and make it ready to train on all ranks.

    This gives every rank the weights of rank 0, and applies `DISTRIBUTED.SYNC_BN`,
    `MODEL.CHECKPOINT_ACTIVATIONS`, `MODEL.COMPILE` and `DISTRIBUTED.FSDP`. It then seeds the global
    generators for whatever is built next, such as the loader. Every rank must call the function,
    before it builds any optimizer.

    Args:
        task: the task, which is changed in place.
        runtime: this rank's device and share of each batch.

    Returns:
        The placed task, to pass to `Optimization`.

    Raises:
        UserError: if the batch has fewer samples than there are chunks on all ranks, or one of
            those settings does not suit the device or the model.
    """
    cfg = runtime.cfg
    plan = runtime.plan
    if plan.batch_size < plan.world_size * plan.accumulation_steps:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH is {plan.batch_size}, too few for {plan.world_size} process(es) "
            f"with SOLVER.ACCUMULATION_STEPS {plan.accumulation_steps}. It counts the samples of "
            "all of them; raise it."
        )
    if cfg.DISTRIBUTED.SYNC_BN and plan.world_size > 1:
        if not can_sync_batch_norm(plan.device):
            raise UserError("DISTRIBUTED.SYNC_BN needs GPUs. Turn it off for CPU processes.")
        sync_batch_norms(task)
    if patterns := cfg.MODEL.CHECKPOINT_ACTIVATIONS:
        recompute_activations(task.model, patterns)
    if cfg.MODEL.COMPILE:
        compile_task(task, runtime)
    shared = Sharded if cfg.DISTRIBUTED.FSDP else Replicated
    placement = (shared if plan.world_size > 1 else Placement)(task, runtime)
    seeding.seed_all(seeding.derive_seed(cfg.SEED, "components"))
    return placement


def build_timeline(cfg: CfgNode, loader: TrainLoader) -> Timeline:
    """Work out the run's length and its warm-up, in steps.

    Args:
        cfg: the config. `SOLVER.MAX_ITER` takes priority over `SOLVER.MAX_EPOCHS`.
        loader: the training loader, which knows the steps per epoch.

    Raises:
        UserError: if the run has no length, or a length is in epochs and the data's size is
            unknown.
    """
    solver = cfg.SOLVER
    steps_per_epoch = loader.steps_per_epoch
    if not (solver.MAX_ITER or (solver.MAX_EPOCHS and steps_per_epoch)):
        reason = "this run has no dataset of known length" if solver.MAX_EPOCHS else "both are 0"
        raise UserError(
            f"Set SOLVER.MAX_ITER: SOLVER.MAX_EPOCHS cannot give the length, as {reason}."
        )
    timeline = Timeline(solver.MAX_ITER or solver.MAX_EPOCHS * steps_per_epoch, steps_per_epoch)
    warmup = timeline.steps(solver.WARMUP, "SOLVER.WARMUP")
    if warmup > timeline.max_iter:
        logger.warning("SOLVER.WARMUP (%d steps) is longer than the run.", warmup)
    return replace(timeline, warmup=warmup)
