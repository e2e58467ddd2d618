"""Building a task outside of training: from a config, or from a checkpoint alone."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from toolkit.checkpoint import read_checkpoint
from toolkit.checkpoint.checkpointer import Checkpointer
from toolkit.checkpoint.weights import fit_weights, select_weights
from toolkit.config import CfgNode, build_component
from toolkit.config.components import look_up
from toolkit.config.loading import config_from_saved
from toolkit.config.plugins import installed_plugins
from toolkit.modeling import skip_pretrained_weights
from toolkit.tasks import TASK_REGISTRY, Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, seeding
from toolkit.utils import device as devices
from toolkit.utils.errors import Preempted
from toolkit.utils.file_io import write_text
from toolkit.utils.registry import UnknownNameError

from . import environment, run_folder
from .components import resolve_components
from .evaluation import build_eval_datasets, evaluation_mode, results_table, score
from .run_log import RunLog
from .runtime import build_runtime, torch_settings
from .state import restore_task

logger = logging.getLogger(__name__)


def task_class(cfg: CfgNode) -> type[Task]:
    found = look_up(TASK_REGISTRY, cfg.TASK.NAME, "TASK")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"TASK: {cfg.TASK.NAME} must be a subclass of toolkit.tasks.Task.")
    return found


def build_task(cfg: CfgNode, info: Mapping[str, Any]) -> Task:
    task: Task = build_component(TASK_REGISTRY, cfg.TASK, "TASK", cfg=cfg, info=info)
    return task


def describe_data(
    cfg: CfgNode, build_dataset: Callable[[CfgNode], Any]
) -> tuple[Any, dict[str, Any]]:
    """The training dataset, and the task's facts about it."""
    kind = task_class(cfg)
    with comm.main_process_first(), seeding.isolated_rng(seeding.derive_seed(cfg.SEED, "TRAIN")):
        dataset = build_dataset(cfg)
        if kind.needs_data and dataset is None:
            raise UserError(f"DATASETS.TRAIN is empty, but the task {cfg.TASK.NAME} needs data.")
        return dataset, kind.describe(cfg, dataset)


def load_task(
    checkpoint: str | os.PathLike[str], plugins: Sequence[str] = (), overrides: Sequence[Any] = ()
) -> Task:
    """The task in a checkpoint, ready for inference: on its device, in eval mode, with averaged
    weights if it has them.

    Args:
        plugins: the files or modules that define its components. Of those that the checkpoint
            itself names, only installed plugins are imported.
        overrides: `KEY VALUE` changes to its config.
    """
    source = os.fspath(checkpoint)
    state = read_checkpoint(source)
    if "format_version" not in state:
        raise UserError(f"{source} holds only weights. Give a checkpoint that a run wrote.")
    cfg = config_from_saved(state["config"], plugins)
    cfg.merge_from_list(["MODEL.DEVICE", "auto", "MODEL.WEIGHTS_KIND", "auto", *overrides])
    cfg.freeze()
    select_weights(state, cfg.MODEL.WEIGHTS_KIND, source)  # refuses one without its frozen weights
    try:
        with skip_pretrained_weights(), seeding.isolated_rng(cfg.SEED):
            task = build_task(cfg, state["info"])
    except (UserError, AttributeError) as error:
        unknown = isinstance(error, AttributeError) or isinstance(error.__cause__, UnknownNameError)
        absent = [name for name in state["config"]["PLUGINS"] if name not in installed_plugins()]
        if not (unknown and len(absent) > len(plugins)):
            raise
        flags = " ".join(f"--plugin {name}" for name in absent)
        raise UserError(
            f"{source} needs code from plugins, which a checkpoint may not import by itself "
            f"({error.__cause__ or error}). If you trust them, add: {flags}"
        ) from error
    restore_task(task, state, cfg.MODEL.WEIGHTS_KIND, source)
    return task.to(devices.select(cfg.MODEL.DEVICE)).eval()


