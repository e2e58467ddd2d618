"""A small plain network that trains quickly on a CPU."""

from collections.abc import Sequence
from typing import Literal

from torch import nn

from toolkit.config import Count
from toolkit.modeling.registry import MODEL_REGISTRY

from .blocks import Classifier, conv, norm_relu, optional_dropout


@MODEL_REGISTRY.register()
def convnet(
    num_classes: int,
    in_channels: int = 3,
    image_size: tuple[int, int] = (32, 32),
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
    body, inputs, (height, width) = [], in_channels, image_size
    for number, outputs in enumerate(widths, start=1):
        layers: list[nn.Module] = [conv(inputs, outputs, 3)]
        if number in pool_after and min(height, width) > 1:
            # Pooling before BatchNorm and ReLU leaves them a quarter of the work.
            layers.append(nn.MaxPool2d(2))
            height, width = height // 2, width // 2
        body.append(nn.Sequential(*layers, *norm_relu(outputs)))
        inputs = outputs
    if neck == "flatten":
        layers, features = [nn.Flatten()], inputs * height * width
    else:
        layers, features = [nn.AdaptiveAvgPool2d(1), nn.Flatten()], inputs
    return Classifier(body, features, num_classes, layers + optional_dropout(dropout))
