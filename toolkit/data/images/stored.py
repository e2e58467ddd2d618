"""Reading what a file stores: its header, and its numbers with every band and at full depth."""

import io
import math
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from toolkit.utils import require

MAX_PIXELS = 80_000_000
MAX_VALUES = 320_000_000
MAX_BANDS = 1024

_GDAL_NO_DATA = 42113  # The number of a TIFF tag.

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
        path: the image's file. It is empty for an image in memory.
    """

    values: np.ndarray
    has_alpha: bool = False
    no_data: float | None = None
    path: str = ""

    @property
    def bands(self) -> int:
        return self.values.shape[2]

    def is_valid(self) -> np.ndarray:
        """Return a mask that is false for NaN, infinities and the no-data value."""
        valid = np.isfinite(self.values)
        return valid if self.no_data is None else valid & (self.values != self.no_data)

    def opacity(self) -> np.ndarray:
        """Read the last band (H, W, 1) as transparency, where 0 is clear and 1 is opaque."""
        full = 1 if self.values.dtype.kind == "f" else np.iinfo(self.values.dtype).max
        return self.values[..., -1:].astype(np.float32) / np.float32(full)


def from_array(values: np.ndarray, has_alpha: bool = False, no_data: float | None = None) -> Stored:
    """Wrap an array (H, W) or (H, W, bands). Raises ValueError unless it holds real numbers."""
    if values.dtype.kind not in "buif":
        raise ValueError(f"it holds values of the type {values.dtype}, not real numbers")
    if values.dtype == bool:
        values = values * np.uint8(255)
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return Stored(np.atleast_3d(values), has_alpha, no_data)


def is_deep_colour(image: Any, data: bytes) -> bool:
    """Whether an opened PNG, PPM or JPEG 2000 file has bits that Pillow would cut off."""
    if len(image.getbands()) == 1:
        return False
    if image.format == "PPM":
        return image.tile[0].codec_name != "raw" and image.tile[0].args[-1] > 255
    if image.format == "JPEG2000":
        # This byte of the codestream's header holds the first band's number of bits, minus 1.
        return data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F > 7
    return image.format == "PNG" and data[24] == 16


def pillow_reads_whole(tiff: Any) -> bool:
    """Whether Pillow can read everything in this opened TIFF, so that tifffile is not needed."""
    tags = tiff.tag_v2
    bits = set(tags.get(258, [1]))
    formats = set(tags.get(339, [1]))
    # An extra band of the kind 0 has no stated meaning, and Pillow drops it.
    has_other_bands = tags.get(277, 1) != len(tiff.getbands()) or 0 in tags.get(338, [])
    if tiff.is_animated or _GDAL_NO_DATA in tags or has_other_bands:
        return False
    is_deep_grey = tiff.mode.startswith(("I;16", "F"))
    return (max(bits) <= 8 and formats == {1}) or (is_deep_grey and bits <= {16, 32})


def read_npy(path: str) -> Stored:
    """Read a .npy file of shape (H, W), (H, W, bands) or (bands, H, W)."""
    # Mapping the file checks its header against its size before any memory is allocated.
    values = np.load(path, mmap_mode="r")
    while values.ndim > 3 and len(values) == 1:
        values = values[0]
    if values.ndim not in (2, 3) or not values.size:
        raise ValueError(f"its shape is {values.shape}, not (H, W), (H, W, bands) or (bands, H, W)")
    if values.ndim == 3:
        first, middle, last = values.shape
        if first == middle == last > 4:
            raise ValueError(
                f"all its axes have length {first}, so any could be the bands; save it as TIFF"
            )
        is_square = middle in (first, last) and middle > 4
        if middle == last if is_square else first < last:
            values = np.moveaxis(values, 0, 2)
    _check_size(values.size, np.atleast_3d(values).shape[2])
    return from_array(np.array(values))


def read_deep_png(data: bytes) -> Stored:
    """Read a 16-bit PNG with several bands. Pillow gives one byte of each value at a time."""

    def unpacked(layout: str) -> np.ndarray:
        image = Image.open(io.BytesIO(data))
        image.tile = [image.tile[0]._replace(args=layout)]
        return np.array(image)

    mode = {2: "RGB", 4: "LA", 6: "RGBA"}[data[25]]
    if mode == "LA":  # Its two values fill the four bytes of an 8-bit RGBA pixel.
        values = unpacked("RGBA").view(">u2")
    else:
        values = unpacked(f"{mode};16B").astype(np.uint16) << 8 | unpacked(f"{mode};16L")
    return from_array(values, mode != "RGB")


def read_tiff(data: bytes) -> Stored:
    """Read every channel of every page as a band, in the file's order, leaving out thumbnails."""
    tifffile = require("tifffile", extra="tiff")
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        series = [s for s in file.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
        # Pages always have the layout (planes, depth, H, W, samples), whatever the axes are called.
        page = series[0].keyframe
        size = page.shaped[2:4]
        count = sum(each.size for each in series)
        if any(each.keyframe.shaped[2:4] != size for each in series):
            raise ValueError(
                "its pages differ in size; save the ones you mean in a file of their own"
            )
        _check_size(count, count // math.prod(size))
        values = np.dstack(
            [plane for s in series for plane in s.asarray().reshape(-1, *s.keyframe.shaped[2:])]
        )
        orientation = page.tags.valueof(274)
        no_data = page.tags.valueof(_GDAL_NO_DATA)
        has_alpha = values.shape[2] == page.samplesperpixel and page.extrasamples in ((1,), (2,))
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and values.shape[2] == 1:
            values = (page.colormap.T[values[..., 0]] >> 8).astype(np.uint8)
    if orientation in EXIF_TURNS:
        transposed, across, down = EXIF_TURNS[orientation]
        values = values.swapaxes(0, 1) if transposed else values
        values = values[:: -1 if down else 1, :: -1 if across else 1]
    return from_array(values, has_alpha, None if no_data is None else float(no_data))


def _check_size(values: int, bands: int) -> None:
    if bands > MAX_BANDS:
        raise ValueError(f"it has {bands:,} bands or pages, and the limit is {MAX_BANDS:,}")
    if values > MAX_VALUES:
        raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values; cut it into tiles")


def plain_jpeg_shape(data: bytes) -> tuple[int, int, int] | None:
    """Return (H, W, bands) of an 8-bit grey or RGB JPEG that has no orientation to apply.

    Pillow takes a seventh of a decoding to read a header. For every other file, including a damaged
    or oversized one, return None so that Pillow examines it.
    """
    shape = None
    position = 2
    while position + 10 <= len(data):
        lead, marker, length, bits, height, width, bands = struct.unpack_from(
            ">BBHBHHB", data, position
        )
        # The segment E1 holds Exif or XMP data, either of which may rotate the image.
        if lead != 0xFF or marker in (0xE1, 0xFF) or length < 2:
            break
        if marker == 0xDA:  # The pixels begin here.
            return shape
        # The segments C0 to C2 describe a baseline, extended or progressive frame.
        if 0xC0 <= marker <= 0xC2 and bits == 8 and bands in (1, 3):
            shape = (height, width, bands) if 0 < height * width <= MAX_PIXELS else None
        position += 2 + length
    return None
