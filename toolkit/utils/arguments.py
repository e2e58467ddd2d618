"""The command line of a training script."""

import argparse
import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from .errors import UserError

_EXAMPLES = """\
examples:
  %(prog)s --config-file quickstart
  %(prog)s --config-file my.yaml --num-gpus 8 --resume SOLVER.BASE_LR 0.4
  %(prog)s --config-file output/my/config.yaml --eval-only
"""


class ArgumentParser(argparse.ArgumentParser):
    """A parser whose flags may come before, between or after `KEY VALUE` overrides."""

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        super().__init__(allow_abbrev=False, **kwargs)
        # argparse's own pattern takes -1e-3 and -1,2 for flags.
        self._negative_number_matcher = re.compile(r"^-(\.?\d|inf$)")

    def add_overrides(self, description: str = "config overrides") -> None:
        """Accept config overrides, which arrive as the list `opts`."""
        self.add_argument(
            "opts", nargs="*", metavar="KEY VALUE", help=f"{description}; KEY=VALUE works too"
        )

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        return self.parse_intermixed_args(None if args is None else list(args), namespace)


@dataclasses.dataclass(frozen=True)
class TrainFlags:
    """What a training command was asked to do."""

    config_file: str = ""
    opts: Sequence[str] = ()
    resume: bool = False
    resume_from: str | None = None
    eval_only: bool = False
    debug: bool = False

    def __post_init__(self) -> None:
        if self.eval_only and self.resume_from:
            raise UserError("--eval-only takes its checkpoint as MODEL.WEIGHTS, not --resume-from.")

    @classmethod
    def of(cls, args: argparse.Namespace | None) -> Self:
        """From parsed arguments, which may have other flags too, or lack some of these."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: getattr(args, name) for name in names if hasattr(args, name)})


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite `int` or `float` in a range."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (lowest <= value <= highest and math.isfinite(value)):
            limit = f"{lowest} to {highest}" if highest < math.inf else f"at least {lowest}"
            raise argparse.ArgumentTypeError(f"expected {limit}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in errors
    return parse


def image_size(text: str) -> tuple[int, int]:
    """An argparse type for `512` or `320x512`, which gives the height and the width."""
    sides = [number(int, 1, 4096)(side) for side in text.lower().split("x", 1)]
    return sides[0], sides[-1]


def default_argument_parser(**kwargs: Any) -> ArgumentParser:
    """The parser of `toolkit train`, for a script to use or extend. `kwargs` go to argparse."""
    kwargs.setdefault("description", "Train or evaluate the model that a config describes.")
    kwargs.setdefault("epilog", _EXAMPLES)
    parser = ArgumentParser(**kwargs)
    add = parser.add_argument
    add("--config-file", required=True, metavar="FILE", help="a YAML file, or a recipe's name")
    add("--resume", action="store_true", help="continue from OUTPUT_DIR, or start if it is new")
    add("--resume-from", metavar="CHECKPOINT", help="branch a run's full state into OUTPUT_DIR")
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS, else the last checkpoint")
    add("--debug", action="store_true", help="a few batches, one process, a throw-away folder")
    add(
        "--num-gpus",
        "--num-procs",
        type=positive_int,
        default=1,
        metavar="N",
        help="processes per machine; without a GPU they run on the CPU",
    )
    add(
        "--num-machines",
        "--num_shards",
        type=positive_int,
        default=1,
        metavar="M",
        help="machines in the job",
    )
    add("--machine-rank", "--shard_id", type=int, default=0, metavar="R", help="from 0 to M-1")
    add("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")
    parser.add_overrides()
    return parser
