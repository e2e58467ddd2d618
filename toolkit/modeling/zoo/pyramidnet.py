"""PyramidNet (Han et al., 2017): every block is a little wider than the one before."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn

from toolkit.modeling.registry import MODEL_REGISTRY

from .blocks import (
    Classifier,
    Init,
    Residual,
    Stem,
    build_stem,
    conv_chain,
    norm_relu,
    residual_layout,
    residual_network,
    stem_width,
)


@MODEL_REGISTRY.register()
def pyramidnet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 110,
    alpha: float = 84,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    bottleneck: bool | None = None,
    width: int | None = None,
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
        ValueError: if `depth` does not fit the stem and the kind of block, `alpha` is negative, or
            a size is below 1.
    """
    if alpha < 0:
        raise ValueError(f"alpha must not be negative, not {alpha}")
    sizes, bottleneck = residual_layout(depth, stem, blocks, bottleneck)
    width = stem_width(width, stem)
    # Use a running sum, as the authors' code does. Multiplying would round some widths differently.
    widths = list(accumulate([alpha / sum(sizes)] * sum(sizes), initial=float(width)))[1:]

    def block(inputs: int, stride: int, stage: int, index: int) -> tuple[nn.Module, int]:
        inner = round(widths[sum(sizes[:stage]) + index])
        outputs = inner * (4 if bottleneck else 1)
        chain = conv_chain(inputs, inner, outputs, stride, bottleneck)
        # Rounding up matches the strided convolution on maps of odd size.
        pool = [nn.AvgPool2d(2, ceil_mode=True)] if stride > 1 else []
        zeros = nn.ZeroPad3d((0, 0, 0, 0, 0, outputs - inputs))  # It appends channels.
        branch = [nn.BatchNorm2d(inputs), *chain, nn.BatchNorm2d(outputs)]
        return Residual(branch, [*pool, zeros]), outputs

    first = build_stem(stem, in_channels, width, nn.BatchNorm2d(width))
    return residual_network(first, width, sizes, block, norm_relu, num_classes, init)
