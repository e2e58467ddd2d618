"""A run's validations so far, and which of them was the best."""

import dataclasses
import logging
import math
from typing import Any

from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, did_you_mean
from toolkit.utils.errors import CAVEAT

from .tables import format_number

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class ValidationHistory:
    """The latest and the best validation. Both dicts are empty before the first validation.

    Attributes:
        latest: the newest validation's `iteration` and `results`, and whether it wrote `reports`.
        best: the best validation's `iteration`, `results`, `metric` and `score`. The score is the
            metric's value, negated if lower is better.
        waited: the number of validations since the best one.
    """

    latest: dict[str, Any] = dataclasses.field(default_factory=dict)
    best: dict[str, Any] = dataclasses.field(default_factory=dict)
    waited: int = 0

    def rank_latest(self, task: Task) -> float | None:
        """Update `best` from the latest validation. Return its score, or None if it has none."""
        results, iteration = self.latest["results"], self.latest["iteration"]
        if (chosen := deciding_metric(task, results, warn=not self.best)) is None:
            return None
        name, metric = chosen
        mode, value = task.cfg.TEST.BEST_MODE, results[name][metric]
        lower = mode == "min" or (mode == "auto" and task.lower_is_better(metric))
        score: float = -value if lower else value
        self.waited += 1
        if score > self.best.get("score", -math.inf):
            self.best = {
                "iteration": iteration,
                "results": results,
                "metric": f"{name}/{metric}",
                "score": score,
            }
            self.waited = 0
        note = "" if self.waited else " (best so far)"
        logger.info("step %d: %s/%s %s%s", iteration + 1, *chosen, format_number(value), note)
        return score


def deciding_metric(task: Task, results: Results, warn: bool = True) -> tuple[str, str] | None:
    """Return the dataset and metric that choose the best weights, or None if there is no metric."""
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
    wanted = task.cfg.TEST.BEST_METRIC or task.best_metric(candidates)
    if (found := known.get(wanted) or known.get(f"{first}/{wanted}")) is None:
        hint = did_you_mean(wanted, known if "/" in wanted else candidates)
        raise UserError(f"TEST.BEST_METRIC is {wanted!r}, which is not computed. {hint}")
    if warn and task.cfg.TEST.BEST_MODE == "auto" and task.lower_is_better(found[1]) is None:
        logger.warning(
            "Nothing says whether a higher or a lower %s is better, so the best weights are those "
            "with the highest. Set TEST.BEST_MODE to max or min, or name the metric in its "
            "evaluator's higher_is_better or lower_is_better.",
            found[1],
            extra=CAVEAT,
        )
    return found
