"""Sharpness-aware minimisation (Foret et al., 2021)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode, NonNegative, build_component

from .base import OPTIMIZER_REGISTRY, Combined, Params, needs_closure


@OPTIMIZER_REGISTRY.register("sam")
class Sam(Combined):
    """Sharpness-aware minimisation around another optimizer, at two passes per step.

    Each step moves the weights a distance `rho` along the gradient, computes the gradient again at
    that point, and lets `base` apply the second gradient to the original weights. `step` requires a
    closure, and the gradients at the current weights must have been computed before it is called.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: the weight decay, which is passed to `base`.
        rho: the distance, as a Euclidean norm over all trained weights together.
        base: the optimizer that updates the weights, as a name or `{NAME, ARGS}`. The default is
            `sgd`.
        module: the module that is trained, which is offered to `base`. The trainer supplies it.

    Raises:
        ValueError: if `base` itself needs a closure, or if `weight_decay` is set and `base` has no
            weight decay.
    """

    def __init__(
        self,
        params: Params,
        lr: float,
        weight_decay: float = 0.0,
        rho: NonNegative = 0.05,
        base: CfgNode | None = None,
        module: nn.Module | None = None,
    ) -> None:
        inner = build_component(
            OPTIMIZER_REGISTRY,
            base or "sgd",
            "SOLVER.OPTIMIZER.ARGS.base",
            params=params,
            lr=lr,
            weight_decay=weight_decay,
            module=module,
        )
        if needs_closure(inner) or (weight_decay and "weight_decay" not in inner.defaults):
            raise ValueError(
                "base must be an optimizer that takes weight_decay and needs no closure"
            )
        super().__init__([inner])
        self.rho = rho

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> Tensor:  # type: ignore[override]
        weights = [w for group in self.param_groups for w in group["params"] if w.grad is not None]
        scale = self.rho / (nn.utils.get_total_norm([weight.grad for weight in weights]) + 1e-12)
        originals = {weight: weight.clone() for weight in weights}
        for weight in weights:
            weight.add_(weight.grad * scale)
        with torch.enable_grad():
            loss = closure()
        for weight in weights:
            weight.copy_(originals[weight])
        super().step()
        return loss
