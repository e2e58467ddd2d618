"""Decoding a file, a PIL image or an array into pixels.

An image can be read in two ways. "As viewed" gives the 8-bit grey or RGB picture that an image
viewer shows. "As stored" gives the file's own numbers, with every band at its full depth.
"""

import functools
import io
import logging
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from toolkit.utils import CAVEAT, UserError

from . import stored
from .stored import Stored, plain_shape

logger = logging.getLogger(__name__)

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
    "JPEG2000": (".jp2", ".j2k", ".jpx", ".jpf"),
}
IMAGE_EXTENSIONS = tuple(suffix for suffixes in _EXTENSIONS.values() for suffix in suffixes)
ARRAY_EXTENSION = ".npy"
FILE_EXTENSIONS = (*IMAGE_EXTENSIONS, ARRAY_EXTENSION)

#: A 16-bit image whose values all lie below this keeps too few levels when reduced to 8 bits.
DIM_16_BITS = 4096


class UnreadableImageError(UserError):
    """A file is missing, damaged, too large or not an image. The message names the file."""

    def __str__(self) -> str:
        return "Cannot read the image {}: {}.".format(*self.args)


class ImageFile:
    """An image file that is decoded on demand. A dataset may return one in place of an image.

    `ImageSpec.decode` can then read all the file's bands at their full depth. A caller that needs
    only a small picture can pass `shrink` to the methods below, because a JPEG decodes several
    times faster at a half, a quarter or an eighth of its size.

    Args:
        path: the file's path. Its bytes are read at once, and decoded later.
        background: the colour on which `to_pil` and `to_tensor` put transparent parts.
        data: the file's bytes, if they come from an archive or a table. `path` then serves only to
            name the image in messages.

    Raises:
        UserError: from the constructor or any method, if the file is missing, damaged, too large or
            not an image. The message names the file.
    """

    def __init__(
        self, path: str | os.PathLike[str], background: str = "white", data: bytes | None = None
    ) -> None:
        self.path, self._background = os.fspath(path), background
        self._data = _read_bytes(self.path) if data is None else bytearray(data)
        self._is_npy = self._data.startswith(stored.NPY_MAGIC)
        self.is_jpeg = self._data.startswith(b"\xff\xd8\xff")
        # This is 1 or 3 for an upright grey or RGB JPEG, which has a faster path, and otherwise 0.
        self._plain_bands = 0
        shape = plain_shape(self._data) if self.is_jpeg else None
        if shape and shape[0] * shape[1] <= MAX_PIXELS:
            self.size, self._plain_bands, self.orientation = shape[:2], shape[2], 1
        elif self.is_jpeg:
            with self._open() as image:
                self.orientation = _orientation(image)
                if self.orientation == 1 and image.mode in ("L", "RGB"):
                    self._plain_bands = len(image.mode)
                self.size = image.size if self.orientation > 4 else image.size[::-1]

    @functools.cached_property
    def orientation(self) -> int:
        """The file's EXIF orientation, which decoding applies: 1, or a key of `EXIF_TURNS`."""
        with suppress(UnreadableImageError), self._open() as image:
            return _orientation(image)
        return 1

    @functools.cached_property
    def size(self) -> tuple[int, int]:
        """The height and width in pixels, after the rotation that the file asks for.

        For any format other than JPEG, reading this decodes the file.
        """
        height, width, _ = self.to_stored().values.shape
        return height, width

    def tobytes(self) -> bytes:
        """Return the file's bytes, by which two files can be compared without decoding them."""
        return bytes(self._data)

    def to_pil(self, shrink: float = 1.0) -> Image.Image:
        """Decode the image as a viewer shows it.

        Args:
            shrink: the greatest factor by which each side may be reduced. Only JPEGs are reduced.

        Returns:
            An upright 8-bit image in mode L or RGB.
        """
        if self._is_npy:
            values = self._stored.values
            if values.dtype != np.uint8 or values.shape[2] not in (1, 3):
                reason = (
                    f"it has {values.shape[2]} band(s) of {values.dtype}, not 8-bit RGB or grey"
                )
                raise UnreadableImageError(self.path, reason)
            return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        with self._open() as image:
            if self.is_jpeg and shrink >= 2:
                width, height = (max(1, int(side / shrink)) for side in image.size)
                image.draft(None, (width, height))
            if image.format == "TIFF" and not stored.pillow_reads_whole(image):
                _warn_of_loss()
            return as_viewed(image, self._background)

    def to_tensor(self, shrink: float = 1.0) -> Tensor:
        """Decode the image as a viewer shows it, into a tensor.

        Args:
            shrink: the greatest factor by which each side may be reduced. Only JPEGs are reduced.

        Returns:
            A uint8 tensor (C, H, W) with 1 or 3 channels.
        """
        if self._plain_bands:
            with self._naming_failures():
                return _decode_plain_jpeg(self._data, self.size, self._plain_bands, shrink)
        return _from_array(np.array(self.to_pil(shrink)))

    def to_stored(self, shrink: float = 1.0) -> Stored:
        """Decode the numbers that the file stores. Palettes are expanded, and CMYK becomes RGB.

        Args:
            shrink: the greatest factor by which each side may be reduced. Only JPEGs are reduced.

        Returns:
            A named tuple of `values`, an array (H, W, bands) of the file's own type; `has_alpha`,
            whether the last band is marked as transparency; and `no_data`, the value that marks a
            missing measurement, or None.
        """
        if self.is_jpeg:
            return to_stored(self.to_tensor(shrink))
        return self._stored

    @functools.cached_property
    def _stored(self) -> Stored:
        data = self._data
        with self._naming_failures():
            if self._is_npy:
                return stored.read_npy(self.path)
            if data.startswith(stored.TIFF_MAGIC) and not self._pillow_reads_tiff():
                return stored.read_tiff(data)
        with self._open() as image:
            if stored.is_deep_colour_png(data):
                return stored.read_deep_png(data)
            if stored.is_deep_colour(image, data):
                raise ValueError(f"deep colour {image.format} is not read; save it as TIFF or PNG")
            return to_stored(image)

    def to_mask(self) -> np.ndarray:
        """Decode the file as `read_mask` does."""
        if self.is_jpeg:
            raise UserError(f"{self.path} is a JPEG, which blurs class numbers. Save masks as PNG.")
        if self._is_npy:
            with self._naming_failures():
                mask = np.array(np.load(self.path, mmap_mode="r", allow_pickle=False))
            layers = 1 if mask.ndim == 2 and mask.size else 0
        else:
            with self._open() as image:
                layers = getattr(image, "n_frames", 1)
                mask = np.array(ImageOps.exif_transpose(image))
        if layers != 1:
            raise UserError(f"{self.path} is not one layer. Save a mask as one image of numbers.")
        mask = np.atleast_3d(mask.astype(np.uint8) if mask.dtype == bool else mask)
        if mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
            raise UserError(f"{self.path} is in colour. Save a mask as a grey or palette image.")
        return mask[..., 0]

    def _pillow_reads_tiff(self) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"), self._open() as image:
                return stored.pillow_reads_whole(image)
        except UnreadableImageError:  # Pillow opens only a few of the layouts that TIFF allows.
            return False

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        """Open the image without decoding it. Any error inside the block will name the file."""
        with self._naming_failures():
            # Allow only raster formats, because Pillow runs an interpreter on others, such as EPS.
            image = Image.open(io.BytesIO(self._data), formats=list(_EXTENSIONS))
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except UserError as error:
            # A missing library is not an UnreadableImageError, or the file would be skipped.
            raise UserError(f"{self.path}: {error}") from None
        except Exception as error:  # Decoders raise almost any type of error on a damaged file.
            raise UnreadableImageError(self.path, _reason(error)) from error


