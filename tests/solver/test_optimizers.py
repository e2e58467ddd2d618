"""The LARS and AdaBound figures were measured on hysts/pytorch_image_classification."""

import copy
import io

import pytest
import torch
from torch import nn

from toolkit.solver import OPTIMIZER_REGISTRY
from toolkit.utils import UserError

GRADS = [(0.5, 0.1), (-0.3, 0.2), (0.1, -0.4)]
NAMES = ["sgd", "adam", "amsgrad", "adamw", "lars", "adabound", "adaboundw"]


def build(name, params, **args):
    return OPTIMIZER_REGISTRY.get(name)(params, **args)


def three_steps(name, start=(1.0, -2.0), cut=1.0, **args):
    weight = nn.Parameter(torch.tensor(start, dtype=torch.float64))
    optimizer, path = build(name, [weight], weight_decay=0.01, **args), []
    for step, grad in enumerate(GRADS):
        if step == 2:
            optimizer.param_groups[0]["lr"] *= cut
        weight.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
        path += weight.tolist()
    return path


FAST = {"lr": 0.01, "gamma": 0.5}
WORKED = [
    ("lars", {"lr": 0.1},
     [0.78574587, -2.03360849, 0.75949165, -2.16629731, 0.67911774, -2.06333395]),
    ("lars", {"lr": 0.1, "cut": 0.1}, [0.73018834, -2.26347892]),
    ("lars", {"lr": 0.1, "start": (0.0, 0.0)},
     [-0.05, -0.01, -0.09075629, -0.02182302, -0.12967524, -0.02342365]),
    ("adabound", {"lr": 0.01},
     [0.99000001, -2.00999996, 0.98785709, -2.01952138, 0.98505210, -2.01685749]),
    ("adabound", FAST,
     [0.99000001, -2.00240000, 0.98785709, -2.00743952, 0.98505210, -2.00477777]),
    ("adabound", {**FAST, "cut": 0.1}, [0.98757659, -2.00717335]),
    ("adabound", {"lr": 0.001, "gamma": 0.5},
     [0.99830000, -2.00100000, 0.99745509, -2.00225995, 0.99588273, -2.00110056]),
    ("adaboundw", FAST,
     [0.98000001, -1.98300000, 0.96828503, -1.96897000, 0.95606253, -1.94734236]),
    ("adaboundw", {**FAST, "cut": 0.1}, [0.95834821, -1.94908651]),
]  # fmt: skip


@pytest.mark.parametrize(("name", "args", "expected"), WORKED)
def test_worked_examples(name, args, expected):
    assert three_steps(name, **args)[-len(expected) :] == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("implementation", ["auto", "fused", "foreach", "loop"])
@pytest.mark.parametrize(
    ("name", "kind", "args"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("adam", torch.optim.Adam, {}),
        ("amsgrad", torch.optim.Adam, {"amsgrad": True}),
        ("adamw", torch.optim.AdamW, {}),
    ],
)
def test_equals_torch(name, kind, args, implementation):
    weight = nn.Parameter(torch.tensor([1.0, -2.0], dtype=torch.float64))
    reference = kind([weight], lr=0.1, weight_decay=0.01, **args)
    for grad in GRADS:
        weight.grad = torch.tensor(grad, dtype=torch.float64)
        reference.step()
    ours = three_steps(name, lr=0.1, implementation=implementation)
    assert ours[-2:] == pytest.approx(weight.tolist(), abs=1e-12)


def test_amsbound_with_loose_bounds_is_amsgrad():
    args = {"lr": 0.01, "betas": (0.9, 0.1), "eps": 0.0}
    ours = three_steps("adabound", amsbound=True, gamma=1e-9, **args)
    assert ours == pytest.approx(three_steps("amsgrad", **args), abs=1e-12)
    assert ours != pytest.approx(three_steps("adam", **args), abs=1e-6)


def test_adabound_follows_the_schedule_and_not_the_base_rate():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = build("adabound", [weight], lr=0.001, gamma=1e9)  # bounds closed: plain SGD
    optimizer.param_groups[0].update(initial_lr=0.004, lr=0.002)
    weight.grad = torch.ones(1)
    optimizer.step()
    assert weight.item() == pytest.approx(-0.1 * 0.5 * 0.1)  # final_lr, schedule, 1 - beta1


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        images = torch.randn(2, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
        model(images).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", NAMES)
def test_resume_from_saved_state(name, layout):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3)
    optimizer = build(name, model.parameters(), lr=0.01, weight_decay=0.01)
    optimizer.param_groups[0]["lr"] /= 2
    train(model, optimizer, [0, 1])
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(model).to(memory_format=layout)
    resumed = build(name, [{"params": twin.parameters()}], lr=0.005)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(model, optimizer, [2, 3])
    train(twin, resumed, [2, 3])
    tolerance = 0 if layout == torch.contiguous_format else 1e-6
    torch.testing.assert_close(twin.weight, model.weight, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_a_parameter_may_get_its_first_gradient_late(name):
    early, late = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = build(name, [early, late], lr=0.01)
    early.grad = torch.ones(2)
    optimizer.step()
    after_one_step = early.detach().clone()
    late.grad = torch.ones(2)
    optimizer.step()
    torch.testing.assert_close(late.detach(), after_one_step)


def test_any_torch_optimizer_by_name():
    assert OPTIMIZER_REGISTRY.get("rmsprop") is torch.optim.RMSprop
    for name in "Optimizer", "lr_scheduler":
        with pytest.raises(UserError, match="no optimizer named"):
            OPTIMIZER_REGISTRY.get(name)
