"""Off the CPU, Muon works on all weights of one shape at once."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import torch
from toolkit.solver.muon import muon
from toolkit.utils import device

def train(place, rate):
    torch.manual_seed(0)
    shapes = [(4, 2, 3, 3), (5, 3), (4, 2, 3, 3), (5, 3), (5, 3), (3, 7)]
    weights = [torch.randn(shape).to(place).requires_grad_() for shape in shapes]
    optimizer = muon(weights, 1.0, 0.1, normalize_weights=True, precision="float32")
    optimizer.param_groups[0]["lr"] = rate
    for _ in range(2):
        for scale, weight in enumerate(weights):
            weight.grad = (10**scale * torch.randn(weight.shape)).to(place)
        optimizer.step()
    return [weight.detach().cpu() for weight in weights]

batches, product = [], torch.baddbmm
torch.baddbmm = lambda *args, **kwargs: batches.append(len(args[0])) or product(*args, **kwargs)
expected = train("cpu", 0.1)
assert not batches
place = device.select("auto")
for rate in 0.1, torch.tensor(0.1).to(place):
    torch.testing.assert_close(train(place, rate), expected, atol=1e-4, rtol=1e-4)
assert set(batches) == {2, 3}
"""


@pytest.mark.parametrize(
    "target",
    [pytest.param("standin", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)
def test_a_batch_takes_the_steps_of_single_weights(target):
    on_stand_in = target == "standin" or os.environ.get("TEST_ON_STAND_IN")
    prefix = "import toolkit.testing.stand_in" if on_stand_in else ""
    subprocess.run([sys.executable, "-c", prefix + SCRIPT], check=True)
