"""The two kinds of batch augmentation, and the registry from which a config's list is built.

Any other callable in a list of transforms is applied to one image at a time.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from toolkit.config import CfgNode, build_component
from toolkit.config.components import look_up
from toolkit.config.plugins import plugin_that_offers
from toolkit.utils import Range, Registry, UserError, did_you_mean, find_key
from toolkit.utils.registry import owner

from ..spec import ImageSpec

LabelledImages = tuple[Tensor, Tensor]
"""Images (N, C, H, W), and their labels (N,), vectors (N, K) or masks (N, H, W)."""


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

    def __call__(self, images: Tensor, targets: Tensor, rng: np.random.Generator) -> LabelledImages:
        """Mix a batch.

        Args:
            images: normalised images (N, C, H, W).
            targets: class probabilities (N, K).
            rng: the source of all random choices. It is seeded for this step and process.

        Returns:
            The mixed images and the mixed targets, in the same shapes.
        """
        raise NotImplementedError


#: A `BatchTransform`, a `BatchMix`, or a callable on one image.
Transform = Callable[..., Any]


def integers(draws: Tensor, count: int | Tensor) -> Tensor:
    """Turn uniform `draws` in [0, 1) into uniform integers from 0 to `count` - 1."""
    return (draws * count).long()


def between(draws: Tensor, bounds: Range) -> Tensor:
    """Turn uniform `draws` in [0, 1) into uniform numbers within `bounds`."""
    low, high = bounds
    return low + (high - low) * draws


def check_interval(name: str, bounds: Range, most: float = 1000) -> None:
    if not 0 < bounds[0] <= bounds[1] <= most:
        raise ValueError(f"{name} must be [low, high] with 0 < low <= high <= {most}, not {bounds}")


def _torchvision_transforms() -> dict[str, type]:
    from torchvision.transforms import v2

    classes = inspect.getmembers(v2, inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, v2.Transform)}


def _find_in_torchvision(name: str) -> type | None:
    known = _torchvision_transforms()
    return known.get(find_key(known, name) or name)


TRANSFORM_REGISTRY = Registry(
    "transform", _find_in_torchvision, others="any class of torchvision.transforms.v2"
)
"""The augmentations that `INPUT.AUGMENTATIONS` can name.

An entry is a class or function that builds a `BatchTransform`, a `BatchMix` or a callable on one
C×H×W image. It receives `cfg`, `image_size`, `in_channels` and, if the task has classes,
`num_classes`, where its signature names them. The classes of `torchvision.transforms.v2` are found
by name too.
"""


def build_augmentations(cfg: CfgNode, spec: ImageSpec, num_classes: int = 0) -> list[Transform]:
    """Build the transforms that `INPUT.AUGMENTATIONS` lists.

    Args:
        cfg: the run's config.
        spec: the preprocessing, whose `image_size` and `in_channels` go to the transforms that have
            such parameters. A torchvision transform's `size` defaults to `image_size`.
        num_classes: the number of classes, or 0 if the task has none.

    Returns:
        The transforms, in the order of the list.

    Raises:
        UserError: if a name is unknown, an argument is wrong, or the list has torchvision's
            `Normalize`. The loaders normalise the images themselves.
    """
    offered = {"cfg": cfg, "image_size": spec.image_size, "in_channels": spec.in_channels}
    if num_classes:
        offered["num_classes"] = num_classes
    transforms = []
    for index, entry in enumerate(cfg.INPUT.AUGMENTATIONS):
        name = entry.NAME
        key = f"INPUT.AUGMENTATIONS.{index}"
        if name not in TRANSFORM_REGISTRY and not plugin_that_offers(TRANSFORM_REGISTRY, name):
            # The registry's own suggestions leave out torchvision's names.
            hint = did_you_mean(name, [*TRANSFORM_REGISTRY.names(), *_torchvision_transforms()])
            cure = f"{hint} If it is yours, name its file in PLUGINS.".lstrip()
            raise UserError(f"{key}: There is no transform named {name!r}. {cure}")
        if not owner(look_up(TRANSFORM_REGISTRY, name, key)).startswith("torchvision."):
            transforms.append(build_component(TRANSFORM_REGISTRY, entry, key, **offered))
        elif name.lower() == "normalize":
            raise UserError(f"{key}: images are normalised for you. Set INPUT.MEAN and INPUT.STD.")
        else:
            try:
                transforms.append(
                    build_component(TRANSFORM_REGISTRY, entry, key, size=spec.image_size, **offered)
                )
            except TypeError as error:  # torchvision refuses some arguments with a TypeError.
                raise UserError(f"{key} ({name}): {error}") from error
    return transforms
