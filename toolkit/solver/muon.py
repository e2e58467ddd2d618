"""Muon (Jordan et al., 2024), for convolution filters as well as matrices."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from toolkit.utils import UserError
from toolkit.utils.device import has_fast_bfloat16

from .base import GroupOptimizer

Precision = Literal["bfloat16", "float32", "auto"]


class Muon(GroupOptimizer):
    """Muon for weights of any rank, each taken as a matrix with one row per output.

    With the defaults of `normalize_weights` and `precision`, it takes the same steps as
    `torch.optim.Muon`, and `settings` takes that class's keyword arguments. torch's class is not
    used because it accepts only matrices, and always iterates in bfloat16, which is some twenty
    times slower on a CPU that emulates that type.
    """

    def __init__(
        self,
        params: Any,
        normalize_weights: bool = False,
        precision: Precision = "bfloat16",
        **settings: Any,
    ) -> None:
        super().__init__(params, **torch.optim.Muon([torch.zeros(1, 1)], **settings).defaults)
        self.normalize_weights, self.precision = normalize_weights, precision

    def _update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            self._update_one(weight, group)

    def _update_one(self, weight: Any, group: dict[str, Any]) -> None:
        if weight.grad.is_sparse:
            raise UserError("muon takes no sparse gradient. Give that weight another optimizer.")
        gradient, state, momentum = weight.grad.flatten(1), self.state[weight], group["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = gradient.lerp(average, momentum) if group["nesterov"] else average
        fast = self.precision == "auto" and has_fast_bfloat16(weight.device)
        dtype = torch.bfloat16 if fast or self.precision == "bfloat16" else torch.float32
        update = _orthogonalized(direction.to(dtype, copy=True), group)
        if self.normalize_weights:
            weight.mul_(math.sqrt(len(weight)) / weight.norm().clamp(min=group["eps"]))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        rate = group["lr"] * _shape_factor(update.shape[0], update.shape[1], group["adjust_lr_fn"])
        weight.add_(update.reshape(weight.shape), alpha=-rate)


def _orthogonalized(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Move the singular values towards 1 by Newton-Schulz steps. `matrix` is overwritten."""
    linear, cubic, quintic = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix  # The wide form has the smaller Gram matrix.
    wide.div_(wide.norm().clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.T
        higher_terms = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.addmm(wide, higher_terms, wide, beta=linear)
    return wide.T if is_tall else wide


def _shape_factor(rows: int, columns: int, rule: str | None) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
