"""The layers that inflation adds. Each starts as the identity, so the 2-D model is unchanged.

They see frames folded into the batch, clip by clip: (B·F, C, H, W), or tokens (B·F, H·W, C).
Every tensor that they add has "temporal" in its name, and the 2-D tensors keep their names.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F


@dataclass
class Fold:
    """The number of frames per clip in the current pass, or 0 for images.

    All layers of a model share one instance.
    """

    frames: int = 0


class PseudoConv3d(nn.Conv2d):
    """A 2-D convolution of each frame, then a 1-D convolution along the frames at each pixel.

    The input convolution of a base that takes no hint gets zero weights for `hint_channels` more
    inputs. They are a separate tensor, so that they can train while the others stay frozen.
    """

    def __init__(self, spatial: Any, fold: Fold, hint_channels: int = 0) -> None:
        geometry = spatial.out_channels, spatial.kernel_size, spatial.stride, spatial.padding
        super().__init__(spatial.in_channels, *geometry, device="meta")
        self.weight = spatial.weight
        self.bias = spatial.bias
        self.fold = fold
        self.temporal_conv = _FrameConv(self.out_channels, self.out_channels, 3)
        self.temporal_hint = None
        if hint_channels:
            self.temporal_hint = nn.Conv2d(hint_channels, *geometry, bias=False)
            nn.init.zeros_(self.temporal_hint.weight)

    def forward(self, input: Tensor) -> Tensor:
        x = super().forward(input[:, : self.in_channels])
        if not self.fold.frames:
            return x
        if self.temporal_hint:
            x = x + self.temporal_hint(input[:, self.in_channels :])
        return self.temporal_conv(x, self.fold.frames)


class _FrameConv(nn.Conv1d):
    bias: Tensor

    def reset_parameters(self) -> None:
        self.weight.data.zero_()[:, :, 1].diagonal().fill_(1)
        self.bias.data.zero_()

    def forward(self, x: Tensor, frames: int) -> Tensor:  # type: ignore[override]
        # As a 3×1 convolution over (frame, pixel), channels-last input is regrouped without a copy.
        rows = x.flatten(2).unflatten(0, (-1, frames)).transpose(1, 2)
        rows = F.conv2d(rows, self.weight[..., None], self.bias, padding=(1, 0))
        return rows.transpose(1, 2).reshape_as(x)


class TemporalAttention(nn.Module):
    """Self-attention among the frames at each pixel, with no mask and no position code."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = nn.Linear(width, width)
        nn.init.zeros_(self.to_out.weight)
        nn.init.zeros_(self.to_out.bias)

    def forward(self, tokens: Tensor, frames: int) -> Tensor:
        by_pixel = tokens.unflatten(0, (-1, frames)).transpose(1, 2)  # (B, H·W, F, C)
        qkv = self.to_qkv(by_pixel.flatten(0, 1)).unflatten(2, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return self.to_out(mixed.reshape_as(by_pixel).transpose(1, 2).flatten(0, 1))


class SpaceTimeBlock(nn.Module):
    """A diffusers transformer block's parts, with temporal attention before the feed-forward."""

    def __init__(self, block: Any, fold: Fold) -> None:
        super().__init__()
        self.fold = fold
        self.norm1 = block.norm1
        self.attn1 = block.attn1
        self.norm2 = block.norm2
        self.attn2 = block.attn2
        self.norm_temporal = nn.LayerNorm(block.dim)
        self.attn_temporal = TemporalAttention(block.dim, block.attn1.heads)
        self.norm3 = block.norm3
        self.ff = block.ff

    def forward(self, x: Tensor, encoder_hidden_states: Tensor, **unused: object) -> Tensor:
        x = x + self.attn1(self.norm1(x))
        x = x + self.attn2(self.norm2(x), encoder_hidden_states)
        if self.fold.frames:
            x = x + self.attn_temporal(self.norm_temporal(x), self.fold.frames)
        return x + self.ff(self.norm3(x))
