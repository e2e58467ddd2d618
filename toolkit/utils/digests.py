"""Short hashes of values and files, and a disk cache whose keys they are.

Stored runs and users' caches hold these digests, so the digest of a value must never change.
"""

import hashlib
import logging
import os
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from . import file_io
from .errors import RunError

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)


def raw_bytes(tensor: "Tensor") -> memoryview:
    import torch

    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest(*parts: object) -> str:
    """Hash tensors and other values, for example to name or validate a cache.

    Args:
        *parts: The values, in order. A tensor or a NumPy array is hashed by its dtype, shape and
            contents, whatever its device. `bytes` and a `memoryview` are hashed as they are.
            Anything else is hashed by its `repr`, which must be complete and the same in every
            process. Pass each tensor as a part of its own, since a list's `repr` abbreviates it.

    Returns:
        The first 32 hexadecimal digits of a SHA-256 hash.
    """
    # A value can only be a tensor or an array once its library has been imported.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    hasher = hashlib.sha256()
    for part in parts:
        if torch and isinstance(part, torch.Tensor):
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            part = raw_bytes(part)
        elif numpy and isinstance(part, numpy.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            part = part.tolist() if part.dtype.hasobject else part.tobytes()
        hasher.update(part if isinstance(part, bytes | memoryview) else ascii(part).encode())
    return hasher.hexdigest()[:32]


def file_digest(path: str | os.PathLike[str]) -> str:
    """Hash the contents of a file, without holding them in memory.

    Args:
        path: The file to read.

    Returns:
        The 64 hexadecimal digits of its SHA-256 hash, as `sha256sum` prints them.
    """
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(
    key: str, compute: Callable[[], dict[str, "Tensor"]], folder: Path | None = None
) -> dict[str, "Tensor"]:
    """Return the tensors that are cached under `key`, or else compute and cache them.

    Every rank must call this. If any rank lacks the file, all call `compute`, which may therefore
    communicate. A damaged file is replaced, and a folder that cannot be written is no error.

    Args:
        key: A `digest` of everything that the result depends on.
        compute: Returns tensors on the CPU by name, the same on every rank.
        folder: Where the file `KEY.npz` is kept. The default is `file_io.cache_dir()`.

    Returns:
        The result of `compute`, from this call or an earlier one.
    """
    import numpy as np
    import torch

    from . import comm

    path = (folder or file_io.cache_dir()) / f"{key}.npz"
    try:
        with np.load(path) as arrays:  # Reading an array verifies its checksum.
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        tensors = {}
    if all(comm.all_gather(bool(tensors))):
        logger.info("Read %s from the cache.", path)
        return tensors
    tensors = compute()
    if comm.get_local_rank() == 0:
        try:
            with file_io.atomic_write(path) as file:
                np.savez(file, allow_pickle=False, **{k: v.numpy() for k, v in tensors.items()})
            logger.info("Cached the result as %s.", path)
        except RunError as error:
            logger.warning("%s Going on without the cache.", error)
    return tensors
