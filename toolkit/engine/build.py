"""Building the parts of a run from a config. Each part gets its own random seed."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torch.nn.parameter import is_lazy

from toolkit.checkpoint.files import is_toolkit_checkpoint
from toolkit.checkpoint.migrations import with_replaced_settings
from toolkit.checkpoint.weights import select_weights
from toolkit.config import CfgNode, Timeline, build_component, reads
from toolkit.config.components import look_up
from toolkit.config.resolving import resolve_components
from toolkit.data import TrainLoader
from toolkit.data.run_data import RunData, record_in
from toolkit.modeling import skip_pretrained_weights
from toolkit.solver.groups import freeze
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.tasks.modes import chosen_modes
from toolkit.utils import UserError, comm, seeding
from toolkit.utils.device import can_sync_batch_norm, profits_from_amp, select

from .initialization import inherited_preprocessing, initialize_from_data
from .parallel.meta_build import build_on_meta
from .parallel.placement import Placement, Replicated
from .parallel.sharded import Sharded, is_sharding
from .precision import sync_batch_norms, widen_trained_weights
from .runtime import Runtime
from .step.compilation import compile_task
from .step.recomputation import recompute_activations
from .weights import Checkpoint, load_model, open_weights, restore_task

logger = logging.getLogger(__name__)

# The key in a task's `info` under which `fit` records the names of the objects that it was given.
GIVEN = "given"


def settle_config(cfg: CfgNode, checkpoint: Mapping[str, Any] | None = None) -> CfgNode:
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
    cfg = resolve_components(cfg)
    cfg = with_replaced_settings(cfg, checkpoint["info"] if checkpoint else {})
    cfg.defrost()
    if checkpoint and cfg.SEED == -1:
        cfg.SEED = checkpoint["config"]["SEED"]
    if checkpoint and cfg.SOLVER.AMP.ENABLED == "auto":
        cfg.SOLVER.AMP.ENABLED = checkpoint["config"]["SOLVER"]["AMP"]["ENABLED"]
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


def _configured_dataset(cfg: CfgNode) -> Any:
    return task_class(cfg).build_train_dataset(cfg)


def _configured_task(cfg: CfgNode, info: Mapping[str, Any]) -> Task:
    task: Task = build_component(TASK_REGISTRY, cfg.TASK, "TASK", cfg=cfg, info=info)
    return task


@dataclasses.dataclass(frozen=True)
class TaskSource:
    """Where a run gets its task and its training data. By default, both come from the config.

    Attributes:
        task_class: returns the class whose `describe` is called.
        dataset: returns the whole training dataset, or None.
        task: returns the task, given the config and the data's `info`.
    """

    task_class: Callable[[CfgNode], type[Task]] = task_class
    dataset: Callable[[CfgNode], Any] = _configured_dataset
    task: Callable[[CfgNode, Mapping[str, Any]], Task] = _configured_task


FROM_CONFIG = TaskSource()


def describe_data(cfg: CfgNode, source: TaskSource, data: RunData) -> dict[str, Any]:
    """Return the `info` that `Task.describe` finds for the training data."""
    kind, dataset = source.task_class(cfg), data.train
    if kind.needs_data and dataset is None:
        raise UserError(f"DATASETS.TRAIN is empty, but the task {cfg.TASK.NAME} needs data.")
    with comm.main_process_first(), seeding.isolated_rng(seeding.derive_seed(cfg.SEED, "TRAIN")):
        return kind.describe(cfg, dataset)


def build_task(
    cfg: CfgNode,
    info: Mapping[str, Any],
    purpose: Literal["training", "evaluation", "inference"],
    source: TaskSource = FROM_CONFIG,
    checkpoint: Checkpoint | None = None,
    weights: Checkpoint | None = None,
    dataset: Any = None,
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
        from_start = bool(state.get("frozen")) or (adds_modules and "training_only" in state)
        if not training:
            # This refuses a checkpoint that leaves out frozen weights, and serves resume only.
            select_weights(state, cfg.MODEL.WEIGHTS_KIND, checkpoint.path)
        first = cfg.MODEL.WEIGHTS if training else state["config"]["MODEL"]["WEIGHTS"]
        if from_start and first:
            weights = open_weights(cfg, first)

    def build() -> Task:
        with contextlib.nullcontext() if from_start else skip_pretrained_weights():
            task = source.task(cfg, info)
        if weights and not from_start and len(task.state_dict()) > len(task.model.state_dict()):
            # The file has nothing for the task's other modules, so they need pretrained weights.
            task = source.task(cfg, info)
        widen_trained_weights(task, cfg, frozen_too=purpose == "inference")
        if training and not checkpoint and (modes := chosen_modes(task)):
            # The modes are stored because they depend on the initial weights, which a resumed run
            # no longer has.
            task.info["modes"] = modes
        if weights:
            load_model(task, weights, strict=not from_start)
        for name, parameter in task.named_parameters():
            if training and is_lazy(parameter):
                raise UserError(f"{name} is lazy. Run one batch through its module in __init__.")
        if training and from_start:
            initialize_from_data(task, dataset, sharded=defer)
        if adds_modules:
            freeze(task.model, cfg.SOLVER.FREEZE)
            _add_training_modules(task)
        if checkpoint:
            restore_task(task, checkpoint, "raw" if training else cfg.MODEL.WEIGHTS_KIND)
        return task

    seeding.seed_all(seeding.derive_seed(cfg.SEED, "weights"))
    # Pretrained weights may have to be downloaded, which one rank should do for all.
    with comm.main_process_first() if from_start else contextlib.nullcontext():
        return build_on_meta(build) if defer else build()


def _add_training_modules(task: Task) -> None:
    """Let the task add its teacher and the like, and note their names in `training_only`."""
    if task.training_only:  # `fit` was given a task that it has trained before.
        return
    before = dict(task.named_children())
    task.build_training_modules()
    task.training_only = [name for name, _ in task.named_children() if name not in before]


def build_task_and_data(
    cfg: CfgNode,
    source: TaskSource = FROM_CONFIG,
    start: Checkpoint | None = None,
    defer: bool = False,
    is_branch: bool = False,
) -> tuple[Task, Any]:
    """Build the training dataset, then the task with the weights that training starts from.

    This loads `MODEL.WEIGHTS`, initialises the modules that ask for data, and applies
    `SOLVER.FREEZE`. Every rank must call the function.

    Args:
        cfg: the config, as `settle_config` returns it.
        source: where the task and its data come from. Only `DefaultTrainer` passes one.
        start: the checkpoint that the run resumes from. Only `DefaultTrainer` passes one.
        defer: under FSDP, leave large parameters on the meta device until `place_task` gives each
            rank its shard. They must not be read or changed before then.
        is_branch: whether `start` is of another run, whose training data need not be this one's.

    Returns:
        The task, on the CPU, and its training dataset, which is None for a task without data.

    Raises:
        UserError: if the data is missing or invalid, if the weights do not fit the model, or if a
            lazy module has not been initialised.
    """
    state = start.state if start else None
    data = RunData(cfg, source.task_class(cfg), source.dataset, state, is_own=not is_branch)
    info = describe_data(cfg, source, data)
    weights = None
    if start:
        if start.state["info"].get("classes") != info.get("classes"):
            raise UserError(f"DATASETS.TRAIN no longer has the classes that {start.path} learned.")
        info = start.state["info"]
    elif cfg.MODEL.WEIGHTS:
        weights = open_weights(cfg)
        info |= inherited_preprocessing(cfg, info, weights.state)
        if is_toolkit_checkpoint(weights.state):
            data.inherited = record_in(weights.state)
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
    solver, steps_per_epoch = cfg.SOLVER, loader.steps_per_epoch
    if not (solver.MAX_ITER or (solver.MAX_EPOCHS and steps_per_epoch)):
        reason = "this run has no dataset of known length" if solver.MAX_EPOCHS else "both are 0"
        raise UserError(
            f"Set SOLVER.MAX_ITER: SOLVER.MAX_EPOCHS cannot give the length, as {reason}."
        )
    timeline = Timeline(solver.MAX_ITER or solver.MAX_EPOCHS * steps_per_epoch, steps_per_epoch)
    warmup = timeline.steps(solver.WARMUP, "SOLVER.WARMUP")
    if warmup > timeline.max_iter:
        logger.warning("SOLVER.WARMUP (%d steps) is longer than the run.", warmup)
    return dataclasses.replace(timeline, warmup=warmup)
