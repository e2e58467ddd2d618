"""The figures here were measured on hysts/pytorch_image_classification, with the first stage of
its bottleneck networks widened as in the papers."""

import math
from unittest import mock

import pytest
import torch
import torchvision
from torch import nn

from toolkit.modeling import MODEL_REGISTRY, forward_features, get_head
from toolkit.modeling.zoo.shake_shake import Shake

RECIPE_OPTIONS = {"first_relu": False, "last_norm": True, "preact_stages": [True, False, False]}
PLAIN_DENSE = {"bottleneck": False, "compression": 1.0}


def build(name, num_classes=10, **args):
    return MODEL_REGISTRY.get(name)(num_classes=num_classes, **args)


def size(model):
    return sum(weight.numel() for weight in model.parameters())


def left_empty(tensor, **_):
    return tensor


def shapes_only(name, **args):
    with mock.patch.multiple(nn.init, kaiming_normal_=left_empty, kaiming_uniform_=left_empty):
        return build(name, **args)


def wave(shape):
    index = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64)
    return torch.sin(index**2).view(shape)


def with_fixed_weights(model):
    with torch.no_grad():
        for module in model.double().modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.weight.copy_(wave(module.weight.shape) / module.weight[0].numel() ** 0.5)
                if module.bias is not None:
                    module.bias.zero_()
    return model


@pytest.mark.parametrize(
    ("name", "args", "count"),
    [
        ("vgg", {}, 14_728_266),
        ("vgg", {"batch_norm": False}, 14_719_818),
        ("resnet", {"depth": 20}, 272_474),
        ("resnet", {"depth": 56}, 855_770),
        ("resnet", {"depth": 110}, 1_730_714),
        ("resnet", {"depth": 164, "bottleneck": True}, 1_704_154),
        ("preact_resnet", {"depth": 20}, 272_282),
        ("preact_resnet", {"depth": 110}, 1_730_522),
        ("preact_resnet", {"depth": 20, "width": 64}, 4_326_986),
        ("preact_resnet", {"depth": 56, **RECIPE_OPTIONS}, 857_594),
        ("preact_resnet", {"depth": 164, "bottleneck": True}, 1_703_258),
        ("preact_resnet", {"depth": 1001, "bottleneck": True}, 10_327_706),
        ("se_resnet", {"depth": 110}, 1_744_760),
        ("se_resnet", {"depth": 110, **RECIPE_OPTIONS}, 1_748_792),
        ("wrn", {"depth": 28, "widening": 10}, 36_479_194),
        ("wrn", {"depth": 16, "widening": 8}, 10_961_370),
        ("wrn", {"depth": 40, "widening": 2}, 2_243_546),
        ("densenet", {"depth": 40, **PLAIN_DENSE}, 1_059_298),
        ("densenet", {"depth": 100, **PLAIN_DENSE}, 7_083_538),
        ("densenet", {"depth": 100}, 769_162),
        ("densenet", {"depth": 250, "growth": 24}, 15_324_406),
        ("densenet", {"depth": 190, "growth": 40}, 25_624_430),
        ("pyramidnet", {"depth": 110, "alpha": 84}, 3_904_446),
        ("pyramidnet", {"depth": 110, "alpha": 270}, 28_485_477),
        ("pyramidnet", {"depth": 164, "alpha": 270, "bottleneck": True}, 27_216_021),
        ("pyramidnet", {"depth": 272, "alpha": 200, "bottleneck": True}, 26_210_842),
        ("resnext", {"cardinality": 4}, 17_562_442),
        ("resnext", {"cardinality": 8}, 34_426_698),
        ("resnext", {"cardinality": 16}, 68_155_210),
        ("shake_shake", {"width": 32}, 2_923_162),
        ("shake_shake", {"width": 96}, 26_192_922),
    ],
)
def test_cifar_parameter_counts(name, args, count):
    assert size(shapes_only(name, **args)) == count


@pytest.mark.parametrize(
    ("name", "args", "count"),
    [
        ("vgg", {"image_size": (224, 224)}, 138_365_992),
        ("resnet", {"depth": 18}, 11_689_512),
        ("resnet", {"depth": 34}, 21_797_672),
        ("resnet", {"depth": 50}, 25_557_032),
        ("densenet", {"depth": 121}, 7_978_856),
        ("resnext", {"depth": 50, "cardinality": 32, "group_width": 4}, 25_028_904),
        ("preact_resnet", {"depth": 18}, 11_687_848),
        ("pyramidnet", {"depth": 200, "alpha": 300}, 62_368_168),
    ],
)
def test_imagenet_parameter_counts(name, args, count):
    assert size(shapes_only(name, num_classes=1000, stem="imagenet", **args)) == count


SMALL_VGG = {"widths": [8, 8, 16, 16, 16], "blocks": [1, 1, 2, 2, 2]}
SMALL_RESNEXT = {"depth": 11, "cardinality": 2, "group_width": 4, "width": 16}
BOTTLENECK_20 = {"depth": 20, "bottleneck": True}
UNSHAKEN = {"shake_forward": False, "shake_backward": False}


