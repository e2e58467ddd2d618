"""Augmentations that move the pixels of images, and of their masks in the same way."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import Limits, Share
from toolkit.utils import Range, Size, seeding, to_device

from ..ops import size_of, to_nchw, to_nhwc
from .base import TRANSFORM_REGISTRY, BatchTransform, check_interval, integers

_SCATTERING_FACTOR = 0x9E3779B97F4A7C15  # 2^64 divided by the golden ratio


@TRANSFORM_REGISTRY.register("random_crop")
@dataclass
class RandomCrop(BatchTransform):
    """Pad every side, then take a random window of the original size.

    Args:
        padding: the number of pixels added on each side, from 0 to 1024.
        fill: the value of `constant` padding, from 0 to 255.
        padding_mode: `constant`, `edge`, `reflect` or `symmetric`, as in torchvision. With
            `constant`, a mask is padded with the loader's `mask_fill`. In the other modes it is
            padded in the same way as its image.
    """

    padding: Annotated[int, Limits(0, 1024, "a whole number from 0 to 1024")] = 4
    fill: Annotated[int, Limits(0, 255, "a whole number from 0 to 255")] = 0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    num_draws = 2

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        fill = self.fill / 255 if images.is_floating_point() else self.fill
        return self._shift(images, draws, fill)

    def move_masks(self, masks: Tensor, draws: Tensor, fill: int) -> Tensor:
        return self._shift(masks[:, None], draws, fill)[:, 0]

    def _shift(self, images: Tensor, draws: Tensor, fill: float) -> Tensor:
        n, c, h, w = images.shape
        padded = to_nhwc(images)
        pad = self.padding
        device = images.device
        if self.padding_mode == "constant":
            padded = F.pad(padded, (0, 0, pad, pad, pad, pad), value=fill)
        else:
            for axis, side in (1, h), (2, w):
                sources = torch.from_numpy(np.pad(np.arange(side), pad, self.padding_mode))
                padded = padded.index_select(axis, to_device(sources, device))
        # Each row of a window is contiguous in memory. Selecting whole rows costs one memcpy per
        # row, which is several times faster than indexing single pixels.
        per_image = padded[0].numel()
        per_row = (w + 2 * pad) * c
        top, left = integers(draws, 2 * pad + 1).unbind(1)
        corners = to_device(torch.arange(n) * per_image + top * per_row + left * c, device)
        starts = corners[:, None] + torch.arange(h, device=device) * per_row
        runs = padded.flatten().unfold(0, w * c, 1)
        return to_nchw(runs.index_select(0, starts.flatten()).view(n, h, w, c))


@TRANSFORM_REGISTRY.register("horizontal_flip")
@dataclass
class HorizontalFlip(BatchTransform):
    """Mirror left and right with probability `p`.

    Args:
        p: the probability that an image is mirrored.
    """

    p: Share = 0.5

    num_draws = 1

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        chosen = (draws[:, 0] < self.p).nonzero()[:, 0]
        # Large images are flipped one at a time, because a single image fits in the CPU's cache.
        if images.is_cpu and images[0].numel() > 2**14:
            for index in chosen.tolist():
                images[index : index + 1] = images[index : index + 1].flip(3)
        else:  # Whole images are selected fastest in the order N, H, W, C.
            chosen = to_device(chosen, images.device)
            pixels = to_nhwc(images)
            pixels[chosen] = to_nhwc(to_nchw(pixels.index_select(0, chosen)).flip(3))
        return images

    def move_masks(self, masks: Tensor, draws: Tensor, fill: int) -> Tensor:
        return self(masks[:, None], draws)[:, 0]


@TRANSFORM_REGISTRY.register("alternating_flip")
class AlternatingFlip(HorizontalFlip):
    """Mirror each image in every second epoch; a random half of the images start mirrored.

    Any two consecutive epochs then show both sides of every image, where random flips would repeat
    half of the images (Jordan, 2024, arXiv 2404.00498). It needs a dataset with a length.
    """

    def __init__(self) -> None:
        super().__init__()

    def draws_for(self, seed: int, epoch: int, indices: Tensor) -> Tensor:
        """Return a draw (N, 1) for each of the samples `indices`, below `p` if it is mirrored."""
        # Hashing the indices needs no table as long as the dataset.
        mixed = indices.numpy().astype(np.uint64) + seeding.derive_seed(seed, "flip")
        for _ in range(2):
            mixed = (mixed ^ (mixed >> 31)) * _SCATTERING_FACTOR
        side = ((mixed >> 63) + epoch) % 2
        return torch.from_numpy(side / 2)[:, None]


@TRANSFORM_REGISTRY.register("random_resized_crop")
@dataclass
class RandomResizedCrop(BatchTransform):
    """Cut out a box of random area and aspect ratio, and resize it to the input size.

    Up to ten boxes are drawn, and the first that fits into the image is used. If none fits, the
    largest central box with an allowed aspect ratio is used.

    Args:
        image_size: the height and width of the result, in pixels. When the transform is built from
            a config, this is the model's input size.
        scale: the least and greatest area of the box, as fractions of the image's area.
        ratio: the least and greatest ratio of the box's width to its height.
    """

    image_size: Size
    scale: Range = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)

    num_draws = 22  # Two draws place the box, and each of the ten tries takes two more.

    def __post_init__(self) -> None:
        check_interval("scale", self.scale, 1)
        check_interval("ratio", self.ratio)

    def box(self, source: Size, draws: list[float]) -> tuple[int, int, int, int]:
        """Choose the box for an image of size `source` (height, width) from its row of `draws`.

        Returns:
            The top, left, height and width of the box, in pixels.
        """
        height, width = source
        least, most = self.scale
        narrow, wide = self.ratio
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
        boxes = torch.tensor([self.box(source, row) for row in draws.tolist()]).float()
        starts, lengths = to_device(boxes, images.device).T[..., None].chunk(2)
        ys, xs = map(_sample_points, starts, lengths, self.image_size, source)
        grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), dim=-1)
        return F.grid_sample(images.float(), grid, mode, "border", align_corners=False)


def _sample_points(start: Tensor, length: Tensor, count: int, extent: int) -> Tensor:
    """Return the centres of `count` equal pixels in each span, on a scale of -1 to 1."""
    centres = (torch.arange(count, device=start.device) + 0.5) / count * length
    return (start + torch.minimum(centres.clamp(min=0.5), length - 0.5)) * (2 / extent) - 1
