"""What a model's input looks like, and how any image is brought to that form."""

import copy
import dataclasses
import functools
import itertools
import logging
import math
import os
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.utils import UserError, seeding

from . import ops
from .datasets.base import ResidentImages, is_plain, read_item, split_item
from .decoding import ImageFile, to_tensor
from .ops import Size

logger = logging.getLogger(__name__)

MAX_SIDE = 8192

_MEASURED_IMAGES = 256
_THUMBNAIL = 64


@dataclass(frozen=True)
class ImageSpec:
    """The preprocessing of evaluation and prediction, which training's augmentation builds on.

    An image is scaled, keeping its shape, until it covers `image_size` / `crop_fraction`. Its
    centre of `image_size` (H, W) is cut out, brought to `in_channels`, and normalised with `mean`
    and `std`. These are on the scale of 0 to 1, and one value serves all channels.
    """

    image_size: Size
    in_channels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        put = functools.partial(object.__setattr__, self)
        put("image_size", tuple(int(side) for side in self.image_size))
        if len(self.image_size) != 2 or not all(0 < side <= MAX_SIDE for side in self.image_size):
            raise UserError(
                f"INPUT.SIZE must be one side or [height, width], each from 1 to {MAX_SIDE}; "
                f"got {list(self.image_size)}."
            )
        for name in "mean", "std":
            values = tuple(float(value) for value in np.ravel(getattr(self, name)))
            if len(values) not in (1, self.in_channels):
                raise UserError(
                    f"INPUT.{name.upper()} has {len(values)} values for images with "
                    f"{self.in_channels} channels. Give one, or one for each channel."
                )
            put(name, values * (self.in_channels // len(values)))
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise UserError(
                f"INPUT.MEAN must be finite and INPUT.STD positive; got {self.mean} and {self.std}."
            )
        if not 0.1 <= self.crop_fraction <= 1:
            raise UserError(f"INPUT.CROP_FRACTION must be from 0.1 to 1, not {self.crop_fraction}.")
        if self.interpolation not in ops.INTERPOLATIONS:
            raise UserError(
                f"INPUT.INTERPOLATION must be one of {', '.join(ops.INTERPOLATIONS)}, "
                f"not {self.interpolation!r}."
            )

    def to_info(self) -> dict[str, Any]:
        """The fields as plain values, for a task's `info`."""
        fields = dataclasses.asdict(self).items()
        return {key: list(value) if isinstance(value, tuple) else value for key, value in fields}

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> Self:
        return cls(**{key: info[key] for key in _FIELDS if key in info})

    def preprocess(self, image: Any) -> Tensor:
        """One path, PIL image or C×H×W tensor as the model takes it: C×H×W, normalised."""
        if isinstance(image, str | os.PathLike):
            image = ImageFile(image)
        return self.normalize(self.fit_one(image))[0]

    def fit_one(self, image: Any) -> Tensor:
        """`fit` for one image of any type that a dataset may hold. Returns a batch of one."""
        if not isinstance(image, ImageFile):
            return self.fit(to_tensor(image)[None])
        height, _ = ops.cover_size(image.size, self.image_size, self.crop_fraction)
        # Keeping twice the pixels needed leaves the result within rounding of a full decode.
        return self.fit(image.to_tensor(shrink=image.size[0] / height / 2)[None])

    def fit(self, images: Tensor) -> Tensor:
        """Images (N, C, H, W) at this size and channel count, not yet normalised."""
        images = ops.trim_strip(images, self.image_size)
        images = ops.resize(images, self._cover(images), self.interpolation)
        return ops.to_channels(ops.center_crop(images, self.image_size), self.in_channels)

    def fit_masks(self, masks: Tensor) -> Tensor:
        """Masks (N, H, W), moved as `fit` moves their images."""
        masks = ops.trim_strip(masks, self.image_size)
        return ops.center_crop(ops.resize_masks(masks, self._cover(masks)), self.image_size)

    def _cover(self, images: Tensor) -> Size:
        return ops.cover_size(ops.size_of(images), self.image_size, self.crop_fraction)

    def normalize(self, images: Tensor) -> Tensor:
        """A new, channels-last float batch from uint8 images, or from floats of 0 to 1."""
        n, c, h, w = images.shape
        white = 1 if images.is_floating_point() else 255
        scale, shift = _row_coefficients(self.mean, self.std, white, w, images.device)
        # Whole rows vectorise; broadcasting over three interleaved channels does not.
        rows = images.permute(0, 2, 3, 1).reshape(n, h, w * c).to(torch.float32, copy=True)
        return rows.mul_(scale).add_(shift).view(n, h, w, c).permute(0, 3, 1, 2)

    def to_uint8(self, images: Tensor) -> Tensor:
        """Undo `normalize`, for display."""
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return ((images * std + mean) * 255).round().clamp(0, 255).to(torch.uint8)


_FIELDS = [field.name for field in dataclasses.fields(ImageSpec)]


@functools.lru_cache(maxsize=16)
def _row_coefficients(
    mean: tuple[float, ...], std: tuple[float, ...], white: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    scale = [1 / (white * deviation) for deviation in std] * width
    shift = [-centre / deviation for centre, deviation in zip(mean, std, strict=True)] * width
    return torch.tensor(scale, device=device), torch.tensor(shift, device=device)


def describe_images(
    cfg: CfgNode, dataset: Any, preferred: Mapping[str, Any] | None = None
) -> ImageSpec:
    """The `ImageSpec` for training on `dataset`.

    Each field comes from the first of these that has it: the `INPUT` keys; `preferred`, such as
    what a pretrained model was trained with; the dataset's `preprocessing` dict, `mean` and `std`;
    a measurement on up to 256 evenly spaced images.
    """
    declared = {name: getattr(dataset, name, None) for name in ("mean", "std")}
    configured = configured_fields(cfg)
    fields: dict[str, Any] = {}
    for layer in declared, getattr(dataset, "preprocessing", {}), preferred or {}, configured:
        fields.update({key: layer[key] for key in _FIELDS if layer.get(key) is not None})
    if {"image_size", "in_channels", "mean", "std"} - set(fields):
        fields = _with_measurements(fields, dataset, cfg.INPUT.MAX_AUTO_SIZE)
    for name in {"mean", "std"} - set(configured):
        if fields["in_channels"] == 1:  # colour statistics, applied to images turned grey
            fields[name] = [float(np.mean(np.asarray(fields[name], dtype=float)))]
    return ImageSpec(**fields)


def configured_fields(cfg: CfgNode) -> dict[str, Any]:
    """The fields of `ImageSpec` that the `INPUT` keys set."""
    keys = cfg.INPUT
    fields = {
        "image_size": tuple(keys.SIZE) * 2 if len(keys.SIZE) == 1 else tuple(keys.SIZE),
        "in_channels": keys.CHANNELS,
        "mean": keys.MEAN,
        "std": keys.STD,
        "crop_fraction": keys.CROP_FRACTION,
        "interpolation": keys.INTERPOLATION,
    }
    return {key: value for key, value in fields.items() if value and value != "auto"}


def _with_measurements(fields: dict[str, Any], dataset: Any, max_side: int) -> dict[str, Any]:
    with seeding.isolated_rng(0):
        glances = [_glance(image) for image, _ in _some_items(dataset)]
    if not glances:
        raise UserError("DATASETS.TRAIN has no images.")
    sizes, pixels, on_disk = zip(*glances, strict=True)
    measured: dict[str, Any] = {"in_channels": max(image.shape[1] for image in pixels)}
    if "image_size" not in fields:
        keeps_size = is_plain(dataset, ResidentImages) or (
            len(set(sizes)) == 1 and not any(on_disk)
        )
        measured["image_size"] = sizes[0] if keeps_size else _typical_size(sizes, max_side)
    channels = fields.get("in_channels", measured["in_channels"])
    values = torch.cat([ops.to_channels(image, channels)[0].flatten(1) for image in pixels], dim=1)
    # NumPy's sums, unlike torch's, do not depend on the number of threads.
    mean, std = (f(values.double().numpy(), axis=1).round(4) for f in (np.mean, np.std))
    measured.update(mean=mean, std=np.where(std < 1e-3, 1.0, std))
    return measured | fields


def _some_items(dataset: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(dataset, IterableDataset):  # a copy, because a stream may remember its position
        return map(split_item, itertools.islice(copy.deepcopy(dataset), _MEASURED_IMAGES))
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), _MEASURED_IMAGES)).round()
    return (read_item(dataset, int(index)) for index in indices)


def _glance(image: Any) -> tuple[Size, Tensor, bool]:
    """An image's size, a sample of its pixels as floats, and whether it is a file."""
    if isinstance(image, ImageFile):
        size, pixels = image.size, image.to_tensor(shrink=min(image.size) / _THUMBNAIL)
    else:
        pixels = to_tensor(image).cpu()
        size = ops.size_of(pixels)
    down, across = (-(-side // _THUMBNAIL) for side in ops.size_of(pixels))
    pixels = pixels[None, :, ::down, ::across]
    return size, pixels / (1 if pixels.is_floating_point() else 255), isinstance(image, ImageFile)


def _typical_size(sizes: tuple[Size, ...], max_side: int) -> Size:
    """The common size, or for mixed sizes a square of the median shorter side; scaled to fit."""
    side = statistics.median_low(min(size) for size in sizes)
    height, width = sizes[0] if len(set(sizes)) == 1 else (side, side)
    factor = min(1.0, max_side / max(height, width))
    size = max(1, round(height * factor)), max(1, round(width * factor))
    if {size} != set(sizes):
        logger.info("Images are resized to %d×%d. INPUT.SIZE sets another size.", *size)
    return size
