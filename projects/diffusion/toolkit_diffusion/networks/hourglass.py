"""The hourglass diffusion transformer (Crowson et al., 2024). Grids of tokens are (B, H, W, C)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import Count
from toolkit.utils import Size

from ..condition import Condition
from .conditioning import (
    AUGMENTATION_WIDTH,
    Attention,
    Blocks,
    PatchNetwork,
    Projection,
    class_rows,
    levels_with_tokens,
    random_frequencies,
    zeroed,
)
from .window_attention import WindowAttention


def rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    """Apply RMS norm in float32, because the sum of squares can overflow in half precision."""
    return (F.rms_norm(x.float(), x.shape[-1:], eps=1e-6) * scale).to(x.dtype)


def merge(grid: Tensor, side: int) -> Tensor:
    """Join each square of `side` by `side` tokens into one token."""
    return grid.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3).flatten(3)


def split(grid: Tensor, side: int) -> Tensor:
    """The inverse of `merge`."""
    return grid.unflatten(3, (side, side, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight)


class AdaptiveRMSNorm(nn.Module):
    """RMS norm whose scale comes from the mapping network."""

    def __init__(self, width: int, mapping_width: int) -> None:
        super().__init__()
        self.modulation = zeroed(Projection(mapping_width, width))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        return rms_norm(x, 1 + self.modulation(style)[:, None, None])


class GatedFeedForward(nn.Module):
    """GEGLU at three times the width. The output starts at zero."""

    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.up = Projection(width, 6 * width)
        self.dropout = nn.Dropout(dropout)
        self.down = zeroed(Projection(3 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.up(x).chunk(2, dim=-1)
        return self.down(self.dropout(value * F.gelu(gate)))


class FourierProjection(nn.Module):
    """A linear map of fixed random Fourier features: (B, inputs) to (B, width)."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.frequencies = random_frequencies(width, inputs)
        self.projection = Projection(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Autocast would take a matrix product to half precision, which is too coarse for angles.
        angles = 2 * math.pi * (x[:, None] * self.frequencies).sum(dim=-1)
        return self.projection(torch.cat([angles.cos(), angles.sin()], dim=1))


class ResidualMapping(nn.Module):
    """Turns the noise level, class and augmentation into one (B, width) vector."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.noise = FourierProjection(1, width)
        self.augmentation = FourierProjection(AUGMENTATION_WIDTH, width)
        self.classes = nn.Embedding(num_classes + 1, width) if num_classes else None
        self.first_norm = RMSNorm(width)
        self.last_norm = RMSNorm(width)
        self.blocks = nn.ModuleList(
            nn.Sequential(RMSNorm(width), GatedFeedForward(width)) for _ in range(2)
        )

    def forward(self, sigma: Tensor, condition: Condition) -> Tensor:
        augmentation = condition.augmentation
        if augmentation is None:
            augmentation = sigma.new_zeros(len(sigma), AUGMENTATION_WIDTH)
        hidden = self.noise(sigma.log()[:, None] / 4) + self.augmentation(augmentation)
        if self.classes:
            hidden = hidden + class_rows(self.classes, condition.labels)
        hidden = self.first_norm(hidden)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last_norm(hidden)


class HourglassLayer(nn.Module):
    """Self-attention, cross-attention if there is a `token_width`, and a feed-forward layer."""

    def __init__(
        self,
        width: int,
        head_width: int,
        mapping_width: int,
        window: int,
        shift: int,
        dropout: float,
        token_width: int,
    ) -> None:
        super().__init__()
        self.attention_norm = AdaptiveRMSNorm(width, mapping_width)
        self.attention = WindowAttention(width, head_width, window, shift, dropout)
        self.cross_attention = None
        if token_width:
            self.cross_norm = AdaptiveRMSNorm(width, mapping_width)
            self.cross_attention = Attention(width, head_width, dropout, token_width)
        self.mlp_norm = AdaptiveRMSNorm(width, mapping_width)
        self.mlp = GatedFeedForward(width, dropout)

    def forward(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        x = x + self.attention(self.attention_norm(x, style))
        if self.cross_attention:
            queries = self.cross_norm(x, style).flatten(1, 2)
            x = x + self.cross_attention(queries, condition).reshape_as(x)
        return x + self.mlp(self.mlp_norm(x, style))


class SplitWithSkip(nn.Module):
    """Splits each token into four, and blends them with the skip connection by a learned weight."""

    def __init__(self, coarse_width: int, width: int) -> None:
        super().__init__()
        self.projection = Projection(coarse_width, 4 * width)
        self.share = nn.Parameter(torch.tensor([0.5]))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return skip + self.share * (split(self.projection(x), 2) - skip)


class Hourglass(PatchNetwork):
    """An hourglass transformer for diffusion, which merges 2×2 tokens into one at each level.

    The diffusion task supplies the arguments from `in_channels` to `augmented`. The output is zero
    at initialisation.

    Args:
        in_channels: The number of image channels.
        image_size: The images' height and width.
        out_channels: The number of output channels. The default is `in_channels`.
        num_classes: The number of classes to condition on, or 0 for none.
        condition_channels: The number of channels of the image condition, or 0 for none.
        token_width: The size of the condition's tokens, or 0 for none.
        augmented: Has no effect. As in k-diffusion, this network always reads an augmentation,
            which is zeros if there is none.
        patch_size: The side in pixels of a token at the first level.
        widths: The size of a token at each level.
        depths: The number of layers at each level. Every level but the last has that many on the
            way down and again on the way up.
        windows: The side in tokens of the attention windows at each level, or 0 for global
            attention. Every second layer shifts its windows by half. The default is 8, with global
            attention at the last level.
        cross_attention: The levels that attend to the condition's tokens, if there are any.
            Negative numbers count from the deepest level.
        head_width: The size of an attention head. It must be a multiple of 8 that divides each
            width.
        mapping_width: The size of the vector that encodes noise level, class and augmentation.
        dropout: One dropout rate, or one for each level.

    Raises:
        ValueError: If the lists differ in length, if a size is invalid, or if the images do not
            divide into whole patches and windows.
    """

    def __init__(
        self,
        in_channels: int,
        image_size: Size,
        out_channels: int | None = None,
        num_classes: int = 0,
        condition_channels: int = 0,
        token_width: int = 0,
        augmented: bool = False,
        patch_size: Count = 4,
        widths: Sequence[Count] = (128, 256, 512),
        depths: Sequence[Count] = (2, 2, 4),
        windows: Sequence[int] | None = None,
        cross_attention: Sequence[int] = (-1,),
        head_width: Count = 64,
        mapping_width: Count = 256,
        dropout: float | Sequence[float] = 0.0,
    ) -> None:
        super().__init__(patch_size, condition_channels)
        last = len(widths) - 1
        sides = [8] * last + [0] if windows is None else windows
        rates = dropout if isinstance(dropout, Sequence) else [dropout] * len(widths)
        for name, values in {"depths": depths, "windows": sides, "dropout": rates}.items():
            if len(values) != len(widths) or min(values, default=-1) < 0:
                raise ValueError(
                    f"{name} is {list(values)}, but needs one entry for each of the widths "
                    f"{list(widths)}, none of them negative"
                )
        if head_width % 8 or any(width % head_width for width in widths):
            raise ValueError(
                f"head_width ({head_width}) must be a multiple of 8 that divides each of the "
                f"widths {list(widths)}"
            )
        multiple = patch_size * math.lcm(*(2**level * (w or 1) for level, w in enumerate(sides)))
        if any(side % multiple for side in image_size):
            raise ValueError(
                f"images of {image_size[0]}x{image_size[1]} do not fit patch_size {patch_size} and "
                f"windows {list(sides)}: each side must be a multiple of {multiple}. Set "
                "INPUT.SIZE, or use other windows (0 is global attention), fewer levels or smaller "
                "patches"
            )
        reads = levels_with_tokens(cross_attention, len(widths), token_width)

        def stack(level: int, first: int) -> Blocks:
            return Blocks(
                HourglassLayer(
                    widths[level],
                    head_width,
                    mapping_width,
                    window=sides[level],
                    shift=sides[level] // 2 * (number % 2),
                    dropout=rates[level],
                    token_width=token_width if level in reads else 0,
                )
                for number in range(first, first + depths[level])
            )

        self.mapping = ResidualMapping(mapping_width, num_classes)
        area = patch_size**2
        self.stem = Projection((in_channels + condition_channels) * area, widths[0])
        self.down = nn.ModuleList(stack(level, 0) for level in range(last + 1))
        self.merges = nn.ModuleList(
            Projection(4 * fine, coarse) for fine, coarse in pairwise(widths)
        )
        self.splits = nn.ModuleList(
            SplitWithSkip(coarse, fine) for fine, coarse in pairwise(widths)
        )
        self.up = nn.ModuleList(stack(level, depths[level]) for level in range(last))
        self.norm = RMSNorm(widths[0])
        self.head = zeroed(Projection(widths[0], (out_channels or in_channels) * area))

    def lr_multipliers(self) -> dict[str, float]:
        """Return the factor of 1/3 on the mapping network's learning rate."""
        return {"mapping": 1 / 3}

    def transform(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        x = self.stem(merge(x.movedim(1, 3), self.patch_size))
        skips = []
        for blocks, projection in zip(self.down, self.merges, strict=False):
            skips.append(blocks(x, style, condition))
            x = projection(merge(skips[-1], 2))
        x = self.down[-1](x, style, condition)
        for level in reversed(range(len(skips))):
            x = self.up[level](self.splits[level](x, skips[level]), style, condition)
        return split(self.head(self.norm(x)), self.patch_size).movedim(3, 1)
