"""Encode a folder of videos into a cache of latents and text states.

A clip is a video file or a folder of frames, and `NAME.txt` beside it is its caption. Run the same
command again to continue after a stop, or to take in new and changed clips.
"""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from rich.progress import track
from torch import Tensor

from toolkit.utils import (
    ArgumentParser,
    UserError,
    device,
    digest,
    exit_status,
    file_io,
    image_size,
    number,
    require,
)

from .base import Base
from .cache import FORMAT, clip_path, differences, open_tensors, read_settings
from .clips import Clip, find_clips
from .codec import Codec, build_codec

_GROUP = 16


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="toolkit video-encode", description=__doc__)
    add = parser.add_argument
    add("videos", type=Path, help="the folder to search, with its subfolders")
    add("cache", type=Path, help="the folder to write")
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--base", type=Path, help="the model folder that will be trained")
    model.add_argument("--pixels", choices=("grey", "rgb"), help="for a new model of pixels")
    add("--size", type=image_size, default="512", help="SIDE or HEIGHTxWIDTH (default: 512)")
    add("--fps", type=number(float, 0), default=0.0, help="thin faster videos to this rate")
    add("--min-frames", type=number(int, 1), default=2, help="leave out shorter clips (default: 2)")
    add("--max-frames", type=number(int, 1), default=0, help="keep only the start of longer clips")
    add("--device", default="auto", help="as for MODEL.DEVICE")
    args = parser.parse_args(argv)
    base = Base.read(args.base) if args.base else Base.for_pixels(1 if args.pixels == "grey" else 3)
    codec = build_codec(base, args.base, device.select(args.device))
    clips = find_clips(args.videos)
    if not clips:
        raise UserError(
            f"{args.videos} holds no clips. Give a folder of videos, or of folders of frames."
        )
    _open_cache(codec, args)
    _encode_clips(clips, codec, args)


def _open_cache(codec: Codec, args: Namespace) -> None:
    """Start a cache, or make sure that an earlier one was encoded in the same way."""
    cache = args.cache
    blank = codec.blank(codec.latent_size(args.size, "--size"))
    wanted = {"size": list(args.size), "fps": args.fps, "max_frames": args.max_frames}
    wanted |= codec.identity | {"format": FORMAT}
    if not (cache.is_file() or any(cache.glob("[!.]*"))):
        file_io.write_text(cache / "settings.json", json.dumps(wanted, indent=1))
    for change in differences(read_settings(cache), wanted):
        raise UserError(
            f"{cache} was encoded with another {change}. Give the same, or a new folder."
        )
    _write(cache / "blank.safetensors", blank, codec.empty_text)


def _encode_clips(clips: list[Clip], codec: Codec, args: Namespace) -> None:
    """Bring the cache up to date with the clips, and print what became of them."""
    ready = []
    short = {}
    broken = {}
    reused = 0
    shown = track(clips, "Encoding", transient=True) if sys.stdout.isatty() else clips
    for clip in shown:
        try:
            caption = clip.caption()
            stamps = [
                (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in clip.files
            ]
            key = digest(json.dumps([clip.name, caption, stamps]).encode())
            path = clip_path(args.cache, key)
            stored = _stored_frames(path)
            frames = stored or _encode_clip(clip, path, codec, args)
        except (UserError, OSError) as error:
            broken[clip.name] = str(error)
            print(f"broken: {clip.name!r}: {str(error)!r}")
            continue
        if frames < args.min_frames:
            short[clip.name] = frames
            print(f"short: {clip.name!r}: {frames} of {args.min_frames} frames")
        else:
            ready.append({"name": clip.name, "key": key, "caption": caption, "frames": frames})
            reused += stored > 0
    index = {"clips": ready, "short": short, "broken": broken}
    file_io.write_text(args.cache / "index.json", json.dumps(index, indent=1))
    captioned = sum(bool(entry["caption"]) for entry in ready)
    print(
        f"{len(ready)} clips ready ({reused} from before, {captioned} captioned), "
        f"{len(short)} too short, {len(broken)} broken."
    )
    if not ready:
        raise UserError(f"No clip in {args.videos} is usable. The reasons are listed above.")


def _stored_frames(path: Path) -> int:
    """Return the number of frames in a clip's file, or 0 if that is missing or truncated."""
    with suppress(UserError), open_tensors(path) as file:
        return file.get_slice("latents").get_shape()[0]
    return 0


def _encode_clip(clip: Clip, path: Path, codec: Codec, args: Namespace) -> int:
    """Write a clip's file, and return its number of frames."""
    frames = islice(clip.frames(args.size, codec.colors, args.fps), args.max_frames or None)
    parts = []
    while group := list(islice(frames, _GROUP)):  # A long video may not fit in memory.
        parts.append(codec.encode(torch.stack(group)).cpu())
    if not parts:
        raise UserError("it has no frames")
    _write(path, torch.cat(parts), codec.encode_text([clip.caption()])[0])
    return sum(map(len, parts))


def _write(path: Path, latents: Tensor, text: Tensor) -> None:
    tensors = {"latents": latents.cpu().contiguous(), "text": text.cpu().contiguous()}
    file_io.write_bytes(path, require("safetensors.torch", extra="video").save(tensors))


if __name__ == "__main__":
    sys.exit(exit_status(main))
