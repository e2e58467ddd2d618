"""Encode a folder of videos into a cache of latents and text states.

A clip is a video file or a folder of frames, and `NAME.txt` beside it is its caption. Run the same
command again to continue after a stop, or to take in new and changed clips.
"""

from collections.abc import Sequence
from pathlib import Path

from toolkit.utils import ArgumentParser, device, image_size, number

from .base import Base
from .cache import Settings, encode_folder
from .codec import build_codec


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
    codec = build_codec(base, args.base or "", device.select(args.device))
    settings = Settings(args.size, args.fps, args.max_frames)
    encode_folder(args.videos, args.cache, codec, settings, args.min_frames)
