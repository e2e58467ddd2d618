"""Finding unreadable image files before training rather than hours into it."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from toolkit.data.fingerprint import SMALL_BYTES, SMALL_FILE_COUNT
from toolkit.data.images.decoding import ImageFile, UnreadableImageError
from toolkit.utils import UserError

from .base import ImageFiles

logger = logging.getLogger(__name__)

SKIP_HINT = "Replace or remove such files, or set DATASETS.SKIP_UNREADABLE true."

_CHUNK = 256
_SHOWN = 10


def refuse_unreadable(dataset: ImageFiles, as_viewed: bool) -> None:
    """Raise a UserError that lists the unreadable files, if the dataset is small.

    A large dataset is not checked. Its unreadable files are reported when a loader reaches them.
    """
    if len(dataset) > SMALL_FILE_COUNT or sum(map(_file_size, dataset.paths)) > SMALL_BYTES:
        return
    if problems := _problems(dataset, as_viewed):
        raise UserError(f"{_listing(problems)}\n{SKIP_HINT}")


def skip_unreadable(dataset: ImageFiles, name: str, as_viewed: bool) -> ImageFiles:
    """Read every file once, and leave out those that fail.

    Removing them before the run keeps the epoch's length, the ranks' shards and the sample counts
    exact.
    """
    readable: ImageFiles = leave_out(dataset, name, _problems(dataset, as_viewed))
    return readable


def leave_out(dataset: Any, name: str, problems: dict[int, str]) -> Any:
    """Select the items of `dataset` that are not in `problems`, and warn of those that are.

    `problems` maps an unreadable item's index to its error message.
    """
    if problems and len(problems) == len(dataset):
        raise UserError(f"{name} has no readable image.\n{_listing(problems)}")
    if not problems:
        return dataset
    logger.warning(
        "%s: skipped %d unreadable of %d images.\n%s",
        name,
        len(problems),
        len(dataset),
        _listing(problems),
    )
    return dataset.select(np.delete(np.arange(len(dataset)), list(problems)))


def _problems(dataset: ImageFiles, as_viewed: bool) -> dict[int, str]:
    """The error message for each unreadable file, by index. This also sets `dataset.examples`."""
    first_of_kind: dict[tuple[Any, ...], int] = {}

    def check(start: int) -> tuple[dict[int, str], dict[tuple[Any, ...], int]]:
        found: dict[int, str] = {}
        kinds: dict[tuple[Any, ...], int] = {}
        for index in range(start, min(start + _CHUNK, len(dataset))):
            try:
                file = ImageFile(dataset.paths[index])
                if as_viewed:
                    file.to_pil(shrink=8)
                else:
                    values, has_alpha, _ = file.to_stored(shrink=8)
                    kinds.setdefault((values.dtype, values.shape[2], has_alpha), index)
            except UnreadableImageError as error:
                found[index] = str(error)
        return found, kinds

    problems: dict[int, str] = {}
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        for found, kinds in pool.map(check, range(0, len(dataset), _CHUNK)):
            problems |= found
            first_of_kind = kinds | first_of_kind
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the remaining files.
    dataset.examples = [dataset.paths[index] for index in sorted(first_of_kind.values())]
    return problems


def _file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _listing(problems: dict[int, str]) -> str:
    more = [f"... and {len(problems) - _SHOWN} more."] if len(problems) > _SHOWN else []
    return "\n".join(list(problems.values())[:_SHOWN] + more)
