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
        batches: dict[object, list[Tensor]] = {}
        for weight in weights:
            # A batch saves a GPU many small kernels. A CPU or a shard gains nothing.
            is_alone = weight.is_cpu or hasattr(weight, "device_mesh")
            batches.setdefault(id(weight) if is_alone else weight.shape, []).append(weight)
        for batch in batches.values():
            self._update_batch(batch, group)

    def _direction(self, weight: Any, group: dict[str, Any]) -> Any:
        if weight.grad.is_sparse:
            raise UserError("muon takes no sparse gradient. Give that weight another optimizer.")
        gradient, state, momentum = weight.grad.flatten(1), self.state[weight], group["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        return gradient.lerp(average, momentum) if group["nesterov"] else average

    def _update_batch(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Update weights of one shape."""
        fast = self.precision == "auto" and has_fast_bfloat16(weights[0].device)
        dtype = torch.bfloat16 if fast or self.precision == "bfloat16" else torch.float32
        directions = [self._direction(weight, group) for weight in weights]
        if len(weights) == 1:
            updates = [_orthogonalized(directions[0].to(dtype, copy=True), group)]
        else:
            updates = list(_orthogonalized(torch.stack(directions).to(dtype), group))
        rows, columns = updates[0].shape
        rate = group["lr"] * _shape_factor(rows, columns, group["adjust_lr_fn"])
        for weight, update in zip(weights, updates, strict=True):
            if self.normalize_weights:
                weight.mul_(math.sqrt(len(weight)) / weight.norm().clamp(min=group["eps"]))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            if isinstance(rate, Tensor):  # As `alpha`, it would be read on the host.
                weight.addcmul_(update.reshape(weight.shape), rate, value=-1)
            else:
                weight.add_(update.reshape(weight.shape), alpha=-rate)


def _orthogonalized(matrix: Tensor, group: dict[str, Any]) -> Tensor:
    """Move the singular values of a matrix, or of a batch of them, towards 1 by Newton-Schulz.

    `matrix` is overwritten.
    """
    linear, cubic, quintic = group["ns_coefficients"]
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.mT if is_tall else matrix  # The wide form has the smaller Gram matrix.
    norm = wide.norm() if matrix.ndim == 2 else wide.norm(dim=(1, 2), keepdim=True)
    wide.div_(norm.clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = wide @ wide.mT
        higher_terms = add_product(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = add_product(wide, higher_terms, wide, beta=linear)
    return wide.mT if is_tall else wide


def _shape_factor(rows: int, columns: int, rule: str | None) -> float:
    if rule == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
