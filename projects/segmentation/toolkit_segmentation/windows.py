"""Logits for every pixel of an image of any size, from overlapping windows.

The model sees the image at the scale that it was trained on, and its logits are then enlarged to
the image's own size. Both go from top to bottom, so only a band of the logits is ever in memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Size = tuple[int, int]

#: The most logits that are made at once at an image's own size. Larger images come in strips.
MAX_LOGITS = 2**25


@dataclass(frozen=True)
class Windows:
    """How a model is slid over an image.

    Attributes:
        run: takes images (N, C, h, w) that are not yet normalised, and returns logits (N, K, h, w).
        size: the largest window.
        is_fixed: the model takes only that size, so a smaller image is padded.
        overlap: the least share of a window that the next one covers too.
        pixels: how many pixels the model gets at once, unless one window has more.
    """

    run: Callable[[Tensor], Tensor]
    size: Size
    is_fixed: bool
    overlap: float
    pixels: int


def strips(size: Size, num_classes: int) -> list[slice]:
    """The rows of an image of this size, in as few parts as `MAX_LOGITS` allows."""
    height, rows = size[0], max(MAX_LOGITS // (num_classes * size[1]), 1)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


class Sweep:
    """One pass over images (N, C, h, w), whose logits are wanted at `size`."""

    def __init__(self, images: Tensor, size: Size, windows: Windows) -> None:
        self.images, self.size, self.windows = images, size, windows
        self._rows_to_do, self._columns = (
            _places(length, side, windows.overlap)
            for length, side in zip(images.shape[2:], windows.size, strict=True)
        )
        self._band: Tensor | None = None  # blended logits at the images' scale, from row `_top`
        self._top = 0

    def logits(self, rows: slice) -> Tensor:
        """(N, K, rows, W), enlarged bilinearly. Each call must ask for later rows than the last."""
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
        """These rows, once every window that touches them has been added."""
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
    """Along one axis: where each window starts, and its weights, which add up to 1 at each pixel.

    A window counts least at its edges, where the model has seen the least around a pixel.
    """
    side = min(side, length)
    gaps = math.ceil((length - side) / max(int(side * (1 - overlap)), 1))
    starts = [(length - side) * number // max(gaps, 1) for number in range(gaps + 1)]
    rising = torch.arange(1.0, side + 1)
    tent, total = torch.minimum(rising, rising.flip(0)), torch.zeros(length)
    for start in starts:
        total[start : start + side] += tent
    return [(start, tent / total[start : start + side]) for start in starts]
