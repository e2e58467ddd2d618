"""Write samples from a checkpoint: `python -m toolkit_diffusion.sample CHECKPOINT --output DIR`."""

import argparse
import csv
import io
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from toolkit.engine import launch, load_task
from toolkit.utils import ArgumentParser, UserError, comm, did_you_mean, exit_status, file_io

from .data import Batch
from .generative import GenerativeTask
from .pictures import POINT_SHAPE, Gallery, save_png, to_uint8

_FLAGS = {"label": "--class", "text": "--text", "source": "--image"}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="python -m toolkit_diffusion.sample",
        description="Write numbered PNG files and grid.png. A sample depends only on the seed and "
        "its number, not on the batch size or the number of processes.",
    )
    add = parser.add_argument
    add("checkpoint", help="of a diffusion or HSIVI run")
    add("--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    add("--count", type=int, default=64, metavar="N", help="samples to draw (default: 64)")
    add("--seed", type=int, default=0)
    add("--batch-size", type=int, default=64, metavar="N", help="in each process (default: 64)")
    add("--num-gpus", "--num-procs", type=int, default=1, metavar="N", help="processes")
    add("--plugin", action="append", default=[], help="a plugin that the checkpoint needs")
    repeated = parser.add_argument_group("conditions", "Repeat a flag to cycle through its values.")
    for name, metavar, text in (
        ("label", "NAME", "a class name or number (default: each class in turn)"),
        ("text", "CAPTION", "for a model with a text encoder"),
        ("source", "FILE", "for a model that is conditioned on an image"),
    ):
        repeated.add_argument(_FLAGS[name], dest=name, action="append", metavar=metavar, help=text)
    parser.add_overrides("config overrides, such as SAMPLING.STEPS 20")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(argv)
    if min(args.count, args.batch_size, args.num_gpus) < 1:
        raise UserError("--count, --batch-size and --num-gpus must be 1 or more.")
    if args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir())):
        raise UserError(
            f"{args.output} exists and is not an empty folder. Choose another --output."
        )
    launch(write_samples, args.num_gpus, args=(args,))


def write_samples(args: argparse.Namespace) -> None:
    task = load_task(args.checkpoint, args.plugin, args.opts)
    if not isinstance(task, GenerativeTask):
        raise UserError(
            f"{args.checkpoint} holds a {task.cfg.TASK.NAME} task, which cannot sample."
        )
    indices = comm.shard(args.count)
    numbers, gallery = iter(indices), Gallery(indices)
    for _, samples in task.samples(indices, args.seed, args.batch_size, _conditions(task, args)):
        gallery.add(samples)
        if task.shape != POINT_SHAPE:
            for pixels in to_uint8(samples):
                save_png(pixels, args.output / f"{next(numbers):06d}.png")
    gallery.save(args.output / "grid.png", len(args.label or task.classes))
    points = gallery.gather().flatten(1) if task.shape == POINT_SHAPE else None
    if comm.is_main_process():
        if points is not None:
            _write_points(points, args.output / "points.csv")
        print(f"Wrote {args.count} samples and grid.png to {args.output}")


def _conditions(task: GenerativeTask, args: argparse.Namespace) -> Callable[[range], Batch]:
    for name, flag in _FLAGS.items():
        if getattr(args, name) and name not in task.reads:
            raise UserError(f"This model is not conditioned on what {flag} gives. Leave it out.")
        if not getattr(args, name) and name in task.reads - {"label"}:
            raise UserError(f"This model needs {flag}.")
    labels = [_class_index(name, task.classes) for name in args.label or ()]
    sources = [task.spec.preprocess(path) for path in args.source or ()]

    def conditions(indices: range) -> Batch:
        batch = dict(task.conditions(indices))
        if labels:
            batch["label"] = torch.tensor([labels[i % len(labels)] for i in indices])
        if args.text:
            batch["text"] = [args.text[i % len(args.text)] for i in indices]
        if sources:
            batch["source"] = torch.stack([sources[i % len(sources)] for i in indices])
        return batch

    return conditions


def _class_index(name: str, classes: list[str]) -> int:
    numbers = [str(number) for number in range(len(classes))]
    for spellings, wanted in (classes, name), ([c.lower() for c in classes], name.lower()):
        if wanted in spellings:
            return spellings.index(wanted)
    if name in numbers:
        return int(name)
    raise UserError(f"--class: the model has no class {name!r}. {did_you_mean(name, classes)}")


def _write_points(points: Tensor, path: Path) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([("x", "y"), *points.tolist()])
    file_io.write_text(path, text.getvalue())


if __name__ == "__main__":
    sys.exit(exit_status(main))
