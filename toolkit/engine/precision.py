"""Conversions of a task that leave what it computes as it is: float32 weights, and synced norms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.utils import logger, map_tensors, torch_compat, widened

_PLAIN_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def widen_trained_weights(task: nn.Module, cfg: CfgNode, frozen_too: bool) -> None:
    """Convert trained 16-bit weights to float32, in which small updates do not round to nothing.

    Without autocast a model cannot mix types, so its frozen weights and its 16-bit inputs are
    converted too. `frozen_too` does the same under AMP, for a task that is then used without it.
    """
    trained = {parameter.dtype for parameter in task.parameters() if parameter.requires_grad}
    if not (trained & {torch.float16, torch.bfloat16} and cfg.SOLVER.FLOAT32_WEIGHTS):
        return
    logger.info("The model's 16-bit weights are trained in float32 (SOLVER.FLOAT32_WEIGHTS).")
    everything = frozen_too or not cfg.SOLVER.AMP.ENABLED
    for module in task.modules():
        own = list(module.parameters(recurse=False))
        if everything or any(parameter.requires_grad for parameter in own):
            for tensor in [*own, *module.buffers(recurse=False)]:
                tensor.data = widened(tensor.data)
    if everything:
        for child in task.children():
            child.register_forward_pre_hook(_widen_inputs, with_kwargs=True)


def _widen_inputs(module: nn.Module, args: object, kwargs: object) -> Any:
    return map_tensors(widened, (args, kwargs))


def sync_batch_norms(module: nn.Module) -> None:
    """Make every BatchNorm inside `module` use the statistics of all ranks.

    torch's own conversion replaces a subclass by a plain norm, and so drops whatever else it does,
    such as the activation of timm's `BatchNormAct2d`. Here a subclass stays, and only its call of
    `batch_norm` goes to a `SyncBatchNorm`.
    """
    for name, child in module.named_children():
        if type(child) in _PLAIN_NORMS:
            module.add_module(name, nn.SyncBatchNorm.convert_sync_batchnorm(child))
        elif isinstance(child, torch_compat.BatchNorm) and not isinstance(child, nn.SyncBatchNorm):
            vars(child)["forward"] = partial(_forward_synced, child.forward)
        sync_batch_norms(child)


def _forward_synced(forward: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    with torch_compat.intercepting({"batch_norm": _synced_norm}, often=True):
        return forward(*args, **kwargs)


def _synced_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    if not training:
        return None
    norm = nn.SyncBatchNorm(0, eps, momentum, affine=False, device="cpu")
    vars(norm).update(weight=weight, bias=bias, running_mean=mean, running_var=variance)
    return norm.forward(x)
