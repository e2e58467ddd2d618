"""The command line of a training script."""

import argparse
import difflib
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

from .aliases import Size
from .errors import UserError

_EXAMPLES = """\
examples:
  %(prog)s --config-file quickstart
  %(prog)s --config-file my.yaml --num-gpus 8 --resume SOLVER.BASE_LR 0.4
  %(prog)s --config-file output/my/config.yaml --eval-only
"""

_NAMES_BY_KEY = {
    "SOLVER.BASE_LR": "lr learning_rate base_lr",
    "SOLVER.MAX_EPOCHS": "epochs epoch num_epochs n_epochs max_epochs num_train_epochs",
    "SOLVER.MAX_ITER": "iters iterations steps max_iter max_iters max_steps num_steps",
    "SOLVER.IMS_PER_BATCH": "batch batch_size batchsize bs",
    "SOLVER.WEIGHT_DECAY": "wd weight_decay",
    "SOLVER.WARMUP": "warmup warmup_iters warmup_steps warmup_epochs",
    "SOLVER.OPTIMIZER": "opt optim optimizer optimiser",
    "SOLVER.OPTIMIZER.ARGS.momentum": "momentum",
    "SOLVER.SCHEDULER": "sched scheduler lr_scheduler",
    "SOLVER.ACCUMULATION_STEPS": "accumulate_grad_batches gradient_accumulation_steps",
    "SOLVER.CLIP_GRAD_NORM": "clip_grad grad_clip max_grad_norm",
    "SOLVER.AMP.ENABLED": "amp fp16 bf16 mixed_precision",
    "DATALOADER.NUM_WORKERS": "workers num_workers",
    "DATASETS.TRAIN": "data data_dir data_path",
    "INPUT.SIZE": "img_size image_size imgsz",
    "MODEL.NAME": "model arch",
    "MODEL.WEIGHTS": "weights checkpoint",
    "MODEL.DEVICE": "device",
    "OUTPUT_DIR": "out output out_dir output_dir work_dir",
    "SEED": "seed",
}
USUAL_NAMES = {name: key for key, names in _NAMES_BY_KEY.items() for name in names.split()}
"""Our config key for each name that other training scripts use as a flag or a key."""


class ArgumentParser(argparse.ArgumentParser):
    """An argparse parser whose flags may come before, between or after `KEY VALUE` overrides.

    Flags cannot be abbreviated, and negative numbers such as `-1e-3` are read as values.

    Args:
        **kwargs: Arguments for `argparse.ArgumentParser`, except `allow_abbrev`.
    """

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("formatter_class", argparse.RawDescriptionHelpFormatter)
        super().__init__(allow_abbrev=False, **kwargs)
        # argparse's own pattern mistakes -1e-3 and -1,2 for flags.
        self._negative_number_matcher = re.compile(r"^-(\.?\d|inf$)")

    def add_overrides(self, description: str = "config overrides") -> None:
        """Accept config overrides, which the parsed arguments hold as the list `opts`.

        Args:
            description: The text that `--help` shows for the overrides.
        """
        self.add_argument(
            "opts", nargs="*", metavar="KEY VALUE", help=f"{description}; KEY=VALUE works too"
        )

    def add_config_file(self) -> None:
        """Require `--config-file`, and accept overrides of that config as `add_overrides` does."""
        text = "a YAML file, or a recipe's name"
        self.add_argument("--config-file", required=True, metavar="FILE", help=text)
        self.add_overrides()

    def add_processes(self, description: str) -> None:
        """Accept `--num-gpus N`, which may also be written `--num-procs N`.

        Args:
            description: The text that `--help` shows for the flag.
        """
        self.add_argument(
            "--num-gpus", "--num-procs", type=positive_int, default=1, metavar="N", help=description
        )

    def add_plugins(self) -> None:
        """Accept any number of `--plugin` flags, whose values become the list `plugin`."""
        text = "a file or module to load, such as one that the model needs"
        self.add_argument("--plugin", action="append", default=[], help=text)

    def add_overwrite(self) -> None:
        """Accept `--overwrite`, for a command that writes files."""
        text = "replace files even if they are not earlier results of the toolkit"
        self.add_argument("--overwrite", action="store_true", help=text)

    def parse_args(self, args: Iterable[str] | None = None, namespace: object = None) -> Any:
        """Parse a command line in which flags and positional arguments are mixed.

        Args:
            args: The words to parse. None means `sys.argv[1:]`.
            namespace: An object to store the values in. None makes a new `argparse.Namespace`.

        Returns:
            The namespace with the parsed values.

        Raises:
            SystemExit: After printing the help, or the usage and an error.
        """
        parsed, unknown = self.parse_known_intermixed_args(args, namespace)
        if unknown:
            hints = [self._flag_hint(word, hasattr(parsed, "opts")) for word in unknown]
            self.error(f"unrecognized arguments: {' '.join(unknown)}{''.join(hints)}")
        return parsed

    def _flag_hint(self, word: str, takes_overrides: bool) -> str:
        """Return a line that says what an unknown flag may have meant, or an empty string."""
        flag = word.partition("=")[0]
        if not flag.startswith("--"):
            return ""
        name = flag[2:].replace("-", "_")
        key = name if "." in name else USUAL_NAMES.get(name.lower())
        close = difflib.get_close_matches(flag, self._option_string_actions, 1, cutoff=0.75)
        if takes_overrides and key:
            return f"\nFor {flag}, write {key} VALUE, without dashes."
        if close:
            return f"\nFor {flag}, did you mean {close[0]}?"
        if takes_overrides:
            return f"\nIf {flag} is a setting of the config, write it as KEY VALUE, without dashes."
        return ""


