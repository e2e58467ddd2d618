"""Base classes of the two kinds of batch augmentation.

Any other callable in a list of transforms is applied to one image at a time.
"""

import numpy as np
from torch import Tensor


class BatchTransform:
    """Base class of augmentations that process many images at once, each in a different way.

    A subclass must not draw random numbers itself. It receives `num_draws` uniform numbers in [0,
    1) for each image, and row i of its result may depend only on row i of its arguments. An image
    is then augmented in the same way however the batch is split over processes, and its mask can be
    moved with the same numbers.

    To tie the numbers to the sample and the epoch, as `alternating_flip` does, define the method
    `draws_for(seed, epoch, indices)`. It returns the numbers (N, num_draws) for the dataset's
    samples `indices`. Streams and multi-view loaders refuse such a transform.

    Attributes:
        num_draws: how many random numbers the transform needs for each image.
        normalized: whether the transform needs normalised floats. If false, the images usually
            arrive as uint8.
        geometric: whether the transform moves pixels. If true, a dataset with masks is refused
            unless the subclass implements `move_masks`.
    """

    num_draws: int = 0
    normalized: bool = False
    geometric: bool = True

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        """Augment a batch of images.

        Args:
            images: a tensor (N, C, H, W), which may be changed in place.
            draws: float64 random numbers (N, num_draws). They are on the CPU even if the images are
                not, so that code which branches on them never waits for a GPU.

        Returns:
            The augmented images (N, C, H, W).
        """
        raise NotImplementedError

    def move_masks(self, masks: Tensor, draws: Tensor, fill: int) -> Tensor:
        """Move the pixels of masks as `__call__` moves the pixels of their images.

        Args:
            masks: class indices (N, H, W).
            draws: the same random numbers (N, num_draws) that `__call__` receives.
            fill: the label for pixels that come from outside the original mask.

        Returns:
            The moved masks (N, H, W).
        """
        raise NotImplementedError


class BatchMix:
    """Base class of augmentations that mix images with each other, and their labels likewise.

    Only the images in one process's part of the batch are mixed with each other.
    """

    def __call__(
        self, images: Tensor, targets: Tensor, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        """Mix a batch.

        Args:
            images: normalised images (N, C, H, W).
            targets: class probabilities (N, K).
            rng: the source of all random choices. It is seeded for this step and process.

        Returns:
            The mixed images and the mixed targets, in the same shapes.
        """
        raise NotImplementedError


def integers(draws: Tensor, count: int | Tensor) -> Tensor:
    """Turn uniform `draws` in [0, 1) into uniform integers from 0 to `count` - 1."""
    return (draws * count).long()


def check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")


def check_probability(p: float) -> float:
    check_range("p", p, 0, 1)
    return p


def check_interval(name: str, bounds: tuple[float, float], most: float) -> tuple[float, float]:
    low, high = bounds
    if not 0 < low <= high <= most:
        raise ValueError(f"{name} must be [low, high] with 0 < low <= high <= {most}, not {bounds}")
    return low, high
