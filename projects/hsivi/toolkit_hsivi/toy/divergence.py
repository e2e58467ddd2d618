"""How far drawn points are from a toy dataset's."""

from typing import Any

import torch
from torch import Tensor

from toolkit.evaluation import EVALUATOR_REGISTRY, GatheringEvaluator

from .points import ToyPoints


def jensen_shannon(first: Tensor, second: Tensor, bins: int = 40, extent: float = 5.0) -> float:
    """The divergence in nats between the histograms of two (N, 2) sets on [-extent, extent]²."""
    p, q = (_shares(points, bins, extent) for points in (first, second))
    middle = (p + q) / 2
    return float((p.xlogy(p) + q.xlogy(q) - 2 * middle.xlogy(middle)).sum() / 2)


def _shares(points: Tensor, bins: int, extent: float) -> Tensor:
    """Return the share of the points in each cell, and last the share outside all cells.

    Without that last entry, points that land outside the histogram would not be penalised.
    """
    inside = torch.histogramdd(points.double(), [bins] * 2, range=[-extent, extent] * 2).hist
    return torch.cat([inside.flatten(), len(points) - inside.sum()[None]]) / len(points)


@EVALUATOR_REGISTRY.register(name="jensen_shannon")
class JensenShannonEvaluator(GatheringEvaluator):
    """The Jensen–Shannon divergence between samples and a `toy_points` dataset.

    The metric `jensen_shannon` is in nats, between histograms of 40×40 cells on [-5, 5]².

    Args:
        dataset: The real points, which the task supplies.

    Raises:
        ValueError: If the dataset is not `toy_points`.
    """

    lower_is_better = ("jensen_shannon",)

    def __init__(self, dataset: Any) -> None:
        if not isinstance(dataset, ToyPoints):
            raise ValueError("it scores only toy_points datasets")
        self.real = dataset.points.flatten(1)

    def select(self, inputs: Any, outputs: Tensor) -> tuple[Tensor]:
        return (outputs.flatten(1),)

    def compute(self, *columns: Tensor) -> dict[str, float]:
        (drawn,) = columns
        return {"jensen_shannon": jensen_shannon(drawn, self.real), "num_samples": len(drawn)}
