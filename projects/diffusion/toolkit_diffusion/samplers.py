"""Solvers that turn noise into images, and the noise levels that they step through."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from toolkit.config import Count, NonNegative
from toolkit.utils import Registry

from .denoiser import Denoise
from .noise import Noise

Form = Literal["midpoint", "heun"]

DIFFUSION_SAMPLER_REGISTRY = Registry("diffusion sampler")
"""The choices for `SAMPLING.SAMPLER`.

An entry returns a function `(denoise, x, sigmas, noise)` that returns clean samples in the shape of
`x`. `denoise(x, sigma)` estimates clean samples, `sigmas` lists the falling noise levels from that
of `x` down to 0, and `noise` is a `Noise`, which must be the only source of randomness.
"""

Sigmas = list[float]
"""Noise levels, from the highest down."""


def karras_sigmas(steps: int, sigma_min: float, sigma_max: float, rho: float) -> Sigmas:
    """Return `steps` falling noise levels, evenly spaced in sigma ** (1 / rho), followed by 0."""
    roots = torch.linspace(
        sigma_max ** (1 / rho), sigma_min ** (1 / rho), steps, dtype=torch.double
    )
    return [*(roots**rho).tolist(), 0.0]


def _denoised(denoise: Denoise, x: Tensor, sigma: float) -> Tensor:
    return denoise(x, x.new_full((len(x),), sigma))


def _slope(denoise: Denoise, x: Tensor, sigma: float) -> Tensor:
    return (x - _denoised(denoise, x, sigma)) / sigma


@DIFFUSION_SAMPLER_REGISTRY.register("euler")
@dataclass
class Euler:
    """Euler's method, which is of first order and makes one network call a step.

    The churn arguments follow Karras et al. (2022), algorithm 2.

    Args:
        churn: How much noise is added before the steps, in total. 0 is deterministic.
        churn_min: The lowest noise level at which noise is added.
        churn_max: The highest noise level at which noise is added.
        churn_noise: A factor on the added noise.
    """

    churn: float = 0.0
    churn_min: float = 0.0
    churn_max: float = math.inf
    churn_noise: float = 1.0
    order = 1

    def __call__(self, denoise: Denoise, x: Tensor, sigmas: Sigmas, noise: Noise) -> Tensor:
        growth = 1 + min(self.churn / (len(sigmas) - 1), math.sqrt(2) - 1)
        for sigma, target in pairwise(sigmas):
            if growth > 1 and self.churn_min <= sigma <= self.churn_max:
                x = x + self.churn_noise * sigma * math.sqrt(growth**2 - 1) * noise()
                sigma *= growth
            slope = _slope(denoise, x, sigma)
            if self.order == 2 and target > 0:
                slope = (slope + _slope(denoise, x + (target - sigma) * slope, target)) / 2
            x = x + (target - sigma) * slope
        return x


@DIFFUSION_SAMPLER_REGISTRY.register("heun")
class Heun(Euler):
    """Heun's method, which is of second order and makes two network calls a step.

    The last step makes only one call. The arguments are those of `euler`.
    """

    order = 2


@DIFFUSION_SAMPLER_REGISTRY.register("euler_ancestral")
@dataclass
class EulerAncestral:
    """Euler steps that go below the next noise level and then add new noise to reach it.

    Args:
        eta: How much of the noise each step replaces. 0 is plain Euler.
        noise_scale: A factor on the new noise.
    """

    eta: NonNegative = 1.0
    noise_scale: NonNegative = 1.0
    order = 1

    def __call__(self, denoise: Denoise, x: Tensor, sigmas: Sigmas, noise: Noise) -> Tensor:
        for sigma, target in pairwise(sigmas):
            added = target * min(1, self.eta * math.sqrt(1 - (target / sigma) ** 2))
            clean = _denoised(denoise, x, sigma)
            kept = math.sqrt(target**2 - added**2) / sigma
            if self.order == 2 and kept > 0:
                halfway = math.sqrt(kept)
                clean = _denoised(denoise, clean + halfway * (x - clean), halfway * sigma)
            x = clean + kept * (x - clean) + self.noise_scale * added * noise()
        return x


@DIFFUSION_SAMPLER_REGISTRY.register("dpmpp_2s_ancestral")
class DpmSolver2SAncestral(EulerAncestral):
    """Ancestral DPM-Solver++ 2S, which makes two network calls a step and one in the last.

    The arguments are those of `euler_ancestral`.
    """

    order = 2


def lms_coefficients(nodes: list[float], target: float) -> list[float]:
    """The integral of each node's Lagrange basis polynomial, from `nodes[0]` to `target`."""
    # The coefficients are those that integrate each power below `len(nodes)` exactly.
    offsets = np.array(nodes) - nodes[0]
    powers = np.arange(1, len(nodes) + 1)
    integrals = (target - nodes[0]) ** powers / powers
    return np.linalg.solve(np.vander(offsets, increasing=True).T, integrals).tolist()


