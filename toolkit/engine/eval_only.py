"""`--eval-only`: scoring stored weights."""

from toolkit.checkpoint.files import Checkpoint, is_toolkit_checkpoint
from toolkit.checkpoint.migrations import setting_at
from toolkit.config import CfgNode
from toolkit.config.resolving import resolve_components
from toolkit.config.section import to_plain
from toolkit.data.run_data import RunData
from toolkit.runs import RunFolder
from toolkit.utils import CheckpointState, Preempted, Results, UserError, comm, logger

from .build import TaskSource, build_task, describe_data, eval_datasets, settle_config
from .log import RunLog, unread_keys, warn_of_unread
from .parallel.placement import Placement
from .parallel.sharded import Sharded, is_sharding
from .runtime import Runtime
from .scoring import Scorer, results_table
from .weights import open_weights

_OF_VALIDATION = ("TEST.EVAL_", "TEST.BEST_", "TEST.PATIENCE")


def evaluate_weights(cfg: CfgNode, source: TaskSource | None = None) -> Results:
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

    Returns:
        The metrics by dataset name.

    Raises:
        UserError: if there are no weights or no data to evaluate, if the weights do not fit the
            model, or if the run's held-out data has changed.
        Preempted: if a stop signal interrupts the evaluation.
    """
    cfg = resolve_components(cfg)
    source = source or TaskSource()
    run = RunFolder.of(cfg)
    folder = RunFolder(run.path / "eval")
    with RunLog() as log:
        comm.decided_by_main(folder.refuse_if_occupied)
        own_path = comm.decided_by_main(lambda: _own_weights(cfg, run))
        kind = source.task_class(cfg)
        weights = Checkpoint(f"{cfg.MODEL.NAME}, as published", {})
        if path := own_path or cfg.MODEL.WEIGHTS:
            weights = open_weights(cfg, path)
        elif not kind.evaluates_published_models:
            raise UserError(
                f"There are no weights to evaluate: MODEL.WEIGHTS is empty, and {run.path} has no "
                "checkpoint. Set one of the two."
            )
        state = weights.state
        stored = state if is_toolkit_checkpoint(state) else None
        cfg = source.cfg = settle_config(cfg, stored)
        runtime = Runtime.from_config(cfg)
        with runtime.applied(training=False):
            data = RunData(cfg, kind, source.build_train_dataset, stored, bool(own_path))
            takes_part = not own_path and (cfg.MODEL.WEIGHTS_FROM or cfg.MODEL.WEIGHTS_INTO)
            # Only a checkpoint of the same task has more than the model's weights to offer.
            whole = None
            if stored and not takes_part:
                info = stored["info"]
                if stored["config"]["TASK"]["NAME"].lower() == cfg.TASK.NAME.lower():
                    whole = weights
            else:
                info = describe_data(cfg, source, data, weights) if path else {}
            of_model = weights if path and not whole else None
            sharded = is_sharding(cfg)
            task = build_task(cfg, info, "evaluation", source, whole, of_model, defer=sharded)
            source.task = task
            source.model = task.model
            task.splits = data
            scorer = Scorer((Sharded if sharded else Placement)(task, runtime))
            datasets = eval_datasets(source, "TEST") or eval_datasets(source, "VAL")
            if not task.has_evaluation(datasets):
                raise UserError("There is nothing to evaluate. Set DATASETS.TEST.")
            folder.create()
            log.begin(runtime, folder.path)
            try:
                results = scorer.with_overlap(scorer.score(datasets, folder.path), datasets)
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
    own = run.weights()
    asked = cfg.MODEL.WEIGHTS
    if own is None or asked not in ("", run.config().get("MODEL", {}).get("WEIGHTS")):
        return ""
    if asked:
        logger.info(
            "MODEL.WEIGHTS is where the run in %s started, so the run's own weights are scored. To "
            "score MODEL.WEIGHTS itself, set another OUTPUT_DIR.",
            run.path,
        )
    return str(own)


def _concerns(cfg: CfgNode, stored: CheckpointState | None, key: str) -> bool:
    """Return whether to warn if `key` is unread. Most keys are for training, and rightly unread."""
    if stored is None:
        return key in ("TEST.FLIP", "TEST.SHIFT", "TEST.EVALUATORS")
    is_relevant = key.startswith(("TEST.", "INPUT.")) and not key.startswith(_OF_VALIDATION)
    return is_relevant and setting_at(to_plain(cfg), key) != setting_at(stored["config"], key)
