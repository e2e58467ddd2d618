"""Shake-shake (Gastaldi, 2017): two residual branches, mixed at random in both passes."""

from collections.abc import Sequence

import torch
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
)
from toolkit.modeling.zoo.layout import Stem, build_stages, residual_layout, stem_width


class Shake(nn.Module):
    """α·first(x) + (1-α)·second(x), whose gradient takes β in place of α.

    Each is uniform in [0, 1) if its pass shakes and the module is training, and otherwise 0.5.
    """

    def __init__(
        self, first: nn.Module, second: nn.Module, forward: bool, backward: bool, per_image: bool
    ) -> None:
        super().__init__()
        self.first, self.second = first, second
        self.shake_forward, self.shake_backward, self.per_image = forward, backward, per_image

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.first(x), self.second(x)
        if not self.training:
            return (first + second) / 2
        alpha, beta = (
            self._share(first, self.shake_forward),
            self._share(first, self.shake_backward),
        )
        gap = first - second
        return second + beta * gap + (alpha - beta) * gap.detach()

    def _share(self, like: Tensor, shake: bool) -> Tensor | float:
        if not shake:
            return 0.5
        count = len(like) if self.per_image else 1
        return torch.rand(count, 1, 1, 1, dtype=like.dtype, device=like.device)


class ShiftedProjection(nn.Module):
    """Half of the output channels see every `stride`-th pixel, and half its diagonal neighbour."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.aligned = conv(inputs, outputs // 2, 1, stride)
        self.shifted = conv(inputs, outputs - outputs // 2, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.aligned(x), self.shifted(F.pad(x[:, :, 1:, 1:], (0, 1, 0, 1)))], 1)


@MODEL_REGISTRY.register()
def shake_shake(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 26,
    width: int = 32,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    shake_forward: bool = True,
    shake_backward: bool = True,
    per_image: bool = True,
    init: Init = "fan_out",
) -> Classifier:
    """Shake-shake-`depth` 2x`width`d. The defaults are the paper's Shake-Shake-Image."""
    sizes, _ = residual_layout(depth, stem, blocks, bottleneck=False)
    width = stem_width(width, stem)

    def branch(inputs: int, outputs: int, stride: int) -> nn.Module:
        chain = conv_chain(inputs, outputs, outputs, stride, bottleneck=False)
        return nn.Sequential(nn.ReLU(), *chain, nn.BatchNorm2d(outputs))

    def block(inputs: int, stride: int, stage: int, _: int) -> tuple[nn.Module, int]:
        outputs = width * 2**stage
        first, second = (branch(inputs, outputs, stride) for _ in range(2))
        shortcut = []
        if inputs != outputs:
            projection = ShiftedProjection(inputs, outputs, stride)
            shortcut = [nn.ReLU(), projection, nn.BatchNorm2d(outputs)]
        shake = Shake(first, second, shake_forward, shake_backward, per_image)
        return Residual([shake], shortcut), outputs

    start = stem_width(None, stem)
    if stem == "imagenet":
        first = imagenet_stem(in_channels, start)
    else:
        first = [conv(in_channels, start, 3), nn.BatchNorm2d(start)]
    stages, features = build_stages(sizes, start, block)
    body = [nn.Sequential(*first), *stages, nn.ReLU()]
    return he_init(Classifier(body, features, num_classes), init)
