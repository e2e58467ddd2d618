"""ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017): ReLU follows each addition."""

import functools
from collections.abc import Sequence
from typing import Literal

from torch import nn

from toolkit.config import Count
from toolkit.modeling.registry import MODEL_REGISTRY

from .blocks import Classifier, Init, Stem, conv, norm_relu
from .stages import Residual, Slot, Stages


@MODEL_REGISTRY.register()
def resnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 20,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    bottleneck: bool | None = None,
    width: Count | None = None,
    init: Init = "fan_out",
    shortcut: Literal["projection", "padding"] = "projection",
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
        ValueError: if `depth` does not fit the stem and the kind of block.
    """
    stages = Stages(depth, stem, blocks, bottleneck, width)
    block = functools.partial(_block, pads=shortcut == "padding")
    return stages.build(
        in_channels, num_classes, init, block, norm_relu(stages.width), lambda _: []
    )


@MODEL_REGISTRY.register()
def resnext(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 29,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    cardinality: Count = 8,
    group_width: Count = 64,
    width: Count = 64,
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
        ValueError: if `depth` does not fit the stem.
    """

    def block(slot: Slot) -> Residual:
        slot.inner = cardinality * group_width * 2**slot.stage
        return _block(slot, cardinality)

    stages = Stages(depth, stem, blocks, bottleneck=True, width=width)
    return stages.build(in_channels, num_classes, init, block, norm_relu(width), lambda _: [])


def _block(slot: Slot, groups: int = 1, pads: bool = False) -> Residual:
    shortcut: list[nn.Module] = []
    if slot.inputs != slot.outputs and pads:
        shortcut = [nn.AvgPool2d(1, slot.stride), slot.zero_padding()]
    elif slot.inputs != slot.outputs:
        shortcut = [conv(slot.inputs, slot.outputs, 1, slot.stride), nn.BatchNorm2d(slot.outputs)]
    branch = [*slot.convolutions(groups), nn.BatchNorm2d(slot.outputs)]
    return Residual(branch, shortcut, after=[nn.ReLU(inplace=True)])
