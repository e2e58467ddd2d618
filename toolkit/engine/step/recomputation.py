"""`MODEL.CHECKPOINT_ACTIVATIONS`: saving memory by recomputing activations in the backward pass."""

import copy
import enum
import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.modeling.modes import scratch_buffers
from toolkit.modeling.selection import select_modules


def recompute_activations(model: nn.Module, patterns: Sequence[str]) -> None:
    for module in select_modules(model, patterns, "MODEL.CHECKPOINT_ACTIVATIONS"):
        module.forward = functools.partial(_forward_recomputed, module, module.forward)


def _forward_recomputed(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    if torch.compiler.is_compiling():
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
    # The first pass may modify an argument, such as a language model's cache of keys and values, so
    # the second pass gets a copy that was made beforehand.
    before, passes = _structural_copy((args, kwargs)), itertools.count()

    def run(*tensors_and_others: Any) -> Any:
        if next(passes) == 0:
            return forward(*tensors_and_others, **kwargs)
        earlier_args, earlier_kwargs = _structural_copy(before)
        pairs = zip(tensors_and_others, earlier_args, strict=True)
        with scratch_buffers(module):
            return forward(*(a if torch.is_tensor(a) else b for a, b in pairs), **earlier_kwargs)

    return checkpoint(run, *args, use_reentrant=False)


def _structural_copy(value: Any, depth: int = 6) -> Any:
    """Copy the lists, dicts and plain objects in `value`, but share its tensors and modules."""
    if (
        not depth
        or isinstance(value, torch.Tensor | enum.Enum | types.ModuleType)
        or callable(value)
    ):
        return value
    if type(value) in (list, tuple):
        return type(value)(_structural_copy(item, depth - 1) for item in value)
    if type(value) is dict:
        return {key: _structural_copy(item, depth - 1) for key, item in value.items()}
    if not hasattr(value, "__dict__") or isinstance(value, Mapping):
        return value
    try:
        copied = copy.copy(value)
    except TypeError:  # An object that holds a file or a lock is not a cache.
        return value
    vars(copied).update({name: _structural_copy(v, depth - 1) for name, v in vars(value).items()})
    return copied
