"""The U-Net of k-diffusion (Crowson), with class, image and token conditions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import Count
from toolkit.utils import Size

from ..condition import Condition
from .conditioning import (
    Attention,
    Blocks,
    MappingNetwork,
    PatchNetwork,
    level_numbers,
    levels_with_tokens,
    orthogonal,
    zeroed,
)


class AdaptiveGroupNorm(nn.Module):
    """Group norm whose scale and shift come from the mapping network."""

    def __init__(self, channels: int, mapping_width: int) -> None:
        super().__init__()
        self.groups = max(1, channels // 32)
        if channels % self.groups:
            raise ValueError(f"{channels} channels cannot be split into {self.groups} norm groups")
        self.modulation = zeroed(nn.Linear(mapping_width, 2 * channels))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.modulation(style)[:, :, None, None].chunk(2, dim=1)
        return F.group_norm(x, self.groups) * (1 + scale) + shift


class ResidualBlock(nn.Module):
    def __init__(
        self, inputs: int, inner: int, outputs: int, mapping_width: int, dropout: float
    ) -> None:
        super().__init__()
        self.norm1 = AdaptiveGroupNorm(inputs, mapping_width)
        self.conv1 = nn.Conv2d(inputs, inner, 3, padding=1)
        self.norm2 = AdaptiveGroupNorm(inner, mapping_width)
        self.conv2 = zeroed(nn.Conv2d(inner, outputs, 3, padding=1))
        self.dropout = nn.Dropout2d(dropout)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            self.shortcut = orthogonal(nn.Conv2d(inputs, outputs, 1, bias=False))

    def forward(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        hidden = self.dropout(self.conv1(F.gelu(self.norm1(x, style))))
        hidden = self.dropout(self.conv2(F.gelu(self.norm2(hidden, style))))
        return self.shortcut(x) + hidden


class AttentionBlock(nn.Module):
    """Self-attention over the pixels, or cross-attention if `token_width` is set."""

    def __init__(self, channels: int, mapping_width: int, dropout: float, token_width: int) -> None:
        super().__init__()
        self.norm = AdaptiveGroupNorm(channels, mapping_width)
        self.attention = Attention(channels, 64, dropout, token_width)

    def forward(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        pixels = self.norm(x, style).flatten(2).mT
        return x + self.attention(pixels, condition).mT.unflatten(2, x.shape[2:])


def resample(x: Tensor, up: bool) -> Tensor:
    """Halve the size with a fixed low-pass filter, or double it with that filter's transpose."""
    # The taps are [1, 3, 3, 1] / 8. They are computed on the device, because copying them from the
    # host would make the host wait for the device.
    taps = (4 - 2 * torch.linspace(-1.5, 1.5, 4, device=x.device).abs()).to(x) / 8
    channels = x.shape[1]
    padded = F.pad(x, [1] * 4, "reflect")
    kernel = taps.outer(taps).expand(channels, 1, 4, 4)
    if up:
        return F.conv_transpose2d(padded, 4 * kernel, stride=2, padding=3, groups=channels)
    return F.conv2d(padded, kernel, stride=2, groups=channels)


class DiffusionUNet(PatchNetwork):
    """A U-Net for diffusion, in the design of k-diffusion.

    The diffusion task supplies the arguments from `in_channels` to `augmented`. The output is zero
    at initialisation.

    Args:
        in_channels: The number of image channels.
        image_size: The images' height and width.
        out_channels: The number of output channels. The default is `in_channels`.
        num_classes: The number of classes to condition on, or 0 for none.
        condition_channels: The number of channels of the image condition, or 0 for none.
        token_width: The size of the condition's tokens, or 0 for none.
        augmented: Whether the network is told how each image was augmented.
        channels: The width of each level, finest first. Each further level halves the resolution.
        depths: The number of residual blocks at each level, on the way down and again on the way
            up.
        self_attention: The levels that have self-attention, numbered from 0. Negative numbers count
            from the deepest level.
        cross_attention: The levels that attend to the condition's tokens, if there are any.
        patch_size: Squares of pixels with this side are folded into channels before the first
            level.
        mapping_width: The size of the vector that encodes noise level, class and augmentation.
        dropout: The dropout rate in the residual blocks and in attention.

    Raises:
        ValueError: If `channels` and `depths` differ in length, if a size or level is invalid, or
            if the images cannot be halved as often as the levels need.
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
        channels: Sequence[Count] = (128, 128, 256),
        depths: Sequence[Count] = (2, 4, 4),
        self_attention: Sequence[int] = (-1,),
        cross_attention: Sequence[int] = (-1,),
        patch_size: Count = 1,
        mapping_width: Count = 256,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(patch_size, condition_channels)
        levels = len(channels)
        if not levels or len(depths) != levels:
            raise ValueError(
                f"channels {list(channels)} and depths {list(depths)} need one positive entry for "
                "each level"
            )
        multiple = patch_size * 2 ** (levels - 1)
        smallest = multiple * min(levels, 2)  # Resampling reflects, which needs two pixels.
        if any(side % multiple or side < smallest for side in image_size):
            raise ValueError(
                f"images of {image_size[0]}x{image_size[1]} do not fit {levels} levels with "
                f"patch_size {patch_size}: each side must be a multiple of {multiple} and at least "
                f"{smallest}. Set INPUT.SIZE, or use fewer levels or smaller patches"
            )
        attends = level_numbers("self_attention", self_attention, levels)
        reads = levels_with_tokens(cross_attention, levels, token_width)

        def stack(level: int, inputs: int, outputs: int) -> Blocks:
            inner = channels[level]
            blocks = Blocks()
            for width in [inner] * (depths[level] - 1) + [outputs]:
                blocks.append(ResidualBlock(inputs, inner, width, mapping_width, dropout))
                if level in attends:
                    blocks.append(AttentionBlock(width, mapping_width, dropout, 0))
                if level in reads:
                    blocks.append(AttentionBlock(width, mapping_width, dropout, token_width))
                inputs = width
            return blocks

        self.mapping = MappingNetwork(mapping_width, num_classes, augmented)
        area = patch_size**2
        self.stem = nn.Conv2d((in_channels + condition_channels) * area, channels[0], 1)
        self.down = nn.ModuleList()
        self.up = nn.ModuleList()
        for level, width in enumerate(channels):
            finer = channels[max(0, level - 1)]
            self.down.append(stack(level, finer, width))
            self.up.append(stack(level, width if level == levels - 1 else 2 * width, finer))
        self.head = zeroed(nn.Conv2d(channels[0], (out_channels or in_channels) * area, 1))

    def transform(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        x = self.stem(F.pixel_unshuffle(x, self.patch_size))
        skips = []
        for level, blocks in enumerate(self.down):
            if level:
                skips.append(x)
                x = resample(x, up=False)
            x = blocks(x, style, condition)
        for blocks in reversed(self.up):
            x = blocks(x, style, condition)
            if skips:
                x = torch.cat([resample(x, up=True), skips.pop()], dim=1)
        return F.pixel_shuffle(self.head(x), self.patch_size)
