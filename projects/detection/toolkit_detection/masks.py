"""Instance masks, held in COCO's run-length encoding (RLE).

A hundred masks of a 12-megapixel photo take 1.2 GB as pixels, and a few hundred kilobytes as RLE.
They are therefore decoded one at a time, where pixels are needed.
"""

import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import require

Rle = dict[str, Any]


def library() -> ModuleType:
    return require("pycocotools.mask", extra="detection")


def encode(mask: object, size: Sequence[int] = (), scale: Sequence[int] = (1, 1)) -> Rle:
    """Convert pixels (H, W), polygons, or either form of RLE to the compact form.

    Polygons need their image's `size` (H, W). Their y and x are multiplied by `scale`.
    """
    if isinstance(mask, list):
        # Fewer than three points enclose nothing, and pycocotools would take two for a box.
        polygons = [points for points in mask if len(points) >= 6] or [[0] * 6]
        polygons = [list(np.resize(scale[::-1], len(points)) * points) for points in polygons]
        mask = library().merge(library().frPyObjects(polygons, *size))
    elif not isinstance(mask, dict):
        mask = library().encode(np.asfortranarray(mask, bool).view(np.uint8))
    elif isinstance(mask["counts"], list):
        mask = library().frPyObjects(mask, *mask["size"])
    return {"size": list(mask["size"]), "counts": os.fsdecode(mask["counts"])}


def decode(mask: Rle) -> Tensor:
    """The mask's pixels (H, W), as zeros and ones of type uint8."""
    return torch.from_numpy(library().decode(mask))


def paste(votes: Sequence[tuple[Tensor, Tensor]], size: Sequence[int]) -> Rle:
    """Add up probabilities on an image of `size` (H, W), and keep the pixels above one half.

    Each vote is a grid (h, w) of probabilities and the box that it covers. torchvision's own
    pasting rounds the box to whole pixels, which visibly shifts the mask of a small object.
    """
    boxes = torch.stack([box for _, box in votes])
    left, top = boxes[:, :2].amin(0).clamp(0).int().tolist()
    right, bottom = boxes[:, 2:].amax(0).ceil().int().tolist()
    rows, columns = torch.arange(size[0])[top:bottom], torch.arange(size[1])[left:right]
    total = sum(
        _bilinear(rows, box[1::2], len(grid)) @ grid @ _bilinear(columns, box[::2], len(grid.T)).T
        for grid, box in votes
    )
    pixels = np.zeros(size, bool, order="F")
    pixels[top:bottom, left:right] = total > 0.5
    return encode(pixels)


def _bilinear(pixels: Tensor, span: Tensor, cells: int) -> Tensor:
    """The weights (pixels, cells) that interpolate `cells` values spread evenly over a span."""
    start, end = span
    centres = pixels[:, None] + 0.5
    places = ((centres - start) * cells / (end - start) - 0.5).clamp(0, cells - 1)
    # Beyond the ends, the outermost values fade to nothing within one pixel.
    beyond = (centres - centres.clamp(start, end)).abs()
    return (1 - (places - torch.arange(cells)).abs()).relu() * (1 - beyond).relu()
