"""The distributions of noise levels in training, each given by its quantile function."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from toolkit.config import NonNegative, Positive
from toolkit.utils import Registry, Size

Density = Callable[[Tensor], Tensor]
"""A function that maps values u, uniform on (0, 1), to noise levels of the same shape."""

DENSITY_REGISTRY = Registry("noise density")
"""The choices for `DIFFUSION.DENSITY`, the distribution of noise levels in training.

An entry returns a function that maps a tensor of values, uniform on (0, 1), to noise levels. The
task supplies `sigma_data`, `sigma_min`, `sigma_max` and `image_size` if the entry takes them.
"""


def _inside(u: Tensor) -> Tensor:
    return u.clamp(1e-7, 1 - 1e-7)


def _check_range(lowest: float, highest: float) -> None:
    if lowest >= highest:
        raise ValueError(f"the noise levels must rise, got {lowest} to {highest}")


@DENSITY_REGISTRY.register()
def lognormal(mean: float = -1.2, std: float = 1.2) -> Density:
    """Draws ln sigma from a normal distribution, as in Karras et al. (2022).

    Args:
        mean: The mean of ln sigma.
        std: The standard deviation of ln sigma.
    """
    return lambda u: torch.exp(mean + std * _normal_quantile(_inside(u)))


def _normal_quantile(u: Tensor) -> Tensor:
    # MPS lacks ndtri. The two forms round differently, so the CPU keeps ndtri in order that stored
    # runs still resume bit-exactly.
    return torch.special.ndtri(u) if u.is_cpu else math.sqrt(2) * torch.erfinv(2 * u - 1)


@DENSITY_REGISTRY.register()
def loglogistic(
    sigma_data: float,
    location: float | None = None,
    scale: Positive = 0.5,
    lowest: NonNegative = 0.0,
    highest: float = math.inf,
) -> Density:
    """Draws ln sigma from a logistic distribution that is truncated to a range.

    Args:
        sigma_data: The standard deviation of the data. The task supplies it.
        location: The centre of ln sigma. The default is ln `sigma_data`.
        scale: The scale of the logistic distribution.
        lowest: The lowest sigma.
        highest: The highest sigma.

    Raises:
        ValueError: Unless `lowest` < `highest`.
    """
    _check_range(lowest, highest)
    centre = math.log(sigma_data) if location is None else location
    bounds = torch.tensor([lowest, highest], dtype=torch.float64)
    first, last = torch.sigmoid((bounds.log() - centre) / scale).tolist()
    return lambda u: torch.exp(centre + scale * torch.logit(_inside(first + u * (last - first))))


@DENSITY_REGISTRY.register()
def loguniform(sigma_min: Positive, sigma_max: float) -> Density:
    """Draws ln sigma from a uniform distribution.

    Args:
        sigma_min: The lowest sigma. The task supplies `DIFFUSION.SIGMA_MIN`.
        sigma_max: The highest sigma. The task supplies `DIFFUSION.SIGMA_MAX`.

    Raises:
        ValueError: Unless `sigma_min` < `sigma_max`.
    """
    _check_range(sigma_min, sigma_max)
    return lambda u: sigma_min * (sigma_max / sigma_min) ** u


@DENSITY_REGISTRY.register()
def cosine(sigma_data: float, lowest: Positive = 1e-3, highest: float = 1e3) -> Density:
    """Draws atan(sigma / sigma_data) from a uniform distribution, as in v-diffusion.

    Args:
        sigma_data: The standard deviation of the data. The task supplies it.
        lowest: The lowest sigma.
        highest: The highest sigma.

    Raises:
        ValueError: Unless `lowest` < `highest`.
    """
    _check_range(lowest, highest)
    first = math.atan(lowest / sigma_data)
    last = math.atan(highest / sigma_data)
    return lambda u: sigma_data * torch.tan(first + u * (last - first))


@DENSITY_REGISTRY.register()
def cosine_interpolated(
    sigma_data: float,
    image_size: Size,
    low_resolution: Positive = 32,
    high_resolution: float | None = None,
    lowest: Positive = 1e-3,
    highest: float = 1e3,
) -> Density:
    """Blends two cosine densities that are shifted for the resolution (Hoogeboom et al., 2023).

    Args:
        sigma_data: The standard deviation of the data. The task supplies it.
        image_size: The images' height and width. The task supplies it.
        low_resolution: The reference resolution of the first density, in pixels. Its noise levels
            are scaled by the images' longer side divided by this.
        high_resolution: The same for the second density. The default is the images' longer side.
        lowest: The lowest sigma.
        highest: The highest sigma.

    Raises:
        ValueError: Unless `lowest` < `highest`.
    """
    size = max(image_size)
    low = cosine(sigma_data * size / low_resolution, lowest, highest)
    high = cosine(sigma_data * size / (high_resolution or size), lowest, highest)
    return lambda u: low(1 - u) ** (1 - u) * high(1 - u) ** u
