"""What an evaluator is, and the general ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from toolkit.utils import Registry, comm, did_you_mean, require
from toolkit.utils.tree import map_tensors

from .batches import join, predictions_of, targets_of
from .spool import Spool

EVALUATOR_REGISTRY = Registry("evaluator")
"""`Evaluator` classes. They may also name `dataset`, `dataset_name`, and `output_dir`: a folder
for reports during the final evaluation, None during periodic ones."""


class Evaluator:
    """Scores a dataset. Each rank processes its own shard, which may be empty.

    `evaluate` runs on every rank. It must combine sums and counts (`comm.all_gather`), never
    means, and return the same metrics everywhere, or at least on rank 0.

    Attributes:
        best_metric: the metric that picks the best weights. Empty: the first one.
        lower_is_better, higher_is_better: its metrics that should fall, and that should rise. A
            metric in neither is judged by its name, such as `perplexity` or `f1`, or warned of.
    """

    best_metric: str = ""
    lower_is_better: tuple[str, ...] = ("loss",)
    higher_is_better: tuple[str, ...] = ()

    def reset(self) -> None:
        """Forget what was processed."""

    def process(self, inputs: Any, outputs: Any) -> None:
        """Take a batch, as the loader gave it, and the model's outputs for it."""
        raise NotImplementedError

    def evaluate(self) -> dict[str, float]:
        raise NotImplementedError


class GatheringEvaluator(Evaluator):
    """For metrics that need every sample at once, such as AUROC or a median.

    A subclass writes `compute`, and `select` if it needs other than the outputs and targets.
    """

    def reset(self) -> None:
        self._selected = Spool()

    def select(self, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        """What to keep of a batch: tensors or lists with an entry per sample, or dicts of them."""
        return outputs, targets_of(inputs)

    def compute(self, *columns: Any) -> dict[str, float]:
        """Metrics from what `select` kept, joined over all batches and ranks.

        A column whose batches differ in shape comes as a list of its samples.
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
        # Lists beside lists are a sample each, as in detection, and not several outputs.
        by_sample = isinstance(outputs, list | tuple) and isinstance(targets, list | tuple)
        return outputs if by_sample else predictions_of(outputs), targets


@EVALUATOR_REGISTRY.register(name="regression")
class RegressionEvaluator(_OnPredictions):
    """Mean squared, mean absolute and median absolute error."""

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
    """A torchmetrics class by name, such as `AUROC`, built with `options`; or an instance.

    The metric gets one batch at a time, so memory grows only as the metric's own state does.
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
        # Its own sync hangs on an empty shard, so rank 0 gives it all ranks' samples instead.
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
