"""Deciding how a stream is split over the ranks, and over each rank's lanes.

A stream may split itself, when it is built or when it is read, without declaring that it does.
Splitting such a stream again would lose data, so the first items of the different readers are
compared to find out.
"""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from toolkit.data.plan import BatchPlan
from toolkit.utils import UserError, comm, seeding
from toolkit.utils.errors import CAVEAT

from .copies import divides_evenly
from .fingerprints import fingerprint
from .lane import Lane, Share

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
    """How a stream is split over the ranks and over each rank's lanes, and the number of lanes."""

    by_rank: Splitter
    by_lane: Splitter
    lanes: int

    def share(self, lane: int, plan: BatchPlan) -> Share:
        """Which items this rank's lane number `lane` takes."""
        lanes, ranks, rank = self.lanes, plan.world_size, plan.rank
        if plan.rules == 1:
            count, index = ranks * lanes, rank * lanes + lane
            if self.by_rank == "shard":
                return Share(shard=(count, index))
            return Share(kept=tuple(place == index for place in range(count)))
        kept = [True]
        if self.by_rank == "stride":
            # Each rank gets items in proportion to its part of the batch. Each lane starts with a
            # different rank, so that the items left over at the lanes' ends do not all go to rank
            # 0.
            size = plan.batch_size if plan.batch_size % ranks else ranks
            turn = 0 if self.by_lane == "stride" else lane
            kept = [(place + turn) % size % ranks == rank for place in range(size)]
        if self.by_lane == "stride":
            numbers = iter(range(sum(kept) * lanes))
            kept = [own and next(numbers) % lanes == lane for own in kept * lanes]
        shard = None
        if self.by_rank == "shard":
            shard = ranks * lanes, lane * ranks + rank
        elif self.by_lane == "shard":
            shard = lanes, lane
        return Share(shard, (lanes, lane) if self.by_lane == "itself" else None, tuple(kept))


def gathered(value: T, plan: BatchPlan) -> list[T]:
    """Every rank's `value`, or only this rank's if the plan has another world size than the job."""
    return comm.all_gather(value) if plan.world_size == comm.get_world_size() else [value]


def first_items(dataset: Any, count: int) -> Iterator[Any]:
    """Read the beginning of a stream, from a copy, so that the stream itself does not advance.

    The global generators are seeded in the same way at each call, and restored afterwards.

    Args:
        dataset: an `IterableDataset`.
        count: the greatest number of items to read.

    Yields:
        The stream's first items.
    """
    lane = Lane(dataset, Share(), ranks=1, seed=0)
    for _, (item,) in zip(range(count), lane.batches(1), strict=False):
        yield item


def _head(lane: Lane) -> list[int]:
    with seeding.isolated_rng():
        return [fingerprint(i) for _ in range(_HEAD_ITEMS) for i in lane.take(1)]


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


def examine_ranks(dataset: Any, plan: BatchPlan, adapt: bool = True) -> RankFindings:
    """Find how to split the stream over the ranks. Every rank must call it, and all agree."""
    ranks, can_shard = plan.world_size, hasattr(dataset, "shard")
    if ranks == 1:
        return RankFindings("shard" if can_shard else "stride")

    def lane(count: int = 1, index: int = 0) -> Lane:
        share = Share(shard=(count, index) if can_shard else None)
        return Lane(dataset, share, ranks, plan.seed, adapt)

    whole = lane()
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
    heads, each_repeats = zip(*gathered((head, head == _head(lane())), plan), strict=True)
    repeats = all(each_repeats)
    if repeats and declared is None and any(other != head for other in heads):
        return RankFindings("itself", is_sure=False)
    if can_shard and divides_evenly(getattr(dataset, "num_shards", ranks), ranks):
        with seeding.isolated_rng():
            has_items = gathered(bool(lane(ranks, plan.rank).take(1)), plan)
        if all(has_items) or not any(has_items):
            return RankFindings("shard", repeats=repeats)
    if declared is False or (repeats and all(other == head for other in heads)):
        return RankFindings("stride", repeats=repeats)
    return RankFindings("itself", is_sure=False, repeats=repeats)


def choose_layout(dataset: Any, plan: BatchPlan, lanes: int) -> Layout:
    """Choose how to split a training stream, into at most `lanes`. Every rank must call it."""
    by_rank, is_sure, repeats = examine_ranks(dataset, plan, adapt=plan.rules > 1)
    if plan.rules == 1:
        if by_rank == "itself":
            logger.warning(
                "The training stream seems to split itself by rank. This run began under RULES 1, "
                "which splits it again and so leaves samples out. A new run trains on all of them.",
                extra=CAVEAT,
            )
        return layout_of_rules_1(dataset, lanes)
    if not repeats and not is_sure:
        logger.warning(
            "The training stream gives other items each time that it is read, so it cannot be "
            "split over the processes. Each takes all that the stream gives it, and unless the "
            "stream splits itself, they repeat each other's samples. Let it draw from the global "
            "generators, or give it `shard(num_shards, index)` or `splits_by_rank`.",
            extra=CAVEAT,
        )
    layout = _with_lanes(dataset, plan, by_rank, lanes)
    words = {"itself": "by itself", "shard": "by its `shard`", "stride": "by reading it whole"}
    if plan.world_size > 1:
        logger.info("The stream is split over the processes %s.", words[by_rank])
    if layout.lanes > 1:
        logger.info("The stream is split over %d workers %s.", layout.lanes, words[layout.by_lane])
    elif lanes > 1:
        logger.info("The stream cannot be split over workers, so one worker reads it.")
    return layout


def layout_of_rules_1(dataset: Any, lanes: int) -> Layout:
    splitter: Splitter = "shard" if hasattr(dataset, "shard") else "stride"
    return Layout(splitter, splitter, lanes)


def _with_lanes(dataset: Any, plan: BatchPlan, by_rank: Splitter, lanes: int) -> Layout:
    if hasattr(dataset, "shard"):
        ranks = plan.world_size if by_rank == "shard" else 1
        most = getattr(dataset, "num_shards", lanes * ranks) // ranks
        # All ranks must cut the stream into the same lanes, because each may take a part of every
        # lane.
        return Layout(by_rank, "shard", max(min(lanes, *gathered(most, plan)), 1))
    if lanes == 1:
        return Layout(by_rank, "stride", 1)

    def lane(worker: tuple[int, int] | None) -> Lane:
        return Lane(dataset, Share(worker=worker), plan.world_size, plan.seed)

    first = lane((lanes, 0))
    head = _head(first)
    if first.worker and first.worker.count_was_read and head != _head(lane((lanes, 1))):
        return Layout(by_rank, "itself", lanes)
    return Layout(by_rank, "stride", lanes if _head(lane(None)) == _head(lane(None)) else 1)
