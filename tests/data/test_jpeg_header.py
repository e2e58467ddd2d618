"""The quick reading of a JPEG's size and pixels, against Pillow."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from toolkit.data import ImageFile
from toolkit.data.images import ops
from toolkit.data.images.stored import plain_jpeg_shape


def jpeg(mode="RGB", **options):
    Image.new(mode, (300, 17)).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "L"}, {"progressive": True}, {"comment": b"\xff\xc0" * 9, "icc_profile": b"x"}],
)
def test_ordinary_files(options):
    assert plain_jpeg_shape(jpeg(**options)) == (17, 300, len(options.get("mode", "RGB")))


def test_other_files_are_left_to_pillow():
    exif, whole = Image.Exif(), jpeg()
    exif[0x112] = 6
    assert plain_jpeg_shape(jpeg(exif=exif)) is None and plain_jpeg_shape(jpeg("CMYK")) is None
    assert all(plain_jpeg_shape(whole[:end]) is None for end in range(whole.index(b"\xff\xda")))


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}])
def test_the_pixels_are_pillows_and_the_padding_never_shows(tmp_path, mode, options):
    noise = np.random.default_rng(0).integers(0, 256, (21, 35, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(tmp_path / "a.jpg", **options)
    with Image.open(tmp_path / "a.jpg") as image:
        expected = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]
    found = ImageFile(tmp_path / "a.jpg").to_tensor()[None]
    assert torch.equal(found, expected)
    file = ImageFile(tmp_path / "a.jpg")
    for shrink in 2, 3.9, 7, 50:
        smaller = np.atleast_3d(file.to_pil(shrink))
        assert np.array_equal(file.to_tensor(shrink).permute(1, 2, 0), smaller)
    for method in "bilinear", "bicubic", "nearest":
        results = [ops.resize(x[..., 3:, 5:], (9, 40), method) for x in (found, expected)]
        assert torch.equal(*results)
