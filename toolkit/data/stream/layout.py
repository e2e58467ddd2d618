"""Deciding how a stream is split over the ranks, and over each rank's readers.

A stream may split itself, when it is built or when it is read, without declaring that it does.
Splitting such a stream again would lose data, so the first items of the different readers are
compared to find out.
"""

from itertools import islice
from typing import TypeVar

from torch.utils.data import IterableDataset

from toolkit.utils import UserError, comm, logger

from ..index import index_of
from ..plan import BatchPlan
from .copies import divides_evenly
from .fingerprints import fingerprint
from .reader import Layout, Splitter, StreamReader

T = TypeVar("T")

_HEAD_ITEMS = 64

UNREPEATABLE = (
    "stream gives other items each time that it is read, so it cannot be split over the processes. "
    "Give it a seed, let it draw from the global generators, or give it `shard(num_shards, "
    "index)`. If each process gets samples of its own already, set the stream's attribute "
    "`splits_by_rank = True`."
)


def gathered(value: T, plan: BatchPlan) -> list[T]:
    """Every rank's `value`, or only this rank's if the plan has another world size than the job."""
    return comm.all_gather(value) if plan.world_size == comm.get_world_size() else [value]


def _head(reader: StreamReader) -> tuple[int, ...]:
    return tuple(map(fingerprint, islice(reader.items(), _HEAD_ITEMS)))


def examine_ranks(dataset: IterableDataset, plan: BatchPlan) -> tuple[Splitter, bool, bool]:
    """Find how to split the stream over the ranks. Every rank must call it, and all agree.

    Returns:
        The way to split it; whether that is sure, which it is not if the ranks got different items
        but perhaps only in a different order; and whether the stream gave the same first items when
        it was read a second time.
    """
    ranks = plan.world_size
    index = index_of(dataset)
    can_shard = callable(index.fact("shard"))
    splitter: Splitter = "shard" if can_shard else "stride"
    if ranks == 1:
        return splitter, True, True
    whole = Layout("itself", splitter)
    reader = StreamReader(dataset, plan, whole)
    declared = reader.stream.splits_by_rank
    if len(set(gathered(fingerprint(reader.stream.unsplit_shards), plan))) > 1:
        raise UserError(
            "A WebDataset lists other shards in each process, and has no node splitter. If the "
            "lists are each process's own part, give it `nodesplitter=None`. Otherwise give every "
            "process the same list, in the same order."
        )
    if declared:
        return "itself", True, True
    heads = gathered(_head(reader), plan)
    repeats = heads == gathered(_head(StreamReader(dataset, plan, whole)), plan)
    if repeats and declared is None and len(set(heads)) > 1:
        return "itself", False, True
    if can_shard and divides_evenly(index.fact("num_shards", ranks), ranks):
        has_items = any(True for _ in StreamReader(dataset, plan, Layout("shard")).items())
        if len(set(gathered(has_items, plan))) == 1:
            return "shard", True, repeats
    if repeats or declared is False:
        return "stride", True, repeats
    return "itself", False, False


def choose_layout(dataset: IterableDataset, plan: BatchPlan, most: int) -> Layout:
    """Choose how to split a training stream, over at `most` so many readers in each rank.

    Every rank must call it.
    """
    by_rank, is_sure, repeats = examine_ranks(dataset, plan)
    if not repeats and not is_sure:
        raise UserError(f"The training {UNREPEATABLE}")
    index = index_of(dataset)
    from_dataloader = callable(index.fact("worker_init_fn"))
    by_worker: Splitter = "stride"
    readers = most
    if callable(index.fact("shard")):
        ranks = plan.world_size if by_rank == "shard" else 1
        shards = index.fact("num_shards", most * ranks) // ranks
        # All ranks must cut the stream into the same parts, because each may take some of each.
        by_worker = "shard"
        readers = max(min(most, *gathered(shards, plan)), 1)
    elif most > 1:
        split = Layout("itself", "itself", most, from_dataloader)
        whole = Layout(from_dataloader=from_dataloader)
        first = StreamReader(dataset, plan, split)
        head = _head(first)
        may_split = from_dataloader or (first.worker and first.worker.count_was_read)
        if may_split and head != _head(StreamReader(dataset, plan, split, 1)):
            by_worker = "itself"
        elif _head(StreamReader(dataset, plan, whole)) != _head(StreamReader(dataset, plan, whole)):
            readers = 1
    words = {"itself": "by itself", "shard": "by its `shard`", "stride": "by reading it whole"}
    if plan.world_size > 1:
        logger.info("The stream is split over the processes %s.", words[by_rank])
    if readers > 1:
        logger.info("The stream is split over %d workers %s.", readers, words[by_worker])
    elif most > 1:
        logger.info("The stream cannot be split over workers, so one worker reads it.")
    return Layout(by_rank, by_worker, readers, from_dataloader)
