"""Preconditioning, losses, densities and schedules, against values measured on k-diffusion."""

import math

import pytest
import torch
from pytest import approx

from toolkit.config import build_component
from toolkit_diffusion import DENSITY_REGISTRY, Condition, Denoiser
from toolkit_diffusion.densities import loglogistic
from toolkit_diffusion.schedules import exponential, inverse

CLEAN, NOISE = torch.tensor([[0.5, -1.0]]), torch.tensor([[1.0, 0.25]])
SIGMA = torch.tensor([2.0])


def half(x, sigma, condition):
    return x / 2


@pytest.mark.parametrize(
    ("sigma", "expected"),
    [
        (1.0, (0.2, 0.4472136, 0.8944272, 0.16, 0.2)),
        (0.1, (0.9615385, 0.09805807, 1.961161, 0.03698225, 0.9615385)),
    ],
)
def test_scalings_and_weights(sigma, expected):
    sigma, one, zero = torch.tensor([sigma]), torch.ones(1, 1), torch.zeros(1, 1)
    skip = Denoiser(lambda x, *_: 0 * x, 0.5)(one, sigma)
    out = Denoiser(lambda x, *_: x + 1, 0.5)(zero, sigma)
    scale = (Denoiser(lambda x, *_: x, 0.5)(one, sigma) - skip) / out
    weights = [
        Denoiser(lambda x, *_: x + 1, 0.5, name).loss(zero, zero, sigma)
        for name in ("soft-min-snr", "snr")
    ]
    assert [each.item() for each in (skip, out, scale, *weights)] == approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("weighting", "loss"), [("karras", 1.773897), ("soft-min-snr", 0.09820883), ("snr", 0.1043469)]
)
def test_output_and_loss(weighting, loss):
    denoiser = Denoiser(half, 0.5, weighting)
    assert denoiser(CLEAN + 2 * NOISE, SIGMA)[0].tolist() == approx([0.4411765, -0.08823529], 1e-5)
    assert denoiser.loss(CLEAN, NOISE, SIGMA).item() == approx(loss, rel=1e-5)


def test_learned_variance_keeps_the_weighting():
    def network(x, sigma, condition):
        return torch.cat([x / 2, torch.tensor([0.2, 0.6]).view(1, 1, 1, 2)], dim=1)

    denoiser = Denoiser(network, 0.5, "snr", learned_variance=True)
    loss = denoiser.loss(CLEAN[:, None, None], NOISE[:, None, None], SIGMA)
    assert loss.item() == approx((1.773897 * math.exp(-0.4) + 0.4) / 2 / 17, rel=1e-5)


def test_guidance_extrapolates_and_scale_one_takes_one_call():
    calls = []

    def network(x, sigma, condition):
        calls.append(condition.labels.item())
        return torch.full_like(x, 1.0 if calls[-1] < 0 else 3.0)

    denoiser, zero = Denoiser(network, 0.5), torch.zeros(1, 1)
    asked = Condition(labels=torch.tensor([4]))
    assert denoiser.guided(asked, 2.5)(zero, torch.ones(1)).item() == approx(6 * 0.4472136)
    assert denoiser.guided(asked)(zero, torch.ones(1)).item() == approx(3 * 0.4472136)
    assert calls == [4, -1, 4]


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("lognormal", 28, (0.06470859, 0.3011942, 1.401946)),
        ("loglogistic", 28, (0.1666667, 0.5, 1.5)),
        ("loguniform", 28, (0.02456456, 0.8944272, 32.56724)),
        ("cosine", 28, (0.08008942, 0.5007506, 3.151776)),
        ("cosine_interpolated", 28, (2.796256, 0.4684908, 0.0790404)),
        ("cosine_interpolated", 256, (20.09197, 1.412623, 0.09847946)),
    ],
)
def test_densities(name, size, expected):
    facts = {"sigma_data": 0.5, "sigma_min": 0.01, "sigma_max": 80, "image_size": (size, size)}
    density = build_component(DENSITY_REGISTRY, name, **facts)
    assert density(torch.tensor([0.1, 0.5, 0.9])).tolist() == approx(expected, rel=1e-5)
    ends = density(torch.tensor([0.0, 1.0]))
    assert ends.isfinite().all() and (ends > 0).all()


def test_truncated_loglogistic_spans_its_range():
    density = loglogistic(0.5, lowest=0.1, highest=4)
    assert density(torch.tensor([0.0, 1.0])).tolist() == approx([0.1, 4], rel=1e-4)


def test_schedules():
    rates = [2e-4 * inverse(20000, 1, 0.99)(step) for step in (0, 1, 100, 1000, 20000)]
    assert rates == approx([2e-6, 3.979801e-6, 1.268911e-4, 1.90468e-4, 1e-4], rel=1e-5)
    assert [exponential(10, min_factor=0.2)(step) for step in (0, 20, 90)] == [1, 0.25, 0.2]
    with pytest.raises(ValueError, match="warmup is a factor"):
        inverse(warmup=100)
    with pytest.raises(ValueError, match="decay must be above 0"):
        exponential(10, decay=0)


def test_channel_weights_multiply_each_channels_error():
    """The denoised values are those that k-diffusion gives, and 1 / c_out² is 4.25."""
    clean, noise = (
        torch.tensor([0.5, -1]).view(1, 2, 1, 1),
        torch.tensor([1, 0.25]).view(1, 2, 1, 1),
    )
    denoiser = Denoiser(lambda x, sigma, condition: x / 2, 0.5, channel_weights=[3, 0.5])
    errors = (torch.tensor([0.4411765, -0.08823529]) - clean.flatten()).square() * 4.25
    expected = (3 * errors[0] + 0.5 * errors[1]) / 2
    assert denoiser.loss(clean, noise, torch.tensor([2.0])).item() == approx(expected.item(), 1e-5)


def test_guidance_acts_only_within_its_interval():
    calls = []

    def network(x, sigma, condition):
        calls.append(sigma)
        return x + condition.labels[:, None]

    denoiser, condition = Denoiser(network, 0.5), Condition(torch.tensor([1, 1]))
    x, sigma = torch.ones(2, 1), torch.tensor([4.9, 5.0])
    limited = denoiser.guided(condition, 3, (0, 5))
    assert limited(x, sigma)[0] == denoiser.guided(condition, 3)(x, sigma)[0]
    assert limited(x, sigma)[1] == denoiser(x, sigma, condition)[1]
    calls.clear()
    limited(x, sigma + 1)
    assert len(calls) == 1