@pytest.mark.parametrize(
    ("name", "args", "count", "logits"),
    [
        ("vgg", SMALL_VGG, 13_970, [-1.141706, -0.287787]),
        ("resnet", {"depth": 14}, 175_258, [-0.399731, 0.099077]),
        ("resnet", BOTTLENECK_20, 220_378, [0.225737, -0.219483]),
        ("preact_resnet", {"depth": 14}, 175_066, [-0.192387, 0.045312]),
        ("preact_resnet", BOTTLENECK_20, 219_482, [0.124329, -0.122404]),
        ("preact_resnet", {"depth": 14, **RECIPE_OPTIONS}, 175_514, [-0.200739, 0.074738]),
        ("se_resnet", {"depth": 14, "reduction": 4}, 180_722, [-0.200591, 0.060120]),
        ("wrn", {"depth": 16, "widening": 2}, 691_674, [-0.090474, 0.158201]),
        ("densenet", {"depth": 16}, 44_410, [-0.379068, 0.499259]),
        ("pyramidnet", {"depth": 14, "alpha": 24}, 97_746, [-0.295368, 0.243155]),
        ("pyramidnet", {**BOTTLENECK_20, "alpha": 24}, 98_426, [0.087530, -0.256504]),
        ("resnext", SMALL_RESNEXT, 69_082, [0.214262, -0.185975]),
        ("shake_shake", {"depth": 14, **UNSHAKEN}, 1_371_290, [-0.274999, 0.536775]),
    ],
)
def test_forward_fingerprints(name, args, count, logits):
    model = with_fixed_weights(build(name, **args))
    assert size(model) == count
    assert model(wave((2, 3, 32, 32)))[0, :2].tolist() == pytest.approx(logits, abs=1e-6)


@pytest.mark.parametrize("family", ["resnet", "densenet"])
def test_imagenet_types_compute_what_torchvision_does(family):
    if family == "resnet":
        ours = build(family, stem="imagenet", blocks=[1, 2, 1, 1], bottleneck=True)
        theirs = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 2, 1, 1], 10)
    else:
        ours = build(family, stem="imagenet", blocks=[2, 2, 2, 2], growth=4)
        theirs = torchvision.models.DenseNet(4, (2, 2, 2, 2), 8, num_classes=10)
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    images = wave((2, 3, 64, 96)).float()
    torch.testing.assert_close(ours(images), theirs(images))


TINY = {
    "vgg": {"widths": [4, 4, 4, 4], "image_size": (37, 51)},
    "resnet": {"width": 4},
    "preact_resnet": {"width": 4},
    "se_resnet": {"width": 4},
    "wrn": {"width": 4, "widening": 2, "dropout": 0.1},
    "densenet": {"growth": 4, "dropout": 0.1},
    "pyramidnet": {"width": 4, "alpha": 7},
    "resnext": {"width": 4, "cardinality": 2, "group_width": 2},
    "shake_shake": {"width": 5},
}


@pytest.mark.parametrize("stem", ["small", "imagenet"])
@pytest.mark.parametrize("name", TINY)
def test_any_channels_and_odd_oblong_images(name, stem, monkeypatch):
    monkeypatch.setitem(MODEL_REGISTRY.get("vgg").__globals__, "HIDDEN", 16)
    torch.manual_seed(0)
    model = build(name, num_classes=3, in_channels=5, stem=stem, blocks=[1] * 4, **TINY[name])
    features = forward_features(model, torch.randn(2, 5, 37, 51))
    assert features.logits.shape == (2, 3)
    torch.testing.assert_close(get_head(model)(features.embedding), features.logits)
    features.logits.square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    if name != "vgg":  # which is built for one size
        assert model(torch.randn(2, 5, 3, 2)).shape == (2, 3)


@pytest.mark.parametrize("image_size", [(28, 28), (37, 20), (3, 5)])
@pytest.mark.parametrize(
    ("name", "args"), [("vgg", SMALL_VGG), ("convnet", {}), ("convnet", {"neck": "average"})]
)
def test_flattening_models_follow_the_image_size(name, args, image_size):
    model = build(name, in_channels=1, image_size=image_size, **args)
    assert model(torch.zeros(2, 1, *image_size)).shape == (2, 10)


@pytest.mark.parametrize(("init", "fan"), [("fan_out", 64 * 9), ("fan_in", 32 * 9)])
def test_initial_weights(init, fan):
    torch.manual_seed(0)
    model = build("resnet", depth=8, init=init)
    weight = next(w for w in model.parameters() if w.shape == (64, 32, 3, 3))
    assert weight.std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.03)
    assert not model.head.bias.any()


@pytest.mark.parametrize("per_image", [True, False])
def test_shaking_draws_separately_for_each_pass(per_image):
    torch.manual_seed(0)
    shake = Shake(nn.Identity(), nn.Threshold(9, 0), True, True, per_image)  # α·x + (1-α)·0
    x = torch.ones(500, 1, 1, 1, requires_grad=True)
    alpha = shake(x)
    (beta,) = torch.autograd.grad(alpha.sum(), x)
    assert (alpha - beta).abs().mean() > 0.1
    for share in alpha, beta:
        assert share.std().item() == pytest.approx(12**-0.5 if per_image else 0, abs=0.02)
    assert (shake.eval()(x) == 0.5).all()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("resnet", {"depth": 21}, r"6n\+2, such as 20 or 26, not 21"),
        ("resnet", {"depth": 18}, "needs stem: imagenet"),
        ("resnet", {"depth": 2}, "such as 8 or 14"),
        ("resnet", {"depth": 20, "stem": "imagenet"}, r"\[18, 34\]"),
        ("resnet", {"blocks": []}, "blocks must be at least 1"),
        ("densenet", {"compression": 0}, "above 0"),
        ("wrn", {"depth": 20}, r"6n\+4"),
        ("preact_resnet", {"preact_stages": [True]}, "needs 3 flags"),
        ("vgg", {"widths": [8]}, "5 stages, but 1 widths"),
        ("convnet", {"pool_after": [5]}, "from 1 to 4"),
    ],
)
def test_impossible_shapes_are_explained(name, args, message):
    with pytest.raises(ValueError, match=message):
        build(name, **args)
