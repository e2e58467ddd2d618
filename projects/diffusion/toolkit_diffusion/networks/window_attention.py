"""Cosine self-attention over a grid of tokens, within windows, with a rotary position code."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .conditioning import Projection, zeroed


def rotary_angles(grid: Tensor, heads: int) -> Tensor:
    """Return the angles (H, W, heads, C / heads / 4) for the tokens of a grid (B, H, W, C).

    A token's position is the centre of its cell, with the longer side spanning -1 to 1, so that all
    levels of a network use the same coordinates. The frequencies are log-spaced from π to 10π, and
    are assigned to the heads in turn.
    """
    height, width = grid.shape[1:3]
    count = grid.shape[3] // 8
    exponents = torch.arange(count, device=grid.device) / count
    frequencies = (torch.pi * 10**exponents).view(-1, heads).T
    rows, columns = (
        (2 * torch.arange(side, device=grid.device) + 1 - side) / max(height, width)
        for side in (height, width)
    )
    positions = torch.cartesian_prod(rows, columns).view(height, width, 1, 2, 1)
    return (positions * frequencies[:, None]).flatten(-2)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate one pair of the last axis's entries by each angle, and leave the rest unchanged."""
    count = angles.shape[-1]
    first, second, rest = x.split([count, count, x.shape[-1] - 2 * count], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


class WindowAttention(nn.Module):
    """Self-attention over (B, H, W, width), whose logits are cosines times a learned scale.

    Args:
        window: The side of the squares within which tokens attend to each other. 0 means the whole
            grid.
        shift: Moves the windows up and left. They are cut at the grid's borders and do not wrap.
    """

    def __init__(
        self, width: int, head_width: int, window: int, shift: int, dropout: float
    ) -> None:
        super().__init__()
        self.heads = width // head_width
        self.window = window
        self.shift = shift
        self.query_key_value = Projection(width, 3 * width)
        self.scale = nn.Parameter(torch.full([self.heads], 10.0))
        self.dropout = nn.Dropout(dropout)
        self.out = zeroed(Projection(width, width))

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        shift = self.shift
        tall = self.window or height
        wide = self.window or width
        down = height // tall
        across = width // wide

        def cut(grid: Tensor) -> Tensor:
            """Turn (B, H, W, heads, head_width) into (B·heads, windows, tokens, head_width)."""
            grid = grid.roll((shift, shift), (1, 2)) if shift else grid
            grid = grid.unflatten(2, (across, wide)).unflatten(1, (down, tall))
            grid = grid.permute(0, 5, 1, 3, 2, 4, 6)
            return grid.reshape(-1, down * across, tall * wide, grid.shape[-1])

        visible = None
        if shift:
            # Rolling brings opposite borders into one window. Number the regions, so that tokens
            # attend only to their own side of a border.
            rows, columns = (
                torch.arange(side, device=x.device) >= side - shift for side in (height, width)
            )
            regions = cut((2 * rows[:, None] + columns)[None, :, :, None, None])
            visible = regions == regions.mT
        query, key, value = self.query_key_value(x).unflatten(-1, (3, self.heads, -1)).unbind(-3)
        angles = rotary_angles(x, self.heads)
        query, key = (
            rotate(F.normalize(part.float(), dim=-1, eps=1e-3), angles) for part in (query, key)
        )
        query = (query * self.scale[:, None]).to(value)
        key = key.to(value)
        mixed = F.scaled_dot_product_attention(cut(query), cut(key), cut(value), visible, scale=1.0)
        mixed = mixed.reshape(batch, self.heads, down, across, tall, wide, -1)
        mixed = mixed.permute(0, 2, 4, 3, 5, 1, 6).reshape_as(x)
        return self.out(self.dropout(mixed.roll((-shift, -shift), (1, 2)) if shift else mixed))
