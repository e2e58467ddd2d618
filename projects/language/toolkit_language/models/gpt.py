"""A small GPT, in the layout of GPT-2 (Radford et al., 2019), without biases.

Shapes: N texts, L tokens, D channels, H heads, V tokens in the vocabulary.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.modeling import MODEL_REGISTRY

_Linear = partial(nn.Linear, bias=False)
_LayerNorm = partial(nn.LayerNorm, bias=False)


class Attention(nn.Module):
    """Causal self-attention: each token attends to itself and to the tokens before it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = _Linear(width, 3 * width)
        self.out = _Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).unflatten(2, (3 * self.heads, -1)).chunk(3, dim=2)
        query, key, value = (part.transpose(1, 2) for part in parts)  # N, H, L, D / H
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = _LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = _LayerNorm(width)
        self.up = _Linear(width, 4 * width)
        self.down = _Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.down(functional.gelu(self.up(self.mlp_norm(x)))))


class TiedHead(nn.Module):
    """The output layer. It has no weights of its own, but uses those of the token embeddings."""

    bias = None

    def __init__(self, tokens: nn.Embedding) -> None:
        super().__init__()
        self._tokens = [tokens]  # In a list, it does not become a submodule.

    @property
    def weight(self) -> Tensor:
        return self._tokens[0].weight

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


@MODEL_REGISTRY.register("gpt")
class GPT(nn.Module):
    """A small causal transformer in the layout of GPT-2, without biases.

    Args:
        vocab_size: The number of tokens in the vocabulary, V. The task supplies it.
        context: The most tokens in one input. The task supplies it.
        layers: The number of transformer blocks.
        heads: The number of attention heads in each block.
        width: The number of channels. It must be a multiple of `heads`.
        dropout: The dropout rate on the embeddings and on each residual branch.

    Raises:
        ValueError: If `layers`, `heads` or `width` is not positive, or if `width` is not a multiple
            of `heads`.
    """

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int = 4,
        heads: int = 4,
        width: int = 128,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if min(layers, heads, width) < 1 or width % heads:
            raise ValueError("layers and heads must be positive, and width a multiple of heads")
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = _LayerNorm(width)
        self.head = TiedHead(self.tokens)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # Each block adds two branches to the residual stream. Scaling their output layers
                # keeps the stream's variance from growing with depth.
                adds = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers) if adds else 0.02)

    def forward(self, input_ids: Tensor) -> Tensor:
        """Map tokens (N, L) to the logits (N, L, V) of the token that follows each position."""
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.dropout(self.tokens(input_ids) + self.positions(positions))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def get_output_embeddings(self) -> nn.Module:
        """Return the output layer, under the name that transformers' models use for this."""
        return self.head
