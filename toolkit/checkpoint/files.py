"""A checkpoint: one archive, and for a periodic one of a sharded run, a folder of shards too."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.utils import UserError
from toolkit.utils.file_io import local_path

from .archive import DamagedCheckpointError, load_archive, write_archive
from .foreign import INDEX_SUFFIX, read_safetensors, read_shards, weights_file
from .lazy import read_all
from .shard_folder import open_rank_files, open_shard_folder

FORMAT_VERSION = 2
SHARD_MARKER = "__shard__"


def is_toolkit_checkpoint(state: Mapping[str, Any]) -> bool:
    """Whether a file's contents were written by this toolkit, and so have a config and `info`."""
    return "format_version" in state


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    write_archive(path, state)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The verified contents of a checkpoint, state dict or safetensors file, on the CPU.

    `path` may be a URL, or a folder that transformers or timm wrote. Nothing in the file is run.
    """
    return open_checkpoint(path, lazily=False)


def open_checkpoint(
    path: str | os.PathLike[str], lazily: bool = True, verify: bool = True
) -> dict[str, Any]:
    """Like `read_checkpoint`, for a checkpoint that may not fit in memory.

    Args:
        lazily: leave the weights and the optimizers' state on disk, as `LazyTensor`s.
        verify: False where another rank has already compared the checksums.
    """
    file = local_path(path)
    file = (weights_file(file) or file) if file.is_dir() else file
    if not file.is_file():
        cure = " Give a .pth file in it." if file.is_dir() else ""
        raise UserError(f"There is no checkpoint file {file}.{cure}")
    if file.name.endswith(INDEX_SUFFIX):
        return read_shards(file, lambda shard: open_checkpoint(shard, lazily, verify))
    if file.suffix.lower() == ".safetensors":
        return read_safetensors(file, lazily)
    state = load_archive(file, lazily, verify)
    if not isinstance(state, dict):
        raise DamagedCheckpointError(file, f"it holds a {type(state).__name__}, not a dict")
    if not is_toolkit_checkpoint(state):
        return state
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {state['format_version']}, but this toolkit reads up to "
            f"{FORMAT_VERSION}. Upgrade the toolkit."
        )
    if "shards" in state:
        _insert_shards(state, file, verify)
        if not lazily:
            state = read_all(state)
    if lazily:
        _read_small_parts(state)
    return dict(state)


def _insert_shards(state: dict[str, Any], file: Path, verify: bool) -> None:
    shards = state.pop("shards")
    folder = file.with_name(Path(shards["folder"]).name)
    tensors: Any
    if state["format_version"] == 1:
        tensors = open_rank_files(folder, shards["count"], file, verify)
    else:
        tensors = open_shard_folder(folder, file, verify)

    def fill(value: Any) -> Any:
        if isinstance(value, dict):
            if SHARD_MARKER in value:
                return tensors[value[SHARD_MARKER]]
            value.update({key: fill(item) for key, item in value.items()})
        return type(value)(map(fill, value)) if type(value) in (list, tuple) else value

    fill(state)


def _read_small_parts(state: dict[str, Any]) -> None:
    """Hooks, loaders and generators keep what they are given, so they get ordinary tensors."""
    trainer = state.get("trainer", {})
    levels = [(state, {"model", "ema", "task", "trainer"}), (trainer, {"optimizers"})]
    levels += [(each, {"state"}) for each in trainer.get("optimizers", {}).values()]
    for level, large in levels:
        level.update({key: read_all(value) for key, value in level.items() if key not in large})
