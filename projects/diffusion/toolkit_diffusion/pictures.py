"""Pictures of samples: a grid of images, or a density plot of points in the plane."""

import math
from pathlib import Path

import torch
from torch import Tensor

from toolkit.utils import comm, pictures

POINT_SHAPE = (2, 1, 1)
"""A sample of this shape is a point in the plane."""


def to_uint8(images: Tensor) -> Tensor:
    """Images in [-1, 1] as the pixels that a file would hold."""
    return ((images.float() + 1) * 127.5).round().clamp(0, 255).byte()


def write_picture(path: Path, samples: Tensor, num_classes: int = 0) -> Tensor:
    """Return one uint8 picture (C, H, W) of the samples, which rank 0 also writes to `path`.

    With few enough classes, a grid has a column for each. Points on [-5, 5]² are drawn as
    translucent dark dots on white.
    """
    if samples.shape[1:] == POINT_SHAPE:
        counts = torch.histogramdd(samples.flatten(1).float(), [256, 256], range=[-5, 5] * 2).hist
        opacity = min(0.8, 12_000 / len(samples))
        pixels = pictures.to_rgb((1 - opacity) ** counts.T.flip(0))
    else:
        columns = math.ceil(math.sqrt(len(samples)))
        if 0 < num_classes <= 2 * columns:
            columns = num_classes * max(1, round(columns / num_classes))
        pixels = pictures.grid(to_uint8(samples), columns)
    if comm.is_main_process():
        pictures.write_png(path, pixels)
    return pixels
