"""Turning a network's depth into stages of blocks.

With the small stem, a depth means three equal stages, as in the CIFAR networks of each family's
paper. With the ImageNet stem, a depth selects one of the published four-stage networks. `blocks`,
the number of blocks in each stage, overrides the depth with either stem.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from torch import nn

Stem = Literal["small", "imagenet"]

BASIC_DEPTHS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3)}
BOTTLENECK_DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3), 200: (3, 24, 36, 3)}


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


def build_stages(
    sizes: Sequence[int], width: int, block: Callable[[int, int, int, int], tuple[nn.Module, int]]
) -> tuple[list[nn.Module], int]:
    """Build the stages for an input of `width` channels. Return them and their output channels.

    `block(inputs, stride, stage, index)` must return a block and its number of output channels.
    Each stage after the first begins with stride 2.
    """
    stages: list[nn.Module] = []
    for stage, size in enumerate(sizes):
        members = []
        for index in range(size):
            member, width = block(width, 2 if stage and not index else 1, stage, index)
            members.append(member)
        stages.append(nn.Sequential(*members))
    return stages, width


def require_positive(**arguments: int | Sequence[int]) -> None:
    for name, value in arguments.items():
        if min([value] if isinstance(value, int) else value, default=0) < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