@DIFFUSION_SAMPLER_REGISTRY.register("lms")
@dataclass
class LinearMultistep:
    """A linear multistep method, which makes one network call a step.

    Args:
        order: Each step integrates a polynomial through this many of the latest slopes.
    """

    order: Count = 4

    def __call__(self, denoise: Denoise, x: Tensor, sigmas: Sigmas, noise: Noise) -> Tensor:
        nodes: list[float] = []
        slopes: list[Tensor] = []
        for sigma, target in pairwise(sigmas):
            nodes = [sigma, *nodes][: self.order]
            slopes = [_slope(denoise, x, sigma), *slopes][: self.order]
            for weight, slope in zip(lms_coefficients(nodes, target), slopes, strict=True):
                x = x + weight * slope
        return x


@DIFFUSION_SAMPLER_REGISTRY.register("dpmpp_3m_sde")
@dataclass
class DpmSolver3MSde:
    """DPM-Solver++ 3M with new noise in each step, at one network call a step.

    Args:
        eta: How much of the noise each step replaces.
        noise_scale: A factor on the new noise.
    """

    eta: NonNegative = 1.0
    noise_scale: NonNegative = 1.0
    order = 3
    form = "heun"

    def __call__(self, denoise: Denoise, x: Tensor, sigmas: Sigmas, noise: Noise) -> Tensor:
        # These are earlier steps, latest first: their denoised images and lengths in ln sigma.
        past: list[tuple[Tensor, float]] = []
        for sigma, target in pairwise(sigmas):
            clean = _denoised(denoise, x, sigma)
            if target == 0:
                return clean
            length = math.log(sigma / target)
            decay = (1 + self.eta) * length
            replaced = -math.expm1(-decay)
            x = x + replaced * (clean - x)
            # The terms of higher order account for the denoiser's change over the step.
            if past:
                weight = replaced / 2 if self.form == "midpoint" else 1 - replaced / decay
                previous, span = past[0]
                x = x + weight / (span / length) * (clean - previous)
            if len(past) == 2:
                earlier, earlier_span = past[1]
                bend = (clean - previous) / span - (previous - earlier) / earlier_span
                factor = weight * (span / length - 1 / decay) + 0.5
                x = x + factor * length**2 / (span + earlier_span) * bend
            if self.eta:
                fresh = target * math.sqrt(-math.expm1(-2 * self.eta * length))
                x = x + self.noise_scale * fresh * noise()
            past = [(clean, length), *past][: self.order - 1]
        return x


@DIFFUSION_SAMPLER_REGISTRY.register("dpmpp_2m_sde")
@dataclass
class DpmSolver2MSde(DpmSolver3MSde):
    """Like `dpmpp_3m_sde`, but corrected from the last step alone. `eta` 0 gives `dpmpp_2m`.

    `form` is the form of the second-order correction.
    """

    form: Form = "midpoint"
    order = 2


@DIFFUSION_SAMPLER_REGISTRY.register()
def dpmpp_2m(form: Form = "midpoint") -> DpmSolver2MSde:
    """DPM-Solver++ 2M (Lu et al., 2022), which is of second order at one network call a step.

    Args:
        form: The form of the second-order correction.
    """
    return DpmSolver2MSde(eta=0, form=form)
