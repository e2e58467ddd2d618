"""Pixels keep their information, whatever their depth and however many bands they have."""

import json
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from toolkit.config import get_cfg
from toolkit.data import (
    BatchPlan,
    ImageFile,
    ImageSpec,
    build_dataset,
    build_image_loader,
    describe_images,
    image_eval_batches,
)
from toolkit.data.images import describing
from toolkit.utils import UserError

RNG = np.random.default_rng(0)
BANDS = RNG.integers(0, 4096, (6, 8, 5), np.uint16)


def write(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".png":
        Image.fromarray(values).save(path)
    else:
        tifffile.imwrite(path, values, **options)
    return path


def described(folder, images, *opts, suffix=".tif", model=None, **options):
    for index, values in enumerate(images):
        write(folder / "ab"[index % 2] / f"{index // 2:02}{suffix}", values, **options)
    cfg = get_cfg()
    cfg.merge_from_list(list(opts))
    dataset = build_dataset(cfg, folder)
    return cfg, dataset, describe_images(cfg, dataset, model)


def stored_values(spec, images):
    """Undo the preprocessing by its documented formula. Returns (N, H, W, C)."""
    low, high = np.array(spec.value_range or [(0, 255)]).T
    return (images.permute(0, 2, 3, 1).double().numpy() * spec.std + spec.mean) * (high - low) + low


def evaluated(dataset, spec):
    return torch.cat([images for images, _ in image_eval_batches(dataset, BatchPlan(4), spec)])


@pytest.mark.parametrize("suffix", [".tif", ".npy"])
@pytest.mark.parametrize(
    ("kind", "start", "step"),
    [
        *(("int8", -100, 1), ("uint16", 140, 1), (">u2", 140, 1), ("int16", -1000, 1)),
        *(("uint32", 2**31, 1), ("int32", -(2**30), 1), ("int64", 2**40, 1), ("uint64", 7, 1)),
        *(("float16", 300, 1), ("float32", 0, 1e-9), ("float64", 1e9, 0.01)),
    ],
)
def test_every_level_reaches_the_model(tmp_path, suffix, kind, start, step):
    levels = np.arange(192).reshape(4, 6, 8)[[0, 2, 1, 3]]
    _, dataset, spec = described(tmp_path, (start + step * levels).astype(kind), suffix=suffix)
    found = (stored_values(spec, evaluated(dataset, spec)) - start) / step
    assert np.array_equal(found.round().ravel(), np.arange(192))
    assert spec.value_range == (pytest.approx((start, start + 191 * step)),)


def as_separate_pages(path):
    with tifffile.TiffWriter(path) as file:
        for band in BANDS.transpose(2, 0, 1):
            file.write(band)
        file.write(BANDS[::2, ::2, 0], subfiletype=1)  # a thumbnail


def as_pillow_pages(path):
    first, *rest = map(Image.fromarray, BANDS.transpose(2, 0, 1).copy())
    first.save(path, save_all=True, append_images=rest)


GREY = {"photometric": "minisblack"}
FIRST = BANDS.transpose(2, 0, 1)
LAYOUTS = {
    "samples.tif": lambda path: write(path, BANDS, planarconfig="contig", **GREY),
    "planes.tif": lambda path: write(path, FIRST, planarconfig="separate", **GREY),
    "pages.tif": lambda path: write(path, FIRST, **GREY),
    "imagej.tif": lambda path: write(path, FIRST, imagej=True),
    "ome.tif": lambda path: write(path, FIRST, ome=True, metadata={"axes": "CYX"}, **GREY),
    "lzw.tif": lambda path: write(path, FIRST, compression="lzw", bigtiff=True, **GREY),
    "turned.tif": lambda path: write(
        path, np.rot90(FIRST, 1, (1, 2)), extratags=[(274, "H", 1, 6, False)], **GREY
    ),
    "separate.tif": as_separate_pages,
    "pillow.tif": as_pillow_pages,
    "first.npy": lambda path: write(path, FIRST),
    "last.npy": lambda path: write(path, BANDS),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_all_bands_are_read_in_every_layout(tmp_path, name):
    LAYOUTS[name](tmp_path / name)
    assert np.array_equal(ImageFile(tmp_path / name).to_stored().values, BANDS)


def test_sixteen_bit_colour_and_packed_twelve_bits_keep_their_low_bits(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rgb = BANDS[..., :3]
    for bands, colour_type in (2, 4), (3, 2), (4, 6):
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in BANDS[..., :bands])
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 6, 16, colour_type, 0, 0, 0))
        body = chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
        assert np.array_equal(ImageFile(tmp_path / "a.png").to_stored().values, BANDS[..., :bands])
    path = write(tmp_path / "a.tif", rgb, photometric="rgb")
    assert np.array_equal(ImageFile(path).to_stored().values, rgb)
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(np.ascontiguousarray(rgb)))
    with pytest.raises(UserError, match="deep colour JPEG2000 is not read"):
        ImageFile(tmp_path / "a.jp2").to_stored()

    # Two 12-bit values fill three bytes. The file is written as 8 bits, and then relabelled.
    grey = BANDS[..., 0]
    bits = np.unpackbits(grey.astype(">u2").view(np.uint8).reshape(6, 8, 2), axis=2)[..., 4:]
    path = write(tmp_path / "b.tif", np.packbits(bits.reshape(6, -1), axis=1), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(8)
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    assert np.array_equal(ImageFile(path).to_stored().values[..., 0], grey)


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        (".png", {}),
        (".tif", {"photometric": "rgb"}),
        (".tif", {"photometric": "rgb", "extrasamples": [0]}),
    ],
)
def test_a_fourth_band_reaches_even_a_pretrained_model(tmp_path, suffix, options):
    tiles = RNG.integers(0, 256, (2, 6, 8, 4), np.uint8)
    model = {"image_size": (6, 8), "in_channels": 3, "mean": (0.4,) * 3, "std": (0.2,) * 3}
    _, dataset, spec = described(tmp_path, tiles, suffix=suffix, model=model, **options)
    assert np.array_equal(stored_values(spec, evaluated(dataset, spec)).round(), tiles)
    with pytest.raises(UserError, match=r"rgb.png has 3 band.*takes 4"):
        spec.preprocess(write(tmp_path / "rgb.png", tiles[0, ..., :3]))


