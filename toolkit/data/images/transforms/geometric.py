"""Augmentations that move the pixels of images, and of their masks in the same way."""

import math
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.data.images.ops import Size, size_of
from toolkit.utils import seeding

from .base import (
    TRANSFORM_REGISTRY,
    BatchTransform,
    check_interval,
    check_probability,
    check_range,
    integers,
)

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]

_SCATTERING_FACTOR = 0x9E3779B97F4A7C15  # 2^64 divided by the golden ratio


@TRANSFORM_REGISTRY.register(name="random_crop")
class RandomCrop(BatchTransform):
    """Pad every side, then take a random window of the original size.

    Args:
        padding: the number of pixels added on each side, from 0 to 1024.
        fill: the value of `constant` padding, from 0 to 255.
        padding_mode: `constant`, `edge`, `reflect` or `symmetric`, as in torchvision. With
            `constant`, a mask is padded with the loader's `mask_fill`. In the other modes it is
            padded in the same way as its image.

    Raises:
        ValueError: if `padding` or `fill` is out of its range.
    """

    num_draws = 2

    def __init__(
        self, padding: int = 4, fill: int = 0, padding_mode: PaddingMode = "constant"
    ) -> None:
        check_range("padding", padding, 0, 1024)
        check_range("fill", fill, 0, 255)
        self.padding, self.fill, self.padding_mode = padding, fill, padding_mode

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        fill = self.fill / 255 if images.is_floating_point() else self.fill
        return self._shift(images, draws, fill)

    def move_masks(self, masks: Tensor, draws: Tensor, fill: int) -> Tensor:
        return self._shift(masks[:, None], draws, fill)[:, 0]

    def _padded(self, pixels: Tensor, fill: float) -> Tensor:
        """Pad images (N, H, W, C). The result is contiguous."""
        (n, h, w, c), pad = pixels.shape, self.padding
        if self.padding_mode == "constant":
            padded = pixels.new_full((n, h + 2 * pad, w + 2 * pad, c), fill)
            padded[:, pad : pad + h, pad : pad + w] = pixels
            return padded
        for axis, side in (1, h), (2, w):
            sources = torch.from_numpy(np.pad(np.arange(side), pad, self.padding_mode))
            pixels = pixels.index_select(axis, sources.to(pixels.device, non_blocking=True))
        return pixels.contiguous()

    def _shift(self, images: Tensor, draws: Tensor, fill: float) -> Tensor:
        n, c, h, w = images.shape
        pad = self.padding
        padded = self._padded(images.permute(0, 2, 3, 1), fill)
        # Each row of a window is contiguous in memory. Selecting whole rows costs one memcpy per
        # row, which is several times faster than indexing single pixels.
        per_image, per_row = padded[0].numel(), (w + 2 * pad) * c
        top, left = integers(draws, 2 * pad + 1).unbind(1)
        corners = torch.arange(n) * per_image + top * per_row + left * c
        corners = corners.to(images.device, non_blocking=True)
        starts = corners[:, None] + torch.arange(0, h * per_row, per_row, device=images.device)
        runs = padded.view(-1).unfold(0, w * c, 1)
        return runs.index_select(0, starts.view(-1)).view(n, h, w, c).permute(0, 3, 1, 2)


