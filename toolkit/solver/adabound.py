"""AdaBound (Luo et al., 2019): Adam with bounds on the step size that converge to an SGD rate."""

import math
from typing import Any

from toolkit.config import NonNegative, Positive
from toolkit.utils import torch_compat

from .base import OPTIMIZER_REGISTRY, Group, GroupOptimizer, Params, buffers_of


@OPTIMIZER_REGISTRY.register("adabound")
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
        ValueError: if a beta is 1 or more.
    """

    decoupled_decay = False

    def __init__(
        self,
        params: Params,
        lr: NonNegative = 1e-3,
        weight_decay: NonNegative = 0.0,
        betas: tuple[NonNegative, NonNegative] = (0.9, 0.999),
        final_lr: NonNegative = 0.1,
        gamma: Positive = 1e-3,
        eps: NonNegative = 1e-8,
        amsbound: bool = False,
    ) -> None:
        if max(betas) >= 1:
            raise ValueError(f"betas must be from 0 to below 1, not {betas}")
        super().__init__(
            params,
            {
                "lr": lr,
                "weight_decay": weight_decay,
                "final_lr": final_lr,
                "eps": eps,
                "betas": betas,
                "gamma": gamma,
                "amsbound": amsbound,
            },
        )
        for group in self.param_groups:
            group.setdefault("initial_lr", group["lr"])

    def _update(self, weights: list[Any], group: Group) -> None:
        means = buffers_of(self, weights, "exp_avg")
        squares = buffers_of(self, weights, "exp_avg_sq")
        beta1, beta2 = group["betas"]
        decay = group["weight_decay"]
        grads: Any = [weight.grad for weight in weights]
        if decay and self.decoupled_decay:
            torch_compat.foreach_mul_(weights, 1 - decay)
        elif decay:
            grads = torch_compat.foreach_add(grads, weights, alpha=decay)

        torch_compat.foreach_lerp_(means, grads, 1 - beta1)
        torch_compat.foreach_mul_(squares, beta2)
        torch_compat.foreach_addcmul_(squares, grads, grads, 1 - beta2)
        if group["amsbound"]:
            largest = buffers_of(self, weights, "max_exp_avg_sq")
            torch_compat.foreach_maximum_(largest, squares)
            squares = largest

        # A weight may get its first gradient late, so each counts its own steps.
        steps = [self.state[weight].get("step", 0) + 1 for weight in weights]
        for weight, step in zip(weights, steps, strict=True):
            self.state[weight]["step"] = step
        rate = group["lr"]
        gamma = group["gamma"]
        initial = group.setdefault("initial_lr", rate)  # The group may have been added late.
        final = group["final_lr"] * rate / initial if initial else 0.0
        sizes = torch_compat.foreach_sqrt(squares)
        torch_compat.foreach_add_(sizes, group["eps"])
        torch_compat.foreach_reciprocal_(sizes)
        torch_compat.foreach_mul_(
            sizes, [rate * math.sqrt(1 - beta2**t) / (1 - beta1**t) for t in steps]
        )
        torch_compat.foreach_clamp_min_(sizes, [final * (1 - 1 / (gamma * t + 1)) for t in steps])
        torch_compat.foreach_clamp_max_(sizes, [final * (1 + 1 / (gamma * t)) for t in steps])
        torch_compat.foreach_addcmul_(weights, sizes, means, -1)


@OPTIMIZER_REGISTRY.register("adaboundw")
class AdaBoundW(AdaBound):
    """AdaBound with decoupled weight decay.

    Each step multiplies the weights by `1 - weight_decay`. Unlike AdamW's decay, this decay is not
    scaled by the learning rate or its schedule. The other arguments are those of `adabound`.
    """

    decoupled_decay = True
