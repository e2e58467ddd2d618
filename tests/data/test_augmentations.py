import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms.v2.functional import pad

from toolkit.data.images.transforms.erasing import Cutout, DualCutout, RandomErasing
from toolkit.data.images.transforms.geometric import HorizontalFlip, RandomCrop, RandomResizedCrop
from toolkit.data.images.transforms.mixing import CutMix, Mixup, Ricap


def draws_for(transform, count):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, transform.num_draws, generator=generator, dtype=torch.float64)


def noise(*shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8)


def boxes(blank):
    """The top, left, height and width of the one box that is true in each of (N, H, W)."""
    rows, columns = blank.any(2), blank.any(1)
    assert torch.equal(blank, rows[:, :, None] & columns[:, None, :])
    return rows.byte().argmax(1), columns.byte().argmax(1), rows.sum(1), columns.sum(1)


@pytest.mark.parametrize("channels", [1, 3])
def test_crop_takes_every_window_of_the_padded_image(channels):
    crop, images = RandomCrop(padding=2, fill=7), noise(300, channels, 5, 7)
    cropped, padded = crop(images, draws_for(crop, 300)), F.pad(images, (2, 2, 2, 2), value=7)
    windows = [padded[..., y : y + 5, x : x + 7] for y in range(5) for x in range(5)]
    matches = torch.stack([(window == cropped).flatten(1).all(1) for window in windows])
    assert matches.sum(0).eq(1).all() and matches.any(1).all()


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric"])
def test_crop_pads_images_and_masks_as_torchvision_does(mode):
    crop, images = RandomCrop(padding=2, padding_mode=mode), noise(30, 3, 5, 7)
    draws, padded = draws_for(crop, 30), pad(images, 2, padding_mode=mode)
    corners = zip(padded, (draws * 5).long(), strict=True)
    expected = torch.stack([image[:, y : y + 5, x : x + 7] for image, (y, x) in corners])
    assert torch.equal(crop(images, draws), expected)
    assert torch.equal(crop.move_masks(images[:, 0].long(), draws, 255), expected[:, 0].long())


def test_cutouts_fill_and_erasings_tries():
    cutout = Cutout(size=2, inside=True, fill=-1.5)
    assert cutout(torch.zeros(3, 1, 4, 4), draws_for(cutout, 3)).sum() == 3 * 4 * -1.5
    # A square fits into 8×32 pixels if it has under a quarter of the area: in half of the tries.
    for tries in 1, 3:
        erase = RandomErasing(p=1, scale=(0.1, 0.4), ratio=(1, 1), tries=tries)
        erased = erase(torch.full((2000, 1, 8, 32), -1.0), draws_for(erase, 2000))
        assert (erased >= 0).flatten(1).any(1).float().mean() == pytest.approx(
            1 - 0.5**tries, abs=0.04
        )


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_flip_mirrors_its_share_of_the_images(p):
    flip, images = HorizontalFlip(p), noise(1000, 3, 4, 5)
    result = flip(images.clone(), draws_for(flip, 1000))
    mirrored, kept = ((result == other).flatten(1).all(1) for other in (images.flip(3), images))
    assert (mirrored ^ kept).all()
    assert mirrored.float().mean() == pytest.approx(p, abs=0.04)


def test_resized_crop_boxes_are_distributed_like_torchvisions():
    from torchvision.transforms import RandomResizedCrop as Reference

    crop, image = RandomResizedCrop((8, 8)), torch.empty(1, 75, 100)
    ours = np.array([crop.box((75, 100), row) for row in draws_for(crop, 3000).tolist()])
    torch.manual_seed(0)
    theirs = np.array([Reference.get_params(image, crop.scale, crop.ratio) for _ in range(3000)])
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=1.5)
    assert ours.std(0) == pytest.approx(theirs.std(0), abs=1.5)
    assert (ours[:, :2] + ours[:, 2:]).max(0).tolist() == [75, 100]


