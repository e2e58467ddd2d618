"""Pictures of samples: a grid of images, or a density plot of points in the plane."""

import math
from pathlib import Path

import torch
from torch import Tensor

from toolkit.utils import comm, pictures

POINT_SHAPE = (2, 1, 1)
"""A sample of this shape is a point in the plane."""

_PLOT_SIDE, _PLOT_EXTENT = 256, 5.0


class Gallery:
    """Collects the first samples over all ranks, for one picture.

    Args:
        indices: The numbers of the samples that this rank will add, in order.
        limit: Only images with a lower number are kept. Points in the plane are always all kept.
    """

    def __init__(self, indices: range, limit: int = 100) -> None:
        self._room = limit - indices.start
        self._parts: list[Tensor] = []

    def add(self, samples: Tensor) -> None:
        if are_points(samples) or self._room > 0:
            self._parts.append((samples if are_points(samples) else samples[: self._room]).cpu())
        self._room -= len(samples)

    def gather(self) -> Tensor:
        return torch.cat([part for shard in comm.all_gather(self._parts) for part in shard])

    def save(self, path: Path, num_classes: int = 0) -> Tensor:
        """Write the picture and return it. All ranks must call this."""
        pixels = picture(self.gather(), num_classes)
        if comm.is_main_process():
            pictures.write_png(path, pixels)
        return pixels


def to_uint8(images: Tensor) -> Tensor:
    """Images in [-1, 1] as the pixels that a file would hold."""
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def are_points(samples: Tensor) -> bool:
    return samples.shape[1:] == POINT_SHAPE


def picture(samples: Tensor, num_classes: int = 0) -> Tensor:
    """One C×H×W uint8 picture. With few enough classes, the grid has a column for each."""
    if are_points(samples):
        return scatter(samples.flatten(1))
    columns = math.ceil(math.sqrt(len(samples)))
    if 0 < num_classes <= 2 * columns:
        columns = num_classes * max(1, round(columns / num_classes))
    return pictures.grid(to_uint8(samples), columns)


def scatter(points: Tensor) -> Tensor:
    """(N, 2) points on [-5, 5]², as translucent dark dots on white."""
    bounds = [-_PLOT_EXTENT, _PLOT_EXTENT] * 2
    counts = torch.histogramdd(points.float().cpu(), [_PLOT_SIDE] * 2, range=bounds).hist
    opacity = min(0.8, 12_000 / len(points))
    return (255 * (1 - opacity) ** counts.T.flip(0)).round().to(torch.uint8).expand(3, -1, -1)
