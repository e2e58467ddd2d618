"""Functions over nested batches and states: dicts, lists, tuples and dataclasses of tensors.

Importing the package must not import torch, so the functions that need torch import it themselves.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor

TARGET_KEYS = ("targets", "labels", "target", "label")
"""The keys under which a batch or a sample may hold its targets, in order of preference."""


def target_key(batch: Mapping[str, object]) -> str | None:
    """Return the key under which a batch or a sample holds its targets, or None."""
    return next((key for key in TARGET_KEYS if key in batch), None)


def map_tensors(function: Callable[["Tensor"], Any], tree: object) -> Any:
    """Return a copy of `tree` with `function` applied to each tensor. Other leaves are shared."""
    import torch

    return map_leaves(function, torch.is_tensor, tree)


def tensors_in(tree: object) -> list["Tensor"]:
    """Return the tensors of `tree`, in the order in which `map_tensors` visits them."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, tree)
    return tensors


def map_leaves(function: Callable[[Any], Any], is_leaf: Callable[[Any], bool], tree: object) -> Any:
    """Like `map_tensors`, for the outermost parts of `tree` that `is_leaf` accepts."""
    if is_leaf(tree):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(function, is_leaf, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(function, is_leaf, value)
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        instance = copy.copy(tree)
        for field in dataclasses.fields(tree):
            value = map_leaves(function, is_leaf, getattr(tree, field.name))
            object.__setattr__(instance, field.name, value)
        return instance
    return tree


def widened(tensor: "Tensor") -> "Tensor":
    """Return a tensor of 16-bit floats as float32, and any other as it is."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 2 else tensor


def to_device(batch: object, device: "torch.device") -> Any:
    """Return `batch` on `device`. The copy does not block if the tensors are in pinned memory.

    An object that has a `to` method, such as a PackedSequence, is moved with that method.
    """
    import torch

    if device == torch.device("cpu"):
        return batch

    def move(part: Any) -> Any:
        return part.to(device, non_blocking=True) if torch.is_tensor(part) else part.to(device)

    return map_leaves(move, lambda part: callable(getattr(part, "to", None)), batch)
