"""Resizing and `INPUT.AUGMENTATIONS`, applied to an image and all its targets together."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.ops import box_area, clip_boxes_to_image
from torchvision.transforms import v2

from toolkit.config import CfgNode, build_component
from toolkit.data import TRANSFORM_REGISTRY, BatchMix, BatchTransform
from toolkit.utils import UserError

from . import masks
from .geometry import Objects, rescaled, select
from .keypoints import swapped

_KEY = "INPUT.AUGMENTATIONS"
_RESIZERS = v2.Resize, v2.RandomResize, v2.RandomShortestSize, v2.ScaleJitter, v2.RandomResizedCrop


class Augmentations:
    """Resizes an image, then applies torchvision's v2 transforms or others that move no pixel.

    Args:
        cfg: the config, for `INPUT.AUGMENTATIONS`.
        flip_order: for each keypoint, the index of its counterpart in a mirror image.
    """

    def __init__(self, cfg: CfgNode, flip_order: Sequence[int]) -> None:
        self._transforms = [
            _build(entry, f"{_KEY}.{n}", cfg) for n, entry in enumerate(cfg.INPUT.AUGMENTATIONS)
        ]
        self._resizer = None
        self._flip_order = flip_order
        if self._transforms and isinstance(self._transforms[0], _RESIZERS):
            self._resizer = self._transforms.pop(0)
        for transform in _members(self._transforms):
            if isinstance(transform, v2.RandomHorizontalFlip | v2.RandomVerticalFlip):
                transform.register_forward_hook(self._swap_keypoints)

    def __call__(
        self, image: Tensor, target: Objects, size: Sequence[int]
    ) -> tuple[Tensor, Objects]:
        """Return the image (C, H, W) and the objects that remain in it, with masks (N, H, W).

        The image is first resized to `size`, unless the first transform chooses a size itself.
        Boxes are clipped to the image, and dropped if they are then under a pixel wide or high.
        """
        if self._resizer:
            size = image.shape[1:]
        if "area" in target:  # The share of its box that an object fills does not depend on scale.
            target["area"] = (target["area"] / box_area(target["boxes"])).float()
        target = _inside(rescaled(target, image.shape[1:], size), size)
        sample = _resized(image, target, size, self._resizer or v2.Resize(size))
        # A transform that drops boxes drops their `labels` too, which so tell the rows that remain.
        rows = sample["labels"] = torch.arange(len(target["boxes"]))
        for transform in self._transforms:
            sample = _apply(transform, sample, image.dtype)
        pixels = sample.pop("image").expand(len(image), -1, -1)
        height, width = pixels.shape[1:]
        if "keypoints" in sample:
            points = sample.pop("keypoints")
            is_inside = (points >= 0) & (points <= torch.tensor([width, height]))
            visibility = sample.pop("visibility") * is_inside.all(2, True)
            target["keypoints"] = torch.cat([points, visibility], 2)
        sample["boxes"] = v2.functional.convert_bounding_box_format(sample["boxes"], None, "XYXY")
        target = select(target, torch.isin(rows, sample.pop("labels")))
        target = _inside(target | sample, (height, width))
        if "area" in target:
            target["area"] *= box_area(target["boxes"])
        return pixels, target

    def _swap_keypoints(self, flip: nn.Module, inputs: Sequence[Objects], sample: Objects) -> None:
        """Let left and right keypoints change places, if `flip` has mirrored the sample."""
        if "keypoints" not in sample:
            return
        points = swapped(sample["keypoints"], self._flip_order)
        if sample["image"] is not inputs[0]["image"]:
            # Unlike its other transforms, torchvision's flips take points for indices of pixels.
            points[..., int(isinstance(flip, v2.RandomVerticalFlip))] += 1
            sample["keypoints"] = tv_tensors.wrap(points, like=sample["keypoints"])
            sample["visibility"] = swapped(sample["visibility"], self._flip_order)


def _inside(target: Objects, size: Sequence[int]) -> Objects:
    boxes = clip_boxes_to_image(target["boxes"].float(), size)
    return select(target | {"boxes": boxes}, (boxes[:, 2:] - boxes[:, :2] >= 1).all(1))


def _resized(image: Tensor, target: Objects, size: Sequence[int], resizer: v2.Transform) -> Objects:
    """Resize the image and the targets that move with it, whose coordinates refer to `size`."""
    settings = resizer.make_params([image])
    kinds = tv_tensors.Image | tv_tensors.Mask
    sample = {
        "image": tv_tensors.Image(image),
        "boxes": tv_tensors.BoundingBoxes(target["boxes"], format="XYXY", canvas_size=size),
        **{key: value for key, value in target.items() if isinstance(value, kinds)},
    }
    sample = {key: resizer.transform(value, settings) for key, value in sample.items()}
    if "keypoints" in target:
        points, sample["visibility"] = target["keypoints"].float().split(2, 2)
        points = tv_tensors.KeyPoints(points, canvas_size=size)
        sample["keypoints"] = resizer.transform(points, settings)
    if "masks" in target:
        stack = image.new_empty(len(target["masks"]), *sample["image"].shape[1:], dtype=torch.uint8)
        for row, mask in enumerate(target["masks"]):
            # Resized as an image, a mask escapes the half-pixel shift of the nearest neighbour.
            stack[row] = resizer.transform(masks.decode(mask)[None] * 255, settings) > 127
        sample["masks"] = tv_tensors.Mask(stack)
    return sample


def _apply(transform: nn.Module, sample: Objects, dtype: torch.dtype) -> Objects:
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


def _build(entry: CfgNode, key: str, cfg: CfgNode) -> nn.Module:
    factory = TRANSFORM_REGISTRY.get(entry.NAME)
    for_batches = BatchTransform | BatchMix
    if not (isinstance(factory, type) and issubclass(factory, for_batches)):
        try:
            transform = build_component(TRANSFORM_REGISTRY, entry, key, cfg=cfg, in_channels=3)
        except TypeError as error:  # torchvision refuses some arguments with TypeError.
            raise UserError(f"{key} ({entry.NAME}): {error}") from error
        is_v2 = all(isinstance(member, v2.Transform) for member in _members([transform]))
        if is_v2 or not (
            getattr(transform, "geometric", True) or isinstance(transform, for_batches)
        ):
            return transform
    raise UserError(
        f"{key}: {entry.NAME} does not move boxes. Use a class of torchvision.transforms.v2, "
        "such as RandomHorizontalFlip or RandomCrop. If it is yours and moves no pixel, give "
        "it the attribute `geometric = False`."
    )


def _members(transforms: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The transforms, and those inside any that is a container such as `RandomApply`."""
    for transform in transforms:
        yield transform
        yield from _members(getattr(transform, "transforms", ()))
