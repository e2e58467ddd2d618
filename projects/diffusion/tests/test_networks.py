from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from toolkit_diffusion import Condition
from toolkit_diffusion.networks import DiffusionTransformer, DiffusionUNet, Hourglass
from toolkit_diffusion.networks.unet import resample

FACTS = {"num_classes": 3, "condition_channels": 2, "token_width": 6, "augmented": True}
SMALL = {"in_channels": 3, "image_size": (8, 12), "mapping_width": 8, "dropout": 0.5, **FACTS}
BUILDERS = {
    "unet": lambda: DiffusionUNet(**SMALL, channels=[8, 16], depths=[1, 2], patch_size=2),
    "transformer": lambda: DiffusionTransformer(**SMALL, width=16, depth=2, head_width=8),
    "hourglass": lambda: Hourglass(
        **SMALL, patch_size=2, widths=[8, 16], depths=[1, 1], windows=[2, 0], head_width=8
    ),
}


@pytest.fixture(params=BUILDERS)
def untrained(request):
    torch.manual_seed(0)
    return BUILDERS[request.param]().eval()


@pytest.fixture
def predict(untrained):
    """The output for a condition, once no layer is zero any more."""
    for parameter in untrained.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x, sigma = torch.randn(2, 3, 8, 12), torch.tensor([0.3, 2.0])
    return lambda condition: untrained(x, sigma, condition)


@pytest.fixture
def condition(untrained):
    padding = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 1]])
    image, tokens = torch.randn(2, 2, 8, 12), torch.randn(2, 4, 6)
    return Condition(torch.tensor([0, 2]), image, tokens, padding, torch.randn(2, 9))


def test_parameter_counts_match_k_diffusion():
    def count(**options):
        with torch.device("meta"):
            network = DiffusionUNet(1, (28, 28), augmented=True, **options)
        return sum(parameter.numel() for parameter in network.parameters())

    small = {"mapping_width": 64, "depths": [1, 1, 1], "channels": [32, 32, 64]}
    assert [count(), count(**small), count(**small, token_width=16)] == [19598849, 324481, 350721]


def test_resampling_filters():
    rows = torch.arange(4.0).expand(1, 2, 4, 4)
    assert resample(rows, up=False)[0, 1, 0].tolist() == [0.75, 2.25]
    assert resample(rows, up=True)[0, 1, 3].tolist() == [
        0.25,
        0.25,
        0.75,
        1.25,
        1.75,
        2.25,
        2.75,
        2.75,
    ]


def test_output_starts_at_zero(untrained, condition):
    output = untrained(torch.randn(2, 3, 8, 12), torch.ones(2), condition)
    assert torch.equal(output, torch.zeros(2, 3, 8, 12))


@pytest.mark.parametrize("part", ["labels", "image", "tokens", "padding", "augmentation"])
def test_every_condition_matters(predict, condition, part):
    assert not torch.allclose(predict(condition), predict(replace(condition, **{part: None})))


def test_padded_tokens_are_ignored(predict, condition):
    spoiled = condition.tokens.masked_fill(condition.padding.bool()[..., None], torch.nan)
    changed = replace(condition, tokens=spoiled, padding=condition.padding.bool())
    assert torch.equal(predict(changed), predict(condition))


@pytest.mark.parametrize("padded", [True, False])
def test_a_dropped_row_is_the_null_condition(predict, condition, padded):
    condition = condition if padded else replace(condition, padding=None)
    mixed = predict(condition.dropped(torch.tensor([True, False])))
    assert_close(mixed[0], predict(Condition(augmentation=condition.augmentation))[0])
    assert_close(mixed[1], predict(condition)[1])


def test_dropout_acts_in_training_only(untrained, predict, condition):
    assert torch.equal(predict(condition), predict(condition))
    untrained.train()
    assert not torch.equal(predict(condition), predict(condition))


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (DiffusionUNet, {"image_size": (28, 30)}, "28x30 .* multiple of 4"),
        (DiffusionUNet, {"image_size": (4, 28)}, "at least 8"),
        (DiffusionUNet, {"depths": [1]}, "one positive entry"),
        (DiffusionUNet, {"self_attention": [3]}, "levels are 0 to 2"),
        (DiffusionUNet, {"token_width": 4, "cross_attention": []}, "names no level"),
        (DiffusionTransformer, {"image_size": (28, 30)}, "patches of 4"),
        (Hourglass, {}, "28x28 .* multiple of 64"),
        (Hourglass, {"windows": [7, 0]}, "windows is .* one entry for each"),
        (Hourglass, {"head_width": 48}, "divides each of the widths"),
    ],
)
def test_impossible_designs_are_refused(network, options, message):
    with pytest.raises(ValueError, match=message):
        network(**{"in_channels": 1, "image_size": (28, 28), **options})
