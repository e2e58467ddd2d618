"""A transformer over image patches, with adaptive layer norm (Peebles and Xie, 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import Count
from toolkit.utils import Size

from ..condition import Condition
from .conditioning import Attention, Blocks, MappingNetwork, PatchNetwork, zeroed


class AdaptiveLayerNorm(nn.Module):
    """Layer norm whose scale and shift come from the mapping network."""

    def __init__(self, width: int, mapping_width: int) -> None:
        super().__init__()
        self.modulation = zeroed(nn.Linear(mapping_width, 2 * width))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.modulation(style)[:, None].chunk(2, dim=-1)
        return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


class TransformerBlock(nn.Module):
    """Self-attention, cross-attention if there are tokens, and a feed-forward layer."""

    def __init__(
        self, width: int, head_width: int, mapping_width: int, dropout: float, token_width: int
    ) -> None:
        super().__init__()
        sources = [0, token_width] if token_width else [0]
        self.norms = nn.ModuleList(AdaptiveLayerNorm(width, mapping_width) for _ in sources)
        self.attentions = nn.ModuleList(Attention(width, head_width, dropout, s) for s in sources)
        self.mlp_norm = AdaptiveLayerNorm(width, mapping_width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Dropout(dropout),
            zeroed(nn.Linear(4 * width, width)),
        )

    def forward(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        for norm, attention in zip(self.norms, self.attentions, strict=True):
            x = x + attention(norm(x, style), condition)
        return x + self.mlp(self.mlp_norm(x, style))


class DiffusionTransformer(PatchNetwork):
    """A transformer over image patches for diffusion, with learned positions.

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
        patch_size: The side in pixels of the patch that one token covers.
        width: The size of a token. Keep it above the number of values in a patch.
        depth: The number of transformer blocks.
        head_width: The size of an attention head.
        mapping_width: The size of the vector that encodes noise level, class and augmentation.
        dropout: The dropout rate in attention and in the feed-forward layers.

    Raises:
        ValueError: If the images do not divide into whole patches.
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
        width: Count = 256,
        depth: Count = 8,
        head_width: Count = 64,
        mapping_width: Count = 256,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(patch_size, condition_channels)
        if any(side % patch_size for side in image_size):
            raise ValueError(
                f"images of {image_size[0]}x{image_size[1]} cannot be cut into patches of "
                f"{patch_size}. Set INPUT.SIZE or patch_size so that they can"
            )
        area = patch_size**2
        self.mapping = MappingNetwork(mapping_width, num_classes, augmented)
        self.stem = nn.Linear((in_channels + condition_channels) * area, width)
        patches = image_size[0] * image_size[1] // area
        self.positions = nn.Parameter(0.2 * torch.randn(patches, width))
        self.blocks = Blocks(
            TransformerBlock(width, head_width, mapping_width, dropout, token_width)
            for _ in range(depth)
        )
        self.norm = AdaptiveLayerNorm(width, mapping_width)
        self.head = zeroed(nn.Linear(width, (out_channels or in_channels) * area))

    def no_weight_decay(self) -> set[str]:
        """Return the names of the projections and positions, which get no weight decay."""
        return {"stem.weight", "head.weight", "positions"}

    def transform(self, x: Tensor, style: Tensor, condition: Condition) -> Tensor:
        patches = F.pixel_unshuffle(x, self.patch_size)
        hidden = self.stem(patches.flatten(2).mT) + self.positions
        hidden = self.head(self.norm(self.blocks(hidden, style, condition), style))
        return F.pixel_shuffle(hidden.mT.unflatten(2, patches.shape[2:]), self.patch_size)
