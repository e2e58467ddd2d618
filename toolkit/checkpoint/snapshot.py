"""Turning live training state into plain data, and writing it without gathering all of it."""

import copy
import io
import mmap
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.utils import RunError, UserError, comm, map_tensors, tensors_in

from .archive import END, write_archive
from .shards import is_cut_by_rows, is_sharded, local

Replace = Callable[[Any, str], object]  # It is given a tensor and its dotted path.

_SPACING = 64  # This many bytes keep every type aligned.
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
    if kind in (dict, OrderedDict):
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
        buffer.seek(0)
        return torch.load(buffer, weights_only=True)
    except Exception:
        raise UserError(
            f"The state {path} is a {kind.__module__}.{kind.__qualname__}, which a checkpoint "
            "could not load again. Keep state in tensors, plain numbers, strings, lists and dicts."
        ) from None


def write_gathered(path: Path, state: object) -> None:
    """Write live state that may have sharded tensors. Every rank must call this; rank 0 writes.

    `torch.save` takes all tensors at once, but writes them one by one. So it is given placeholder
    tensors that overlap in one buffer. Each time a placeholder has been written, the next tensor is
    gathered into the buffer.
    """
    state = snapshot(state, lambda tensor, name: tensor)
    waiting: list[Any] = list(dict.fromkeys(filter(is_sharded, tensors_in(state))))
    size = max((tensor.nbytes for tensor in waiting), default=1) + _SPACING * len(waiting)
    window = mmap.mmap(-1, size)
    # Each placeholder starts at its own address, by which `after_write` recognises it.
    placeholders = {
        tensor: torch.frombuffer(
            window, dtype=tensor.dtype, count=tensor.numel(), offset=_SPACING * place
        ).view(tensor.shape)
        for place, tensor in enumerate(waiting)
    }
    # The address and size of the placeholder that holds values. The first is filled once the
    # archive's header, which precedes all tensors, has been written.
    filled: tuple[int, int] | None = None

    def after_write(data: bytes) -> None:
        nonlocal filled
        written = np.frombuffer(data, np.uint8).ctypes.data, len(data)
        if filled == written:
            filled = None
        if waiting and not filled:
            tensor = waiting.pop(0)
            whole = placeholders[tensor].copy_(tensor.full_tensor())
            filled = whole.data_ptr(), whole.nbytes
        if filled and data is END:
            raise RunError(
                f"Cannot write {path}: torch {torch.__version__} does not save tensors one by one "
                "and in order. Earlier files are intact."
            )

    try:
        if comm.is_main_process():
            write_archive(path, map_tensors(lambda t: placeholders.get(t, t), state), after_write)
    finally:
        # If the write failed, rank 0 must still join the gathers that the other ranks wait in.
        for tensor in waiting:
            tensor.full_tensor()
    comm.wait_for_all()  # Syncing a large file to disk may outlast the hang timeout.
