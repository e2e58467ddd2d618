"""Likelihoods under Gaussians, whose denoisers and densities are known."""

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from toolkit.utils import UserError
from toolkit_diffusion import log_likelihood


def exact(covariance, x):
    """The denoiser of N(0, covariance), and the log densities of `x` at the noise level 0.01."""
    identity = torch.eye(len(covariance))

    def denoise(noisy, sigma):
        return torch.linalg.solve(covariance + sigma[0] ** 2 * identity, noisy.T).T @ covariance

    density = MultivariateNormal(torch.zeros(len(identity)), covariance + 0.01**2 * identity)
    return denoise, density.log_prob(x).double()


def test_independent_values_need_only_one_draw_of_signs():
    torch.manual_seed(0)
    deviations = torch.tensor([0.02, 0.1, 0.5, 1.0])
    x, signs = deviations * torch.randn(5, 4), torch.randn(5, 4).sign()
    denoise, expected = exact(torch.diag(deviations**2), x)
    assert_close(log_likelihood(denoise, x, signs, 0.01, 80), expected, atol=1e-2, rtol=0)
    assert_close(log_likelihood(denoise, x, signs, 0.01, 800, 1e-6), expected, atol=2e-4, rtol=0)


def test_correlated_values_are_exact_on_average_over_the_signs():
    x, signs = torch.tensor([[0.4, 0.1]] * 2), torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    denoise, expected = exact(torch.tensor([[0.25, 0.2], [0.2, 0.25]]), x)
    estimates = log_likelihood(denoise, x, signs, 0.01, 80)
    assert abs(estimates[0] - estimates[1]) > 1
    assert_close(estimates.mean(), expected[0], atol=2e-3, rtol=0)


def test_a_broken_denoiser_stops_the_solver():
    with pytest.raises(UserError, match="NaN or infinite"):
        log_likelihood(lambda x, sigma: x * torch.nan, torch.ones(1, 2), torch.ones(1, 2), 0.01, 80)
