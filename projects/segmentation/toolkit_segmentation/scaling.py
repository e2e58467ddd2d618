"""Resizing an image to the scale at which the model sees it, whole or as a training window."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data import ImageSpec
from toolkit.utils import UserError

from .evaluators import IGNORE
from .windows import Size


class Whole(NamedTuple):
    """An image (C, H, W), not yet normalised, at its own size and at the model's scale."""

    image: Tensor
    scaled: Tensor


@dataclass(frozen=True)
class Scaling:
    """Resizes images by the factor `scale`, or if that is 0, to just cover the spec's size."""

    spec: ImageSpec
    scale: float
    num_classes: int

    def whole(self, source: Any) -> Whole:
        image = self.spec.decode(source)[None]
        size = image.shape[2], image.shape[3]
        scaled = _times(size, self.scale) if self.scale else self.spec.covering(size)
        return Whole(self.spec.resize(image, size)[0], self.spec.resize(image, scaled)[0])

    def __call__(self, items: list[Any]) -> tuple[Whole, Tensor]:
        """Collates a batch of one `(image, mask)`, in a loader worker."""
        ((source, mask),) = items
        whole = self.whole(source)
        return whole, self.checked_mask(mask, whole.image)

    def checked_mask(self, mask: Any, image: Tensor) -> Tensor:
        """Validate `mask` against `image`, and return it as (H, W): uint8, or int64 if needed."""
        mask = mask if isinstance(mask, Tensor) else torch.from_numpy(np.array(mask))
        if mask.shape not in (image.shape[1:], (1, *image.shape[1:])) or mask.is_floating_point():
            raise UserError(
                f"A mask must hold class numbers at its image's size, {tuple(image.shape[1:])}, "
                f"but one has the shape {tuple(mask.shape)} and the type {mask.dtype}."
            )
        mask = mask if mask.dtype == torch.uint8 else mask.long()
        strange = mask[((mask < 0) | (mask >= self.num_classes)) & (mask != IGNORE)]
        if len(strange):
            raise UserError(
                f"A mask holds the value {int(strange[0])}, but the classes are numbered from 0 to "
                f"{self.num_classes - 1}, and unlabelled pixels are {IGNORE}."
            )
        kind = torch.uint8 if self.num_classes <= IGNORE else torch.int64
        return mask.as_subclass(Tensor).reshape(image.shape[1:]).to(kind)


class RandomWindows(Dataset):
    """Cuts a random window from each image, sized to fill the model's input once it is scaled.

    The items hold decoded tensors. An image that is too small is padded with unlabelled pixels.
    """

    def __init__(self, dataset: Any, scaling: Scaling) -> None:
        self.dataset, self.scaling = dataset, scaling

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        source, mask = self.dataset[index]
        spec = self.scaling.spec
        image = spec.decode(source)
        mask = self.scaling.checked_mask(mask, image)
        height, width = _times(spec.image_size, 1 / (self.scaling.scale * spec.crop_fraction))
        top, left = _random_start(mask.shape[0], height), _random_start(mask.shape[1], width)
        image, mask = (each[..., top : top + height, left : left + width] for each in (image, mask))
        padding = 0, width - mask.shape[1], 0, height - mask.shape[0]
        return F.pad(image, padding), F.pad(mask, padding, value=IGNORE)


def _random_start(length: int, side: int) -> int:
    """Centre a window on a random pixel and move it inside, so that edges are trained on too."""
    start = int(torch.randint(length, ())) - side // 2
    return max(min(start, length - side), 0)


def _times(size: Size, factor: float) -> Size:
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)
