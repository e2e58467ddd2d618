"""One checkpoint file.

It is a plain `torch.save` archive whose zip comment holds a CRC-32 of all that precedes it, since
`torch.load` checks nothing. A sharded checkpoint also has a folder with one such file per rank.
"""

import argparse
import os
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import torch

from toolkit.utils import UserError, require
from toolkit.utils.file_io import atomic_write, local_path

from .foreign import INDEX_SUFFIX, read_shards, weights_file

FORMAT_VERSION = 1
SHARD_MARKER = "__shard__"

_TAG = b"toolkit-crc32:"
_TRAILER_SIZE = 2 + len(_TAG) + 8  # the comment's length field, the tag, the CRC in hex
_BLOCK = 1 << 22


class DamagedCheckpointError(UserError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged or is not a checkpoint: {reason}.")


class _SummingWriter:
    """Passes bytes on and sums them. It holds back a write error, which torch would garble."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.crc = 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        if self.error is None:
            try:
                self.file.write(data)
                self.crc = zlib.crc32(data, self.crc)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        writer: Any = _SummingWriter(file)
        torch.save(state, writer)
        if writer.error is not None:
            raise writer.error
        file.seek(-2, os.SEEK_END)
        file.write((_TRAILER_SIZE - 2).to_bytes(2, "little") + _TAG + b"%08x" % writer.crc)


def _verify(path: Path) -> None:
    remaining = path.stat().st_size - _TRAILER_SIZE
    with path.open("rb") as file:
        file.seek(max(remaining, 0))
        trailer = file.read()
        if trailer[2:-8] == _TAG:
            file.seek(0)
            crc = 0
            while remaining and (block := file.read(min(_BLOCK, remaining))):
                crc, remaining = zlib.crc32(block, crc), remaining - len(block)
            if b"%08x" % zlib.crc32(b"\0\0", crc) != trailer[-8:]:
                raise DamagedCheckpointError(path, "its checksum does not match")
            return
        file.seek(0)
        is_archive = file.read(2) == b"PK"
    if is_archive:  # written by another program, or cut short
        try:
            with zipfile.ZipFile(path) as archive:
                bad = archive.testzip()
        except Exception:  # zipfile reports damage as one of half a dozen types
            raise DamagedCheckpointError(path, "it is cut short or garbled") from None
        if bad is not None:
            raise DamagedCheckpointError(path, f"the checksum of its part {bad} does not match")


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The verified contents of a checkpoint, state dict or safetensors file, on the CPU.

    `path` may be a URL, or a folder that transformers or timm wrote. Nothing in the file is run.
    """
    file = local_path(path)
    file = (weights_file(file) or file) if file.is_dir() else file
    if file.name.endswith(INDEX_SUFFIX) and file.is_file():
        return read_shards(
            file, lambda shard: _load(shard) if shard.is_file() else read_checkpoint(shard)
        )
    if not file.is_file():
        cure = " Give a .pth file in it." if file.is_dir() else ""
        raise UserError(f"There is no checkpoint file {file}.{cure}")
    state = _load(file)
    if not isinstance(state, dict):
        raise DamagedCheckpointError(file, f"it holds a {type(state).__name__}, not a dict")
    if state.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {state['format_version']}, but this toolkit reads up to "
            f"{FORMAT_VERSION}. Upgrade the toolkit."
        )
    return _join_shards(state, file) if "format_version" in state and "shards" in state else state


def _load(file: Path) -> Any:
    if file.suffix.lower() == ".safetensors":
        reader = require("safetensors.torch", extra="export")
        try:
            return reader.load_file(file)
        except Exception as error:
            raise DamagedCheckpointError(file, str(error)) from None
    try:
        _verify(file)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    try:
        # timm's training script stores its arguments. A Namespace only holds values.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{file} holds Python objects besides tensors, and loading those could run code. "
                "If you trust it, load it yourself and save its state dict alone."
            ) from None
        raise DamagedCheckpointError(file, "torch cannot read it") from error


def _join_shards(state: dict[str, Any], file: Path) -> dict[str, Any]:
    folder, count = state["shards"]["folder"], state["shards"]["count"]
    paths = [file.with_name(Path(folder).name) / f"rank{rank}.pth" for rank in range(count)]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise DamagedCheckpointError(file, f"its shard {missing} is missing")
    shards = [_load(path)["tensors"] for path in paths]

    def fill(container: Any) -> None:
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            if isinstance(value, dict) and SHARD_MARKER in value:
                index = value[SHARD_MARKER]
                container[key] = torch.cat([shard[index] for shard in shards if len(shard[index])])
            elif isinstance(value, dict | list):
                fill(value)

    fill(state)
    del state["shards"]
    return state
