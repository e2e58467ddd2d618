"""Short hashes of values, with which stored state can detect that its inputs have changed."""

import hashlib
from typing import Any

import torch


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest(*parts: Any) -> str:
    """Hash tensors and other values, for example to name or validate a cache.

    Args:
        *parts: the values, in order. A tensor is hashed by its dtype, shape and contents, whatever
            its device. A `memoryview` is hashed by its bytes. Anything else is hashed by its
            `repr`, which must therefore be the same in every process.

    Returns:
        The first 32 hexadecimal digits of a SHA-256 hash.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            part = raw_bytes(part)
        hasher.update(part if isinstance(part, memoryview) else ascii(part).encode())
    return hasher.hexdigest()[:32]
