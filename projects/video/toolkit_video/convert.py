"""Write a model folder that `VIDEO.BASE` can name.

From a checkpoint, it holds the trained model. From a 2-D model folder, it holds that model,
inflated. With --deflate it holds only the 2-D layers of either.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from toolkit.utils import ArgumentParser, UserError, exit_status

from .base import Base, load_unet, save_folder
from .commands import add_checkpoint_options, load_video_task


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m toolkit_video.convert", description=__doc__)
    add = parser.add_argument
    add("source", help="a final or best checkpoint, or a model folder")
    add("folder", type=Path, help="the new folder")
    add("--deflate", action="store_true", help="leave the temporal layers out")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add_checkpoint_options(parser)
    args = parser.parse_args(argv)
    source = Path(args.source)
    if (source / "last_checkpoint").exists():
        raise UserError(f"{source} is a run. Name a checkpoint in it, such as model_final.pth.")
    if source.is_dir():
        base, model = Base.read(source), load_unet(source, temporal=not args.deflate)
    else:
        task = load_video_task(args.source, args.plugin, args.opts)
        base, model, source = task.base, task.model, Path(task.cfg.VIDEO.BASE)
    save_folder(args.folder, model, base, source, not args.deflate, getattr(torch, args.dtype))
    print(f"Wrote {args.folder}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
