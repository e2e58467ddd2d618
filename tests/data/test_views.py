"""Colour augmentations against torchvision's, and the loader of several views."""

import dataclasses
import itertools

import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset
from torchvision.transforms.v2 import functional as reference

from toolkit.config import build_component, get_cfg
from toolkit.data import (
    TRANSFORM_REGISTRY,
    BatchPlan,
    ImageFiles,
    ImageSpec,
    ResidentImages,
    View,
    build_view_loader,
)
from toolkit.utils import UserError

NAMES = ["color_jitter", "random_grayscale", "gaussian_blur", "random_solarize"]
SPEC = ImageSpec((16, 16), 3, (0.0,), (1.0,))
VIEWS = [View(), View(), View((8, 8), scale=(0.05, 0.1))]


def noise(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=dtype)


def transform(name, **arguments):
    return TRANSFORM_REGISTRY.get(name)(**arguments)


def applied(built, images):
    draws = noise(len(images), built.num_draws, dtype=torch.float64)
    return built(images.clone(), draws), draws


@pytest.mark.parametrize("bands", [1, 3])
def test_color_jitter_is_torchvisions_in_each_images_own_order(bands):
    images = noise(64, bands, 7, 9)
    images[:, :, 0] = images[:, :1, 0]  # grey pixels have no hue
    jitter = transform("color_jitter", brightness=0.8, contrast=0.6, saturation=1.5, hue=0.5)
    found, draws = applied(jitter, images)
    changes = [
        lambda image, u: reference.adjust_brightness(image, 0.2 + 1.6 * u),
        lambda image, u: reference.adjust_contrast(image, 0.4 + 1.2 * u),
        lambda image, u: reference.adjust_saturation(image, 2.5 * u),
        lambda image, u: reference.adjust_hue(image, u - 0.5),
    ]
    for image, result, row in zip(images, found, draws, strict=True):
        for kind in row[5:].argsort().tolist() if row[0] < 0.8 else ():
            image = changes[kind](image, row[1 + kind].item())
        torch.testing.assert_close(result, image, atol=5e-4, rtol=0)


