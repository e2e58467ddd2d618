"""The layers that inflation adds. Each starts as the identity, so the 2-D model is unchanged.

They see frames folded into the batch, clip by clip: (B·F, C, H, W), or tokens (B·F, H·W, C).
Every tensor that they add has "temporal" in its name, and the 2-D tensors keep their names.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclasses.dataclass
class Fold:
    """The number of frames per clip in the current pass, or None for images.

    All layers of a model share one instance.
    """

    frames: int | None = None


def _geometry(conv: nn.Conv2d) -> dict[str, Any]:
    names = ("out_channels", "kernel_size", "stride", "padding")
    return {name: getattr(conv, name) for name in names}


class PseudoConv3d(nn.Conv2d):
    """A 2-D convolution of each frame, then a 1-D convolution along the frames at each pixel."""

    def __init__(self, spatial: nn.Conv2d, fold: Fold) -> None:
        super().__init__(spatial.in_channels, device="meta", **_geometry(spatial))
        self.weight, self.bias = spatial.weight, spatial.bias
        self.fold = fold
        self.temporal_conv = _FrameConv(self.out_channels, self.out_channels, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        return self.mix_frames(super().forward(input))

    def mix_frames(self, x: Tensor) -> Tensor:
        return x if self.fold.frames is None else self.temporal_conv(x, self.fold.frames)


class HintedConv3d(PseudoConv3d):
    """The input convolution of a base that takes no hint, with extra zero weights for the hint.

    The extra weights are a separate tensor, so that they can train while the others stay frozen.
    """

    def __init__(self, spatial: nn.Conv2d, fold: Fold, extra_channels: int) -> None:
        super().__init__(spatial, fold)
        self.temporal_hint = nn.Conv2d(extra_channels, bias=False, **_geometry(spatial))
        nn.init.zeros_(self.temporal_hint.weight)

    def forward(self, input: Tensor) -> Tensor:
        x = nn.Conv2d.forward(self, input[:, : self.in_channels])
        if self.fold.frames is not None:
            x = x + self.temporal_hint(input[:, self.in_channels :])
        return self.mix_frames(x)


class _FrameConv(nn.Conv1d):
    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.weight.zero_()[:, :, 1].diagonal().fill_(1)
            if self.bias is not None:
                self.bias.zero_()

    def forward(self, x: Tensor, frames: int) -> Tensor:  # type: ignore[override]
        # As a 3×1 convolution over (frame, pixel), channels-last input is regrouped without a copy.
        rows = x.flatten(2).unflatten(0, (-1, frames)).transpose(1, 2)
        rows = F.conv2d(rows, self.weight[..., None], self.bias, padding=(1, 0))
        return rows.transpose(1, 2).reshape(x.shape)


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
        return self.to_out(mixed.reshape(by_pixel.shape).transpose(1, 2).flatten(0, 1))


class SpaceTimeBlock(nn.Module):
    """A diffusers transformer block's parts, with temporal attention before the feed-forward."""

    def __init__(self, block: Any, fold: Fold) -> None:
        super().__init__()
        self.fold = fold
        self.norm1, self.attn1 = block.norm1, block.attn1
        self.norm2, self.attn2 = block.norm2, block.attn2
        self.norm_temporal = nn.LayerNorm(block.dim)
        self.attn_temporal = TemporalAttention(block.dim, block.attn1.heads)
        self.norm3, self.ff = block.norm3, block.ff

    def forward(self, x: Tensor, encoder_hidden_states: Tensor, **unused: Any) -> Tensor:
        x = x + self.attn1(self.norm1(x))
        x = x + self.attn2(self.norm2(x), encoder_hidden_states)
        if self.fold.frames is not None:
            x = x + self.attn_temporal(self.norm_temporal(x), self.fold.frames)
        return x + self.ff(self.norm3(x))
