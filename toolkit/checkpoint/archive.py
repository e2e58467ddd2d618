"""One file of tensors, written atomically and verified when read.

The file is a plain `torch.save` archive. Because `torch.load` verifies nothing, its zip comment
holds a CRC-32 of all the bytes before it.
"""

import argparse
import math
import os
import re
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor
from torch.serialization import get_safe_globals, safe_globals

from toolkit.utils import UserError, file_io, logger, map_tensors, torch_compat

from .lazy import LazyTensor

END = b"end of the archive"

# The comment's length, which is 22 bytes, and its start. Eight hexadecimal digits follow.
_LABEL = b"\x16\x00toolkit-crc32:"
_BLOCK = 1 << 22


class DamagedCheckpointError(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged or is not a checkpoint: {reason}.")


@dataclass
class _SummingWriter:
    """Writes bytes and updates their CRC. It stores any error, because torch would garble it."""

    file: IO[bytes]
    after_write: Callable[[bytes], None]
    error: Exception | None = None
    crc = 0

    def write(self, data: bytes) -> int:
        if not self.error:
            try:
                self.file.write(data)
                self.crc = zlib.crc32(data, self.crc)
                self.after_write(data)
            except Exception as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def write_archive(
    path: Path, state: object, after_write: Callable[[bytes], None] = lambda data: None
) -> None:
    """Write `state` to `path`. If anything raises, `path` is left as it was.

    Args:
        path: the file to write.
        state: what to pass to `torch.save`.
        after_write: called with each block of bytes once it is written, and last with `END`.
    """
    with file_io.atomic_write(path) as file:
        writer: Any = _SummingWriter(file, after_write)
        torch.save(state, writer)
        if writer.error:
            raise writer.error
        after_write(END)
        file.seek(-2, os.SEEK_END)
        file.write(_LABEL + b"%08x" % writer.crc)


def checksum(path: Path, length: float = math.inf) -> int:
    """Return the CRC-32 of a file, or of its first `length` bytes."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(int(min(_BLOCK, length - file.tell()))):
            crc = zlib.crc32(block, crc)
    return crc


def load_archive(path: Path, lazily: bool = False, verify: bool = True) -> Any:
    """Load what `torch.save` wrote, on the CPU, without running any code from the file.

    Args:
        path: the file to read.
        lazily: return `LazyTensor`s, if the file's format allows that.
        verify: compare the checksum first, which reads the whole file one block at a time.
    """
    try:
        archive = _Archive(path)
        if verify:
            archive.verify()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if lazily:
        with suppress(Exception):  # If the file is damaged, the ordinary load says how.
            if not any(part.compress_type for part in ZipFile(archive.file).infolist()):
                return map_tensors(cache(archive.lazy), archive.load("meta"))
    state = archive.load("cpu")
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


class _Archive:
    """Keeps the file open, so that later reads cannot come from a newer file of the same name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.file = path.open("rb")
        weakref.finalize(self, self.file.close)

    def verify(self) -> None:
        path = self.path
        is_zip = self.file.read(2) == b"PK"
        length = self.file.seek(max(path.stat().st_size - len(_LABEL) - 8, 0))
        trailer = self.file.read()
        if trailer[2:-8] == _LABEL[2:]:
            # When the checksum was computed, the comment's length was still zero.
            if trailer[-8:] != b"%08x" % zlib.crc32(b"\0\0", checksum(path, length)):
                raise DamagedCheckpointError(path, "its checksum does not match")
        elif is_zip:  # The file was written by another program, or is truncated.
            try:
                bad = ZipFile(self.file).testzip()
            except Exception:  # zipfile reports damage as one of half a dozen types.
                raise DamagedCheckpointError(path, "it is cut short or garbled") from None
            if bad:
                raise DamagedCheckpointError(path, f"the checksum of its part {bad} is wrong")

    def load(self, device: str) -> object:
        self.file.seek(0)
        try:
            # `safe_globals` removes its list on exit, so leave out what the caller has allowed.
            with safe_globals([each for each in _PLAIN_VALUES if each not in get_safe_globals()]):
                return torch.load(self.file, device, weights_only=True)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, UnpicklingError) and re.search("GLOBAL|numpy.dtypes", str(error)):
                raise UserError(
                    f"{self.path} holds Python objects besides tensors, and loading those could "
                    "run code. If you trust it, load it yourself and save its state dict alone."
                ) from None
            raise DamagedCheckpointError(self.path, "torch cannot read it") from error

    def lazy(self, layout: Tensor) -> LazyTensor:
        """Return the tensor that `load` put on the meta device as `layout`. It must be dense."""
        offset = torch_compat.offset_in_file(layout)

        def read(rows: slice | None) -> Tensor:
            part = layout[rows or ...]
            if not part.numel():
                return torch.empty(part.shape, dtype=part.dtype)
            steps = zip(part.shape, part.stride(), strict=True)
            span = 1 + sum((size - 1) * stride for size, stride in steps)
            data = torch.empty(span * part.itemsize, dtype=torch.uint8)
            self.file.seek(offset + int(part.storage_offset()) * part.itemsize)
            if self.file.readinto(data.numpy().data) != len(data):
                raise DamagedCheckpointError(self.path, "it is cut short")
            return data.view(part.dtype).as_strided(part.shape, part.stride())

        return LazyTensor.like(layout, read)
