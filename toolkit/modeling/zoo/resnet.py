"""The ResNet families.

In ResNet (He et al., 2016) and ResNeXt (Xie et al., 2017), ReLU follows each addition. Blocks begin
with BatchNorm instead in the pre-activation ResNet (He et al., 2016), its squeeze-and-excitation
form (Hu et al., 2018), the wide ResNet (Zagoruyko and Komodakis, 2016) and PyramidNet (Han et al.,
2017).
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Literal

from torch import Tensor, nn

from toolkit.config import Count, NonNegative

from ..registry import MODEL_REGISTRY
from .blocks import (
    Blocks,
    Classifier,
    Init,
    Layers,
    Residual,
    Slot,
    Stages,
    Stem,
    conv,
    norm_relu,
    optional_dropout,
)


@MODEL_REGISTRY.register()
def resnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 20,
    stem: Stem = "small",
    blocks: Blocks = None,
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
    block = partial(_block, pads=shortcut == "padding")
    return stages.build(
        in_channels, num_classes, init, block, norm_relu(stages.width), lambda _: []
    )


@MODEL_REGISTRY.register()
def resnext(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 29,
    stem: Stem = "small",
    blocks: Blocks = None,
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
    if slot.inputs == slot.outputs:
        shortcut = []
    elif pads:
        shortcut = [nn.AvgPool2d(1, slot.stride), slot.zero_padding()]
    else:
        shortcut = [conv(slot.inputs, slot.outputs, 1, slot.stride), nn.BatchNorm2d(slot.outputs)]
    branch = [*slot.convolutions(groups), nn.BatchNorm2d(slot.outputs)]
    return Residual(branch, shortcut, after=[nn.ReLU(inplace=True)])


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        hidden = max(width // reduction, 1)
        self.gate = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, width), nn.Sigmoid()
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3)))[:, :, None, None]


@MODEL_REGISTRY.register()
def preact_resnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 20,
    stem: Stem = "small",
    blocks: Blocks = None,
    bottleneck: bool | None = None,
    width: Count | None = None,
    preact_stages: Sequence[bool] | None = None,
    first_relu: bool = True,
    last_norm: bool = False,
    se_reduction: Count | None = None,
    init: Init = "fan_out",
) -> Classifier:
    """Pre-activation ResNet, in which BatchNorm and ReLU come before each convolution.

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
        preact_stages: one flag per stage. If it is true, the shortcut of the stage's first block
            branches off after that block's first BatchNorm and ReLU, not before them. By default
            every flag is true.
        first_relu: keep the first ReLU in the blocks that `preact_stages` does not affect.
        last_norm: add a BatchNorm after the last convolution of each residual branch.
        se_reduction: if given, each branch ends with a squeeze-and-excitation gate whose hidden
            layer has this many times fewer channels than the branch.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem and the kind of block, or
            `preact_stages` does not have one flag per stage.
    """
    stages = Stages(depth, stem, blocks, bottleneck, width)
    if preact_stages is not None and len(preact_stages) != len(stages.sizes):
        raise ValueError(
            f"preact_stages needs {len(stages.sizes)} flags, one per stage, not {preact_stages}"
        )

    def block(slot: Slot) -> Residual:
        chain = slot.convolutions()
        if last_norm:
            chain.append(nn.BatchNorm2d(slot.outputs))
        if se_reduction:
            chain.append(SqueezeExcite(slot.outputs, se_reduction))
        share = slot.index == 0 and (preact_stages is None or preact_stages[slot.stage])
        return _preact_block(slot, chain, share, first_relu)

    return stages.build(in_channels, num_classes, init, block)


@MODEL_REGISTRY.register()
def se_resnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 110,
    stem: Stem = "small",
    blocks: Blocks = None,
    bottleneck: bool | None = None,
    width: Count | None = None,
    preact_stages: Sequence[bool] | None = None,
    first_relu: bool = True,
    last_norm: bool = False,
    reduction: Count = 16,
) -> Classifier:
    """Pre-activation ResNet with a squeeze-and-excitation gate in each block.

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
        preact_stages: one flag per stage. If it is true, the shortcut of the stage's first block
            branches off after that block's first BatchNorm and ReLU, not before them. By default
            every flag is true.
        first_relu: keep the first ReLU in the blocks that `preact_stages` does not affect.
        last_norm: add a BatchNorm after the last convolution of each residual branch.
        reduction: the hidden layer of each gate has this many times fewer channels than the branch.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem and the kind of block, or
            `preact_stages` does not have one flag per stage.
    """
    return preact_resnet(
        num_classes,
        in_channels,
        depth,
        stem,
        blocks,
        bottleneck,
        width,
        preact_stages,
        first_relu,
        last_norm,
        reduction,
    )


@MODEL_REGISTRY.register()
def wrn(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 28,
    widening: Count = 10,
    stem: Stem = "small",
    blocks: Blocks = None,
    width: Count | None = None,
    dropout: float = 0.0,
    init: Init = "fan_in",
) -> Classifier:
    """Wide ResNet, by default WRN-28-10.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        depth: the number of layers. With the small stem it is 6n+4, and gives three stages of n
            blocks. With the ImageNet stem it is 18 or 34.
        widening: the first stage has `width * widening` channels, which each later stage doubles.
        stem: `small` starts with one 3x3 convolution, for images such as CIFAR's. `imagenet` starts
            with a 7x7 convolution and max-pooling, which shrink each side to a quarter.
        blocks: the number of blocks in each stage. If given, it replaces `depth`.
        width: the channels of the stem. The default is 16 with the small stem and 64 with the
            ImageNet stem.
        dropout: the probability of dropout after the first convolution of each block.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem.
    """

    def block(slot: Slot) -> Residual:
        first, *rest = slot.convolutions()
        return _preact_block(
            slot, [first, *optional_dropout(dropout), *rest], slot.inputs != slot.outputs
        )

    stages = Stages(depth, stem, blocks, bottleneck=False, width=width, other_layers=4)
    stages.widths = stages.doubling(stages.width * widening)
    return stages.build(in_channels, num_classes, init, block)


def _preact_block(slot: Slot, chain: Layers, share: bool, relu: bool = True) -> Residual:
    """Put BatchNorm and ReLU before `chain`. With `share`, they also precede the shortcut."""
    inputs = slot.inputs
    outputs = slot.outputs
    shortcut: Layers = [conv(inputs, outputs, 1, slot.stride)] if inputs != outputs else []
    start = norm_relu(inputs) if share or relu else [nn.BatchNorm2d(inputs)]
    return Residual(chain, shortcut, start) if share else Residual(start + chain, shortcut)


@MODEL_REGISTRY.register()
def pyramidnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 110,
    alpha: NonNegative = 84,
    stem: Stem = "small",
    blocks: Blocks = None,
    bottleneck: bool | None = None,
    width: Count | None = None,
    init: Init = "fan_out",
) -> Classifier:
    """Additive PyramidNet, whose blocks grow from `width` to `width + alpha` channels.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        depth: the number of layers. With the small stem it is 6n+2, or 9n+2 with bottlenecks, and
            gives three stages of n blocks. With the ImageNet stem it is 18 or 34, or with
            bottlenecks 50, 101, 152 or 200.
        alpha: the number of channels that are added in all, in equal steps from block to block.
        stem: `small` starts with one 3x3 convolution, for images such as CIFAR's. `imagenet` starts
            with a 7x7 convolution and max-pooling, which shrink each side to a quarter.
        blocks: the number of blocks in each stage. If given, it replaces `depth`.
        bottleneck: use blocks of 1x1, 3x3 and 1x1 convolutions, whose output is four times as wide,
            in place of two 3x3 convolutions. By default this is on only with the ImageNet stem, a
            `depth` of 50 or more, and no `blocks`.
        width: the channels of the stem. The default is 16 with the small stem and 64 with the
            ImageNet stem.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem and the kind of block.
    """

    def block(slot: Slot) -> Residual:
        # Rounding up matches the strided convolution on maps of odd size.
        pool = [nn.AvgPool2d(2, ceil_mode=True)] if slot.stride > 1 else []
        branch = [nn.BatchNorm2d(slot.inputs), *slot.convolutions(), nn.BatchNorm2d(slot.outputs)]
        return Residual(branch, [*pool, slot.zero_padding()])

    stages = Stages(depth, stem, blocks, bottleneck, width)
    count = sum(stages.sizes)
    # Use a running sum, as the authors' code does. Multiplying would round some widths differently.
    stages.widths = list(map(round, accumulate([alpha / count] * count, initial=stages.width)))[1:]
    return stages.build(in_channels, num_classes, init, block, [nn.BatchNorm2d(stages.width)])
