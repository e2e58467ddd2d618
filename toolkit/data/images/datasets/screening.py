"""Finding unreadable image files before training rather than hours into it."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from toolkit.data.images.decoding import ImageFile, UnreadableImageError
from toolkit.utils import UserError

from .base import ImageFiles

logger = logging.getLogger(__name__)

# Datasets within both limits are checked unasked, which takes a few seconds at most.
SMALL_FILE_COUNT = 5000
SMALL_BYTES = 100 * 2**20

SKIP_HINT = "Replace or remove such files, or set DATASETS.SKIP_UNREADABLE true."

_CHUNK = 256
_SHOWN = 10


def refuse_unreadable(dataset: ImageFiles) -> None:
    """Name the unreadable files of a small dataset. In a large one, each is named when met."""
    if len(dataset) > SMALL_FILE_COUNT or sum(map(_file_size, dataset.paths)) > SMALL_BYTES:
        return
    if problems := _problems(dataset):
        raise UserError(f"{_listing(problems)}\n{SKIP_HINT}")


def skip_unreadable(dataset: ImageFiles, name: str) -> ImageFiles:
    """Read every file once, and leave out those that fail.

    Deciding before the run keeps epochs, shards and sample counts exact.
    """
    problems = _problems(dataset)
    if len(problems) == len(dataset):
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


def _problems(dataset: ImageFiles) -> dict[int, str]:
    def check(start: int) -> dict[int, str]:
        found = {}
        for index in range(start, min(start + _CHUNK, len(dataset))):
            try:
                ImageFile(dataset.paths[index]).to_pil(shrink=8)
            except UnreadableImageError as error:
                found[index] = str(error)
        return found

    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        chunks = pool.map(check, range(0, len(dataset), _CHUNK))
        return {index: problem for chunk in chunks for index, problem in chunk.items()}
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the rest


def _file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _listing(problems: dict[int, str]) -> str:
    more = [f"... and {len(problems) - _SHOWN} more."] if len(problems) > _SHOWN else []
    return "\n".join(list(problems.values())[:_SHOWN] + more)
