"""Evaluation batches that contain each sample of a dataset or a stream exactly once."""

import itertools
import logging
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from toolkit.data.batches import Chunk, Collate, Request, collate_of, collated, read_chunks
from toolkit.data.plan import BatchPlan
from toolkit.utils import comm, seeding
from toolkit.utils.tree import to_device

from .fingerprints import fingerprint
from .layout import examine_ranks, gathered, unrepeatable_stream
from .reader import Share, StreamReader

logger = logging.getLogger(__name__)

# Caches the results of `_splitter`, so that a run examines each stream only once.
_splitters: dict[tuple[Any, ...], str] = {}


def eval_batches(dataset: Any, plan: BatchPlan, collate: Collate | None = None) -> Iterator[Any]:
    """Read this rank's part of any dataset for evaluation.

    Over all ranks, no sample is repeated or dropped. For a stream, every rank must start iterating
    over the result, because the ranks compare their first items to decide how to divide the stream.

    Args:
        dataset: a dataset of known length, or an `IterableDataset`.
        plan: the evaluation batch size, the limit on samples, and the device, workers and rank.
        collate: a function that turns a list of samples into a batch. The default is the dataset's
            `collate` or `collate_fn`, or else torch's `default_collate`.

    Returns:
        An iterator over batches of up to `plan.test_batch_size` samples, on the device.
    """
    return (chunk.batch for chunk in eval_chunks(dataset, plan, collate))


def eval_chunks(dataset: Any, plan: BatchPlan, collate: Collate | None = None) -> Iterator[Chunk]:
    """Like `eval_batches`, but give each batch with its number of samples.

    Args:
        dataset: a dataset of known length, or an `IterableDataset`.
        plan: the evaluation batch size, the limit on samples, and the device, workers and rank.
        collate: a function that turns a list of samples into a batch, as for `eval_batches`.

    Yields:
        A `Chunk` for each of this rank's batches, on the device.
    """
    collate = collate or collate_of(dataset)
    if not isinstance(dataset, IterableDataset):
        shard, size = plan.test_shard(len(dataset)), plan.test_batch_size
        requests = [
            Request(
                (plan.seed, "evaluation"), start, np.arange(start, min(start + size, shard.stop))
            )
            for start in shard[::size]
        ]
        workers = min(plan.num_workers, max(len(requests) - 1, 0))
        for chunks in read_chunks(dataset, collate, requests, plan, workers):
            yield from chunks
        return
    items = _own_items(dataset, plan)
    while True:
        with seeding.isolated_rng():
            samples = list(itertools.islice(items, plan.test_batch_size))
        if not samples:
            return
        yield to_device(collated(samples, len(samples), collate), plan.device)


def check_eval_streams(datasets: Iterable[Any], plan: BatchPlan) -> None:
    """Refuse now any stream that the ranks could not divide later. Every rank must call this."""
    for dataset in datasets:
        if isinstance(dataset, IterableDataset) and plan.world_size > 1:
            _splitter(dataset, plan)


def _own_items(dataset: IterableDataset, plan: BatchPlan) -> Iterator[Any]:
    ranks, rank, cap = plan.world_size, plan.rank, plan.max_test_samples
    splitter = _splitter(dataset, plan)
    # With a limit, take every n-th item, so that any number of ranks scores the same samples.
    if cap and splitter == "shard":
        splitter = "stride"
    share = Share(shard=(ranks, rank) if splitter == "shard" else None)
    if splitter == "stride":
        share = Share(kept=tuple(place == rank for place in range(ranks)))
    reader = StreamReader(dataset, share, ranks, plan.seed)
    items = itertools.chain.from_iterable(iter(lambda: reader.take(1), []))
    if splitter == "content":
        return (item for item in items if fingerprint(item) % ranks == rank)
    return itertools.islice(items, len(plan.test_shard(cap)) if cap else None)


def _splitter(dataset: IterableDataset, plan: BatchPlan) -> str:
    """How to divide the stream over the ranks: a `Splitter`, or `content`.

    `content` divides the items by their checksums. It is used if all ranks get the same items, but
    in different orders.
    """
    key = id(dataset), plan.rank, plan.world_size, bool(plan.max_test_samples)
    if key not in _splitters:
        splitter, is_sure, repeats = examine_ranks(dataset, plan)
        # The order changes with each reading, so the ranks may each have a different one.
        if splitter == "stride" and not repeats:
            is_sure = False
        is_whole = not is_sure and not plan.max_test_samples and _is_whole(dataset, plan, repeats)
        _splitters[key] = "content" if is_whole else splitter
        weakref.finalize(dataset, _splitters.pop, key, None)
    return _splitters[key]


def _is_whole(dataset: IterableDataset, plan: BatchPlan, repeats: bool) -> bool:
    """Whether every rank gets all of the stream's items. This reads the stream to its end."""
    logger.info(
        "The evaluation stream is read once more, to see whether it splits itself by rank. If it "
        "does, `splits_by_rank = True` on the stream saves that time."
    )
    reader = StreamReader(dataset, Share(), plan.world_size, plan.seed)
    batches = reader.batches(plan.test_batch_size)
    if plan.world_size == comm.get_world_size():
        batches = comm.interruptible(batches)
    total = sum(fingerprint(item) for batch in batches for item in batch)
    counts, totals = zip(*gathered((reader.read, total), plan), strict=True)
    if len(set(totals)) == 1:
        return True
    if not repeats and len(set(counts)) == 1 and reader.stream.splits_by_rank is None:
        raise unrepeatable_stream("An evaluation")
    return False
