"""Write a model folder that `VIDEO.BASE` can name.

Given a checkpoint, the new folder holds the trained model. Given a 2-D model folder, it holds that
model with untrained temporal layers. With --deflate, it holds only the 2-D layers of the source.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from toolkit.engine import load_task
from toolkit.utils import ArgumentParser, UserError, exit_status

from .base import Base, load_unet, save_folder
from .task import VideoTask


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="toolkit video-convert", description=__doc__)
    add = parser.add_argument
    add("source", help="a run's folder, a checkpoint or a model folder")
    add("folder", type=Path, help="the new folder")
    add("--deflate", action="store_true", help="leave the temporal layers out")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="the type of the stored weights (default: float32)",
    )
    parser.add_plugins()
    parser.add_overrides("config overrides, such as VIDEO.BASE if that folder has moved")
    args = parser.parse_args(argv)
    source = Path(args.source)
    if source.is_dir() and not (source / "config.yaml").exists():
        base = Base.read(source)
        model = load_unet(source, temporal=not args.deflate)
    else:
        task = load_task(args.source, ["video", *args.plugin], args.opts)
        if not isinstance(task, VideoTask):
            raise UserError(f"{source} is from the task {task.cfg.TASK.NAME}, not video.")
        base = task.base
        model = task.model
        source = Path(task.cfg.VIDEO.BASE)
    save_folder(args.folder, model, base, source, not args.deflate, getattr(torch, args.dtype))
    print(f"Wrote {args.folder}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
