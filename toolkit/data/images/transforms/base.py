"""The two kinds of batch augmentation. Anything else that is callable is applied to one image."""

import numpy as np
from torch import Tensor


class BatchTransform:
    """Augments many images at once, each one differently.

    It draws no random numbers itself. It is given `num_draws` uniform numbers in [0, 1) for each
    image, and row i of its result may depend only on row i of its arguments. An image is then
    augmented alike however the batch is split over processes, and its mask can follow it.
    """

    num_draws: int = 0
    #: Whether it must see normalised floats. Otherwise images usually arrive as uint8.
    normalized: bool = False
    #: Whether it moves pixels. If so, masks are refused unless `move_masks` is implemented.
    geometric: bool = True

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        """Augment `images` (N, C, H, W), in place if convenient.

        `draws` is (N, num_draws), float64, and on the CPU wherever the images are, so that
        deciding what to do never waits for a GPU.
        """
        raise NotImplementedError

    def move_masks(self, masks: Tensor, draws: Tensor, fill: int) -> Tensor:
        """Move `masks` (N, H, W) as the same `draws` moved the images; new pixels get `fill`."""
        raise NotImplementedError


class BatchMix:
    """Mixes the images of one process's batch with each other, and their labels likewise."""

    def __call__(
        self, images: Tensor, targets: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Mix normalised `images` (N, C, H, W) and class probabilities `targets` (N, K)."""
        raise NotImplementedError


def integers(draws: Tensor, count: int | Tensor) -> Tensor:
    """Uniform integers from 0 to `count` - 1."""
    return (draws * count).long()


def check_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}")
    return p


def check_interval(name: str, bounds: tuple[float, float], most: float) -> tuple[float, float]:
    low, high = bounds
    if not 0 < low <= high <= most:
        raise ValueError(f"{name} must be [low, high] with 0 < low <= high <= {most}, not {bounds}")
    return low, high
