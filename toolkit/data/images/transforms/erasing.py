"""Augmentations that blank out a box. They work on normalised images and leave masks alone."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from toolkit.config import Count, Limits, NonNegative, Share
from toolkit.utils import Range, to_device

from ..ops import size_of
from .base import TRANSFORM_REGISTRY, BatchTransform, between, check_interval, integers


def _box_masks(images: Tensor, top: Tensor, left: Tensor, h: Tensor, w: Tensor) -> Tensor:
    """Make masks (N, 1, H, W) that are true inside each image's box, which may cross the edge."""
    edges = torch.stack([top, top + h, left, left + w])[..., None]
    top, bottom, left, right = to_device(edges, images.device)
    ys, xs = (torch.arange(side, device=images.device) for side in size_of(images))
    rows, columns = (top <= ys) & (ys < bottom), (left <= xs) & (xs < right)
    return rows[:, None, :, None] & columns[:, None, None]


@TRANSFORM_REGISTRY.register("cutout")
@dataclass
class Cutout(BatchTransform):
    """Fill a square with one value (DeVries and Taylor, 2017).

    Args:
        size: the side of the square, in pixels.
        p: the probability that an image is changed.
        inside: keep the square inside the image. Otherwise it may reach over the edge.
        fill: the value, in normalised units, so 0 is the mean colour.
    """

    size: Count = 16
    p: Share = 1.0
    inside: bool = False
    fill: float = 0.0

    num_draws = 3
    normalized = True
    geometric = False

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        def start(column: int, extent: int) -> Tensor:
            if self.inside:
                return integers(draws[:, column], max(1, extent - self.size + 1))
            # A square with an even side is centred between pixels, so it has one more position.
            return integers(draws[:, column], extent + 1 - self.size % 2) - self.size // 2

        top, left = start(0, images.shape[2]), start(1, images.shape[3])
        length = (draws[:, 2] < self.p) * self.size
        return images.masked_fill_(_box_masks(images, top, left, length, length), self.fill)


@TRANSFORM_REGISTRY.register("dual_cutout")
@dataclass
class DualCutout(Cutout):
    """Make two Cutout views of each image, and train their logits to agree.

    The two views are concatenated along the channels, as (N, 2C, H, W), so that later augmentations
    change both in the same way.

    Args:
        size: the side of each square, in pixels.
        p: the probability that a view has a square cut out.
        inside: keep the squares inside the image. Otherwise they may reach over the edge.
        fill: the squares' value, in normalised units, so 0 is the mean colour.
        alpha: the weight of the loss term that pulls the two views' logits together.
    """

    alpha: NonNegative = 0.1

    num_draws = 2 * Cutout.num_draws

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        cut = super().__call__
        return torch.cat([cut(images.clone(), half) for half in draws.chunk(2, dim=1)], dim=1)


@TRANSFORM_REGISTRY.register("random_erasing")
@dataclass
class RandomErasing(BatchTransform):
    """Fill a box of random area and aspect ratio with one value (Zhong et al., 2017).

    The value is drawn uniformly from 0 to 1, in normalised units.

    Args:
        p: the probability that an image is changed.
        scale: the least and greatest area of the box, as fractions of the image's area.
        ratio: the least and greatest ratio of the box's height to its width.
        tries: how many boxes are drawn, up to 1000. The first that fits is used, and the image
            stays unchanged if none fits.
    """

    p: Share = 0.5
    scale: Range = (0.02, 0.4)
    ratio: Range = (0.3, 1 / 0.3)
    tries: Annotated[int, Limits(1, 1000, "a whole number from 1 to 1000")] = 20

    normalized = True
    geometric = False

    def __post_init__(self) -> None:
        check_interval("scale", self.scale, 1)
        check_interval("ratio", self.ratio)
        self.num_draws = 2 * self.tries + 4

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        height, width = size_of(images)
        area = between(draws[:, 4::2], self.scale) * height * width
        ratio = between(draws[:, 5::2], self.ratio)
        h, w = (area * ratio).sqrt().long(), (area / ratio).sqrt().long()
        fits = (h < height) & (w < width)
        first = torch.arange(len(fits)), fits.byte().argmax(1)
        erased = fits.any(1) & (draws[:, 0] < self.p)
        h, w = h[first] * erased, w[first] * erased
        top, left = integers(draws[:, 1], height - h), integers(draws[:, 2], width - w)
        values = to_device(draws[:, 3, None, None, None].to(images.dtype), images.device)
        return torch.where(_box_masks(images, top, left, h, w), values, images)
