"""The folder in which the ranks of a sharded run keep their parts of a checkpoint's tensors.

`torch.distributed.checkpoint` writes the folder, with each piece of a tensor as `torch.save` would.
Its `.metadata` file is a pickle, and its loader unpickles every entry that is not a tensor, so both
could run code. Therefore only tensors are stored here, and `.metadata` is never opened. A separate
index says where each piece is, in plain values, and holds each file's checksum.
"""

import io
import secrets
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import CheckpointState, RunError, State, comm

from .archive import DamagedCheckpointError, checksum, load_archive, write_archive
from .lazy import LazyTensor
from .snapshot import snapshot

INDEX = "index.pth"
MARKER = "__shard__"


def write_shards(path: Path, state: object) -> CheckpointState:
    """Write the sharded tensors of live `state` into a new folder for the checkpoint `path`.

    Every rank must call this function, and rank 0 returns last.

    Returns:
        A snapshot of the rest of the state, which refers to the folder and its tensors.
    """
    import torch.distributed.checkpoint as dcp

    class Writer(dcp.FileSystemWriter):
        def write_data(self, plan: Any, planner: Any) -> Any:
            try:
                return super().write_data(plan, planner)
            except RuntimeError as error:
                # On a full disk, torch.save raises a second error while cleaning up. Report the
                # first.
                raise error.__context__ or error from None

        def finish(self, metadata: Any, results: Any) -> None:
            super().finish(metadata, results)
            # In torch 2.11, the metadata that `save` returns lacks the places of the pieces.
            metadata.storage_data = {r.index: r.storage_data for own in results for r in own}

    tensors: dict[str, Tensor] = {}

    def set_aside(tensor: Tensor, name: str) -> dict[str, str]:
        key = f"{name}#{len(tensors)}" if name in tensors else name
        tensors[key] = tensor
        return {MARKER: key}

    rest = snapshot(state, set_aside)
    folder = path.with_suffix(comm.broadcast(f".{secrets.token_hex(4)}.shards"))
    try:
        metadata = dcp.save(tensors, storage_writer=Writer(folder))
    except dcp.CheckpointException as error:  # This is a BaseException, not an Exception.
        rank, (cause, _) = min(error.failures.items())
        reason = getattr(cause, "strerror", None) or cause
        raise RunError(
            f"Cannot write {folder} on rank {rank}: {reason}. Earlier files are intact."
        ) from cause
    # Each rank checksums the files that it wrote, because its machine still has them cached.
    own = folder.glob(f"__{comm.get_rank()}_*.distcp")
    sums = comm.all_gather_items((file.name, checksum(file)) for file in own)

    def piece(name: str, chunk: dcp.ChunkStorageMetadata) -> dict[str, object]:
        place = metadata.storage_data[dcp.metadata.MetadataIndex(name, chunk.offsets)]
        return {
            "corner": list(chunk.offsets),
            "shape": list(chunk.sizes),
            "file": place.relative_path,
            "offset": place.offset,
            "length": place.length,
        }

    if comm.is_main_process():
        described = {
            name: {
                "shape": list(entry.size),
                "dtype": entry.properties.dtype,
                "pieces": [piece(name, chunk) for chunk in entry.chunks if chunk.sizes.numel()],
            }
            for name, entry in metadata.state_dict_metadata.items()
        }
        write_archive(folder / INDEX, {"files": dict(sums), "tensors": described})
    return rest | {"shards": {"folder": folder.name}}


def open_shard_folder(folder: Path, owner: Path, verify: bool) -> dict[str, LazyTensor]:
    """Return the folder's tensors by name. `owner` is the checkpoint that refers to the folder."""
    index = load_archive(existing_shard(folder / INDEX, owner))
    for name, expected in index["files"].items():
        path = existing_shard(folder / Path(name).name, owner)
        if verify and checksum(path) != expected:
            raise DamagedCheckpointError(owner, f"the checksum of its shard {path} does not match")
    return {
        name: LazyTensor.like(
            torch.empty(entry["shape"], dtype=entry["dtype"], device="meta"),
            partial(_read_rows, folder, entry),
        )
        for name, entry in index["tensors"].items()
    }


def existing_shard(path: Path, owner: Path) -> Path:
    if not path.is_file():
        raise DamagedCheckpointError(owner, f"its shard {path} is missing")
    return path


def _read_rows(folder: Path, entry: State, rows: slice | None) -> Tensor:
    """Read some rows of a tensor from the pieces that hold them. A piece consists of whole rows."""
    length, *rest = entry["shape"]
    start, stop, _ = (rows or slice(None)).indices(length)
    result = torch.empty(stop - start, *rest, dtype=entry["dtype"])
    for piece in entry["pieces"]:
        top = piece["corner"][0]
        first, end = max(start, top), min(stop, top + piece["shape"][0])
        if first < end:
            with open(folder / Path(piece["file"]).name, "rb") as file:
                file.seek(piece["offset"])
                values = torch.load(
                    io.BytesIO(file.read(piece["length"])), "cpu", weights_only=True
                )
            result[first - start : end - start] = values[first - top : end - top]
    return result
