"""Cosine self-attention over a grid of tokens, within windows, with a rotary position code."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .conditioning import zeroed


def rotary_angles(grid: Tensor, heads: int, head_width: int) -> Tensor:
    """Return the angles (H, W, heads, head_width / 4) for the tokens of a grid (B, H, W, C).

    A token's position is the centre of its cell, with the longer side spanning -1 to 1, so that all
    levels of a network use the same coordinates. The frequencies are log-spaced from π to 10π, and
    are assigned to the heads in turn.
    """
    height, width = grid.shape[1:3]
    count = heads * head_width // 8
    exponents = torch.arange(count, device=grid.device) / count
    frequencies = (math.pi * 10**exponents).view(-1, heads).T
    rows, columns = (
        (2 * torch.arange(side, device=grid.device) + 1 - side) / max(height, width)
        for side in (height, width)
    )
    positions = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1)
    return (positions[:, :, None, :, None] * frequencies[:, None]).flatten(-2)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate one pair of the last axis's entries by each angle, and leave the rest unchanged."""
    count = angles.shape[-1]
    first, second, rest = x.split([count, count, x.shape[-1] - 2 * count], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def attend_in_windows(query: Tensor, key: Tensor, value: Tensor, window: int, shift: int) -> Tensor:
    """Attend within windows, with unscaled logits. All tensors are (B, H, W, heads, head_width).

    Args:
        window: The side of the squares within which tokens attend to each other. 0 means the whole
            grid.
        shift: Moves the windows up and left. They are cut at the grid's borders and do not wrap.
    """
    batch, height, width, heads, _ = query.shape
    tall, wide = (window, window) if window else (height, width)
    down, across = height // tall, width // wide

    def cut(x: Tensor) -> Tensor:
        x = x.roll((shift, shift), dims=(1, 2)) if shift else x
        x = x.unflatten(2, (across, wide)).unflatten(1, (down, tall)).permute(0, 5, 1, 3, 2, 4, 6)
        return x.reshape(-1, down * across, tall * wide, x.shape[-1])

    visible = None
    if shift:
        # Rolling brings opposite borders into one window. Number the regions, so that tokens attend
        # only to their own side of a border.
        rows, columns = (
            torch.arange(side, device=query.device) >= side - shift for side in (height, width)
        )
        regions = cut((2 * rows[:, None] + columns)[None, :, :, None, None])
        visible = regions == regions.transpose(2, 3)
    mixed = F.scaled_dot_product_attention(cut(query), cut(key), cut(value), visible, scale=1.0)
    mixed = mixed.reshape(batch, heads, down, across, tall, wide, -1).permute(0, 2, 4, 3, 5, 1, 6)
    mixed = mixed.reshape(value.shape)
    return mixed.roll((-shift, -shift), dims=(1, 2)) if shift else mixed


class WindowAttention(nn.Module):
    """Self-attention over (B, H, W, width), whose logits are cosines times a learned scale."""

    def __init__(
        self, width: int, head_width: int, window: int, shift: int, dropout: float
    ) -> None:
        super().__init__()
        self.heads, self.window, self.shift = width // head_width, window, shift
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.scale = nn.Parameter(torch.full((self.heads,), 10.0))
        self.dropout = nn.Dropout(dropout)
        self.out = zeroed(nn.Linear(width, width, bias=False))

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        query, key, value = self.query_key_value(x).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        query, key = (
            rotate(F.normalize(part.to(angles.dtype), dim=-1, eps=1e-3), angles)
            for part in (query, key)
        )
        query = query * self.scale[:, None]
        mixed = attend_in_windows(
            query.to(value.dtype), key.to(value.dtype), value, self.window, self.shift
        )
        return self.out(self.dropout(mixed.flatten(-2)))
