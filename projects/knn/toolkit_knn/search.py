"""Exact search among unit vectors, and the neighbours' vote."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.utils.device import without_tf32

#: At most `QUERY_CHUNK` × `ENTRY_CHUNK` similarities exist at a time.
QUERY_CHUNK, ENTRY_CHUNK = 1024, 4096

_BELOW_ANY_COSINE = -2.0


class Neighbours(NamedTuple):
    """Both are (queries, k), nearest first."""

    cosines: Tensor
    indices: Tensor


def search(queries: Tensor, entries: Tensor, k: int, own: Tensor | None = None) -> Neighbours:
    """The `k` rows of `entries` nearest each query, or all if fewer. Of equals, the first wins.

    Args:
        own: for leave-one-out, each query's own row in `entries`, which is never returned.
    """
    k = min(k, len(entries) - (own is not None))
    with _full_precision(queries.device):
        if torch.compiler.is_exporting():  # a loop over the queries would fix the batch size
            return _search_chunk(queries, entries, k, own)
        chunks = [
            slice(start, start + QUERY_CHUNK) for start in range(0, len(queries), QUERY_CHUNK)
        ]
        parts = [
            _search_chunk(queries[rows], entries, k, None if own is None else own[rows])
            for rows in chunks or [slice(0)]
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
    """`topk`, with ties in order. Otherwise a search for 4 might not begin a search for 512."""
    count = cosines.shape[1]
    ranks = (cosines * 2**30).long().mul_(count).sub_(torch.arange(count, device=cosines.device))
    places = ranks.topk(min(k, count)).indices
    return cosines.gather(1, places), places


@contextlib.contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """Autocast and TF32 round a cosine at about 1e-3, which is more than the lowest temperature."""
    with contextlib.ExitStack() as undo:
        if torch.is_autocast_enabled(device.type):
            undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(without_tf32(device))
        yield


def vote(similarities: Tensor, labels: Tensor, temperature: float, num_classes: int) -> Tensor:
    """Class probabilities (queries, classes) from the neighbours' similarities and labels."""
    weights = (similarities / temperature).softmax(1)
    return weights.new_zeros(weights.shape[0], num_classes).scatter_add(1, labels, weights)
