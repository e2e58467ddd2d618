"""Evaluating during a run, and choosing its best weights."""

import math
from itertools import product
from pathlib import Path

from toolkit.checkpoint.files import Checkpoint
from toolkit.data import Datasets
from toolkit.data.identity import sample_ids
from toolkit.data.run_data import HELD_OUT, UNSEEN
from toolkit.data.stream.evaluation import check_eval_streams
from toolkit.runs.folder import BEST
from toolkit.tasks import Task
from toolkit.utils import (
    Results,
    State,
    UserError,
    comm,
    did_you_mean,
    log_caveat,
    logger,
    seeding,
    signals,
)

from .loop import TrainingLoop
from .scoring import flat_metrics, format_number, results_table
from .weights import checkpoint_reader, restore_task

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
        known: the results on `datasets` of the weights to report, if they need not be scored again.
    """

    waited = 0
    pending = False
    known: Results | None = None

    def __init__(self, loop: TrainingLoop, val: Datasets, test: Datasets, is_new: bool) -> None:
        self.loop = loop
        self.task = loop.task
        self.scorer = loop.scorer
        self.keys = loop.cfg.TEST
        self.val = val
        self.test = test
        self.datasets = val or test
        self.chooses = bool(val)
        self.latest: State = {}
        self.best: State = {}
        self.enabled = self.task.has_evaluation(self.datasets)
        if not val and self.keys.PATIENCE:
            raise UserError(
                "TEST.PATIENCE needs validation data, because the test data may not decide when a "
                f"run stops. {_HOLD_OUT}"
            )
        if not val and is_new and loop.optimization.observers():
            raise UserError(
                "SOLVER.SCHEDULER follows a score, and so needs validation data, because the test "
                f"data may not steer a run. {_HOLD_OUT}"
            )
        check_eval_streams([*val.values(), *test.values()], loop.plan)
        if is_new:
            comm.decided_by_main(lambda: _compare_samples(val, test))
        self._period = loop.timeline.period(self.keys.EVAL_PERIOD, "TEST.EVAL_PERIOD")
        self._start = loop.timeline.steps(self.keys.EVAL_START, "TEST.EVAL_START")

    def before_first_step(self) -> Results:
        """Find mistakes in the evaluation before training. Return the results of `EVAL_FIRST`."""
        if not self.enabled:
            return {}
        # A task's own `evaluate` may be slow and may not read its data in batches. It gets no
        # pictures, and gets a trial only if there is a setting or a metric to be checked.
        is_standard = type(self.task).evaluate is Task.evaluate
        if self.loop.cfg.TENSORBOARD.IMAGES and is_standard:
            self.scorer.log_pictures(self.datasets)
        if self.keys.EVAL_FIRST:
            results = self._evaluate(-1)
            self._score_of(results)
            for hook in self.loop.hooks:
                hook.after_eval(results)
            return results
        if is_standard or self.chooses or self.keys.BEST_METRIC or self.keys.EVALUATORS:
            self._score_of(self.scorer.rehearse(self.datasets))
        return {}

    def run_if_due(self) -> bool:
        """Evaluate if the current step calls for it, and return whether it did."""
        loop = self.loop
        is_due = self.enabled and loop.ends_period(self._period) and loop.steps_done >= self._start
        if not (is_due or loop.is_last_step):
            return False
        loop.check()
        if not self.enabled:
            self._call_before_eval()
            return False
        if loop.is_last_step and not self.chooses:
            results = self.known = self._evaluate(loop.iter, loop.output_dir)
        else:
            results = self._evaluate(loop.iter)
        metrics = flat_metrics(results)
        for name, value in metrics.items():
            loop.log(name, value, "latest")
        score = self._score_of(results)
        ema = self.scorer.ema
        if score is not None and (not ema or ema.is_trained()):
            best = self._score_of(self.best.get("results", {}))
            self.waited += 1
            if score > (-math.inf if best is None else best):
                self.best = self.latest
                self.waited = 0
            for schedule in loop.optimization.observers():
                schedule.observe(score)
        if main := self._main_metric(results):
            note = " (best so far)" if self.is_best else ""
            logger.info(
                "step %d: %s %s%s", loop.steps_done, main, format_number(metrics[main]), note
            )
        for hook in loop.hooks:
            hook.after_eval(results)
        if 0 < self.keys.PATIENCE <= self.waited and not loop.is_last_step:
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
            self._evaluate(step)
        logger.info("%s", results_table(self.latest["results"]))
        return self._score_of(self.latest["results"])

    def load_best_weights(self) -> bool:
        """Give the task its best weights, and return whether there were any."""
        if not (self.chooses and self.best):
            return False
        path = str(self.loop.output_dir / BEST)
        read = checkpoint_reader(self.loop.cfg)
        try:
            step = comm.decided_by_main(lambda: read(path)["iteration"])
        except UserError as error:
            logger.warning("%s The last weights are scored instead.", error)
            return False
        if step != self.best["iteration"]:
            logger.warning(
                "%s is from steps that were abandoned on a resume, and scored best then.", BEST
            )
        restore_task(self.task, Checkpoint(path, read(path)), "auto", verify=False)
        self.known = read(path)["trainer"]["validation"]["best"]["results"]
        return True

    def final_results(self) -> Results:
        """Return the model's results on all validation and test data, and write the reports."""
        scorer = self.scorer
        folder = self.loop.output_dir
        if self.chooses:
            validated = self.known or scorer.score(self.val)
            tested = scorer.score(self.test, folder) if self.test else {}
        else:
            validated = {}
            tested = self.known or (scorer.score(self.test, folder) if self.enabled else {})
        tested = scorer.with_overlap(tested, self.test)
        results = {}  # A validation result's name must differ from those of the test results.
        for name, metrics in scorer.with_overlap(validated, self.val).items():
            dataset = name.removesuffix(UNSEEN)
            if dataset in tested:
                name = name.replace(dataset, f"{dataset}_val", 1)
            results[name] = metrics
        return results | tested

    def _call_before_eval(self) -> None:
        loop = self.loop
        if loop.hooks:
            seed = seeding.derive_seed(loop.plan.seed, "before evaluation", loop.plan.rank)
            with self.scorer.averaged(), seeding.isolated_rng(seed):
                for hook in loop.hooks:
                    hook.before_eval()

    def _evaluate(self, iteration: int, report_folder: Path | None = None) -> Results:
        self._call_before_eval()
        with signals.interruptions(allowed=True):
            results = self.scorer.score(self.datasets, report_folder)
        self.latest = {"iteration": iteration, "results": results}
        return results

    def _main_metric(self, results: Results) -> str:
        """Return the `DATASET/METRIC` that judges the weights, or "". Refuse an unknown one."""
        known = {
            f"{name}/{metric}": (name, metric)
            for name, metrics in results.items()
            for metric, value in metrics.items()
            if not isinstance(value, str)
        }
        if not known:
            return ""
        first = next(iter(known.values()))[0]
        candidates = [metric for name, metric in known.values() if name == first]
        wanted = self.keys.BEST_METRIC or self.task.best_metric(candidates)
        if not wanted:
            return ""
        main = wanted if wanted in known else f"{first}/{wanted}"
        if main not in known:
            hint = did_you_mean(wanted, known if "/" in wanted else candidates)
            raise UserError(f"TEST.BEST_METRIC is {wanted!r}, which is not computed. {hint}")
        self.loop.main_metric = known[main][1]
        return main

    def _score_of(self, results: Results) -> float | None:
        """Return the main metric's value, negated if lower is better, if it is to choose."""
        main = self._main_metric(results)
        if not (main and self.chooses):
            return None
        metric = self.loop.main_metric
        mode = self.keys.BEST_MODE
        lower = self.task.lower_is_better(metric) if mode == "auto" else mode == "min"
        if lower is None:
            raise UserError(
                f"The metric {metric} would choose the best weights, but nothing says whether a "
                "higher or a lower value is better. Set TEST.BEST_MODE to max or min, or name the "
                "metric in its evaluator's higher_is_better or lower_is_better."
            )
        value = flat_metrics(results)[main]
        return -value if lower else value

    def state_dict(self) -> State:
        return {name: getattr(self, name) for name in ("latest", "best", "waited", "pending")}

    def load_state_dict(self, state: State) -> None:
        vars(self).update(state)


def _compare_samples(val: Datasets, test: Datasets) -> None:
    """Warn if a validation set and a test set are mostly the same samples.

    That may be meant, as on ImageNet, whose published scores are those of its validation set.

    A few common samples are accepted, because published splits have some. So is held-out data,
    because the results say how much of a test set comes from the training data.
    """
    for val_name, test_name in product(val.keys() - {HELD_OUT}, test):
        both = val[val_name], test[test_name]
        val_ids, test_ids = (list(filter(None, sample_ids(each)[0])) for each in both)
        shared = len(set(val_ids) & set(test_ids))
        # Repeated samples count once, so that few possible inputs do not look like an overlap.
        if shared and (val_ids == test_ids or 2 * shared > min(len(val_ids), len(test_ids))):
            log_caveat(
                "DATASETS.VAL: %s and DATASETS.TEST: %s have the same samples, %d in all, which "
                "choose the weights. For an independent test, validate on DATASETS.VAL_FRACTION.",
                val_name,
                test_name,
                shared,
            )
