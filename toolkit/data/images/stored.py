"""Reading what a file stores: its header, and its numbers with every band and at full depth."""

import io
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from toolkit.utils import require

MAX_VALUES = 320_000_000
MAX_BANDS = 1024

GDAL_NO_DATA = 42113

NPY_MAGIC = b"\x93NUMPY"
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_MAGIC = b"\x89PNG"
_JPEG_2000_START = b"\xff\x4f\xff\x51"

EXIF_TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
"""The steps that make stored pixels upright, for each EXIF or TIFF orientation other than 1.

They are whether to transpose, then whether to mirror left and right, and top and bottom.
"""


class Stored(NamedTuple):
    """An image's stored numbers, with what the file says about their meaning.

    Attributes:
        values: an array (H, W, bands), upright and of the file's own type.
        has_alpha: whether the file marks its last band as transparency. Many programs mark any
            fourth band in this way, even one that holds a measurement.
        no_data: the value that the file declares to mean "no measurement", if any.
    """

    values: np.ndarray
    has_alpha: bool = False
    no_data: float | None = None

    def is_valid(self) -> np.ndarray:
        """A mask that is false for NaN, infinities and the no-data value."""
        valid = np.isfinite(self.values)
        return valid if self.no_data is None else valid & (self.values != self.no_data)

    def opacity(self) -> np.ndarray:
        """The last band (H, W, 1) read as transparency, where 0 is clear and 1 is opaque."""
        full = 1 if self.values.dtype.kind == "f" else np.iinfo(self.values.dtype).max
        return self.values[..., -1:].astype(np.float32) / np.float32(full)


def is_deep_colour_png(data: bytearray) -> bool:
    """Whether the file is a 16-bit PNG with several bands, which Pillow would cut to 8 bits."""
    return data.startswith(_PNG_MAGIC) and data[24:25] == b"\x10" and data[25:26] != b"\0"


def is_deep_colour(image: Any, data: bytearray) -> bool:
    """Whether an opened PPM or JPEG 2000 file has bits that Pillow would cut off."""
    if image.format == "PPM" and image.mode == "RGB":
        return bool(image.tile[0].codec_name != "raw" and image.tile[0].args[-1] > 255)
    if image.format == "JPEG2000" and len(image.getbands()) > 1:
        # This byte of the codestream's header holds the first band's number of bits, minus 1.
        return data[data.index(_JPEG_2000_START) + 42] & 0x7F > 7
    return False


def pillow_reads_whole(tiff: Any) -> bool:
    """Whether Pillow can read everything in this opened TIFF, so that tifffile is not needed."""
    tags = tiff.tag_v2
    bits, formats = set(tags.get(258, (1,))), set(tags.get(339, (1,)))
    if tiff.is_animated or GDAL_NO_DATA in tags or tags.get(277, 1) != len(tiff.getbands()):
        return False
    if 0 in tags.get(338, ()):  # The file has an extra band whose meaning it does not state.
        return False
    is_deep_grey = tiff.mode.startswith(("I;16", "F"))
    return (max(bits) <= 8 and formats == {1}) or (is_deep_grey and bits <= {16, 32})


def from_pillow(image: Image.Image) -> Stored | None:
    """The values of an image with more than 8 bits or with transparency. None for any other."""
    has_alpha = image.mode in ("RGBA", "LA")
    if not (has_alpha or image.mode.startswith(("I", "F"))):
        return None
    return from_array(np.array(ImageOps.exif_transpose(image)))._replace(has_alpha=has_alpha)


def from_array(values: np.ndarray) -> Stored:
    """Wrap an array (H, W) or (H, W, bands). Raises ValueError unless it holds real numbers."""
    if values.dtype.kind not in "buif":
        raise ValueError(f"it holds values of the type {values.dtype}, not real numbers")
    if values.dtype.kind == "b":
        values = values.astype(np.uint8) * np.uint8(255)
    return Stored(np.atleast_3d(values.astype(values.dtype.newbyteorder("="), copy=False)))


def read_npy(path: str) -> Stored:
    """Read a .npy file of shape (H, W), (H, W, bands) or (bands, H, W)."""
    # Mapping the file checks its header against its size before any memory is allocated.
    values = np.load(path, mmap_mode="r", allow_pickle=False)
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    if values.ndim not in (2, 3) or not values.size:
        raise ValueError(f"its shape is {values.shape}, not (H, W), (H, W, bands) or (bands, H, W)")
    if values.ndim == 3 and _has_bands_first(*values.shape):
        values = np.moveaxis(values, 0, 2)
    _check_size(np.atleast_3d(values).shape)
    return from_array(np.array(values))


