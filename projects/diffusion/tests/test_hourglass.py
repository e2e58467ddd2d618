"""The hourglass's attention, against the same thing written out token by token."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from toolkit_diffusion.networks import Hourglass
from toolkit_diffusion.networks.hourglass import merge, split
from toolkit_diffusion.networks.window_attention import WindowAttention


@pytest.mark.parametrize(("window", "shift"), [(0, 0), (3, 0), (3, 1), (6, 3)])
def test_attention_equals_masked_attention_over_the_whole_grid(window, shift):
    torch.manual_seed(0)
    layer, x = WindowAttention(32, 16, window, shift, 0), torch.randn(2, 6, 12, 32)
    torch.nn.init.eye_(layer.out.weight)
    layer.scale.data = torch.tensor([10.0, 3.0])
    cells = torch.tensor(list(itertools.product(range(6), range(12))))
    positions = (cells + 0.5) / 6 - torch.tensor([0.5, 1])
    homes = (cells + shift) // (window or 99)
    hidden = (homes[:, None] != homes).any(dim=-1)
    projected = layer.query_key_value(x).view(2, 72, 3, 2, 16)
    heads = []
    for head in range(2):
        query, key, value = projected[:, :, :, head].unbind(2)
        frequencies = math.pi * 10 ** (torch.tensor([head, head + 2]) / 4)
        turns = torch.exp(1j * (positions[:, :, None] * frequencies).flatten(1))
        query, key = F.normalize(query, dim=-1), F.normalize(key, dim=-1)
        first, second = (torch.complex(t[..., :4], t[..., 4:8]) * turns for t in (query, key))
        cosines = (first @ second.mH).real + query[..., 8:] @ key[..., 8:].mT
        heads.append(
            (layer.scale[head] * cosines).masked_fill(hidden, -math.inf).softmax(-1) @ value
        )
    expected = torch.cat(heads, dim=-1).view(x.shape)
    assert_close(layer(x), expected, atol=1e-4, rtol=0)


def test_odd_layers_are_shifted_counting_on_from_the_way_down():
    network = Hourglass(
        1, (16, 16), None, widths=[8, 8], depths=[3, 2], windows=[4, 0], head_width=8
    )
    layers = [*network.down[0], *network.down[1], *network.up[0]]
    assert [layer.attention.shift for layer in layers] == [0, 2, 0, 0, 0, 2, 0, 2]


def test_merging_joins_neighbours_and_splitting_undoes_it():
    grid = torch.arange(24).view(1, 4, 6, 1)
    assert merge(grid, 2)[0, 1, 2].tolist() == [16, 17, 22, 23]
    assert torch.equal(split(merge(grid, 2), 2), grid)
