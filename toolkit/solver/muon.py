"""Muon (Jordan et al., 2024), for convolution filters as well as matrices."""

import math
from typing import Any, Literal

import torch
from torch import Tensor, nn

from toolkit.config import NonNegative, Share
from toolkit.utils import UserError
from toolkit.utils.device import has_fast_bfloat16

from .base import OPTIMIZER_REGISTRY, Combined, Group, GroupOptimizer, Params
from .optimizers import adam, as_groups

Precision = Literal["bfloat16", "float32", "auto"]


@OPTIMIZER_REGISTRY.register()
def muon(
    params: Params,
    lr: NonNegative,
    weight_decay: NonNegative = 0.0,
    momentum: Share = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    eps: float = 1e-7,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
    adamw_factor: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    normalize_weights: bool = False,
    precision: Precision = "bfloat16",
    module: nn.Module | None = None,
) -> Combined:
    """Muon for matrices and filters, and AdamW for vectors and embedding tables.

    Muon orthogonalises each matrix's update by a Newton-Schulz iteration. A convolution filter is
    treated as a matrix with one row per output channel. Sparse gradients are not supported.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: the decoupled weight decay of both optimizers.
        momentum: Muon's momentum.
        nesterov: whether Muon uses Nesterov momentum.
        ns_coefficients: the three coefficients of the Newton-Schulz polynomial.
        ns_steps: the number of Newton-Schulz iterations in each step.
        eps: the smallest norm by which Muon divides an update.
        adjust_lr_fn: how `torch.optim.Muon` adapts the rate to a matrix's shape. None means
            `original`.
        adamw_factor: AdamW's learning rate, as a multiple of `lr`.
        betas: AdamW's decay rates for the running means of the gradient and of its square.
        normalize_weights: before each update, rescale each of Muon's weights so that its rows have
            a mean square norm of 1. This suits layers that are followed by a norm.
        precision: the type in which the iteration runs. `bfloat16` is what `torch.optim.Muon` uses.
            `auto` is float32 on a device that would have to emulate bfloat16.
        module: the module that is trained, which is searched for embedding tables. The trainer
            supplies it. Without it, embedding tables are treated as matrices.

    Returns:
        One optimizer that steps both Muon and AdamW.

    Raises:
        ValueError: if `params` is empty, or torch refuses `betas` as out of range.
    """
    layers = [] if module is None else module.modules()
    tables = {each.weight for each in layers if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    matrices = []
    others = []
    for group in as_groups(params):
        chosen = [weight for weight in group["params"] if weight.ndim > 1 and weight not in tables]
        rest = [weight for weight in group["params"] if weight.ndim < 2 or weight in tables]
        if chosen:
            matrices.append(group | {"params": chosen})
        if rest:
            others.append(group | {"params": rest, "lr": group.get("lr", lr) * adamw_factor})
    defaults = {
        "lr": lr,
        "weight_decay": weight_decay,
        "momentum": momentum,
        "nesterov": nesterov,
        "ns_coefficients": ns_coefficients,
        "eps": eps,
        "ns_steps": ns_steps,
        "adjust_lr_fn": adjust_lr_fn,
    }
    parts: list[torch.optim.Optimizer] = []
    if matrices:
        parts.append(Muon(matrices, defaults, normalize_weights, precision))
    if others:
        parts.append(adam(torch.optim.AdamW, others, lr, weight_decay, betas))
    return Combined(parts)


class Muon(GroupOptimizer):
    """Muon for weights of any rank, each taken as a matrix with one row per output.

    `defaults` holds the keyword arguments of `torch.optim.Muon`, whose steps this class takes in
    bfloat16 and without `normalize_weights`. torch's class is not used because it accepts only
    matrices, and always iterates in bfloat16, which is some twenty times slower on a CPU that
    emulates that type.
    """

    def __init__(
        self, params: Params, defaults: Group, normalize_weights: bool, precision: Precision
    ) -> None:
        super().__init__(params, defaults)
        self.normalize_weights = normalize_weights
        self.precision = precision

    def _update(self, weights: list[Any], group: Group) -> None:
        batches: dict[object, dict[Tensor, Tensor]] = {}
        for weight in weights:
            if weight.grad.is_sparse:
                raise UserError(
                    "muon takes no sparse gradient. Give that weight another optimizer."
                )
            # A batch of one shape saves a GPU many small kernels. A CPU or a shard gains nothing.
            is_alone = weight.is_cpu or hasattr(weight, "device_mesh")
            batch = batches.setdefault(id(weight) if is_alone else weight.shape, {})
            batch[weight] = weight.grad.flatten(1)
        for batch in batches.values():
            self._update_batch(batch, group)

    def _update_batch(self, gradients: dict[Tensor, Tensor], group: Group) -> None:
        """Update weights of one shape, given their gradients as matrices."""
        directions = []
        momentum = group["momentum"]
        for weight, gradient in gradients.items():
            state = self.state[weight]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(gradient)
            average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
            directions.append(gradient.lerp(average, momentum) if group["nesterov"] else average)
        is_fast = self.precision == "auto" and has_fast_bfloat16(gradient.device)
        dtype = torch.bfloat16 if is_fast or self.precision == "bfloat16" else torch.float32
        if len(directions) == 1:
            updates = [_orthogonalized(directions[0].to(dtype, copy=True), group)]
        else:
            updates = list(_orthogonalized(torch.stack(directions).to(dtype), group))
        rows, columns = gradient.shape
        if group["adjust_lr_fn"] == "match_rms_adamw":
            rate = group["lr"] * (0.2 * math.sqrt(max(rows, columns)))
        else:
            rate = group["lr"] * math.sqrt(max(1, rows / columns))
        for weight, update in zip(gradients, updates, strict=True):
            if self.normalize_weights:
                weight.mul_(math.sqrt(rows) / weight.norm().clamp(min=group["eps"]))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            if isinstance(rate, Tensor):  # As `alpha`, it would be read on the host.
                weight.addcmul_(update.reshape_as(weight), rate, value=-1)
            else:
                weight.add_(update.reshape_as(weight), alpha=-rate)


def _orthogonalized(matrix: Tensor, group: Group) -> Tensor:
    """Move the singular values of a matrix, or of a batch of them, towards 1 by Newton-Schulz.

    `matrix` is overwritten.
    """
    if matrix.shape[-2] > matrix.shape[-1]:  # The wide form has the smaller Gram matrix.
        return _orthogonalized(matrix.mT, group).mT
    linear, cubic, quintic = group["ns_coefficients"]
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    matrix.div_(matrix.norm(dim=(-2, -1), keepdim=True).clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = matrix @ matrix.mT
        higher_terms = add_product(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = add_product(matrix, higher_terms, matrix, beta=linear)
    return matrix
