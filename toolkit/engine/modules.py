"""Changes to a task's modules that keep their state dict: recomputation, SyncBN, compilation."""

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.config import CfgNode
from toolkit.tasks import Task
from toolkit.utils import UserError, comm, did_you_mean, torch_compat
from toolkit.utils import device as devices

from .compilation import compile_task


def select_modules(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Module]:
    """The outermost modules whose class name or dotted name matches a pattern."""
    modules = dict(model.named_modules())
    matching = set()
    for pattern in patterns:
        found = {
            name
            for name, module in modules.items()
            if _has_class(module, pattern) or fnmatch.fnmatchcase(name, pattern)
        }
        if not found:
            hint = did_you_mean(pattern, {type(module).__name__ for module in modules.values()})
            raise UserError(f"{key}: no module of the model matches {pattern!r}. {hint}".rstrip())
        matching |= found
    chosen: list[str] = []
    for name, module in modules.items():
        has_forward = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        inside = any(name.startswith(f"{outer}.") or not outer for outer in chosen)
        if name in matching and has_forward and not inside:
            chosen.append(name)
    if not chosen:
        raise UserError(
            f"{key} matches only lists of modules. Match their members: '{patterns[0]}.*'"
        )
    return [modules[name] for name in chosen]


def _has_class(module: nn.Module, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(kind.__name__, pattern) for kind in type(module).__mro__[:-2])


def prepare_modules(task: Task, cfg: CfgNode, device: torch.device) -> None:
    if cfg.DISTRIBUTED.SYNC_BN and comm.get_world_size() > 1:
        if not devices.can_sync_batch_norm(device):
            raise UserError("DISTRIBUTED.SYNC_BN needs GPUs. Turn it off for CPU processes.")
        nn.SyncBatchNorm.convert_sync_batchnorm(task)
    if patterns := cfg.MODEL.CHECKPOINT_ACTIVATIONS:
        for module in select_modules(task.model, patterns, "MODEL.CHECKPOINT_ACTIVATIONS"):
            module.forward = functools.partial(_forward_recomputed, module, module.forward)
    if cfg.MODEL.COMPILE:
        compile_task(task, device)


def _forward_recomputed(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _scratch_buffers(module)

    options: dict[str, Any] = {} if torch.compiler.is_compiling() else {"context_fn": contexts}
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, **options)


@contextlib.contextmanager
def _scratch_buffers(module: nn.Module) -> Iterator[None]:
    """Let the second forward pass update copies, or BatchNorm would count each batch twice."""
    tables = [torch_compat.buffer_table(child) for child in module.modules()]
    originals = [(table, dict(table)) for table in tables if table]
    for table, buffers in originals:
        table.update({k: v.clone() for k, v in buffers.items() if v is not None})
    try:
        yield
    finally:
        for table, buffers in originals:
            table.update(buffers)
