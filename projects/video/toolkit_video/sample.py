"""Generate clips from a checkpoint, with guided DDIM.

Several prompts give one grid, side by side. Options that are left out follow the run's config.
"""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from toolkit.utils import ArgumentParser, UserError, device, exit_status, require, seeding

from .batches import read_prompts
from .commands import add_checkpoint_options, frame_size, load_video_task, number
from .media import FORMATS, tile, write_clip

_MAX_FRAMES = 1024


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m toolkit_video.sample", description=__doc__)
    add = parser.add_argument
    add("checkpoint", help="a final or best checkpoint")
    add("--output", type=Path, required=True, help="a .gif or .mp4 file")
    add("--prompt", action="append", help="a caption; may be repeated")
    add("--hint", action="append", type=Path, default=[], help="the first frame; else it is drawn")
    add("--mask", type=Path, help="a picture that is white where the hint is to be painted anew")
    add("--frames", type=number(int, 1, _MAX_FRAMES))
    add("--size", type=frame_size, help="SIDE or HEIGHTxWIDTH")
    add("--steps", type=number(int, 1))
    add("--guidance", type=number(float, 0))
    add("--fps", type=number(float, 0.1, 100))
    add("--seed", type=int, default=0)
    add_checkpoint_options(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    kind = args.output.suffix.lower().removeprefix(".")
    if kind not in FORMATS or args.output.is_dir():
        raise UserError(f"--output is {args.output}. Give a file that ends in .gif or .mp4.")
    if kind == "mp4":
        require("av", extra="video")
    task = load_video_task(args.checkpoint, args.plugin, args.opts)
    video, amp = task.cfg.VIDEO, task.cfg.SOLVER.AMP
    shape = (args.frames or video.FRAMES, video.HINT_SPACING)
    size = args.size or tuple(task.info["image_size"])
    prompts = read_prompts(args.prompt or [""], args.hint, *shape, size, task.codec, args.mask)
    chosen = {name: vars(args)[name] for name in ("steps", "guidance")}
    animator = dataclasses.replace(
        task.animator(), **{name: value for name, value in chosen.items() if value is not None}
    )
    place = task.codec.device
    half = amp.ENABLED and place != torch.device("cpu")
    if not half:
        task.float()  # frozen weights may be stored in a half type
    dtype = torch.float16 if half and amp.DTYPE == "float16" else device.half_dtype(place)
    with torch.no_grad(), torch.autocast(place.type, dtype, enabled=half):
        clips = [
            animator.follow(prompt, seeding.derive_seed(args.seed, index))
            for index, prompt in enumerate(prompts)
        ]
    write_clip(args.output, tile(torch.stack(clips), columns=8), args.fps or video.SAMPLE.FPS)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
