"""The network of Keller Jordan's airbench (arXiv 2404.00498), which learns in a few epochs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toolkit.config import Count
from toolkit.modeling.registry import MODEL_REGISTRY
from toolkit.modeling.whitening import PatchWhitening

from .blocks import Classifier, conv


@MODEL_REGISTRY.register()
def airbench(
    num_classes: int,
    in_channels: int = 3,
    image_size: tuple[int, int] = (32, 32),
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
    inputs, side = whitening.out_channels, min(image_size) - 1
    for width in widths:
        pool = [nn.MaxPool2d(2)] if side > 1 else []
        first = [_identity_conv(inputs, width), *pool, *_norm_gelu(width, norm_momentum)]
        second = [_identity_conv(width, width), *_norm_gelu(width, norm_momentum)]
        body.append(nn.Sequential(*first, *second))
        inputs, side = width, side // 2
    model = Classifier(body, inputs, num_classes, neck=[_ScaledMaximum()])
    model.head = nn.Linear(inputs, num_classes, bias=False)
    nn.init.uniform_(model.head.weight, -(3**0.5), 3**0.5)  # Its standard deviation is 1.
    return model


class _ScaledMaximum(nn.Module):
    """The highest value of each channel, divided by the number of channels."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3)) / maps.shape[1]


def _identity_conv(inputs: int, outputs: int) -> nn.Conv2d:
    """A 3×3 convolution whose first filters start by copying one input channel each."""
    layer = conv(inputs, outputs, 3)
    with torch.no_grad():
        nn.init.dirac_(layer.weight[:inputs])
    return layer


def _norm_gelu(width: int, momentum: float) -> list[nn.Module]:
    norm = nn.BatchNorm2d(width, eps=1e-12, momentum=momentum)
    norm.weight.requires_grad_(False)
    return [norm, nn.GELU()]
