"""PyramidNet (Han et al., 2017): every block is a little wider than the one before."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn

from toolkit.config import Count, NonNegative
from toolkit.modeling.registry import MODEL_REGISTRY

from .blocks import Classifier, Init, Stem
from .stages import Residual, Slot, Stages


@MODEL_REGISTRY.register()
def pyramidnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 110,
    alpha: NonNegative = 84,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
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
