"""A small plain network that trains quickly on a CPU."""

from collections.abc import Sequence
from typing import Literal

from torch import nn

from toolkit.modeling.registry import MODEL_REGISTRY
from toolkit.modeling.zoo.blocks import (
    Classifier,
    conv,
    global_average,
    norm_relu,
    optional_dropout,
)
from toolkit.modeling.zoo.layout import require_positive


@MODEL_REGISTRY.register()
def convnet(
    num_classes: int,
    in_channels: int = 3,
    image_size: tuple[int, int] = (32, 32),
    widths: Sequence[int] = (16, 32, 64, 64),
    pool_after: Sequence[int] | None = None,
    neck: Literal["flatten", "average"] = "flatten",
    dropout: float = 0.0,
) -> Classifier:
    """A stack of 3x3 convolutions, each with BN and ReLU, and a linear head.

    Args:
        widths: the channels of each convolution.
        pool_after: the convolutions, counted from 1, that 2x2 max-pooling follows. By default
            the first, the second and the last.
        neck: "flatten" shows the head every position, which learns fastest on small, centred
            images. "average" pools them, which suits photographs and takes any image size.
        dropout: applied just before the head.
    """
    require_positive(widths=widths)
    if pool_after is None:
        pool_after = (1, 2, len(widths))
    elif not all(1 <= number <= len(widths) for number in pool_after):
        raise ValueError(f"pool_after must hold numbers from 1 to {len(widths)}, not {pool_after}")
    body, inputs, (height, width) = [], in_channels, image_size
    for number, outputs in enumerate(widths, start=1):
        layers: list[nn.Module] = [conv(inputs, outputs, 3)]
        if number in pool_after and min(height, width) > 1:
            layers.append(nn.MaxPool2d(2))  # before BN and ReLU, to quarter their work
            height, width = height // 2, width // 2
        body.append(nn.Sequential(*layers, *norm_relu(outputs)))
        inputs = outputs
    if neck == "flatten":
        layers, features = [nn.Flatten()], inputs * height * width
    else:
        layers, features = global_average(), inputs
    return Classifier(body, features, num_classes, layers + optional_dropout(dropout))