def test_grey_blur_and_solarize_are_torchvisions():
    images = noise(32, 3, 15, 18)
    for name, p, change in [
        ("random_grayscale", 0.2, lambda image, row: reference.rgb_to_grayscale(image, 3)),
        ("random_solarize", 0.2, lambda image, row: reference.solarize(image, 0.5)),
        ("gaussian_blur", 0.5, lambda x, row: reference.gaussian_blur(x, 13, 0.1 + 1.9 * row[1])),
    ]:
        found, draws = applied(transform(name), images)
        assert 0 < (draws[:, 0] < p).sum() < len(images)
        for image, result, row in zip(images, found, draws.tolist(), strict=True):
            expected = change(image, row) if row[0] < p else image
            torch.testing.assert_close(result, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("bands", [1, 2, 3, 5])
@pytest.mark.parametrize("name", NAMES)
def test_bytes_and_floats_agree_on_any_number_of_bands(name, bands):
    built = transform(name, p=0.7, **({"hue": 0} if name == "color_jitter" and bands != 3 else {}))
    images = (noise(12, bands, 3, 6) * 255).to(torch.uint8)
    (as_bytes, draws), (as_floats, _) = applied(built, images), applied(built, images / 255)
    assert (as_bytes.dtype, as_floats.dtype) == (torch.uint8, torch.float32)
    assert (as_bytes - as_floats * 255).abs().max() <= 0.501
    assert as_bytes.equal(images) == (name == "random_grayscale" and bands == 1)
    torch.testing.assert_close(built(images[5:] / 255, draws[5:]), as_floats[5:])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("color_jitter", {"in_channels": 5}, "5 bands. Set hue to 0"),
        ("color_jitter", {"hue": 0.6}, "hue is 0.6.* from 0 to 0.5"),
        ("color_jitter", {"contrast": -1}, "contrast is -1.* at least 0"),
        ("gaussian_blur", {"sigma": (0, 1)}, "sigma must"),
        ("random_solarize", {"threshold": 128}, "threshold is 128.* from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(UserError, match=message):
        build_component(TRANSFORM_REGISTRY, {"NAME": name, "ARGS": arguments})


@pytest.fixture
def resident():
    """Red tells which image a pixel is from, and green where in it."""
    images = torch.zeros(12, 3, 16, 16, dtype=torch.uint8)
    images[:, 0] = 20 * torch.arange(12)[:, None, None]
    images[:, 1] = 16 * torch.arange(16)
    return ResidentImages(images, torch.arange(12), list("abcdefghijkl"))


@pytest.fixture
def files(resident, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(12)]
    for path, image in zip(paths, resident.images, strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).resize((40, 32)).save(path)
    return ImageFiles(paths, range(12), resident.classes)


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[index] for index in range(len(self.dataset)))


@pytest.fixture
def stream(resident):
    return Stream(resident)


def loader(dataset, plan, augmentations="[random_resized_crop, horizontal_flip]", *opts):
    cfg = get_cfg()
    cfg.merge_from_list(["INPUT.AUGMENTATIONS", augmentations, *opts])
    return build_view_loader(cfg, dataset, plan, SPEC, VIEWS)


@pytest.mark.parametrize("kind", ["resident", "files", "cached", "stream"])
def test_views_are_different_crops_of_the_labelled_image(kind, request):
    dataset = request.getfixturevalue(kind.replace("cached", "files"))
    built = loader(
        dataset, BatchPlan(6), "[random_resized_crop]", "DATASETS.CACHE", kind == "cached"
    )
    ((views, labels), count), *_ = next(built.steps(0))
    assert count == 6 and [tuple(view.shape[2:]) for view in views] == [(16, 16), (16, 16), (8, 8)]
    for view in views:
        assert (view[:, 0] * 255 - 20 * labels[:, None, None]).abs().max() < 0.01
    assert not any(first.equal(second) for first, second in zip(*views[:2], strict=True))
    widths = [view[:, 1].amax((1, 2)) - view[:, 1].amin((1, 2)) for view in views]
    assert widths[2].max() < 0.4 < widths[0].mean()


@pytest.mark.parametrize("kind", ["resident", "files"])
def test_a_step_is_the_same_however_it_is_reached_or_split(kind, request):
    dataset, plan = request.getfixturevalue(kind), BatchPlan(5, seed=3)
    listed = f"[random_resized_crop, horizontal_flip, {', '.join(NAMES)}]"
    *_, (whole,) = itertools.islice(loader(dataset, plan, listed).steps(0), 4)
    split = dataclasses.replace(plan, world_size=2, accumulation_steps=2, num_workers=1)
    parts = [
        chunk.batch
        for rank in (0, 1)
        for chunk in next(loader(dataset, dataclasses.replace(split, rank=rank), listed).steps(3))
    ]
    assert torch.cat([labels for _, labels in parts]).equal(whole.batch[1])
    for index, view in enumerate(whole.batch[0]):
        assert torch.cat([views[index] for views, _ in parts]).equal(view)


def test_torchvisions_transforms_draw_anew_for_each_view(resident):
    built = loader(resident, BatchPlan(6), "[random_resized_crop, {NAME: RandomInvert}]")
    views, _ = next(built.steps(0))[0].batch
    inverted = [view[:, 2, 0, 0].tolist() for view in views]
    assert inverted[0] != inverted[1]


def test_what_cannot_give_views_is_refused(resident):
    with pytest.raises(UserError, match="does not give one view"):
        loader(resident, BatchPlan(4), "[random_resized_crop, mixup]")
    with pytest.raises(UserError, match="must list random_resized_crop once"):
        loader(resident, BatchPlan(4), "[horizontal_flip]")
    with pytest.raises(UserError, match="has masks"):
        loader(ResidentImages(resident.images, resident.images[:, 2], ["a"]), BatchPlan(4))


def test_a_transform_that_seldom_fails_on_other_bands_is_refused_before_training():
    dataset = ResidentImages(noise(4, 5, 16, 16), torch.zeros(4, dtype=torch.long), ["a"])
    spec = ImageSpec((16, 16), 5, (0.0,), (1.0,), sample_type="float32")
    cfg = get_cfg()
    cfg.INPUT.AUGMENTATIONS = [{"NAME": "RandomGrayscale", "ARGS": {"p": 0.1}}]
    with pytest.raises(UserError, match=r"RandomGrayscale.* 5 band"):
        build_view_loader(cfg, dataset, BatchPlan(4), spec, [View(), View()])
