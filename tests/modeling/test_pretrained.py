import copy
import urllib.error

import pytest
import timm
import torch
import torchvision
from torch import nn

from toolkit.config import build_component
from toolkit.modeling import (
    MODEL_REGISTRY,
    forward_features,
    get_head,
    model_preprocessing,
    skip_pretrained_weights,
)
from toolkit.utils import UserError

IMAGENET = {"in_channels": 3, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SMALL = "torchvision/shufflenet_v2_x0_5"


def build(name, num_classes=3, image_size=(32, 32), **args):
    facts = {"num_classes": num_classes, "in_channels": 3, "image_size": image_size}
    return build_component(MODEL_REGISTRY, {"NAME": name, "ARGS": args}, "MODEL", **facts)


def images(height=32, width=32):
    return torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def published(monkeypatch):
    """Stands in for torchvision's downloads: it serves the state put in it, or is offline."""
    states = []

    def download(*args, **kwargs):
        if not states:
            raise urllib.error.URLError("offline")
        return states[0]

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", download)
    return states


@pytest.mark.parametrize(
    ("name", "side", "fraction", "interpolation"),
    [
        ("timm/resnet18.a1_in1k", 224, 0.95, "bicubic"),
        ("torchvision/resnet50", 224, 224 / 232, "bilinear"),
        ("TorchVision/ResNet50.imagenet1k_v1", 224, 0.875, "bilinear"),
        ("torchvision/inception_v3", 299, 299 / 342, "bilinear"),
    ],
)
def test_preprocessing(name, side, fraction, interpolation):
    own = {"image_size": [side, side], "crop_fraction": fraction, "interpolation": interpolation}
    assert model_preprocessing(name) == {**IMAGENET, **own}
    assert model_preprocessing("resnet") == {}


@pytest.mark.parametrize("num_classes", [3, 1000])
@pytest.mark.parametrize("architecture", ["mnasnet0_5", "squeezenet1_1"])
def test_torchvision_weights_fill_all_but_a_new_head(architecture, num_classes, published):
    source = torchvision.models.get_model(architecture)
    published.append(source.state_dict())
    model = build(f"torchvision/{architecture}", num_classes).eval()
    source.eval()
    ours, theirs = forward_features(model, images()), forward_features(source, images())
    assert ours.logits.shape == (2, num_classes) and torch.equal(ours.embedding, theirs.embedding)
    assert torch.equal(ours.logits, theirs.logits) == (num_classes == 1000)


def test_offline_is_explained_and_a_rebuild_needs_no_download():
    with pytest.raises(UserError, match=r"could not be downloaded.*MODEL\.WEIGHTS"):
        build(SMALL)
    with skip_pretrained_weights():
        assert get_head(build(SMALL)).out_features == 3


@pytest.mark.parametrize("name", [SMALL, "timm/test_resnet"])
def test_a_frozen_backbone_keeps_its_weights_and_statistics(name):
    model = build(name, pretrained=False, frozen=True)
    before = copy.deepcopy(model.state_dict())
    model.train()(images()).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    changed = [key for key, value in model.state_dict().items() if not value.equal(before[key])]
    assert changed == ["fc.weight", "fc.bias"]


def test_features_of_a_convolutional_network():
    model = build("timm/test_resnet", pretrained=False).eval()
    features, last_map = (
        forward_features(model, images(64, 96)),
        model.forward_features(images(64, 96)),
    )
    torch.testing.assert_close(features.pooled("max"), last_map.amax((2, 3)))
    torch.testing.assert_close(features.pooled("avg"), features.embedding)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_features_of_a_model_that_pools_with_a_function():
    model = build(SMALL, pretrained=False).eval()
    features = forward_features(model, images(64, 96))
    assert features.feature_map.shape == (2, 1024, 2, 3)
    assert torch.equal(features.pooled("avg"), features.embedding)


def test_a_transformer_is_built_for_the_image_size_and_has_one_vector():
    model = build("timm/test_vit", image_size=(32, 48), pretrained=False).eval()
    features = forward_features(model, images(32, 48))
    expected = model.forward_head(model.forward_features(images(32, 48)), pre_logits=True)
    torch.testing.assert_close(features.pooled("max"), expected)


def test_a_model_without_a_head_is_explained():
    with pytest.raises(UserError, match="get_classifier"):
        forward_features(nn.Flatten(), images())


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("timm/resnet18.a1_in1", "resnet18.a1_in1k"),
        ("torchvision/resnet19", "resnet18"),
        ("torchvision/resnet18.v3", "IMAGENET1K_V1"),
    ],
)
def test_a_misspelt_name_gets_the_right_one(name, hint):
    with pytest.raises(UserError, match=hint):
        build(name)


def test_an_unknown_option_is_the_users_mistake():
    with pytest.raises(UserError, match="drop_pth"):
        build("timm/test_resnet", pretrained=False, options={"drop_pth": 0.1})


@pytest.mark.slow
def test_timm_weights_are_the_published_ones():
    try:
        model = build("timm/resnet18.a1_in1k").eval()
    except UserError as error:
        pytest.skip(str(error))
    reference = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    torch.testing.assert_close(forward_features(model, images()).embedding, reference(images()))
