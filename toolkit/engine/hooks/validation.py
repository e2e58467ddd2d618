"""Periodic validation, and early stopping."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from toolkit.engine.scoring.history import ValidationHistory, deciding_metric
from toolkit.engine.scoring.scorer import Scorer
from toolkit.engine.scoring.tables import flat_metrics
from toolkit.engine.step.optimization import Optimization
from toolkit.engine.writers.group import WriterGroup
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import signals

from .base import FinishingHook, HookBase

logger = logging.getLogger(__name__)


class Validation(FinishingHook):
    """Scores `datasets` every `TEST.EVAL_PERIOD` and at the last step.

    Do not rename this class: checkpoints store the validation history under its name.

    `is_test` means that the datasets are the test datasets, so the last validation is also the
    run's result. `catch_up` waits for the device, and raises if an earlier step went wrong.
    """

    def __init__(
        self,
        scorer: Scorer,
        datasets: Mapping[str, Any],
        is_test: bool,
        history: ValidationHistory,
        optimization: Optimization,
        writers: WriterGroup,
        catch_up: Callable[[], None],
    ) -> None:
        self.scorer, self.datasets, self.is_test, self.history = scorer, datasets, is_test, history
        self.optimization, self.writers, self.catch_up = optimization, writers, catch_up

    def before_train(self) -> None:
        trainer, test = self.trainer, self.trainer.cfg.TEST
        self._period = trainer.timeline.period(test.EVAL_PERIOD)
        self._start = trainer.timeline.steps(test.EVAL_START)
        # A task's own `evaluate` may be slow and may not read its data in batches, so by default
        # such a task gets neither pictures nor a trial evaluation.
        is_standard = type(trainer.task).evaluate is Task.evaluate
        if trainer.steps_done == 0 and trainer.cfg.TENSORBOARD.IMAGES and is_standard:
            self.scorer.log_pictures(self.datasets)
        if test.EVAL_FIRST and trainer.steps_done == 0:
            results = self._score(-1, reports=False)
            deciding_metric(trainer.task, results)
            self.writers.call("write_row", {"iteration": -1, "epoch": 0, **flat_metrics(results)})
            self.writers.call("write_epoch", 0, flat_metrics(results))
            self._announce(results)
        elif trainer.steps_done == 0 and (is_standard or test.BEST_METRIC or test.EVALUATORS):
            deciding_metric(trainer.task, self.scorer.rehearse(self.datasets))

    def finish_step(self) -> None:
        trainer, done = self.trainer, self.trainer.steps_done
        due = self._period and done % self._period == 0 and done >= self._start
        if not (due or trainer.is_last_step):
            return
        self.catch_up()
        results = self._score(trainer.iter, reports=self.is_test and trainer.is_last_step)
        for name, value in flat_metrics(results).items():
            trainer.log(name, value, "latest")
        if (score := self.history.rank_latest(trainer.task)) is not None:
            self.optimization.observe(score)
        self._announce(results)

    def _score(self, iteration: int, reports: bool) -> Results:
        with signals.interruptions(allowed=True):
            results = self.scorer.score(self.datasets, self.trainer.output_dir if reports else None)
        self.history.latest = {"iteration": iteration, "results": results, "reports": reports}
        return results

    def _announce(self, results: Results) -> None:
        for hook in self.trainer.hooks:
            hook.after_eval(results)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self.history))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.history).update(state)


class EarlyStopping(HookBase):
    """Ends the run after `patience` validations without a new best."""

    def __init__(self, history: ValidationHistory, patience: int) -> None:
        self.history, self.patience = history, patience

    def after_eval(self, results: Results) -> None:
        if 0 < self.patience <= self.history.waited and not self.trainer.is_last_step:
            logger.info("Stopping early: no new best in %d validations.", self.history.waited)
            self.trainer.stop_early()
