"""The five toy distributions of FFJORD (Grathwohl et al., 2019), and a distance from them."""

from typing import Literal

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data import DATASET_REGISTRY
from toolkit.evaluation import EVALUATOR_REGISTRY, GatheringEvaluator
from toolkit.utils import Metrics, seeding

GAUSSIAN_STD = 0.5 / 1.414


def _on_circle(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def gaussian_centres() -> Tensor:
    return 4 / 1.414 * _on_circle(torch.arange(8) * torch.pi / 4)


def _draw(distribution: str, count: int) -> Tensor:
    if distribution == "gaussians":
        return gaussian_centres()[torch.randint(8, (count,))] + GAUSSIAN_STD * torch.randn(count, 2)
    if distribution == "checkerboard":
        x = 4 * torch.rand(count) - 2
        y = torch.rand(count) - 2 * torch.randint(2, (count,)) + x.floor() % 2
        return 2 * torch.stack([x, y], dim=1)
    if distribution == "swissroll":
        angles = 1.5 * torch.pi * (1 + 2 * torch.rand(count))
        return (angles[:, None] * _on_circle(angles) + torch.randn(count, 2)) / 5
    if distribution == "circles":
        radii = 1 - torch.randint(2, (count, 1)) / 2
        rings = radii * _on_circle(2 * torch.pi * torch.rand(count))
        return 3 * (rings + 0.08 * torch.randn(count, 2))
    upper = _on_circle(torch.pi * torch.rand(count))
    moons = torch.where(torch.randint(2, (count, 1)) > 0, upper, torch.tensor([1, 0.5]) - upper)
    return 2 * (moons + 0.1 * torch.randn(count, 2)) - torch.tensor([1, 0.2])


@DATASET_REGISTRY.register("toy_points")
class ToyPoints(Dataset):
    """Points in the plane from a toy distribution, each shaped (2, 1, 1) like a one-pixel image.

    Args:
        distribution: The distribution to draw from.
        count: The number of points.
        seed: The seed from which they are drawn.

    Raises:
        ValueError: If `count` is not from 2 to 100 million.
    """

    def __init__(
        self,
        distribution: Literal["gaussians", "checkerboard", "swissroll", "circles", "moons"],
        count: int = 50_000,
        seed: int = 0,
    ) -> None:
        if not 2 <= count <= 10**8:
            raise ValueError(f"count must be from 2 to 100 million, got {count}")
        with seeding.isolated_rng(seeding.derive_seed("toy points", seed)):
            self.points = _draw(distribution, count)[:, :, None, None]

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Tensor:
        return self.points[index]


def jensen_shannon(first: Tensor, second: Tensor) -> float:
    """The divergence in nats between the 40×40 histograms of two sets of points on [-5, 5]²."""
    p = _shares(first)
    q = _shares(second)
    middle = (p + q) / 2
    return float((p.xlogy(p) + q.xlogy(q) - 2 * middle.xlogy(middle)).sum() / 2)


def _shares(points: Tensor) -> Tensor:
    """Return the share of the points in each cell, and last the share outside all cells.

    Without that last entry, points that land outside the histogram would not be penalised.
    """
    inside = torch.histogramdd(points.flatten(1).double(), [40, 40], range=[-5, 5] * 2).hist
    return torch.cat([inside.flatten(), len(points) - inside.sum()[None]]) / len(points)


@EVALUATOR_REGISTRY.register("jensen_shannon")
class JensenShannonEvaluator(GatheringEvaluator):
    """The Jensen–Shannon divergence between samples and a `toy_points` dataset.

    The metric `jensen_shannon` is in nats, between histograms of 40×40 cells on [-5, 5]².

    Args:
        dataset: The real points, which the task supplies.

    Raises:
        ValueError: If the dataset is not `toy_points`.
    """

    lower_is_better = ("jensen_shannon",)

    def __init__(self, dataset: Dataset) -> None:
        if not isinstance(dataset, ToyPoints):
            raise ValueError("it scores only toy_points datasets")
        self.real = dataset.points

    def select(self, inputs: object, outputs: Tensor) -> tuple[Tensor]:
        return (outputs,)

    def compute(self, drawn: Tensor) -> Metrics:
        return {"jensen_shannon": jensen_shannon(drawn, self.real), "num_samples": len(drawn)}
