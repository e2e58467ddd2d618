"""Periodic validation, the best score so far, and early stopping."""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from toolkit.engine.evaluation import format_number, score
from toolkit.tasks.task import Results
from toolkit.utils import UserError, did_you_mean, signals

from .base import HookBase

logger = logging.getLogger(__name__)


class Validation(HookBase):
    """Scores `datasets` every `TEST.EVAL_PERIOD` and at the last step.

    Attributes:
        is_test: the datasets are the test ones, so the last validation is the run's result.
        latest: the newest validation: its `iteration`, `results`, and whether it wrote `reports`.
        best: the best one: its `iteration`, `results`, `metric` and `score` (higher is better).
        waited: validations since the best.
    """

    def __init__(self, datasets: Mapping[str, Any], is_test: bool) -> None:
        self.datasets, self.is_test = datasets, is_test
        self.latest: dict[str, Any] = {}
        self.best: dict[str, Any] = {}
        self.waited = 0

    def before_train(self) -> None:
        trainer, test = self.trainer, self.trainer.cfg.TEST
        self._period = trainer.timeline.period(test.EVAL_PERIOD)
        self._start = trainer.timeline.steps(test.EVAL_START)
        if test.EVAL_FIRST and trainer.steps_done == 0:
            results = self._score(-1, reports=False)
            self._choose_metric(results)
            trainer._writers.write_first_evaluation(flat_metrics(results))
            trainer._call("after_eval", results)
        elif test.BEST_METRIC and trainer.steps_done == 0:
            self._choose_metric(self._rehearse())

    def _rehearse(self) -> Results:
        """Score one batch, to learn the metrics' names before a misspelt one costs an epoch."""
        trainer = self.trainer
        plan = dataclasses.replace(trainer.plan, max_test_samples=trainer.plan.test_batch_size)
        runtime, mark = dataclasses.replace(trainer._runtime, plan=plan), trainer._storage.mark()
        try:
            with trainer.evaluating():
                return score(trainer.task, self.datasets, runtime, None)
        except (ValueError, ArithmeticError, UserError):  # a metric may need more samples
            return {}
        finally:
            trainer._storage.rewind(mark)

    def _finish_step(self) -> None:
        trainer, done = self.trainer, self.trainer.iter + 1
        due = self._period and done % self._period == 0 and done >= self._start
        if not (due or trainer.is_last_step):
            return
        trainer._timer.settle()
        trainer._optimization.check()
        results = self._score(trainer.iter, reports=self.is_test and trainer.is_last_step)
        for name, value in flat_metrics(results).items():
            trainer.log(name, value, "latest")
        self._rank(results)
        trainer._call("after_eval", results)

    def _score(self, iteration: int, reports: bool) -> Results:
        trainer = self.trainer
        with trainer.evaluating(), signals.interruptions(allowed=True):
            folder = trainer.output_dir if reports else None
            results = score(trainer.task, self.datasets, trainer._runtime, folder)
        self.latest = {"iteration": iteration, "results": results, "reports": reports}
        return results

    def _choose_metric(self, results: Results) -> tuple[str, str] | None:
        """The dataset and metric that define the best weights."""
        known = {
            f"{name}/{metric}": (name, metric)
            for name, metrics in results.items()
            for metric, value in metrics.items()
            if not isinstance(value, str)
        }
        if not known:
            return None
        first = next(iter(known.values()))[0]
        candidates = [metric for name, metric in known.values() if name == first]
        wanted = self.trainer.cfg.TEST.BEST_METRIC or self.trainer.task.best_metric(candidates)
        if (found := known.get(wanted) or known.get(f"{first}/{wanted}")) is None:
            hint = did_you_mean(wanted, known if "/" in wanted else candidates)
            raise UserError(f"TEST.BEST_METRIC is {wanted!r}, which is not computed. {hint}")
        return found

    def _rank(self, results: Results) -> None:
        if (chosen := self._choose_metric(results)) is None:
            return
        trainer, (name, metric) = self.trainer, chosen
        mode, value = trainer.cfg.TEST.BEST_MODE, results[name][metric]
        lower = mode == "min" or (mode == "auto" and trainer.task.lower_is_better(metric))
        signed = -value if lower else value
        trainer._optimization.observe(signed)
        self.waited += 1
        if signed > self.best.get("score", -math.inf):
            self.best = {
                "iteration": trainer.iter,
                "results": results,
                "metric": f"{name}/{metric}",
                "score": signed,
            }
            self.waited = 0
        note = "" if self.waited else " (best so far)"
        logger.info("step %d: %s/%s %s%s", trainer.iter + 1, *chosen, format_number(value), note)

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest, "best": self.best, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest, self.best, self.waited = state["latest"], state["best"], state["waited"]


class EarlyStopping(HookBase):
    """Ends the run after `patience` validations without a new best."""

    def __init__(self, validation: Validation, patience: int) -> None:
        self.validation, self.patience = validation, patience

    def after_eval(self, results: Results) -> None:
        if 0 < self.patience <= self.validation.waited and not self.trainer.is_last_step:
            logger.info("Stopping early: no new best in %d validations.", self.validation.waited)
            self.trainer.stop_early()


def flat_metrics(results: Results) -> dict[str, float]:
    return {
        f"{name}/{metric}": value
        for name, metrics in results.items()
        for metric, value in metrics.items()
        if not isinstance(value, str)
    }
