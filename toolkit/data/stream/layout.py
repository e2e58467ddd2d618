"""Deciding how a stream is split over the ranks, and over each rank's readers.

A stream may split itself, when it is built or when it is read, without declaring that it does.
Splitting such a stream again would lose data, so the first items of the different readers are
compared to find out.
"""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from torch.utils.data import IterableDataset

from toolkit.data.plan import BatchPlan
from toolkit.utils import UserError, comm, seeding

from .copies import divides_evenly
from .fingerprints import fingerprint
from .reader import Share, StreamReader

logger = logging.getLogger(__name__)

T = TypeVar("T")

Splitter = Literal["itself", "shard", "stride"]
"""How a stream is split.

With `itself`, the stream does the splitting. With `shard`, its `shard` method is called. With
`stride`, every reader reads the whole stream and keeps only its own share of the items.
"""

_HEAD_ITEMS = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a stream is split over the ranks and over each rank's readers, and the number of readers.

    `from_dataloader` is set for a stream that came in a DataLoader with workers. As in that loader,
    its `worker_init_fn` is called, and workers that split the stream each have their own seed.
    """

    by_rank: Splitter
    by_worker: Splitter
    readers: int
    from_dataloader: bool = False

    def share(self, reader: int, plan: BatchPlan) -> Share:
        """Which items this rank's reader number `reader` takes."""
        readers, ranks, rank = self.readers, plan.world_size, plan.rank
        kept = [True]
        if self.by_rank == "stride":
            # Each rank gets items in proportion to its part of the batch. Each reader starts with a
            # different rank, so that the items left over at the readers' ends do not all go to rank
            # 0.
            size = plan.batch_size if plan.batch_size % ranks else ranks
            turn = 0 if self.by_worker == "stride" else reader
            kept = [(place + turn) % size % ranks == rank for place in range(size)]
        if self.by_worker == "stride":
            numbers = iter(range(sum(kept) * readers))
            kept = [own and next(numbers) % readers == reader for own in kept * readers]
        shard = None
        if self.by_rank == "shard":
            shard = ranks * readers, reader * ranks + rank
        elif self.by_worker == "shard":
            shard = readers, reader
        initialize_as = None
        if self.from_dataloader:
            # Readers that each read the whole stream must all be set up in the same way.
            initialize_as = (1, 0) if self.by_worker == "stride" else (readers, reader)
        return Share(
            shard=shard,
            worker=(readers, reader) if self.by_worker == "itself" else None,
            kept=tuple(kept),
            own_seed=self.from_dataloader,
            initialize_as=initialize_as,
        )


def gathered(value: T, plan: BatchPlan) -> list[T]:
    """Every rank's `value`, or only this rank's if the plan has another world size than the job."""
    return comm.all_gather(value) if plan.world_size == comm.get_world_size() else [value]


def first_items(dataset: IterableDataset, count: int) -> Iterator[Any]:
    """Read the beginning of a stream, from a copy, so that the stream itself does not advance.

    The global generators are seeded in the same way at each call, and restored afterwards.

    Args:
        dataset: an `IterableDataset`.
        count: the greatest number of items to read.

    Yields:
        The stream's first items.
    """
    reader = StreamReader(dataset, Share(), ranks=1, seed=0)
    for _, (item,) in zip(range(count), reader.batches(1), strict=False):
        yield item


def _head(reader: StreamReader) -> list[int]:
    with seeding.isolated_rng():
        return [fingerprint(i) for _ in range(_HEAD_ITEMS) for i in reader.take(1)]


class RankFindings(NamedTuple):
    """The result of `examine_ranks`.

    Attributes:
        splitter: how to split the stream over the ranks.
        is_sure: false if the ranks got different items, but perhaps only in a different order.
        repeats: whether the stream gave the same first items when it was read a second time.
    """

    splitter: Splitter
    is_sure: bool = True
    repeats: bool = True


