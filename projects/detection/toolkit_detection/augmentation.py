"""Resizing and `INPUT.AUGMENTATIONS`, applied to an image and all its targets together."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_area, clip_boxes_to_image
from torchvision.transforms import v2

from toolkit.config import CfgNode, build_component
from toolkit.data import TRANSFORM_REGISTRY, BatchMix, BatchTransform
from toolkit.utils import UserError

from . import masks
from .geometry import Objects, rescaled, select
from .keypoints import checked_order

_KEY = "INPUT.AUGMENTATIONS"
_RESIZERS = (
    v2.Resize,
    v2.RandomResize,
    v2.RandomShortestSize,
    v2.ScaleJitter,
    v2.RandomResizedCrop,
)


class Augmentations:
    """Resizes an image, then applies torchvision's v2 transforms or others that move no pixel.

    Args:
        cfg: the config, for `INPUT.AUGMENTATIONS`.
        flip_order: for each keypoint, the index of its counterpart in a mirror image.
    """

    def __init__(self, cfg: CfgNode, flip_order: Sequence[int] = ()) -> None:
        entries = enumerate(cfg.INPUT.AUGMENTATIONS)
        self._transforms = [_build(entry, f"{_KEY}.{n}", cfg) for n, entry in entries]
        self._resizer = None
        if self._transforms and isinstance(self._transforms[0], _RESIZERS):
            self._resizer = self._transforms.pop(0)
        self._flip_order, self._flips = flip_order, False
        for transform in _members(self._transforms):
            if isinstance(transform, v2.RandomHorizontalFlip | v2.RandomVerticalFlip):
                transform.register_forward_hook(self._swap_keypoints)
                self._flips = True

    def __call__(self, image: Tensor, target: Objects, size: Any) -> tuple[Tensor, Objects]:
        """Return the image (C, H, W) and the objects that remain in it, with masks (N, H, W).

        The image is first resized to `size`, unless the first transform chooses a size itself.
        Boxes are clipped to the image, and dropped if they are then under a pixel wide or high.
        """
        if self._resizer:
            size = image.shape[1:]
        box_areas = box_area(target["boxes"])
        if "area" in target:  # The share of its box that an object fills does not depend on scale.
            target = target | {"area": target["area"] / box_areas}
        target = rescaled(target, image.shape[1:], size)
        sample = self._resized(image, target, size)
        for transform in self._transforms:
            sample = _apply(transform, sample, image.dtype)
        sample["boxes"] = v2.functional.convert_bounding_box_format(sample["boxes"], None, "XYXY")
        sample = {key: value.as_subclass(Tensor) for key, value in sample.items()}
        pixels = sample.pop("image").expand(len(image), -1, -1)
        height, width = pixels.shape[1:]
        if "keypoints" in sample:
            points = sample.pop("keypoints")
            is_inside = ((points >= 0) & (points <= torch.tensor([width, height]))).all(2, True)
            target["keypoints"] = torch.cat([points, sample.pop("visibility") * is_inside], 2)
        remain = torch.isin(torch.arange(len(box_areas)), sample.pop("labels"))
        sample["boxes"], is_large = _clipped(sample["boxes"], (height, width))
        whole = {key: sample.pop(key) for key in list(sample) if _is_whole_image(target.get(key))}
        target = select(select(target, remain) | sample, is_large) | whole
        if "area" in target:
            target["area"] = target["area"].float() * box_area(target["boxes"])
        return pixels, target

    def _resized(self, image: Tensor, target: Objects, size: Any) -> dict[str, Any]:
        """Build the sample that the transforms take. Its `labels` are the target's row numbers."""
        resizer = self._resizer or v2.Resize(size)
        settings = resizer.make_params([image])

        def resize(value: Any) -> Any:
            return resizer.transform(value, settings)

        boxes, kept = _clipped(target["boxes"].float(), size)
        boxes = tv_tensors.BoundingBoxes(boxes[kept], format="XYXY", canvas_size=size)
        pixels, rows = resize(tv_tensors.Image(image)), kept.nonzero().flatten()
        sample = {"image": pixels, "boxes": resize(boxes), "labels": rows}
        for key, value in target.items():
            if _is_whole_image(value):
                sample[key] = resize(value)
            elif isinstance(value, tv_tensors.Mask):
                sample[key] = resize(tv_tensors.Mask(value[kept]))
        if "masks" in target:
            stack = torch.empty(len(rows), *pixels.shape[1:], dtype=torch.uint8)
            for resized, row in zip(stack, rows, strict=True):
                # Resized as an image, a mask escapes the half-pixel shift of the nearest neighbour.
                whole = tv_tensors.Image(masks.decode(target["masks"][row]) * 255)
                resized[:] = resize(whole)[0] > 127
            sample["masks"] = tv_tensors.Mask(stack)
        if "keypoints" in target:
            points, sample["visibility"] = target["keypoints"].float().split(2, 2)
            sample["keypoints"] = resize(tv_tensors.KeyPoints(points, canvas_size=size))
            if self._flips:
                checked_order(self._flip_order, points.shape[1])
        return sample

    def _swap_keypoints(self, flip: Any, inputs: Any, sample: dict[str, Any]) -> None:
        """Let left and right keypoints change places, if `flip` has mirrored the sample."""
        if "keypoints" in sample and sample["image"] is not inputs[0]["image"]:
            points, order = sample["keypoints"], list(self._flip_order)
            # Unlike its other transforms, torchvision's flips take points for indices of pixels.
            points[..., int(isinstance(flip, v2.RandomVerticalFlip))] += 1
            sample["keypoints"] = tv_tensors.wrap(points[:, order], like=points)
            sample["visibility"] = sample["visibility"][:, order]


