"""Augmentations that blank out a box. They work on normalised images and leave masks alone."""

import math

import torch
from torch import Tensor

from toolkit.data.images.ops import size_of

from .base import (
    TRANSFORM_REGISTRY,
    BatchTransform,
    check_interval,
    check_probability,
    check_range,
    integers,
)


def _box_masks(images: Tensor, top: Tensor, left: Tensor, h: Tensor, w: Tensor) -> Tensor:
    """Masks (N, 1, H, W) that are true inside each image's box, which may cross the edge."""
    edges = torch.stack([top, top + h, left, left + w]).to(images.device, non_blocking=True)
    top, bottom, left, right = edges[..., None]
    ys, xs = (torch.arange(side, device=images.device) for side in size_of(images))
    rows, columns = (top <= ys) & (ys < bottom), (left <= xs) & (xs < right)
    return rows[:, None, :, None] & columns[:, None, None, :]


@TRANSFORM_REGISTRY.register(name="cutout")
class Cutout(BatchTransform):
    """Fill a square with one value (DeVries and Taylor, 2017).

    Args:
        size: the side of the square, in pixels.
        p: the probability that an image is changed.
        inside: keep the square inside the image. Otherwise it may reach over the edge.
        fill: the value, in normalised units, so 0 is the mean colour.

    Raises:
        ValueError: if `size` is below 1, or `p` is not from 0 to 1.
    """

    num_draws = 3
    normalized = True
    geometric = False

    def __init__(
        self, size: int = 16, p: float = 1.0, inside: bool = False, fill: float = 0.0
    ) -> None:
        if size < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        self.length, self.p, self.inside, self.fill = size, check_probability(p), inside, fill

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        height, width = size_of(images)
        top, left = self._start(draws[:, 0], height), self._start(draws[:, 1], width)
        length = (draws[:, 2] < self.p) * self.length
        return images.masked_fill_(_box_masks(images, top, left, length, length), self.fill)

    def _start(self, draws: Tensor, extent: int) -> Tensor:
        if self.inside:
            return integers(draws, max(1, extent - self.length + 1))
        # A square with an even side is centred between pixels, so it has one more position.
        return integers(draws, extent + 1 - self.length % 2) - self.length // 2


@TRANSFORM_REGISTRY.register(name="dual_cutout")
class DualCutout(Cutout):
    """Make two Cutout views of each image, and train their logits to agree.

    The two views are concatenated along the channels, as (N, 2C, H, W), so that later augmentations
    change both in the same way.

    Args:
        size: the side of each square, in pixels.
        p: the probability that a view has a square cut out.
        inside: keep the squares inside the image. Otherwise they may reach over the edge.
        alpha: the weight of the loss term that pulls the two views' logits together.
        fill: the squares' value, in normalised units, so 0 is the mean colour.

    Raises:
        ValueError: if `size` is below 1, `p` is not from 0 to 1, or `alpha` is negative.
    """

    num_draws = 2 * Cutout.num_draws

    def __init__(
        self,
        size: int = 16,
        p: float = 1.0,
        inside: bool = False,
        alpha: float = 0.1,
        fill: float = 0.0,
    ) -> None:
        super().__init__(size, p, inside, fill)
        if alpha < 0:
            raise ValueError(f"alpha must not be negative, not {alpha}")
        self.alpha = alpha

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        cut = super().__call__
        return torch.cat([cut(images.clone(), half) for half in draws.chunk(2, dim=1)], dim=1)


@TRANSFORM_REGISTRY.register(name="random_erasing")
class RandomErasing(BatchTransform):
    """Fill a box of random area and aspect ratio with one value (Zhong et al., 2017).

    The value is drawn uniformly from 0 to 1, in normalised units.

    Args:
        p: the probability that an image is changed.
        scale: the least and greatest area of the box, as fractions of the image's area.
        ratio: the least and greatest ratio of the box's height to its width.
        tries: how many boxes are drawn, from 1 to 1000. The first that fits into the image is used,
            and the image stays unchanged if none fits.

    Raises:
        ValueError: if an argument is out of its range.
    """

    normalized = True
    geometric = False

    def __init__(
        self,
        p: float = 0.5,
        scale: tuple[float, float] = (0.02, 0.4),
        ratio: tuple[float, float] = (0.3, 1 / 0.3),
        tries: int = 20,
    ) -> None:
        check_range("tries", tries, 1, 1000)
        self.num_draws = 2 * tries + 4
        self.p = check_probability(p)
        self.scale = check_interval("scale", scale, 1.0)
        self.ratio = check_interval("ratio", ratio, math.inf)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        height, width = size_of(images)
        area = _between(draws[:, 4::2], *self.scale) * height * width
        ratio = _between(draws[:, 5::2], *self.ratio)
        h, w = (area * ratio).sqrt().long(), (area / ratio).sqrt().long()
        fits = (h < height) & (w < width)
        first = fits.byte().argmax(dim=1, keepdim=True)
        erased = fits.any(dim=1) & (draws[:, 0] < self.p)
        h, w = h.gather(1, first)[:, 0] * erased, w.gather(1, first)[:, 0] * erased
        top, left = integers(draws[:, 1], height - h), integers(draws[:, 2], width - w)
        values = draws[:, 3, None, None, None].to(images.dtype).to(images.device, non_blocking=True)
        return torch.where(_box_masks(images, top, left, h, w), values, images)


def _between(draws: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * draws
