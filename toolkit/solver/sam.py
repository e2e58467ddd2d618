"""Sharpness-aware minimisation (Foret et al., 2021)."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .combined import Combined


class Sam(Combined):
    """Steps `base` with the gradient taken a distance `rho` uphill from the current weights.

    The gradients at the current weights must already have been computed when `step` is called.
    """

    def __init__(self, base: Optimizer, rho: float) -> None:
        if not rho >= 0:
            raise ValueError(f"rho must not be negative, not {rho}")
        super().__init__([base])
        self.rho = rho

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        weights = [w for group in self.param_groups for w in group["params"] if w.grad is not None]
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in weights])
        originals, scale = [weight.clone() for weight in weights], self.rho / (norm + 1e-12)
        for weight in weights:
            weight.add_(weight.grad * scale)
        with torch.enable_grad():
            loss = closure()
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
        super().step()
        return loss