def examine_ranks(dataset: IterableDataset, plan: BatchPlan) -> RankFindings:
    """Find how to split the stream over the ranks. Every rank must call it, and all agree."""
    ranks, can_shard = plan.world_size, hasattr(dataset, "shard")
    if ranks == 1:
        return RankFindings("shard" if can_shard else "stride")

    def open_reader(count: int = 1, index: int = 0) -> StreamReader:
        share = Share(shard=(count, index) if can_shard else None)
        return StreamReader(dataset, share, ranks, plan.seed)

    whole = open_reader()
    declared = whole.stream.splits_by_rank
    if len(set(gathered(fingerprint(whole.stream.shards_not_split_by_user), plan))) > 1:
        raise UserError(
            "A WebDataset lists other shards in each process, and has no node splitter. If the "
            "lists are each process's own part, give it `nodesplitter=None`. Otherwise give every "
            "process the same list, in the same order."
        )
    if declared:
        return RankFindings("itself")
    head = _head(whole)
    heads, each_repeats = zip(*gathered((head, head == _head(open_reader())), plan), strict=True)
    repeats = all(each_repeats)
    if repeats and declared is None and any(other != head for other in heads):
        return RankFindings("itself", is_sure=False)
    if can_shard and divides_evenly(getattr(dataset, "num_shards", ranks), ranks):
        with seeding.isolated_rng():
            has_items = gathered(bool(open_reader(ranks, plan.rank).take(1)), plan)
        if all(has_items) or not any(has_items):
            return RankFindings("shard", repeats=repeats)
    if declared is False or (repeats and all(other == head for other in heads)):
        return RankFindings("stride", repeats=repeats)
    return RankFindings("itself", is_sure=False, repeats=repeats)


def choose_layout(dataset: IterableDataset, plan: BatchPlan, readers: int) -> Layout:
    """Choose how to split a training stream, into at most `readers`. Every rank must call it."""
    by_rank, is_sure, repeats = examine_ranks(dataset, plan)
    if not repeats and not is_sure:
        raise unrepeatable_stream("The training")
    from_dataloader = hasattr(dataset, "worker_init_fn")
    by_worker, count = _split_over_workers(dataset, plan, by_rank, readers, from_dataloader)
    layout = Layout(by_rank, by_worker, count, from_dataloader)
    words = {"itself": "by itself", "shard": "by its `shard`", "stride": "by reading it whole"}
    if plan.world_size > 1:
        logger.info("The stream is split over the processes %s.", words[by_rank])
    if layout.readers > 1:
        logger.info(
            "The stream is split over %d workers %s.", layout.readers, words[layout.by_worker]
        )
    elif readers > 1:
        logger.info("The stream cannot be split over workers, so one worker reads it.")
    return layout


def unrepeatable_stream(which: str) -> UserError:
    return UserError(
        f"{which} stream gives other items each time that it is read, so it cannot be split over "
        "the processes. Give it a seed, let it draw from the global generators, or give it "
        "`shard(num_shards, index)`. If each process gets samples of its own already, set the "
        "stream's attribute `splits_by_rank = True`."
    )


def _split_over_workers(
    dataset: IterableDataset, plan: BatchPlan, by_rank: Splitter, most: int, from_dataloader: bool
) -> tuple[Splitter, int]:
    if hasattr(dataset, "shard"):
        ranks = plan.world_size if by_rank == "shard" else 1
        shards = getattr(dataset, "num_shards", most * ranks) // ranks
        # All ranks must cut the stream into the same parts, because each may take some of each.
        return "shard", max(min(most, *gathered(shards, plan)), 1)
    if most == 1:
        return "stride", 1

    def open_reader(worker: tuple[int, int] | None) -> StreamReader:
        share = Share(worker=worker, initialize_as=worker if from_dataloader else None)
        return StreamReader(dataset, share, plan.world_size, plan.seed)

    first = open_reader((most, 0))
    head = _head(first)
    may_split = from_dataloader or (first.worker and first.worker.count_was_read)
    if may_split and head != _head(open_reader((most, 1))):
        return "itself", most
    whole = (1, 0) if from_dataloader else None
    return "stride", most if _head(open_reader(whole)) == _head(open_reader(whole)) else 1