def test_real_transparency_is_still_put_on_white(tmp_path):
    logos = np.zeros((2, 6, 8, 4), np.uint8)
    logos[:, :3, :, 3] = 255
    _, dataset, spec = described(tmp_path, logos, suffix=".png")
    seen = stored_values(spec, evaluated(dataset, spec)).round()
    assert seen.shape[3] == 3 and (seen[:, :3] == 0).all() and (seen[:, 3:] == 255).all()


def test_a_last_band_is_not_given_up_on_a_sample_of_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr(describing, "_MEASURED_IMAGES", 2)
    tiles = RNG.integers(1, 255, (6, 6, 8, 4), np.uint8)
    tiles[[0, 5], ..., 3] = 255  # Only these two are measured.
    cfg, _, spec = described(tmp_path / "measured", tiles, suffix=".png")
    assert spec.in_channels == 4
    tiles[[1, 2, 3], ..., 3] = 255
    assert described(tmp_path / "transparent", tiles, suffix=".png")[2].in_channels == 3
    with pytest.raises(UserError, match=r"INPUT.CHANNELS 4 to keep it, or 3"):
        described(tmp_path / "tiff", tiles, photometric="rgb")

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Image.fromarray, tiles)

    with pytest.raises(UserError, match=r"INPUT.CHANNELS 4 to keep it, or 3"):
        describe_images(cfg, Stream())


def test_bands_and_ranges_can_be_chosen(tmp_path):
    opts = "INPUT.BANDS", "[4, 0]", "INPUT.RANGE", "[[0, 2000], [1000, 5000]]"
    opts += "INPUT.MEAN", "0", "INPUT.STD", "1"
    _, dataset, spec = described(tmp_path, [BANDS] * 2, *opts, suffix=".npy")
    expected = ((BANDS[..., [4, 0]] - [0.0, 1000]) / [2000, 4000]).clip(0, 1)
    for spec in spec, ImageSpec.from_info(spec.to_info()):  # noqa: B020
        np.testing.assert_allclose(
            evaluated(dataset, spec)[0].permute(1, 2, 0), expected, atol=1e-6
        )


