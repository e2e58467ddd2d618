"""Tensors that FSDP has cut into a part for each rank."""

from typing import Any

import torch

from .lazy import LazyTensor, read_all


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, asked without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def is_cut_by_rows(tensor: Any) -> bool:
    """Whether it is sharded as FSDP shards a parameter. An optimizer's statistics may not be."""
    return is_sharded(tensor) and [each.is_shard(0) for each in tensor.placements] == [True]


def own_rows(tensor: Any) -> slice:
    """The rows that this rank has of a tensor that is cut by rows. There may be none."""
    mesh, length = tensor.device_mesh, len(tensor)
    share = -(-length // mesh.size())
    start = min(share * mesh.get_local_rank(), length)
    return slice(start, min(start + share, length))


def shard_like(value: Any, model: torch.Tensor) -> Any:
    """A value from a checkpoint, cut as `model` is if it has that shape.

    Of a lazy tensor, only this rank's rows are read.
    """
    if not (is_sharded(model) and isinstance(value, torch.Tensor) and value.shape == model.shape):
        return read_all(value)
    if is_sharded(value):
        return value
    from torch.distributed.tensor import DTensor

    like: Any = model
    rows = own_rows(like)
    part = value.read(rows) if isinstance(value, LazyTensor) else value[rows]
    part = part.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part
