"""Encode a folder of videos into a cache of latents and text states.

A clip is a video file or a folder of frames, and `NAME.txt` beside it is its caption. Run the same
command again to continue after a stop, or to take in new and changed clips.
"""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.progress import track

from toolkit.utils import ArgumentParser, UserError, device, image_size, number

from .base import Base
from .cache import Report, Settings, encode_folder
from .clips import Clip
from .codec import build_codec


def _parser() -> ArgumentParser:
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
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    base = Base.read(args.base) if args.base else Base.for_pixels(1 if args.pixels == "grey" else 3)
    codec = build_codec(base, args.base or "", device.select(args.device))
    settings = Settings(args.size, args.fps, args.max_frames)
    report = encode_folder(args.videos, args.cache, codec, settings, args.min_frames, _progress)
    _print_report(report, args.min_frames)
    if not report.clips:
        raise UserError(f"No clip in {args.videos} is usable. The reasons are listed above.")


def _progress(clips: Sequence[Clip]) -> Iterable[Clip]:
    return track(clips, "Encoding", transient=True) if sys.stdout.isatty() else clips


def _print_report(report: Report, min_frames: int) -> None:
    lines = [f"short: {name}: {n} of {min_frames} frames" for name, n in report.short.items()]
    lines += [f"broken: {name}: {reason}" for name, reason in report.broken.items()]
    for line in lines:
        print(line if line.isprintable() else ascii(line))
    captioned = sum(bool(clip["caption"]) for clip in report.clips)
    print(
        f"{len(report.clips)} clips ready ({report.reused} from before, {captioned} captioned), "
        f"{len(report.short)} too short, {len(report.broken)} broken."
    )
