"""Turning live training state into plain data that training can no longer change."""

import collections
import copy
import io
from collections.abc import Callable
from typing import Any

import torch

from toolkit.utils import UserError

from .shards import is_cut_by_rows, is_sharded, local

Replace = Callable[[Any, str], object]  # It is given a tensor and its dotted path.

_ATOMS = (type(None), bool, int, float, str, bytes)


def snapshot(state: object, on_sharded: Replace | None = None, copies_all: bool = True) -> Any:
    """Return a copy of `state` on the CPU. Raise UserError for a value that could not be loaded.

    Sharded tensors are gathered, which all ranks must do together. If `on_sharded` is given, it is
    called instead with each row-sharded tensor and its dotted path, and its result replaces the
    tensor. Without `copies_all`, tensors on the CPU are shared, so training must wait for the save.
    """
    copies: dict[object, object] = {}  # Tied weights stay one tensor.

    def copy_tensor(tensor: Any, path: str) -> object:
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            return tensor.to("cpu", copy=True)
        part = local(tensor)
        # Identify a tensor by its storage, not its address: all ranks must agree on which tensors
        # are tied, and an empty shard has no address.
        place = part.untyped_storage(), part.storage_offset(), is_sharded(tensor)
        identity = place, tensor.dtype, tensor.shape, tensor.stride()
        if identity in copies:
            return copies[identity]
        if on_sharded and is_cut_by_rows(tensor) and tensor.numel():
            return copies.setdefault(identity, on_sharded(tensor, path))
        whole = tensor.full_tensor() if is_sharded(tensor) else tensor.as_subclass(torch.Tensor)
        # torch.save would write all of a storage that the tensor is only a part of.
        is_part = whole.untyped_storage().nbytes() != whole.nbytes
        return copies.setdefault(identity, whole.to("cpu", copy=copies_all or is_part))

    return _copy(state, copy_tensor, "")


def check_storable(state: object) -> None:
    """Raise the UserError that `snapshot` would, without copying tensors."""
    _copy(state, lambda tensor, path: None, "")


def _copy(value: Any, copy_tensor: Replace, path: str) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if torch.is_tensor(value):
        return copy_tensor(value, path)
    if kind in (dict, collections.OrderedDict):
        result = copy.copy(value)  # Keep the attributes that a module's state dict has.
        for key, item in value.items():
            _copy(key, copy_tensor, f"a key of {path}")
            result[key] = _copy(item, copy_tensor, f"{path}.{key}".removeprefix("."))
        return result
    if kind in (list, tuple):
        return kind(_copy(item, copy_tensor, f"{path}[{i}]") for i, item in enumerate(value))
    try:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        raise UserError(
            f"The state {path} is a {kind.__module__}.{kind.__qualname__}, which a checkpoint "
            "could not load again. Keep state in tensors, plain numbers, strings, lists and dicts."
        ) from None
