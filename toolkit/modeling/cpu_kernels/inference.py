"""The faster convolutions and matrix products, for evaluation and prediction."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.utils import torch_compat

from . import library, products, substitution
from .operators import Graph

_TOLERANCE = 1e-4

# Whether an operator agreed with torch's own, by its name and the widths of its arguments.
_verdicts: dict[tuple[object, ...], bool] = {}


def are_allowed(cfg: CfgNode) -> bool:
    """Whether the config lets other kernels replace torch's on a CPU."""
    return not cfg.MODEL.COMPILE if cfg.MODEL.CPU_KERNELS == "auto" else cfg.MODEL.CPU_KERNELS


def fast_inference(model: nn.Module, cfg: CfgNode) -> AbstractContextManager[None]:
    """Return a context in which suitable float32 calls without gradients get faster kernels.

    A process compares the first call of each width with torch's result, and leaves that width to
    torch if the two differ.
    """
    handlers = dict(products.HANDLERS) if products.can_profit(model) else {}
    if substitution.can_profit(model) and not library.obstacle():
        handlers["conv2d"] = partial(substitution.conv2d, Graph())
    if not (handlers and are_allowed(cfg) and next(model.parameters()).is_cpu):
        return nullcontext()
    checked = {name: partial(_checked, name, each) for name, each in handlers.items()}
    return torch_compat.intercepting(checked, often=True)


def _checked(
    name: str, handler: Callable[..., Tensor | None], x: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    if torch.is_grad_enabled() or not (products.is_plain(x) and products.may_replace()):
        return None
    result = handler(x, *args, **kwargs)
    if result is None:
        return None
    key = name, x.shape[1:2], args[0].shape[1], result.shape[1]
    if key not in _verdicts:
        plain = getattr(torch, name)(x, *args, **kwargs)
        if not plain.isfinite().all():  # Nothing can be learned from this call.
            return None
        _verdicts[key] = bool((result - plain).norm() <= _TOLERANCE * plain.norm())
    return result if _verdicts[key] else None
