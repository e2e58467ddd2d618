"""The optimizers that a config can name."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.config import CfgNode, build_component
from toolkit.solver.adabound import AdaBound, AdaBoundW
from toolkit.solver.base import Params
from toolkit.solver.combined import Combined, needs_closure
from toolkit.solver.lars import Lars
from toolkit.solver.muon import Muon, Precision
from toolkit.solver.sam import Sam
from toolkit.utils import Registry
from toolkit.utils.device import has_fused_optimizers

#: Which of torch's kernels takes the step. Their results agree up to rounding, not bit for bit.
Implementation = Literal["auto", "fused", "foreach", "loop"]


def _from_torch(name: str) -> type[Optimizer] | None:
    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    return {kind.__name__.lower(): kind for kind in kinds if kind is not Optimizer}.get(
        name.lower()
    )


OPTIMIZER_REGISTRY = Registry("optimizer", _from_torch, others="any class of torch.optim")
"""The optimizers that `SOLVER.OPTIMIZER` can name.

An entry is a class or function that returns a `torch.optim.Optimizer`. It receives `params`, `lr`,
`weight_decay`, `module` (the module to train) and `cfg` if its signature names them. Every
optimizer class of `torch.optim` is also found by its name, without being registered.
"""
OPTIMIZER_REGISTRY.register(Lars, name="lars")
OPTIMIZER_REGISTRY.register(AdaBound, name="adabound")
OPTIMIZER_REGISTRY.register(AdaBoundW, name="adaboundw")


@OPTIMIZER_REGISTRY.register()
def sgd(
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    momentum: float = 0.9,
    nesterov: bool = True,
    dampening: float = 0.0,
    implementation: Implementation = "auto",
) -> Optimizer:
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
    groups = _as_groups(params)
    # torch can take a fused step of Adam on FSDP's shards, but not one of SGD.
    sharded = any(hasattr(weight, "device_mesh") for weight in _weights(groups))
    if sharded and implementation == "fused":
        raise ValueError("the fused implementation does not work with DISTRIBUTED.FSDP")
    if implementation == "auto":
        # On a GPU the fused step launches fewer kernels, and can skip a step that overflowed in
        # float16 without waiting for the device. On a CPU it is no faster.
        fits = not dampening and all(_can_fuse(w) and not w.is_cpu for w in _weights(groups))
        implementation = "fused" if fits and not sharded else "foreach"
    optimizer = _build(
        torch.optim.SGD,
        groups,
        implementation,
        lr=lr,
        weight_decay=weight_decay,
        momentum=momentum,
        dampening=dampening,
        nesterov=nesterov and momentum > 0,
    )
    if implementation == "fused" and not dampening:
        optimizer.register_step_pre_hook(_prepare_fused_sgd)
    return optimizer


def _prepare_fused_sgd(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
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
        if not group["momentum"]:
            continue
        for weight in weights:
            if optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


@OPTIMIZER_REGISTRY.register()
def adam(
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    amsgrad: bool = False,
    implementation: Implementation = "auto",
) -> Optimizer:
    """Adam, with weight decay added to the gradient.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: this multiple of the weights is added to the gradient.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator of the update, to avoid a division by zero.
        amsgrad: scale by the largest second moment so far, instead of the current one.
        implementation: which of torch's kernels takes the step: `fused`, `foreach` or `loop`.
            `auto` chooses `fused` if every parameter supports it, and `foreach` otherwise.

    Returns:
        A `torch.optim.Adam`.

    Raises:
        ValueError: if `params` is empty, or torch refuses a setting as out of range.
    """
    settings = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "weight_decay": weight_decay}
    return _build(torch.optim.Adam, params, implementation, lr=lr, **settings)


@OPTIMIZER_REGISTRY.register()
def amsgrad(
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    implementation: Implementation = "auto",
) -> Optimizer:
    """Adam, scaled by the largest second moment so far.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: this multiple of the weights is added to the gradient.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator of the update, to avoid a division by zero.
        implementation: which of torch's kernels takes the step: `fused`, `foreach` or `loop`.
            `auto` chooses `fused` if every parameter supports it, and `foreach` otherwise.

    Returns:
        A `torch.optim.Adam` with `amsgrad` on.

    Raises:
        ValueError: if `params` is empty, or torch refuses a setting as out of range.
    """
    return adam(params, lr, weight_decay, betas, eps, True, implementation)


@OPTIMIZER_REGISTRY.register()
def adamw(
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    amsgrad: bool = False,
    implementation: Implementation = "auto",
) -> Optimizer:
    """Adam with decoupled weight decay.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: each step multiplies the weights by `1 - lr * weight_decay`.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator of the update, to avoid a division by zero.
        amsgrad: scale by the largest second moment so far, instead of the current one.
        implementation: which of torch's kernels takes the step: `fused`, `foreach` or `loop`.
            `auto` chooses `fused` if every parameter supports it, and `foreach` otherwise.

    Returns:
        A `torch.optim.AdamW`.

    Raises:
        ValueError: if `params` is empty, or torch refuses a setting as out of range.
    """
    settings = {"betas": betas, "eps": eps, "amsgrad": amsgrad, "weight_decay": weight_decay}
    return _build(torch.optim.AdamW, params, implementation, lr=lr, **settings)


@OPTIMIZER_REGISTRY.register()
def muon(
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    ns_steps: int = 5,
    eps: float = 1e-7,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
    adamw_factor: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    normalize_weights: bool = False,
    precision: Precision = "bfloat16",
    module: Any = None,
) -> Optimizer:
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
        ValueError: if `params` is empty, or torch refuses a setting as out of range.
    """
    modules = [] if module is None else module.modules()
    tables = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    matrices, others = [], []
    for group in _as_groups(params):
        chosen = {weight for weight in group["params"] if weight.ndim > 1 and weight not in tables}
        if chosen:
            matrices.append({**group, "params": [w for w in group["params"] if w in chosen]})
        rest = [weight for weight in group["params"] if weight not in chosen]
        if rest:
            others.append({**group, "params": rest, "lr": group.get("lr", lr) * adamw_factor})
    parts: list[Optimizer] = []
    if matrices:
        parts.append(
            Muon(
                matrices,
                normalize_weights,
                precision,
                lr=lr,
                weight_decay=weight_decay,
                momentum=momentum,
                nesterov=nesterov,
                ns_coefficients=ns_coefficients,
                ns_steps=ns_steps,
                eps=eps,
                adjust_lr_fn=adjust_lr_fn,
            )
        )
    if others:
        parts.append(adamw(others, lr, weight_decay, betas))
    return Combined(parts)


