"""Checking that all processes of a job were given the same config and flags."""

import os
from collections.abc import Mapping
from typing import Any

from toolkit.config import CfgNode
from toolkit.config.keys import shorten
from toolkit.config.section import flatten
from toolkit.utils import UserError, comm

_OF_A_MACHINE = ("MODEL.DEVICE", "NUM_THREADS", "DATALOADER.NUM_WORKERS", "DATASETS.ROOT")
_MOST_SHOWN = 10
_UNSET = "(not set)"


def confirm_one_job(cfg: CfgNode, flags: Mapping[str, Any] | None = None) -> list[str]:
    """Raise UserError on every rank unless all ranks have the same config and flags.

    Each machine may have its own device, thread and worker counts, and paths to read from.

    Returns:
        A warning for each path, other than `DATASETS.ROOT`, that differs between ranks.
    """
    if comm.get_world_size() == 1:
        return []
    values = {key: value for key, value in flatten(cfg).items() if key not in _OF_A_MACHINE}
    found = _differences(
        {**values, **(flags or {}), "OUTPUT_DIR": os.path.realpath(cfg.OUTPUT_DIR)}
    )
    paths = [key for key in found if key != "OUTPUT_DIR" and _are_paths(*found[key][:2])]
    _refuse({key: values for key, values in found.items() if key not in paths})
    return [f"{_describe(key, *found[key])}. Those must be copies of each other." for key in paths]


def _differences(own: Mapping[str, Any]) -> dict[str, tuple[Any, Any, int]]:
    """For each key that differs, return rank 0's value, another value, and the first such rank."""
    first = comm.broadcast(own)
    pairs = {key: (first.get(key, _UNSET), own.get(key, _UNSET)) for key in {**first, **own}}
    differing = {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}
    found: dict[str, tuple[Any, Any, int]] = {}
    for rank, each in enumerate(comm.all_gather(differing)):
        found = {key: (*pair, rank) for key, pair in each.items()} | found
    return found


def _are_paths(first: Any, other: Any) -> bool:
    if isinstance(first, list) and isinstance(other, list):
        pairs = zip(first, other, strict=False)
        return len(first) == len(other) and all(a == b or _are_paths(a, b) for a, b in pairs)
    return all(isinstance(value, str) and os.path.isabs(value) for value in (first, other))


def _describe(key: str, first: Any, other: Any, rank: int) -> str:
    shown = [
        repr(value) if _are_paths(first, other) else shorten(value) for value in (first, other)
    ]
    return f"{key} is {shown[0]} on rank 0, but {shown[1]} on rank {rank}"


def _refuse(found: Mapping[str, tuple[Any, Any, int]]) -> None:
    if found:
        lines = [f"  {_describe(key, *found[key])}" for key in sorted(found)[:_MOST_SHOWN]]
        raise UserError(
            "\n".join(["These processes were started as one job, but differ:", *lines])
            + "\nGive them all the same command. For separate runs, start each by itself: with "
            "`srun -n1`, a job array or `toolkit sweep`."
        )
