"""Reading checkpoints, and the files of weights that transformers, timm and safetensors write."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from toolkit.runs import weights_path
from toolkit.utils import CheckpointState, State, StrPath, UserError, file_io, map_leaves, require

from . import migrations
from .archive import DamagedCheckpointError, load_archive
from .lazy import LazyTensor, read_all
from .shard_folder import MARKER

_RAW = ("model", "state_dict", "model_state_dict")
_AVERAGED = ("ema", "state_dict_ema", "model_ema")
_IN_FOLDER = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
_INDEX = ".index.json"


@dataclass
class Checkpoint:
    """A file of weights, and its contents."""

    path: str
    state: CheckpointState

    def weights(self, kind: str) -> State:
        """Return the model's state dict: `raw`, `ema`, or for `auto` any average that it has."""
        for key in {"raw": _RAW, "ema": _AVERAGED}.get(kind, _AVERAGED + _RAW):
            weights = self.state.get(key)
            if isinstance(weights, Mapping):
                return dict(weights)
        if kind == "ema":
            raise UserError(
                f"MODEL.WEIGHTS_KIND is ema, but {self.path} has no averaged weights. Use raw."
            )
        return dict(self.state)

    def refuse_if_partial(self) -> None:
        if self.state.get("frozen"):
            raise UserError(
                f"{self.path} leaves out frozen weights, so it serves resume only. "
                "Use model_best.pth or model_final.pth."
            )


def is_toolkit_checkpoint(state: Mapping[str, object]) -> bool:
    """Return whether this toolkit wrote a checkpoint, which then has a `config` and an `info`.

    Args:
        state: the file's contents, as `read_checkpoint` or `open_checkpoint` returns them.
    """
    return "format_version" in state


def read_checkpoint(path: StrPath) -> State:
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
    return dict(open_checkpoint(path, lazily=False))


def open_checkpoint(path: StrPath, lazily: bool = True, verify: bool = True) -> CheckpointState:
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
    state: Any = {}  # It has an older layout until it is upgraded.
    for file in weight_files(path):
        if not file.is_file():
            cure = " Give a .pth file in it." if file.is_dir() else ""
            raise UserError(f"There is no checkpoint file {file}.{cure}")
        if file.suffix.lower() == ".safetensors":
            state |= _read_safetensors(file, lazily)
            continue
        contents = load_archive(file, lazily, verify)
        if not isinstance(contents, dict):
            raise DamagedCheckpointError(file, f"it holds a {type(contents).__name__}, not a dict")
        state |= contents
    if not is_toolkit_checkpoint(state):
        return state
    migrations.refuse_newer(state, file)
    if "shards" in state:
        tensors = migrations.open_shards(state, file, verify)
        state = map_leaves(
            lambda marker: tensors[marker[MARKER]],
            lambda value: isinstance(value, dict) and MARKER in value,
            state,
        )
        del state["shards"]
        if not lazily:
            state = read_all(state)
    if lazily:
        _read_small_parts(state)
    migrations.upgrade(state)
    return state


def weight_files(path: StrPath) -> list[Path]:
    """Return the file that a path, URL or folder stands for, or the files that its index lists."""
    file = file_io.local_path(weights_path(path))
    inside = (file / f"{name}{suffix}" for name in _IN_FOLDER for suffix in ("", _INDEX))
    file = next(filter(Path.is_file, inside), file)
    if not file.name.endswith(_INDEX):
        return [file]
    try:
        names = json.loads(file_io.read_text(file))["weight_map"].values()
        return sorted({file.with_name(Path(name).name) for name in names})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file} does not list shards under `weight_map`. Save it again.") from None


def _read_safetensors(file: Path, lazily: bool) -> dict[str, Tensor]:
    library = require("safetensors.torch", extra="export")

    def fetch(name: str, rows: slice | None) -> Tensor:
        # safetensors memory-maps the file, and pages that were read count as used memory until it
        # is closed, so open it anew for each tensor.
        with library.safe_open(file, "pt") as opened:
            return opened.get_tensor(name)[rows or ...].clone()

    try:
        mapped: dict[str, Tensor] = library.load_file(file)
    except Exception as error:
        raise DamagedCheckpointError(file, str(error)) from None
    if not lazily:
        return mapped
    return {name: LazyTensor.like(mapped[name], partial(fetch, name)) for name in mapped}


def _read_small_parts(state: State) -> None:
    """Read all but the weights and optimizer state, as hooks and loaders keep what they get."""
    trainer = state.get("trainer", {})
    levels = [(state, {"model", "ema", "task", "trainer"}), (trainer, {"optimizers"})]
    levels += [(each, {"state"}) for each in trainer.get("optimizers", {}).values()]
    for level, large in levels:
        level.update({key: read_all(value) for key, value in level.items() if key not in large})