def test_resized_crop_falls_back_to_the_centre_of_a_strip():
    crop = RandomResizedCrop((8, 8), scale=(0.9, 1.0))
    assert crop.box((3, 100), draws_for(crop, 1)[0].tolist()) == (0, 48, 3, 4)


def test_resized_crop_of_a_batch_equals_cutting_and_resizing_each():
    crop, images = RandomResizedCrop((12, 16)), noise(20, 3, 10, 14)
    draws = draws_for(crop, 20)
    for image, result, row in zip(images, crop(images, draws), draws.tolist(), strict=True):
        top, left, h, w = crop.box((10, 14), row)
        box = image[None, :, top : top + h, left : left + w].float()
        expected = F.interpolate(box, (12, 16), mode="bilinear")[0]
        torch.testing.assert_close(result.float(), expected, atol=0.51, rtol=0)


@pytest.mark.parametrize(
    ("size", "inside", "starts"), [(4, False, (-2, 7)), (3, False, (-1, 7)), (4, True, (0, 5))]
)
def test_cutout_reaches_exactly_the_published_positions(size, inside, starts):
    cutout = Cutout(size, inside=inside)
    top, left, h, w = boxes(cutout(torch.ones(500, 2, 9, 9), draws_for(cutout, 500))[:, 1] == 0)
    expected = {(max(s, 0), min(s + size, 9)) for s in range(starts[0], starts[1] + 1)}
    for start, length in (top, h), (left, w):
        assert set(zip(start.tolist(), (start + length).tolist(), strict=True)) == expected


def test_cutout_honours_its_probability():
    cutout = Cutout(4, p=0.25)
    result = cutout(torch.ones(1000, 1, 8, 8), draws_for(cutout, 1000))
    assert (result == 0).flatten(1).any(1).float().mean() == pytest.approx(0.25, abs=0.04)


def test_dual_cutout_cuts_two_views_of_one_image_independently():
    dual, images = DualCutout(4, inside=True), noise(50, 3, 12, 12).float() + 1
    views = dual(images.clone(), draws_for(dual, 50)).chunk(2, dim=1)
    for view in views:
        assert ((view == images) | (view == 0)).all()
        assert (view == 0).flatten(1).sum(1).eq(3 * 16).all()
    assert (views[0] != views[1]).flatten(1).any(1).sum() > 45


def test_random_erasing_fills_one_box_with_one_value():
    erasing = RandomErasing()
    result = erasing(torch.full((1000, 3, 32, 24), -1.0), draws_for(erasing, 1000))
    _, _, h, w = boxes(result[:, 0] != -1)
    erased, values = h > 0, result.flatten(1).amax(1)
    share = (h * w)[erased] / (32 * 24)
    assert erased.float().mean() == pytest.approx(0.5, abs=0.05)
    assert 0.01 < share.min() < 0.03 and 0.36 < share.max() <= 0.4
    assert h.max() < 32 and w.max() < 24
    assert ((result == -1) | (result == values[:, None, None, None])).all()
    assert values[erased].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("mixes", [[Mixup()], [CutMix()], [Ricap()], [CutMix(), Mixup()]])
def test_mixed_labels_equal_each_images_share_of_the_pixels(mixes):
    rng, own_shares = np.random.default_rng(0), []
    for _ in range(100):
        # Image i is 1 in channel i alone, so a channel's mean is that image's share.
        images, targets = torch.eye(6)[:, :, None, None].repeat(1, 1, 10, 14), torch.eye(6)
        for mix in mixes:
            images, targets = mix(images, targets, rng)
        torch.testing.assert_close(targets, images.mean((2, 3)))
        torch.testing.assert_close(targets.sum(1), torch.ones(6))
        own_shares.append(targets.diagonal().mean())
    assert np.mean(own_shares) < 0.8


def test_mixing_honours_its_probability():
    rng, targets = np.random.default_rng(0), torch.eye(8)
    results = [Mixup(p=0.3)(torch.ones(8, 1, 2, 2), targets, rng)[1] for _ in range(500)]
    assert np.mean([not torch.equal(r, targets) for r in results]) == pytest.approx(0.3, abs=0.06)