@pytest.mark.parametrize("marker", [np.nan, np.inf])
def test_values_that_are_not_finite_do_not_stretch_the_range(tmp_path, marker):
    images = RNG.uniform(100, 200, (4, 8, 8)).astype(np.float32)
    images[:, :2] = marker
    _, dataset, spec = described(tmp_path, images)
    assert spec.value_range == ((images[:, 2:].min(), images[:, 2:].max()),)
    assert evaluated(dataset, spec).abs().max() < 10


@pytest.mark.parametrize("measured", [1, 256])
def test_rare_peaks_and_unmeasured_levels_are_not_clipped(tmp_path, monkeypatch, measured, caplog):
    monkeypatch.setattr(describing, "_MEASURED_IMAGES", measured)
    images = RNG.integers(100, 164, (4, 8, 8), np.uint16)
    images[1, 0, :4] = 0, 400, 1000, 60000
    _, dataset, spec = described(tmp_path, images)
    spec = ImageSpec.from_info(json.loads(json.dumps(spec.to_info(), allow_nan=False)))
    found = stored_values(spec, evaluated(dataset, spec)).round()[..., 0]
    assert np.array_equal(found, images[[0, 2, 1, 3]]) and not caplog.text


@pytest.mark.parametrize("measured", [1, 256])
def test_a_marker_that_would_drown_the_pixels_is_refused(tmp_path, monkeypatch, measured):
    monkeypatch.setattr(describing, "_MEASURED_IMAGES", measured)
    images = RNG.uniform(100, 200, (2, 8, 8)).astype(np.float32)
    images[1, :2] = -3.4e38
    with pytest.raises(UserError, match=r"save it as NaN, or set INPUT.RANGE"):
        evaluated(*described(tmp_path, images)[1:])
    _, dataset, spec = described(tmp_path, images, "INPUT.RANGE", "[100, 200]")
    assert evaluated(dataset, spec).abs().max() < 10


def test_a_stored_run_clips_as_it_did(tmp_path):
    info = {"image_size": [1, 1], "in_channels": 1, "mean": [0], "std": [1], "clip": [-1, 2]}
    spec = ImageSpec.from_info(info | {"value_range": [[100, 163]], "sample_type": "uint16"})
    assert spec.preprocess(np.full((1, 1), 700, np.uint16)).item() == 2


