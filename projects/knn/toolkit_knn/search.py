"""Exact search among unit vectors, in bounded memory."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from toolkit.utils import comm
from toolkit.utils.device import without_autocast, without_tf32

#: At most `QUERY_CHUNK` × `ENTRY_CHUNK` similarities exist at a time.
QUERY_CHUNK = 1024
ENTRY_CHUNK = 4096

_BELOW_ANY_COSINE = -2.0
_RESOLUTION = 2**30


def search(
    queries: Tensor, entries: Tensor, k: int, own: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Find the `k` rows of `entries` that are nearest to each query, or all if there are fewer.

    Ties go to the earlier row. Tuning relies on that: it searches once with the largest k, so the
    result for a smaller k must be a prefix of it.

    Args:
        own: For leave-one-out search, each query's own row in `entries`, which is never returned.

    Returns:
        The cosines and the rows, both (queries, k), with the nearest first.
    """
    count = len(entries)
    block = ENTRY_CHUNK
    k = min(k, count - (own is not None))
    # Counting the queries would fix the batch size of an exported model.
    if not torch.compiler.is_exporting() and len(queries) > QUERY_CHUNK:
        block = max(QUERY_CHUNK * ENTRY_CHUNK // len(queries), 1)

    def largest(keys: Tensor) -> Tensor:
        return keys.topk(min(k, keys.shape[1])).values

    best = queries[:, :0].long()
    # The error of autocast and of TF32, about 1e-3, exceeds the lowest temperature.
    with without_autocast(queries.device), without_tf32(queries.device):
        for rows in torch.arange(count, device=queries.device).split(block):
            cosines = queries @ entries[rows].T
            if own is not None:
                cosines.masked_fill_(own[:, None].to(rows) == rows, _BELOW_ANY_COSINE)
            # One integer holds both a cosine and its row, so that no two entries tie.
            nearest = largest(cosines.mul_(_RESOLUTION).long().mul_(count).sub_(rows))
            best = largest(torch.cat([best, nearest], 1))
    rows = -best % count
    return (best + rows) // count / _RESOLUTION, rows


def over_rows(
    function: Callable[[Tensor], Sequence[Tensor]], count: int, chunk: int = QUERY_CHUNK
) -> list[Tensor]:
    """Share `count` rows out among the ranks, and join what `function` returns for all of them.

    Args:
        function: Maps the numbers of some rows, on the CPU, to one or more tensors.
        count: The number of rows.
        chunk: The most rows that `function` gets at a time.

    Returns:
        For each of the function's tensors, the results of all ranks in order, on the CPU.
    """
    return comm.gather_outputs(function, filter(len, torch.tensor(comm.shard(count)).split(chunk)))
