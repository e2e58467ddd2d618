"""Short names for values, by which a stored state notices that they have changed."""

import hashlib
from typing import Any

import torch


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest(*parts: Any) -> str:
    """32 hex digits for the type, shape and values of tensors, and the text of anything else."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            part = raw_bytes(part)
        hasher.update(part if isinstance(part, memoryview) else ascii(part).encode())
    return hasher.hexdigest()[:32]
