"""What the model families share: their layers, and how a depth becomes stages of blocks.

With the small stem, a depth means three equal stages, as in the CIFAR networks of each family's
paper. With the ImageNet stem, a depth selects one of the published four-stage networks. `blocks`,
the number of blocks in each stage, overrides the depth with either stem.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

Init = Literal["fan_in", "fan_out"]
Blocks = Sequence[int] | None  # The number of blocks in each stage, in place of a depth.
Layers = list[nn.Module]
Stem = Literal["small", "imagenet"]
BASIC_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
BOTTLENECK_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}

Modules = Sequence[nn.Module]
"""Modules that are run one after another."""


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
        neck: Modules = (),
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
    blocks: Blocks,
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


class Residual(nn.Module):
    """Computes `after(branch(x) + shortcut(x))`, where x is `before(input)`."""

    def __init__(
        self,
        branch: Layers,
        shortcut: Layers,
        before: Modules = (),
        after: Modules = (),
    ) -> None:
        super().__init__()
        self.before = nn.Sequential(*before)
        self.branch = nn.Sequential(*branch)
        self.shortcut = nn.Sequential(*shortcut)
        self.after = nn.Sequential(*after)

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        return self.after(self.branch(x) + self.shortcut(x))


@dataclass
class Slot:
    """The place of a block in its network, and its numbers of channels."""

    stage: int
    index: int
    stride: int
    inputs: int
    inner: int
    outputs: int
    bottleneck: bool

    def convolutions(self, groups: int = 1) -> Layers:
        """Return two 3x3 convolutions, or a 1x1, a 3x3 and a 1x1, with norms and ReLUs between."""
        inner = self.inner
        if not self.bottleneck:
            return [
                conv(self.inputs, inner, 3, self.stride),
                *norm_relu(inner),
                conv(inner, inner, 3),
            ]
        middle = [*norm_relu(inner), conv(inner, inner, 3, self.stride, groups), *norm_relu(inner)]
        return [conv(self.inputs, inner, 1), *middle, conv(inner, self.outputs, 1)]

    def zero_padding(self) -> nn.Module:
        """Return a layer that appends the channels that the inputs lack, as zeros."""
        return nn.ZeroPad3d((0, 0, 0, 0, 0, self.outputs - self.inputs))


class Stages:
    """The shape of a residual network. What is left as None follows the ResNet paper.

    Attributes:
        sizes: the number of blocks in each stage.
        width: the channels of the stem.
        widths: each block's inner channels. By default each stage doubles those of the last.
    """

    def __init__(
        self,
        depth: int,
        stem: Stem,
        blocks: Blocks,
        bottleneck: bool | None,
        width: int | None,
        other_layers: int = 2,
    ) -> None:
        if bottleneck is None:
            bottleneck = stem == "imagenet" and blocks is None and depth >= 50
        depths = BOTTLENECK_DEPTHS if bottleneck else BASIC_DEPTHS
        self.sizes = stage_sizes(depth, stem, blocks, 3 if bottleneck else 2, other_layers, depths)
        self.stem = stem
        self.bottleneck = bottleneck
        self.width = width or (64 if stem == "imagenet" else 16)
        self.widths = self.doubling(self.width)

    def doubling(self, first: int) -> list[int]:
        """Return a width for each block: `first` in the first stage, and twice that in the next."""
        return [first * 2**stage for stage, size in enumerate(self.sizes) for _ in range(size)]

    def build(
        self,
        in_channels: int,
        num_classes: int,
        init: Init,
        block: Callable[[Slot], nn.Module],
        first: Modules = (),
        last: Callable[[int], Layers] = norm_relu,
    ) -> Classifier:
        """Build and initialise the network. Each stage after the first begins with stride 2.

        Args:
            block: builds one block.
            first: the layers after the small stem's convolution.
            last: maps the last block's number of channels to the layers that follow it.
        """
        inputs = self.width
        widths = iter(self.widths)
        body = [build_stem(self.stem, in_channels, inputs, *first)]
        for stage, size in enumerate(self.sizes):
            body.append(nn.Sequential())
            for index in range(size):
                inner = next(widths)
                stride = 2 if stage and not index else 1
                outputs = 4 * inner if self.bottleneck else inner
                body[-1].append(
                    block(Slot(stage, index, stride, inputs, inner, outputs, self.bottleneck))
                )
                inputs = outputs
        return he_init(Classifier([*body, *last(inputs)], inputs, num_classes), init)
