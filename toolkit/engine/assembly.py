"""Building the parts of a run from a config. Each part gets its own random seed."""

import dataclasses
import logging
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from toolkit.checkpoint.files import open_checkpoint
from toolkit.checkpoint.weights import load_part
from toolkit.config import CfgNode, Timeline, build_component, lengths, reads, rules
from toolkit.config.components import look_up
from toolkit.config.resolving import resolve_components
from toolkit.data import TrainLoader
from toolkit.modeling import skip_pretrained_weights
from toolkit.solver.groups import freeze
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.tasks.modes import chosen_modes
from toolkit.utils import UserError, comm, seeding
from toolkit.utils.device import can_sync_batch_norm, profits_from_amp, select

from .held_out import without_held_out
from .inheritance import inherited_preprocessing
from .initialization import initialize_from_data
from .parallel.meta_build import build_on_meta
from .parallel.placement import Placement, Replicated
from .parallel.sharded import Sharded, is_sharding
from .precision import widen_trained_weights
from .run.resume import ResumePoint
from .run.task_weights import restore_task
from .runtime import Runtime
from .step.compilation import compile_task
from .step.recomputation import recompute_activations

logger = logging.getLogger(__name__)

# The key in a task's `info` under which `fit` records the names of the objects that it was given.
GIVEN = "given"

BuildDataset = Callable[[CfgNode], Any]
BuildTask = Callable[[CfgNode, Mapping[str, Any]], Task]


def settle_config(cfg: CfgNode, stored: Mapping[str, Any] | None = None) -> CfgNode:
    """Return the frozen copy of `cfg` that a run uses.

    The components' names and arguments are checked, and paths are made absolute. A `SEED` of -1
    and a `SOLVER.AMP.ENABLED` of `auto` are replaced by values that all ranks share. The copy
    records which of its keys are read. Every rank must call this function.

    Args:
        cfg: the config, which is not changed.
        stored: the config in the checkpoint that the run continues, if any. The run keeps the
            `RULES` of that config, and its choices for those two keys.

    Raises:
        UserError: if a component is unknown, or its arguments are invalid.
    """
    cfg = rules.as_stored(resolve_components(cfg), stored) if stored else resolve_components(cfg)
    cfg.defrost()
    if cfg.SEED == -1:
        cfg.SEED = comm.broadcast(secrets.randbelow(2**31))
    if cfg.SOLVER.AMP.ENABLED == "auto":
        cfg.SOLVER.AMP.ENABLED = comm.broadcast(profits_from_amp(select(cfg.MODEL.DEVICE)))
    cfg.freeze()
    reads.track(cfg)
    return cfg


def task_class(cfg: CfgNode) -> type[Task]:
    found = look_up(TASK_REGISTRY, cfg.TASK.NAME, "TASK")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"TASK: {cfg.TASK.NAME} must be a subclass of toolkit.tasks.Task.")
    return found


def build_train_dataset(cfg: CfgNode) -> Any:
    return task_class(cfg).build_train_dataset(cfg)


def build_task(cfg: CfgNode, info: Mapping[str, Any]) -> Task:
    task: Task = build_component(TASK_REGISTRY, cfg.TASK, "TASK", cfg=cfg, info=info)
    return task


def describe_data(
    cfg: CfgNode, build_dataset: BuildDataset, kind: type[Task] | None = None
) -> tuple[Any, dict[str, Any]]:
    """Return the training dataset, and the `info` that `Task.describe` finds for it."""
    kind = kind or task_class(cfg)
    with comm.main_process_first(), seeding.isolated_rng(seeding.derive_seed(cfg.SEED, "TRAIN")):
        dataset = without_held_out(cfg, build_dataset(cfg))
        if kind.needs_data and dataset is None:
            raise UserError(f"DATASETS.TRAIN is empty, but the task {cfg.TASK.NAME} needs data.")
        return dataset, kind.describe(cfg, dataset)


