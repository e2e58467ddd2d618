"""The optimizers that a config can name."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.config import CfgNode, build_component
from toolkit.solver.adabound import AdaBound, AdaBoundW
from toolkit.solver.combined import Combined, needs_closure
from toolkit.solver.lars import Lars
from toolkit.solver.muon import Muon
from toolkit.solver.sam import Sam
from toolkit.utils import Registry
from toolkit.utils.device import has_fused_optimizers

Params = Iterable[Tensor] | Iterable[dict[str, Any]]
#: Which of torch's kernels takes the step. They agree up to rounding, not bit for bit.
Implementation = Literal["auto", "fused", "foreach", "loop"]


def _from_torch(name: str) -> type[Optimizer] | None:
    for spelling, found in vars(torch.optim).items():
        is_optimizer = isinstance(found, type) and Optimizer in found.__mro__[1:]
        if is_optimizer and spelling.lower() == name.lower():
            return found
    return None


#: Entries return a `torch.optim.Optimizer`. They are given `params`, `lr` and `weight_decay` if
#: their signature names them. Every class of `torch.optim` is found by its name too.
OPTIMIZER_REGISTRY = Registry("optimizer", _from_torch, others="any class of torch.optim")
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
    """SGD, with Nesterov momentum by default."""
    groups = _as_groups(params)
    if implementation == "auto":
        # On a GPU the fused kernel launches less, and skips a float16 overflow without waiting for
        # the device. On a CPU it gains nothing.
        fits = not dampening and all(_can_fuse(w) and not w.is_cpu for w in _weights(groups))
        implementation = "fused" if fits else "foreach"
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
    """Let the fused kernel serve any model.

    It needs a momentum for all parameters or for none, and leaves a new one unwritten if the step
    overflows. Without dampening, a momentum of zeros is the same as none. It also takes no sparse
    gradient, so such a group goes to the foreach kernel, unless that would break loss scaling.
    """
    for group in optimizer.param_groups:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        sparse = [weight for weight in weights if weight.grad.is_sparse]
        if sparse and not hasattr(optimizer, "found_inf"):
            group.update(fused=False, foreach=True)
            continue
        for weight in sparse:
            weight.grad = weight.grad.to_dense()
        for weight in weights if group["momentum"] else ():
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
    """Adam. Its weight decay is added to the gradient."""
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
    """Adam, scaled by the largest second moment so far."""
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
    """Adam with decoupled weight decay: each step shrinks the weights by `lr * weight_decay`."""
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
    module: Any = None,
    cfg: Any = None,
) -> Optimizer:
    """torch's Muon for matrices and filters, and AdamW for vectors and embedding tables.

    AdamW has `betas`, and `adamw_factor` times the rate. The other arguments are torch's Muon's.
    """
    modules = module.modules() if module is not None and (cfg is None or cfg.RULES > 1) else ()
    tables = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    matrices, others = [], []
    for group in _as_groups(params):
        chosen = {weight for weight in group["params"] if weight.ndim > 1 and weight not in tables}
        if chosen:
            matrices.append({**group, "params": [w for w in group["params"] if w in chosen]})
        if rest := [weight for weight in group["params"] if weight not in chosen]:
            others.append({**group, "params": rest, "lr": group.get("lr", lr) * adamw_factor})
    settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
    iteration = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "eps": eps}
    parts: list[Optimizer] = []
    parts += (
        [Muon(matrices, **settings, **iteration, adjust_lr_fn=adjust_lr_fn)] if matrices else []
    )
    parts += [adamw(others, lr, weight_decay, betas)] if others else []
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
    """Sharpness-aware minimisation around `base`, by default sgd. It takes two passes a step."""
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
    """Parameter groups that can be read twice, although generators may have been given."""
    entries: list[Any] = list(params)
    if not entries:
        raise ValueError("there are no parameters to train")
    if not isinstance(entries[0], dict):
        return [{"params": entries}]
    return [{**group, "params": _listed(group["params"])} for group in entries]


def _listed(params: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [params] if isinstance(params, Tensor) else list(params)


def _weights(groups: list[dict[str, Any]]) -> list[Tensor]:
    """An entry may also be a pair of a name and a weight."""
    entries = (entry for group in groups for entry in group["params"])
    return [entry[1] if isinstance(entry, tuple) else entry for entry in entries]


def _can_fuse(weight: Tensor) -> bool:
    return weight.is_floating_point() and has_fused_optimizers(weight.device)


def match_memory_layout(optimizer: Optimizer) -> None:
    """Lay out loaded state like its parameter, which may have become channels-last or ceased to.

    Fused kernels walk both in memory order, and on a CPU they do not check that it is the same.
    """
    for weight, state in optimizer.state.items():
        for key, value in state.items():
            per_element = isinstance(value, Tensor) and value.shape == weight.shape
            if per_element and value.stride() != weight.stride():
                state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
