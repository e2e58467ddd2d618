"""Augmentations that mix the images of a batch.

Each label is weighted by the share that its image really has in the result.
"""

import math

import torch
from numpy.random import Generator
from torch import Tensor

from toolkit.data.images.ops import size_of

from .base import TRANSFORM_REGISTRY, BatchMix, check_probability


class _BetaMix(BatchMix):
    """A mix with probability `p`, in proportions drawn from a symmetric Beta distribution."""

    parameter = "alpha"

    def __init__(self, alpha: float = 1.0, p: float = 1.0) -> None:
        if not 0 < alpha < math.inf:
            raise ValueError(f"{self.parameter} must be positive, not {alpha}")
        self.concentration, self.p = alpha, check_probability(p)

    def __call__(self, images: Tensor, targets: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        return self.mix(images, targets, rng) if rng.random() < self.p else (images, targets)

    def mix(self, images: Tensor, targets: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def proportion(self, rng: Generator) -> float:
        return float(rng.beta(self.concentration, self.concentration))


def _partners(images: Tensor, rng: Generator) -> Tensor:
    return torch.from_numpy(rng.permutation(len(images))).to(images.device, non_blocking=True)


@TRANSFORM_REGISTRY.register(name="mixup")
class Mixup(_BetaMix):
    """Blend each image with another (Zhang et al., 2018).

    Args:
        alpha: the other image's share is drawn from Beta(alpha, alpha), once for each batch.
        p: the probability that a batch is mixed.

    Raises:
        ValueError: if `alpha` is not positive, or `p` is not from 0 to 1.
    """

    def mix(self, images: Tensor, targets: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        share, partners = self.proportion(rng), _partners(images, rng)
        return images.lerp(images[partners], share), targets.lerp(targets[partners], share)


@TRANSFORM_REGISTRY.register(name="cutmix")
class CutMix(_BetaMix):
    """Paste a box from another image (Yun et al., 2019).

    Args:
        alpha: the box's share of the area, before it is clipped to the image, is drawn from
            Beta(alpha, alpha), once for each batch.
        p: the probability that a batch is mixed.

    Raises:
        ValueError: if `alpha` is not positive, or `p` is not from 0 to 1.
    """

    def mix(self, images: Tensor, targets: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        side, partners = math.sqrt(self.proportion(rng)), _partners(images, rng)
        rows, columns = (_clipped_span(extent, side, rng) for extent in size_of(images))
        box = images[:, :, rows, columns]
        box.copy_(box[partners])
        # The labels are mixed by the box's real area. Clipping shrinks the box, so the drawn
        # proportion would give the pasted image's label too much weight.
        return images, targets.lerp(targets[partners], box.numel() / images.numel())


def _clipped_span(extent: int, fraction: float, rng: Generator) -> slice:
    centre, half = rng.uniform(0, extent), extent * fraction / 2
    return slice(round(max(centre - half, 0)), round(min(centre + half, extent)))


@TRANSFORM_REGISTRY.register(name="ricap")
class Ricap(_BetaMix):
    """Patch together crops of four images (Takahashi et al., 2018).

    Args:
        beta: the point where the four crops meet is drawn from Beta(beta, beta), as fractions of
            the height and the width, once for each batch.
        p: the probability that a batch is mixed.

    Raises:
        ValueError: if `beta` is not positive, or `p` is not from 0 to 1.
    """

    parameter = "beta"

    def __init__(self, beta: float = 0.3, p: float = 1.0) -> None:
        super().__init__(beta, p)

    def mix(self, images: Tensor, targets: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        height, width = size_of(images)
        y, x = round(height * self.proportion(rng)), round(width * self.proportion(rng))
        patched, mixed = torch.empty_like(images), torch.zeros_like(targets)
        for rows in slice(0, y), slice(y, height):
            for columns in slice(0, x), slice(x, width):
                tile, sources = patched[:, :, rows, columns], _partners(images, rng)
                h, w = size_of(tile)
                top, left = int(rng.integers(height - h + 1)), int(rng.integers(width - w + 1))
                tile.copy_(images[:, :, top : top + h, left : left + w][sources])
                mixed.add_(targets[sources], alpha=h * w / (height * width))
        return patched, mixed
