"""Solvers that turn noise into images, and the noise levels that they step through."""

import math
from collections.abc import Sequence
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


def karras_sigmas(steps: int, sigma_min: float, sigma_max: float, rho: float) -> list[float]:
    """Return `steps` falling noise levels, evenly spaced in sigma ** (1 / rho), followed by 0."""
    roots = torch.linspace(
        sigma_max ** (1 / rho), sigma_min ** (1 / rho), steps, dtype=torch.double
    )
    return [*(roots**rho).tolist(), 0.0]


def _denoised(denoise: Denoise, x: Tensor, sigma: float) -> Tensor:
    return denoise(x, x.new_full((len(x),), sigma))


def _slope(denoise: Denoise, x: Tensor, sigma: float) -> Tensor:
    return (x - _denoised(denoise, x, sigma)) / sigma


def _ancestral_split(sigma: float, target: float, eta: float) -> tuple[float, float]:
    """Return the level to step down to, and the size of the noise that restores `target`."""
    up = target * min(1, eta * math.sqrt(1 - (target / sigma) ** 2))
    return math.sqrt(target**2 - up**2), up


@DIFFUSION_SAMPLER_REGISTRY.register(name="euler")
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

    def __call__(
        self, denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise
    ) -> Tensor:
        growth = 1 + min(self.churn / (len(sigmas) - 1), math.sqrt(2) - 1)
        for sigma, target in pairwise(sigmas):
            if growth > 1 and self.churn_min <= sigma <= self.churn_max:
                x = x + self.churn_noise * sigma * math.sqrt(growth**2 - 1) * noise()
                sigma *= growth
            x = self.step(denoise, x, sigma, target)
        return x

    def step(self, denoise: Denoise, x: Tensor, sigma: float, target: float) -> Tensor:
        return x + (target - sigma) * _slope(denoise, x, sigma)


@DIFFUSION_SAMPLER_REGISTRY.register(name="heun")
class Heun(Euler):
    """Heun's method, which is of second order and makes two network calls a step.

    The last step makes only one call. The arguments are those of `euler`.
    """

    def step(self, denoise: Denoise, x: Tensor, sigma: float, target: float) -> Tensor:
        slope = _slope(denoise, x, sigma)
        if target > 0:
            slope = (slope + _slope(denoise, x + (target - sigma) * slope, target)) / 2
        return x + (target - sigma) * slope


@DIFFUSION_SAMPLER_REGISTRY.register(name="euler_ancestral")
@dataclass
class EulerAncestral:
    """Euler steps that go below the next noise level and then add new noise to reach it.

    Args:
        eta: How much of the noise each step replaces. 0 is plain Euler.
    """

    eta: NonNegative = 1.0

    def __call__(
        self, denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise
    ) -> Tensor:
        for sigma, target in pairwise(sigmas):
            down, up = _ancestral_split(sigma, target, self.eta)
            x = x + (down - sigma) * _slope(denoise, x, sigma) + up * noise()
        return x


def lms_coefficients(nodes: Sequence[float], target: float) -> list[float]:
    """The integral of each node's Lagrange basis polynomial, from `nodes[0]` to `target`."""
    # The coefficients are those that integrate each power below `len(nodes)` exactly.
    offsets, powers = np.array(nodes) - nodes[0], np.arange(1, len(nodes) + 1)
    integrals = (target - nodes[0]) ** powers / powers
    return np.linalg.solve(np.vander(offsets, increasing=True).T, integrals).tolist()


@DIFFUSION_SAMPLER_REGISTRY.register(name="lms")
@dataclass
class LinearMultistep:
    """A linear multistep method, which makes one network call a step.

    Args:
        order: Each step integrates a polynomial through this many of the latest slopes.
    """

    order: Count = 4

    def __call__(
        self, denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise
    ) -> Tensor:
        nodes: list[float] = []
        slopes: list[Tensor] = []
        for sigma, target in pairwise(sigmas):
            nodes = [sigma, *nodes][: self.order]
            slopes = [_slope(denoise, x, sigma), *slopes][: self.order]
            for weight, slope in zip(lms_coefficients(nodes, target), slopes, strict=True):
                x = x + weight * slope
        return x


