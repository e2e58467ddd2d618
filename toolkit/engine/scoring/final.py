"""A run's final results: choosing the weights, and scoring them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.checkpoint.checkpointer import BEST, FINAL, Checkpointer
from toolkit.engine.run.task_weights import restore_task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm

from .history import ValidationHistory
from .scorer import Scorer

logger = logging.getLogger(__name__)


def score_last_weights(
    scorer: Scorer, history: ValidationHistory, datasets: Mapping[str, Any], folder: Path
) -> Results:
    """Return the results of a run that validated on its test data.

    The last validation is reused if it was of the last step and wrote the evaluators' reports.
    """
    latest = history.latest
    reusable = latest.get("iteration") == scorer.task.step and latest["reports"]
    results: Results = latest["results"] if reusable else scorer.score(datasets, folder)
    return results


def score_best_weights(
    scorer: Scorer, history: ValidationHistory, datasets: Mapping[str, Any], folder: Path
) -> tuple[Results, dict[str, Any]]:
    """Load the best weights into the task, and score them on the test datasets.

    Returns:
        Their validation and test results together, and a dict with their file's name and step.
    """
    comm.synchronize()
    checkpointer = Checkpointer(folder, lazy=scorer.placement.sharded)

    def choose() -> tuple[Path, dict[str, Any]]:
        try:
            return folder / BEST, checkpointer.read(folder / BEST)
        except UserError as error:
            logger.warning("%s The last weights are scored instead.", error)
            return folder / FINAL, checkpointer.read(folder / FINAL)

    path, state = checkpointer.chosen_by_main(choose)
    if path.name == BEST and state["iteration"] != history.best.get("iteration"):
        logger.warning(
            "%s is from steps that were abandoned on a resume, and scored best then.", BEST
        )
    restore_task(scorer.task, state, "auto", str(path))
    tested = scorer.score(datasets, folder, averaged=False) if datasets else {}
    its_history = state["trainer"]["ranks"][0]["hooks"]["toolkit.Validation"]
    validated = its_history["latest"].get("results", {})
    results = {f"{k}_val" if k in tested else k: v for k, v in validated.items()} | tested
    return results, {"weights": path.name, "iteration": state["iteration"]}