@TRANSFORM_REGISTRY.register(name="horizontal_flip")
class HorizontalFlip(BatchTransform):
    """Mirror left and right with probability `p`.

    Args:
        p: the probability that an image is mirrored.

    Raises:
        ValueError: if `p` is not from 0 to 1.
    """

    num_draws = 1

    def __init__(self, p: float = 0.5) -> None:
        self.p = check_probability(p)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        chosen = (draws[:, 0] < self.p).nonzero()[:, 0]
        # Large images are flipped one at a time, because a single image fits in the CPU's cache.
        if images.is_cpu and images[0].numel() > 2**14:
            for index in chosen.tolist():
                images[index : index + 1] = images[index : index + 1].flip(3)
            return images
        chosen = chosen.to(images.device, non_blocking=True)
        pixels = images.permute(0, 2, 3, 1).contiguous()
        flipped = pixels.index_select(0, chosen).permute(0, 3, 1, 2).flip(3)
        return pixels.index_copy_(0, chosen, flipped.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

    def move_masks(self, masks: Tensor, draws: Tensor, fill: int) -> Tensor:
        return self(masks[:, None], draws)[:, 0]


@TRANSFORM_REGISTRY.register(name="alternating_flip")
class AlternatingFlip(HorizontalFlip):
    """Mirror each image in every second epoch; a random half of the images start mirrored.

    Any two consecutive epochs then show both sides of every image, where random flips would repeat
    half of the images (Jordan, 2024, arXiv 2404.00498). It needs a dataset with a length.
    """

    def __init__(self) -> None:
        super().__init__(p=0.5)

    def draws_for(self, seed: int, epoch: int, indices: Tensor) -> Tensor:
        """Return a draw (N, 1) for each of the samples `indices`, below `p` if it is mirrored."""
        # Hashing the indices needs no table as long as the dataset.
        mixed = indices.numpy().astype(np.uint64) + np.uint64(seeding.derive_seed(seed, "flip"))
        for _ in range(2):
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(_SCATTERING_FACTOR)
        side = ((mixed >> np.uint64(63)).astype(np.int64) + epoch) % 2
        return torch.from_numpy(side / 2)[:, None]


@TRANSFORM_REGISTRY.register(name="random_resized_crop")
class RandomResizedCrop(BatchTransform):
    """Cut out a box of random area and aspect ratio, and resize it to the input size.

    Up to ten boxes are drawn, and the first that fits into the image is used. If none fits, the
    largest central box with an allowed aspect ratio is used.

    Args:
        image_size: the height and width of the result, in pixels. When the transform is built from
            a config, this is the model's input size.
        scale: the least and greatest area of the box, as fractions of the image's area.
        ratio: the least and greatest ratio of the box's width to its height.

    Raises:
        ValueError: if `scale` or `ratio` is not a positive pair [low, high], or `scale` exceeds 1.
    """

    TRIES = 10
    num_draws = 2 * TRIES + 2

    def __init__(
        self,
        image_size: tuple[int, int],
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
    ) -> None:
        self.size: Size = (image_size[0], image_size[1])
        self.scale = check_interval("scale", scale, 1.0)
        self.ratio = check_interval("ratio", ratio, math.inf)

    def box(self, source: Size, draws: list[float]) -> tuple[int, int, int, int]:
        """Choose the box for an image of size `source` (height, width) from its row of `draws`.

        Returns:
            The top, left, height and width of the box, in pixels.
        """
        height, width = source
        (least, most), (narrow, wide) = self.scale, self.ratio
        for area_draw, ratio_draw in zip(draws[2::2], draws[3::2], strict=True):
            area = height * width * (least + (most - least) * area_draw)
            ratio = narrow * (wide / narrow) ** ratio_draw
            h, w = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < h <= height and 0 < w <= width:
                return int(draws[0] * (height - h + 1)), int(draws[1] * (width - w + 1)), h, w
        h = max(1, min(height, round(width / narrow)))
        w = max(1, min(width, round(height * wide)))
        return (height - h) // 2, (width - w) // 2, h, w

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        resized = self._sample(images, draws, "bilinear")
        return resized if images.is_floating_point() else resized.round_().to(images.dtype)

    def move_masks(self, masks: Tensor, draws: Tensor, fill: int) -> Tensor:
        return self._sample(masks[:, None], draws, "nearest")[:, 0].to(masks.dtype)

    def _sample(self, images: Tensor, draws: Tensor, mode: str) -> Tensor:
        source = size_of(images)
        boxes = torch.tensor([self.box(source, row) for row in draws.tolist()], dtype=torch.float32)
        top, left, h, w = boxes.to(images.device, non_blocking=True).split(1, dim=1)
        ys = _sample_points(top, h, self.size[0], source[0])
        xs = _sample_points(left, w, self.size[1], source[1])
        grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=-1)
        return F.grid_sample(images.float(), grid, mode, "border", align_corners=False)


def _sample_points(start: Tensor, length: Tensor, count: int, extent: int) -> Tensor:
    """The centres of `count` equal pixels in each span, on grid_sample's scale of -1 to 1."""
    centres = (torch.arange(count, device=start.device) + 0.5) / count * length
    return (start + torch.minimum(centres.clamp(min=0.5), length - 0.5)) * (2 / extent) - 1
