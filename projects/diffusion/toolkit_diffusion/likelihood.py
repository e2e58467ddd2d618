"""An image's likelihood under a denoiser, from the probability-flow ODE (Song et al., 2021)."""

import math

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import UserError, require
from toolkit.utils.device import without_autocast

from .denoiser import Denoise


def log_likelihood(
    denoise: Denoise,
    x: Tensor,
    signs: Tensor,
    sigma_min: float,
    sigma_max: float,
    tolerance: float = 1e-4,
) -> Tensor:
    """Estimate the log density of each sample at the noise level `sigma_min`.

    Args:
        denoise: A differentiable function from noisy samples and noise levels (B,) to clean
            samples, such as the result of `Denoiser.guided`.
        x: The samples (B, ...).
        signs: Random ±1 in the shape of `x`, for Hutchinson's unbiased estimate of the divergence.
        sigma_min: The noise level at which the ODE starts.
        sigma_max: The noise level at which the ODE ends, and the standard deviation of the prior.
        tolerance: The tolerance of the Dormand–Prince solver. All samples share the solver's steps,
            so they can affect each other's results within this tolerance.

    Returns:
        The log densities (B,) in nats, as float64 on the CPU.

    Raises:
        UserError: If the denoiser's values are not finite, or vary too sharply for the solver.
    """
    count = len(x)
    size = x[0].numel()

    def slope(log_sigma: float, state: np.ndarray) -> np.ndarray:
        """The derivative of the state, which holds the samples and then their log volumes.

        It is taken with respect to ln sigma, which makes the solver's steps more even.
        """
        point = torch.from_numpy(state[:-count]).view(x.shape).to(x)
        # Half precision is coarser than the tolerance, so the steps would shrink without end.
        with torch.enable_grad(), without_autocast(x.device):
            point.requires_grad_()
            velocity = point - denoise(point, x.new_full((count,), math.exp(log_sigma)))
            (product,) = torch.autograd.grad(velocity, point, signs)
        divergence = (product * signs).reshape(count, -1).sum(1)
        rates = np.append(velocity.numpy(force=True), divergence.numpy(force=True))
        if not np.isfinite(rates).all():
            raise UserError("There is no likelihood: the denoiser gives NaN or infinite values.")
        return rates

    start = np.append(x.numpy(force=True), np.zeros(count))
    # The solver averages squared errors over the whole state. Pixels far outnumber the log volumes,
    # so the volumes need a tighter tolerance to have any effect.
    tolerances = np.repeat([tolerance, tolerance / math.sqrt(size)], [count * size, count])
    solver = require("scipy.integrate", extra="diffusion").RK45(
        slope, math.log(sigma_min), start, math.log(sigma_max), rtol=tolerances, atol=tolerances
    )
    while solver.status == "running":
        failure = solver.step()
        if failure:
            raise UserError(f"The likelihood's solver failed: {failure} Raise its tolerance.")
    end, log_volume = torch.from_numpy(solver.y).split([count * size, count])
    prior = torch.distributions.Normal(0.0, sigma_max)
    return prior.log_prob(end).view(count, -1).sum(1) + log_volume
