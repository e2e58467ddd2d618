"""Short hashes of values and files, and a disk cache whose keys they are.

Stored runs and users' caches hold these digests, so the digest of a value must never change.
"""

import dataclasses
import hashlib
import pickle
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import file_io
from .aliases import StrPath
from .errors import RunError
from .log import logger

if TYPE_CHECKING:
    from torch import Tensor


_PROBE = "cache_probe"
_PROBE_TOLERANCE = 0.02  # This is loose enough for bfloat16 on another device.


def raw_bytes(tensor: "Tensor") -> memoryview:
    import torch

    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def digest(*parts: object) -> str:
    """Hash tensors and other values, for example to name or validate a cache.

    Args:
        *parts: The values, in order, which may be nested in lists, tuples, dicts and dataclasses. A
            tensor or a NumPy array is hashed by its dtype, shape and contents, whatever its device,
            and an object with a method `tobytes`, such as an image, by those bytes. Anything else
            that is not a number, a text or a path is pickled.

    Returns:
        The first 32 hexadecimal digits of a SHA-256 hash.
    """
    hasher = hashlib.sha256()
    for part in parts:
        for content in _contents(part):
            hasher.update(content.encode() if isinstance(content, str) else content)
    return hasher.hexdigest()[:32]


def _contents(value: object) -> list[str | bytes | memoryview]:
    # A value can only be a tensor or an array once its library has been imported.
    torch = sys.modules.get("torch")
    numpy = sys.modules.get("numpy")
    if isinstance(value, bytes | memoryview):
        return [value]
    if torch and isinstance(value, torch.Tensor):
        return [f"{value.dtype}{tuple(value.shape)}", raw_bytes(value.to_dense())]
    if numpy and isinstance(value, numpy.ndarray):
        content = digest(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return [f"{value.dtype}{value.shape}", content]
    if _is_plain(value):
        return [ascii(value)]
    entries = _entries(value)
    if entries:
        return list(map(digest, entries))
    return [value.tobytes() if hasattr(value, "tobytes") else pickle.dumps(value)]


def _entries(value: object) -> Sequence[object] | None:
    """Return what a container holds, or None if `value` is not a container."""
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return list(value.items())
    return value if isinstance(value, list | tuple) else None


def _is_plain(value: object) -> bool:
    """Whether the `repr` of `value` is complete, and the same in every process."""
    if isinstance(value, str | bytes | int | float | Path | None):
        return True
    entries = _entries(value)
    return entries is not None and all(map(_is_plain, entries))


def file_digest(path: StrPath) -> str:
    """Hash the contents of a file, without holding them in memory.

    Args:
        path: The file to read.

    Returns:
        The 64 hexadecimal digits of its SHA-256 hash, as `sha256sum` prints them.
    """
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(
    key: str,
    compute: Callable[[], dict[str, "Tensor"]],
    folder: Path | None = None,
    probe: "Tensor | None" = None,
) -> dict[str, "Tensor"]:
    """Return the tensors that are cached under `key`, or else compute and cache them.

    Every rank must call this. If any rank lacks the file, all call `compute`, which may therefore
    communicate. A damaged file is replaced, and a folder that cannot be written is no error.

    Args:
        key: A `digest` of everything that the result depends on.
        compute: Returns tensors on the CPU by name, the same on every rank.
        folder: Where the file `KEY.npz` is kept. The default is `file_io.cache_dir()`.
        probe: A network's output for a fixed input, because no key can cover the network's code.
            The file is used only if the probe that was stored in it is the same but for rounding.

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
    probe = torch.zeros(()) if probe is None else probe.float().cpu()
    stored = tensors.pop(_PROBE, None)
    is_current = (
        stored is not None
        and stored.shape == probe.shape
        and bool((stored - probe).norm() <= _PROBE_TOLERANCE * probe.norm())
    )
    if all(comm.all_gather(is_current)):
        logger.info("Read %s from the cache.", path)
        return tensors
    tensors = compute()
    if comm.get_local_rank() == 0:
        try:
            with file_io.atomic_write(path) as file:
                named: dict[str, Any] = tensors | {_PROBE: probe}
                np.savez(file, **named)
            logger.info("Cached the result as %s.", path)
        except RunError as error:
            logger.warning("%s Going on without the cache.", error)
    return tensors
