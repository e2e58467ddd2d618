"""The five toy distributions of FFJORD (Grathwohl et al., 2019)."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data import DATASET_REGISTRY
from toolkit.utils import seeding

GAUSSIAN_STD = 0.5 / 1.414


def _on_circle(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def _bits(count: int) -> Tensor:
    return torch.randint(2, (count,)).float()


def gaussian_centres() -> Tensor:
    return 4 / 1.414 * _on_circle(torch.arange(8) * math.pi / 4)


def _gaussians(count: int) -> Tensor:
    return gaussian_centres()[torch.randint(8, (count,))] + GAUSSIAN_STD * torch.randn(count, 2)


def _checkerboard(count: int) -> Tensor:
    x = 4 * torch.rand(count) - 2
    y = torch.rand(count) - 2 * _bits(count) + x.floor() % 2
    return 2 * torch.stack([x, y], dim=1)


def _swissroll(count: int) -> Tensor:
    angles = 1.5 * math.pi * (1 + 2 * torch.rand(count))
    return (angles[:, None] * _on_circle(angles) + torch.randn(count, 2)) / 5


def _circles(count: int) -> Tensor:
    rings = (1 - _bits(count)[:, None] / 2) * _on_circle(2 * math.pi * torch.rand(count))
    return 3 * (rings + 0.08 * torch.randn(count, 2))


def _moons(count: int) -> Tensor:
    upper = _on_circle(math.pi * torch.rand(count))
    moons = torch.where(_bits(count)[:, None] > 0, upper, torch.tensor([1, 0.5]) - upper)
    return 2 * (moons + 0.1 * torch.randn(count, 2)) - torch.tensor([1, 0.2])


_DISTRIBUTIONS = {
    "gaussians": _gaussians,
    "checkerboard": _checkerboard,
    "swissroll": _swissroll,
    "circles": _circles,
    "moons": _moons,
}


@DATASET_REGISTRY.register(name="toy_points")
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
            self.points = _DISTRIBUTIONS[distribution](count)[:, :, None, None]

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Tensor:
        return self.points[index]
