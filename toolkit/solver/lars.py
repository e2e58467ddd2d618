"""LARS: layer-wise adaptive rate scaling (You et al., 2017)."""

from typing import Any

import torch

from toolkit.config import NonNegative
from toolkit.utils import torch_compat

from .base import OPTIMIZER_REGISTRY, Group, GroupOptimizer, Params, buffers_of


@OPTIMIZER_REGISTRY.register("lars")
class Lars(GroupOptimizer):
    """Momentum SGD that scales each tensor's step by ‖w‖ / (‖g‖ + weight_decay·‖w‖ + eps).

    Here w is the tensor and g is its gradient. The learning rate is applied before the momentum.
    Every tensor is scaled in this way, including biases and the parameters of norm layers.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: this multiple of the weights is added to the gradient.
        momentum: the fraction of the previous update that is added to each update.
        trust: multiplies the ratio above. The paper uses 0.001. With the default of 1, good
            learning rates are near 0.01.
        threshold: a tensor whose norm is below this value takes a plain SGD step. Without this
            rule, a tensor that starts at zero would never move.
        eps: added to the denominator of the ratio, to avoid a division by zero.
    """

    def __init__(
        self,
        params: Params,
        lr: NonNegative,
        weight_decay: NonNegative = 0.0,
        momentum: NonNegative = 0.9,
        trust: NonNegative = 1.0,
        threshold: NonNegative = 0.01,
        eps: NonNegative = 1e-9,
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "weight_decay": weight_decay,
                "momentum": momentum,
                "trust": trust,
                "threshold": threshold,
                "eps": eps,
            },
        )

    def _update(self, weights: list[Any], group: Group) -> None:
        grads = [weight.grad for weight in weights]
        decay = group["weight_decay"]
        weight_norms = torch.stack(torch_compat.foreach_norm(weights))
        grad_norms = torch.stack(torch_compat.foreach_norm(grads))
        ratios = group["trust"] * weight_norms / (grad_norms + decay * weight_norms + group["eps"])
        rates = group["lr"] * torch.where(weight_norms < group["threshold"], 1.0, ratios)

        steps = torch_compat.foreach_add(grads, weights, alpha=decay)
        velocities = buffers_of(self, weights, "momentum_buffer")
        torch_compat.foreach_mul_(steps, rates.unbind())
        torch_compat.foreach_mul_(velocities, group["momentum"])
        torch_compat.foreach_add_(velocities, steps)
        torch_compat.foreach_sub_(weights, velocities)
