"""The cache of encoded clips: writing it in a way that survives a stop, and training from it.

`settings.json` records how the clips were encoded, and `clips/KEY.safetensors` holds one clip's
`latents` and `text`. KEY is a hash of the clip's name, caption, file sizes and modification times,
so an edited clip is encoded again. `index.json` is written last. It lists the usable clips and
those that were left out.
"""

import contextlib
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from torch import Tensor

from toolkit.data import DATASET_REGISTRY
from toolkit.utils import UserError, digest, file_io, require

from .base import read_json
from .clips import Clip, find_clips
from .codec import Codec
from .latents import LatentClips
from .records import LAYOUT

_FORMAT = 1
_GROUP = 16
_ENCODE = "toolkit video-encode VIDEOS CACHE --base BASE"


@dataclasses.dataclass(frozen=True)
class Settings:
    """How frames are taken from a clip. `fps` 0 keeps all frames; `max_frames` 0 sets no limit."""

    size: tuple[int, int]
    fps: float = 0
    max_frames: int = 0


def encode_folder(
    videos: Path,
    cache: Path,
    codec: Codec,
    settings: Settings,
    min_frames: int = 2,
) -> None:
    """Bring `cache` up to date with the clips in `videos`, and print what became of them."""
    if any(side % codec.stride for side in settings.size):
        raise UserError(f"--size must be a multiple of {codec.stride} for this base's VAE.")
    clips = find_clips(videos)
    if not clips:
        raise UserError(
            f"{videos} holds no clips. Give a folder of videos, or of folders of frames."
        )
    _open_cache(cache, codec, settings)
    ready, short, broken, reused = [], {}, {}, 0
    for clip in track(clips, "Encoding", transient=True) if sys.stdout.isatty() else clips:
        try:
            entry, is_reused = _encode_clip(clip, cache, codec, settings)
        except (UserError, OSError) as error:
            broken[clip.name] = str(error)
            print(f"broken: {clip.name!r}: {str(error)!r}")
            continue
        if entry["frames"] < min_frames:
            short[clip.name] = entry["frames"]
            print(f"short: {clip.name!r}: {entry['frames']} of {min_frames} frames")
        else:
            ready.append(entry)
            reused += is_reused
    index = {"clips": ready, "short": short, "broken": broken}
    file_io.write_text(cache / "index.json", json.dumps(index, indent=1))
    captioned = sum(bool(entry["caption"]) for entry in ready)
    print(
        f"{len(ready)} clips ready ({reused} from before, {captioned} captioned), "
        f"{len(short)} too short, {len(broken)} broken."
    )
    if not ready:
        raise UserError(f"No clip in {videos} is usable. The reasons are listed above.")


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Describe each of the `wanted` settings for which a cache has recorded another value."""
    return [
        f"{key}: {stored[key]}, not {value}"
        for key, value in wanted.items()
        if stored.get(key, value) != value
    ]


def _open_cache(cache: Path, codec: Codec, settings: Settings) -> None:
    """Start a cache, or make sure that an earlier one was encoded in the same way."""
    wanted = {**vars(settings), "size": list(settings.size), **codec.identity, "format": _FORMAT}
    path = cache / "settings.json"
    if not (cache.is_file() or any(cache.glob("[!.]*"))):
        file_io.write_text(path, json.dumps(wanted, indent=1))
    stored = read_json(path) if path.exists() else {}
    if stored.get("format") != _FORMAT:
        raise UserError(f"{cache} exists and is not a cache. Give a new folder.")
    for change in differences(stored, wanted):
        raise UserError(
            f"{cache} was encoded with another {change}. Give the same, or a new folder."
        )
    blank = codec.blank(tuple(side // codec.stride for side in settings.size))
    _write(cache / "blank.safetensors", blank, codec.empty_text)


def _encode_clip(
    clip: Clip, cache: Path, codec: Codec, settings: Settings
) -> tuple[dict[str, Any], bool]:
    """The clip's entry in the index, and whether it was encoded before."""
    caption = clip.caption()
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in clip.files]
    key = digest(json.dumps([clip.name, caption, stamps]).encode())
    entry = {"name": clip.name, "key": key, "caption": caption}
    path = _clip_path(cache, key)
    with contextlib.suppress(UserError), _open(path) as file:  # It may be missing or truncated.
        return entry | {"frames": file.get_slice("latents").get_shape()[0]}, True
    frames = clip.frames(settings.size, codec.colors, settings.fps)
    frames, parts = itertools.islice(frames, settings.max_frames or None), []
    while group := list(itertools.islice(frames, _GROUP)):  # A long video may not fit in memory.
        parts.append(codec.encode(torch.stack(group)).cpu())
    if not parts:
        raise UserError("it has no frames")
    _write(path, torch.cat(parts), codec.encode_text([caption])[0])
    return entry | {"frames": sum(map(len, parts))}, False


def _clip_path(cache: Path, key: str) -> Path:
    return cache / "clips" / f"{Path(key).name}.safetensors"


def _write(path: Path, latents: Tensor, text: Tensor) -> None:
    tensors = {"latents": latents.cpu().contiguous(), "text": text.cpu().contiguous()}
    with file_io.atomic_write(path) as file:
        file.write(require("safetensors.torch", extra="video").save(tensors))


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    safetensors = require("safetensors", extra="video")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Repair the cache: {_ENCODE}") from None


@DATASET_REGISTRY.register(name="encoded_clips")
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
        if not (root / "index.json").is_file():
            raise UserError(
                f"{root} is unfinished, or not an encoded cache. Run: {_ENCODE}\n{LAYOUT}"
            )
        self.settings, index = read_json(root / "settings.json"), read_json(root / "index.json")
        if self.settings.get("format") != _FORMAT:
            raise UserError(f"{root} is in an unknown format. Encode into a new folder: {_ENCODE}")
        lengths = {clip["name"]: clip["frames"] for clip in index["clips"]}
        # The clips that the index calls short have no entry, so they are too short for any run.
        super().__init__(root, frames, lengths | dict.fromkeys(index["short"], 0))
        self.report_left_out("broken", list(index["broken"]))
        self.image_size = tuple(self.settings["size"])
        self._files = [_clip_path(root, clip["key"]) for clip in index["clips"]]
        with _open(root / "blank.safetensors") as file:
            self.blank_latent, self.empty_text = map(file.get_tensor, ["latents", "text"])

    def supply(self, codec: Codec) -> None:
        """Give `codec` the stored grey frame and empty caption. Refuse another codec."""
        if differences(self.settings, codec.identity):
            raise UserError(
                f"{self.root} was encoded for another VAE or text encoder than those of "
                "VIDEO.BASE. Encode it again, into a new folder, with that base."
            )
        codec.blanks[self.blank_latent.shape[1:]] = self.blank_latent.to(codec.device)
        codec.empty_text = self.empty_text.to(codec.device)

    def read(self, row: int, frames: slice) -> dict[str, Tensor]:
        with _open(self._files[row]) as file:
            return {"latents": file.get_slice("latents")[frames], "text": file.get_tensor("text")}
