"""Process-wide settings that make training faster."""

import argparse
import gc

from toolkit.config import CfgNode
from toolkit.config.resolving import resolve_components
from toolkit.utils import allocator
from toolkit.utils.arguments import refuse_conflicting_flags


def default_setup(cfg: CfgNode, args: argparse.Namespace | None = None) -> None:
    """Check the flags and the config's components, and tune this process for training.

    The tuning changes glibc's memory allocator, unless a `MALLOC_*` variable is set, and exempts
    all existing objects from garbage collection. Both affect the whole process, so the constructor
    of `DefaultTrainer` leaves this call to the script. `DefaultTrainer.main` makes the call.

    Args:
        cfg: the config, which is not changed.
        args: the flags, as parsed by `default_argument_parser()`, if the script has any.

    Raises:
        UserError: if the flags conflict, or a component or one of its arguments is invalid.
    """
    refuse_conflicting_flags(args)
    resolve_components(cfg)
    allocator.tune(keep_freed=not cfg.DISTRIBUTED.FSDP)
    gc.freeze()  # Otherwise the garbage collector would scan every imported object repeatedly.
