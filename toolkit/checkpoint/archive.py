"""One file of tensors, written atomically and verified when read.

The file is a plain `torch.save` archive. Because `torch.load` verifies nothing, its zip comment
holds a CRC-32 of all the bytes before it.
"""

import argparse
import functools
import logging
import os
import pickle
import weakref
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from toolkit.utils import UserError, torch_compat
from toolkit.utils.file_io import atomic_write
from toolkit.utils.tree import map_tensors

from .lazy import LazyTensor

logger = logging.getLogger(__name__)

_TAG = b"toolkit-crc32:"
_TRAILER_SIZE = 2 + len(_TAG) + 8  # the comment's length field, the tag, the CRC in hex
_BLOCK = 1 << 22


class DamagedCheckpointError(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged or is not a checkpoint: {reason}.")


class _SummingWriter:
    """Writes bytes and updates their CRC. It stores any error, because torch would garble it."""

    def __init__(self, file: IO[bytes], after_write: Callable[[bytes], None] | None) -> None:
        self.file, self.after_write = file, after_write
        self.crc = 0
        self.error: Exception | None = None

    def write(self, data: bytes) -> int:
        if self.error is None:
            try:
                self.file.write(data)
                self.crc = zlib.crc32(data, self.crc)
                if self.after_write:
                    self.after_write(data)
            except Exception as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def write_archive(
    path: Path,
    state: dict[str, Any],
    after_write: Callable[[bytes], None] | None = None,
    before_commit: Callable[[], None] | None = None,
) -> None:
    """Write `state` to `path`. If either callback raises, `path` is left as it was.

    Args:
        path: the file to write.
        state: what to pass to `torch.save`.
        after_write: called with each block of bytes, after that block is written.
        before_commit: called when everything is written, before the file replaces `path`.
    """
    with atomic_write(path) as file:
        writer: Any = _SummingWriter(file, after_write)
        torch.save(state, writer)
        if writer.error is not None:
            raise writer.error
        if before_commit:
            before_commit()
        file.seek(-2, os.SEEK_END)
        file.write((_TRAILER_SIZE - 2).to_bytes(2, "little") + _TAG + b"%08x" % writer.crc)


def checksum(path: Path, length: int | None = None) -> int:
    """The CRC-32 of a file, or of its first `length` bytes."""
    crc, remaining = 0, path.stat().st_size if length is None else length
    with path.open("rb") as file:
        while remaining > 0 and (block := file.read(min(_BLOCK, remaining))):
            crc, remaining = zlib.crc32(block, crc), remaining - len(block)
    return crc


def _verify(path: Path) -> None:
    length = path.stat().st_size - _TRAILER_SIZE
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(max(length, 0))
        trailer = file.read()
    if trailer[2:-8] == _TAG:
        if b"%08x" % zlib.crc32(b"\0\0", checksum(path, length)) != trailer[-8:]:
            raise DamagedCheckpointError(path, "its checksum does not match")
    elif is_archive:  # The file was written by another program, or is truncated.
        try:
            with zipfile.ZipFile(path) as archive:
                bad = archive.testzip()
        except Exception:  # zipfile reports damage as one of half a dozen types
            raise DamagedCheckpointError(path, "it is cut short or garbled") from None
        if bad is not None:
            raise DamagedCheckpointError(path, f"the checksum of its part {bad} does not match")


def load_archive(path: Path, lazily: bool = False, verify: bool = True) -> Any:
    """Load what `torch.save` wrote, on the CPU, without running any code from the file.

    Args:
        path: the file to read.
        lazily: return `LazyTensor`s, if the file's format allows that.
        verify: compare the checksum first, which reads the whole file one block at a time.
    """
    try:
        if verify:
            _verify(path)
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        if lazily:
            try:
                return _load_lazily(file, path)
            except Exception:  # If the file is damaged, the ordinary load reports how.
                file.seek(0)
        state = _load(file, path, "cpu")
    if lazily:
        logger.warning("%s cannot be read a tensor at a time, so all of it is in memory.", path)
    return state


def _number(dtype: np.dtype, data: bytes) -> Any:
    """Rebuild a NumPy scalar. NumPy's own function is unsafe, since it can also rebuild objects."""
    return np.frombuffer(data, dtype.str).item()


# These types only hold values, so they are safe to load. Other programs' checkpoints use them for
# command-line arguments, yacs configs, and learning rates that NumPy computed.
_PLAIN_VALUES: list[Any] = [
    argparse.Namespace,
    (OrderedDict, "yacs.config.CfgNode"),
    (_number, "numpy.core.multiarray.scalar"),
    (_number, "numpy._core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float64DType,
    np.dtypes.Float32DType,
    np.dtypes.Int64DType,
]


def _load(file: IO[bytes], path: Path, device: str) -> Any:
    try:
        # `safe_globals` removes its list on exit, so leave out what the caller has already allowed.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([v for v in _PLAIN_VALUES if v not in allowed]):
            return torch.load(file, map_location=device, weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        is_refusal = "GLOBAL" in str(error) or "numpy.dtypes" in str(error)
        if isinstance(error, pickle.UnpicklingError) and is_refusal:
            raise UserError(
                f"{path} holds Python objects besides tensors, and loading those could run code. "
                "If you trust it, load it yourself and save its state dict alone."
            ) from None
        raise DamagedCheckpointError(path, "torch cannot read it") from error


class _OpenArchive:
    """Keeps the file open, so that later reads cannot come from a newer file of the same name."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.path = path
        self.file = os.fdopen(os.dup(file.fileno()), "rb")
        weakref.finalize(self, self.file.close)

    def read(self, layout: torch.Tensor, offset: int, rows: slice | None) -> torch.Tensor:
        """Read the values of the meta tensor `layout`, whose storage begins at byte `offset`."""
        part = layout if rows is None else layout[rows]
        if not part.numel():
            return torch.empty(part.shape, dtype=part.dtype)
        span = 1 + sum((n - 1) * step for n, step in zip(part.shape, part.stride(), strict=True))
        data = torch.empty(span * part.element_size(), dtype=torch.uint8)
        self.file.seek(offset + int(part.storage_offset()) * part.element_size())
        if self.file.readinto(data.numpy().data) != len(data):
            raise DamagedCheckpointError(self.path, "it is cut short")
        return data.view(part.dtype).as_strided(part.shape, part.stride())


def _load_lazily(file: IO[bytes], path: Path) -> Any:
    with zipfile.ZipFile(file) as listing:
        if any(part.compress_type != zipfile.ZIP_STORED for part in listing.infolist()):
            raise ValueError("it is compressed")
    file.seek(0)
    layouts = _load(file, path, "meta")
    archive = _OpenArchive(file, path)
    made: dict[int, LazyTensor] = {}

    def lazy(layout: torch.Tensor) -> LazyTensor:
        if id(layout) not in made:
            offset = torch_compat.offset_in_file(layout)  # raises for a sparse tensor
            fetch = functools.partial(archive.read, layout.detach(), offset)
            made[id(layout)] = LazyTensor.like(layout, fetch)
        return made[id(layout)]

    return map_tensors(lazy, layouts)
