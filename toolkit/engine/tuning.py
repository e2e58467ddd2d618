"""Process-wide settings that make training faster."""

import argparse
import ctypes
import gc
import os
import sys

from toolkit.config import CfgNode
from toolkit.config.resolving import resolve_components
from toolkit.utils.arguments import TrainFlags

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 << 20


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
    TrainFlags.of(args)
    resolve_components(cfg)
    tune_allocator(keep_freed=not cfg.DISTRIBUTED.FSDP)
    gc.freeze()  # Otherwise the garbage collector would scan every imported object repeatedly.


def tune_allocator(keep_freed: bool) -> None:
    """With `keep_freed`, make glibc keep freed memory instead of returning it to the kernel.

    Otherwise every step pays page faults to get the memory for its activations back. FSDP needs the
    opposite setting: its gathered buffers would fragment the heap until it used more memory than
    DDP.
    """
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    libc = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(libc, "mallopt") and not tuned_by_user:
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD if keep_freed else 1 << 20)
        if keep_freed:
            libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
