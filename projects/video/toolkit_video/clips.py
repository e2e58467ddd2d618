"""Finding and decoding a user's clips: video files, folders of frames, and their captions."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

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


class Clip(NamedTuple):
    """A video file, or a folder of frames.

    Attributes:
        name: its path below the data folder. That of a folder ends in a slash.
        files: the video file, or the frames in order.
        captions: the caption files found for it, of which there should be one at most.
    """

    name: str
    files: list[Path]
    captions: list[Path]

    def caption(self) -> str:
        """The caption on one line; empty if there is none."""
        texts = {
            " ".join(file_io.read_text(path, _MAX_CAPTION_BYTES).split()) for path in self.captions
        }
        if len(texts) > 1:
            names = " and ".join(path.name for path in self.captions)
            raise UserError(f"its captions {names} differ. Keep one.")
        return next(iter(texts), "")

    def frames(self, size: Sequence[int], colors: int, fps: float = 0) -> Iterator[Tensor]:
        """Yield uint8 frames (C, H, W). A video file faster than `fps` is thinned to that rate."""
        is_folder = self.name.endswith("/")
        images = map(read_image, self.files) if is_folder else _decode(self.files[0], fps)
        return (fit(image, size, colors) for image in images)


def find_clips(root: Path) -> list[Clip]:
    """All clips at or below `root`, by name."""
    captions = defaultdict(list)
    for path in map(Path, find_files(root, [".txt"])):
        captions[path.parent, path.stem.casefold()].append(path)

    def captions_of(*stems: Path) -> list[Path]:
        return [path for stem in stems for path in captions[stem.parent, stem.name.casefold()]]

    clips = []
    stems = set()
    for path in map(Path, find_files(root, VIDEO_SUFFIXES)):
        require("av", extra="video")
        stem = path.with_suffix("")
        stems.add(stem)
        clips.append(Clip(path.relative_to(root).as_posix(), [path], captions_of(stem, path)))
    # A picture that is named like a video is its thumbnail.
    frames = (path for path in map(Path, find_images(root)) if path.with_suffix("") not in stems)
    for folder, files in groupby(frames, lambda path: path.parent):
        name = folder.relative_to(root).as_posix()
        found = captions_of(folder, folder / "caption")
        clips.append(Clip(f"{name}/", sorted(files, key=_natural_order), found))
    return sorted(clips)


def _natural_order(path: Path) -> list[tuple[str, int]]:
    """Puts `2.png` before `10.png`."""
    pairs = re.findall(r"(\D*)(\d*)", path.name.casefold())
    return [(text, int(digits or -1)) for text, digits in pairs]


def fit(image: Image.Image, size: Sequence[int], colors: int) -> Tensor:
    """Resize a picture and crop it at its centre. Return it as uint8 (C, H, W)."""
    image = image.convert("L" if colors == 1 else "RGB")
    return pil_to_tensor(ImageOps.fit(image, (size[1], size[0])))


def _decode(path: Path, fps: float) -> Iterator[Image.Image]:
    """Yield the first frame of each interval of 1 / `fps` seconds, or all frames if `fps` is 0."""
    av = require("av", extra="video")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        with av.open(str(path.absolute()), options=options, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise UserError("it has no video stream")
            stream = container.streams.video[0]
            start = None
            last_slot = -1
            for index, frame in enumerate(container.decode(stream)):
                time = index / (stream.guessed_rate or 25) if frame.time is None else frame.time
                start = time if start is None else start
                slot = math.floor((time - start + 1e-3) * fps)  # Some files round to milliseconds.
                if not fps or slot > last_slot:
                    last_slot = slot
                    yield _as_viewed(frame, stream.sample_aspect_ratio or 1)
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"cannot decode it: {error.strerror or error}") from None


def _as_viewed(frame: Any, stretch: float) -> Image.Image:
    """Return a decoded frame with square pixels, on white, and turned as a phone recorded it."""
    width = round(frame.width * stretch)
    if frame.format.has_palette or any(part.is_alpha for part in frame.format.components):
        image = Image.fromarray(frame.to_ndarray(width=width, format="rgba"))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    else:
        image = frame.to_image(width=width)
    return image.rotate(frame.rotation, expand=True)
