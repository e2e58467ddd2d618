"""What the residual families share: a stem, and stages of blocks that halve the map in turn."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from .blocks import (
    Classifier,
    Init,
    Layers,
    Stem,
    build_stem,
    conv,
    he_init,
    norm_relu,
    stage_sizes,
)

BASIC_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
BOTTLENECK_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}


class Residual(nn.Module):
    """Computes `after(branch(x) + shortcut(x))`, where x is `before(input)`."""

    def __init__(
        self,
        branch: Layers,
        shortcut: Layers,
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


@dataclasses.dataclass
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
        blocks: Sequence[int] | None,
        bottleneck: bool | None,
        width: int | None,
        other_layers: int = 2,
    ) -> None:
        if bottleneck is None:
            bottleneck = stem == "imagenet" and blocks is None and depth >= 50
        depths = BOTTLENECK_DEPTHS if bottleneck else BASIC_DEPTHS
        self.sizes = stage_sizes(depth, stem, blocks, 3 if bottleneck else 2, other_layers, depths)
        self.stem, self.bottleneck = stem, bottleneck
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
        first: Sequence[nn.Module] = (),
        last: Callable[[int], Layers] = norm_relu,
    ) -> Classifier:
        """Build and initialise the network. Each stage after the first begins with stride 2.

        Args:
            block: builds one block.
            first: the layers after the small stem's convolution.
            last: maps the last block's number of channels to the layers that follow it.
        """
        inputs, widths = self.width, iter(self.widths)
        body = [build_stem(self.stem, in_channels, inputs, *first)]
        for stage, size in enumerate(self.sizes):
            body.append(nn.Sequential())
            for index in range(size):
                inner, stride = next(widths), 2 if stage and not index else 1
                outputs = 4 * inner if self.bottleneck else inner
                body[-1].append(
                    block(Slot(stage, index, stride, inputs, inner, outputs, self.bottleneck))
                )
                inputs = outputs
        return he_init(Classifier([*body, *last(inputs)], inputs, num_classes), init)
