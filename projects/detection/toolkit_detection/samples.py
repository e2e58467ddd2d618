"""From a dataset's items to the samples that a detector trains on, or is scored on."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import functional

from toolkit.utils import UserError

from .augmentation import Augmentations
from .data.classes import ITEMS, label_map

Target = dict[str, Any]
Batch = tuple[list[Tensor], list[Target]]


def to_pixels(image: Image.Image | Tensor) -> Tensor:
    """A PIL image or a C×H×W uint8 tensor as RGB pixels (3, H, W)."""
    if isinstance(image, Image.Image):
        return functional.pil_to_tensor(image if image.mode == "RGB" else image.convert("RGB"))
    if getattr(image, "dtype", None) != torch.uint8 or image.shape[:-2] not in [(1,), (3,)]:
        raise UserError("An image must be a PIL image, or a uint8 tensor of 1 or 3 channels.")
    return image.as_subclass(Tensor).expand(3, -1, -1)


def scaled(pixels: Tensor, limits: Sequence[int]) -> Tensor:
    """Resize an image, keeping its aspect ratio, to the largest size within `limits`.

    `limits` holds the longest allowed lengths of the shorter and of the longer side.
    """
    sides = pixels.shape[1:]
    factor = min(limits[0] / min(sides), limits[1] / max(sides))
    resized: Tensor = functional.resize(pixels, [max(round(side * factor), 1) for side in sides])
    return resized


def rescale(boxes: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Scale corners (N, 4) from an image of size `old` to one of size `new`, both (H, W)."""
    return boxes * boxes.new_tensor([new[1] / old[1], new[0] / old[0]] * 2)


class _Samples(Dataset[tuple[Tensor, Target]]):
    """Reads a dataset's items as tensors, with labels renumbered to the model's `classes`."""

    def __init__(
        self, dataset: Any, classes: Sequence[str], limits: Sequence[int], key: str
    ) -> None:
        self.dataset, self.limits, self.key = dataset, limits, key
        self._labels = label_map(dataset, classes, key)

    def __len__(self) -> int:
        return len(self.dataset)

    @staticmethod
    def collate(samples: list[tuple[Tensor, Target]]) -> Batch:
        return [image for image, _ in samples], [target for _, target in samples]

    def read(self, index: int) -> tuple[Tensor, Target]:
        item = self.dataset[index]
        given = item[1] if isinstance(item, tuple | list) and len(item) == 2 else None
        if not (isinstance(given, Mapping) and {"boxes", "labels"} <= given.keys()):
            raise UserError(f"{self.key} has no boxes. {ITEMS}")
        boxes = given["boxes"]
        if hasattr(boxes, "format"):  # torchvision's BoundingBoxes
            boxes = functional.convert_bounding_box_format(boxes, new_format="XYXY")
        boxes = torch.as_tensor(boxes).as_subclass(Tensor).double().reshape(-1, 4)
        labels = torch.as_tensor(given["labels"], dtype=torch.int64)
        if len(labels) != len(boxes) or ((labels < 0) | (labels >= len(self._labels))).any():
            raise UserError(
                f"{self.key}: item {index} has {len(boxes)} boxes and the labels "
                f"{labels.tolist()}. Each box needs one label: an index into `classes`, from 0."
            )
        target = {"image_id": index, **given, "boxes": boxes, "labels": self._labels[labels]}
        for flag in "iscrowd", "difficult":
            target[flag] = torch.as_tensor(given.get(flag, [0] * len(boxes))).bool()
        return to_pixels(item[0]), target


class TrainingSamples(_Samples):
    """Scaled and augmented images, with the `boxes` and `labels` that remain in them.

    Crowd regions are dropped. Boxes are clipped to the image, and dropped if they are then less
    than one pixel wide or high.
    """

    def __init__(
        self, dataset: Any, classes: Sequence[str], limits: Sequence[int], augment: Augmentations
    ) -> None:
        super().__init__(dataset, classes, limits, "DATASETS.TRAIN")
        self.augment = augment

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        whole, target = self.read(index)
        single = ~target["iscrowd"]
        pixels = whole if self.augment.sets_size else scaled(whole, self.limits)
        boxes = rescale(target["boxes"][single], whole.shape[1:], pixels.shape[1:]).float()
        boxes, labels = _inside(pixels, boxes, target["labels"][single])
        pixels, boxes, labels = self.augment(pixels, boxes, labels)
        boxes, labels = _inside(pixels, boxes, labels)
        return pixels, {"boxes": boxes, "labels": labels}


def _inside(pixels: Tensor, boxes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    height, width = pixels.shape[1:]
    boxes = boxes.clamp(0).minimum(boxes.new_tensor([width, height] * 2))
    kept = (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)
    return boxes[kept], labels[kept]


class EvaluationSamples(_Samples):
    """Scaled images, with annotations in the coordinates of the original `size` (H, W).

    The annotations are plain lists, so that they are not moved to the device and keep their
    precision.
    """

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        whole, target = self.read(index)
        plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in target.items()}
        return scaled(whole, self.limits), plain | {"size": tuple(whole.shape[1:]), "index": index}
