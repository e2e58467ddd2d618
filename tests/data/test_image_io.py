import numpy as np
import pytest
import torch
from PIL import Image

from toolkit.data.images import decoding
from toolkit.data.images.decoding import ImageFile, read_image, to_tensor
from toolkit.utils import UserError

ORANGE = (200, 100, 50)


def palette_image():
    image = Image.new("P", (8, 6), 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "seen"),
    [
        ("rgb.JPG", Image.new("RGB", (8, 6), ORANGE), {}, ORANGE),
        ("progressive.jpg", Image.new("RGB", (8, 6), ORANGE), {"progressive": True}, ORANGE),
        ("grey.jpg", Image.new("L", (8, 6), 90), {}, (90,)),
        ("cmyk.jpg", Image.new("CMYK", (8, 6), (55, 155, 205, 0)), {}, ORANGE),
        ("cmyk.tif", Image.new("CMYK", (8, 6), (55, 155, 205, 0)), {"icc_profile": b"?"}, ORANGE),
        ("palette.png", palette_image(), {}, ORANGE),
        ("clear_palette.gif", palette_image(), {"transparency": 1}, (255, 255, 255)),
        ("half_clear.png", Image.new("RGBA", (8, 6), (0, 100, 255, 128)), {}, (127, 177, 255)),
        ("clear_grey.png", Image.new("LA", (8, 6), (0, 0)), {}, (255,)),
        ("bits.png", Image.new("1", (8, 6), 1), {}, (255,)),
        ("deep.png", Image.new("I;16", (8, 6), 90 * 257), {}, (90,)),
        ("deep.tif", Image.new("I;16B", (8, 6), 90 * 257), {}, (90,)),
        ("deep.pgm", Image.new("I", (8, 6), 90 * 257), {}, (90,)),
        ("floats.tif", Image.new("F", (8, 6), 0.2), {}, (51,)),
        ("really_png.jpg", Image.new("RGB", (8, 6), ORANGE), {"format": "PNG"}, ORANGE),
        ("größe 猫.webp", Image.new("RGB", (8, 6), ORANGE), {"lossless": True}, ORANGE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_load_as_a_viewer_shows_them(tmp_path, name, image, options, seen):
    image.save(tmp_path / name, **options)
    expected = torch.tensor(seen)[:, None, None].expand(-1, 6, 8)
    for source in ImageFile(tmp_path / name), read_image(tmp_path / name):
        torch.testing.assert_close(to_tensor(source).long(), expected, atol=2, rtol=0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    stored = np.zeros((16, 32), np.uint8)
    stored[:8, :8] = 255
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(stored).save(tmp_path / f"a.{suffix}", exif=exif, quality=100)
    upright, file = np.rot90(stored, turns), ImageFile(tmp_path / f"a.{suffix}")
    assert file.size == upright.shape
    for pixels in file.to_tensor(), to_tensor(file.to_pil()):
        assert np.array_equal(pixels[0] > 127, upright > 127)


@pytest.mark.parametrize(("shrink", "size"), [(1.9, (64, 96)), (2, (32, 48)), (7, (16, 24))])
def test_a_jpeg_is_never_decoded_smaller_than_asked(tmp_path, shrink, size):
    Image.new("RGB", (96, 64)).save(tmp_path / "a.jpg")
    assert ImageFile(tmp_path / "a.jpg").to_tensor(shrink).shape[1:] == size


@pytest.mark.parametrize("shrink", [1, 8])
@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
def test_a_cut_file_is_named(tmp_path, suffix, kept, shrink):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UserError, match=f"Cannot read the image .*cut.{suffix}"):
        ImageFile(path).to_tensor(shrink)


@pytest.mark.parametrize("side", [9000, 60000])
def test_the_pixel_limit_is_enforced_from_the_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(b"P5 %d %d 255\n" % (side, side))
    with pytest.raises(UserError, match=f"huge.pgm.*{decoding.MAX_PIXELS:,} pixels"):
        ImageFile(tmp_path / "huge.pgm").to_stored()


def test_postscript_is_not_interpreted(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.png", format="EPS")
    with pytest.raises(UserError, match="none of JPEG"):
        read_image(tmp_path / "a.png")


def test_other_types_are_refused():
    with pytest.raises(UserError, match="int64"):
        to_tensor(torch.zeros(1, 4, 4, dtype=torch.int64))
