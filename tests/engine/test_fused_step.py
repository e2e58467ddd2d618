"""Calling Adam's fused kernel directly gives the bits of torch's own step."""

import copy

import pytest
import torch

from toolkit.utils.torch_compat import step_on_cpu


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.7)}])
def test_the_kernel_alone_takes_the_same_steps(kind, options):
    weights = [torch.randn(5, dtype=dtype) for dtype in (torch.float32, torch.float64, torch.half)]
    states = []
    for step in lambda optimizer: optimizer.step(), step_on_cpu:
        torch.manual_seed(0)
        own = [each.requires_grad_() for each in copy.deepcopy(weights)]
        groups = [{"params": own[:2]}, {"params": own[2:], "lr": torch.tensor(0.5)}]
        optimizer = kind(groups, weight_decay=0.1, fused=True, **options)
        for unused in 2, 0, 1, 2:
            for index, weight in enumerate(own):
                weight.grad = None if index == unused else torch.randn_like(weight)
            step(optimizer)
        states.append([own, optimizer.state_dict()["state"]])
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_optimizers_hooks_and_scheduler_see_the_step():
    calls = []
    hooked, scheduled = (torch.optim.AdamW([torch.ones(1)], fused=True) for _ in range(2))
    hooked.register_step_post_hook(lambda *_: calls.append("hook"))
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    step_on_cpu(hooked)
    step_on_cpu(scheduled)
    assert calls == ["hook"] and scheduled._opt_called
