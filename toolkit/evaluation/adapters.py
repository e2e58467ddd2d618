"""Evaluators made from metrics that were written elsewhere: torchmetrics' and plain functions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from toolkit.runs.metrics import known_direction
from toolkit.utils import Metrics, Settings, UserError, comm, did_you_mean, require, signature_of
from toolkit.utils.registry import owner

from .batches import IGNORED
from .evaluator import EVALUATOR_REGISTRY, PredictionEvaluator
from .spool import Spool


class FunctionEvaluator(PredictionEvaluator):
    """Report a function of all predictions and targets, which returns a number or a dict of them.

    A function whose first parameter is `y_true`, as in scikit-learn, gets the targets first.

    Attributes:
        logits: whether the outputs are known to be a classifier's logits. scikit-learn's own
            functions then get the classes or the probabilities that they need.
    """

    logits = False

    def __init__(self, function: Callable[..., Any], name: str = "") -> None:
        self.function = function
        plain = getattr(function, "func", function)
        self._own_name = getattr(plain, "__name__", type(plain).__name__).strip("<>")
        self.name = name or self._own_name
        # A bare function does not say which way is better, so the loss then chooses the weights.
        self.best_metric = "loss" if known_direction(self.name) is None else self.name

    def compute(self, outputs: Any, targets: Any) -> Metrics:
        names = list(signature_of(getattr(self.function, "forward", self.function)).parameters)
        outputs = _shaped_like(targets, outputs)
        if owner(self.function).startswith("sklearn."):
            if "y2" in names or "labels_pred" in names:  # Cohen's kappa, and scores of clusterings.
                names = ["y_true", "y_pred"]
            if self.logits and "y_true" in names:
                if targets.ndim == 1:
                    outputs = outputs[targets != IGNORED]
                    targets = targets[targets != IGNORED]
                by_class = outputs.ndim > targets.ndim
                outputs = _probabilities(outputs, targets)
                # In some versions, `log_loss` also calls its probabilities `y_pred`.
                if "y_pred" in names and self._own_name != "log_loss":
                    outputs = outputs.argmax(1) if by_class else outputs > 0.5
                elif by_class and outputs.shape[1] == 2:
                    outputs = outputs[:, 1]
            outputs = np.asarray(outputs)
            targets = np.asarray(targets)
        if names[:1] == ["y_true"]:
            outputs, targets = targets, outputs
        value = self.function(outputs, targets)
        return dict(value) if isinstance(value, Mapping) else {self.name: value}


@EVALUATOR_REGISTRY.register("torchmetrics")
class TorchMetricsEvaluator(PredictionEvaluator):
    """Report a metric from torchmetrics, such as `AUROC`.

    The metric is updated one batch at a time, so memory grows only as much as its own state does.
    A binary metric takes one output or two. The result is named after the class, in lower case.
    A result with several values is reported as `name_0`, `name_1` and so on, and a dict keeps its
    own names. This evaluator needs the `metrics` extra.

    Args:
        metric: the name of a class in `torchmetrics`, or a metric object.
        options: the keyword arguments for the class, if `metric` is a name.
        mode: `max` if a higher value is better, and `min` if a lower one is. `auto` follows the
            metric's own `higher_is_better`.
        logits: whether a classifier's outputs are known to be logits. Otherwise they count as
            logits if any output of the whole dataset lies outside 0 to 1.
        name: the result's name, in place of that of the class.

    Raises:
        ValueError: if torchmetrics has no class of that name, or the metric would take its
            `data_range` from each batch.
        UserError: if torchmetrics is not installed.
    """

    def __init__(
        self,
        metric: Any,
        options: Settings | None = None,
        mode: Literal["auto", "max", "min"] = "auto",
        logits: bool = False,
        name: str = "",
    ) -> None:
        library = require("torchmetrics", extra="metrics")
        if isinstance(metric, library.Metric):
            self.metric = metric.clone().cpu()
            metric = type(metric).__name__
        elif isinstance(metric, str) and hasattr(library, metric):
            self.metric = getattr(library, metric)(**(options or {}))
        else:
            hint = did_you_mean(str(metric), library.__all__)
            raise ValueError(f"torchmetrics has no {metric}. {hint}")
        if getattr(self.metric, "data_range", 0) is None:
            raise ValueError(f"{metric} needs a data_range, or it would depend on the batch size")
        # torchmetrics' own synchronisation hangs if a rank has no samples, so it is turned off.
        # Rank 0 updates the metric with the samples of all ranks instead.
        for part in self.metric.modules():
            part.distributed_available_fn = lambda: False
        self.best_metric = name or metric.lower()
        self.logits = logits
        is_higher = self.metric.higher_is_better if mode == "auto" else mode == "max"
        if is_higher:
            self.higher_is_better = (self.best_metric,)
        elif is_higher is False:
            self.lower_is_better = (self.best_metric,)
        # torchmetrics has a class for each kind of classifier, such as BinaryAUROC.
        kinds = [kind for part in self.metric.modules() for kind in type(part).__mro__]
        self._classifier = next(
            (kind.__name__ for kind in kinds if ".classification." in kind.__module__), ""
        )

    def evaluate(self) -> Metrics:
        batches = self._selected.joined()
        return comm.decided_by_main(lambda: self._score(batches))

    def _score(self, batches: Spool) -> Metrics:
        if not any(batches):
            return {}
        # torchmetrics would decide anew for every batch whether it has been given logits.
        are_logits = self._classifier and (
            self.logits or any(((each < 0) | (each > 1)).any() for each, _ in _pairs(batches))
        )
        self.metric.reset()
        for outputs, targets in _pairs(batches):
            outputs = _shaped_like(targets, outputs)
            if self._classifier and outputs.is_floating_point():
                if are_logits:
                    outputs = _probabilities(outputs, targets)
                has_two = outputs.shape == (len(targets), 2, *targets.shape[1:])
                if has_two and self._classifier.startswith("Binary"):
                    outputs = outputs[:, 1]
                if torch.equal(targets, targets.long()):
                    targets = targets.long()
            self.metric.update(outputs, targets)
        values = self.metric.compute()
        if isinstance(values, Mapping):
            return {name: float(value) for name, value in values.items() if value.numel() == 1}
        if values.numel() == 1:
            return {self.best_metric: float(values)}
        return {f"{self.best_metric}_{i}": float(v) for i, v in enumerate(values.flatten())}


def _pairs(batches: Spool) -> Iterator[tuple[Any, Any]]:
    """Yield each batch's outputs and targets. Samples of different shapes come one at a time."""
    for outputs, targets in batches:
        if isinstance(outputs, list | tuple) and torch.is_tensor(outputs[0]):
            for output, target in zip(outputs, targets, strict=True):
                yield output[None], target[None]
        else:
            yield outputs, targets


