"""What the model families share: their layers, and how a depth becomes stages of blocks.

With the small stem, a depth means three equal stages, as in the CIFAR networks of each family's
paper. With the ImageNet stem, a depth selects one of the published four-stage networks. `blocks`,
the number of blocks in each stage, overrides the depth with either stem.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

from torch import Tensor, nn

Init = Literal["fan_in", "fan_out"]
Stem = Literal["small", "imagenet"]

BASIC_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
BOTTLENECK_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}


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
        neck: Iterable[nn.Module] | None = None,
    ) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.neck = nn.Sequential(*(global_average() if neck is None else neck))
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.neck(self.body(images)))


class Residual(nn.Module):
    """Computes `after(branch(x) + shortcut(x))`, where x is `before(input)`."""

    def __init__(
        self,
        branch: Sequence[nn.Module],
        shortcut: Sequence[nn.Module] = (),
        before: Sequence[nn.Module] = (),
        after: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.before = nn.Sequential(*before)
        self.branch = nn.Sequential(*branch)
        self.shortcut = nn.Sequential(*shortcut)
        self.after = nn.Sequential(*after)

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x)
        return self.after(self.branch(x) + self.shortcut(x))


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """A convolution without bias that keeps the map's size, apart from its stride."""
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


def norm_relu(width: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]


def optional_dropout(p: float) -> list[nn.Module]:
    return [nn.Dropout(p)] if p else []


def global_average() -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


def build_stem(stem: Stem, inputs: int, outputs: int, *after_small: nn.Module) -> nn.Sequential:
    """A model's first layers. The small stem is one convolution, followed by `after_small`."""
    if stem == "small":
        return nn.Sequential(conv(inputs, outputs, 3), *after_small)
    return nn.Sequential(conv(inputs, outputs, 7, 2), *norm_relu(outputs), nn.MaxPool2d(3, 2, 1))


def conv_chain(
    inputs: int, inner: int, outputs: int, stride: int, bottleneck: bool, groups: int = 1
) -> list[nn.Module]:
    """The convolutions of a residual branch, with BatchNorm and ReLU between them.

    They are two 3x3 convolutions, or with `bottleneck` a 1x1, a 3x3 and a 1x1 convolution.
    """
    if not bottleneck:
        return [conv(inputs, inner, 3, stride), *norm_relu(inner), conv(inner, outputs, 3)]
    return [
        conv(inputs, inner, 1),
        *norm_relu(inner),
        conv(inner, inner, 3, stride, groups),
        *norm_relu(inner),
        conv(inner, outputs, 1),
    ]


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
        require_positive(blocks=blocks)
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


def residual_layout(
    depth: int, stem: Stem, blocks: Sequence[int] | None, bottleneck: bool | None
) -> tuple[Sequence[int], bool]:
    """A ResNet's stage sizes, and whether it uses bottlenecks (by default, as in the paper)."""
    if bottleneck is None:
        bottleneck = stem == "imagenet" and blocks is None and depth >= 50
    depths = BOTTLENECK_DEPTHS if bottleneck else BASIC_DEPTHS
    return stage_sizes(depth, stem, blocks, 3 if bottleneck else 2, 2, depths), bottleneck


def stem_width(width: int | None, stem: Stem) -> int:
    """`width` if it is given, and otherwise the usual width for this stem."""
    if width is None:
        return 64 if stem == "imagenet" else 16
    require_positive(width=width)
    return width


def residual_network(
    first: nn.Module,
    width: int,
    sizes: Sequence[int],
    block: Callable[[int, int, int, int], tuple[nn.Module, int]],
    last: Callable[[int], list[nn.Module]],
    num_classes: int,
    init: Init,
) -> Classifier:
    """Build and initialise a network of stages. Each stage after the first begins with stride 2.

    Args:
        first: the stem, which puts out `width` channels.
        sizes: the number of blocks in each stage.
        block: maps `(inputs, stride, stage, index)` to a block and its number of output channels.
        last: maps the last block's number of channels to the layers that follow it.
    """
    body = [first]
    for stage, size in enumerate(sizes):
        members = nn.Sequential()
        for index in range(size):
            member, width = block(width, 2 if stage and not index else 1, stage, index)
            members.append(member)
        body.append(members)
    return he_init(Classifier(body + last(width), width, num_classes), init)


def require_positive(**arguments: int | Sequence[int]) -> None:
    for name, value in arguments.items():
        if min([value] if isinstance(value, int) else value, default=0) < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
