"""PyramidNet (Han et al., 2017): every block is a little wider than the one before."""

from collections.abc import Sequence
from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor, nn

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
from toolkit.modeling.zoo.layout import Stem, build_stages, residual_layout, stem_width


class AppendZeroChannels(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, self.count))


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
    """Additive PyramidNet, whose blocks grow from `width` to `width + alpha` channels."""
    if alpha < 0:
        raise ValueError(f"alpha must not be negative, not {alpha}")
    sizes, bottleneck = residual_layout(depth, stem, blocks, bottleneck)
    width = stem_width(width, stem)
    # A running sum, as in the authors' code: a product would round some widths the other way.
    widths = list(accumulate([alpha / sum(sizes)] * sum(sizes), initial=float(width)))[1:]

    def block(inputs: int, stride: int, stage: int, index: int) -> tuple[nn.Module, int]:
        inner = round(widths[sum(sizes[:stage]) + index])
        outputs = inner * (4 if bottleneck else 1)
        chain = conv_chain(inputs, inner, outputs, stride, bottleneck)
        # Rounding up matches the strided convolution on maps of odd size.
        pool = [nn.AvgPool2d(2, ceil_mode=True)] if stride > 1 else []
        branch = [nn.BatchNorm2d(inputs), *chain, nn.BatchNorm2d(outputs)]
        return Residual(branch, [*pool, AppendZeroChannels(outputs - inputs)]), outputs

    if stem == "imagenet":
        first = imagenet_stem(in_channels, width)
    else:
        first = [conv(in_channels, width, 3), nn.BatchNorm2d(width)]
    stages, features = build_stages(sizes, width, block)
    body = [nn.Sequential(*first), *stages, *norm_relu(features)]
    return he_init(Classifier(body, features, num_classes), init)
