"""torch's Muon (Jordan et al., 2024), for convolution filters as well as matrices."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from toolkit.utils import UserError


class Muon(Optimizer):
    """Applies `torch.optim.Muon` to each weight, flattened to a matrix with one row per output.

    `settings` are the keyword arguments of `torch.optim.Muon`.
    """

    def __init__(self, params: Any, **settings: Any) -> None:
        super().__init__(params, torch.optim.Muon([torch.zeros(1, 1)], **settings).defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if any(weight.grad.is_sparse for weight in weights):
                raise UserError(
                    "muon takes no sparse gradient. Give that weight another optimizer."
                )
            if weights:
                self._update(
                    weights, {name: group[name] for name in self.defaults if name in group}
                )
        return loss

    def _update(self, weights: list[Any], settings: dict[str, Any]) -> None:
        matrices = [weight.detach().flatten(1) for weight in weights]
        # torch's optimizer is built again at each step, because flattening a channels-last filter
        # gives a copy of the weight, not a view that could be kept.
        on_matrices = torch.optim.Muon(matrices, lr=settings["lr"])
        on_matrices.param_groups[0].update(settings)
        for weight, matrix in zip(weights, matrices, strict=True):
            matrix.grad, on_matrices.state[matrix] = weight.grad.flatten(1), self.state[weight]
        on_matrices.step()
        for weight, matrix in zip(weights, matrices, strict=True):
            if not weight.is_contiguous():
                weight.copy_(matrix.view(weight.shape))
