"""Resizing an image to the scale at which the model sees it, whole or as a training window."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data import ImageFile, ImageSpec
from toolkit.utils import Size, UserError

from .evaluators import IGNORE


class Whole(NamedTuple):
    """An image (1, C, H, W), not yet normalised, at its own size and at the model's scale."""

    image: Tensor
    scaled: Tensor
    size: Size


@dataclass(frozen=True)
class Scaling:
    """Resizes images by the factor `scale`, or if that is 0, to just cover the spec's size."""

    spec: ImageSpec
    scale: float
    num_classes: int

    def whole(self, source: Any) -> Whole:
        source = ImageFile(source) if isinstance(source, str | os.PathLike) else source
        image = self.spec.decode(source)[None]
        size = image.shape[2], image.shape[3]
        scaled = _times(size, self.scale) if self.scale else self.spec.covering(size)
        return Whole(self.spec.resize(image, size), self.spec.resize(image, scaled), size)

    def collate(self, items: list[Any]) -> tuple[Whole, Tensor]:
        """Prepare a batch of one `(image, mask)`, in a loader worker."""
        ((source, mask),) = items
        whole = self.whole(source)
        return whole, self.checked_mask(mask, whole.size)

    def checked_mask(self, mask: object, size: tuple[int, ...]) -> Tensor:
        """Check the mask of an image of `size`, and return it as (1, H, W) of uint8 or int64."""
        mask = mask if isinstance(mask, Tensor) else torch.from_numpy(np.array(mask))
        if mask.shape not in (size, (1, *size)) or mask.is_floating_point():
            raise UserError(
                f"A mask must hold class numbers at its image's size, {tuple(size)}, but one has "
                f"the shape {tuple(mask.shape)} and the type {mask.dtype}."
            )
        mask = mask if mask.dtype == torch.uint8 else mask.long()
        strange = mask[((mask < 0) | (mask >= self.num_classes)) & (mask != IGNORE)]
        if len(strange):
            raise UserError(
                f"A mask holds the value {int(strange[0])}, but the classes are numbered from 0 to "
                f"{self.num_classes - 1}, and unlabelled pixels are {IGNORE}."
            )
        return mask.as_subclass(Tensor).reshape(1, *size)


@dataclass
class RandomWindows(Dataset):
    """Cuts a random window from each image, sized to fill the model's input once it is scaled.

    The items hold decoded tensors. An image that is too small is padded with unlabelled pixels.
    """

    dataset: Any
    scaling: Scaling

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        source, mask = self.dataset[index]
        spec = self.scaling.spec
        image = spec.decode(source)
        mask = self.scaling.checked_mask(mask, image.shape[1:])
        window = _times(spec.image_size, 1 / (self.scaling.scale * spec.crop_fraction))
        padding: list[int] = []  # Negative padding cuts, and the last axis comes first.
        for length, side in zip(image.shape[1:], window, strict=True):
            # The window is centred on a random pixel and moved inside, so edges are trained on too.
            start = max(min(int(torch.randint(length, ())) - side // 2, length - side), 0)
            padding = [-start, start + side - length, *padding]
        return F.pad(image, padding), F.pad(mask, padding, value=IGNORE)


def _times(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)
