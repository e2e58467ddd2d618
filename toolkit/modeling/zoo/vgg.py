"""VGG (Simonyan and Zisserman, 2015)."""

import math
from collections.abc import Sequence

from torch import nn

from toolkit.modeling.registry import MODEL_REGISTRY
from toolkit.modeling.zoo.blocks import Classifier, Init, he_init, norm_relu
from toolkit.modeling.zoo.layout import Stem, require_positive

DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
HIDDEN = 4096


@MODEL_REGISTRY.register()
def vgg(
    num_classes: int,
    in_channels: int = 3,
    image_size: tuple[int, int] = (32, 32),
    depth: int = 16,
    stem: Stem = "small",
    blocks: Sequence[int] | None = None,
    widths: Sequence[int] = (64, 128, 256, 512, 512),
    batch_norm: bool = True,
    init: Init = "fan_out",
) -> Classifier:
    """VGG. The ImageNet type differs only in its two hidden linear layers.

    Args:
        blocks: the convolutions in each stage, in place of `depth`.
    """
    if blocks is None:
        if depth not in DEPTHS:
            raise ValueError(f"depth must be one of {list(DEPTHS)}, not {depth}; or give blocks")
        blocks = DEPTHS[depth]
    require_positive(blocks=blocks, widths=widths)
    if len(blocks) != len(widths):
        raise ValueError(f"there are {len(blocks)} stages, but {len(widths)} widths")
    body, inputs = [], in_channels
    for count, width in zip(blocks, widths, strict=True):
        stage: list[nn.Module] = []
        for _ in range(count):
            stage.append(nn.Conv2d(inputs, width, 3, padding=1))
            stage += norm_relu(width) if batch_norm else [nn.ReLU(inplace=True)]
            inputs = width
        # Rounding up lets images of under 32 pixels through all five pools.
        body.append(nn.Sequential(*stage, nn.MaxPool2d(2, ceil_mode=True)))
    features = inputs * math.prod(math.ceil(side / 2 ** len(blocks)) for side in image_size)
    neck: list[nn.Module] = [nn.Flatten()]
    for _ in range(2 if stem == "imagenet" else 0):
        neck += [nn.Linear(features, HIDDEN), nn.ReLU(inplace=True), nn.Dropout(0.5)]
        features = HIDDEN
    return he_init(Classifier(body, features, num_classes, neck), init)
