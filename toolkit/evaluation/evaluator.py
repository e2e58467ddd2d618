"""The base classes of evaluators, and the evaluators that work with any task."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from toolkit.utils import Registry, comm, did_you_mean, require
from toolkit.utils.tree import map_tensors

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
            in neither tuple, the direction is guessed from its name, such as `perplexity` or `f1`,
            and there is a warning if the name does not show it.
    """

    best_metric: str = ""
    lower_is_better: tuple[str, ...] = ("loss",)
    higher_is_better: tuple[str, ...] = ()

    def reset(self) -> None:
        """Discard the results of all batches processed so far."""

    def process(self, inputs: Any, outputs: Any) -> None:
        """Add one batch to the evaluation.

        Args:
            inputs: the batch, as the loader gave it.
            outputs: the result of the task's `inference` for that batch, usually the model's
                outputs.
        """
        raise NotImplementedError

    def evaluate(self) -> dict[str, float]:
        """Compute the metrics over the batches of all ranks. It is called on every rank.

        Combine the ranks' sums and counts, for example with `comm.all_gather`. Do not average the
        ranks' means, because the ranks may have different numbers of samples.

        Returns:
            The metrics by name. They must be the same on every rank, or at least be complete on
            rank 0.
        """
        raise NotImplementedError


class GatheringEvaluator(Evaluator):
    """Base class for metrics that need every sample at once, such as AUROC or a median.

    A subclass implements `compute`. It also overrides `select` if it needs something other than the
    outputs and the targets. This class gathers the selected values from all batches and ranks.
    """

    def reset(self) -> None:
        self._selected = Spool()

    def select(self, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        """Choose what to keep of one batch.

        Args:
            inputs: the batch, as the loader gave it.
            outputs: the model's outputs for that batch.

        Returns:
            A tuple of columns, by default the outputs and the targets. A column is a tensor or a
            list with one entry for each sample, or a dict of those.
        """
        return outputs, targets_of(inputs)

    def compute(self, *columns: Any) -> dict[str, float]:
        """Compute the metrics from all samples.

        Args:
            *columns: the columns of `select`, each joined over all batches and ranks. Tensors are
                on the CPU, with 16-bit floats converted to float32. A column whose samples differ
                in shape between batches arrives as a list of samples.

        Returns:
            The metrics by name.
        """
        raise NotImplementedError

    def process(self, inputs: Any, outputs: Any) -> None:
        self._selected.append(tuple(map_tensors(_to_host, self.select(inputs, outputs))))

    def evaluate(self) -> dict[str, float]:
        parts = [part for shard in comm.all_gather([*self._selected.values()]) for part in shard]
        return self.compute(*map(join, zip(*parts, strict=True))) if parts else {}


class _OnPredictions(GatheringEvaluator):
    def select(self, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        targets = targets_of(inputs)
        # If outputs and targets are both lists, as in detection, each entry is one sample and not
        # one of several outputs.
        by_sample = isinstance(outputs, list | tuple) and isinstance(targets, list | tuple)
        return outputs if by_sample else predictions_of(outputs), targets


@EVALUATOR_REGISTRY.register(name="regression")
class RegressionEvaluator(_OnPredictions):
    """Report the mean squared, mean absolute and median absolute error.

    The metrics are named `mse`, `mae` and `median_ae`, and are computed over all values of all
    samples. The predictions may have any shape, and the targets must have as many values.
    """

    lower_is_better = ("mse", "mae", "median_ae")

    def compute(self, *columns: Any) -> dict[str, float]:
        outputs, targets = (
            torch.cat([row.flatten() for row in each]) if isinstance(each, list) else each
            for each in columns
        )
        errors = (outputs.double() - targets.double().reshape(outputs.shape)).abs().flatten()
        middle = errors.sort().values[(len(errors) - 1) // 2 : len(errors) // 2 + 1]
        return {
            "mse": float(errors.square().mean()),
            "mae": float(errors.mean()),
            "median_ae": float(middle.mean()),
        }


@EVALUATOR_REGISTRY.register(name="torchmetrics")
class TorchMetricsEvaluator(_OnPredictions):
    """Report a metric from torchmetrics, such as `AUROC`.

    The metric is updated with the predictions and targets of one batch at a time, so memory grows
    only as much as the metric's own state does. The result is named after the class, in lower case.
    A result with several values is reported as `name_0`, `name_1` and so on, and a dict keeps its
    own names. This evaluator needs the `metrics` extra.

    Args:
        metric: the name of a class in `torchmetrics`, or a metric object.
        options: the keyword arguments for the class, if `metric` is a name.
        mode: `max` if a higher value is better, and `min` if a lower one is. `auto` follows the
            metric's own `higher_is_better`.

    Raises:
        ValueError: if torchmetrics has no class of that name.
        UserError: if torchmetrics is not installed.
    """

    def __init__(
        self,
        metric: Any,
        options: Mapping[str, Any] | None = None,
        mode: Literal["auto", "max", "min"] = "auto",
    ) -> None:
        library = require("torchmetrics", extra="metrics")
        if isinstance(metric, library.Metric):
            self.metric, metric = metric.clone().cpu(), type(metric).__name__
        elif isinstance(metric, str) and hasattr(library, metric):
            self.metric = getattr(library, metric)(**(options or {}))
        else:
            hint = did_you_mean(str(metric), library.__all__)
            raise ValueError(f"torchmetrics has no {metric}. {hint}")
        # torchmetrics' own synchronisation hangs if a rank has no samples, so it is turned off.
        # Rank 0 updates the metric with the samples of all ranks instead.
        for part in self.metric.modules():
            part.distributed_available_fn = lambda: False
        self.best_metric = metric.lower()
        if mode == "min" or (mode == "auto" and self.metric.higher_is_better is False):
            self.lower_is_better = (self.best_metric,)
        elif mode == "max" or self.metric.higher_is_better:
            self.higher_is_better = (self.best_metric,)

    def evaluate(self) -> dict[str, float]:
        if type(self).compute is not TorchMetricsEvaluator.compute:
            return super().evaluate()
        heads = comm.all_gather(self._selected.head())
        if not any(head.size for head in heads):
            return {}
        batches = self._selected.joined(heads).values()
        columns = ([join([column]) for column in batch] for batch in batches)
        return comm.decided_by_main(lambda: self._score(columns))

    def compute(self, *columns: Any) -> dict[str, float]:
        return self._score([columns])

    def _score(self, batches: Iterable[Sequence[Any]]) -> dict[str, float]:
        self.metric.reset()
        for columns in batches:
            if isinstance(columns[0], list) and isinstance(columns[0][0], torch.Tensor):
                for sample in zip(*columns, strict=True):
                    self.metric.update(*(part[None] for part in sample))
            else:
                self.metric.update(*columns)
        values = self.metric.compute()
        if isinstance(values, Mapping):
            return {name: float(value) for name, value in values.items() if value.numel() == 1}
        if values.numel() == 1:
            return {self.best_metric: float(values)}
        return {f"{self.best_metric}_{i}": float(v) for i, v in enumerate(values.flatten())}


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    low_precision = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.detach().to("cpu", torch.float32 if low_precision else None, copy=True)
