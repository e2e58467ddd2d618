"""What follows a run's last step: the final evaluation and `results.json`."""

import logging
from typing import TYPE_CHECKING, Any

from toolkit.checkpoint import read_checkpoint
from toolkit.checkpoint.checkpointer import BEST, FINAL
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm

from . import run_folder
from .evaluation import evaluation_mode, results_table, score
from .hooks.validation import flat_metrics
from .state import restore_task

if TYPE_CHECKING:
    from .trainer import DefaultTrainer

logger = logging.getLogger(__name__)


def conclude(trainer: "DefaultTrainer") -> Results:
    """It can be repeated: a run that is stopped here does it again on resume."""
    trainer._state.checkpointer.wait()
    if not comm.decided_by_main((trainer.output_dir / FINAL).exists):
        trainer._state.save([FINAL])  # the run was shortened to before the step that it resumed at
    validation = trainer._validation
    weights: dict[str, Any] = {"weights": FINAL, "iteration": trainer.iter}
    if validation is None:
        results: Results = {}
    elif not validation.is_test:
        results = _score_best(trainer, weights)
    elif validation.latest.get("iteration") == trainer.iter and validation.latest["reports"]:
        results = validation.latest["results"]
    else:
        with trainer.evaluating():
            results = score(trainer.task, validation.datasets, trainer._runtime, trainer.output_dir)
    for hook in trainer.hooks:
        hook.after_train()
    trainer._writers.write_results(flat_metrics(results))
    trainer._writers.close()
    if comm.is_main_process():
        run_folder.write_results(trainer.output_dir, results, weights)
    if results:
        source = f"{weights['weights']}, after {weights['iteration'] + 1} steps"
        logger.info("Results of %s:\n%s", source, results_table(results))
    return results


def _score_best(trainer: "DefaultTrainer", weights: dict[str, Any]) -> Results:
    """Load the best weights into the task, and add their test results to their validation's."""
    path = trainer.output_dir / BEST
    comm.synchronize()
    try:
        state = read_checkpoint(path)
    except UserError as error:
        logger.warning("%s The last weights are scored instead.", error)
        state = read_checkpoint(path := trainer.output_dir / FINAL)
    best = trainer._validation.best if trainer._validation else {}
    if path.name == BEST and state["iteration"] != best.get("iteration"):
        logger.warning(
            "%s is from steps that were abandoned on a resume, and scored best then.", BEST
        )
    weights.update(weights=path.name, iteration=state["iteration"])
    restore_task(trainer.task, state, "auto", str(path))
    tested: Results = {}
    if trainer._test_datasets:
        with trainer._parallel.whole(), evaluation_mode(trainer.task, trainer._runtime):
            tested = score(
                trainer.task, trainer._test_datasets, trainer._runtime, trainer.output_dir
            )
    validated = state["trainer"]["ranks"][0]["hooks"]["toolkit.Validation"]["latest"].get(
        "results", {}
    )
    return {f"{k}_val" if k in tested else k: v for k, v in validated.items()} | tested
