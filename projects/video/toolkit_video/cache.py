"""The cache of encoded clips: writing it in a way that survives a stop, and training from it.

`settings.json` records how the clips were encoded, and `clips/KEY.safetensors` holds one clip's
`latents` and `text`. KEY is a hash of the clip's name, caption, file sizes and modification times,
so an edited clip is encoded again. `index.json` is written last. It lists the usable clips and
those that were left out.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from toolkit.data import DATASET_REGISTRY
from toolkit.utils import UserError, comm, file_io, require

from .base import read_json
from .clips import BrokenClip, Clip, find_clips, in_groups
from .codec import Codec
from .records import LAYOUT

logger = logging.getLogger(f"toolkit.{__name__}")

_FORMAT = 1
_GROUP = 16
_ENCODE = "toolkit video-encode VIDEOS CACHE --base BASE"


@dataclasses.dataclass(frozen=True)
class Settings:
    """How frames are taken from a clip. `fps` 0 keeps all frames; `max_frames` 0 sets no limit."""

    size: tuple[int, int]
    fps: float = 0
    max_frames: int = 0


@dataclasses.dataclass
class Report:
    """The outcome of encoding a folder.

    Attributes:
        clips: The index entries of the usable clips.
        short: The number of frames in each clip that is too short, by name.
        broken: The reason why each unreadable clip failed, by name.
        reused: How many of the usable clips were already in the cache.
    """

    clips: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    short: dict[str, int] = dataclasses.field(default_factory=dict)
    broken: dict[str, str] = dataclasses.field(default_factory=dict)
    reused: int = 0


def encode_folder(
    videos: Path,
    cache: Path,
    codec: Codec,
    settings: Settings,
    min_frames: int = 2,
    progress: Callable[[Sequence[Clip]], Iterable[Clip]] = iter,
) -> Report:
    """Bring `cache` up to date with the clips in `videos`."""
    if any(side % codec.stride for side in settings.size):
        raise UserError(f"--size must be a multiple of {codec.stride} for this base's VAE.")
    clips = find_clips(videos)
    if not clips:
        problem = "holds no video files or frames" if videos.is_dir() else "is not a folder"
        raise UserError(f"{videos} {problem}. Give a folder of videos, or of folders of frames.")
    _open_cache(cache, codec, settings)
    report = Report()
    for clip in progress(clips):
        try:
            entry, reused = _encode_clip(clip, cache, codec, settings)
        except BrokenClip as error:
            report.broken[clip.name] = str(error)
            continue
        if entry["frames"] < min_frames:
            report.short[clip.name] = entry["frames"]
        else:
            report.clips.append(entry)
            report.reused += reused
    index = {"clips": report.clips, "short": report.short, "broken": report.broken}
    file_io.write_text(cache / "index.json", json.dumps(index, indent=1))
    return report


def _open_cache(cache: Path, codec: Codec, settings: Settings) -> None:
    """Start a cache, or make sure that an earlier one was encoded in the same way."""
    wanted = dataclasses.asdict(settings)
    wanted |= {"size": list(settings.size), "base": codec.fingerprint, "format": _FORMAT}
    if (cache / "settings.json").exists():
        found = read_json(cache / "settings.json")
        for key, value in wanted.items():
            if found.get(key) != value:
                raise UserError(
                    f"{cache} was encoded with another {key}: {found.get(key)}, not {value}. "
                    "Give the same, or a new folder."
                )
    elif cache.exists() and (not cache.is_dir() or any(cache.glob("[!.]*"))):
        raise UserError(f"{cache} exists and is not a cache. Give a new folder.")
    else:
        file_io.write_text(cache / "settings.json", json.dumps(wanted, indent=1))
    _write(cache / "blank.safetensors", codec.blank(*settings.size), codec.encode_text([""])[0])


def _encode_clip(
    clip: Clip, cache: Path, codec: Codec, settings: Settings
) -> tuple[dict[str, Any], bool]:
    """The clip's entry in the index, and whether it was encoded before."""
    caption = clip.caption()
    try:
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in clip.files]
    except OSError as error:
        raise BrokenClip(f"cannot read it: {error.strerror}") from None
    key = hashlib.sha256(json.dumps([clip.name, caption, stamps]).encode()).hexdigest()[:32]
    entry = {"name": clip.name, "key": key, "caption": caption}
    path = _clip_path(cache, key)
    if count := _stored_frames(path):
        return entry | {"frames": count}, True
    frames = clip.frames(settings.size, codec.colors, settings.fps)
    groups = in_groups(itertools.islice(frames, settings.max_frames or None), _GROUP)
    parts = [codec.encode(group).cpu() for group in groups]
    if not parts:
        raise BrokenClip("it has no frames")
    _write(path, torch.cat(parts), codec.encode_text([caption])[0])
    return entry | {"frames": sum(map(len, parts))}, False


def _clip_path(cache: Path, key: str) -> Path:
    return cache / "clips" / f"{Path(key).name}.safetensors"


def _write(path: Path, latents: torch.Tensor, text: torch.Tensor) -> None:
    tensors = {"latents": latents.cpu().contiguous(), "text": text.cpu().contiguous()}
    with file_io.atomic_write(path) as file:
        file.write(require("safetensors.torch", extra="video").save(tensors))


def _read(path: Path, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
    safetensors = require("safetensors", extra="video")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.get_slice("latents")[rows], file.get_tensor("text")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Repair the cache: {_ENCODE}") from None


def _stored_frames(path: Path) -> int:
    """Return the number of frames in a cached clip, or 0 if its file is missing or truncated."""
    safetensors = require("safetensors", extra="video")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return int(file.get_slice("latents").get_shape()[0])
    except (OSError, safetensors.SafetensorError):
        return 0


@DATASET_REGISTRY.register(name="encoded_clips")
class EncodedClips(Dataset[dict[str, Any]]):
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
            if (root / "settings.json").exists():
                raise UserError(f"{root} is unfinished. Run: {_ENCODE}")
            raise UserError(
                f"{root} is not an encoded cache. To make one, run: {_ENCODE}\n{LAYOUT}"
            )
        self.root, self.frames = root, frames
        settings, index = read_json(root / "settings.json"), read_json(root / "index.json")
        if settings.get("format") != _FORMAT or not {"clips", "short", "broken"} <= index.keys():
            raise UserError(f"{root} is in an unknown format. Encode into a new folder: {_ENCODE}")
        self.fingerprint: str = settings["base"]
        self.image_size = tuple(settings["size"])
        self.blank_latent, self.empty_text = _read(root / "blank.safetensors", slice(None))
        self.clips = [clip for clip in index["clips"] if clip["frames"] >= frames]
        if not self.clips:
            longest = max((clip["frames"] for clip in index["clips"]), default=0)
            raise UserError(
                f"VIDEO.FRAMES is {frames}, but the longest clip in {root} has {longest}. "
                "Lower it, or encode longer clips."
            )
        short = [clip["name"] for clip in index["clips"] if clip["frames"] < frames]
        self._name_left_out("too short", [*short, *index["short"]])
        self._name_left_out("broken", list(index["broken"]))

    def _name_left_out(self, reason: str, names: list[str]) -> None:
        if names and comm.is_main_process():
            shown = ", ".join(names[:20]) + (", ... (see index.json)" if names[20:] else "")
            logger.warning("%s: %d left out as %s: %s", self.root, len(names), reason, shown)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self.clips[index]
        start = int(torch.randint(clip["frames"] - self.frames + 1, ()))
        latents, text = _read(_clip_path(self.root, clip["key"]), slice(start, start + self.frames))
        return {"latents": latents, "text": text}