def _is_whole_image(value: object) -> bool:
    """Whether a target is a map of the whole image, such as depth, and has no row for each box."""
    is_map = isinstance(value, tv_tensors.Mask) and value.ndim == 2
    return is_map or isinstance(value, tv_tensors.Image)


def _clipped(boxes: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    boxes = clip_boxes_to_image(boxes, size)
    return boxes, (boxes[:, 2:] - boxes[:, :2] >= 1).all(1)


def _apply(transform: Any, sample: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    name = f"{_KEY}: {type(transform).__name__}"
    if isinstance(transform, v2.Transform):
        try:
            sample = transform(sample)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} cannot take an image with its boxes: {error}") from error
    else:
        sample["image"] = tv_tensors.Image(transform(sample["image"].as_subclass(Tensor)))
    if getattr(sample["image"], "dtype", None) != dtype:
        raise UserError(
            f"{name} must leave the image a {str(dtype).removeprefix('torch.')} tensor. The model "
            "scales and normalises it, by INPUT.MEAN and INPUT.STD."
        )
    return sample


def _build(entry: CfgNode, key: str, cfg: CfgNode) -> Any:
    factory = TRANSFORM_REGISTRY.get(entry.NAME)
    if not (isinstance(factory, type) and issubclass(factory, BatchTransform | BatchMix)):
        try:
            transform = build_component(TRANSFORM_REGISTRY, entry, key, cfg=cfg, in_channels=3)
        except TypeError as error:  # torchvision refuses some arguments with TypeError.
            raise UserError(f"{key} ({entry.NAME}): {error}") from error
        is_v2 = all(isinstance(member, v2.Transform) for member in _members([transform]))
        moves_no_pixel = getattr(transform, "geometric", True) is False
        if is_v2 or (moves_no_pixel and not isinstance(transform, BatchTransform | BatchMix)):
            return transform
    raise UserError(
        f"{key}: {entry.NAME} does not move boxes. Use a class of torchvision.transforms.v2, "
        "such as RandomHorizontalFlip or RandomCrop. If it is yours and moves no pixel, give "
        "it the attribute `geometric = False`."
    )


def _members(transforms: Iterable[Any]) -> Iterator[Any]:
    """The transforms, and those inside any that is a container such as `RandomApply`."""
    for transform in transforms:
        yield transform
        yield from _members(getattr(transform, "transforms", ()))