def _probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    """Take a softmax over an axis of classes, or a sigmoid. In float32, large logits would tie."""
    return logits.double().softmax(1) if logits.ndim > targets.ndim else logits.double().sigmoid()


def _shaped_like(targets: Any, outputs: Any) -> Any:
    """Give outputs (N, 1) the shape of targets (N,), which they would otherwise broadcast with."""
    are_tensors = torch.is_tensor(outputs) and torch.is_tensor(targets)
    if are_tensors and outputs.squeeze().shape == targets.squeeze().shape:
        return outputs.reshape_as(targets)
    return outputs


def as_evaluators(given: Any, name: str = "") -> list[Any]:
    """Turn the argument `evaluators` of `fit` into evaluators, and names or specs of them."""
    if isinstance(given, list | tuple | None):
        return [each for part in given or () for each in as_evaluators(part)]
    if hasattr(given, "items") and "NAME" not in given:  # A dict, or a MetricCollection.
        return [each for key, part in given.items() for each in as_evaluators(part, key)]
    if any(kind.__module__ == "torchmetrics.metric" for kind in type(given).__mro__):
        return [TorchMetricsEvaluator(given, name=name)]
    if not isinstance(given, type):
        if hasattr(given, "process") or isinstance(given, str | Mapping):
            return [given]
        if callable(given):
            return [FunctionEvaluator(given, name)]
    raise UserError(
        "`evaluators` takes functions of (outputs, targets), instances of Evaluator or of "
        f"torchmetrics' metrics, and registered names, not {given!r:.60}."
    )
