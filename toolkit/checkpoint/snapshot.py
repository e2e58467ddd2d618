"""Turning live training state into plain data that training can no longer change."""

import collections
import copy
import io
from collections.abc import Callable
from typing import Any

import torch

from toolkit.utils import UserError

from .files import SHARD_MARKER
from .shards import is_sharded

_ATOMS = (type(None), bool, int, float, str, bytes)


def snapshot(state: Any, shards: list[torch.Tensor] | None = None, path: str = "") -> Any:
    """A copy of `state` on the CPU. Raises a UserError for anything that would not load again.

    A sharded tensor is gathered, which all ranks must do together. If `shards` is given, this
    rank's part is appended to it instead, and a marker takes the tensor's place.
    """
    copies: dict[Any, torch.Tensor] = {}  # so that tied weights stay one tensor

    def copy_tensor(tensor: Any) -> Any:
        if is_sharded(tensor):
            if shards is None:
                return tensor.detach().full_tensor().to("cpu", copy=True)
            shards.append(tensor.detach().to_local().to("cpu", copy=True))
            return {SHARD_MARKER: len(shards) - 1}
        if tensor.layout != torch.strided:
            return tensor.detach().to("cpu", copy=True)
        identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if identity not in copies:
            copies[identity] = tensor.detach().as_subclass(torch.Tensor).to("cpu", copy=True)
        return copies[identity]

    return _copy(state, copy_tensor, path)


def check_storable(state: Any) -> None:
    """Raise the UserError that `snapshot` would, without copying tensors."""
    _copy(state, lambda tensor: None, "")


def _copy(value: Any, copy_tensor: Callable[[Any], Any], path: str) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return copy_tensor(value)
    if kind in (dict, collections.OrderedDict):
        result = copy.copy(value)  # a module's state dict has attributes
        for key, item in value.items():
            _copy(key, copy_tensor, f"a key of {path}")
            result[key] = _copy(item, copy_tensor, f"{path}.{key}" if path else str(key))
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
