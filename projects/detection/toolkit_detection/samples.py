"""From a dataset's items to the samples that a detector trains on, or is scored on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional

from toolkit.data import ImageSpec
from toolkit.utils import UserError

from . import masks
from .augmentation import Augmentations
from .geometry import Objects

Sample = tuple[Tensor, Objects]
Batch = tuple[list[Tensor], list[Objects]]

ITEMS = "Its items must be (image, {'boxes': ..., 'labels': ...}), as those of coco_json are."


_TYPES = {
    "boxes": torch.float64,
    "area": torch.float64,
    "keypoints": torch.float64,
    "labels": torch.int64,
    "iscrowd": torch.bool,
    "difficult": torch.bool,
}


def read_pixels(image: Any, spec: ImageSpec) -> Tensor:
    """An image (C, H, W) with the model's channels: uint8, or floats from 0 to 1 if deeper."""
    pixels = spec.decode(image)
    _, height, width = pixels.shape
    return spec.resize(pixels[None], (height, width))[0]


def size_within(pixels: Tensor, limits: Sequence[int]) -> list[int]:
    """The largest (H, W) of an image's shape whose shorter and longer side are within `limits`."""
    sides = pixels.shape[1:]
    factor = min(limits[0] / min(sides), limits[1] / max(sides))
    return [round(side * factor) or 1 for side in sides]


def scaled(pixels: Tensor, limits: Sequence[int]) -> Tensor:
    return functional.resize(pixels, size_within(pixels, limits))


def with_tensors(objects: Objects) -> Objects:
    return {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in objects.items()}


def with_arrays(objects: Objects) -> Objects:
    """Convert tensors to arrays, which stay off the device and are quick to send between ranks."""
    return {k: v.numpy(force=True) if isinstance(v, Tensor) else v for k, v in objects.items()}


@dataclass
class _Samples(Dataset[Sample]):
    """Reads a dataset's items as tensors, with masks as RLE.

    Attributes:
        limits: the limits on the shorter and the longer side, for each size that is wanted.
        key: the dataset's name in messages.
    """

    dataset: Any
    spec: ImageSpec
    num_classes: int
    limits: Sequence[Sequence[int]]
    key: str

    def __len__(self) -> int:
        return len(self.dataset)

    @staticmethod
    def collate(samples: list[Sample]) -> Batch:
        return [image for image, _ in samples], [target for _, target in samples]

    def read(self, index: int, unused: Collection[str] = ()) -> Sample:
        match self.dataset[index]:
            case image, {"boxes": _, "labels": _} as given:
                pixels = read_pixels(image, self.spec)
            case _:
                raise UserError(f"{self.key} has no boxes. {ITEMS}")
        target = {"image_id": index, "path": f"item {index}"}
        target |= with_tensors({key: given[key] for key in given if key not in unused})
        try:
            return pixels, self._standard(target, list(pixels.shape[1:]))
        except ValueError as error:
            raise UserError(f"{self.key}, {target['path']}: {error}.") from None

    def _standard(self, target: Objects, size: list[int]) -> Objects:
        """Give the known entries of a target their standard types, and check that they agree."""
        if isinstance(target["boxes"], tv_tensors.BoundingBoxes):
            target["boxes"] = functional.convert_bounding_box_format(target["boxes"], None, "XYXY")
        known: Objects = {
            key: torch.as_tensor(target[key], dtype=dtype).as_subclass(Tensor)
            for key, dtype in _TYPES.items()
            if key in target
        }
        known["boxes"] = known["boxes"].reshape(-1, 4)
        count = len(known["boxes"])
        labels = known["labels"]
        if (labels != labels.clamp(0, self.num_classes - 1)).any():
            raise ValueError("each label must be an index into `classes`, from 0")
        for flag in "iscrowd", "difficult":
            known.setdefault(flag, torch.zeros(count, dtype=torch.bool))
        if "keypoints" in known:
            points = known["keypoints"]
            if points.shape[2:] not in [(2,), (3,)]:
                raise ValueError("keypoints must have the shape (N, K, 3): x, y and visibility")
            known["keypoints"] = nn.functional.pad(points, (0, 3 - points.shape[2]), value=2)
        if "masks" in target:
            known["masks"] = [masks.encode(mask, size) for mask in target["masks"]]
            if any(mask["size"] != size for mask in known["masks"]):
                raise ValueError(f"each mask must have the image's height and width, {size}")
        for key, value in known.items():
            if len(value) != count:
                raise ValueError(f"it has {count} boxes, but {len(value)} `{key}`")
        return target | known


@dataclass
class TrainingSamples(_Samples):
    """Scaled and augmented images, with the objects that remain in them and without crowds.

    Attributes:
        learned: which of `masks` and `keypoints` the model needs, or None to pass on all there is.
    """

    augment: Augmentations
    learned: Collection[str] | None = None

    def __getitem__(self, index: int) -> Sample:
        unused = () if self.learned is None else {"masks", "keypoints"} - set(self.learned)
        pixels, target = self.read(index, unused)
        for key in self.learned or ():
            if key not in target:
                raise UserError(f"MODEL learns {key}, but item {index} of {self.key} has none.")
        # A crowd loses its box, so that it is dropped as any box without an area is.
        target["boxes"] = target["boxes"] * ~target["iscrowd"][:, None]
        return self.augment(pixels, target, size_within(pixels, self.limits[0]))


class EvaluationSamples(_Samples):
    """Scaled images, with annotations in the coordinates of the original `size` (H, W).

    If there are several `limits`, the image at the further sizes is in the target's `views`. With
    its `index` and `spec`, an evaluator can read the image again.
    """

    def __getitem__(self, index: int) -> Sample:
        pixels, target = self.read(index)
        first, *views = (scaled(pixels, limits) for limits in self.limits)
        target.update(size=tuple(pixels.shape[1:]), index=index, views=views, spec=self.spec)
        return first, with_arrays(target)
