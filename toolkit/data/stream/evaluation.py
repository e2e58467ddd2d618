"""Evaluation batches that contain each sample of a dataset or a stream exactly once."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from torch.utils.data import IterableDataset

from toolkit.utils import Batch, UserError, comm, logger, to_device

from ..batches import Chunk, Collate, collate_of, collated, in_order, read_chunks
from ..index import DatasetLike
from ..plan import BatchPlan
from .fingerprints import fingerprint
from .layout import UNREPEATABLE, examine_ranks, gathered
from .reader import Layout, Splitter, StreamReader

# Caches the results of `_splitter`, so that a run examines each stream only once.
_splitters: dict[object, Splitter | None] = {}


def eval_batches(
    dataset: DatasetLike, plan: BatchPlan, collate: Collate | None = None
) -> Iterator[Batch]:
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


def eval_chunks(
    dataset: DatasetLike, plan: BatchPlan, collate: Collate | None = None
) -> Iterator[Chunk]:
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
        requests, plan = in_order(plan.test_shard(len(dataset)), plan)
        for chunks in read_chunks(dataset, collate, requests, plan):
            yield from chunks
        return
    splitter = _splitter(dataset, plan)
    # With this batch size, the ranks that stride over the stream take one item each in turn.
    in_turns = replace(plan, batch_size=plan.world_size)
    reader = StreamReader(dataset, in_turns, Layout(splitter or "itself"))
    items = reader.items(plan.test_batch_size)
    if splitter is None:
        items = (item for item in items if fingerprint(item) % plan.world_size == plan.rank)
    elif plan.max_test_samples:
        items = islice(items, len(plan.test_shard(plan.max_test_samples)))
    while samples := list(islice(items, plan.test_batch_size)):
        yield to_device(collated(samples, len(samples), collate), plan.device)


def check_eval_streams(datasets: Iterable[object], plan: BatchPlan) -> None:
    """Refuse now any stream that the ranks could not divide later. Every rank must call this."""
    for dataset in datasets:
        if isinstance(dataset, IterableDataset):
            _splitter(dataset, plan)


def _splitter(dataset: IterableDataset, plan: BatchPlan) -> Splitter | None:
    """Return how to divide the stream over the ranks, or None to divide it by the items' checksums.

    That is done if all ranks get the same items, but in different orders.
    """
    key = id(dataset), plan.rank, plan.world_size, bool(plan.max_test_samples)
    if key not in _splitters:
        splitter, is_sure, repeats = examine_ranks(dataset, plan)
        # If the order changes with each reading, the ranks may each have a different one.
        may_be_whole = not is_sure or (splitter == "stride" and not repeats)
        if plan.max_test_samples and splitter == "shard":
            # Take every n-th item, so that any number of ranks scores the same samples.
            splitter = "stride"
        is_whole = may_be_whole and not plan.max_test_samples and _is_whole(dataset, plan, repeats)
        _splitters[key] = None if is_whole else splitter
        weakref.finalize(dataset, _splitters.pop, key, None)
    return _splitters[key]


def _is_whole(dataset: IterableDataset, plan: BatchPlan, repeats: bool) -> bool:
    """Whether every rank gets all of the stream's items. This reads the stream to its end."""
    logger.info(
        "The evaluation stream is read once more, to see whether it splits itself by rank. If it "
        "does, `splits_by_rank = True` on the stream saves that time."
    )
    reader = StreamReader(dataset, plan)
    batches = reader.batches(plan.test_batch_size)
    if plan.world_size == comm.get_world_size():
        batches = comm.interruptible(batches)
    total = sum(fingerprint(item) for batch in batches for item in batch)
    if len(set(gathered(total, plan))) == 1:
        return True
    is_even = len(set(gathered(reader.read, plan))) == 1
    if is_even and not repeats and reader.stream.splits_by_rank is None:
        raise UserError(f"An evaluation {UNREPEATABLE}")
    return False
