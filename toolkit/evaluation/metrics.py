"""Collecting the metrics of several evaluators, and deciding in which direction one improves."""

import re
from collections.abc import Sequence
from typing import Any

from toolkit.runs.metrics import known_direction


def collect_metrics(evaluators: Sequence[Any]) -> dict[str, float]:
    """Call `evaluate` on each evaluator, and merge the results. Every rank must call this.

    If an earlier evaluator has already reported a metric of the same name, the later metric gets a
    number, as in `accuracy_2`. The later metric is dropped instead if it is an equal `num_samples`,
    or if its evaluator has the attribute `fills_gaps = True`.

    Args:
        evaluators: evaluators that have processed their batches.

    Returns:
        All metrics by name, in the evaluators' order.
    """
    metrics: dict[str, float] = {}
    for evaluator in evaluators:
        for name, value in (evaluator.evaluate() or {}).items():
            if name in metrics:
                same_count = name == "num_samples" and value == metrics[name]
                if same_count or getattr(evaluator, "fills_gaps", False):
                    continue
                name = next(f"{name}_{n}" for n in range(2, 1000) if f"{name}_{n}" not in metrics)
            metrics[name] = value
    return metrics


def lower_is_better(metric: str, evaluators: Sequence[Any]) -> bool | None:
    """Whether a lower value of `metric` is better, or None if that is unknown.

    The evaluators' declarations decide first, and then the whole name, if it is well known. A word
    inside a name settles nothing: `dice_loss` and `accuracy_gap` are not scores.
    """
    names = {metric, re.sub(r"_\d+$", "", metric)}
    for evaluator in evaluators:
        if not names.isdisjoint(getattr(evaluator, "higher_is_better", ())):
            return False
        if not names.isdisjoint(getattr(evaluator, "lower_is_better", ())):
            return True
    return known_direction(metric)
