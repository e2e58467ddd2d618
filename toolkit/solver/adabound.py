"""AdaBound (Luo et al., 2019): Adam with bounds on the step size that converge to an SGD rate."""

import math
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import torch_compat

from .base import GroupOptimizer, Params


class AdaBound(GroupOptimizer):
    """Adam with step sizes that converge to `final_lr`, so that training ends like SGD.

    Each element's step size is clamped between a lower and an upper bound. The bounds follow the
    learning-rate schedule: they are multiplied by the group's `lr` divided by its `initial_lr`.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: this multiple of the weights is added to the gradient.
        betas: the decay rates of the running means of the gradient and of its square.
        final_lr: the step size to which both bounds converge.
        gamma: how fast the bounds converge. After `1 / gamma` steps they are half and twice
            `final_lr`.
        eps: added to the denominator of the update, to avoid a division by zero.
        amsbound: scale by the largest second moment so far, as AMSGrad does.

    Raises:
        ValueError: if a number is negative, `gamma` is 0, or a beta is 1 or more.
    """

    decoupled_decay = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        amsbound: bool = False,
    ) -> None:
        if not gamma > 0:
            raise ValueError(f"gamma must be positive, not {gamma}")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be from 0 to below 1, not {betas}")
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            final_lr=final_lr,
            eps=eps,
            betas=betas,
            gamma=gamma,
            amsbound=amsbound,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group.setdefault("initial_lr", param_group["lr"])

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
        """Count one more step for `weight` and return its state, which the first call creates."""
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight))
            state["exp_avg_sq"] = torch.zeros_like(weight)
            if amsbound:
                state["max_exp_avg_sq"] = torch.zeros_like(weight)
        state["step"] += 1
        return state


class AdaBoundW(AdaBound):
    """AdaBound with decoupled weight decay.

    Each step multiplies the weights by `1 - weight_decay`. Unlike AdamW's decay, this decay is not
    scaled by the learning rate or its schedule. The other arguments are those of `adabound`.
    """

    decoupled_decay = True


def _rates(group: dict[str, Any], step: int) -> tuple[float, float, float]:
    """Adam's bias-corrected rate at `step`, and the lower and upper bound on a step size."""
    (beta1, beta2), progress = group["betas"], group["gamma"] * step
    rate = group["lr"] * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    final = group["final_lr"] * group["lr"] / group["initial_lr"] if group["initial_lr"] else 0.0
    return rate, final * (1 - 1 / (progress + 1)), final * (1 + 1 / progress)
