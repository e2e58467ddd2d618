"""The noise schedule of a DDPM, and the few points of it that a sampler visits."""

import math
from typing import Literal

import torch
from torch import Tensor

Schedule = Literal["linear", "cosine"]


def alpha_bars(schedule: Schedule = "linear", steps: int = 1000) -> Tensor:
    """The share of the variance that is still signal after each of `steps` steps, in float64."""
    if schedule == "linear":
        betas = torch.linspace(1e-4, 0.02, steps, dtype=torch.double)
    else:
        progress = torch.linspace(0, 1, steps + 1, dtype=torch.double)
        signal = torch.cos((progress + 0.008) / 1.008 * math.pi / 2) ** 2
        betas = (1 - signal[1:] / signal[:-1]).clamp(max=0.999)
    return torch.cumprod(1 - betas, dim=0)


def time_grid(skip_type: str, points: int, steps: int = 1000) -> list[int]:
    """Return `points` rising times from 0. A sampler calls its network once for each gap."""
    if skip_type == "uniform":
        return [k * (steps // points) for k in range(points)]
    # On a fine grid, the first few times would round to the same value, giving a layer with no
    # noise. `max` keeps them apart.
    return [max(k, round(0.8 * steps * (k / (points - 1)) ** 2)) for k in range(points)]
