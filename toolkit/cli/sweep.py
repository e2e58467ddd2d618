"""`toolkit sweep`."""

import argparse
import gc
import sys

from toolkit.utils import ArgumentParser, UserError, signals
from toolkit.utils.arguments import positive_int

from .slurm.site import add_slurm_flags, refuse_slurm_flags, site_from_flags
from .study.sweep_file import load_sweep

_EXAMPLES = """\
examples:
  %(prog)s --config-file quickstart SOLVER.BASE_LR 0.1,0.01 SEED 0,1,2
  %(prog)s --config-file quickstart --draws 20 SOLVER.BASE_LR 'loguniform(1e-3,1)'
  %(prog)s --config-file studies/prune_fashion_mnist --prune
  %(prog)s --config-file studies/optimizers --slurm --jobs 8 --time 30

Run the same command again to skip the finished trials and resume the others.
"""


def main(argv: list[str]) -> int:
    parser = ArgumentParser(
        prog="toolkit sweep",
        description="Train a grid or random draws of configs.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add(
        "--config-file",
        required=True,
        metavar="FILE",
        help="a config or a NAME.sweep.yaml file, by its path or its shipped name",
    )
    add("--draws", type=positive_int, metavar="N", help="try N random settings, not the whole grid")
    add("--draw-seed", type=int, metavar="S", help="chooses the draws (default: 0)")
    add(
        "--jobs",
        type=positive_int,
        metavar="N",
        help="trials at a time (default: one per GPU, or else per core; 16 on Slurm)",
    )
    parser.add_processes("processes per trial")
    modes = parser.add_mutually_exclusive_group().add_argument
    modes("--prune", action="store_true", help="stop the worse trials early, by validation scores")
    modes("--eval-only", action="store_true", help="score the finished trials on DATASETS.TEST")
    add("--skip-check", action="store_true", help="do not try a trial's start beforehand")
    # On Slurm, the job that follows a rung's array repeats the command with that rung's number.
    add("--after-rung", type=int, default=-1, help=argparse.SUPPRESS)
    add("--dry-run", action="store_true", help="check and list the trials, and start none")
    add("--slurm", action="store_true", help="submit the trials as a Slurm array")
    add_slurm_flags(parser)
    parser.add_overrides("KEY A,B,C varies a key, and KEY VALUE fixes one")
    args = parser.parse_args(argv)
    site = site_from_flags(args) if args.slurm else None
    if not site:
        refuse_slurm_flags(args)
    sweep = load_sweep(args.config_file)
    sweep.override(args.opts)
    sweep.draws = args.draws or sweep.draws
    if args.draw_seed is not None:
        sweep.draw_seed = args.draw_seed
    if not (sweep.grid or sweep.cases):
        raise UserError("Nothing varies. Give a key several values, such as SEED 0,1,2.")
    sweep.check_early()

    can_fork = sys.platform == "linux" and "torch" not in sys.modules
    # The garbage collector would waste time on the many lasting objects of these imports. Once
    # they are frozen, it also does not write to their pages, which a forked trial would then copy.
    gc.disable()
    import torch
    from PIL import Image

    if can_fork:
        # Importing a plugin could start torch's thread pool, and a forked trial would then hang.
        torch.set_num_threads(1)
    # Every forked trial would otherwise import this, and Pillow's formats, for itself.
    import toolkit.engine.writers.tensorboard  # noqa: F401

    from .study.runner import SweepRunner

    Image.preinit()
    gc.freeze()
    gc.enable()
    runner = SweepRunner(sweep, args, ["sweep", *argv], site, can_fork)
    with signals.deferred():
        return runner.run()