@DIFFUSION_SAMPLER_REGISTRY.register(name="dpmpp_2s_ancestral")
@dataclass
class DpmSolver2SAncestral:
    """Ancestral DPM-Solver++ 2S, which makes two network calls a step and one in the last.

    Args:
        eta: How much of the noise each step replaces.
        noise_scale: A factor on the new noise.
    """

    eta: NonNegative = 1.0
    noise_scale: NonNegative = 1.0

    def __call__(
        self, denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise
    ) -> Tensor:
        for sigma, target in pairwise(sigmas):
            down, up = _ancestral_split(sigma, target, self.eta)
            clean, kept = _denoised(denoise, x, sigma), down / sigma
            if down > 0:
                halfway = math.sqrt(kept)
                clean = _denoised(denoise, clean + halfway * (x - clean), halfway * sigma)
            x = clean + kept * (x - clean) + self.noise_scale * up * noise()
        return x


def _heun_weight(decay: float) -> float:
    return 1 + math.expm1(-decay) / decay


@DIFFUSION_SAMPLER_REGISTRY.register(name="dpmpp_3m_sde")
@dataclass
class DpmSolver3MSde:
    """DPM-Solver++ 3M with new noise in each step, at one network call a step.

    Args:
        eta: How much of the noise each step replaces.
        noise_scale: A factor on the new noise.
    """

    eta: NonNegative = 1.0
    noise_scale: NonNegative = 1.0

    def __call__(
        self, denoise: Denoise, x: Tensor, sigmas: Sequence[float], noise: Noise
    ) -> Tensor:
        past: list[tuple[Tensor, float]] = []
        for sigma, target in pairwise(sigmas):
            clean = _denoised(denoise, x, sigma)
            if target == 0:
                return clean
            length = math.log(sigma / target)
            decay = (1 + self.eta) * length
            x = x - math.expm1(-decay) * (clean - x)
            if past:
                x = x + self.correction(clean, [(old, span / length) for old, span in past], decay)
            if self.eta:
                fresh = target * math.sqrt(-math.expm1(-2 * self.eta * length))
                x = x + self.noise_scale * fresh * noise()
            past = [(clean, length), *past[:1]]
        return x

    def correction(self, clean: Tensor, past: list[tuple[Tensor, float]], decay: float) -> Tensor:
        """Return the higher-order term, which accounts for the denoiser's change over the step.

        Args:
            past: One or two earlier steps, latest first. Each is its denoised images, and its
                length in ln sigma divided by this step's length.
            decay: This step keeps exp(-decay) of its input.
        """
        (previous, ratio), weight = past[0], _heun_weight(decay)
        slope = (clean - previous) / ratio
        if len(past) == 1:
            return weight * slope
        earlier, earlier_ratio = past[1]
        bend = (slope - (previous - earlier) / earlier_ratio) / (ratio + earlier_ratio)
        return weight * (slope + ratio * bend) - (weight / decay - 0.5) * bend


@DIFFUSION_SAMPLER_REGISTRY.register(name="dpmpp_2m_sde")
@dataclass
class DpmSolver2MSde(DpmSolver3MSde):
    """Like `dpmpp_3m_sde`, but corrected from the last step alone. `eta` 0 gives `dpmpp_2m`.

    `form` is the form of the second-order correction.
    """

    form: Form = "midpoint"

    def correction(self, clean: Tensor, past: list[tuple[Tensor, float]], decay: float) -> Tensor:
        previous, ratio = past[0]
        weight = -math.expm1(-decay) / 2 if self.form == "midpoint" else _heun_weight(decay)
        return weight / ratio * (clean - previous)


@DIFFUSION_SAMPLER_REGISTRY.register()
def dpmpp_2m(form: Form = "midpoint") -> DpmSolver2MSde:
    """DPM-Solver++ 2M (Lu et al., 2022), which is of second order at one network call a step.

    Args:
        form: The form of the second-order correction.
    """
    return DpmSolver2MSde(eta=0, form=form)
