"""The distributions of noise levels in training, each given by its quantile function."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from toolkit.utils import Registry

Density = Callable[[Tensor], Tensor]
"""Maps u, uniform on (0, 1), to noise levels."""

DENSITY_REGISTRY = Registry("noise density")
"""Entries return a `Density`. `sigma_data`, `sigma_min`, `sigma_max` and `image_size` are filled
in from the task where the signature names them."""


def stratified_uniform(strata: Tensor, total: int) -> Tensor:
    """One uniform draw from each of the given slices of (0, 1), which is cut into `total`.

    A batch that holds each slice once covers the noise levels evenly, which steadies the loss.
    """
    return (strata + torch.rand(strata.shape, device=strata.device)) / total


def _inside(u: Tensor) -> Tensor:
    return u.clamp(1e-7, 1 - 1e-7)


def _check_range(lowest: float, highest: float) -> None:
    if not 0 < lowest < highest:
        raise ValueError(f"the noise levels must be positive and rise, got {lowest} to {highest}")


@DENSITY_REGISTRY.register()
def lognormal(mean: float = -1.2, std: float = 1.2) -> Density:
    """ln sigma is normal, as in Karras et al. (2022)."""
    return lambda u: torch.exp(mean + std * _normal_quantile(_inside(u)))


def _normal_quantile(u: Tensor) -> Tensor:
    # MPS lacks ndtri. The two forms differ in rounding, so the CPU keeps the one that it has used.
    return torch.special.ndtri(u) if u.is_cpu else math.sqrt(2) * torch.erfinv(2 * u - 1)


@DENSITY_REGISTRY.register()
def loglogistic(
    sigma_data: float,
    location: float | None = None,
    scale: float = 0.5,
    lowest: float = 0.0,
    highest: float = math.inf,
) -> Density:
    """ln sigma is logistic around `location` (by default ln sigma_data), cut to a range."""
    if scale <= 0 or not 0 <= lowest < highest:
        raise ValueError("scale must be positive, and lowest must lie between 0 and highest")
    centre = math.log(sigma_data) if location is None else location
    bounds = torch.tensor([lowest, highest], dtype=torch.float64)
    first, last = torch.sigmoid((bounds.log() - centre) / scale).tolist()
    return lambda u: torch.exp(centre + scale * torch.logit(_inside(first + u * (last - first))))


@DENSITY_REGISTRY.register()
def loguniform(sigma_min: float, sigma_max: float) -> Density:
    """ln sigma is uniform."""
    _check_range(sigma_min, sigma_max)
    return lambda u: sigma_min * (sigma_max / sigma_min) ** u


@DENSITY_REGISTRY.register()
def cosine(sigma_data: float, lowest: float = 1e-3, highest: float = 1e3) -> Density:
    """atan(sigma / sigma_data) is uniform, as in v-diffusion."""
    _check_range(lowest, highest)
    first, last = math.atan(lowest / sigma_data), math.atan(highest / sigma_data)
    return lambda u: sigma_data * torch.tan(first + u * (last - first))


@DENSITY_REGISTRY.register()
def cosine_interpolated(
    sigma_data: float,
    image_size: tuple[int, int],
    low_resolution: float = 32,
    high_resolution: float | None = None,
    lowest: float = 1e-3,
    highest: float = 1e3,
) -> Density:
    """A blend of two cosine densities shifted for the resolution (Hoogeboom et al., 2023)."""
    size = max(image_size)
    low, high = (
        cosine(sigma_data * size / resolution, lowest, highest)
        for resolution in (low_resolution, high_resolution or size)
    )
    return lambda u: low(1 - u) ** (1 - u) * high(1 - u) ** u