def build_task_and_data(
    cfg: CfgNode,
    build_dataset: BuildDataset = build_train_dataset,
    build: BuildTask = build_task,
    start: ResumePoint | None = None,
    kind: type[Task] | None = None,
    defer: bool = False,
) -> tuple[Task, Any]:
    """Build the training dataset, then the task with the weights that training starts from.

    This loads `MODEL.WEIGHTS`, initialises the modules that ask for data, and applies
    `SOLVER.FREEZE`. Every rank must call the function.

    Args:
        cfg: the config, as `settle_config` returns it.
        build_dataset: a function from the config to the training dataset.
        build: a function from the config and the data's `info` to the task.
        start: the checkpoint that the run resumes from. Only `DefaultTrainer` passes one.
        kind: the class whose `describe` is called. The default is the class that `TASK` names.
        defer: under FSDP, leave large parameters on the meta device until `place_task` gives each
            rank its shard. They must not be read or changed before then.

    Returns:
        The task, on the CPU, and its training dataset, which is None for a task without data.

    Raises:
        UserError: if the data is missing or invalid, if the weights do not fit the model, or if a
            lazy module has not been initialised.
    """
    dataset, info = describe_data(cfg, build_dataset, kind)
    if start and start.state["info"].get("classes") != info.get("classes"):
        raise UserError(f"DATASETS.TRAIN no longer has the classes that {start.path} learned.")
    has_all_weights, model = start is not None and not start.state.get("frozen"), cfg.MODEL
    defer = defer and is_sharding(cfg)

    def build_with_weights() -> Task:
        task = build(
            cfg, start.state["info"] if start else info | inherited_preprocessing(cfg, info, stored)
        )
        widen_trained_weights(task, cfg)
        if not start and cfg.RULES > 1 and (modes := chosen_modes(task)):
            # The modes are stored because they depend on the initial weights, which a resumed run
            # no longer has.
            task.info["modes"] = modes
        if stored is not None:
            into, part = model.WEIGHTS_INTO, model.WEIGHTS_FROM
            adapted = task.adapt_checkpoint(stored)
            load_part(task.model, adapted, model.WEIGHTS, model.WEIGHTS_KIND, into, True, part)
        if lazy := next((name for name, p in task.named_parameters() if is_lazy(p)), None):
            raise UserError(f"{lazy} is lazy. Run one batch through its module in __init__.")
        if not has_all_weights:
            initialize_from_data(task, dataset, sharded=defer)
        freeze(task.model, cfg.SOLVER.FREEZE)
        if start:
            restore_task(task, start.state, "raw", start.path)
        return task

    seeding.seed_all(seeding.derive_seed(cfg.SEED, "weights"))
    with skip_pretrained_weights() if has_all_weights else comm.main_process_first():
        stored = open_weights(cfg) if model.WEIGHTS and not has_all_weights else None
        return build_on_meta(build_with_weights) if defer else build_with_weights(), dataset


def open_weights(cfg: CfgNode) -> dict[str, Any]:
    """Open `MODEL.WEIGHTS`. Under FSDP, tensors stay on disk and one rank per machine verifies."""
    lazily = is_sharding(cfg)
    return open_checkpoint(cfg.MODEL.WEIGHTS, lazily, not lazily or comm.get_local_rank() == 0)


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
    cfg, plan = runtime.cfg, runtime.plan
    if plan.batch_size < plan.world_size * plan.accumulation_steps:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH is {plan.batch_size}, too few for {plan.world_size} process(es) "
            f"with SOLVER.ACCUMULATION_STEPS {plan.accumulation_steps}. It counts the samples of "
            "all of them; raise it."
        )
    if cfg.DISTRIBUTED.SYNC_BN and plan.world_size > 1:
        if not can_sync_batch_norm(plan.device):
            raise UserError("DISTRIBUTED.SYNC_BN needs GPUs. Turn it off for CPU processes.")
        nn.SyncBatchNorm.convert_sync_batchnorm(task)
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

    The lengths for validation, logging and checkpoints are also resolved here, so that an invalid
    one is refused before training starts.

    Args:
        cfg: the config. `SOLVER.MAX_ITER` takes priority over `SOLVER.MAX_EPOCHS`.
        loader: the training loader, which knows the steps per epoch.

    Raises:
        UserError: if the run has no length, or a length is in epochs and the data's size is
            unknown.
    """
    solver, steps_per_epoch = cfg.SOLVER, loader.steps_per_epoch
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
