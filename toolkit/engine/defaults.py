"""From command-line flags to a trainer."""

import argparse
import ctypes
import gc
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.config import CfgNode, load_config
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm
from toolkit.utils.run_status import RESULTS, read_json

from . import run_folder
from .components import resolve_components
from .resume import config_changes

if TYPE_CHECKING:
    from .trainer import DefaultTrainer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 << 20

_DEBUG_OVERRIDES = {
    "SOLVER.MAX_ITER": 5,
    "LOG_PERIOD": 1,
    "TEST.EVAL_PERIOD": 0,
    "TEST.MAX_BATCHES": 2,
    "DATALOADER.NUM_WORKERS": 0,
    "MODEL.COMPILE": False,
    "WANDB.ENABLED": False,
}


def default_setup(cfg: CfgNode, args: argparse.Namespace | None = None) -> None:
    """Check the flags and the config's components, and tune this process for training.

    The tuning is process-wide, which is why a script asks for it and a trainer does not.
    """
    if getattr(args, "eval_only", False) and getattr(args, "resume_from", None):
        raise UserError("--eval-only takes its checkpoint as MODEL.WEIGHTS, not --resume-from.")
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


def run_command(trainer: type["DefaultTrainer"], args: argparse.Namespace) -> Results:
    cfg = load_config(args.config_file, args.opts)
    default_setup(cfg, args)
    if args.debug:
        return _debug(trainer, cfg, args)
    if args.eval_only:
        return trainer.test(cfg)
    if args.resume and comm.decided_by_main(lambda: _is_finished(cfg)):
        if comm.is_main_process():
            print(f"The run in {cfg.OUTPUT_DIR} is already finished.")
        return read_json(Path(cfg.OUTPUT_DIR, RESULTS))
    return trainer(cfg, resume=args.resume, resume_from=args.resume_from).train()


def _is_finished(cfg: CfgNode) -> bool:
    """Whether the run is known to be complete without building it."""
    folder = run_folder.output_dir(cfg)
    saved = run_folder.read_config(folder)
    if not (saved and run_folder.is_finished(folder)):
        return False
    return config_changes(saved, resolve_components(cfg)).keys() <= {"OUTPUT_DIR"}


def _debug(trainer: type["DefaultTrainer"], cfg: CfgNode, args: argparse.Namespace) -> Results:
    if args.eval_only and not cfg.MODEL.WEIGHTS:
        raise UserError("--debug works in a throw-away folder, so --eval-only needs MODEL.WEIGHTS.")
    with tempfile.TemporaryDirectory(prefix="toolkit-debug-") as folder:
        cfg.defrost()
        for key, value in (_DEBUG_OVERRIDES | {"OUTPUT_DIR": folder}).items():
            cfg.merge_from_list([key, value])
        cfg.freeze()
        results = trainer.test(cfg) if args.eval_only else trainer(cfg, debug=True).train()
    print("That folder was temporary, and is removed.")
    return results
