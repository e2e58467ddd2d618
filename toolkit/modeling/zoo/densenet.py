"""DenseNet (Huang et al., 2017): every layer appends its channels to all the earlier ones."""

import torch
from torch import Tensor, nn

from toolkit.config import Count, Share

from ..registry import MODEL_REGISTRY
from .blocks import (
    Blocks,
    Classifier,
    Init,
    Layers,
    Stem,
    build_stem,
    conv,
    he_init,
    norm_relu,
    optional_dropout,
    stage_sizes,
)

IMAGENET_DEPTHS = {
    121: (6, 12, 24, 16),
    161: (6, 12, 36, 24),
    169: (6, 12, 32, 32),
    201: (6, 12, 48, 32),
}


class DenseLayer(nn.Module):
    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.branch(x)], dim=1)


@MODEL_REGISTRY.register()
def densenet(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 100,
    stem: Stem = "small",
    blocks: Blocks = None,
    bottleneck: bool = True,
    growth: Count | None = None,
    compression: Share = 0.5,
    dropout: float = 0.0,
    init: Init = "fan_out",
) -> Classifier:
    """DenseNet, by default with bottlenecks and compression (DenseNet-BC).

    For the plain DenseNet, turn `bottleneck` off and set `compression` to 1.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        depth: the number of layers. With the small stem it is 6n+4, or 3n+4 without bottlenecks,
            and gives three stages of n dense layers. With the ImageNet stem it is 121, 161, 169 or
            201.
        stem: `small` starts with one 3x3 convolution, for images such as CIFAR's. `imagenet` starts
            with a 7x7 convolution and max-pooling, which shrink each side to a quarter.
        blocks: the number of dense layers in each stage. If given, it replaces `depth`.
        bottleneck: put a 1x1 convolution with `4 * growth` channels before each 3x3 convolution.
        growth: the number of channels that each dense layer adds. The default is 12 with the small
            stem, and 32 with the ImageNet stem (48 at depth 161).
        compression: the fraction of the channels that is kept between stages.
        dropout: the probability of dropout after each convolution except the stem's.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem, or `compression` is 0.
    """
    sizes = stage_sizes(depth, stem, blocks, 2 if bottleneck else 1, 4, IMAGENET_DEPTHS)
    if not compression:
        raise ValueError("compression must be above 0")
    if growth is None:
        growth = 12 if stem == "small" else 48 if depth == 161 else 32

    def unit(inputs: int, outputs: int, kernel: int) -> Layers:
        return [*norm_relu(inputs), conv(inputs, outputs, kernel), *optional_dropout(dropout)]

    def layer(inputs: int) -> DenseLayer:
        if bottleneck:
            return DenseLayer(unit(inputs, 4 * growth, 1) + unit(4 * growth, growth, 3))
        return DenseLayer(unit(inputs, growth, 3))

    width = 2 * growth
    body = [build_stem(stem, in_channels, width)]
    for stage, size in enumerate(sizes):
        if stage:
            kept = max(int(width * compression), 1)
            # Rounding up keeps the map of a very small image from shrinking to nothing.
            body.append(nn.Sequential(*unit(width, kept, 1), nn.AvgPool2d(2, ceil_mode=True)))
            width = kept
        body.append(nn.Sequential(*(layer(width + index * growth) for index in range(size))))
        width += size * growth
    return he_init(Classifier([*body, *norm_relu(width)], width, num_classes), init)
