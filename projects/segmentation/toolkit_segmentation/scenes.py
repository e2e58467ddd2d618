"""Scenes composed from Fashion-MNIST garments, with exact masks."""

import numpy as np
import torch

from toolkit.config import Count
from toolkit.data import DATASET_REGISTRY, ResidentImages

from .evaluators import IGNORE

# Grey levels. Pixels between the two form a garment's uncertain rim, which the masks ignore.
_GARMENT_FROM = 32
_BACKGROUND_BELOW = 8


@DATASET_REGISTRY.register()
def garment_scenes(source: ResidentImages, count: Count = 1000, size: int = 48) -> ResidentImages:
    """Composes scenes of two or three garments, which may overlap, on a noisy background.

    The same arguments always give the same scenes.

    Args:
        source: a dataset of grey images on black, such as `fashion_mnist_train`.
        count: the number of scenes.
        size: the height and width of a scene, in pixels.

    Returns:
        Grey images (`count`, 1, `size`, `size`) with masks (`count`, `size`, `size`). Class 0 is
        the background, the classes of `source` follow, and the faint rim of each garment is 255.

    Raises:
        ValueError: if `source` is not a `ResidentImages` with one channel, or `size` is smaller
            than a garment.
    """
    if not isinstance(source, ResidentImages) or source.images.shape[1] != 1:
        raise ValueError("source must hold grey images on black, as fashion_mnist_train does")
    height, width = source.images.shape[2:]
    if size < max(height, width):
        raise ValueError(f"size must be at least {max(height, width)}")
    rng = np.random.default_rng(0)
    images = rng.integers(0, 48, (count, size, size), np.uint8)
    masks = np.zeros_like(images)
    garments = source.images[:, 0].numpy()
    for image, mask in zip(images, masks, strict=True):
        for index in rng.integers(len(garments), size=rng.integers(2, 4)):
            top, left = rng.integers([size - height + 1, size - width + 1])
            place = np.s_[top : top + height, left : left + width]
            garment = garments[index]
            shown = garment >= _BACKGROUND_BELOW
            image[place][shown] = garment[shown]
            mask[place][shown] = IGNORE
            mask[place][garment >= _GARMENT_FROM] = int(source.targets[index]) + 1
    classes = ["background", *source.classes]
    return ResidentImages(torch.from_numpy(images)[:, None], torch.from_numpy(masks), classes)
