"""The samplers on data N(0.3, 0.5²), whose denoiser is known, against k-diffusion's results."""

import math

import pytest
import torch
from pytest import approx

from toolkit_diffusion.noise import sample_noise
from toolkit_diffusion.samplers import (
    DpmSolver2MSde,
    DpmSolver2SAncestral,
    DpmSolver3MSde,
    Euler,
    EulerAncestral,
    Heun,
    LinearMultistep,
    dpmpp_2m,
    karras_sigmas,
    lms_coefficients,
)

SAMPLERS = [
    Euler(),
    Heun(),
    LinearMultistep(),
    dpmpp_2m(),
    dpmpp_2m("heun"),
    EulerAncestral(),
]
STOCHASTIC = [
    DpmSolver2MSde(),
    DpmSolver2MSde(form="heun"),
    DpmSolver3MSde(),
    DpmSolver2SAncestral(),
]
RESULTS = {
    5: [0.579034, 1.485013, 0.5959139, 0.7716378, 0.872644, 0.6255652],
    10: [0.6714515, 0.8901482, 0.721548, 0.8503618, 0.9123092, 0.940039],
    40: [0.7655079, 0.8021855, 0.7966062, 0.8023877, 0.8043994, 2.166384],
    1: [0.3 + 79.7 * 0.25 / 6400.25] * 6,
}


def exact(x, sigma):
    return 0.3 + 0.25 / (0.25 + sigma**2) * (x - 0.3)


def solve(sampler, steps, denoise=exact):
    start = torch.tensor([80.0], dtype=torch.double)
    return sampler(denoise, start, karras_sigmas(steps, 0.01, 80, 7), lambda: start / 80).item()


def test_noise_levels():
    assert karras_sigmas(5, 0.01, 80, 7) == approx(
        [80, 19.81378, 3.460342, 0.3367325, 0.01, 0], 1e-5
    )
    assert karras_sigmas(5, 0.002, 80, 7) == approx(
        [80, 17.52783, 2.515219, 0.1697528, 0.002, 0], 1e-5
    )
    assert karras_sigmas(1, 0.01, 80, 7) == approx([80, 0])


@pytest.mark.parametrize("steps", RESULTS)
def test_results(steps):
    assert [solve(sampler, steps) for sampler in SAMPLERS] == approx(RESULTS[steps], rel=1e-5)


def test_network_calls():
    def count_calls(sampler):
        calls = []
        solve(sampler, 6, lambda x, sigma: calls.append(sigma) or exact(x, sigma))
        return len(calls)

    assert [count_calls(sampler) for sampler in SAMPLERS] == [6, 11, 6, 6, 6, 6]
    assert [count_calls(sampler) for sampler in STOCHASTIC] == [6, 6, 6, 11]


def test_results_of_the_stochastic_dpm_solvers():
    expected = [1.339676, 1.629743, 1.885987, 1.175045]
    assert [solve(sampler, 10) for sampler in STOCHASTIC] == approx(expected, rel=1e-5)
    assert [solve(sampler, 1) for sampler in STOCHASTIC] == approx(RESULTS[1][:4])
    assert solve(DpmSolver2MSde(eta=0), 10) == approx(0.8503618, rel=1e-5)
    assert solve(DpmSolver2MSde(eta=0, form="heun"), 10) == approx(0.9123092, rel=1e-5)


def test_special_cases_are_euler():
    assert solve(EulerAncestral(eta=0), 5) == approx(0.579034, rel=1e-5)
    assert solve(LinearMultistep(order=1), 5) == approx(0.579034, rel=1e-5)
    assert solve(Euler(churn=10, churn_min=100), 5) == approx(0.579034, rel=1e-5)


def test_lms_coefficients():
    assert lms_coefficients([1, 2, 4], 0.5) == approx([-0.6805556, 0.2083333, -0.02777778], 1e-5)


def test_churn_steps_from_a_raised_level():
    result = Euler(churn=99, churn_noise=0.5)(exact, torch.ones(1), [2, 0], lambda: torch.ones(1))
    assert result.item() == approx(exact(1 + 0.5 * 2, 2 * math.sqrt(2)))


@pytest.mark.parametrize("sampler", [Heun(churn=10), *STOCHASTIC])
def test_stochastic_samplers_draw_the_data_distribution(sampler):
    torch.manual_seed(0)
    x = 80 * torch.randn(20_000)
    x = sampler(exact, x, karras_sigmas(60, 0.01, 80, 7), lambda: torch.randn(20_000))
    assert (x.mean().item(), x.std().item()) == approx((0.3, 0.5), abs=0.015)


def test_a_samples_noise_depends_on_its_seed_and_number_alone():
    whole, part, other = (
        sample_noise(*args, (2, 3), "cpu") for args in [(1, [5, 6]), (1, [6]), (2, [6])]
    )
    first, second = whole(), whole()
    assert torch.equal(first[1:], part()) and torch.equal(second[1:], part())
    assert len({draw.sum().item() for draw in (*first, *second, *other())}) == 5