def refuse_conflicting_flags(args: object) -> None:
    """Check the flags of a training command. A script's own parser may lack some of them."""
    if getattr(args, "eval_only", False) and getattr(args, "resume_from", None):
        raise UserError("--eval-only takes its checkpoint as MODEL.WEIGHTS, not --resume-from.")


def number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    """Make an argparse type that accepts a finite number in a range.

    Args:
        kind: `int` or `float`.
        lowest: The smallest value that is accepted.
        highest: The largest value that is accepted.

    Returns:
        A function to pass as `type` to `add_argument`.
    """

    def parse(text: str) -> Any:
        value = kind(text)
        if not (lowest <= value <= highest and math.isfinite(value)):
            limit = f"{lowest} to {highest}" if highest < math.inf else f"at least {lowest}"
            raise argparse.ArgumentTypeError(f"expected {limit}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse shows this name in its errors
    return parse


positive_int = number(int, 1)


def image_size(text: str) -> Size:
    """An argparse type for a size in pixels.

    Args:
        text: One side, such as `512`, or the height and the width, such as `320x512`.

    Returns:
        The height and the width.

    Raises:
        argparse.ArgumentTypeError: If a side is not between 1 and 4096.
        ValueError: If a side is not a whole number.
    """
    sides = [number(int, 1, 4096)(side) for side in text.lower().split("x", 1)]
    return sides[0], sides[-1]


def default_argument_parser(**kwargs: object) -> ArgumentParser:
    """Make the parser of `toolkit train`, for a script to use or to extend.

    Args:
        **kwargs: Arguments for `argparse.ArgumentParser`, such as `description`.

    Returns:
        A parser whose result has `config_file`, `opts`, `resume`, `resume_from`, `eval_only`,
            `debug`, `stop_at`, `num_gpus`, `num_machines`, `machine_rank` and `dist_url`.
    """
    kwargs.setdefault("description", "Train or evaluate the model that a config describes.")
    kwargs.setdefault("epilog", _EXAMPLES)
    parser = ArgumentParser(**kwargs)
    add = parser.add_argument
    parser.add_config_file()
    add("--resume", action="store_true", help="continue the run in OUTPUT_DIR, if there is one")
    add(
        "--resume-from",
        metavar="CHECKPOINT",
        help="continue another run's checkpoint in OUTPUT_DIR",
    )
    add(
        "--stop-at", metavar="LENGTH", help="save, validate and stop at 500, 2ep or 25%% of the run"
    )
    add("--eval-only", action="store_true", help="score MODEL.WEIGHTS, or else the run's weights")
    add(
        "--debug", action="store_true", help="run a few steps in one process and a temporary folder"
    )
    parser.add_processes("processes per machine; without a GPU they run on the CPU")
    add(
        "--num-machines",
        "--num_shards",
        type=positive_int,
        default=1,
        metavar="M",
        help="the number of machines in the job",
    )
    add(
        "--machine-rank",
        "--shard_id",
        type=int,
        default=0,
        metavar="R",
        help="this machine's number, from 0 to M-1",
    )
    add("--dist-url", default="auto", metavar="URL", help="tcp://HOST:PORT of machine 0")
    return parser
