"""What the toolkit's own optimizers share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Params = Iterable[Tensor] | Iterable[dict[str, Any]]


class GroupOptimizer(Optimizer):
    """An optimizer that updates one group at a time, and has no negative settings."""

    def __init__(self, params: Params, **defaults: Any) -> None:
        for name, value in defaults.items():
            if isinstance(value, int | float) and not value >= 0:
                raise ValueError(f"{name} must not be negative, not {value}")
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the loss of `closure`, if any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                self._update(weights, group)
        return loss

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        raise NotImplementedError
