import math

import numpy as np
import torch
from pytest import approx
from torch.testing import assert_close

from toolkit_diffusion.augmentation import augment, draw_augmentations


def test_simple_draws_move_whole_pixels():
    image = torch.rand(1, 2, 8, 16, generator=torch.Generator().manual_seed(0))

    def warp(column=0, value=0.0):
        return augment(image, torch.eye(8)[column][None] * value)[0]

    assert_close(warp(), image)
    assert_close(warp(0, 1), image.flip(3))
    assert_close(warp(1, 1), image.flip(2))
    assert_close(warp(3, math.pi), image.flip(2, 3))
    assert_close(warp(6, 1)[..., 2:], image[..., :-2])  # an eighth of the width
    assert_close(warp(7, 1)[..., 1:, :], image[..., :-1, :])  # an eighth of the height
    assert_close(warp(6, 1)[..., 0], image[..., 2])  # reflected


def test_a_spot_goes_where_the_product_of_the_maps_sends_it():
    def turn(angle):
        return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])

    y, x = torch.meshgrid(torch.arange(48.0) - 23.5, torch.arange(64.0) - 31.5, indexing="ij")
    spot = torch.exp(-((x - 5) ** 2 + (y + 3) ** 2) / 4)
    moved, _ = augment(spot[None, None], torch.tensor([[1, 0, 0.5, 0.7, 0.4, 1.5, 0.3, 1]]))
    linear = np.diag([-1, 1]) * 2**0.1 @ turn(-0.7) @ turn(0.4) @ np.diag([2**0.3, 2**-0.3])
    expected = linear @ turn(-0.4) @ [5 + 0.3 * 64 / 8, -3 + 48 / 8]
    assert [float((moved * axis).sum() / moved.sum()) for axis in (x, y)] == approx(
        expected, abs=0.02
    )


def test_description():
    draws = torch.tensor([[1, 0, 0.5, math.pi / 2, math.pi, 2, 0.3, -1], [0] * 8])
    expected = torch.tensor([[1, 0, 0.5, -1, 1, -2, 0, 0.3, -1], [0] * 9])
    assert_close(augment(torch.zeros(2, 1, 4, 4), draws)[1], expected)


def test_how_often_each_change_is_drawn():
    torch.manual_seed(0)
    active = draw_augmentations(20_000, 0.2, torch.device("cpu")) != 0
    assert active.float().mean(0).tolist() == approx([0.5, 0.1, *[0.2] * 6], abs=0.012)
    assert torch.equal(active[:, 4], active[:, 5]) and torch.equal(active[:, 6], active[:, 7])
