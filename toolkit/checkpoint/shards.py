"""Tensors that FSDP has cut into a part for each rank."""

from typing import Any

import torch


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor, asked without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def shard_like(value: Any, model: torch.Tensor) -> Any:
    """A whole tensor from a checkpoint, cut as `model` is if it has that shape."""
    if not (is_sharded(model) and isinstance(value, torch.Tensor) and value.shape == model.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    like: Any = model
    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return part