def evaluate_weights(
    cfg: CfgNode,
    build_dataset: Callable[[CfgNode], Any],
    build: Callable[[CfgNode, Mapping[str, Any]], Task],
) -> Results:
    """The work of `--eval-only`."""
    cfg = resolve_components(cfg)
    folder, log = run_folder.output_dir(cfg) / "eval", RunLog()
    with log.attached():
        source, state = _weights_to_score(cfg)
        if cfg.SEED == -1:
            cfg.defrost()
            cfg.SEED = state["config"]["SEED"] if "format_version" in state else 0
            cfg.freeze()
        runtime = build_runtime(cfg, {})
        with torch_settings(cfg, runtime, training=False):
            task = _task_with_weights(cfg, state, source, build_dataset, build).to(runtime.device)
            datasets = build_eval_datasets(task, "TEST") or build_eval_datasets(task, "VAL")
            if not task.has_evaluation(datasets):
                raise UserError("There is nothing to evaluate. Set DATASETS.TEST.")
            run_folder.make_folder(folder)
            log.open(folder)
            environment.log_start(cfg, runtime, folder)
            try:
                with evaluation_mode(task, runtime):
                    results = score(task, datasets, runtime, folder)
            except Preempted:
                raise Preempted("The evaluation was stopped by a signal.") from None
        if comm.is_main_process():
            averaged = "ema" in state and cfg.MODEL.WEIGHTS_KIND != "raw"
            scored = {"weights": source, "iteration": state.get("iteration"), "ema": averaged}
            write_text(folder / "config.yaml", cfg.dump())
            run_folder.write_results(folder, results, scored)
        logger.info("Results of %s:\n%s", source, results_table(results))
        logger.info("The evaluation's files are in %s", folder)
    return results


def _weights_to_score(cfg: CfgNode) -> tuple[str, dict[str, Any]]:
    checkpointer = Checkpointer(run_folder.output_dir(cfg))
    if cfg.MODEL.WEIGHTS and not _only_started_from(cfg, checkpointer):
        with comm.main_process_first():
            return cfg.MODEL.WEIGHTS, read_checkpoint(cfg.MODEL.WEIGHTS)
    if (newest := checkpointer.load_newest()) is None:
        raise UserError(
            f"There are no weights to evaluate: MODEL.WEIGHTS is empty, and {cfg.OUTPUT_DIR} has "
            "no checkpoint. Set one of the two."
        )
    return str(newest[0]), newest[1]


def _only_started_from(cfg: CfgNode, checkpointer: Checkpointer) -> bool:
    """Whether MODEL.WEIGHTS is just what the run in OUTPUT_DIR was fine-tuned from."""
    saved = run_folder.read_config(checkpointer.folder)
    if not checkpointer.resumable() or saved.get("MODEL", {}).get("WEIGHTS") != cfg.MODEL.WEIGHTS:
        return False
    logger.warning(
        "MODEL.WEIGHTS is where the run in %s started, so its last checkpoint is scored. To score "
        "those weights themselves, set another OUTPUT_DIR.",
        checkpointer.folder,
    )
    return True


def _task_with_weights(
    cfg: CfgNode,
    state: dict[str, Any],
    source: str,
    build_dataset: Callable[[CfgNode], Any],
    build: Callable[[CfgNode, Mapping[str, Any]], Task],
) -> Task:
    model = cfg.MODEL
    if source == model.WEIGHTS and model.WEIGHTS_INTO:
        raise UserError(
            "MODEL.WEIGHTS_INTO would leave the rest of the model untrained, so it cannot be used "
            'to evaluate. Give weights for the whole model, and set MODEL.WEIGHTS_INTO "".'
        )
    weights = select_weights(state, model.WEIGHTS_KIND, source)
    ours = "format_version" in state
    info = state["info"] if ours else describe_data(cfg, build_dataset)[1]
    seeding.seed_all(seeding.derive_seed(cfg.SEED, "weights"))
    with skip_pretrained_weights():
        task = build(cfg, info)
    if ours and state["config"]["TASK"]["NAME"].lower() == cfg.TASK.NAME.lower():
        restore_task(task, state, model.WEIGHTS_KIND, source)
        task.step = state["iteration"]
        return task
    if len(task.state_dict()) > len(task.model.state_dict()):
        task = build(
            cfg, info
        )  # the file has nothing for its other modules, so they need their own
    fit_weights(task.model, weights, source)
    return task
