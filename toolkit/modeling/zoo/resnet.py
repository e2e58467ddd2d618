"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017): ReLU follows each addition."""

from collections.abc import Sequence
from typing import Literal

from torch import nn

from toolkit.modeling.registry import MODEL_REGISTRY
from toolkit.modeling.zoo.blocks import (
    Classifier,
    Init,
    Residual,
    conv,
    conv_chain,
    he_init,
    imagenet_stem,
    norm_relu,
)
from toolkit.modeling.zoo.layout import (
    Stem,
    build_stages,
    require_positive,
    residual_layout,
    stem_width,
)

Shortcut = Literal["projection", "padding"]


@MODEL_REGISTRY.register()
def resnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 20,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    bottleneck: bool | None = None,
    width: int | None = None,
    init: Init = "fan_out",
    shortcut: Shortcut = "projection",
) -> Classifier:
    """ResNet. With the ImageNet stem and projection shortcuts it equals torchvision's.

    Args:
        shortcut: where a block changes the shape. `padding` has no parameters, as in the paper's
            CIFAR networks: it takes every other pixel, and adds channels of zeros.
    """
    sizes, bottleneck = residual_layout(depth, stem, blocks, bottleneck)
    width = stem_width(width, stem)
    model = _network(num_classes, in_channels, stem, sizes, bottleneck, width, width, 1, shortcut)
    return he_init(model, init)


@MODEL_REGISTRY.register()
def resnext(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 29,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    cardinality: int = 8,
    group_width: int = 64,
    width: int = 64,
    init: Init = "fan_out",
) -> Classifier:
    """ResNeXt `cardinality` x `group_width`d: a bottleneck ResNet with grouped convolutions."""
    require_positive(cardinality=cardinality, group_width=group_width, width=width)
    sizes, _ = residual_layout(depth, stem, blocks, bottleneck=True)
    inner = cardinality * group_width
    model = _network(num_classes, in_channels, stem, sizes, True, width, inner, cardinality)
    return he_init(model, init)


def _network(
    num_classes: int,
    in_channels: int,
    stem: Stem,
    sizes: Sequence[int],
    bottleneck: bool,
    width: int,
    inner: int,
    groups: int,
    shortcut: Shortcut = "projection",
) -> Classifier:
    def block(inputs: int, stride: int, stage: int, _: int) -> tuple[nn.Module, int]:
        outputs = width * 2**stage * (4 if bottleneck else 1)
        chain = conv_chain(inputs, inner * 2**stage, outputs, stride, bottleneck, groups)
        bypass: list[nn.Module] = []
        if inputs != outputs and shortcut == "padding":
            bypass = [nn.AvgPool2d(1, stride), nn.ZeroPad3d((0, 0, 0, 0, 0, outputs - inputs))]
        elif inputs != outputs:
            bypass = [conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
        branch = [*chain, nn.BatchNorm2d(outputs)]
        return Residual(branch, bypass, after=[nn.ReLU(inplace=True)]), outputs

    if stem == "imagenet":
        first = imagenet_stem(in_channels, width)
    else:
        first = [conv(in_channels, width, 3), *norm_relu(width)]
    stages, features = build_stages(sizes, width, block)
    return Classifier([nn.Sequential(*first), *stages], features, num_classes)
