"""`--eval-only`: scoring stored weights."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from toolkit.checkpoint.files import is_toolkit_checkpoint
from toolkit.config import CfgNode
from toolkit.config.resolving import resolve_components
from toolkit.config.section import flatten
from toolkit.data.run_data import RunData
from toolkit.runs import RunFolder
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm
from toolkit.utils.errors import Preempted

from .build import FROM_CONFIG, TaskSource, build_task, describe_data, settle_config
from .initialization import inherited_preprocessing
from .log import RunLog, log_start, unread_keys, warn_of_unread
from .parallel.placement import Placement
from .parallel.sharded import Sharded, is_sharding
from .runtime import Runtime
from .scoring import Scorer, build_eval_datasets, results_table
from .weights import Checkpoint, open_weights

logger = logging.getLogger(__name__)

_OF_VALIDATION = ("TEST.EVAL_", "TEST.BEST_", "TEST.PATIENCE")


def evaluate_weights(
    cfg: CfgNode,
    source: TaskSource = FROM_CONFIG,
    build_datasets: Callable[[Task, str], dict[str, Any]] = build_eval_datasets,
) -> Results:
    """Evaluate stored weights without training, as `--eval-only` does.

    The weights are `MODEL.WEIGHTS`, which may be a run's folder. If that key is empty, or only
    names the weights that the run in `OUTPUT_DIR` started from, they are that run's. A run's
    weights are those that it reported, or its newest if it is not finished. Without any of these,
    a task that `evaluates_published_models` scores `MODEL` as it is. The data is `DATASETS.TEST`,
    or else the validation data. Files are written only under `OUTPUT_DIR/eval/`. Every rank must
    call this function.

    Args:
        cfg: the config.
        source: where the task and its data come from. Only `DefaultTrainer` passes one.
        build_datasets: returns the datasets of a split. Only `DefaultTrainer` passes one.

    Returns:
        The metrics by dataset name.

    Raises:
        UserError: if there are no weights or no data to evaluate, if the weights do not fit the
            model, or if the run's held-out data has changed.
        Preempted: if a stop signal interrupts the evaluation.
    """
    cfg = resolve_components(cfg)
    run, log = RunFolder.of(cfg), RunLog()
    folder = RunFolder(run.path / "eval")
    with log.attached():
        comm.decided_by_main(folder.refuse_if_occupied)
        own_path = comm.decided_by_main(lambda: _own_weights(cfg, run))
        weights = Checkpoint(f"{cfg.MODEL.NAME}, as published", {})
        if own_path or cfg.MODEL.WEIGHTS:
            weights = open_weights(cfg, own_path)
        elif not source.task_class(cfg).evaluates_published_models:
            raise UserError(
                f"There are no weights to evaluate: MODEL.WEIGHTS is empty, and {run.path} has no "
                "checkpoint. Set one of the two."
            )
        state = weights.state
        stored = state if is_toolkit_checkpoint(state) else None
        cfg = settle_config(cfg, stored)
        runtime = Runtime.from_config(cfg)
        with runtime.applied(training=False):
            data = RunData(cfg, source.task_class(cfg), source.dataset, stored, bool(own_path))
            task = _task_with_weights(cfg, source, data, weights, is_own=bool(own_path))
            task.splits = data
            scorer = Scorer((Sharded if is_sharding(cfg) else Placement)(task, runtime))
            datasets = build_datasets(task, "TEST") or build_datasets(task, "VAL")
            if not task.has_evaluation(datasets):
                raise UserError("There is nothing to evaluate. Set DATASETS.TEST.")
            folder.create()
            log.open(folder.path)
            log_start(cfg, runtime, folder.path)
            try:
                results = scorer.score(datasets, folder.path)
                results = scorer.with_overlap(results, datasets)
            except Preempted:
                raise Preempted("The evaluation was stopped by a signal.") from None
        if comm.is_main_process():
            averaged = "ema" in state and cfg.MODEL.WEIGHTS_KIND != "raw"
            facts = {"weights": weights.path, "iteration": state.get("iteration"), "ema": averaged}
            folder.write_config(cfg)
            folder.write_results(results, facts)
        logger.info("Results of %s:\n%s", weights.path, results_table(results))
        log.repeat_caveats()
        warn_of_unread(cfg, [key for key in unread_keys(cfg) if _concerns(cfg, stored, key)])
        logger.info("The evaluation's files are in %s", folder.path)
    return results


def _own_weights(cfg: CfgNode, run: RunFolder) -> str:
    """Return the checkpoint of the run in `OUTPUT_DIR`, or "" if `MODEL.WEIGHTS` is meant."""
    own, asked = run.weights(), cfg.MODEL.WEIGHTS
    if own is None or asked not in ("", run.config().get("MODEL", {}).get("WEIGHTS")):
        return ""
    if asked:
        logger.info(
            "MODEL.WEIGHTS is where the run in %s started, so the run's own weights are scored. To "
            "score MODEL.WEIGHTS itself, set another OUTPUT_DIR.",
            run.path,
        )
    return str(own)


def _task_with_weights(
    cfg: CfgNode, source: TaskSource, data: RunData, weights: Checkpoint, is_own: bool
) -> Task:
    state, defer = weights.state, is_sharding(cfg)
    if not (is_own or cfg.MODEL.WEIGHTS):
        return build_task(cfg, {}, "evaluation", source, defer=defer)
    takes_part = not is_own and (cfg.MODEL.WEIGHTS_FROM or cfg.MODEL.WEIGHTS_INTO)
    if is_toolkit_checkpoint(state) and not takes_part:
        info = state["info"]
        if state["config"]["TASK"]["NAME"].lower() == cfg.TASK.NAME.lower():
            return build_task(cfg, info, "evaluation", source, checkpoint=weights, defer=defer)
    else:
        info = describe_data(cfg, source, data)
        info |= inherited_preprocessing(cfg, info, state)
    return build_task(cfg, info, "evaluation", source, weights=weights, defer=defer)


def _concerns(cfg: CfgNode, stored: Mapping[str, Any] | None, key: str) -> bool:
    """Return whether to warn if `key` is unread. Most keys are for training, and rightly unread."""
    if stored is None:
        return key in ("TEST.FLIP", "TEST.SHIFT", "TEST.EVALUATORS")
    now, then = (
        {name: value for name, value in flatten(each).items() if f"{name}.".startswith(f"{key}.")}
        for each in (cfg, stored["config"])
    )
    return (
        key.startswith(("TEST.", "INPUT.")) and not key.startswith(_OF_VALIDATION) and now != then
    )
