"""The base classes of evaluators, and how the metrics of several are merged."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from toolkit.runs.metrics import known_direction
from toolkit.utils import Batch, Metrics, Registry, Settings, comm, map_tensors, widened

from .batches import join, predictions_of, targets_of
from .spool import Spool

EVALUATOR_REGISTRY = Registry("evaluator")
"""The evaluators that `TEST.EVALUATORS` can name.

An entry is an `Evaluator` class. Besides `cfg` and the task's facts such as `num_classes`, its
constructor receives `dataset`, `dataset_name`, `classes` and `output_dir`, where its signature
names them. `output_dir` is a folder for reports during the final evaluation, and None during
periodic ones.
"""


class Evaluator:
    """Base class of evaluators, which compute metrics over a dataset.

    An evaluation calls `reset`, then `process` for each batch, then `evaluate`. Each rank processes
    its own part of the dataset, which may be empty.

    Attributes:
        best_metric: the metric by which the best weights are chosen. If empty, the first metric is
            used.
        lower_is_better: the names of the metrics for which a lower value is better.
        higher_is_better: the names of the metrics for which a higher value is better. For a metric
            in neither tuple, the whole name must be a well-known one, such as `perplexity` or
            `f1`, if it is to choose the best weights.
        allows_new_classes: whether the evaluated data may have classes that the training data
            lacks, as in retrieval. They are numbered after the known ones.
        fills_gaps: whether a metric is dropped if an earlier evaluator has reported its name.
    """

    best_metric: str = ""
    lower_is_better: tuple[str, ...] = ("loss",)
    higher_is_better: tuple[str, ...] = ()
    allows_new_classes = False
    fills_gaps = False

    def reset(self) -> None:
        """Discard the results of all batches processed so far."""

    def process(self, inputs: Batch, outputs: Any) -> None:
        """Add one batch to the evaluation.

        Args:
            inputs: the batch, as the loader gave it.
            outputs: the result of the task's `inference` for that batch, usually the model's
                outputs.
        """
        raise NotImplementedError

    def evaluate(self) -> Metrics:
        """Compute the metrics over the batches of all ranks. It is called on every rank.

        Combine the ranks' sums and counts, for example with `comm.all_gather`. Do not average the
        ranks' means, because the ranks may have different numbers of samples.

        Returns:
            The metrics by name. They must be the same on every rank, or at least be complete on
            rank 0.
        """
        raise NotImplementedError


EvaluatorSpecs = list[Evaluator | str | Settings]
"""Evaluators, each as an instance, a registered name, or a mapping with `NAME` and `ARGS`."""


class GatheringEvaluator(Evaluator):
    """Base class for metrics that need every sample at once, such as AUROC or a median.

    A subclass implements `compute`. It also overrides `select` if it needs something other than the
    outputs and the targets. This class gathers the selected values from all batches and ranks.
    """

    def reset(self) -> None:
        self._selected = Spool()

    def select(self, inputs: Batch, outputs: Any) -> tuple[Any, ...]:
        """Choose what to keep of one batch.

        Args:
            inputs: the batch, as the loader gave it.
            outputs: the model's outputs for that batch.

        Returns:
            A tuple of columns, by default the outputs and the targets. A column is a tensor or a
            list with one entry for each sample, or a dict of those.
        """
        return outputs, targets_of(inputs)

    def compute(self, *columns: Any) -> Metrics:
        """Compute the metrics from all samples.

        Args:
            *columns: the columns of `select`, each joined over all batches and ranks. Tensors are
                on the CPU, with 16-bit floats converted to float32. A column whose samples differ
                in shape between batches arrives as a list of samples.

        Returns:
            The metrics by name.
        """
        raise NotImplementedError

    def process(self, inputs: Batch, outputs: Any) -> None:
        self._selected.append(to_host(self.select(inputs, outputs)))

    def evaluate(self) -> Metrics:
        parts = comm.all_gather_items(self._selected)
        return self.compute(*map(join, zip(*parts, strict=True))) if parts else {}


class PredictionEvaluator(GatheringEvaluator):
    """Gathers the targets, and the predictions that `predictions_of` finds among the outputs."""

    def select(self, inputs: Batch, outputs: Any) -> tuple[Any, ...]:
        targets = targets_of(inputs)
        # If outputs and targets are both lists, as in detection, each entry is one sample and not
        # one of several outputs.
        by_sample = isinstance(outputs, list | tuple) and isinstance(targets, list | tuple)
        return outputs if by_sample else predictions_of(outputs), targets


class MeansEvaluator(Evaluator):
    """Reports the mean of each score that `inference` computes for the samples.

    The outputs are a dict of tensors with one value for each sample, among them `loss`. A batch may
    give another score for only some of its samples.
    """

    best_metric = "loss"

    def reset(self) -> None:
        self._scores: list[tuple[str, list[float]]] = []

    def process(self, inputs: Batch, outputs: Any) -> None:
        self._scores += [(name, values.tolist()) for name, values in outputs.items()]

    def evaluate(self) -> Metrics:
        scores: dict[str, list[float]] = defaultdict(list)
        for name, values in comm.all_gather_items(self._scores):
            scores[name] += values
        means = {name: sum(values) / len(values) for name, values in scores.items()}
        return means | {"num_samples": len(scores["loss"])}


def to_host(values: object) -> Any:
    """Copy all tensors to the CPU. 16-bit floats become float32."""
    return map_tensors(lambda tensor: widened(tensor.detach().to("cpu", copy=True)), values)


def collect_metrics(evaluators: Sequence[Evaluator]) -> Metrics:
    """Call `evaluate` on each evaluator, and merge the results. Every rank must call this.

    If an earlier evaluator has already reported a metric of the same name, the later metric gets a
    number, as in `accuracy_2`. The later metric is dropped instead if it is an equal `num_samples`,
    or if its evaluator has the attribute `fills_gaps = True`.

    Args:
        evaluators: evaluators that have processed their batches.

    Returns:
        All metrics by name, in the evaluators' order.
    """
    metrics: Metrics = {}
    for evaluator in evaluators:
        for name, value in (evaluator.evaluate() or {}).items():
            if name in metrics:
                same_count = name == "num_samples" and value == metrics[name]
                if same_count or getattr(evaluator, "fills_gaps", False):
                    continue
                name = next(f"{name}_{n}" for n in range(2, 1000) if f"{name}_{n}" not in metrics)
            metrics[name] = value
    return metrics


def lower_is_better(metric: str, evaluators: Sequence[Evaluator]) -> bool | None:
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
