"""Networks without shortcuts.

These are a small one that trains quickly on a CPU, VGG (Simonyan and Zisserman, 2015), and that of
Keller Jordan's airbench (arXiv 2404.00498), which learns in a few epochs.
"""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from toolkit.config import Count
from toolkit.utils import Size

from ..registry import MODEL_REGISTRY
from ..whitening import PatchWhitening
from .blocks import Classifier, Init, Layers, Stem, conv, he_init, norm_relu, optional_dropout


@MODEL_REGISTRY.register()
def convnet(
    num_classes: int,
    in_channels: int = 3,
    image_size: Size = (32, 32),
    widths: Sequence[Count] = (16, 32, 64, 64),
    pool_after: Sequence[int] | None = None,
    neck: Literal["flatten", "average"] = "flatten",
    dropout: float = 0.0,
) -> Classifier:
    """A stack of 3x3 convolutions, each with BatchNorm and ReLU, and a linear head.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        image_size: the (height, width) of the images, in pixels. The task supplies it.
        widths: the output channels of each convolution.
        pool_after: the numbers, counted from 1, of the convolutions that are followed by 2x2
            max-pooling. By default these are the first, the second and the last. Pooling is skipped
            once the map is only one pixel high or wide.
        neck: `flatten` gives the head the features of every position, which learns fastest on
            small, centred images. `average` averages over the positions, which suits photographs
            and accepts any image size.
        dropout: the probability of dropout just before the head.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `pool_after` names a convolution that does not exist.
    """
    if pool_after is None:
        pool_after = (1, 2, len(widths))
    elif not all(1 <= number <= len(widths) for number in pool_after):
        raise ValueError(f"pool_after must hold numbers from 1 to {len(widths)}, not {pool_after}")
    body = []
    inputs = in_channels
    height, width = image_size
    for number, outputs in enumerate(widths, start=1):
        layers: Layers = [conv(inputs, outputs, 3)]
        if number in pool_after and min(height, width) > 1:
            # Pooling before BatchNorm and ReLU leaves them a quarter of the work.
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
        body.append(nn.Sequential(*layers, *norm_relu(outputs)))
        inputs = outputs
    layers = [nn.Flatten(), *optional_dropout(dropout)]
    if neck == "flatten":
        return Classifier(body, inputs * height * width, num_classes, layers)
    return Classifier(body, inputs, num_classes, [nn.AdaptiveAvgPool2d(1), *layers])


VGG_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
HIDDEN = 4096


@MODEL_REGISTRY.register()
def vgg(
    num_classes: int,
    in_channels: int = 3,
    image_size: Size = (32, 32),
    depth: int = 16,
    stem: Stem = "small",
    blocks: Sequence[Count] | None = None,
    widths: Sequence[Count] = (64, 128, 256, 512, 512),
    batch_norm: bool = True,
    init: Init = "fan_out",
) -> Classifier:
    """VGG, by default VGG-16 with BatchNorm and a single linear layer.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        image_size: the (height, width) of the images, in pixels. The task supplies it.
        depth: 11, 13, 16 or 19, which selects one of the paper's five-stage networks.
        stem: `imagenet` adds the paper's two hidden linear layers of 4,096 units, with dropout,
            before the head. The convolutions are the same as with `small`.
        blocks: the number of convolutions in each stage. If given, it replaces `depth`.
        widths: the channels of each stage.
        batch_norm: follow each convolution with BatchNorm.
        init: whether He initialisation scales the weights by `fan_in` or by `fan_out`.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).

    Raises:
        ValueError: if `depth` is unknown, or `widths` does not have one entry per stage.
    """
    if blocks is None:
        if depth not in VGG_DEPTHS:
            raise ValueError(
                f"depth must be one of {list(VGG_DEPTHS)}, not {depth}; or give blocks"
            )
        blocks = VGG_DEPTHS[depth]

    if len(blocks) != len(widths):
        raise ValueError(f"there are {len(blocks)} stages, but {len(widths)} widths")
    body = []
    inputs = in_channels
    for count, width in zip(blocks, widths, strict=True):
        stage: Layers = []
        for _ in range(count):
            stage.append(nn.Conv2d(inputs, width, 3, padding=1))
            stage += norm_relu(width) if batch_norm else [nn.ReLU(inplace=True)]
            inputs = width
        # Rounding up lets an image of under 32 pixels pass all five pooling layers.
        body.append(nn.Sequential(*stage, nn.MaxPool2d(2, ceil_mode=True)))
    features = inputs * math.prod(math.ceil(side / 2 ** len(blocks)) for side in image_size)
    neck: Layers = [nn.Flatten()]
    if stem == "imagenet":
        for _ in range(2):
            neck += [nn.Linear(features, HIDDEN), nn.ReLU(inplace=True), nn.Dropout(0.5)]
            features = HIDDEN
    return he_init(Classifier(body, features, num_classes, neck), init)


@MODEL_REGISTRY.register()
def airbench(
    num_classes: int,
    in_channels: int = 3,
    image_size: Size = (32, 32),
    widths: Sequence[Count] = (64, 256, 256),
    norm_momentum: float = 0.4,
) -> Classifier:
    """airbench's network: patch whitening, then groups of two convolutions with a max-pool.

    The norms train only their biases. The head has no bias, and its input is divided by its width,
    so the head and the biases need much higher learning rates than usual: see `cifar10/speedrun`.

    Args:
        num_classes: the number of logits. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        image_size: the (height, width) of the images, in pixels. The task supplies it.
        widths: the output channels of each group. Pooling is skipped once the map is only one
            pixel high or wide.
        norm_momentum: the weight of each chunk in BatchNorm's running statistics.

    Returns:
        A model that maps images (N, C, H, W) to logits (N, `num_classes`).
    """
    whitening = PatchWhitening(in_channels, size=min(2, *image_size))
    body = [nn.Sequential(whitening, nn.GELU())]
    inputs = whitening.out_channels
    side = min(image_size) - 1
    for width in widths:
        group = nn.Sequential()
        for pools in side > 1, False:
            layer = conv(inputs, width, 3)
            # The first filters start by copying one input channel each.
            nn.init.dirac_(layer.weight.data[:inputs])
            group.append(layer)
            if pools:
                group.append(nn.MaxPool2d(2))
            norm = nn.BatchNorm2d(width, eps=1e-12, momentum=norm_momentum)
            norm.weight.requires_grad_(False)
            group.extend([norm, nn.GELU()])
            inputs = width
        body.append(group)
        side //= 2
    model = Classifier(body, inputs, num_classes, neck=[_ScaledMaximum()])
    model.head = nn.Linear(inputs, num_classes, bias=False)
    nn.init.uniform_(model.head.weight, -(3**0.5), 3**0.5)  # Its standard deviation is 1.
    return model


class _ScaledMaximum(nn.Module):
    """The highest value of each channel, divided by the number of channels."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3)) / maps.shape[1]
