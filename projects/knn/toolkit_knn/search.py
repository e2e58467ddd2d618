"""Exact search among unit vectors, and the neighbours' vote."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.utils.device import without_autocast, without_tf32

#: At most `QUERY_CHUNK` × `ENTRY_CHUNK` similarities exist at a time.
QUERY_CHUNK, ENTRY_CHUNK = 1024, 4096

_BELOW_ANY_COSINE = -2.0


class Neighbours(NamedTuple):
    """The result of a search. Both tensors are (queries, k), with the nearest entry first."""

    cosines: Tensor
    indices: Tensor


def search(queries: Tensor, entries: Tensor, k: int, own: Tensor | None = None) -> Neighbours:
    """Find the `k` rows of `entries` that are nearest to each query, or all if there are fewer.

    Ties go to the earlier row.

    Args:
        own: For leave-one-out search, each query's own row in `entries`, which is never returned.
    """
    k = min(k, len(entries) - (own is not None))
    # The error of autocast and of TF32, about 1e-3, exceeds the lowest temperature.
    with without_autocast(queries.device), without_tf32(queries.device):
        # A loop over the queries would fix the batch size of the exported model.
        if torch.compiler.is_exporting():
            return _search_chunk(queries, entries, k, own)
        parts = [
            _search_chunk(queries[rows], entries, k, None if own is None else own[rows])
            for rows in torch.arange(len(queries), device=queries.device).split(QUERY_CHUNK)
        ]
    return Neighbours(*map(torch.cat, zip(*parts, strict=True)))


def _search_chunk(queries: Tensor, entries: Tensor, k: int, own: Tensor | None) -> Neighbours:
    best = None
    for start in range(0, len(entries), ENTRY_CHUNK):
        block = entries[start : start + ENTRY_CHUNK]
        scores = queries @ block.T
        if own is not None:
            rows = torch.arange(start, start + len(block), device=own.device)
            scores.masked_fill_(own[:, None] == rows, _BELOW_ANY_COSINE)
        cosines, indices = _top(scores, k)
        indices = indices + start
        if best is not None:
            cosines, kept = _top(torch.cat([best.cosines, cosines], 1), k)
            indices = torch.cat([best.indices, indices], 1).gather(1, kept)
        best = Neighbours(cosines, indices)
    if best is None:
        raise ValueError("there are no entries to search")
    return best


def _top(cosines: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, but ties go to the earlier column.

    Tuning searches once with the largest k, so the result for a smaller k must be a prefix of it.
    """
    count = cosines.shape[1]
    ranks = (cosines * 2**30).long().mul_(count).sub_(torch.arange(count, device=cosines.device))
    places = ranks.topk(min(k, count)).indices
    return cosines.gather(1, places), places


def in_chunks(columns: Sequence[Tensor], size: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield the same `size` rows of each tensor at a time, and nothing if they have no rows."""
    for start in range(0, len(columns[0]), size):
        yield tuple(column[start : start + size] for column in columns)


def vote(similarities: Tensor, labels: Tensor, temperature: float, num_classes: int) -> Tensor:
    """Class probabilities (queries, classes) from the neighbours' similarities and labels."""
    weights = (similarities / temperature).softmax(1)
    return weights.new_zeros(weights.shape[0], num_classes).scatter_add(1, labels, weights)
