"""Datasets of encoded clips, and the files of the cache that `toolkit video-encode` writes.

`settings.json` records how the clips were encoded, and `clips/KEY.safetensors` holds one clip's
`latents` and `text`. KEY is a hash of the clip's name, caption, file sizes and modification times,
so an edited clip is encoded again. `index.json` is written last. It lists the usable clips and
those that were left out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data import DATASET_REGISTRY
from toolkit.utils import Settings, UserError, log_caveat, require

from .base import read_json
from .codec import Codec

FORMAT = 1
ENCODE = "toolkit video-encode VIDEOS CACHE --base BASE"
_NAMES_SHOWN = 20

Latents = dict[str, Tensor]
"""An encoded clip: its `latents` and its `text`."""


def read_settings(cache: Path) -> Settings:
    """Return how a cache was encoded, and refuse a folder that is no cache."""
    path = cache / "settings.json"
    settings = read_json(path) if path.exists() else {}
    if settings.get("format") != FORMAT:
        raise UserError(f"{cache} is not a cache. Encode into a new folder: {ENCODE}")
    return settings


def differences(stored: Settings, wanted: Settings) -> list[str]:
    """Describe each of the `wanted` settings for which a cache has recorded another value."""
    return [
        f"{key}: {stored[key]}, not {value}"
        for key, value in wanted.items()
        if stored.get(key, value) != value
    ]


def clip_path(cache: Path, key: str) -> Path:
    return cache / f"clips/{Path(key).name}.safetensors"


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors", extra="video")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Repair the cache: {ENCODE}") from None


class LatentClips(Dataset):
    """The base class of datasets of encoded clips, which leaves out the clips that are too short.

    An item has `latents` (frames, C, h, w), a random run of consecutive frames that is drawn on
    each read, and the caption's states as `text` (tokens, width).

    Args:
        root: The data's folder.
        frames: The number of frames in an item.
        lengths: The number of frames of each clip, by its name.

    Attributes:
        image_size: The height and width of the frames in pixels.
        rows: The positions in `lengths` of the clips that are long enough.
    """

    image_size: list[int]

    def __init__(self, root: Path, frames: int, lengths: dict[str, int]) -> None:
        self.root = root
        self.frames = frames
        self._lengths = list(lengths.values())
        self.rows = [row for row, length in enumerate(self._lengths) if length >= frames]
        if not self.rows:
            raise UserError(
                f"VIDEO.FRAMES is {frames}, but the longest clip in {root} has "
                f"{max(self._lengths, default=0)}. Lower it, or encode longer clips."
            )
        self.report_left_out("too short", [name for name in lengths if lengths[name] < frames])

    def report_left_out(self, reason: str, names: list[str]) -> None:
        if names:
            shown = ", ".join(names[:_NAMES_SHOWN])
            log_caveat(f"{self.root}: {len(names)} left out as {reason}: {shown}")

    def read(self, row: int, frames: slice) -> Latents:
        """Return the item that has these frames of the clip at the position `row`."""
        raise NotImplementedError

    def sample_input(self, index: int) -> Tensor:
        """Return a clip's first frames, by which it can be compared with other clips."""
        return self.read(self.rows[index], slice(self.frames))["latents"]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Latents:
        row = self.rows[index]
        start = int(torch.randint(self._lengths[row] - self.frames + 1, ()))
        return self.read(row, slice(start, start + self.frames))


@DATASET_REGISTRY.register("encoded_clips")
class EncodedClips(LatentClips):
    """The clips in a cache that `toolkit video-encode` wrote.

    An item has `latents` (frames, C, h, w), a random run of consecutive frames that is drawn on
    each read, and the caption's states as `text` (tokens, width).

    Args:
        root: The cache's folder.
        frames: The number of frames in an item. The task supplies `VIDEO.FRAMES`. Shorter clips are
            left out, with a warning.

    Raises:
        UserError: If the folder is not a finished cache, or if no clip is long enough.
    """

    def __init__(self, root: Path, frames: int) -> None:
        self.settings = read_settings(root)
        if not (root / "index.json").is_file():
            raise UserError(f"{root} is unfinished. Run again: {ENCODE}")
        index = read_json(root / "index.json")
        lengths = {clip["name"]: clip["frames"] for clip in index["clips"]}
        # The clips that the index calls short have no entry, so they are too short for any run.
        super().__init__(root, frames, lengths | dict.fromkeys(index["short"], 0))
        self.report_left_out("broken", list(index["broken"]))
        self.image_size = self.settings["size"]
        self._files = [clip_path(root, clip["key"]) for clip in index["clips"]]

    def supply(self, codec: Codec) -> None:
        """Give `codec` the stored grey frame and empty caption. Refuse another codec."""
        if differences(self.settings, codec.identity):
            raise UserError(
                f"{self.root} was encoded for another VAE or text encoder than those of "
                "VIDEO.BASE. Encode it again, into a new folder, with that base."
            )
        with open_tensors(self.root / "blank.safetensors") as file:
            blank, codec.empty_text = (
                file.get_tensor(name).to(codec.device) for name in ("latents", "text")
            )
        codec.blanks[blank.shape[1:]] = blank

    def read(self, row: int, frames: slice) -> Latents:
        with open_tensors(self._files[row]) as file:
            return {"latents": file.get_slice("latents")[frames], "text": file.get_tensor("text")}
