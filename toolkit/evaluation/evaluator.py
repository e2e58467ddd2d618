"""The base classes of evaluators."""

from typing import Any

import torch

from toolkit.utils import Registry, comm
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
        self._selected.append(tuple(to_host(self.select(inputs, outputs))))

    def evaluate(self) -> dict[str, float]:
        parts = [part for shard in comm.all_gather(list(self._selected)) for part in shard]
        return self.compute(*map(join, zip(*parts, strict=True))) if parts else {}


class PredictionEvaluator(GatheringEvaluator):
    """Gathers the targets, and the predictions that `predictions_of` finds among the outputs."""

    def select(self, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        targets = targets_of(inputs)
        # If outputs and targets are both lists, as in detection, each entry is one sample and not
        # one of several outputs.
        by_sample = isinstance(outputs, list | tuple) and isinstance(targets, list | tuple)
        return outputs if by_sample else predictions_of(outputs), targets


def to_host(values: Any) -> Any:
    """Copy all tensors to the CPU. 16-bit floats become float32."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.detach().to("cpu", torch.float32 if is_half else None, copy=True)

    return map_tensors(copy, values)
