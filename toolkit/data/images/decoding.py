"""Decoding: from a file, a PIL image or an array to pixels as an image viewer shows them."""

import functools
import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from toolkit.utils import UserError

MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 2**30

_EXTENSIONS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".ppm", ".pgm", ".pbm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "AVIF": (".avif",),
}
IMAGE_EXTENSIONS = tuple(suffix for suffixes in _EXTENSIONS.values() for suffix in suffixes)


class UnreadableImageError(UserError):
    """A file is missing, damaged, too large or not an image. The message names it."""

    def __str__(self) -> str:
        return "Cannot read the image {}: {}.".format(*self.args)


class ImageFile:
    """An image file whose size is known before its pixels are decoded.

    Whoever needs only a small picture can therefore ask for less: a JPEG decodes several times
    faster at a half, a quarter or an eighth of its size. `size` is (H, W), upright.
    """

    def __init__(self, path: str | os.PathLike[str], background: str = "white") -> None:
        self.path = os.fspath(path)
        self._data = _read_bytes(self.path)
        with self._open() as image:
            self._is_jpeg = image.format in ("JPEG", "MPO")
            if self._is_jpeg:
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
                self._is_plain = orientation == 1 and image.mode in ("L", "RGB")
                self.size = image.size if orientation in (5, 6, 7, 8) else image.size[::-1]
            else:
                self._decoded = as_viewed(image, background)
                self.size = self._decoded.size[::-1]

    def to_pil(self, shrink: float = 1.0) -> Image.Image:
        """The image in mode L or RGB, at most `shrink` times smaller than `size`."""
        if not self._is_jpeg:
            return self._decoded
        with self._open() as image:
            if shrink >= 2:
                width, height = (max(1, int(side / shrink)) for side in image.size)
                image.draft(None, (width, height))
            return as_viewed(image)

    def to_tensor(self, shrink: float = 1.0) -> Tensor:
        """The same as a C×H×W uint8 tensor."""
        if self._is_jpeg and self._is_plain and shrink < 2:
            with suppress(RuntimeError):  # Pillow has the last word on a doubtful file
                return _direct_decoder()(torch.frombuffer(self._data, dtype=torch.uint8))
        return _from_array(np.array(self.to_pil(shrink)))

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        """The image, not yet decoded. Any failure inside the block names the file."""
        try:
            # Only raster formats: Pillow hands some others, such as EPS, to an interpreter.
            image = Image.open(io.BytesIO(self._data), formats=list(_EXTENSIONS))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        except MemoryError:
            raise
        except Exception as error:  # decoders raise almost any type on a damaged file
            raise UnreadableImageError(self.path, _reason(error)) from error


def _read_bytes(path: str) -> bytearray:
    try:
        if (size := os.path.getsize(path)) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        data = bytearray(size)
        with open(path, "rb") as file:
            file.readinto(data)
    except (OSError, ValueError) as error:
        raise UnreadableImageError(path, _reason(error)) from error
    return data


@functools.cache
def _direct_decoder() -> Callable[[Tensor], Tensor]:
    """torchvision's JPEG decoder, which saves Pillow's copies."""
    from torchvision.io import decode_jpeg

    warnings.filterwarnings("ignore", "The image decoding and encoding", DeprecationWarning)
    return decode_jpeg


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"
    if isinstance(error, Image.UnidentifiedImageError):
        return f"it is damaged, or none of {', '.join(_EXTENSIONS)}"
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")


def read_image(path: str | os.PathLike[str], background: str = "white") -> Image.Image:
    """The image at `path` as a viewer shows it, in mode L or RGB. See `as_viewed`."""
    return ImageFile(path, background).to_pil()


def as_viewed(image: Image.Image, background: str = "white") -> Image.Image:
    """`image` upright, with 8 bits per channel, over `background` if transparent; L or RGB."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        return _to_8_bits(image)
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        return _through_profile(image)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _to_8_bits(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    # Integers span 16 bits. Floats have no fixed range: 0 to 1 is usual, else 0 to 255.
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
    try:
        converted = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    except ImageCms.PyCMSError:  # viewers ignore a broken profile too
        converted = None
    return converted or image.convert("RGB")


def to_tensor(image: Any) -> Tensor:
    """An image as a C×H×W tensor: uint8, or float32 if it came as floats.

    Takes an `ImageFile`, a PIL image, an H×W or H×W×C array, or an H×W or C×H×W tensor.
    """
    if isinstance(image, ImageFile):
        return image.to_tensor()
    if isinstance(image, Image.Image):
        image = np.array(as_viewed(image))
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        image = _from_array(np.require(image, requirements=["C", "W"]))
    if isinstance(image, Tensor) and image.ndim in (2, 3):
        image = image.as_subclass(Tensor) if image.ndim == 3 else image.as_subclass(Tensor)[None]
        if image.dtype == torch.uint8:
            return image
        if image.is_floating_point():
            return image.float()
    found = type(image).__name__
    if hasattr(image, "shape"):
        found += f" of shape {tuple(image.shape)} and type {image.dtype}"
    raise UserError(f"An image must be a PIL image or a C×H×W uint8 or float tensor; got {found}.")


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)


def to_mask(target: Any) -> Tensor | None:
    """`target` as an H×W tensor of class indices, or None if it is not a mask."""
    if isinstance(target, Image.Image):
        target = np.array(target)
    if getattr(target, "ndim", 0) < 2:
        return None
    mask = torch.as_tensor(target).as_subclass(Tensor)
    if mask.ndim == 3 and len(mask) == 1:
        mask = mask[0]
    if mask.ndim != 2 or mask.is_floating_point():
        raise UserError(
            "A mask must be H×W and hold integer class indices; "
            f"got shape {tuple(mask.shape)} and type {mask.dtype}."
        )
    return mask.long()
