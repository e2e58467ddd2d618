"""One reader of a stream, which takes its share of the items. One pass is an epoch."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, Literal

from toolkit.utils import seeding, torch_compat

from ..plan import BatchPlan
from .copies import StreamCopy

Splitter = Literal["itself", "shard", "stride"]
"""How a stream is split.

With `itself`, the stream does the splitting. With `shard`, its `shard` method is called. With
`stride`, every reader reads the whole stream and keeps only its own share of the items.
"""

_END = object()


@dataclass(frozen=True)
class Layout:
    """How a stream is split over the ranks and over each rank's readers, and the number of readers.

    By default one reader takes all that the stream gives. `from_dataloader` is set for a stream
    that came in a DataLoader with workers. As in that loader, its `worker_init_fn` is called, and
    workers that split the stream each train with their own seed.
    """

    by_rank: Splitter = "itself"
    by_worker: Splitter = "stride"
    readers: int = 1
    from_dataloader: bool = False

    def pattern(self, reader: int, plan: BatchPlan) -> list[bool]:
        """Which items this rank's reader number `reader` keeps. The pattern repeats."""
        ranks = plan.world_size
        kept = [True]
        if self.by_rank == "stride":
            # Each rank gets items in proportion to its part of the batch. Each reader starts with
            # another rank, so that those left over at the readers' ends do not all go to rank 0.
            size = plan.batch_size if plan.batch_size % ranks else ranks
            turn = 0 if self.by_worker == "stride" else reader
            kept = [(place + turn) % size % ranks == plan.rank for place in range(size)]
        if self.by_worker == "stride":
            owners = cycle(range(self.readers))
            kept = [own and next(owners) == reader for own in kept * self.readers]
        return kept


@dataclass
class WorkerInfo:
    """The result of `get_worker_info()` in a reader. It records whether `num_workers` is read."""

    _count: int
    id: int
    dataset: object
    seed = 0
    count_was_read = False

    @property
    def num_workers(self) -> int:
        self.count_was_read = True
        return self._count


@dataclass
class StreamReader:
    """Reads a share of a stream, pass after pass. It seeds the global generators for each item.

    Attributes:
        number: which of this rank's readers it is.
        epoch: the number of the current pass.
        read: how many items the stream has given in this pass, including those not kept.
        worker: what `get_worker_info()` reports to the stream.
    """

    source: Iterable[Any]
    plan: BatchPlan
    layout: Layout = Layout()
    number: int = 0
    epoch: int = 0

    def __post_init__(self) -> None:
        self._pattern = self.layout.pattern(self.number, self.plan)
        self._open(self.epoch)

    def _open(self, epoch: int, state: object = None) -> None:
        """Take a new copy of the stream, load `state` into it, and begin the pass `epoch`."""
        plan = self.plan
        layout = self.layout
        stream = self.stream = StreamCopy(self.source, plan)
        # Readers that divide one order of items among them, or let the stream divide it, must all
        # see the same order. So the seed differs only between readers that read different shards.
        shard = 0
        if "shard" in (layout.by_rank, layout.by_worker):
            ranks = plan.world_size if layout.by_rank == "shard" else 1
            shard = self.number * ranks + plan.rank % ranks
            part = stream.dataset.shard(num_shards=ranks * layout.readers, index=shard)
            if part is not None:
                stream.dataset = part
        self._seed_parts = plan.seed, "stream", shard
        worker = WorkerInfo(layout.readers, self.number, stream.dataset)
        if layout.by_worker == "stride":
            # Readers that each read the whole stream must all be set up in the same way.
            worker = WorkerInfo(1, 0, stream.dataset)
        if layout.from_dataloader:
            worker.seed = seeding.derive_seed(plan.seed, "stream worker", worker.id)
            with torch_compat.worker_info_as(worker), seeding.isolated_rng(worker.seed):
                stream.dataset.worker_init_fn(worker.id)
        self.worker = worker if layout.by_worker == "itself" else None
        if state is not None:
            stream.dataset.load_state_dict(copy.deepcopy(state))
        self._begin(epoch, state)

    def _begin(self, epoch: int, state: object) -> None:
        self.epoch = epoch
        self.read = 0
        self._start_state = state
        self._iterator: Iterator[Any] | None = None

    def _note(self, item: object) -> None:
        """Take note of an item that is kept."""

    def take(self, count: int) -> list[Any]:
        """Return the next `count` items, or fewer if the pass ends."""
        items: list[object] = []
        with torch_compat.worker_info_as(self.worker):
            if self._iterator is None:
                seed = seeding.derive_seed(*self._seed_parts, self.epoch)
                if self.worker:
                    self.worker.seed = seed + self.worker.id
                seeding.seed_host(seed)
                # A stream's own iterator may start again after its end, but a chain does not.
                self._iterator = chain(self.stream.begin(self.epoch))
            while len(items) < count:
                seeding.seed_host(seeding.derive_seed(*self._seed_parts, self.epoch, self.read))
                item = next(self._iterator, _END)
                if item is _END:
                    break
                is_kept = self._pattern[self.read % len(self._pattern)]
                self.read += 1
                if is_kept:
                    items.append(item)
                    self._note(item)
        return items

    def batches(self, size: int) -> Iterator[list[Any]]:
        """Yield the rest of this pass in lists of `size`, preserving the global generators."""
        while True:
            with seeding.isolated_rng():
                items = self.take(size)
            if not items:
                return
            yield items

    def items(self, at_once: int = 1) -> Iterator[Any]:
        """Like `batches`, but give the items one by one."""
        return chain.from_iterable(self.batches(at_once))


def first_items(dataset: Iterable[object], count: int) -> Iterator[Any]:
    """Read the beginning of a stream, from a copy, so that the stream itself does not advance.

    The global generators are seeded in the same way at each call, and restored afterwards.

    Args:
        dataset: an `IterableDataset`.
        count: the greatest number of items to read.

    Returns:
        An iterator over the stream's first items.
    """
    return islice(StreamReader(dataset, BatchPlan(1, world_size=1)).items(), count)
