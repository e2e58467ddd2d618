"""`INPUT.AUGMENTATIONS`, applied to an image and its boxes together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from toolkit.config import CfgNode, build_component
from toolkit.data import TRANSFORM_REGISTRY, BatchMix, BatchTransform
from toolkit.utils import UserError

_KEY = "INPUT.AUGMENTATIONS"
_RESIZERS = (
    v2.Resize,
    v2.RandomResize,
    v2.RandomShortestSize,
    v2.ScaleJitter,
    v2.RandomResizedCrop,
)


class Augmentations:
    """The configured transforms: torchvision's v2 ones, or callables with `geometric = False`.

    Attributes:
        sets_size: whether the first transform resizes the image. If it does, the caller should pass
            the image without scaling it first.
    """

    def __init__(self, cfg: CfgNode) -> None:
        entries = enumerate(cfg.INPUT.AUGMENTATIONS)
        self._named = [(entry.NAME, _build(entry, f"{_KEY}.{n}", cfg)) for n, entry in entries]
        self.sets_size = bool(self._named) and isinstance(self._named[0][1], _RESIZERS)

    def __call__(self, image: Tensor, boxes: Tensor, labels: Tensor) -> Sequence[Tensor]:
        """Takes and returns uint8 pixels (3, H, W), corners (N, 4) and labels (N,)."""
        sample: dict[str, Any] = {
            "image": tv_tensors.Image(image),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=image.shape[1:]),
            "labels": labels,
        }
        for name, transform in self._named:
            if isinstance(transform, v2.Transform):
                try:
                    sample = transform(sample)
                except (TypeError, ValueError) as error:
                    raise UserError(
                        f"{_KEY}: {name} cannot take an image with its boxes: {error}"
                    ) from error
            else:
                sample["image"] = tv_tensors.Image(transform(sample["image"].as_subclass(Tensor)))
            if getattr(sample["image"], "dtype", None) != torch.uint8:
                raise UserError(
                    f"{_KEY}: {name} must leave the image a uint8 tensor. The model scales and "
                    "normalises it, by INPUT.MEAN and INPUT.STD."
                )
        corners = v2.functional.convert_bounding_box_format(sample["boxes"], new_format="XYXY")
        pixels = sample["image"].as_subclass(Tensor).expand(3, -1, -1)
        return pixels, corners.as_subclass(Tensor), sample["labels"]


def _build(entry: CfgNode, key: str, cfg: CfgNode) -> Any:
    transform = None
    if not _is_for_batches(TRANSFORM_REGISTRY.get(entry.NAME)):
        try:
            transform = build_component(TRANSFORM_REGISTRY, entry, key, cfg=cfg, in_channels=3)
        except TypeError as error:  # torchvision refuses some arguments with TypeError
            raise UserError(f"{key} ({entry.NAME}): {error}") from error
    if _is_for_batches(type(transform)) or not _keeps_boxes_right(transform):
        raise UserError(
            f"{key}: {entry.NAME} does not move boxes. Use a class of torchvision.transforms.v2, "
            "such as RandomHorizontalFlip or RandomCrop. If it is yours and moves no pixel, give "
            "it the attribute `geometric = False`."
        )
    return transform


def _is_for_batches(factory: Any) -> bool:
    return isinstance(factory, type) and issubclass(factory, BatchTransform | BatchMix)


def _keeps_boxes_right(transform: Any) -> bool:
    return _is_v2(transform) or getattr(transform, "geometric", True) is False


def _is_v2(transform: Any) -> bool:
    """Whether `transform` is a v2 transform and, if it is a container, so are all its members."""
    members = getattr(transform, "transforms", ())
    return isinstance(transform, v2.Transform) and all(map(_is_v2, members))
