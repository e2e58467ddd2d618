import copy

import torch
from torch import nn

from toolkit.modeling import count_macs


def test_convolution_and_linear():
    model = nn.Sequential(nn.Conv2d(4, 6, 3, groups=2), nn.Flatten(), nn.Linear(6 * 36, 5))
    assert count_macs(model, torch.zeros(1, 4, 8, 8)) == 6 * 36 * 2 * 9 + 6 * 36 * 5


def test_attention_and_its_projections():
    tokens, width, hidden = 10, 16, 32
    layer = nn.TransformerEncoderLayer(width, 2, hidden, batch_first=True)
    expected = tokens * (4 * width**2 + 2 * tokens * width + 2 * width * hidden)
    assert count_macs(layer, [torch.zeros(1, tokens, width)]) == expected
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.mkldnn.enabled


def test_recurrent_layers():
    assert count_macs(nn.LSTM(3, 5), torch.zeros(7, 1, 3)) == 7 * 4 * 5 * (3 + 5)


def test_nothing_is_disturbed():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model.register_forward_hook(lambda module, inputs, output: output + torch.rand(1))
    state, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    count_macs(model, torch.ones(1, 3))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and torch.equal(rng, torch.get_rng_state())
