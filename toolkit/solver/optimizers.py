"""torch's SGD and Adam, with the fastest kernel that suits the weights."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor, optim

from toolkit.utils.device import has_fused_optimizers

from .base import OPTIMIZER_REGISTRY, Group, Params, buffers_of

#: Which of torch's kernels takes the step. Their results agree up to rounding, not bit for bit.
Implementation = Literal["auto", "fused", "foreach", "loop"]

_KERNELS: dict[str, Group] = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "loop": {"foreach": False},
}


@OPTIMIZER_REGISTRY.register()
def sgd(
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    momentum: float = 0.9,
    nesterov: bool = True,
    dampening: float = 0.0,
    implementation: Implementation = "auto",
) -> optim.SGD:
    """Stochastic gradient descent, with Nesterov momentum by default.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: this multiple of the weights is added to the gradient.
        momentum: the decay rate of the running sum of gradients. 0 turns momentum off.
        nesterov: use Nesterov momentum. This is ignored when `momentum` is 0.
        dampening: each gradient is multiplied by `1 - dampening` before it joins the running sum.
            torch allows this only with `nesterov` off.
        implementation: which of torch's kernels takes the step: `fused`, `foreach` or `loop`.
            `auto` chooses `fused` on a GPU if every parameter supports it and `dampening` is 0, and
            `foreach` otherwise.

    Returns:
        A `torch.optim.SGD`.

    Raises:
        ValueError: if `params` is empty, or torch refuses a setting as out of range.
    """
    groups = as_groups(params)
    weights = [weight for group in groups for weight in group["params"]]
    # torch can take a fused step of Adam on FSDP's shards, but not one of SGD.
    sharded = any(hasattr(weight, "device_mesh") for weight in weights)
    if sharded and implementation == "fused":
        raise ValueError("the fused implementation does not work with DISTRIBUTED.FSDP")
    if implementation == "auto":
        # On a GPU the fused step launches fewer kernels, and can skip a step that overflowed in
        # float16 without waiting for the device. On a CPU it is no faster.
        gains = all(_can_fuse(weight) and not weight.is_cpu for weight in weights)
        implementation = "fused" if gains and not (dampening or sharded) else "foreach"
    nesterov = nesterov and momentum > 0
    optimizer = optim.SGD(
        groups, lr, momentum, dampening, weight_decay, nesterov, **_KERNELS[implementation]
    )
    optimizer.register_load_state_dict_post_hook(match_memory_layout)
    if implementation == "fused" and not dampening:
        optimizer.register_step_pre_hook(_prepare_fused_sgd)
    return optimizer


def _prepare_fused_sgd(optimizer: optim.Optimizer, *_: object) -> None:
    """Work around the limits of the fused SGD kernel, before each step.

    The kernel needs a momentum buffer for all parameters or for none, and leaves a new buffer
    uninitialised if the step overflows. Missing buffers are therefore created as zeros, which
    without dampening gives the same result as having none.

    The kernel also refuses sparse gradients, so a group that has one switches to the foreach
    kernel. Switching would break loss scaling, so with loss scaling the gradients are made dense.
    """
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        sparse = [weight for weight in weights if weight.grad.is_sparse]
        if sparse and not hasattr(optimizer, "found_inf"):
            group.update(fused=False, foreach=True)
            continue
        for weight in sparse:
            weight.grad = weight.grad.to_dense()
        if group["momentum"]:
            buffers_of(optimizer, weights, "momentum_buffer")


def adam(
    kind: type[optim.Adam],
    /,
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    amsgrad: bool = False,
    implementation: Implementation = "auto",
) -> optim.Adam:
    """Adam, as `adam`, as `adamw` with decoupled weight decay, or as `amsgrad`.

    Args:
        kind: torch's class, which the name selects.
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: this multiple of the weights is added to the gradient. In `adamw`, each step
            multiplies the weights by `1 - lr * weight_decay` instead.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator of the update, to avoid a division by zero.
        amsgrad: scale by the largest second moment so far, instead of the current one.
        implementation: which of torch's kernels takes the step: `fused`, `foreach` or `loop`.
            `auto` chooses `fused` if every parameter supports it, and `foreach` otherwise.

    Returns:
        A `torch.optim.Adam` or `AdamW`.

    Raises:
        ValueError: if `params` is empty, or torch refuses a setting as out of range.
    """
    groups = as_groups(params)
    if implementation == "auto":
        can_fuse = all(_can_fuse(weight) for group in groups for weight in group["params"])
        implementation = "fused" if can_fuse else "foreach"
    optimizer = kind(groups, lr, betas, eps, weight_decay, amsgrad, **_KERNELS[implementation])
    optimizer.register_load_state_dict_post_hook(match_memory_layout)
    return optimizer


OPTIMIZER_REGISTRY.register(partial(adam, optim.Adam), name="adam")
OPTIMIZER_REGISTRY.register(partial(adam, optim.AdamW), name="adamw")
OPTIMIZER_REGISTRY.register(partial(adam, optim.Adam, amsgrad=True), name="amsgrad")


def as_groups(params: Params) -> list[Group]:
    """Return `params` as groups that hold lists, because a generator could be read only once."""
    return optim.Optimizer(params, {}).param_groups


def _can_fuse(weight: Tensor) -> bool:
    return weight.is_floating_point() and has_fused_optimizers(weight.device)


def match_memory_layout(optimizer: optim.Optimizer) -> None:
    """Give each loaded state tensor the memory layout of its parameter.

    A parameter may have changed to or from channels-last since the state was saved. Fused kernels
    read a parameter and its state in memory order, and on a CPU they do not check that the two
    layouts agree.
    """
    for weight, state in optimizer.state.items():
        for key, value in state.items():
            per_element = isinstance(value, Tensor) and value.shape == weight.shape
            if per_element and value.stride() != weight.stride():
                state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
