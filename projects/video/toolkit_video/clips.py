"""Finding and decoding a user's clips: video files, folders of frames, and their captions."""

import dataclasses
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from toolkit.data import find_files, find_images, read_image
from toolkit.utils import UserError, file_io, require

VIDEO_SUFFIXES = (
    ".avi",
    ".flv",
    ".gif",
    ".m4v",
    ".mkv",
    ".mov",
    ".mp4",
    ".mpeg",
    ".mpg",
    ".webm",
    ".wmv",
)
_MAX_CAPTION_BYTES = 100_000
# Only these containers are allowed, because FFmpeg picks a format by content, and some formats
# (playlists) open further files or network addresses.
_CONTAINERS = "asf,avi,flv,gif,matroska,webm,mov,mp4,mpeg,mpegts,mpegvideo"


@dataclasses.dataclass(frozen=True)
class Clip:
    """A video file, or a folder of frames.

    Attributes:
        name: its path below the data folder.
        files: the video file, or the frames in order.
        captions: the caption files found for it, of which there should be one at most.
    """

    name: str
    files: tuple[Path, ...]
    captions: tuple[Path, ...] = ()

    def caption(self) -> str:
        """The caption on one line; empty if there is none."""
        texts = {
            " ".join(file_io.read_text(path, _MAX_CAPTION_BYTES).split()) for path in self.captions
        }
        if len(texts) > 1:
            names = " and ".join(path.name for path in self.captions)
            raise UserError(f"its captions {names} differ. Keep one.")
        return next(iter(texts), "")

    def frames(self, size: tuple[int, int], colors: int, fps: float = 0) -> Iterator[Tensor]:
        """Yield uint8 frames (C, H, W). A video file faster than `fps` is thinned to that rate."""
        if self.files[0].suffix.lower() in VIDEO_SUFFIXES:
            return (_fit(image, size, colors) for image in _decode(self.files[0], fps))
        return (read_picture(path, size, colors) for path in self.files)


def find_clips(root: Path) -> list[Clip]:
    """All clips at or below `root`, by name."""
    captions = defaultdict(list)
    for path in map(Path, find_files(root, [".txt"])):
        captions[path.parent, path.stem.casefold()].append(path)

    def clip(name: str, files: list[Path], *stems: Path) -> Clip:
        found = (path for stem in stems for path in captions[stem.parent, stem.name.casefold()])
        return Clip(name, tuple(files), tuple(found))

    videos = {Path(path): Path(path).with_suffix("") for path in find_files(root, VIDEO_SUFFIXES)}
    if videos:
        require("av", extra="video")
    clips = [
        clip(path.relative_to(root).as_posix(), [path], stem, path) for path, stem in videos.items()
    ]
    # A picture that is named like a video is its thumbnail.
    thumbnails = set(videos.values())
    frames = [
        path for path in map(Path, find_images(root)) if path.with_suffix("") not in thumbnails
    ]
    for folder, files in itertools.groupby(frames, lambda path: path.parent):
        name = f"{folder.relative_to(root).as_posix()}/"
        clips.append(clip(name, sorted(files, key=_natural_order), folder, folder / "caption"))
    return sorted(clips, key=lambda clip: clip.name)


def _natural_order(path: Path) -> list[tuple[str, int]]:
    """Puts `2.png` before `10.png`."""
    pairs = re.findall(r"(\D*)(\d*)", path.name.casefold())
    return [(text, int(digits or -1)) for text, digits in pairs]


def read_picture(
    path: str | Path, size: Sequence[int], colors: int, background: str = "white"
) -> Tensor:
    """A picture as a viewer shows it, resized and cropped at its centre, as uint8 (C, H, W)."""
    return _fit(read_image(path, background), size, colors)


def _fit(image: Image.Image, size: Sequence[int], colors: int) -> Tensor:
    image = ImageOps.fit(image.convert("L" if colors == 1 else "RGB"), (size[1], size[0]))
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _decode(path: Path, fps: float) -> Iterator[Image.Image]:
    av = require("av", extra="video")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        with av.open(str(path.absolute()), options=options, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise UserError("it has no video stream")
            stream = container.streams.video[0]
            stretch = float(stream.sample_aspect_ratio or 1)
            for frame in _thin(container.decode(stream), fps, float(stream.guessed_rate or 25)):
                image = _on_white(frame, width=round(frame.width * stretch), height=frame.height)
                # Phones store a rotation for players to apply.
                yield image.rotate(frame.rotation, expand=True)
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"cannot decode it: {error.strerror or error}") from None


def _on_white(frame: Any, **size: int) -> Image.Image:
    """A decoded frame with its transparent parts white, as they are in pictures."""
    if not (frame.format.has_palette or any(part.is_alpha for part in frame.format.components)):
        return frame.to_image(**size)
    image = Image.fromarray(frame.to_ndarray(format="rgba", **size))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)


def _thin(frames: Iterator[Any], fps: float, native_fps: float) -> Iterator[Any]:
    """The first frame of each interval of 1 / `fps` seconds; all frames if `fps` is 0."""
    start, last_slot = None, -1
    for index, frame in enumerate(frames):
        time = index / native_fps if frame.time is None else frame.time
        start = time if start is None else start
        slot = math.floor((time - start + 1e-3) * fps)  # some containers round to milliseconds
        if not fps or slot > last_slot:
            last_slot = slot
            yield frame