@pytest.mark.parametrize("suffix", [".png", ".npy"])
def test_one_colour_image_among_grey_ones_keeps_its_colour(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(describing, "_MEASURED_IMAGES", 1)
    grey, colour = np.zeros((6, 8), np.uint8), RNG.integers(0, 256, (6, 8, 3), np.uint8)
    assert described(tmp_path, [grey] * 3, suffix=suffix)[2].in_channels == 1
    cfg, dataset, spec = described(tmp_path, [grey, grey, colour], suffix=suffix)
    assert spec.in_channels == 3
    assert describe_images(cfg, [dataset[i] for i in range(3)]).in_channels == 3


def test_the_cache_keeps_a_deep_photo_among_shallow_ones(tmp_path):
    deep = RNG.integers(30000, 30100, (4, 4), np.uint16)
    opts = "DATASETS.CACHE", True, "INPUT.MEAN", "0", "INPUT.STD", "1"
    cfg, dataset, spec = described(tmp_path, [np.full((4, 4), 51, np.uint8), deep], *opts)
    plan = BatchPlan(2, test_batch_size=1)
    images, labels = next(build_image_loader(cfg, dataset, plan, spec).steps(0))[0].batch
    shallow, found = images[labels.argsort(), 0].numpy()
    assert np.array_equal((found * 65535).round(), deep) and np.allclose(shallow, 0.2)


def test_a_tiffs_last_band_is_not_guessed_away(tmp_path):
    tiles = np.zeros((2, 6, 8, 4), np.uint8)
    tiles[:, :3, :, 3] = 255
    with pytest.raises(UserError, match=r"INPUT.CHANNELS 4 to keep it, or 3"):
        described(tmp_path, tiles, photometric="rgb")


def test_a_declared_no_data_value_is_left_out(tmp_path):
    images = RNG.integers(100, 200, (2, 8, 8), np.uint16)
    images[:, 0] = 0
    _, _, spec = described(tmp_path, images, extratags=[(42113, "s", 0, "0", False)])
    assert (
        spec.value_range[0][0] >= 100
        and not spec.decode(ImageFile(tmp_path / "a/00.tif"))[0, 0].any()
    )


def test_rare_bright_spots_and_bands_in_other_units_keep_their_contrast(tmp_path):
    images = RNG.uniform(0, 1, (20, 130, 130, 2)).astype(np.float32)
    images[:, 1, 1, 1] = np.linspace(3000, 6000, 20)
    _, _, spec = described(tmp_path, images, suffix=".npy")
    np.testing.assert_allclose(spec.value_range, [(0, 1), (0, 6000)], atol=1e-3)


@pytest.mark.parametrize("extra", [(), ("DATASETS.CACHE", True)])
@pytest.mark.parametrize("workers", [0, 1])
def test_training_batches_hold_the_stored_values(tmp_path, extra, workers):
    flip = "INPUT.AUGMENTATIONS", "[{NAME: RandomVerticalFlip, ARGS: {p: 1}}]"
    cfg, dataset, spec = described(tmp_path, [BANDS] * 2, *flip, *extra, suffix=".npy")
    (chunk,) = next(
        build_image_loader(cfg, dataset, BatchPlan(2, num_workers=workers), spec).steps(0)
    )
    assert np.array_equal(stored_values(spec, chunk.batch[0]).round()[0], BANDS[::-1])


@pytest.mark.parametrize("name", ["ColorJitter", "Grayscale", "RandomGrayscale", "RandAugment"])
def test_a_transform_for_photos_is_refused_by_name_before_training(tmp_path, name):
    arguments = "{saturation: 0.5}" if name == "ColorJitter" else "{}"
    opts = "INPUT.AUGMENTATIONS", f"[{{NAME: {name}, ARGS: {arguments}}}]"
    cfg, dataset, spec = described(tmp_path, [BANDS] * 2, *opts, suffix=".npy")
    with pytest.raises(UserError, match=f"{name}.* 5 band"):
        build_image_loader(cfg, dataset, BatchPlan(2), spec)


@pytest.mark.parametrize(
    ("images", "opts", "message"),
    [
        ([BANDS, BANDS, BANDS[..., :2]], (), r"a/01.npy has 2 band"),
        (
            [BANDS[..., 0], BANDS[..., 0].astype(np.uint8)],
            (),
            r"a/00.npy holds uint16.*INPUT.RANGE",
        ),
        ([BANDS], ("INPUT.BANDS", "[5]"), "asks for band 5"),
        ([BANDS], ("INPUT.CHANNELS", "3"), "INPUT.BANDS"),
        ([BANDS], ("INPUT.RANGE", "[9, 1]"), "INPUT.RANGE must be"),
        ([BANDS], ("INPUT.RANGE", "4095"), "INPUT.RANGE must be"),
        ([np.array([[{}]])], (), "Cannot read the image .*00.npy"),
        ([np.zeros(5)], (), "its shape is"),
        ([np.zeros((4, 4), complex)], (), "not real numbers"),
        ([np.full((4, 4), np.nan)], (), "nothing but NaN"),
    ],
)
def test_a_misfit_is_named(tmp_path, images, opts, message):
    with pytest.raises(UserError, match=message):
        described(tmp_path, images, *opts, suffix=".npy")


def test_a_stored_run_keeps_reading_as_a_viewer_and_says_so(tmp_path, caplog):
    from toolkit.data.images.decoding import _warn_of_loss

    _warn_of_loss.cache_clear()
    _, dataset, _ = described(
        tmp_path,
        [np.full((4, 4), 514, np.uint16)] * 2,
    )
    spec = ImageSpec((4, 4), 1, 0, 1)  # Such a run has stored no `sample_type`.
    assert (stored_values(spec, evaluated(dataset, spec)).round() == 2).all()
    assert "loses most of the levels" in caplog.text


def test_a_photos_preprocessing_has_the_text_that_stored_digests_were_made_of():
    assert repr(ImageSpec((2, 3), 1, 0.5, 0.25, sample_type="uint8")) == (
        "ImageSpec(image_size=(2, 3), in_channels=1, mean=(0.5,), std=(0.25,), "
        "crop_fraction=1.0, interpolation='bilinear')"
    )
    assert "value_range=((0.0, 9.0),)" in repr(ImageSpec((2, 3), 1, 0, 1, value_range=(0, 9)))