def _has_bands_first(first: int, middle: int, last: int) -> bool:
    if first == middle == last > 4:
        raise ValueError(
            f"its three axes all have length {first}, so any could be the bands; save it as TIFF"
        )
    if middle in (first, last) and middle > 4:  # a square image
        return middle == last
    return first < last


def read_deep_png(data: bytearray) -> Stored:
    """Read a 16-bit PNG with several bands. Pillow gives one byte of each value at a time."""

    def unpacked(layout: str) -> np.ndarray:
        with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
            image.tile = [tile._replace(args=layout) for tile in image.tile]
            return np.array(image)

    mode = {2: "RGB", 4: "LA", 6: "RGBA"}[data[25]]
    if mode == "LA":  # Its two values fill the four bytes of an 8-bit RGBA pixel.
        values = unpacked("RGBA").view(">u2")
    else:
        values = unpacked(f"{mode};16B").astype(np.uint16) << 8 | unpacked(f"{mode};16L")
    return from_array(values)._replace(has_alpha=mode != "RGB")


def read_tiff(data: bytearray) -> Stored:
    """Read every channel of every page as a band, in the file's order, leaving out thumbnails."""
    tifffile = require("tifffile", extra="tiff")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        whole = [
            each for each in file.series if not (each.keyframe.is_reduced or each.keyframe.is_mask)
        ]
        page = whole[0].keyframe
        size = page.imagelength, page.imagewidth
        if any((s.keyframe.imagelength, s.keyframe.imagewidth) != size for s in whole):
            raise ValueError(
                "its pages differ in size; save the ones you mean in a file of their own"
            )
        _check_size((*size, sum(math.prod(each.shape) for each in whole) // math.prod(size)))
        values = np.concatenate([_bands_last(each) for each in whole], axis=2)
        orientation, no_data = page.tags.valueof(274, 1), page.tags.valueof(GDAL_NO_DATA)
        has_alpha = values.shape[2] == page.samplesperpixel and page.extrasamples in ((1,), (2,))
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and values.shape[2] == 1:
            values = (page.colormap.T[values[..., 0]] >> 8).astype(np.uint8)
    transposed, across, down = EXIF_TURNS.get(orientation, (False, False, False))
    values = values.swapaxes(0, 1) if transposed else values
    values = values[:: -1 if down else 1, :: -1 if across else 1]
    return Stored(from_array(values).values, has_alpha, None if no_data is None else float(no_data))


def _bands_last(series: Any) -> np.ndarray:
    # Pages always have the layout (planes, depth, H, W, samples), whatever the axes are called.
    pages = series.asarray().reshape(-1, *series.keyframe.shaped[2:])
    return np.moveaxis(pages, 0, 2).reshape(*pages.shape[1:3], -1)


def _check_size(shape: tuple[int, ...]) -> None:
    if shape[2] > MAX_BANDS:
        raise ValueError(f"it has {shape[2]:,} bands or pages, and the limit is {MAX_BANDS:,}")
    if math.prod(shape) > MAX_VALUES:
        raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values; cut it into tiles")


_FRAMES = (0xC0, 0xC1, 0xC2)  # These markers begin a baseline, extended or progressive frame.
_SCAN = 0xDA
_ORIENTING = 0xE1  # This segment holds Exif or XMP data, either of which may rotate the image.


def plain_shape(data: bytearray) -> tuple[int, int, int] | None:
    """Return (H, W, bands) of an 8-bit grey or RGB JPEG that has no orientation to apply.

    Pillow takes a seventh of a decoding to read a header. For every other file, including a damaged
    one, return None so that Pillow examines it.
    """
    shape, position = None, 2
    while position + 10 <= len(data):
        lead, marker, length = struct.unpack_from(">BBH", data, position)
        if lead != 0xFF or marker in (_ORIENTING, 0xFF) or length < 2:
            return None
        if marker == _SCAN:
            return shape
        if marker in _FRAMES:
            bits, height, width, bands = struct.unpack_from(">BHHB", data, position + 4)
            is_plain = bits == 8 and bands in (1, 3) and height * width
            shape = (height, width, bands) if is_plain else None
        position += 2 + length
    return None
