"""`toolkit sample`, for any task that has the method `write_samples`."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from toolkit.utils import ArgumentParser, SampleRequest, UserError, allocator, number

_DESCRIPTION = """\
Draw samples from a generative model. Each kind of model has further flags of its
own, whose defaults are in the run's config. To list them: %(prog)s CHECKPOINT --help
"""
_EXAMPLES = """\
examples:
  %(prog)s output/images/model_final.pth --class cat --count 16 --steps 20 --guidance 2
  %(prog)s output/clips/model_final.pth --prompt "a dancer" --hint first.png -o dance.mp4
  %(prog)s output/text/model_final.pth --prompt "Once upon a time" --temperature 0.8
"""


class _Parser(ArgumentParser):
    """The flags that every model takes."""

    def __init__(self) -> None:
        super().__init__(
            prog="toolkit sample", description=_DESCRIPTION, epilog=_EXAMPLES, add_help=False
        )
        add = self.add_argument
        add("checkpoint", nargs="?", metavar="CHECKPOINT", help="a run's folder, or a checkpoint")
        add("-h", "--help", action="store_true", help="show this, with the flags of CHECKPOINT")
        add("-o", "--output", type=Path, help="a new or empty folder, or a file for clips or text")
        add("--count", type=number(int, 1), help="default: 64 images, or one for each prompt")
        add("--seed", type=int, default=0, help="the seed of the random draws (default: 0)")
        self.add_processes("how many processes")
        self.add_plugins()
        self.add_overwrite()
        self.add_overrides()

    def unknown_flags(self, argv: Sequence[str]) -> list[str]:
        flags = {word.partition("=")[0] for word in argv if re.match(r"--[\w-]+(=|$)", word)}
        return sorted(flags - self._option_string_actions.keys())

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `toolkit sample CHECKPOINT --help`.")


def main(argv: Sequence[str]) -> None:
    # The task's flags are not known before it is loaded. Accept any flag for now, so that its value
    # is not taken for the checkpoint or an override.
    parser = _Parser()
    for flag in parser.unknown_flags(argv):
        parser.add_argument(flag, nargs="?", dest="unknown")
    request = parser.parse_args(argv, SampleRequest())
    if request.checkpoint is None:
        if not request.help:
            parser.error("Name a checkpoint")
        _Parser().print_help()
        return
    names = (Path(f"samples-{n}" if n > 1 else "samples") for n in itertools.count(1))
    output = (request.output or next(name for name in names if not name.exists())).expanduser()
    if output.is_dir() and any(output.iterdir()):
        raise UserError(f"{output} exists and is not an empty folder. Choose another --output.")

    from toolkit.engine import launch

    launch(_write, request.num_gpus, args=(argv, request, output))


def _write(argv: Sequence[str], known: SampleRequest, output: Path) -> None:
    from toolkit.engine import load_task
    from toolkit.modeling.cpu_kernels.inference import fast_inference
    from toolkit.utils.overwriting import protecting_files

    allocator.tune()
    task = load_task(known.checkpoint, known.plugin, known.opts)
    write = getattr(task, "write_samples", None)
    if write is None:
        raise UserError(
            f"{known.checkpoint} holds a {task.cfg.TASK.NAME} task, which cannot sample."
        )
    parser = _Parser()
    add_flags = getattr(task, "add_sample_flags", None)
    if add_flags:
        add_flags(parser)
    if known.help:
        parser.print_help()
        return
    for flag in parser.unknown_flags(argv):
        parser.error(f"{flag} does not apply to this model")
    request = parser.parse_args(argv, SampleRequest())
    request.output, request.output_is_default = output, request.output is None
    with fast_inference(task, task.cfg), protecting_files(request.overwrite, output):
        write(request)
