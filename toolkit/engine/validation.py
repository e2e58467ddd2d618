"""Evaluating during a run, and choosing its best weights."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from toolkit.data.stream.evaluation import check_eval_streams
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, did_you_mean, seeding, signals

from .loop import TrainingLoop
from .scoring import flat_metrics, format_number, results_table

logger = logging.getLogger(__name__)

_HOLD_OUT = "Set DATASETS.VAL, or hold out a part of the training data with DATASETS.VAL_FRACTION."


class Validation:
    """Scores the validation data every `TEST.EVAL_PERIOD` and at the last step.

    The scores choose the best weights, stop the run early and drive a schedule such as `plateau`.
    Without validation data, the test data is scored instead. Those scores are only logged, because
    a test score that has chosen anything is no longer honest.

    Attributes:
        chooses: whether there is validation data.
        latest: the `iteration` and the `results` of the newest evaluation, or `{}`.
        best: the same for the best validation.
        waited: the number of validations since the best one.
        pending: whether a signal interrupted this step's evaluation, which a resume must repeat.
        test_results: the test results of the last step, if this start of the run has computed them.
    """

    def __init__(
        self, loop: TrainingLoop, val: Mapping[str, Any], test: Mapping[str, Any], is_new: bool
    ) -> None:
        self.loop, self.task, self.datasets = loop, loop.task, val or test
        self.chooses = bool(val)
        self.latest: dict[str, Any] = {}
        self.best: dict[str, Any] = {}
        self.waited = 0
        self.pending = False
        self.test_results: Results | None = None
        self.enabled = self.task.has_evaluation(self.datasets)
        if not val and loop.cfg.TEST.PATIENCE:
            raise UserError(
                "TEST.PATIENCE needs validation data, because the test data may not decide when a "
                f"run stops. {_HOLD_OUT}"
            )
        if not val and is_new and loop.optimization.follows_validation():
            raise UserError(
                "SOLVER.SCHEDULER follows a score, and so needs validation data, because the test "
                f"data may not steer a run. {_HOLD_OUT}"
            )
        check_eval_streams([*val.values(), *test.values()], loop.plan)
        self._period = loop.timeline.period(loop.cfg.TEST.EVAL_PERIOD, "TEST.EVAL_PERIOD")
        self._start = loop.timeline.steps(loop.cfg.TEST.EVAL_START, "TEST.EVAL_START")

    def before_first_step(self) -> Results:
        """Find mistakes in the evaluation before training. Return the results of `EVAL_FIRST`."""
        if not self.enabled:
            return {}
        cfg, scorer = self.loop.cfg, self.loop.scorer
        # A task's own `evaluate` may be slow and may not read its data in batches. It gets no
        # pictures, and gets a trial only if there is a setting or a metric to be checked.
        is_standard = type(self.task).evaluate is Task.evaluate
        if cfg.TENSORBOARD.IMAGES and is_standard:
            scorer.log_pictures(self.datasets)
        results: Results = {}
        if cfg.TEST.EVAL_FIRST:
            self._prepare_weights()
            results = self._evaluate(-1, reports=False)
        elif is_standard or self.chooses or cfg.TEST.BEST_METRIC or cfg.TEST.EVALUATORS:
            results = scorer.rehearse(self.datasets)
        # These calls refuse a metric that is not computed, or whose direction is unknown.
        self._main_metric(results)
        if self.chooses:
            self._score_of(results)
        if not cfg.TEST.EVAL_FIRST:
            return {}
        for hook in self.loop.hooks:
            hook.after_eval(results)
        return results

    def run_if_due(self) -> bool:
        """Evaluate if the current step calls for it, and return whether it did."""
        loop = self.loop
        is_due = self.enabled and loop.ends_period(self._period) and loop.steps_done >= self._start
        if not (is_due or loop.is_last_step):
            return False
        loop.check()
        self._prepare_weights()
        if not self.enabled:
            return False
        is_result = loop.is_last_step and not self.chooses
        results = self._evaluate(loop.iter, reports=is_result)
        if is_result:
            self.test_results = results
        for name, value in flat_metrics(results).items():
            loop.log(name, value, "latest")
        if self.chooses:
            self._rank(results)
        if found := self._main_metric(results):
            name, metric = found
            note = " (best so far)" if self.is_best else ""
            shown = format_number(results[name][metric])
            logger.info("step %d: %s/%s %s%s", loop.steps_done, name, metric, shown, note)
        for hook in loop.hooks:
            hook.after_eval(results)
        if 0 < loop.cfg.TEST.PATIENCE <= self.waited and not loop.is_last_step:
            logger.info("Stopping early: no new best in %d validations.", self.waited)
            loop.stop_early()
        return True

    @property
    def is_best(self) -> bool:
        """Whether the current step's weights are the best so far."""
        return self.best.get("iteration") == self.loop.iter

    def score_at_pause(self) -> float | None:
        """Return the last step's score, signed so that higher is better.

        Call this only after the step is saved, in a process that trains no further. Then a
        validation that the config does not ask for leaves no trace in the run.
        """
        step = self.loop.steps_done - 1
        if self.latest.get("iteration") != step:
            self.loop.move_to(step)
            self._prepare_weights()
            self._evaluate(step, reports=False)
        logger.info("%s", results_table(self.latest["results"]))
        return self._score_of(self.latest["results"])

    def _prepare_weights(self) -> None:
        loop = self.loop
        if loop.hooks:
            seed = seeding.derive_seed(loop.plan.seed, "before evaluation", loop.plan.rank)
            with loop.scorer.averaged(), seeding.isolated_rng(seed):
                for hook in loop.hooks:
                    hook.before_eval()

    def _evaluate(self, iteration: int, reports: bool) -> Results:
        with signals.interruptions(allowed=True):
            folder = self.loop.output_dir if reports else None
            results = self.loop.scorer.score(self.datasets, folder)
        self.latest = {"iteration": iteration, "results": results}
        return results

    def _rank(self, results: Results) -> None:
        score, ema = self._score_of(results), self.loop.scorer.ema
        if score is None or (ema and not ema.is_trained_after(ema.updates)):
            return
        best = self._score_of(self.best.get("results", {}))
        self.waited += 1
        if score > (-math.inf if best is None else best):
            self.best, self.waited = self.latest, 0
        self.loop.optimization.observe(score)

    def _main_metric(self, results: Results) -> tuple[str, str] | None:
        """Return the dataset and the metric that judge the weights, or None if there is none."""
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
        wanted = self.loop.cfg.TEST.BEST_METRIC or self.task.best_metric(candidates)
        found = known.get(wanted) or known.get(f"{first}/{wanted}")
        if wanted and found is None:
            hint = did_you_mean(wanted, known if "/" in wanted else candidates)
            raise UserError(f"TEST.BEST_METRIC is {wanted!r}, which is not computed. {hint}")
        self.loop.main_metric = found[1] if found else ""
        return found

    def _score_of(self, results: Results) -> float | None:
        """Return the main metric's value, negated if lower is better."""
        found = self._main_metric(results)
        if found is None:
            return None
        name, metric = found
        mode = self.loop.cfg.TEST.BEST_MODE
        lower = self.task.lower_is_better(metric) if mode == "auto" else mode == "min"
        if lower is None:
            raise UserError(
                f"The metric {metric} would choose the best weights, but nothing says whether a "
                "higher or a lower value is better. Set TEST.BEST_MODE to max or min, or name the "
                "metric in its evaluator's higher_is_better or lower_is_better."
            )
        return -results[name][metric] if lower else results[name][metric]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("latest", "best", "waited", "pending")}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
