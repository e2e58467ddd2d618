"""Logits for every pixel of an image of any size, from overlapping windows.

The model sees the image at the scale that it was trained on, and the logits are then resized to the
image's own size. Both steps work from the top row to the bottom, so only a horizontal band of the
logits is in memory at any time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]

#: The most logits (pixels times classes) that are computed at once at an image's own size. A larger
#: image is processed in strips of rows.
MAX_LOGITS = 2**25


@dataclass(frozen=True)
class Windows:
    """The settings for sliding a model over an image.

    Attributes:
        run: takes images (N, C, h, w) that are not yet normalised, and returns logits (N, K, h, w).
        size: the (height, width) of the largest window.
        is_fixed: whether the model takes only `size`, so that a smaller image must be padded.
        overlap: the smallest fraction of a window that the next window also covers.
        pixels: the most pixels in one forward pass. A pass always takes at least one window.
    """

    run: Callable[[Tensor], Tensor]
    size: Size
    is_fixed: bool
    overlap: float
    pixels: int


def strips(size: Size, num_classes: int) -> list[slice]:
    """Split the rows of an image of this size into as few strips as `MAX_LOGITS` allows."""
    height, rows = size[0], max(MAX_LOGITS // (num_classes * size[1]), 1)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


class Sweep:
    """Computes the logits of scaled images (N, C, h, w) from top to bottom, resized to `size`."""

    def __init__(self, images: Tensor, size: Size, windows: Windows) -> None:
        self.images, self.size, self.windows = images, size, windows
        self._rows_to_do, self._columns = (
            _places(length, side, windows.overlap)
            for length, side in zip(images.shape[2:], windows.size, strict=True)
        )
        # The blended logits at the scale of `images`, starting at the row `_top`.
        self._band: Tensor | None = None
        self._top = 0

    def logits(self, rows: slice) -> Tensor:
        """The logits (N, K, rows, W), resized bilinearly. Each call must ask for later rows."""
        height, scaled_height = self.size[0], self.images.shape[2]
        centres = torch.arange(rows.start, rows.stop, dtype=torch.float64) + 0.5
        sources = (centres * scaled_height / height - 0.5).clamp(0, scaled_height - 1)
        above, below = sources.floor().long(), sources.ceil().long()
        band = self._finished(int(above[0]), int(below[-1]) + 1)
        if height != scaled_height:
            upper, lower = (band[:, :, (row - above[0]).to(band.device)] for row in (above, below))
            band = upper.lerp_(lower, sources.frac().float().to(band.device)[:, None])
        return resized(band, (band.shape[2], self.size[1]))

    def _finished(self, start: int, stop: int) -> Tensor:
        """Run every window that touches the rows `start` to `stop`, and return those rows."""
        while self._rows_to_do and self._rows_to_do[0][0] < stop:
            self._add_row_of_windows(*self._rows_to_do.pop(0), keep_from=start)
        assert self._band is not None
        return self._band[:, :, start - self._top : stop - self._top]

    def _add_row_of_windows(self, top: int, row_weights: Tensor, keep_from: int) -> None:
        images, bottom = self.images, top + len(row_weights)
        first, earlier = min(keep_from, top), self._band
        at_once = self.windows.pixels // (len(images) * len(row_weights) * len(self._columns[0][1]))
        band = None
        for start in range(0, len(self._columns), max(at_once, 1)):
            group = self._columns[start : start + max(at_once, 1)]
            cut = [images[:, :, top:bottom, left : left + len(w)] for left, w in group]
            outputs = self._run(torch.cat(cut)).split(len(images))
            for (left, weights), logits in zip(group, outputs, strict=True):
                if band is None:
                    band = logits.new_zeros(*logits.shape[:2], bottom - first, images.shape[3])
                weight = (row_weights[:, None] * weights).to(logits.device)
                band[:, :, top - first :, left : left + len(weights)] += logits * weight
        assert band is not None
        if earlier is not None:
            kept = earlier[:, :, first - self._top :]
            band[:, :, : kept.shape[2]] += kept
        self._band, self._top = band, first

    def _run(self, windows: Tensor) -> Tensor:
        height, width = windows.shape[2:]
        if self.windows.is_fixed:
            full_height, full_width = self.windows.size
            windows = F.pad(windows, (0, full_width - width, 0, full_height - height))
        logits = self.windows.run(windows).float()
        return resized(logits, (windows.shape[2], windows.shape[3]))[:, :, :height, :width]


def resized(logits: Tensor, size: Size) -> Tensor:
    return logits if logits.shape[2:] == size else F.interpolate(logits, size, mode="bilinear")


def _places(length: int, side: int, overlap: float) -> list[tuple[int, Tensor]]:
    """Along one axis, each window's start and blending weights, which sum to 1 at each pixel.

    A window's weight is lowest at its edges, where the model sees the least context around a pixel.
    """
    side = min(side, length)
    gaps = math.ceil((length - side) / max(int(side * (1 - overlap)), 1))
    starts = [(length - side) * number // max(gaps, 1) for number in range(gaps + 1)]
    rising = torch.arange(1.0, side + 1)
    tent, total = torch.minimum(rising, rising.flip(0)), torch.zeros(length)
    for start in starts:
        total[start : start + side] += tent
    return [(start, tent / total[start : start + side]) for start in starts]
