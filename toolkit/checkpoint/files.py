"""Reading checkpoints. Each is one archive; a periodic one under FSDP also has a shard folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.runs import weights_path
from toolkit.utils import UserError
from toolkit.utils.file_io import local_path
from toolkit.utils.tree import map_leaves

from . import migrations
from .archive import DamagedCheckpointError, load_archive
from .foreign import INDEX_SUFFIX, read_safetensors, read_shards, weights_file
from .lazy import read_all

SHARD_MARKER = "__shard__"


def is_toolkit_checkpoint(state: Mapping[str, Any]) -> bool:
    """Return whether this toolkit wrote a checkpoint, which then has a `config` and an `info`.

    Args:
        state: the file's contents, as `read_checkpoint` or `open_checkpoint` returns them.
    """
    return "format_version" in state


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a whole checkpoint into CPU memory, without running any code from the file.

    The checksums of a zip-format `torch.save` file are verified first.

    Args:
        path: the path or URL of a toolkit checkpoint, a state dict or a safetensors file, a folder
            that transformers or timm wrote, or a run's folder, for the weights that it reported.

    Returns:
        The file's contents. A toolkit checkpoint has the model's state dict under `model`, the
            averaged one under `ema` if the run kept it, and `config`, `info` and `iteration`.

    Raises:
        UserError: if the file is missing or damaged, holds Python objects that could run code, or
            has a newer format than this version reads.
    """
    return open_checkpoint(path, lazily=False)


def open_checkpoint(
    path: str | os.PathLike[str], lazily: bool = True, verify: bool = True
) -> dict[str, Any]:
    """Like `read_checkpoint`, but for a checkpoint that may not fit in memory.

    Args:
        path: as for `read_checkpoint`.
        lazily: leave the weights and the optimizers' state on disk. Each such tensor knows its
            shape and dtype, and reads its values whenever they are used.
        verify: whether to compare the checksums. Pass False if another rank has already done so.

    Returns:
        The file's contents.

    Raises:
        UserError: as for `read_checkpoint`.
    """
    file = local_path(weights_path(path))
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
    migrations.refuse_newer(state, file)
    if "shards" in state:
        state = _with_shards(state, file, verify)
        if not lazily:
            state = read_all(state)
    if lazily:
        _read_small_parts(state)
    migrations.upgrade(state)
    return dict(state)


def _with_shards(state: dict[str, Any], file: Path, verify: bool) -> dict[str, Any]:
    folder = file.with_name(Path(state["shards"]["folder"]).name)
    tensors = migrations.open_shards(state, folder, file, verify)
    del state["shards"]
    return map_leaves(
        lambda marker: tensors[marker[SHARD_MARKER]],
        lambda value: isinstance(value, dict) and SHARD_MARKER in value,
        state,
    )


def _read_small_parts(state: dict[str, Any]) -> None:
    """Read all but the weights and optimizer state, as hooks and loaders keep what they get."""
    trainer = state.get("trainer", {})
    levels = [(state, {"model", "ema", "task", "trainer"}), (trainer, {"optimizers"})]
    levels += [(each, {"state"}) for each in trainer.get("optimizers", {}).values()]
    for level, large in levels:
        level.update({key: read_all(value) for key, value in level.items() if key not in large})
