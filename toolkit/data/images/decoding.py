"""Decoding a file, a PIL image or an array into pixels.

An image can be read in two ways. "As viewed" gives the 8-bit grey or RGB picture that an image
viewer shows. "As stored" gives the file's own numbers, with every band at its full depth.
"""

import io
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from toolkit.utils import Size, StrPath, UserError, log_caveat

from . import stored
from .stored import MAX_PIXELS, Stored

MAX_FILE_BYTES = 2**30

# Only raster formats are allowed, because Pillow runs an interpreter on others, such as EPS.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
IMAGE_EXTENSIONS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".tif",
    ".tiff", ".webp", ".avif", ".jp2", ".j2k", ".jpx", ".jpf",
)  # fmt: skip
ARRAY_EXTENSION = ".npy"
FILE_EXTENSIONS = (*IMAGE_EXTENSIONS, ARRAY_EXTENSION)

#: A 16-bit image whose values all lie below this keeps too few levels when reduced to 8 bits.
DIM_16_BITS = 4096

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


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
        data: the file's bytes, if they come from an archive or a table. `path` then serves only to
            name the image in messages.

    Raises:
        UserError: from the constructor or any method, if the file is missing, damaged, too large or
            not an image. The message names the file.
    """

    def __init__(self, path: StrPath, data: bytes | None = None) -> None:
        self.path = os.fspath(path)
        if data is None:
            with self._naming_failures(), open(path, "rb") as file:
                if os.path.getsize(path) > MAX_FILE_BYTES:
                    raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
                data = file.read()
        self._data = data
        self._is_npy = data.startswith(b"\x93NUMPY")
        self.is_jpeg = data.startswith(b"\xff\xd8\xff")
        # This is 1 or 3 for an upright grey or RGB JPEG, which has a faster path, and otherwise 0.
        self._plain_bands = 0
        shape = self.is_jpeg and stored.plain_jpeg_shape(data)
        if shape:
            self.size = shape[:2]
            self._plain_bands = shape[2]
        elif self.is_jpeg:
            with self._open() as image:
                self.orientation = _orientation(image)
                if self.orientation == 1 and image.mode in ("L", "RGB"):
                    self._plain_bands = len(image.mode)
                self.size = image.size if self.orientation > 4 else image.size[::-1]

    @cached_property
    def orientation(self) -> int:
        """The file's EXIF orientation, which decoding applies: 1, or a key of `EXIF_TURNS`."""
        with suppress(UnreadableImageError), self._open() as image:
            return _orientation(image)
        return 1

    @cached_property
    def size(self) -> Size:
        """The height and width in pixels, after the rotation that the file asks for.

        For any format other than JPEG, reading this decodes the file.
        """
        return self._stored.values.shape[:2]

    def tobytes(self) -> bytes:
        """Return the file's bytes, by which two files can be compared without decoding them."""
        return self._data

    def to_pil(self, shrink: float = 1.0, background: str = "white") -> Image.Image:
        """Decode the image as a viewer shows it.

        Args:
            shrink: the greatest factor by which each side may be reduced. Only JPEGs are reduced.
            background: the colour on which transparent parts are put.

        Returns:
            An upright 8-bit image in mode L or RGB.
        """
        if self._is_npy:
            values = self._stored.values
            bands = self._stored.bands
            if values.dtype != np.uint8 or bands not in (1, 3):
                reason = f"it has {bands} band(s) of {values.dtype}, not 8-bit RGB or grey"
                raise UnreadableImageError(self.path, reason)
            return Image.fromarray(values[..., 0] if bands == 1 else values)
        with self._open() as image:
            if self.is_jpeg:
                scale = self._jpeg_scale(shrink)
                image.draft(None, (image.width // scale, image.height // scale))
            if image.format == "TIFF" and not stored.pillow_reads_whole(image):
                _warn_of_loss()
            return as_viewed(image, background)

    def to_tensor(self, shrink: float = 1.0) -> Tensor:
        """Decode the image as a viewer shows it, into a tensor.

        Args:
            shrink: the greatest factor by which each side may be reduced. Only JPEGs are reduced.

        Returns:
            A uint8 tensor (C, H, W) with 1 or 3 channels.
        """
        if not self._plain_bands:
            return to_tensor(np.array(self.to_pil(shrink)))
        # Pillow decodes straight into the tensor's memory, which saves two copies of the pixels. It
        # gives an RGB pixel a fourth byte. The result skips that by its strides, and `ops.resize`
        # makes use of it.
        mode, padded = ("L", "L") if self._plain_bands == 1 else ("RGB", "RGBX")
        scale = self._jpeg_scale(shrink)
        height, width = (math.ceil(side / scale) for side in self.size)
        pixels = np.empty((height, width, len(padded)), np.uint8)
        target = Image.frombuffer(padded, (width, height), pixels, "raw", padded, 0, 1)
        with self._naming_failures():
            target.frombytes(self._data, "jpeg", mode, "", scale)
        return torch.from_numpy(pixels).permute(2, 0, 1)[: self._plain_bands]

    def _jpeg_scale(self, shrink: float) -> int:
        """Choose among the factors by which a JPEG can be reduced, as Pillow's `draft` does."""
        most = min(side // max(1, int(side / shrink)) for side in self.size) if shrink >= 2 else 1
        return max(scale for scale in (1, 2, 4, 8) if scale <= most)

    def to_stored(self, shrink: float = 1.0) -> Stored:
        """Decode the numbers that the file stores. Palettes are expanded, and CMYK becomes RGB.

        Args:
            shrink: the greatest factor by which each side may be reduced. Only JPEGs are reduced.

        Returns:
            A named tuple of `values`, an array (H, W, bands) of the file's own type; `has_alpha`,
            whether the last band is marked as transparency; `no_data`, the value that marks a
            missing measurement, or None; and the file's `path`.
        """
        found = to_stored(self.to_tensor(shrink)) if self.is_jpeg else self._stored
        return found._replace(path=self.path)

    @cached_property
    def _stored(self) -> Stored:
        with self._naming_failures():
            if self._is_npy:
                return stored.read_npy(self.path)
            if self._data.startswith(_TIFF_MAGIC) and not self._pillow_reads_tiff():
                return stored.read_tiff(self._data)
        with self._open() as image:
            if not stored.is_deep_colour(image, self._data):
                return to_stored(image)
            if image.format == "PNG":
                return stored.read_deep_png(self._data)
            raise ValueError(f"deep colour {image.format} is not read; save it as TIFF or PNG")

    def to_mask(self) -> np.ndarray:
        """Decode the file as `read_mask` does."""
        if self.is_jpeg:
            raise UserError(f"{self.path} is a JPEG, which blurs class numbers. Save masks as PNG.")
        if self._is_npy:
            with self._naming_failures():
                mask = np.array(np.load(self.path, mmap_mode="r"))
            is_one_layer = mask.ndim == 2 and mask.size > 0
        else:
            with self._open() as image:
                is_one_layer = not getattr(image, "is_animated", False)
                mask = np.array(ImageOps.exif_transpose(image))
        if not is_one_layer:
            raise UserError(f"{self.path} is not one layer. Save a mask as one image of numbers.")
        mask = np.atleast_3d(mask.astype(np.uint8) if mask.dtype == bool else mask)
        if mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
            raise UserError(f"{self.path} is in colour. Save a mask as a grey or palette image.")
        return mask[..., 0]

    def _pillow_reads_tiff(self) -> bool:
        # Pillow opens only a few of the layouts that TIFF allows.
        with (
            suppress(UnreadableImageError),
            warnings.catch_warnings(action="ignore"),
            self._open() as image,
        ):
            return stored.pillow_reads_whole(image)
        return False

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        """Open the image without decoding it. Any error inside the block will name the file."""
        with self._naming_failures():
            image = Image.open(io.BytesIO(self._data), formats=FORMATS)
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
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
                reason = f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"
            if isinstance(error, Image.UnidentifiedImageError):
                reason = f"it is damaged, or none of {', '.join(FORMATS)}"
            raise UnreadableImageError(self.path, reason) from error


#: An image in any of the forms that a dataset may give it in.
ImageLike = ImageFile | Image.Image | np.ndarray | Tensor


def _orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation)
    return int(tag) if tag in stored.EXIF_TURNS else 1


@cache
def _warn_of_loss() -> None:
    log_caveat(
        "Images are read as a viewer shows them, which loses most of the levels or bands that "
        "these files have. They are kept if its dataset is a folder or a CSV file, or gives "
        "toolkit.data.ImageFile(path) in place of read_image(path)."
    )


def read_image(path: StrPath, background: str = "white") -> Image.Image:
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
    return ImageFile(path).to_pil(background=background)


def read_mask(path: StrPath, data: bytes | None = None) -> np.ndarray:
    """Read the numbers in a mask: a grey or palette image, or a `.npy` array.

    Args:
        path: the file's path.
        data: the file's bytes, as for `ImageFile`.

    Returns:
        An upright array (H, W) of the file's own type. A palette gives indices, not colours.

    Raises:
        UserError: if the file is unreadable, a JPEG or in colour, or has several pages.
    """
    return ImageFile(path, data).to_mask()


def as_viewed(image: Image.Image, background: str = "white") -> Image.Image:
    """Convert `image` to upright 8-bit L or RGB, with transparent parts put on `background`."""
    image.load()
    if _orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        # Integers are taken to span 16 bits. Floats have no fixed range, so they are taken to span
        # 0 to 1 if none exceeds 1, and 0 to 255 otherwise.
        most = values.max()
        is_float = image.mode == "F"
        white = (1 if most <= 1 else 255) if is_float else 65535
        if most > white or (most < DIM_16_BITS and not is_float):
            _warn_of_loss()
        return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        profile = io.BytesIO(image.info["icc_profile"])
        srgb = ImageCms.createProfile("sRGB")
        with suppress(ImageCms.PyCMSError):  # A broken profile is ignored, as image viewers do.
            image = ImageCms.profileToProfile(image, profile, srgb, outputMode="RGB") or image
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(
            Image.new("RGBA", image.size, background), image.convert("RGBA")
        )
    return image if image.mode == mode else image.convert(mode)


def to_tensor(image: ImageLike) -> Tensor:
    """Convert an image to a C×H×W tensor: uint8, or float32 if the image holds floats.

    The image may be an `ImageFile`, a PIL image, an H×W or H×W×C array, or an H×W or C×H×W tensor.
    """
    if isinstance(image, ImageFile):
        return image.to_tensor()
    if isinstance(image, Image.Image):
        image = np.array(as_viewed(image))
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        array = np.require(np.atleast_3d(image), requirements=["C", "W"])
        image = torch.from_numpy(array).permute(2, 0, 1)
    if isinstance(image, Tensor) and image.ndim in (2, 3):
        image = (image if image.ndim == 3 else image[None]).as_subclass(Tensor)
        if image.dtype == torch.uint8:
            return image
        if image.is_floating_point():
            return image.float()
    raise _not_an_image(image)


def to_stored(image: ImageLike, shrink: float = 1.0) -> Stored:
    """Return the numbers, of any real type, of an image in any form that `to_tensor` takes."""
    if isinstance(image, ImageFile):
        return image.to_stored(shrink)
    if isinstance(image, Image.Image):
        has_alpha = image.mode in ("RGBA", "LA")
        is_raw = has_alpha or image.mode.startswith(("I", "F"))
        upright = ImageOps.exif_transpose(image) if is_raw else as_viewed(image)
        return stored.from_array(np.array(upright), has_alpha)
    if isinstance(image, Tensor) and image.ndim in (2, 3):
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
        image = np.moveaxis(image, 0, 2) if image.ndim == 3 else image
    if isinstance(image, np.ndarray) and image.ndim in (2, 3) and image.dtype.kind in "buif":
        return stored.from_array(image)
    raise _not_an_image(image)


def _not_an_image(image: object) -> UserError:
    found = type(image).__name__
    if isinstance(image, np.ndarray | Tensor):
        found += f" of shape {tuple(image.shape)} and type {image.dtype}"
    return UserError(f"An image must be a PIL image or a C×H×W uint8 or float tensor; got {found}.")
