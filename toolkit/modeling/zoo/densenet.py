"""DenseNet (Huang et al., 2017): every layer appends its channels to all the earlier ones."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toolkit.modeling.registry import MODEL_REGISTRY
from toolkit.modeling.zoo.blocks import (
    Classifier,
    Init,
    conv,
    he_init,
    imagenet_stem,
    norm_relu,
    optional_dropout,
)
from toolkit.modeling.zoo.layout import Stem, require_positive, stage_sizes

IMAGENET_DEPTHS = {
    121: (6, 12, 24, 16),
    161: (6, 12, 36, 24),
    169: (6, 12, 32, 32),
    201: (6, 12, 48, 32),
}


class DenseLayer(nn.Module):
    def __init__(self, layers: Sequence[nn.Module]) -> None:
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
    blocks: Sequence[int] | None = None,
    bottleneck: bool = True,
    growth: int | None = None,
    compression: float = 0.5,
    dropout: float = 0.0,
    init: Init = "fan_out",
) -> Classifier:
    """DenseNet-BC by default; the plain one has `bottleneck` off and `compression` 1.

    Args:
        growth: the channels that a layer adds. By default 12 with the small stem, and with the
            ImageNet stem 32 (48 at depth 161).
        compression: the share of the channels that is kept between stages.
    """
    sizes = stage_sizes(depth, stem, blocks, 2 if bottleneck else 1, 4, IMAGENET_DEPTHS)
    if growth is None:
        growth = 12 if stem == "small" else 48 if depth == 161 else 32
    require_positive(growth=growth)
    if not 0 < compression <= 1:
        raise ValueError(f"compression must be above 0 and at most 1, not {compression}")

    def unit(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [*norm_relu(inputs), conv(inputs, outputs, kernel), *optional_dropout(dropout)]

    def layer(inputs: int) -> DenseLayer:
        if bottleneck:
            return DenseLayer(unit(inputs, 4 * growth, 1) + unit(4 * growth, growth, 3))
        return DenseLayer(unit(inputs, growth, 3))

    width = 2 * growth
    large = stem == "imagenet"
    first = imagenet_stem(in_channels, width) if large else [conv(in_channels, width, 3)]
    body = [nn.Sequential(*first)]
    for stage, size in enumerate(sizes):
        if stage:
            kept = max(int(width * compression), 1)
            pool = nn.AvgPool2d(2, ceil_mode=True)  # rounding up lets the smallest images through
            body.append(nn.Sequential(*unit(width, kept, 1), pool))
            width = kept
        body.append(nn.Sequential(*(layer(width + index * growth) for index in range(size))))
        width += size * growth
    return he_init(Classifier([*body, *norm_relu(width)], width, num_classes), init)
