"""`toolkit sample`, for any task that has the method `write_samples`."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from toolkit.utils import ArgumentParser, SampleRequest, UserError, image_size, number


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="toolkit sample",
        description="Draw samples from a generative model. A flag that is left out takes its\n"
        "value from the run's config, and a flag that does not apply to the model is refused.",
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a final or best checkpoint")
    add("-o", "--output", type=Path, help="a new or empty folder, or a .gif, .mp4 or .txt file")
    add("--count", type=int, metavar="N", help="default: 64 images, or one for each prompt")
    add("--seed", type=int, default=0, help="the seed of the random draws (default: 0)")
    add("--steps", type=number(int, 1), metavar="N", help="the number of sampler steps")
    add("--guidance", type=number(float, 0), help="the strength of guidance; 1 means none")
    add("--size", type=image_size, help="SIDE or HEIGHTxWIDTH")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="samples at a time in each process (default: 64)",
    )
    add(
        "--num-gpus",
        "--num-procs",
        type=int,
        default=1,
        metavar="N",
        help="the number of processes",
    )
    add("--plugin", action="append", default=[], help="a file or module that the model needs")
    add = parser.add_argument_group("conditions", "Repeat a flag to cycle through it.").add_argument
    add("--class", dest="labels", action="append", metavar="NAME", help="default: each in turn")
    add(
        *("--prompt", "--text"),
        dest="prompts",
        action="append",
        metavar="TEXT",
        help="a caption, or a text to continue",
    )
    add(
        *("--image", "--hint"),
        dest="images",
        action="append",
        type=Path,
        metavar="FILE",
        help="an image to condition on, or a clip's first frame",
    )
    add = parser.add_argument_group("clips").add_argument
    add("--mask", type=Path, metavar="FILE", help="white where the image is to be repainted")
    add("--frames", type=number(int, 1, 1024), metavar="N", help="the number of frames in a clip")
    add("--fps", type=number(float, 0.1, 100), help="frames per second")
    add("--scheduler", metavar="NAME", help="the solver, such as dpm_solver or ddim")
    add("--negative-prompt", metavar="TEXT", help="a caption to steer away from")
    add("--hint-guidance", type=number(float, 0), help="for a generated hint (default: --guidance)")
    add = parser.add_argument_group("text").add_argument
    add(
        "--max-tokens",
        "--max-new-tokens",
        type=number(int, 1),
        metavar="N",
        help="the most tokens to generate",
    )
    add("--temperature", type=number(float, 0), help="0 takes the likeliest token")
    add("--top-k", type=number(int, 0), metavar="K", help="draw from the K likeliest; 0 is all")
    add(
        "--top-p",
        type=number(float, 1e-6, 1),
        metavar="P",
        help="draw from the likeliest tokens that together have probability P",
    )
    parser.add_overrides()
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    if any(
        value is not None and value < 1 for value in (args.count, args.batch_size, args.num_gpus)
    ):
        raise UserError("--count, --batch-size and --num-gpus must be 1 or more.")
    names = (Path(f"samples-{n}" if n > 1 else "samples") for n in itertools.count(1))
    args.output_is_default = args.output is None
    args.output = (args.output or next(name for name in names if not name.exists())).expanduser()
    if args.output.is_dir() and any(args.output.iterdir()):
        raise UserError(
            f"{args.output} exists and is not an empty folder. Choose another --output."
        )
    given = {field.name: vars(args)[field.name] for field in dataclasses.fields(SampleRequest)}
    request = SampleRequest(**{name: value for name, value in given.items() if value is not None})

    from toolkit.engine import launch

    launch(_write, args.num_gpus, args=(args.checkpoint, args.plugin, args.opts, request))


def _write(checkpoint: str, plugins: list[str], opts: list[str], request: SampleRequest) -> None:
    from toolkit.engine import load_task

    task = load_task(checkpoint, plugins, opts)
    if not callable(write := getattr(task, "write_samples", None)):
        raise UserError(f"{checkpoint} holds a {task.cfg.TASK.NAME} task, which cannot sample.")
    write(request)
