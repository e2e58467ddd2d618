"""AdaBound (Luo et al., 2019): Adam, with step sizes clamped ever closer to one SGD rate."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit.utils import torch_compat


class AdaBound(Optimizer):
    """Adam whose step sizes converge on `final_lr`. Weight decay is added to the gradient.

    The bounds follow the schedule, which is read as a group's `lr` over its `initial_lr`.

    Args:
        gamma: how fast the bounds close in.
        amsbound: scale by the largest second moment so far, as AMSGrad does.
    """

    decoupled_decay = False

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        amsbound: bool = False,
    ) -> None:
        amounts = {"lr": lr, "weight_decay": weight_decay, "final_lr": final_lr, "eps": eps}
        for name, value in amounts.items():
            if not value >= 0:
                raise ValueError(f"{name} must not be negative, not {value}")
        if not gamma > 0:
            raise ValueError(f"gamma must be positive, not {gamma}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be from 0 to below 1, not {betas}")
        super().__init__(params, {**amounts, "betas": betas, "gamma": gamma, "amsbound": amsbound})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group.setdefault("initial_lr", param_group["lr"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        states = [self._advance(weight, group["amsbound"]) for weight in weights]
        means, squares = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq"))
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        grads: Any = [weight.grad for weight in weights]
        if decay and self.decoupled_decay:
            torch_compat.foreach_mul_(weights, 1 - decay)
        elif decay:
            grads = torch_compat.foreach_add(grads, weights, alpha=decay)

        torch_compat.foreach_lerp_(means, grads, 1 - beta1)
        torch_compat.foreach_mul_(squares, beta2)
        torch_compat.foreach_addcmul_(squares, grads, grads, 1 - beta2)
        if group["amsbound"]:
            largest = [state["max_exp_avg_sq"] for state in states]
            torch_compat.foreach_maximum_(largest, squares)
            squares = largest

        rates, lows, highs = zip(*(_rates(group, state["step"]) for state in states), strict=True)
        sizes = torch_compat.foreach_sqrt(squares)
        torch_compat.foreach_add_(sizes, group["eps"])
        torch_compat.foreach_reciprocal_(sizes)
        torch_compat.foreach_mul_(sizes, rates)
        torch_compat.foreach_clamp_min_(sizes, lows)
        torch_compat.foreach_clamp_max_(sizes, highs)
        torch_compat.foreach_addcmul_(weights, sizes, means, -1)

    def _advance(self, weight: Tensor, amsbound: bool) -> dict[str, Any]:
        """The state of `weight`, with this step counted."""
        state = self.state[weight]
        if not state:
            moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * amsbound
            state.update({key: torch.zeros_like(weight) for key in moments}, step=0)
        state["step"] += 1
        return state


class AdaBoundW(AdaBound):
    """AdaBound with decoupled weight decay: each step shrinks the weights by `weight_decay`.

    Unlike AdamW's, this decay is not scaled by the learning rate or its schedule.
    """

    decoupled_decay = True


def _rates(group: dict[str, Any], step: int) -> tuple[float, float, float]:
    """Adam's bias-corrected rate at `step`, and the lower and upper bound on a step size."""
    (beta1, beta2), progress = group["betas"], group["gamma"] * step
    rate = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    final = group["final_lr"] * group["lr"] / group["initial_lr"] if group["initial_lr"] else 0.0
    return rate, final * (1 - 1 / (progress + 1)), final * (1 + 1 / progress)
