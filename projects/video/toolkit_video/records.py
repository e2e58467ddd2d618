"""Reading latents and prompt embeddings that another program stored, without running any code.

A record is a `video` (frames, C, h, w) and a `prompt` (1, tokens, width) or (tokens, width). Both
are memory-mapped, so taking a few frames of a long clip is cheap.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.checkpoint import read_checkpoint
from toolkit.data import files_by_stem, find_files
from toolkit.utils import UserError

from .base import read_json

Array = np.ndarray | Tensor

LAYOUT = (
    "Stored latents are videos/ID.npy (frames×C×h×w) with prompts/ID.npy (1×tokens×width), in the "
    "folder or in its data/; .pt and .safetensors files of one tensor work too. Or give a Hugging "
    "Face dataset in Parquet or Arrow files, with the columns video and prompt."
)
_SUFFIXES = (".npy", ".pt", ".pth", ".safetensors")
_COLUMNS = ("video", "prompt")


class FileRecords:
    """Records in `videos/` and `prompts/`, paired by stem and filtered by any `id_list.json`."""

    def __init__(self, folder: Path) -> None:
        places = (folder / f"{column}s" for column in _COLUMNS)
        files = [files_by_stem(find_files(place, _SUFFIXES), place) for place in places]
        listing = folder / "id_list.json"
        self.names = list(files[0])
        if listing.is_file():
            self.names = sorted(set(map(str, read_json(listing, list))))
        for column, found in zip(_COLUMNS, files, strict=True):
            if missing := [name for name in self.names if name not in found]:
                raise UserError(
                    f"{folder / f'{column}s'} has no file for {len(missing)} clips, such as "
                    f"{missing[0]}. Add them, or list only the complete ids in {listing}. {LAYOUT}"
                )
        self.videos, self._prompts = ([found[name] for name in self.names] for found in files)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        return _map_file(self.videos[index]), _map_file(self._prompts[index])


def _map_file(path: str) -> Array:
    suffix = Path(path).suffix.lower()
    try:
        if suffix == ".npy":
            content = np.load(path, mmap_mode="r", allow_pickle=False)
        elif suffix == ".safetensors":
            content = read_checkpoint(path)
        else:
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # Each format has error types of its own.
        raise UserError(f"{path} is damaged or holds Python objects. {LAYOUT}") from error
    if isinstance(content, dict) and len(content) == 1:
        (content,) = content.values()
    if not isinstance(content, Array):
        raise UserError(f"{path} does not hold a single array. {LAYOUT}")
    return content


class TableRecords:
    """One split of a Hugging Face dataset in a folder, as published or from `save_to_disk`."""

    def __init__(self, root: Path, table: Any) -> None:
        self._table = table.with_format("arrow")
        self._root, self.names = root, [f"row {index}" for index in range(len(self._table))]

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        row = self._table[index]
        try:
            video, prompt = (_nested_array(row[column].chunk(0)) for column in _COLUMNS)
        except (KeyError, ValueError):
            raise UserError(
                f"{self._root}: row {index} lacks a video or a prompt. {LAYOUT}"
            ) from None
        return video, prompt


def _nested_array(cell: Any) -> np.ndarray:
    """Convert an Arrow array that holds one nested list to NumPy, without copying it."""
    shape = []
    while hasattr(cell := getattr(cell, "storage", cell), "value_lengths"):
        lists, cell = len(cell), cell.flatten()
        shape.append(len(cell) // max(lists, 1))
    return np.asarray(cell.to_numpy().reshape(shape))


def folder_of_files(root: Path) -> Path | None:
    return next((each for each in (root, root / "data") if (each / "prompts").is_dir()), None)


def holds_records(root: Path) -> bool:
    tables = (
        root.glob(place + name) for place in ("", "*/", "*/*/") for name in ("*.parquet", "*.arrow")
    )
    return bool(folder_of_files(root)) or any(map(any, tables))
