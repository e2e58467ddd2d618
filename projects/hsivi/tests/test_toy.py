import math

import pytest
import torch
from pytest import approx
from torch import distributions

from toolkit_hsivi import Hierarchy
from toolkit_hsivi.hierarchy import time_grid
from toolkit_hsivi.toy.mixture import MixtureTeacher
from toolkit_hsivi.toy.points import ToyPoints, gaussian_centres, jensen_shannon


def points(name, **options):
    return ToyPoints(name, **options).points.flatten(1)


def test_checkerboard_fills_eight_alternate_cells():
    cells = (points("checkerboard") / 2).floor().unique(dim=0)
    assert len(cells) == 8 and (cells.sum(1) % 2 == 0).all() and cells.abs().max() == 2


@pytest.mark.parametrize("name", ["swissroll", "circles", "moons"])
def test_distributions_match_scikit_learn(name):
    datasets = pytest.importorskip("sklearn.datasets")
    options = {"n_samples": 50_000, "random_state": 0}
    expected = {
        "swissroll": lambda: datasets.make_swiss_roll(noise=1.0, **options)[0][:, [0, 2]] / 5,
        "circles": lambda: datasets.make_circles(factor=0.5, noise=0.08, **options)[0] * 3,
        "moons": lambda: datasets.make_moons(noise=0.1, **options)[0] * 2 + [-1, -0.2],
    }[name]()
    assert jensen_shannon(points(name), torch.from_numpy(expected)) < 0.005


def test_divergence_of_known_histograms():
    here, there, outside = torch.zeros(4, 2), torch.ones(4, 2), torch.full((4, 2), 9.0)
    assert jensen_shannon(here, there) == approx(math.log(2))
    assert jensen_shannon(here, torch.cat([here, outside])) == approx(0.75 * math.log(4 / 3))
    assert jensen_shannon(points("gaussians"), points("gaussians", seed=1)) == approx(
        0.004, abs=1e-3
    )


def test_the_exact_teacher_is_the_mixtures_score():
    torch.manual_seed(0)
    teacher, x, t = MixtureTeacher(), 2 * torch.randn(9, 2, 1, 1), torch.full((9,), 128)
    alpha = teacher.alpha_bars[128]
    modes = distributions.Normal(
        alpha.sqrt() * gaussian_centres(), (alpha / 1.414**2 / 4 + 1 - alpha).sqrt()
    )
    flat = x.flatten(1).requires_grad_()
    (score,) = torch.autograd.grad(modes.log_prob(flat[:, None]).sum(2).logsumexp(1).sum(), flat)
    torch.testing.assert_close(teacher(x, t).flatten(1), -(1 - alpha).sqrt() * score)
    assert torch.equal(teacher.student()(x, t), teacher(x, t))


@pytest.mark.parametrize(("steps", "expected"), [(5, 0.099), (10, 0.030)])
def test_ddim_baselines(steps, expected):
    torch.manual_seed(0)
    teacher = MixtureTeacher()
    ddim = Hierarchy(teacher, teacher.alpha_bars, time_grid("quad", steps + 1), teacher.shape, 0)
    drawn = ddim.sample(lambda: torch.randn(50_000, 2, 1, 1)).flatten(1)
    assert jensen_shannon(drawn, points("gaussians")) == approx(expected, abs=0.003)
