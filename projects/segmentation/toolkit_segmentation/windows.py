"""Logits for every pixel of an image of any size, from overlapping windows.

The model sees the image at the scale that it was trained on, and the logits are then resized to the
image's own size. Both steps work from the top row to the bottom, so only a horizontal band of the
logits is in memory at any time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import Size

#: The most logits (pixels times classes) that are computed at once at an image's own size. A larger
#: image is processed in strips of rows.
MAX_LOGITS = 2**25


@dataclass(frozen=True)
class Windows:
    """Slides a model over images.

    Attributes:
        run: takes images (N, C, h, w) that are not yet normalised, and returns logits (N, K, h, w).
        num_classes: K.
        device: the model's device.
        size: the (height, width) of the largest window.
        is_fixed: whether the model takes only `size`, so that a smaller image must be padded.
        overlap: the smallest fraction of a window that the next window also covers.
        pixels: the most pixels in one forward pass. A pass always takes at least one window.
    """

    run: Callable[[Tensor], Tensor]
    num_classes: int
    device: torch.device
    size: Size
    is_fixed: bool
    overlap: float
    pixels: int

    def strips(self, size: Size) -> list[slice]:
        """Split the rows of an image of this size into as few strips as `MAX_LOGITS` allows."""
        height, width = size
        rows = max(MAX_LOGITS // (self.num_classes * width), 1)
        return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]

    @torch.no_grad()
    def sweep(self, images: Tensor, size: Size) -> Iterator[Tensor]:
        """Yield the logits of scaled images, resized bilinearly to `size`, for each of `strips`."""
        count, _, height, width = images.shape
        to_do = self._places(height, self.size[0])
        # The band holds the blended logits of the images' rows from `start` to `stop`.
        band = torch.zeros(count, self.num_classes, 0, width, device=self.device)
        start = stop = 0
        for rows in self.strips(size):
            centres = torch.arange(rows.start, rows.stop, dtype=torch.float64) + 0.5
            sources = (centres * height / size[0] - 0.5).clamp(0, height - 1)
            above = sources.long()
            below = sources.ceil().long()
            while to_do and to_do[0][0] <= below[-1]:
                top, weights = to_do.pop(0)
                first = min(int(above[0]), top)
                bottom = top + len(weights)
                band = F.pad(band, (0, 0, start - first, bottom - stop))
                start = first
                stop = bottom
                self._add_row(band[:, :, top - start :], images[:, :, top:bottom], weights)
            upper = band[:, :, above - start]
            lower = band[:, :, below - start]
            upper.lerp_(lower, sources.frac().float().to(self.device)[:, None])
            yield _resized(upper, (len(sources), size[1]))

    def segment(self, image: Tensor, size: Size) -> Tensor:
        """Return the classes (H, W) of one scaled image at `size`, as int16 on the CPU."""
        return torch.cat([logits[0].argmax(0).short().cpu() for logits in self.sweep(image, size)])

    def _add_row(self, band: Tensor, images: Tensor, row_weights: Tensor) -> None:
        """Run a row of windows on images that are as high as one, and blend them into `band`."""
        count, _, height, width = images.shape
        full_height, full_width = self.size
        columns = self._places(width, full_width)
        width = min(width, full_width)
        at_once = max(self.pixels // (count * height * width), 1)
        for first in range(0, len(columns), at_once):
            group = columns[first : first + at_once]
            windows = torch.cat([images[..., left : left + width] for left, _ in group])
            if self.is_fixed:
                windows = F.pad(windows, (0, full_width - width, 0, full_height - height))
            outputs = _resized(self.run(windows.to(self.device)).float(), windows.shape[2:])
            for (left, weights), logits in zip(group, outputs.split(count), strict=True):
                blend = row_weights.outer(weights).to(self.device)
                band[..., left : left + width] += logits[..., :height, :width] * blend

    def _places(self, length: int, side: int) -> list[tuple[int, Tensor]]:
        """Along one axis, list each window's start and weights, which sum to 1 at each pixel.

        A window's weight is lowest at its edges, where the model sees the least around a pixel.
        """
        side = min(side, length)
        gaps = math.ceil((length - side) / max(int(side * (1 - self.overlap)), 1))
        starts = [(length - side) * number // max(gaps, 1) for number in range(gaps + 1)]
        rising = torch.arange(1.0, side + 1)
        tent = rising.minimum(rising.flip(0))
        total = torch.zeros(length)
        for start in starts:
            total[start : start + side] += tent
        return [(start, tent / total[start : start + side]) for start in starts]


def _resized(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="bilinear")
