"""Tuning a whole process for training."""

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

    The tuning is process-wide, which is why a script asks for it and a trainer does not.
    """
    TrainFlags.of(args)
    resolve_components(cfg)
    _tune_allocator(keep_freed=not cfg.DISTRIBUTED.FSDP)
    gc.freeze()  # the collector need not walk what was imported, again and again


def _tune_allocator(keep_freed: bool) -> None:
    """Stop glibc from returning each step's activations to the kernel, to fault them in again.

    FSDP wants the opposite: its gathered buffers would fragment the heap to more than DDP takes.
    """
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    libc = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(libc, "mallopt") and not tuned_by_user:
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD if keep_freed else 1 << 20)
        if keep_freed:
            libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
