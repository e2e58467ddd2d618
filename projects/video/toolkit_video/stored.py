"""Training from latents and prompt embeddings that another program stored, as makeavid-sd does.

A record is a `video` (frames, C, h, w) and a `prompt` (1, tokens, width) or (tokens, width). Both
are memory-mapped, so taking a few frames of a long clip is cheap. Reading them runs no code.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.checkpoint import read_checkpoint
from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, files_by_stem, find_files, load_split
from toolkit.utils import UserError, digest

from .base import Base, read_json
from .cache import ENCODE, LatentClips, Latents
from .codec import LatentCodec

Array = np.ndarray | Tensor

_LAYOUT = (
    "Stored latents are videos/ID.npy (frames×C×h×w) with prompts/ID.npy (1×tokens×width), in the "
    "folder or in its data/; .pt and .safetensors files of one tensor work too. Or give a Hugging "
    "Face dataset in Parquet or Arrow files, with the columns video and prompt."
)
_SUFFIXES = (".npy", ".pt", ".pth", ".safetensors")
_CLIPS_MEASURED = 32


@DATASET_REGISTRY.register("stored_latents")
class StoredLatents(LatentClips):
    """VAE latents and text states that another program stored.

    An item has `latents` (frames, C, h, w), a random run of consecutive frames that is drawn on
    each read, and `text` (tokens, width).

    Args:
        cfg: The run's config. `VIDEO.BASE` must be the model whose VAE made the latents.
        root: A folder with `videos/` and `prompts/`, or with a Hugging Face dataset.
        frames: The number of frames in an item. The task supplies `VIDEO.FRAMES`. Shorter clips are
            left out, with a warning.
        split: The split to read from a Hugging Face dataset that has several.
        scaled: Whether the latents are already multiplied by the VAE's scaling factor. If it is not
            given, they must not be, and latents that look scaled are refused.
        default_split: The task supplies `train` for training data. A test set must name its split.

    Attributes:
        fingerprint: A hash of each clip's name, length and last values.

    Raises:
        UserError: If `VIDEO.BASE` is not a latent model, if a record is unreadable or has the wrong
            shape, or if no clip is long enough.
    """

    def __init__(
        self,
        cfg: CfgNode,
        root: Path,
        frames: int,
        split: str | None = None,
        scaled: bool | None = None,
        default_split: str | None = None,
    ) -> None:
        folders = [each for each in (root, root / "data") if (each / "prompts").is_dir()]
        if not (folders or (root.is_dir() and find_files(root, [".parquet", ".arrow"]))):
            raise UserError(
                f"{root} is not an encoded cache, and not a folder of stored latents. "
                f"{_LAYOUT} To encode videos, run: {ENCODE}"
            )
        base = Base.read(Path(cfg.VIDEO.BASE)) if cfg.VIDEO.BASE else None
        if base is None or base.pixels:
            raise UserError(f"{root}: set VIDEO.BASE to the model whose VAE made these latents.")
        codec = LatentCodec(base, torch.device("cpu"), Path(cfg.VIDEO.BASE))
        self.root = root
        self._scale = 1.0 if scaled else codec.scale
        # The records are a list of pairs of files, or else a table.
        self._records: Any
        if folders:
            if split:
                raise UserError(f"{root} has no splits. Remove ARGS.split.")
            names, self._records = _pair_files(folders[0])
        else:
            table = load_split(cfg, str(root), split, default=default_split)
            self._records = table.with_format("arrow")
            names = [f"row {row}" for row in range(len(table))]
        if not names:
            raise UserError(f"{root} holds no clips. {_LAYOUT}")
        size = self._record(0)[0].shape[-2:]
        lengths = self._survey(names, (base.channels, *size), (codec.tokens, base.text_width))
        super().__init__(root, frames, lengths)
        self.image_size = [side * codec.stride for side in size]
        if folders:
            self.paths = [self._records[row][0] for row in self.rows]
        if scaled is None:
            self._refuse_scaled_latents()

    def _record(self, row: int) -> list[Array]:
        """Return a clip's video and prompt."""
        record = self._records[row]
        if isinstance(record, tuple):
            return [_map_file(path) for path in record]
        try:
            return [_nested_array(record[column].chunk(0)) for column in ("video", "prompt")]
        except (KeyError, ValueError):
            raise UserError(
                f"{self.root}: row {row} lacks a video or a prompt. {_LAYOUT}"
            ) from None

    def _survey(
        self, names: list[str], frame: tuple[int, ...], text: tuple[int, ...]
    ) -> dict[str, int]:
        """Return each clip's length, checking every record now so that none fails mid-run."""
        lengths = {}
        self.fingerprint = ""
        for row, name in enumerate(names):
            video, prompt = self._record(row)
            if video.shape[1:] != frame or prompt.shape not in (text, (1, *text)):
                raise UserError(
                    f"{self.root}: {name} has a video of {tuple(video.shape)} and a prompt of "
                    f"{tuple(prompt.shape)}, but VIDEO.BASE and the first clip call for frames of "
                    f"{frame} and a prompt of {(1, *text)}. Use clips of one size, encoded for "
                    "this base."
                )
            if "float" not in str(video.dtype) or "float" not in str(prompt.dtype):
                raise UserError(f"{self.root}: {name} does not hold floats. {_LAYOUT}")
            lengths[name] = len(video)
            endings = map(_floats, (video[-1:, -1, -1], prompt[..., -1, :]))
            self.fingerprint = digest(self.fingerprint, name, len(video), *endings)
        return lengths

    def _refuse_scaled_latents(self) -> None:
        rows = self.rows[:: math.ceil(len(self) / _CLIPS_MEASURED)]
        videos = (self._record(row)[0] for row in rows)
        middles = torch.stack([_floats(video[len(video) // 2]) for video in videos])
        deviation = float(middles.std())
        # Correctly scaled latents have a standard deviation near 1. Omitting Stable Diffusion's
        # scaling factor, or applying it twice, changes that by a factor of 5.5.
        if deviation * self._scale < 0.4 < deviation < 2.5:
            raise UserError(
                f"{self.root}: the latents have a deviation of {deviation:.2f}, as if they were "
                "stored times the VAE's scaling factor. Set ARGS.scaled to true or false."
            )

    def read(self, row: int, frames: slice) -> Latents:
        video, prompt = self._record(row)
        text = _floats(prompt).reshape(prompt.shape[-2:])
        return {"latents": _floats(video[frames]) * self._scale, "text": text}


def _pair_files(folder: Path) -> tuple[list[str], list[tuple[str, str]]]:
    """Return the ids in `videos/`, or those of any `id_list.json`, and each one's two files."""
    places = [folder / "videos", folder / "prompts"]
    listing = folder / "id_list.json"
    videos, prompts = (files_by_stem(find_files(place, _SUFFIXES), place) for place in places)
    names = sorted(set(map(str, read_json(listing, list)))) if listing.is_file() else list(videos)
    for place, found in zip(places, [videos, prompts], strict=True):
        missing = [name for name in names if name not in found]
        if missing:
            raise UserError(
                f"{place} has no file for {len(missing)} clips, such as {missing[0]}. Add them, or "
                f"list only the complete ids in {listing}. {_LAYOUT}"
            )
    return names, [(videos[name], prompts[name]) for name in names]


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
        raise UserError(f"{path} is damaged or holds Python objects. {_LAYOUT}") from error
    if isinstance(content, dict) and len(content) == 1:
        (content,) = content.values()
    if not isinstance(content, Array):
        raise UserError(f"{path} does not hold a single array. {_LAYOUT}")
    return content


def _nested_array(cell: Any) -> np.ndarray:
    """Convert an Arrow array that holds one nested list to NumPy, without copying it."""
    shape: list[int] = []
    while True:
        cell = getattr(cell, "storage", cell)
        if not hasattr(cell, "value_lengths"):
            return cell.to_numpy().reshape(shape)
        lists = len(cell)
        cell = cell.flatten()
        shape.append(len(cell) // max(lists, 1))


def _floats(array: Array) -> Tensor:
    """Return a float32 copy, which keeps no file open."""
    return torch.asarray(array, dtype=torch.float32, copy=True, requires_grad=False)
