"""VGG (Simonyan and Zisserman, 2015)."""

import math
from collections.abc import Sequence

from torch import nn

from toolkit.config import Count
from toolkit.modeling.registry import MODEL_REGISTRY

from .blocks import Classifier, Init, Stem, he_init, norm_relu

DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
HIDDEN = 4096


@MODEL_REGISTRY.register()
def vgg(
    num_classes: int,
    in_channels: int = 3,
    image_size: tuple[int, int] = (32, 32),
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
        if depth not in DEPTHS:
            raise ValueError(f"depth must be one of {list(DEPTHS)}, not {depth}; or give blocks")
        blocks = DEPTHS[depth]

    if len(blocks) != len(widths):
        raise ValueError(f"there are {len(blocks)} stages, but {len(widths)} widths")
    body, inputs = [], in_channels
    for count, width in zip(blocks, widths, strict=True):
        stage: list[nn.Module] = []
        for _ in range(count):
            stage.append(nn.Conv2d(inputs, width, 3, padding=1))
            stage += norm_relu(width) if batch_norm else [nn.ReLU(inplace=True)]
            inputs = width
        # Rounding up lets an image of under 32 pixels pass all five pooling layers.
        body.append(nn.Sequential(*stage, nn.MaxPool2d(2, ceil_mode=True)))
    features = inputs * math.prod(math.ceil(side / 2 ** len(blocks)) for side in image_size)
    neck: list[nn.Module] = [nn.Flatten()]
    if stem == "imagenet":
        for _ in range(2):
            neck += [nn.Linear(features, HIDDEN), nn.ReLU(inplace=True), nn.Dropout(0.5)]
            features = HIDDEN
    return he_init(Classifier(body, features, num_classes, neck), init)
