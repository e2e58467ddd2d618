"""Augmentations that change colours and sharpness, and move no pixel.

They take uint8 images, or floats from 0 to 1, and return the type that they were given.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import UserError

from .base import BatchTransform, check_interval, check_probability
from .registry import TRANSFORM_REGISTRY

_HUE_NEEDS_RGB = "hue turns RGB colours, but the images have {} bands. Set hue to 0"


class _Photometric(BatchTransform):
    """Changes each image with probability `p`, which its first draw decides."""

    geometric = False
    num_draws = 1

    def __init__(self, p: float) -> None:
        self.p = check_probability(p)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        chosen = (draws[:, 0] < self.p).nonzero()[:, 0]
        if not len(chosen):
            return images
        rows = chosen.to(images.device, non_blocking=True)
        pixels = images.permute(0, 2, 3, 1).contiguous()
        # Arithmetic on separate planes vectorises; on interleaved bands it does not.
        planes = pixels.index_select(0, rows).permute(0, 3, 1, 2).contiguous().float()
        if images.is_floating_point():
            planes = self.change(planes, draws[chosen, 1:])
        else:
            planes = self.change(planes.div_(255), draws[chosen, 1:]).mul_(255).round_()
        changed = planes.to(images.dtype).permute(0, 2, 3, 1).contiguous()
        return pixels.index_copy_(0, rows, changed).permute(0, 3, 1, 2)

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        """Change all `images`, floats from 0 to 1, given the rest of their draws."""
        raise NotImplementedError


@TRANSFORM_REGISTRY.register(name="color_jitter")
class ColorJitter(_Photometric):
    """With probability `p`, change brightness, contrast, saturation and hue in a random order.

    The first three are scaled by a factor within 1 ± their argument, and the hue is turned by up to
    `hue` of a full circle either way. Only `hue` needs RGB. It leaves grey images as they are.
    """

    num_draws = 9  # whether, four amounts, and four keys to sort the changes by

    def __init__(
        self,
        brightness: float = 0.4,
        contrast: float = 0.4,
        saturation: float = 0.4,
        hue: float = 0.1,
        p: float = 0.8,
        in_channels: int = 3,
    ) -> None:
        super().__init__(p)
        strengths = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        for name, strength in strengths.items():
            if not 0 <= strength < math.inf:
                raise ValueError(f"{name} must be at least 0, not {strength}")
        if not 0 <= hue <= 0.5:
            raise ValueError(f"hue must be from 0 to 0.5, not {hue}")
        if hue and in_channels not in (1, 3):
            raise ValueError(_HUE_NEEDS_RGB.format(in_channels))
        self.bounds = [(max(0.0, 1 - each), 1 + each) for each in strengths.values()]
        self.bounds.append((-hue, hue))

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        changes = [_brighten, _scale_contrast, _saturate, _turn_hue]
        changes = changes[:2] if images.shape[1] == 1 else changes
        for kinds in draws[:, 4:].argsort(1).unbind(1):
            for kind, change in enumerate(changes):
                (low, high), chosen = self.bounds[kind], (kinds == kind).nonzero()[:, 0]
                if low < high and len(chosen):
                    amounts = _beside(images, low + (high - low) * draws[chosen, kind])
                    rows = chosen.to(images.device, non_blocking=True)
                    changed = change(images.index_select(0, rows), amounts[:, None, None, None])
                    images.index_copy_(0, rows, changed.clamp_(0, 1))
        return images


@TRANSFORM_REGISTRY.register(name="random_grayscale")
class RandomGrayscale(_Photometric):
    """With probability `p`, give every band the luminance of RGB, or the mean of other bands."""

    def __init__(self, p: float = 0.2) -> None:
        super().__init__(p)

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        return _grey(images).expand_as(images).contiguous()


@TRANSFORM_REGISTRY.register(name="gaussian_blur")
class GaussianBlur(_Photometric):
    """With probability `p`, blur by a Gaussian whose deviation in pixels is drawn from `sigma`.

    The kernel reaches three of the largest deviations each way, and the edges are mirrored.
    """

    num_draws = 2

    def __init__(self, sigma: tuple[float, float] = (0.1, 2.0), p: float = 0.5) -> None:
        super().__init__(p)
        self.sigma = check_interval("sigma", sigma, 100)

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        n, c, h, w = images.shape
        low, high = self.sigma
        reach = min(math.ceil(3 * high), h - 1, w - 1)
        distances = torch.arange(-reach, reach + 1) / (low + (high - low) * draws)
        kernels = _beside(images, (-0.5 * distances.square()).softmax(1)).repeat_interleave(c, 0)
        # As the channels of one image, every band of every image can have a kernel of its own.
        bands = F.pad(images, [reach] * 4, mode="reflect").flatten(0, 1)[None]
        bands = F.conv2d(bands, kernels[:, None, None, :], groups=n * c)
        bands = F.conv2d(bands, kernels[:, None, :, None], groups=n * c)
        return bands.reshape(n, c, h, w).clamp_(0, 1)


@TRANSFORM_REGISTRY.register(name="random_solarize")
class RandomSolarize(_Photometric):
    """With probability `p`, invert the values from `threshold` up, on the scale of 0 to 1."""

    def __init__(self, threshold: float = 0.5, p: float = 0.2) -> None:
        super().__init__(p)
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be from 0 to 1, not {threshold}")
        self.threshold = threshold

    def change(self, images: Tensor, draws: Tensor) -> Tensor:
        return torch.where(images < self.threshold, images, 1 - images)


def _beside(images: Tensor, values: Tensor) -> Tensor:
    """`values` as float32 on the device of `images`, which may have no float64."""
    return values.float().to(images.device, non_blocking=True)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _brighten(images: Tensor, factors: Tensor) -> Tensor:
    return images.mul_(factors)


def _scale_contrast(images: Tensor, factors: Tensor) -> Tensor:
    level = _grey(images).mean((1, 2, 3), keepdim=True)
    return images.sub_(level).mul_(factors).add_(level)


def _saturate(images: Tensor, factors: Tensor) -> Tensor:
    grey = _grey(images)
    return images.sub_(grey).mul_(factors).add_(grey)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """A turn in HSV, which keeps each pixel's largest and smallest value."""
    if images.shape[1] != 3:
        raise UserError(f"color_jitter: {_HUE_NEEDS_RGB.format(images.shape[1])}.")
    red, green, blue = images.split(1, dim=1)
    top = red.maximum(green).maximum(blue)
    chroma = top - red.minimum(green).minimum(blue)
    from_green = torch.where(top == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(top == red, green - blue, from_green) / chroma.clamp_min(1e-12)
    # A band is at the top within one sixth of its own hue, and at the bottom from two sixths away.
    own_hues = torch.arange(0, 6, 2, device=images.device)[:, None, None]
    away = sixths.add_(6 * turns) - own_hues
    away = away.sub_(6 * (away / 6).round_()).abs_()
    return top - away.sub_(1).clamp_(0, 1).mul_(chroma)
