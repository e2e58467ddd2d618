"""Finding unreadable image files before training rather than hours into it."""

from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import TypeVar

import torch

from toolkit.utils import UserError, log_caveat

from ..decoding import UnreadableImageError

SKIP_HINT = "Replace or remove such files, or set DATASETS.SKIP_UNREADABLE true."

_CHUNK = 32
_SHOWN = 10

T = TypeVar("T")


def screen_images(read: Callable[[int], T], count: int, name: str, skip: bool) -> list[T | None]:
    """Read each sample of a dataset once, on several threads, to find the unreadable ones.

    Leaving those out before the run keeps the epoch's length and the sample counts exact.

    Args:
        read: reads the files of the sample with the given index through `ImageFile`, `read_image`
            or `read_mask`, and returns anything but None.
        count: the number of samples.
        name: the dataset's name in messages.
        skip: whether to go on without the unreadable samples: `DATASETS.SKIP_UNREADABLE`.

    Returns:
        The result of `read` for each sample, or None if the sample is to be skipped.

    Raises:
        UserError: if a sample is unreadable and `skip` is false, or if none is readable.
    """
    problems: dict[int, str] = {}

    def attempt(index: int) -> T | None:
        try:
            return read(index)
        except UnreadableImageError as error:
            problems[index] = str(error)
            return None

    with ThreadPool(torch.get_num_threads()) as pool:
        results = list(pool.imap(attempt, range(count), _CHUNK))
    if not problems:
        return results
    listing = "\n".join(problems[index] for index in sorted(problems)[:_SHOWN])
    if not skip:
        raise UserError(f"{name} has {len(problems)} unreadable image(s).\n{listing}\n{SKIP_HINT}")
    if len(problems) == count:
        raise UserError(f"{name} has no readable image.\n{listing}")
    message = "%s: skipped %d unreadable of %d images.\n%s"
    log_caveat(message, name, len(problems), count, listing)
    return results
