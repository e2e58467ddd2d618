"""Tensors that report the stand-in as their device, but use the memory of CPU tensors."""

import torch
from torch import Tensor

from toolkit.utils import torch_compat

DEVICE_TYPE = "standin"


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == DEVICE_TYPE


def as_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor that shares the memory of a tensor on the device."""
    alias = torch.empty(0, dtype=tensor.dtype)
    storage = getattr(tensor.untyped_storage(), "host_storage", None)
    if storage is None:
        return alias.new_empty(tensor.shape)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def as_device(source: Tensor) -> Tensor:
    """Return a tensor on the device that shares the memory of a CPU tensor."""
    return point_at(torch_compat.empty_backend_tensor(source.dtype), source)


def point_at(tensor: Tensor, source: Tensor) -> Tensor:
    """Give `tensor`, which is on the device, the memory and shape of the CPU tensor `source`."""
    held = source.untyped_storage()
    storage = tensor.untyped_storage()
    if getattr(storage, "host_storage", None) is not held or storage.nbytes() != held.nbytes():
        storage = torch_compat.alias_storage(held, torch.device(DEVICE_TYPE, 0))
        storage.host_storage = held  # this keeps the memory alive
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    geometry = source.storage_offset(), source.shape, source.stride()
    torch_compat.call_cpu_kernel(set_storage, tensor, storage, *geometry)
    return tensor
