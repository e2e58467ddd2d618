"""`MODEL.CHECKPOINT_ACTIVATIONS`: computing activations again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.modeling.selection import select_modules
from toolkit.utils import torch_compat


def recompute_activations(model: nn.Module, patterns: Sequence[str]) -> None:
    for module in select_modules(model, patterns, "MODEL.CHECKPOINT_ACTIVATIONS"):
        module.forward = functools.partial(_forward_recomputed, module, module.forward)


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
