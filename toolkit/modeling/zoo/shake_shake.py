"""Shake-shake (Gastaldi, 2017): two residual branches, mixed at random in both passes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import Count

from ..registry import MODEL_REGISTRY
from .blocks import Blocks, Classifier, Init, Residual, Slot, Stages, Stem, conv


class Shake(nn.Module):
    """Computes α·first(x) + (1-α)·second(x), and uses β in place of α in the backward pass.

    In training, α is drawn uniformly from [0, 1) if `forward` is true, and so is β if `backward` is
    true. Otherwise, and always in eval mode, they are 0.5.
    """

    def __init__(
        self, first: nn.Module, second: nn.Module, forward: bool, backward: bool, per_image: bool
    ) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.shakes = (forward, backward)
        self.per_image = per_image

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.first(x), self.second(x)
        if not self.training:
            return (first + second) / 2
        shape = len(first) if self.per_image else 1, 1, 1, 1
        alpha, beta = (
            first.new_empty(shape).uniform_() if shakes else 0.5 for shakes in self.shakes
        )
        gap = first - second
        return second + beta * gap + (alpha - beta) * gap.detach()


class ShiftedProjection(nn.Module):
    """A strided 1x1 projection, half of whose channels read the diagonally adjacent pixel."""

    def __init__(self, slot: Slot) -> None:
        super().__init__()
        half = slot.outputs // 2
        self.aligned = conv(slot.inputs, half, 1, slot.stride)
        self.shifted = conv(slot.inputs, slot.outputs - half, 1, slot.stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.aligned(x), self.shifted(F.pad(x[:, :, 1:, 1:], (0, 1, 0, 1)))], 1)


@MODEL_REGISTRY.register()
def shake_shake(
    num_classes: int,
    in_channels: int = 3,
    depth: int = 26,
    width: Count = 32,
    stem: Stem = "small",
    blocks: Blocks = None,
    shake_forward: bool = True,
    shake_backward: bool = True,
    per_image: bool = True,
    init: Init = "fan_out",
) -> Classifier:
    """Shake-shake ResNet, by default the paper's 26 2x32d Shake-Shake-Image.

    Each block has two branches, which are mixed with random weights in training and averaged in
    eval mode.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        depth: the number of layers. With the small stem it is 6n+2, and gives three stages of n
            blocks. With the ImageNet stem it is 18 or 34.
        width: the channels of the first stage, which each later stage doubles.
        stem: `small` starts with one 3x3 convolution, for images such as CIFAR's. `imagenet` starts
            with a 7x7 convolution and max-pooling, which shrink each side to a quarter.
        blocks: the number of blocks in each stage. If given, it replaces `depth`.
        shake_forward: mix the branches at random in the forward pass, instead of evenly.
        shake_backward: mix their gradients with new random weights, instead of evenly.
        per_image: draw the weights for each image, instead of once for the batch.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` does not fit the stem.
    """

    def block(slot: Slot) -> Residual:
        first, second = (
            nn.Sequential(nn.ReLU(), *slot.convolutions(), nn.BatchNorm2d(slot.outputs))
            for _ in range(2)
        )
        shortcut = []
        if slot.inputs != slot.outputs:
            shortcut = [nn.ReLU(), ShiftedProjection(slot), nn.BatchNorm2d(slot.outputs)]
        return Residual([Shake(first, second, shake_forward, shake_backward, per_image)], shortcut)

    stages = Stages(depth, stem, blocks, bottleneck=False, width=None)
    stages.widths = stages.doubling(width)
    first = [nn.BatchNorm2d(stages.width)]
    return stages.build(in_channels, num_classes, init, block, first, lambda _: [nn.ReLU()])
