"""`MODEL.CHECKPOINT_ACTIVATIONS`: saving memory by recomputing activations in the backward pass."""

import copy
import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from toolkit.modeling.modes import scratch_buffers
from toolkit.modeling.selection import select_modules
from toolkit.utils import map_leaves


def recompute_activations(model: nn.Module, patterns: Sequence[str]) -> None:
    for module in select_modules(model, patterns, "MODEL.CHECKPOINT_ACTIVATIONS"):
        module.forward = partial(_forward_recomputed, module, module.forward)


def _forward_recomputed(
    module: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    if torch.compiler.is_compiling():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
    # The first pass may modify an argument, such as a language model's cache of keys and values, so
    # the second pass gets a copy that was made beforehand.
    before = _structural_copy((args, kwargs))
    passes = itertools.count()

    def run(*tensors_and_others: object) -> Any:
        if next(passes) == 0:
            return forward(*tensors_and_others, **kwargs)
        earlier_args, earlier_kwargs = _structural_copy(before)
        pairs = zip(tensors_and_others, earlier_args, strict=True)
        with scratch_buffers(module):
            return forward(*(a if torch.is_tensor(a) else b for a, b in pairs), **earlier_kwargs)

    return checkpoint(run, *args, use_reentrant=False)


def _structural_copy(tree: object, depth: int = 4) -> Any:
    """Copy the lists, dicts and plain objects in `tree`, but share its tensors and modules."""

    def copied(value: object) -> Any:
        is_shared = callable(value) or isinstance(value, Tensor | enum.Enum | Mapping)
        if is_shared or not depth or not hasattr(value, "__dict__"):
            return value
        try:
            duplicate = copy.copy(value)
        except TypeError:  # An object that holds a file or a lock is not a cache.
            return value
        vars(duplicate).update(_structural_copy(vars(value), depth - 1))
        return duplicate

    return map_leaves(copied, lambda value: type(value) not in (list, tuple, dict), tree)
