"""Helpers for tensors that FSDP has split into one shard for each rank."""

from typing import Any

import torch
from torch import Tensor

from .lazy import LazyTensor, read_all


def is_sharded(tensor: Tensor) -> bool:
    """Return whether `tensor` is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def is_cut_by_rows(tensor: Any) -> bool:
    """Return whether `tensor` is sharded by rows, like a parameter. Optimizer state may not be."""
    return is_sharded(tensor) and [each.is_shard(0) for each in tensor.placements] == [True]


def own_rows(tensor: Any) -> slice:
    """Return the range of rows that this rank holds of a row-sharded tensor. It may be empty."""
    mesh = tensor.device_mesh
    length = len(tensor)
    share = -(-length // mesh.size())
    start = min(share * mesh.get_local_rank(), length)
    return slice(start, min(start + share, length))


def shard_like(value: object, model: Any) -> Any:
    """Shard a checkpoint's `value` like the tensor `model`, if that is sharded and of equal shape.

    If `value` is lazy, only this rank's rows are read.
    """
    if not (is_sharded(model) and isinstance(value, Tensor) and value.shape == model.shape):
        return read_all(value)
    if is_sharded(value):
        return value
    from torch.distributed.tensor import DTensor

    rows = own_rows(model)
    part = value.read(rows) if isinstance(value, LazyTensor) else value[rows]
    part = part.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(
        part, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )


def local(tensor: Any) -> Tensor:
    """Return this rank's shard without copying it, or the tensor itself if it is not sharded."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor
