"""The parts through which a network reads its noise level and its conditions."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..condition import NO_CONDITION, Condition

AUGMENTATION_WIDTH = 9

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

Projection = partial(nn.Linear, bias=False)
"""A linear layer without a bias."""


def zeroed(layer: Layer) -> Layer:
    """Set a layer's parameters to zero, so that the branch it ends adds nothing at first."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def orthogonal(layer: Layer) -> Layer:
    nn.init.orthogonal_(layer.weight)
    return layer


def level_numbers(name: str, levels: Sequence[int], count: int) -> set[int]:
    """Return `levels` as indices from 0, where -1 is the last of `count`. Errors cite `name`."""
    if any(not -count <= level < count for level in levels):
        raise ValueError(f"{name} is {list(levels)}, but the levels are 0 to {count - 1}")
    return {level % count for level in levels}


def levels_with_tokens(cross_attention: Sequence[int], count: int, token_width: int) -> set[int]:
    """Return the levels that attend to the condition's tokens, which are none without tokens."""
    if token_width and not cross_attention:
        raise ValueError("there are tokens to read, but cross_attention names no level")
    return level_numbers("cross_attention", cross_attention if token_width else (), count)


def class_rows(table: nn.Embedding, labels: Tensor | None) -> Tensor:
    """Return each sample's row of `table`, whose last row means "no class"."""
    if labels is None:
        return table.weight[-1]
    return table(labels.masked_fill(labels < 0, table.num_embeddings - 1))


def random_frequencies(width: int, *inputs: int) -> Tensor:
    """Return a buffer of frequencies, whose sines and cosines together number `width`."""
    if width % 2:
        raise ValueError(f"mapping_width must be even, got {width}")
    return nn.Buffer(torch.randn(width // 2, *inputs))


class MappingNetwork(nn.Module):
    """Turns the noise level, class and augmentation into one (B, width) vector."""

    def __init__(self, width: int, num_classes: int, augmented: bool) -> None:
        super().__init__()
        self.frequencies = random_frequencies(width)
        self.classes = nn.Embedding(num_classes + 1, width) if num_classes else None
        self.augmentation = Projection(AUGMENTATION_WIDTH, width) if augmented else None
        self.layers = nn.Sequential(
            orthogonal(nn.Linear(width, width)),
            nn.GELU(),
            orthogonal(nn.Linear(width, width)),
            nn.GELU(),
        )

    def forward(self, sigma: Tensor, condition: Condition) -> Tensor:
        angles = 2 * torch.pi * (sigma.log() / 4)[:, None] * self.frequencies
        hidden = torch.cat([angles.cos(), angles.sin()], dim=1)
        if self.classes:
            hidden = hidden + class_rows(self.classes, condition.labels)
        if self.augmentation and condition.augmentation is not None:
            hidden = hidden + self.augmentation(condition.augmentation)
        return self.layers(hidden)


class Blocks(nn.ModuleList):
    """Runs its blocks in turn, and gives each the mapping network's output and the condition."""

    def forward(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        for block in self:
            x = block(x, style, condition)
        return x


class PatchNetwork(nn.Module):
    """The base class of the networks, which read patches of the image and its image condition.

    A subclass has the modules `mapping`, `stem` and `head`, and implements `transform`.
    """

    mapping: nn.Module

    def __init__(self, patch_size: int, condition_channels: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.condition_channels = condition_channels

    def no_weight_decay(self) -> set[str]:
        """Return the names of the input and output projections, which get no weight decay."""
        return {"stem.weight", "head.weight"}

    def forward(self, x: Tensor, sigma: Tensor, condition: Condition = NO_CONDITION) -> Tensor:
        """Map images (B, C, H, W) at noise levels (B,) to outputs (B, out_channels, H, W)."""
        if self.condition_channels:
            image = condition.image
            if image is None:
                image = x.new_zeros(len(x), self.condition_channels, *x.shape[2:])
            x = torch.cat([x, image], dim=1)
        return self.transform(x, self.mapping(sigma, condition), condition)

    def transform(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        """Compute the outputs from the joined images and the mapping network's output."""
        raise NotImplementedError


class Attention(nn.Module):
    """Multi-head attention over (B, N, width): self-attention, or cross with `token_width`.

    The output is zero at initialisation. It is also zero for a sample whose tokens are all padding,
    so that dropping a sample's tokens equals having none.
    """

    def __init__(self, width: int, head_width: int, dropout: float, token_width: int) -> None:
        super().__init__()
        self.heads = max(1, width // head_width)
        if width % self.heads:
            raise ValueError(f"a width of {width} cannot be split into {self.heads} heads")
        self.dropout = dropout
        self.token_norm = nn.LayerNorm(token_width) if token_width else None
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(token_width or width, 2 * width)
        self.out = zeroed(nn.Linear(width, width))

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        source = x
        visible = None
        if self.token_norm:
            if condition.tokens is None:
                return torch.zeros_like(x)
            source = condition.tokens
            if condition.padding is not None:
                padding = condition.padding.bool()[:, :, None]
                source = source.masked_fill(padding, 0)
                empty = padding.all(dim=1, keepdim=True)
                # A softmax over no tokens is undefined. Samples without tokens therefore attend to
                # all positions, and their output is then set to zero.
                visible = (~padding | empty).mT[:, None]
            source = self.token_norm(source)
        parts = self.query(x), *self.key_value(source).chunk(2, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, visible, dropout)
        output = self.out(mixed.transpose(1, 2).flatten(2))
        return output if visible is None else output.masked_fill(empty, 0)
