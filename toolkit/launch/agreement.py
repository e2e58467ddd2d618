"""Checking that all processes of a job were given the same config and flags."""

import os

from toolkit.config import CfgNode
from toolkit.config.keys import shorten
from toolkit.config.section import flatten
from toolkit.utils import UserError, comm

_OF_A_MACHINE = ("MODEL.DEVICE", "NUM_THREADS", "DATALOADER.NUM_WORKERS", "DATASETS.ROOT")
_MOST_SHOWN = 10
_UNSET = "(not set)"


def confirm_one_job(cfg: CfgNode, flags: dict[str, object]) -> list[str]:
    """Raise UserError on every rank unless all ranks have the same config and flags.

    Each machine may have its own device, thread and worker counts, and paths to read from.

    Returns:
        A warning for each path, other than `DATASETS.ROOT`, that differs between ranks.
    """
    if comm.get_world_size() == 1:
        return []
    own = {key: value for key, value in flatten(cfg).items() if key not in _OF_A_MACHINE}
    own.update(flags, OUTPUT_DIR=os.path.realpath(cfg.OUTPUT_DIR))
    main, *others = comm.all_gather(own)
    warnings: dict[str, str] = {}
    errors: dict[str, str] = {}
    for rank, theirs in enumerate(others, 1):
        for key in main | theirs:
            first = main.get(key, _UNSET)
            other = theirs.get(key, _UNSET)
            if repr(first) == repr(other):
                continue
            are_paths = _are_paths(first, other)
            show = repr if are_paths else shorten
            text = f"{key} is {show(first)} on rank 0, but {show(other)} on rank {rank}"
            # For each key, keep the words of the lowest rank that differs.
            if are_paths and key != "OUTPUT_DIR":
                warnings.setdefault(key, f"{text}. Those must be copies of each other.")
            else:
                errors.setdefault(key, text)
    if errors:
        lines = "".join(f"  {errors[key]}\n" for key in sorted(errors)[:_MOST_SHOWN])
        raise UserError(
            f"These processes were started as one job, but differ:\n{lines}Give them all the same "
            "command. For separate runs, start each by itself: with `srun -n1`, a job array or "
            "`toolkit sweep`."
        )
    return list(warnings.values())


def _are_paths(first: object, other: object) -> bool:
    if isinstance(first, list) and isinstance(other, list) and len(first) == len(other):
        return all(a == b or _are_paths(a, b) for a, b in zip(first, other, strict=True))
    return all(isinstance(value, str) and os.path.isabs(value) for value in (first, other))
