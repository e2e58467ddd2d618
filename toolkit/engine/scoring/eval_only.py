"""`--eval-only`: scoring stored weights."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.checkpoint.checkpointer import Checkpointer
from toolkit.checkpoint.files import is_toolkit_checkpoint
from toolkit.checkpoint.weights import load_part, select_weights
from toolkit.config import CfgNode
from toolkit.config.resolving import resolve_components
from toolkit.config.section import flatten
from toolkit.data import holds_out
from toolkit.engine.assembly import (
    BuildDataset,
    BuildTask,
    build_task,
    build_train_dataset,
    describe_data,
    open_weights,
    settle_config,
)
from toolkit.engine.held_out import held_out_of
from toolkit.engine.inheritance import inherited_preprocessing
from toolkit.engine.parallel.meta_build import build_on_meta
from toolkit.engine.parallel.placement import Placement
from toolkit.engine.parallel.sharded import Sharded, is_sharding
from toolkit.engine.precision import widen_trained_weights
from toolkit.engine.run import environment
from toolkit.engine.run.data_record import check_held_out
from toolkit.engine.run.log import RunLog
from toolkit.engine.run.task_weights import restore_task
from toolkit.engine.run.unread import UnreadKeys
from toolkit.engine.runtime import Runtime
from toolkit.modeling import skip_pretrained_weights
from toolkit.runs import RunFolder
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, seeding
from toolkit.utils.errors import Preempted
from toolkit.utils.file_io import write_text

from .scorer import Scorer, build_eval_datasets
from .tables import results_table

logger = logging.getLogger(__name__)

_OF_VALIDATION = {
    *("TEST.EVAL_PERIOD", "TEST.EVAL_START", "TEST.EVAL_FIRST", "TEST.PATIENCE"),
    *("TEST.BEST_METRIC", "TEST.BEST_MODE"),
}


def evaluate_weights(
    cfg: CfgNode,
    build_dataset: BuildDataset = build_train_dataset,
    build: BuildTask = build_task,
) -> Results:
    """Evaluate stored weights without training, as `--eval-only` does.

    The weights are `MODEL.WEIGHTS`. If that key is empty, or only names the weights that the run in
    `OUTPUT_DIR` started from, they are that run's last checkpoint. The data is `DATASETS.TEST`, or
    else the validation data. Files are written only under `OUTPUT_DIR/eval/`. Every rank must call
    this function.

    Args:
        cfg: the config.
        build_dataset: a function from the config to the training dataset. It is called only if the
            weights come without the task's `info`, or to draw a held-out split again.
        build: a function from the config and the `info` to the task.

    Returns:
        The metrics by dataset name.

    Raises:
        UserError: if there are no weights or no data to evaluate, if the weights do not fit the
            model, or if the run's held-out data has changed.
        Preempted: if a stop signal interrupts the evaluation.
    """
    cfg = resolve_components(cfg)
    folder, log = RunFolder.of(cfg).path / "eval", RunLog()
    with log.attached():
        source, state = _weights_to_score(cfg)
        stored = state["config"] if is_toolkit_checkpoint(state) else None
        cfg = settle_config(cfg, stored or {"SEED": 0, "RULES": cfg.RULES})
        runtime = Runtime.from_config(cfg)
        with runtime.applied(training=False):
            task = _task_with_weights(cfg, state, source, build_dataset, build)
            scorer = Scorer((Sharded if is_sharding(cfg) else Placement)(task, runtime))
            tests = build_eval_datasets(task, "TEST")
            datasets = tests or build_eval_datasets(task, "VAL")
            if not tests and holds_out(cfg):
                datasets = datasets or held_out_of(describe_data(cfg, build_dataset)[0])
                check_held_out(cfg, datasets, state, is_own=source != cfg.MODEL.WEIGHTS)
            if not task.has_evaluation(datasets):
                raise UserError("There is nothing to evaluate. Set DATASETS.TEST.")
            RunFolder(folder).create()
            log.open(folder)
            environment.log_start(cfg, runtime, folder)
            try:
                results = scorer.score(datasets, folder)
            except Preempted:
                raise Preempted("The evaluation was stopped by a signal.") from None
        if comm.is_main_process():
            averaged = "ema" in state and cfg.MODEL.WEIGHTS_KIND != "raw"
            scored = {"weights": source, "iteration": state.get("iteration"), "ema": averaged}
            write_text(folder / "config.yaml", cfg.dump())
            RunFolder(folder).write_results(results, scored)
        logger.info("Results of %s:\n%s", source, results_table(results))
        log.repeat_caveats()
        UnreadKeys(cfg, functools.partial(_concerns_evaluation, cfg, stored)).warn()
        logger.info("The evaluation's files are in %s", folder)
    return results


def _concerns_evaluation(cfg: CfgNode, stored: Mapping[str, Any] | None, key: str) -> bool:
    """Return whether to warn if `key` is unread. Most keys are for training, and rightly unread."""
    if stored is None:
        return key in ("TEST.FLIP", "TEST.SHIFT", "TEST.EVALUATORS")
    now, then = (
        {k: v for k, v in flatten(c).items() if f"{k}.".startswith(f"{key}.")}
        for c in (cfg, stored)
    )
    return key.startswith(("TEST.", "INPUT.")) and key not in _OF_VALIDATION and now != then


def _weights_to_score(cfg: CfgNode) -> tuple[str, dict[str, Any]]:
    checkpointer = Checkpointer(RunFolder.of(cfg).path, lazy=is_sharding(cfg))
    if cfg.MODEL.WEIGHTS and not _only_started_from(cfg, checkpointer):
        with comm.main_process_first():
            return cfg.MODEL.WEIGHTS, open_weights(cfg)

    def newest() -> tuple[Path, dict[str, Any]]:
        if (found := checkpointer.load_newest()) is None:
            raise UserError(
                f"There are no weights to evaluate: MODEL.WEIGHTS is empty, and {cfg.OUTPUT_DIR} "
                "has no checkpoint. Set one of the two."
            )
        return found

    path, state = checkpointer.chosen_by_main(newest)
    return str(path), state


def _only_started_from(cfg: CfgNode, checkpointer: Checkpointer) -> bool:
    """Return whether `MODEL.WEIGHTS` is only what the run in `OUTPUT_DIR` was fine-tuned from."""
    saved = RunFolder(checkpointer.folder).config()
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
    build_dataset: BuildDataset,
    build: BuildTask,
) -> Task:
    model = cfg.MODEL
    if source == model.WEIGHTS and model.WEIGHTS_INTO:
        raise UserError(
            "MODEL.WEIGHTS_INTO would leave the rest of the model untrained, so it cannot be used "
            'to evaluate. Give weights for the whole model, and set MODEL.WEIGHTS_INTO "".'
        )
    part = model.WEIGHTS_FROM if source == model.WEIGHTS else ""
    # Called for its check: it refuses a checkpoint that leaves out frozen weights.
    select_weights(state, model.WEIGHTS_KIND, source)
    ours = is_toolkit_checkpoint(state) and not part
    info = state["info"] if ours else describe_data(cfg, build_dataset)[1]
    if not is_toolkit_checkpoint(state):
        info |= inherited_preprocessing(cfg, info, state)

    def build_with_weights() -> Task:
        with skip_pretrained_weights():
            task = build(cfg, info)
        widen_trained_weights(task, cfg)
        if ours and state["config"]["TASK"]["NAME"].lower() == cfg.TASK.NAME.lower():
            restore_task(task, state, model.WEIGHTS_KIND, source)
            task.step = state["iteration"]
            return task
        if len(task.state_dict()) > len(task.model.state_dict()):
            # The file has nothing for the task's other modules, so they need pretrained weights.
            task = build(cfg, info)
        load_part(task.model, state, source, model.WEIGHTS_KIND, "", False, part)
        return task

    seeding.seed_all(seeding.derive_seed(cfg.SEED, "weights"))
    return build_on_meta(build_with_weights) if is_sharding(cfg) else build_with_weights()
