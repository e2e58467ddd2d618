"""Augmentations that mix the images of a batch.

Each label is weighted by the share that its image really has in the result.
"""

import math
from dataclasses import dataclass

import torch
from numpy.random import Generator
from torch import Tensor

from toolkit.config import Positive, Share

from ..ops import size_of
from .base import TRANSFORM_REGISTRY, BatchMix, LabelledImages


def _partners(images: Tensor, rng: Generator) -> Tensor:
    return torch.from_numpy(rng.permutation(len(images))).to(images.device, non_blocking=True)


@TRANSFORM_REGISTRY.register("mixup")
@dataclass
class Mixup(BatchMix):
    """Blend each image with another (Zhang et al., 2018).

    Args:
        alpha: the other image's share is drawn from Beta(alpha, alpha), once for each batch.
        p: the probability that a batch is mixed.
    """

    alpha: Positive = 1.0
    p: Share = 1.0

    def __call__(self, images: Tensor, targets: Tensor, rng: Generator) -> LabelledImages:
        if rng.random() >= self.p:
            return images, targets
        share = rng.beta(self.alpha, self.alpha)
        partners = _partners(images, rng)
        return images.lerp(images[partners], share), targets.lerp(targets[partners], share)


@TRANSFORM_REGISTRY.register("cutmix")
@dataclass
class CutMix(BatchMix):
    """Paste a box from another image (Yun et al., 2019).

    Args:
        alpha: the box's share of the area, before it is clipped to the image, is drawn from
            Beta(alpha, alpha), once for each batch.
        p: the probability that a batch is mixed.
    """

    alpha: Positive = 1.0
    p: Share = 1.0

    def __call__(self, images: Tensor, targets: Tensor, rng: Generator) -> LabelledImages:
        if rng.random() >= self.p:
            return images, targets
        side = math.sqrt(rng.beta(self.alpha, self.alpha))
        partners = _partners(images, rng)
        rows, columns = (_clipped_span(extent, side, rng) for extent in size_of(images))
        box = images[:, :, rows, columns]
        box.copy_(box[partners])
        # The labels are mixed by the box's real area. Clipping shrinks the box, so the drawn
        # proportion would give the pasted image's label too much weight.
        return images, targets.lerp(targets[partners], box.numel() / images.numel())


def _clipped_span(extent: int, fraction: float, rng: Generator) -> slice:
    centre = rng.uniform(0, extent)
    half = extent * fraction / 2
    return slice(round(max(centre - half, 0)), round(min(centre + half, extent)))


@TRANSFORM_REGISTRY.register("ricap")
@dataclass
class Ricap(BatchMix):
    """Patch together crops of four images (Takahashi et al., 2018).

    Args:
        beta: the point where the four crops meet is drawn from Beta(beta, beta), as fractions of
            the height and the width, once for each batch.
        p: the probability that a batch is mixed.
    """

    beta: Positive = 0.3
    p: Share = 1.0

    def __call__(self, images: Tensor, targets: Tensor, rng: Generator) -> LabelledImages:
        if rng.random() >= self.p:
            return images, targets
        height, width = size_of(images)
        y, x = (round(side * rng.beta(self.beta, self.beta)) for side in (height, width))
        patched = torch.empty_like(images)
        mixed = torch.zeros_like(targets)
        for rows in slice(0, y), slice(y, height):
            for columns in slice(0, x), slice(x, width):
                tile = patched[:, :, rows, columns]
                sources = _partners(images, rng)
                h, w = size_of(tile)
                top, left = rng.integers(height - h + 1), rng.integers(width - w + 1)
                tile.copy_(images[:, :, top : top + h, left : left + w][sources])
                mixed.add_(targets[sources], alpha=h * w / (height * width))
        return patched, mixed