@OPTIMIZER_REGISTRY.register()
def sam(
    params: Params,
    lr: float,
    weight_decay: float = 0.0,
    rho: float = 0.05,
    base: CfgNode | None = None,
    module: Any = None,
) -> Optimizer:
    """Sharpness-aware minimisation around another optimizer, at two passes per step.

    Each step moves the weights a distance `rho` along the gradient, computes the gradient again at
    that point, and lets `base` apply the second gradient to the original weights.

    Args:
        params: the parameters to train, or torch parameter groups. The trainer supplies them.
        lr: the learning rate. The trainer supplies `SOLVER.BASE_LR` by default.
        weight_decay: the weight decay, which is passed to `base`.
        rho: the distance, as a Euclidean norm over all trained weights together.
        base: the optimizer that updates the weights, as a name or `{NAME, ARGS}`. The default is
            `sgd`.
        module: the module that is trained, which is offered to `base`. The trainer supplies it.

    Returns:
        An optimizer whose `step` requires a closure.

    Raises:
        ValueError: if `rho` is negative, if `base` itself needs a closure, or if `weight_decay` is
            set and `base` has no weight decay.
    """
    offered = {"params": params, "lr": lr, "weight_decay": weight_decay, "module": module}
    key = "SOLVER.OPTIMIZER.ARGS.base"
    inner = build_component(OPTIMIZER_REGISTRY, base or "sgd", key, **offered)
    if needs_closure(inner) or (weight_decay and "weight_decay" not in inner.defaults):
        raise ValueError("base must be an optimizer that takes weight_decay and needs no closure")
    return Sam(inner, rho)


def _build(kind: Any, params: Params, implementation: Implementation, **settings: Any) -> Optimizer:
    groups = _as_groups(params)
    if implementation == "auto":
        implementation = "fused" if all(map(_can_fuse, _weights(groups))) else "foreach"
    kernel = {"fused": True} if implementation == "fused" else {"foreach": implementation != "loop"}
    optimizer = kind(groups, **settings, **kernel)
    optimizer.register_load_state_dict_post_hook(match_memory_layout)
    return optimizer


def _as_groups(params: Params) -> list[dict[str, Any]]:
    """`params` as groups that hold lists, because a generator could be read only once."""
    return Optimizer(params, {}).param_groups


def _weights(groups: list[dict[str, Any]]) -> list[Tensor]:
    return [weight for group in groups for weight in group["params"]]


def _can_fuse(weight: Tensor) -> bool:
    return weight.is_floating_point() and has_fused_optimizers(weight.device)


def match_memory_layout(optimizer: Optimizer) -> None:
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
