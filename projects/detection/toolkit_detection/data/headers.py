"""Reading each image's size and EXIF orientation before training, and finding broken files."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from PIL import ExifTags, Image

from toolkit.data import read_image
from toolkit.utils import UserError

from .orientation import swaps_sides, turns

_DECODE_ALL_BELOW = 100 * 2**20  # bytes, which take a few seconds to decode
_END_OF_JPEG = b"\xff\xd9"
_FILES_PER_JOB = 256


class Header(NamedTuple):
    """The upright size, the EXIF orientation (1 for none), and whether values exceed 8 bits."""

    height: int
    width: int
    orientation: int = 1
    is_deep: bool = False


def read_headers(paths: Sequence[str], decode_all: bool) -> list[Header | str]:
    """For each file, its header, or a message that says why the file cannot be read.

    Decoding all of COCO would take minutes at every start. In a large dataset, a JPEG is therefore
    accepted without decoding if it has a valid header and an end marker, unless `decode_all` is
    set.
    """
    decode_all = decode_all or sum(map(_file_size, paths)) < _DECODE_ALL_BELOW

    def read_from(start: int) -> list[Header | str]:
        return [_read(path, decode_all) for path in paths[start : start + _FILES_PER_JOB]]

    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        jobs = pool.map(read_from, range(0, len(paths), _FILES_PER_JOB))
        return [header for job in jobs for header in job]
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the rest


def _read(path: str, decode: bool) -> Header | str:
    try:
        if not decode and (header := _whole_jpeg(path)):
            return header
        width, height = read_image(path).size
    except UserError as error:
        return str(error)
    try:
        with Image.open(path) as image:
            return Header(height, width, _orientation(image), image.mode[0] in "IF")
    except OSError:  # a scientific TIFF, which Pillow does not open
        return Header(height, width, is_deep=True)


def _whole_jpeg(path: str) -> Header | None:
    try:
        with open(path, "rb") as file, Image.open(file, formats=["JPEG"]) as image:
            orientation = _orientation(image)
            height, width = image.size if swaps_sides(orientation) else image.size[::-1]
            file.seek(-len(_END_OF_JPEG), os.SEEK_END)
            return Header(height, width, orientation) if file.read() == _END_OF_JPEG else None
    except (OSError, ValueError, Image.DecompressionBombError):
        return None  # the caller then decodes the file, which reports the exact fault


def _orientation(image: Image.Image) -> int:
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(tag) if turns(tag) else 1


def _file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
