"""The grid, layers, losses and schedules, against values measured on the paper's code."""

from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch import nn

from toolkit.config import Timeline
from toolkit_hsivi import Hierarchy, HsiviTask
from toolkit_hsivi.hierarchy import time_grid
from toolkit_hsivi.objective import draw_batch
from toolkit_hsivi.schedules import Cosine, Stepped
from toolkit_hsivi.teachers import alpha_bars

ALPHAS = alpha_bars().float()


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(factor))

    def forward(self, x, t, labels):
        return self.factor * x


def hierarchy(network=None, steps=5, eta=0.2, shape=(1,), **options):
    times = time_grid("quad", steps + 1)
    return Hierarchy(network or Scale(0.5), ALPHAS, times, shape, eta, **options)


def draw_rows(phi, count, num_classes=0, antithetic=False):
    keys = SimpleNamespace(ANTITHETIC=antithetic, LAYER_WEIGHT_POWER=2)
    return draw_batch(phi, count, num_classes, keys)


@pytest.fixture
def fix_draws(monkeypatch):
    """Makes the top noise 1, and fixes the first layers that are drawn and the layers' noise."""

    def fix(layers, z):
        monkeypatch.setattr(torch, "randint", lambda *_: torch.tensor(layers))
        monkeypatch.setattr(torch, "randn", torch.ones)
        monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, z))

    return fix


def test_grids():
    assert time_grid("quad", 6) == [0, 32, 128, 288, 512, 800]
    assert time_grid("quad", 11) == [0, 8, 32, 72, 128, 200, 288, 392, 512, 648, 800]
    assert time_grid("uniform", 6) == list(range(0, 831, 166))
    assert time_grid("uniform", 11) == list(range(0, 901, 90))
    expected = [0.9999, 0.986274, 0.837347, 0.423346, 0.0687996, 0.00150752]
    assert ALPHAS[time_grid("quad", 6)].tolist() == approx(expected, rel=1e-4)


def test_a_fine_quadratic_grid_repeats_no_time():
    times = time_grid("quad", 101)
    assert times[:4] == [0, 1, 2, 3] and times[50::50] == [200, 800] and len(set(times)) == 101


def test_cosine_schedule_matches_diffusers():
    diffusers = pytest.importorskip("diffusers")
    expected = diffusers.DDPMScheduler(beta_schedule="squaredcos_cap_v2").alphas_cumprod
    torch.testing.assert_close(alpha_bars("cosine").float(), expected, rtol=1e-3, atol=0)


def test_layers():
    mean, std = hierarchy()(torch.ones(5, 1), torch.arange(5))
    assert mean[:, 0].tolist() == approx([0.952802, 0.923922, 1.07056, 1.65652, 3.85327], 1e-3)
    assert std[:, 0].tolist() == approx(
        [0.00199297, 0.0225768, 0.0746881, 0.144031, 0.191015], 1e-3
    )


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (4, [0.35036, -6.49134, 3.82207, 0.022858, -1.15221]),
        (2, [1.05676, -2.09927, 1.26786, 0.401138, 3.63595]),
    ],
)
def test_losses_and_gradients(layer, expected, fix_draws):
    phi, f, teacher = hierarchy(), Scale(0.6), Scale(0.8)
    fix_draws([layer], 0.5)
    cfg = SimpleNamespace(HSIVI=SimpleNamespace(ANTITHETIC=False, LAYER_WEIGHT_POWER=2))
    task = SimpleNamespace(cfg=cfg, model=phi, auxiliary=f, teacher=teacher, classes=[])
    phi_loss, f_loss = HsiviTask.phi_loss(task, 1), HsiviTask.f_loss(task, 1)
    phi_gradients = torch.autograd.grad(phi_loss, [phi.network.factor, phi.log_gamma])
    f_loss.backward()
    found = [phi_loss, *phi_gradients, f_loss, f.factor.grad]
    assert [value.item() for value in found] == approx(expected, rel=1e-3)
    assert phi.network.factor.grad is None and phi.log_gamma.grad is None


def test_each_row_descends_to_its_own_layer(fix_draws):
    fix_draws([3, 4, 2], 0)
    expected = [3.85327 * 1.65652, 3.85327, 3.85327 * 1.65652 * 1.07056]
    x, times, _ = draw_rows(hierarchy(), 3).inputs
    assert x[:, 0].tolist() == approx(expected, rel=1e-3) and times.tolist() == [288, 512, 128]


@pytest.mark.parametrize(("steps", "expected"), [(5, 0.373102), (10, 0.432013)])
def test_the_untrained_sampler_is_ddim(steps, expected):
    def exact(x, t, labels):
        return (1 - ALPHAS[t]).sqrt() * x / (0.25 * ALPHAS[t] + 1 - ALPHAS[t])

    sample = hierarchy(exact, steps, eta=0).sample(lambda: torch.ones(1, 1))
    assert sample.item() == approx(expected, rel=1e-3)


def test_sampling_adds_no_noise_in_the_last_layer():
    draws = iter([torch.ones(1, 1), torch.zeros(1, 1)])
    with_noise = hierarchy(steps=2, eta=1).sample(lambda: next(draws))
    assert with_noise.isfinite().all() and next(draws, None) is None


@pytest.mark.parametrize(
    ("per_layer", "per_element", "shape"),
    [
        (False, False, (1,)),
        (False, True, (2, 3, 4)),
        (True, False, (5,)),
        (True, True, (5, 2, 3, 4)),
    ],
)
def test_the_shapes_of_log_gamma(per_layer, per_element, shape):
    phi = hierarchy(shape=(2, 3, 4), gamma_per_layer=per_layer, gamma_per_element=per_element)
    x, k = torch.ones(2, 2, 3, 4), torch.tensor([4, 1])
    mean, std = phi(x, k)
    assert phi.log_gamma.shape == shape
    phi.log_gamma.data.view(-1)[-1] = 1
    new_mean, new_std = phi(x, k)
    changed = (new_std != std).expand_as(x)
    assert changed.sum() == (1 if per_layer else 2) * (1 if per_element else 24)
    assert changed[0, -1, -1, -1] and torch.equal(new_mean, mean)
    assert (new_std / std).max().item() == approx(torch.e)


def test_batches_mirror_their_layers_and_pair_their_noise():
    torch.manual_seed(0)
    phi = hierarchy()
    k = torch.bucketize(draw_rows(phi, 41).inputs[1], phi.times)
    assert len(k) == 41 and torch.equal(k[21:], 4 - k[:20]) and set(k.tolist()) == set(range(5))
    (x, times, labels), target, weights = draw_rows(phi, 7, num_classes=9, antithetic=True)
    mean = x - target * (phi.base_std**2 / phi.spread[:-1])[torch.bucketize(times, phi.times)]
    for part in times, labels, weights:
        assert len(part) == 7 and torch.equal(part[4:], part[:3])
    torch.testing.assert_close(mean[4:], mean[:3])
    assert torch.equal(target[4:], -target[:3])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Stepped, [0.0004, 0.5, 0.9, 0.348678, 0.0309032, 0.000955005]),
        (Cosine, [0.0004, 0.5, 0.999445, 0.945555, 0.500478, 0.000955005]),
    ],
)
def test_schedules(schedule, expected):
    factor = schedule(Timeline(200_000))
    iterations = [1, 1250, 3000, 30_000, 100_000, 200_000]
    assert [factor(iteration - 1) for iteration in iterations] == approx(expected, rel=1e-5)
