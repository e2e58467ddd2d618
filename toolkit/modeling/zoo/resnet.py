"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017): ReLU follows each addition."""

from collections.abc import Sequence
from typing import Literal

from torch import nn

from toolkit.modeling.registry import MODEL_REGISTRY

from .blocks import (
    Classifier,
    Init,
    Residual,
    Stem,
    build_stem,
    conv,
    conv_chain,
    norm_relu,
    require_positive,
    residual_layout,
    residual_network,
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
    """ResNet, by default the ResNet-20 for small images.

    With the ImageNet stem and projection shortcuts, the architecture equals torchvision's.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        depth: the number of layers. With the small stem it is 6n+2, or 9n+2 with bottlenecks, and
            gives three stages of n blocks. With the ImageNet stem it is 18 or 34, or with
            bottlenecks 50, 101, 152 or 200.
        stem: `small` starts with one 3x3 convolution, for images such as CIFAR's. `imagenet` starts
            with a 7x7 convolution and max-pooling, which shrink each side to a quarter.
        blocks: the number of blocks in each stage. If given, it replaces `depth`.
        bottleneck: use blocks of 1x1, 3x3 and 1x1 convolutions, whose output is four times as wide,
            in place of two 3x3 convolutions. By default this is on only with the ImageNet stem, a
            `depth` of 50 or more, and no `blocks`.
        width: the channels of the stem and of the first stage, which each later stage doubles. The
            default is 16 with the small stem and 64 with the ImageNet stem.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.
        shortcut: the shortcut of a block that changes the shape of the map. `projection` is a 1x1
            convolution with BatchNorm. `padding` has no parameters, as in the paper's CIFAR
            networks: it takes every other pixel and appends channels of zeros.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem and the kind of block, or a size is below 1.
    """
    sizes, bottleneck = residual_layout(depth, stem, blocks, bottleneck)
    width = stem_width(width, stem)
    return _network(
        num_classes, in_channels, stem, sizes, bottleneck, width, width, init, shortcut=shortcut
    )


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
    """ResNeXt, a bottleneck ResNet with grouped convolutions, by default ResNeXt-29 8x64d.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        depth: the number of layers. With the small stem it is 9n+2, and gives three stages of n
            blocks. With the ImageNet stem it is 50, 101, 152 or 200.
        stem: `small` starts with one 3x3 convolution, for images such as CIFAR's. `imagenet` starts
            with a 7x7 convolution and max-pooling, which shrink each side to a quarter.
        blocks: the number of blocks in each stage. If given, it replaces `depth`.
        cardinality: the number of groups in each block's 3x3 convolution.
        group_width: the channels of each group in the first stage, which each later stage doubles.
        width: the channels of the stem. The first stage puts out four times as many.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem, or a size is below 1.
    """
    require_positive(cardinality=cardinality, group_width=group_width, width=width)
    sizes, _ = residual_layout(depth, stem, blocks, bottleneck=True)
    inner = cardinality * group_width
    return _network(num_classes, in_channels, stem, sizes, True, width, inner, init, cardinality)


def _network(
    num_classes: int,
    in_channels: int,
    stem: Stem,
    sizes: Sequence[int],
    bottleneck: bool,
    width: int,
    inner: int,
    init: Init,
    groups: int = 1,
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

    first = build_stem(stem, in_channels, width, *norm_relu(width))
    return residual_network(first, width, sizes, block, lambda _: [], num_classes, init)
