"""The form of a model's input images, and the preprocessing that converts any image to it."""

import dataclasses
import math
import os
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.utils import Info, Range, Settings, Size, StrPath, UserError

from . import ops
from .decoding import DIM_16_BITS, ImageFile, ImageLike, to_stored, to_tensor
from .stored import Stored

MAX_SIDE = 8192

#: The `sample_type` of training data that mixes 8-bit images with images of more bits.
MIXED = "mixed"

# float32 has 24 bits. Beside a value this many times their spread away, the others keep only 8.
MAX_SPREADS = 2**16
FAR_VALUE_CURE = (
    "If it marks missing data, save it as NaN, or set INPUT.RANGE to the least and the greatest "
    "real value."
)

PerChannel = tuple[float, ...]
"""A number for each channel, or one for all of them."""


@dataclasses.dataclass(frozen=True)
class ImageSpec:
    """The preprocessing for evaluation and prediction. Training's augmentations build on it.

    An image is scaled, keeping its aspect ratio, until it covers `image_size` / `crop_fraction`.
    Its centre of `image_size` is then cut out, converted to `in_channels`, and normalised with
    `mean` and `std`.

    Attributes:
        image_size: the height and width of the model's input, each from 1 to 8192 pixels.
        in_channels: the number of channels of the model's input.
        mean: the mean of each channel, on the scale of 0 to 1. A single value serves all channels.
        std: the standard deviation of each channel, given in the same way.
        crop_fraction: the fraction of the scaled image's side that the crop keeps, from 0.1 to 1.
        interpolation: `bilinear`, `bicubic` or `nearest`.
        bands: which of a file's bands or pages are used, counted from 0. If empty, all are used.
        value_range: the stored values that map to 0 and 1, as one pair or a pair for each band. If
            empty, uint8 images span 0 to 255 and float images span 0 to 1.
        clip: the least and greatest value allowed after `value_range` has been applied.
        sample_type: the name of the training images' NumPy type. If this, `bands` and `value_range`
            are all empty, a file is read as a viewer shows it, in 8 bits.

    Raises:
        UserError: if a field is out of its range, or does not agree with `in_channels`.
    """

    image_size: Size
    in_channels: int
    mean: PerChannel
    std: PerChannel
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    bands: tuple[int, ...] = ()
    value_range: tuple[Range, ...] = ()
    clip: Range = (0.0, 1.0)
    sample_type: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        channels = self.in_channels
        size = tuple(map(int, self.image_size))
        if len(size) != 2 or not 0 < min(size) <= max(size) <= MAX_SIDE:
            raise UserError(
                f"INPUT.SIZE must be one side or [height, width], each from 1 to {MAX_SIDE}; "
                f"got {list(size)}."
            )
        if self.bands and not _is_convertible(len(self.bands), channels):
            raise UserError(
                f"INPUT.BANDS picks {len(self.bands)} bands, but the model takes {channels}. "
                "Pick as many, or correct INPUT.CHANNELS."
            )
        # The class is frozen, so the fields' usual forms are written past its `__setattr__`.
        vars(self).update(
            image_size=size,
            mean=_per_channel("MEAN", self.mean, channels),
            std=_per_channel("STD", self.std, channels),
            bands=tuple(self.bands),
            value_range=_parse_ranges(self.value_range, channels),
            clip=tuple(self.clip),
        )
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise UserError(
                f"INPUT.MEAN must be finite and INPUT.STD positive; got {self.mean} and {self.std}."
            )
        if self.interpolation not in ("bilinear", "bicubic", "nearest"):
            raise UserError(
                "INPUT.INTERPOLATION must be one of bilinear, bicubic, nearest, "
                f"not {self.interpolation!r}."
            )
        if not 0.1 <= self.crop_fraction <= 1:
            raise UserError(f"INPUT.CROP_FRACTION must be from 0.1 to 1, not {self.crop_fraction}.")

    def __repr__(self) -> str:
        """Show only the fields that have an effect.

        Stored runs keep digests of this text, so it must not change for an existing spec.
        """
        shown = [name for name in self.to_info() if name != "sample_type"]
        return f"ImageSpec({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def to_info(self) -> Info:
        """Return the fields that are set, as a dict of plain values for a task's `info`."""
        fields = dataclasses.asdict(self)
        if not self.value_range:
            del fields["clip"]
        return {key: np.asarray(value).tolist() for key, value in fields.items() if value}

    @classmethod
    def from_info(cls, info: Info) -> Self:
        """Build a spec from stored fields.

        Args:
            info: a result of `to_info`, or a task's whole `info`. Other keys are ignored.

        Returns:
            The spec with these fields.
        """
        return cls(**{key: info[key] for key in FIELDS if key in info})

    def preprocess(self, image: ImageLike | StrPath) -> Tensor:
        """Convert one image to the form that the model takes.

        Args:
            image: a file's path, or any image that `decode` takes.

        Returns:
            A normalised float tensor (C, H, W) of `in_channels` and `image_size`.

        Raises:
            UserError: if `decode` refuses the image.
        """
        if isinstance(image, str | os.PathLike):
            image = ImageFile(image)
        return self.normalize(self.fit(self.decode_unless_jpeg(image)))[0]

    @cached_property
    def is_for_photos(self) -> bool:
        """Whether 8-bit grey and RGB images are used directly, with no choice of bands or range."""
        has_own_bands = self.bands or (self.sample_type and self.in_channels not in (1, 3))
        return not (self.value_range or has_own_bands)

    @property
    def dtype(self) -> torch.dtype:
        """The type that `decode` usually gives."""
        return torch.float32 if self.value_range else torch.uint8

    def decode(self, image: ImageLike) -> Tensor:
        """Read an image at its own size, applying `bands` and `value_range`.

        Args:
            image: an `ImageFile`, a PIL image, an array (H, W, C) or a tensor (C, H, W).

        Returns:
            A tensor (C, H, W) of uint8, or of float32 on the scale of 0 to 1.

        Raises:
            UserError: if the image is unreadable, or has other bands or another depth than the
                training images.
        """
        is_ready = torch.is_tensor(image) and (
            image.dtype == torch.uint8 or image.is_floating_point()
        )
        if self.is_for_photos and (is_ready or not self.sample_type):
            return to_tensor(image)
        return self.from_stored(to_stored(image))

    def decode_unless_jpeg(self, image: ImageLike) -> ImageFile | Tensor:
        """Like `decode`, but leave a JPEG photo undecoded until the size that is needed is known.

        Args:
            image: any image that `decode` takes.

        Returns:
            `image` itself if it is an `ImageFile` of a JPEG and `is_for_photos` is true. Otherwise
            the result of `decode`, as a batch of one image (1, C, H, W).
        """
        if self.is_for_photos and isinstance(image, ImageFile) and image.is_jpeg:
            return image
        return self.decode(image)[None]

    def chosen_bands(self, image: Stored) -> list[int]:
        """Choose the bands of an image that go to the model.

        Args:
            image: a result of `ImageFile.to_stored`.

        Returns:
            The indices of the bands, counted from 0.

        Raises:
            UserError: if the image lacks one of `bands`, or its bands do not suit `in_channels`.
        """
        count = image.bands
        name = image.path or "An image"
        if max(self.bands, default=0) >= count:
            raise UserError(
                f"{name} has {count} band(s), but INPUT.BANDS asks for band {max(self.bands)}. "
                "Bands are counted from 0."
            )
        if image.has_alpha and count != self.in_channels:
            count -= 1
        is_grey_in_memory = count == 1 and not image.path
        if not (self.bands or _is_convertible(count, self.in_channels) or is_grey_in_memory):
            raise UserError(
                f"{name} has {image.bands} band(s) or page(s), but the model takes "
                f"{self.in_channels}. Give all files the same bands, or choose some with "
                "INPUT.BANDS, such as [0, 1, 2]."
            )
        return list(self.bands or range(count))

    def from_stored(self, image: Stored) -> Tensor:
        """Like `decode`, for an image whose stored values have already been read.

        Args:
            image: a result of `ImageFile.to_stored`. If it has no `path`, its floats are taken to
                be on the scale of 0 to 1 unless `value_range` is set.

        Returns:
            A tensor (C, H, W) of uint8, or of float32 on the scale of 0 to 1.

        Raises:
            UserError: if the image has other bands or another depth than the training images.
        """
        bands = self.chosen_bands(image)
        ranges = self._ranges_for(image)
        values = image.values
        is_transparent = not self.bands and len(bands) < image.bands
        if is_transparent and values.dtype == np.uint8 and not ranges:
            return to_tensor(Image.fromarray(values))
        if bands != list(range(image.bands)):
            values = values[..., bands]
        if ranges:
            # float32 holds any value of up to 16 bits exactly. A grey image is broadcast to all
            # ranges, and invalid values become 0.
            low, high = np.array(ranges, np.result_type(values.dtype, np.float32)).T
            with np.errstate(over="ignore", invalid="ignore"):
                values = np.clip((values - low) / (high - low), *self.clip)
            if image.values.dtype.kind == "f" or image.no_data is not None:
                values = np.where(image.is_valid()[..., bands], values, 0)
            values = values.astype(np.float32, copy=False)
            if np.abs(values).max() > MAX_SPREADS:
                raise UserError(
                    f"{image.path or 'An image'} has a value that is far outside the training "
                    f"images' range of {list(ranges[0])}. {FAR_VALUE_CURE}"
                )
        if is_transparent:
            values = 1 + (values - 1) * image.opacity()
        return to_tensor(values)

    def _ranges_for(self, image: Stored) -> tuple[Range, ...]:
        """Return the stored values that map to 0 and 1 in this image, if it needs scaling."""
        dtype = image.values.dtype
        name = image.path or "An image"
        if dtype == np.uint8 and self.value_range and self.sample_type not in ("", "uint8", MIXED):
            raise UserError(
                f"{name} has 8 bits, but the training images hold {self.sample_type} values, "
                "which are on another scale. Give it as they were stored."
            )
        if self.value_range or dtype == np.uint8 or (dtype.kind == "f" and not image.path):
            return self.value_range
        # This image has more than 8 bits, and there is no `value_range`. It is accepted only if its
        # type and values leave no doubt about which value is white.
        least, most = np.nanmin(image.values), np.nanmax(image.values)
        dimmest, white = (0, 1) if dtype.kind == "f" else (DIM_16_BITS, 65535)
        if least >= 0 and dimmest <= most <= white:
            return ((0, white),)
        raise UserError(
            f"{name} holds {dtype} values from {least:g} to {most:g}, but the training images "
            "include 8-bit ones. Store all images alike, or say with INPUT.RANGE which values are "
            "black and white."
        )

    def after_decoding(self) -> Self:
        """Return a copy of this spec for images to which `decode` has already been applied."""
        return dataclasses.replace(self, bands=(), value_range=(), sample_type="")

    def fit(self, images: Tensor | ImageFile) -> Tensor:
        """Scale images, cut out their centres and convert their channels, without normalising.

        Args:
            images: decoded images (N, C, H, W) of any size, their masks (N, H, W), or a result of
                `decode_unless_jpeg`. A JPEG is decoded at a reduced size where that is enough.

        Returns:
            Images of `in_channels` and `image_size`, or masks of that size, with the same dtype.

        Raises:
            UserError: if the images' channels cannot be converted to `in_channels`.
        """
        if isinstance(images, ImageFile):
            # Decoding at twice the height needed gives the result of a full decode, up to rounding.
            height, _ = self.covering(images.size)
            images = images.to_tensor(images.size[0] / height / 2)[None]
        # The ends of a very long image are cut off first, so that scaling it fits in memory.
        size = ops.size_of(images)
        longest = 8 * math.ceil(max(self.image_size) / min(self.image_size)) * min(size)
        size = min(size[0], longest), min(size[1], longest)
        images = ops.resize(ops.center_crop(images, size), self.covering(size), self.interpolation)
        images = ops.center_crop(images, self.image_size)
        return images if images.ndim == 3 else ops.to_channels(images, self.in_channels)

    def covering(self, size: Size) -> Size:
        """Compute the size to which `fit` scales an image before it cuts out the centre.

        Args:
            size: the image's height and width, in pixels.

        Returns:
            The scaled height and width, in pixels.
        """
        height, width = (int(side / self.crop_fraction) for side in self.image_size)
        if size[0] * width <= size[1] * height:
            return height, max(width, height * size[1] // size[0])
        return max(height, width * size[0] // size[1]), width

    def resize(self, images: Tensor, size: Size) -> Tensor:
        """Resize whole images and convert their channels, without cropping or normalising.

        Args:
            images: decoded images (N, C, H, W).
            size: the new height and width, in pixels.

        Returns:
            Images of `in_channels` and `size`, with the same dtype.
        """
        return ops.to_channels(ops.resize(images, size, self.interpolation), self.in_channels)

    def normalize(self, images: Tensor) -> Tensor:
        """Subtract `mean` and divide by `std`.

        Args:
            images: images (N, C, H, W) of uint8, or of floats on the scale of 0 to 1.

        Returns:
            A new float32 tensor of the same shape, channels-last in memory.
        """
        n, c, h, w = images.shape
        white = 1 if images.is_floating_point() else 255
        scale, shift = _row_coefficients(self, white, w, images.device)
        # Arithmetic on whole rows vectorises, but broadcasting over interleaved channels does not.
        rows = ops.to_nhwc(images).reshape(n, h, w * c).to(torch.float32, copy=True)
        return ops.to_nchw(rows.mul_(scale).add_(shift).view(n, h, w, c))

    def to_uint8(self, images: Tensor) -> Tensor:
        """Undo `normalize`, for display.

        Args:
            images: normalised images (N, C, H, W), or one image (C, H, W).

        Returns:
            A uint8 tensor of the same shape, with values clipped to 0 to 255.
        """
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        return ((images * std + mean) * 255).round().clamp(0, 255).byte()


FIELDS = [field.name for field in dataclasses.fields(ImageSpec)]


def _is_convertible(bands: int, channels: int) -> bool:
    return bands == channels or {bands, channels} == {1, 3}


def _per_channel(key: str, given: PerChannel, channels: int) -> PerChannel:
    values = tuple(map(float, np.ravel(given)))
    if len(values) not in (1, channels):
        raise UserError(
            f"INPUT.{key} has {len(values)} values for images with {channels} channels. Give one, "
            "or one for each channel."
        )
    return values * (channels // len(values))


def _parse_ranges(written: object, bands: int) -> tuple[Range, ...]:
    """Convert a pair, or a pair for each band, to a tuple of pairs."""
    if written in ((), []):
        return ()
    with suppress(TypeError, ValueError):
        pairs = np.array(written.split(",") if isinstance(written, str) else written, float)
        has_shape = pairs.shape in ((2,), (1, 2), (bands, 2))
        if has_shape and np.isfinite(pairs).all() and (np.diff(pairs) > 0).all():
            return tuple(map(tuple, pairs.reshape(-1, 2).tolist()))
    raise UserError(
        "INPUT.RANGE must be auto, [low, high] with low < high, or such a pair for each of the "
        f"{bands} band(s); got {written!r:.200}."
    )


@lru_cache(16)
def _row_coefficients(spec: ImageSpec, white: int, width: int, device: torch.device) -> Tensor:
    """Return the factors and the offsets that normalise a row of interleaved channels."""
    mean, std = np.tile([spec.mean, spec.std], width)
    return torch.from_numpy(np.stack([1 / (white * std), -mean / std])).float().to(device)


def configured_fields(cfg: CfgNode) -> Settings:
    """Return the fields of `ImageSpec` that the `INPUT` keys set."""
    keys = cfg.INPUT
    fields = {
        "image_size": keys.SIZE * 2 if len(keys.SIZE) == 1 else keys.SIZE,
        "in_channels": keys.CHANNELS,
        "mean": keys.MEAN,
        "std": keys.STD,
        "crop_fraction": keys.CROP_FRACTION,
        "interpolation": keys.INTERPOLATION,
        "bands": keys.BANDS,
    }
    if str(keys.RANGE).lower() != "auto":
        fields |= {"value_range": keys.RANGE or "nothing", "clip": (0.0, 1.0)}
    return {key: value for key, value in fields.items() if value and value != "auto"}
