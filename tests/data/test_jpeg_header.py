"""The quick reading of a JPEG's size, against Pillow."""

import io

import pytest
from PIL import Image

from toolkit.data.images.jpeg_header import plain_size


def jpeg(mode="RGB", **options):
    Image.new(mode, (300, 17)).save(file := io.BytesIO(), "JPEG", **options)
    return bytearray(file.getvalue())


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "L"}, {"progressive": True}, {"comment": b"\xff\xc0" * 9, "icc_profile": b"x"}],
)
def test_ordinary_files(options):
    assert plain_size(jpeg(**options)) == (17, 300)


def test_other_files_are_left_to_pillow():
    exif, whole = Image.Exif(), jpeg()
    exif[0x112] = 6
    assert plain_size(jpeg(exif=exif)) is None and plain_size(jpeg("CMYK")) is None
    assert all(plain_size(whole[:end]) is None for end in range(whole.index(b"\xff\xda")))
