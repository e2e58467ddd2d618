"""Augmentations that change colours and sharpness without moving any pixel.

They take uint8 images, or floats from 0 to 1, and return the type that they were given.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import Limits, NonNegative, Share
from toolkit.utils import Range, UserError, to_device

from ..ops import to_channels, to_nchw, to_nhwc
from .base import TRANSFORM_REGISTRY, BatchTransform, between, check_interval


class _Photometric(BatchTransform):
    """Changes each image with probability `p`. The image's first draw makes that decision."""

    p: float
    geometric = False
    num_draws = 1

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        chosen = (draws[:, 0] < self.p).nonzero()[:, 0]
        if not len(chosen):
            return images
        rows = to_device(chosen, images.device)
        pixels = to_nhwc(images).contiguous()
        # Each band is made contiguous, because arithmetic on interleaved bands does not vectorise.
        planes = to_nchw(pixels.index_select(0, rows)).contiguous().float()
        draws = draws[chosen, 1:]
        if images.is_floating_point():
            planes = self.change(planes, draws)
        else:
            planes = self.change(planes.div_(255), draws).mul_(255).round_()
        return to_nchw(pixels.index_copy_(0, rows, to_nhwc(planes.to(images.dtype)).contiguous()))

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        """Change all `images`, which are floats from 0 to 1. `draws` lacks the first column."""
        raise NotImplementedError


@TRANSFORM_REGISTRY.register("color_jitter")
@dataclass
class ColorJitter(_Photometric):
    """With probability `p`, change brightness, contrast, saturation and hue in a random order.

    Saturation and hue have no effect on grey images. Only the hue needs RGB, so the other changes
    also work on images with any number of bands.

    Args:
        brightness: the brightness is scaled by a factor within 1 ± this value, and at least 0.
        contrast: the same for the contrast.
        saturation: the same for the saturation.
        hue: the hue is turned either way by up to this fraction of a full circle, from 0 to 0.5.
        p: the probability that an image is changed.
        in_channels: the number of bands. It is filled in when the transform is built from a config.

    Raises:
        ValueError: if `hue` is not 0 for images that are neither grey nor RGB.
    """

    brightness: NonNegative = 0.4
    contrast: NonNegative = 0.4
    saturation: NonNegative = 0.4
    hue: Annotated[float, Limits(0, 0.5, "a number from 0 to 0.5")] = 0.1
    p: Share = 0.8
    in_channels: int = 3

    # One draw decides whether to change the image, four give the amounts, and four give the order.
    num_draws = 9

    def __post_init__(self) -> None:
        if self.hue and self.in_channels not in (1, 3):
            raise ValueError(
                f"hue turns RGB colours, but the images have {self.in_channels} bands. Set hue to 0"
            )
        strengths = self.brightness, self.contrast, self.saturation
        self.bounds = [(max(0, 1 - each), 1 + each) for each in strengths] + [(-self.hue, self.hue)]

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        changes = [Tensor.mul_, _scale_contrast]
        if images.shape[1] > 1:
            changes += [_saturate, _turn_hue]
        for kinds in draws[:, 4:].argsort(1).unbind(1):
            for kind, change in enumerate(changes):
                bounds = self.bounds[kind]
                chosen = (kinds == kind).nonzero()[:, 0]
                if bounds[0] < bounds[1] and len(chosen):
                    amounts = between(draws[chosen, kind, None, None, None], bounds).float()
                    rows, amounts = to_device((chosen, amounts), images.device)
                    changed = change(images.index_select(0, rows), amounts)
                    images.index_copy_(0, rows, changed.clamp_(0, 1))
        return images


@TRANSFORM_REGISTRY.register("random_grayscale")
@dataclass
class RandomGrayscale(_Photometric):
    """With probability `p`, turn an image grey.

    The number of bands stays the same. Every band of an RGB image is set to the luminance, and
    every band of any other image to the mean over the bands.

    Args:
        p: the probability that an image is changed.
    """

    p: Share = 0.2

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        return _grey(images).expand_as(images).contiguous()


@TRANSFORM_REGISTRY.register("gaussian_blur")
@dataclass
class GaussianBlur(_Photometric):
    """With probability `p`, blur an image with a Gaussian of random width.

    The kernel extends three times the largest `sigma` in each direction. The image is mirrored at
    its edges.

    Args:
        sigma: the least and greatest standard deviation, in pixels, up to 100. Each image's is
            drawn uniformly between them.
        p: the probability that an image is changed.
    """

    sigma: Range = (0.1, 2.0)
    p: Share = 0.5

    num_draws = 2

    def __post_init__(self) -> None:
        check_interval("sigma", self.sigma, 100)

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        n, c, h, w = images.shape
        reach = min(math.ceil(3 * self.sigma[1]), h - 1, w - 1)
        distances = torch.arange(-reach, reach + 1) / between(draws, self.sigma)
        kernels = (-0.5 * distances.square()).softmax(1).float().repeat_interleave(c, 0)
        kernels = to_device(kernels, images.device)
        # All bands of all images become the channels of one image, so that a grouped convolution
        # can apply a different kernel to each.
        bands = F.pad(images, [reach] * 4, mode="reflect").flatten(0, 1)[None]
        bands = F.conv2d(bands, kernels[:, None, None, :], groups=n * c)
        bands = F.conv2d(bands, kernels[:, None, :, None], groups=n * c)
        return bands.reshape(n, c, h, w).clamp_(0, 1)


@TRANSFORM_REGISTRY.register("random_solarize")
@dataclass
class RandomSolarize(_Photometric):
    """With probability `p`, invert the values at or above `threshold`.

    Args:
        threshold: the least value that is inverted, on the scale of 0 to 1.
        p: the probability that an image is changed.
    """

    threshold: Share = 0.5
    p: Share = 0.2

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        return torch.where(images < self.threshold, images, 1 - images)


def _grey(images: Tensor) -> Tensor:
    return to_channels(images, 1) if images.shape[1] == 3 else images.mean(1, keepdim=True)


def _scale_contrast(images: Tensor, factors: Tensor) -> Tensor:
    level = _grey(images).mean((1, 2, 3), keepdim=True)
    return images.sub_(level).mul_(factors).add_(level)


def _saturate(images: Tensor, factors: Tensor) -> Tensor:
    grey = _grey(images)
    return images.sub_(grey).mul_(factors).add_(grey)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue in HSV space, which keeps each pixel's largest and smallest value."""
    if images.shape[1] != 3:  # An earlier transform has changed the number of bands.
        raise UserError("INPUT.AUGMENTATIONS: color_jitter's hue needs RGB. List it earlier.")
    red, green, blue = images.split(1, dim=1)
    top = red.maximum(green).maximum(blue)
    chroma = top - red.minimum(green).minimum(blue)
    from_green = torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(top == red, green - blue, from_green) / chroma.clamp_min(1e-12)
    # A band takes the pixel's largest value where the hue is within one sixth of a circle of the
    # band's own hue, and the smallest value where the hue is two sixths or more away.
    own_hues = torch.arange(0, 6, 2, device=images.device)[:, None, None]
    away = sixths.add_(6 * turns) - own_hues
    away = away.sub_(6 * (away / 6).round_()).abs_()
    return top - away.sub_(1).clamp_(0, 1).mul_(chroma)