#: An image in any of the forms that a dataset may give it in.
ImageLike = ImageFile | Image.Image | np.ndarray | Tensor


def _orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return int(tag) if tag in stored.EXIF_TURNS else 1


@functools.cache
def _warn_of_loss() -> None:
    logger.warning(
        "Images are read as a viewer shows them, which loses most of the levels or bands that "
        "these files have. They are kept if its dataset is a folder or a CSV file, or gives "
        "toolkit.data.ImageFile(path) in place of read_image(path).",
        extra=CAVEAT,
    )


def _read_bytes(path: str) -> bytearray:
    try:
        size = os.path.getsize(path)
        if size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        data = bytearray(size)
        with open(path, "rb") as file:
            file.readinto(data)
    except (OSError, ValueError) as error:
        raise UnreadableImageError(path, _reason(error)) from error
    return data


def _decode_plain_jpeg(data: bytearray, size: tuple[int, int], bands: int, shrink: float) -> Tensor:
    """Let Pillow decode straight into a tensor's memory, which saves two copies of the pixels.

    Pillow gives an RGB pixel a fourth byte. The result skips it by its strides, and `ops` knows how
    to cut and resize such a tensor without copying it first.
    """
    mode, padded = ("L", "L") if bands == 1 else ("RGB", "RGBX")
    # The scale is chosen as by Pillow's `draft`, so that `to_pil` gives the same pixels.
    most = min(side // max(1, int(side / shrink)) for side in size) if shrink >= 2 else 1
    scale = max(each for each in (1, 2, 4, 8) if each <= most)
    height, width = (math.ceil(side / scale) for side in size)
    pixels = np.empty((height, width, len(padded)), np.uint8)
    target = Image.frombuffer(padded, (width, height), pixels, "raw", padded, 0, 1)
    target.frombytes(data, "jpeg", mode, "", scale)
    return _from_array(pixels)[:bands]


def _reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"
    if isinstance(error, Image.UnidentifiedImageError):
        return f"it is damaged, or none of {', '.join(_EXTENSIONS)}"
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")


def read_image(path: str | os.PathLike[str], background: str = "white") -> Image.Image:
    """Read an image file as a viewer shows it.

    To keep more than 8 bits or other bands than grey and RGB, use `ImageFile` instead.

    Args:
        path: the file's path.
        background: the colour on which transparent parts are put.

    Returns:
        An upright 8-bit PIL image in mode L or RGB.

    Raises:
        UserError: if the file is missing, damaged, too large or not an image.
    """
    return ImageFile(path, background).to_pil()


def read_mask(path: str | os.PathLike[str], data: bytes | None = None) -> np.ndarray:
    """Read the numbers in a mask: a grey or palette image, or a `.npy` array.

    Args:
        path: the file's path.
        data: the file's bytes, as for `ImageFile`.

    Returns:
        An upright array (H, W) of the file's own type. A palette gives indices, not colours.

    Raises:
        UserError: if the file is unreadable, a JPEG or in colour, or has several pages.
    """
    return ImageFile(path, data=data).to_mask()


def has_colour(image: str | ImageFile | Image.Image) -> bool:
    """Whether an image, or the file at a path, is not grey. Most files need only their header."""
    if isinstance(image, Image.Image):
        return Image.getmodebase(image.mode) != "L"
    if isinstance(image, str):
        with suppress(Exception), Image.open(image, formats=list(_EXTENSIONS)) as opened:
            return has_colour(opened)
    try:
        found = (ImageFile(image) if isinstance(image, str) else image).to_stored(shrink=8)
    except UnreadableImageError:  # The loader reports this file.
        return False
    return bool(found.values.shape[2] - found.has_alpha == 3)


def as_viewed(image: Image.Image, background: str = "white") -> Image.Image:
    """Convert `image` to upright 8-bit L or RGB, with transparent parts put on `background`."""
    image.load()
    if _orientation(image) != 1:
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
    # Integers are taken to span 16 bits. Floats have no fixed range, so they are taken to span 0 to
    # 1 if none exceeds 1, and 0 to 255 otherwise.
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    if (image.mode != "F" and values.max() < DIM_16_BITS) or values.max() > white:
        _warn_of_loss()
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _through_profile(image: Image.Image) -> Image.Image:
    from PIL import ImageCms

    profile, srgb = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
    try:
        converted = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB")
    except ImageCms.PyCMSError:  # Ignore a broken profile, as image viewers do.
        converted = None
    return converted or image.convert("RGB")


def to_tensor(image: ImageLike) -> Tensor:
    """Convert an image to a C×H×W tensor: uint8, or float32 if the image holds floats.

    The image may be an `ImageFile`, a PIL image, an H×W or H×W×C array, or an H×W or C×H×W tensor.
    """
    if isinstance(image, ImageFile):
        return image.to_tensor()
    if isinstance(image, Image.Image):
        image = np.array(as_viewed(image))
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        image = _from_array(np.require(image, requirements=["C", "W"]))
    if isinstance(image, Tensor) and image.ndim in (2, 3):
        image = (image if image.ndim == 3 else image[None]).as_subclass(Tensor)
        if image.dtype == torch.uint8:
            return image
        if image.is_floating_point():
            return image.float()
    raise _not_an_image(image)


def to_stored(image: ImageLike) -> Stored:
    """The stored numbers of an image in any form that `to_tensor` takes, and of any real type."""
    if isinstance(image, ImageFile):
        return image.to_stored()
    if isinstance(image, Image.Image):
        return stored.from_pillow(image) or stored.from_array(np.array(as_viewed(image)))
    if isinstance(image, Tensor) and image.ndim in (2, 3):
        pixels = image.detach().cpu().as_subclass(Tensor)
        image = (pixels.float() if pixels.dtype == torch.bfloat16 else pixels).numpy()
        image = np.moveaxis(image, 0, 2) if image.ndim == 3 else image
    if isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.dtype.kind in "buif":
        return stored.from_array(image)
    raise _not_an_image(image)


def _not_an_image(image: Any) -> UserError:
    found = type(image).__name__
    if hasattr(image, "shape"):
        found += f" of shape {tuple(image.shape)} and type {image.dtype}"
    return UserError(f"An image must be a PIL image or a C×H×W uint8 or float tensor; got {found}.")


def _from_array(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)


def to_mask(target: object) -> Tensor | None:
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
