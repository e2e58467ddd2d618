"""A U-Net (Ronneberger et al., 2015), with BatchNorm and padded convolutions."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import Count
from toolkit.modeling import MODEL_REGISTRY


@MODEL_REGISTRY.register("segmentation_unet")
class UNet(nn.Module):
    """A U-Net with BatchNorm, for images of any size.

    Args:
        num_classes: the number of classes. The task supplies it.
        in_channels: the number of channels in an image. The task supplies it.
        widths: the number of channels at each level. Each level has half the height and width of
            the one before.

    Raises:
        ValueError: if `widths` is empty.
    """

    takes_any_size = True

    def __init__(
        self, num_classes: int, in_channels: int, widths: Sequence[Count] = (32, 64, 128, 256)
    ) -> None:
        super().__init__()
        if not widths:
            raise ValueError("widths must not be empty")
        steps = list(pairwise([in_channels, *widths]))
        self.down = nn.ModuleList(_convs(narrow, wide, wide) for narrow, wide in steps)
        self.up = nn.ModuleList(_convs(wide + narrow, narrow) for narrow, wide in steps[:0:-1])
        self.head = nn.Conv2d(widths[0], num_classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the logits of every pixel.

        Args:
            x: normalised images (N, `in_channels`, H, W).

        Returns:
            Logits (N, `num_classes`, H, W).
        """
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2, ceil_mode=True) if skips else x)
            skips.append(x)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))
        return self.head(x)


def _convs(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)
