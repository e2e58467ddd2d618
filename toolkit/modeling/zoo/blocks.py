"""What the model families share: their layers, and how a depth becomes stages of blocks.

With the small stem, a depth means three equal stages, as in the CIFAR networks of each family's
paper. With the ImageNet stem, a depth selects one of the published four-stage networks. `blocks`,
the number of blocks in each stage, overrides the depth with either stem.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from torch import Tensor, nn

Init = Literal["fan_in", "fan_out"]
Layers = list[nn.Module]
Stem = Literal["small", "imagenet"]


class Classifier(nn.Module):
    """An image classifier in three parts, which is what every built-in model returns.

    `body` computes a feature map, `neck` reduces the map to a vector of `width` features, and the
    linear layer `head` computes the logits. The default neck is global average pooling.
    """

    def __init__(
        self,
        body: Iterable[nn.Module],
        width: int,
        num_classes: int,
        neck: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.neck = nn.Sequential(*neck or [nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.neck(self.body(images)))


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """A convolution without bias that keeps the map's size, apart from its stride."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def norm_relu(width: int) -> Layers:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def optional_dropout(p: float) -> Layers:
    return [nn.Dropout(p)] if p else []


def build_stem(stem: Stem, inputs: int, outputs: int, *after_small: nn.Module) -> nn.Sequential:
    """A model's first layers. The small stem is one convolution, followed by `after_small`."""
    if stem == "small":
        return nn.Sequential(conv(inputs, outputs, 3), *after_small)
    return nn.Sequential(conv(inputs, outputs, 7, 2), *norm_relu(outputs), nn.MaxPool2d(3, 2, 1))


def he_init(model: Classifier, mode: Init) -> Classifier:
    """Draw convolution and linear weights from N(0, 2 / fan), and zero the linear biases."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, mode=mode)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return model


def stage_sizes(
    depth: int,
    stem: Stem,
    blocks: Sequence[int] | None,
    convs_per_block: int,
    other_layers: int,
    imagenet_depths: Mapping[int, Sequence[int]],
) -> Sequence[int]:
    """The number of blocks in each stage."""

    if stem not in ("small", "imagenet"):
        raise ValueError(f"stem must be small or imagenet, not {stem!r}")
    if blocks is not None:
        if min(blocks, default=0) < 1:
            raise ValueError(f"blocks must be at least 1, not {blocks}")
        return blocks
    if stem == "imagenet":
        if depth not in imagenet_depths:
            raise ValueError(
                f"with the imagenet stem and this kind of block, depth must be one of "
                f"{list(imagenet_depths)}, not {depth}; or give blocks, the size of each stage"
            )
        return imagenet_depths[depth]
    step = 3 * convs_per_block
    size, rest = divmod(depth - other_layers, step)
    if rest or size < 1:
        below = max(size, 1) * step + other_layers
        hint = f" (depth {depth} needs stem: imagenet)" if depth in imagenet_depths else ""
        raise ValueError(
            f"depth must be {step}n+{other_layers}, such as {below} or {below + step}, "
            f"not {depth}{hint}"
        )
    return [size] * 3
