"""One reader of a stream: it takes a share of the items, and can return to a saved position.

One pass over the stream is an epoch.
"""

import collections
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from toolkit.utils import seeding, torch_compat

from .copies import StreamCopy
from .fingerprints import chained

Position = dict[str, Any]

_END = object()
_ITEMS_COMPARED = 8


@dataclasses.dataclass(frozen=True)
class Share:
    """Which items of a stream a reader takes. The default is all of them.

    Attributes:
        shard: the `(count, index)` to pass to the stream's own `shard` method, if any.
        worker: the `(count, index)` that `get_worker_info()` reports to the stream. Without it,
            that function returns None.
        kept: a pattern of which items to keep, repeated over the items that the stream gives.
        own_seed: whether the worker's random numbers differ from those of the other workers.
        initialize_as: the worker `(count, index)` as which the stream's `worker_init_fn` is called.
    """

    shard: tuple[int, int] | None = None
    worker: tuple[int, int] | None = None
    kept: tuple[bool, ...] = (True,)
    own_seed: bool = False
    initialize_as: tuple[int, int] | None = None


class WorkerInfo:
    """The result of `get_worker_info()` in a reader. It records whether `num_workers` is read."""

    def __init__(self, count: int, index: int, dataset: object) -> None:
        self.id, self.seed, self.dataset = index, index, dataset
        self._count, self.count_was_read = count, False

    @property
    def num_workers(self) -> int:
        self.count_was_read = True
        return self._count


class StreamReader:
    """Reads a share of a stream, pass after pass. It seeds the global generators for each item.

    Args:
        ranks: the number of processes that share the stream.
        step_size: the number of items in this rank's part of a training step. Without it, the
            reader does not track its position.

    Attributes:
        epoch: the number of the current pass.
        read: how many items the stream has given in this pass, including those not kept.
    """

    def __init__(
        self,
        source: IterableDataset,
        share: Share,
        ranks: int,
        seed: int,
        step_size: int | None = None,
    ) -> None:
        self._source, self._ranks, self._seed = source, ranks, seed
        self.share = share
        self._mark_period = step_size and max(step_size, _ITEMS_COMPARED)
        # Readers that divide one order of items among them, or let the stream divide it, must all
        # see the same order. So the seed differs only between readers that read different shards.
        self._seed_parts = (seed, "stream", share.shard[1] if share.shard else 0)
        if share.own_seed and share.worker:
            self._seed_parts = (seed, "stream worker", share.worker[1])
        self._origin: list[int] | None = None
        self._reopen(0)

    def _reopen(self, epoch: int, state: Any = None) -> None:
        self.stream = StreamCopy(self._source, self._ranks, self._seed)
        if self.share.shard:
            self.stream.shard(*self.share.shard)
        dataset, worker = self.stream.dataset, self.share.worker
        self.worker = WorkerInfo(*worker, dataset) if worker else None
        if self.share.initialize_as:
            info = self.worker or WorkerInfo(*self.share.initialize_as, dataset)
            info.seed = seeding.derive_seed(self._seed, "stream worker", info.id)
            with torch_compat.worker_info_as(info), seeding.isolated_rng(info.seed):
                dataset.worker_init_fn(info.id)
        self._has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        if state is not None:
            dataset.load_state_dict(copy.deepcopy(state))
        self._begin(epoch, state)

    def _begin(self, epoch: int, state: object) -> None:
        self.epoch, self.read, self.ended = epoch, 0, False
        self._kept = self._digest = 0
        self._opening = [0, 0]
        self._start_state = state
        self._marks: collections.deque[Position] = collections.deque(maxlen=2)
        self._iterator: Iterator[Any] | None = None

    def _state(self) -> Any:
        return copy.deepcopy(self.stream.dataset.state_dict()) if self._has_state else None

    # Reading

    def _next_raw(self) -> Any:
        if self._iterator is None:
            epoch_seed = seeding.derive_seed(*self._seed_parts, self.epoch)
            if self.worker:
                self.worker.seed = epoch_seed + self.worker.id
            seeding.seed_host(epoch_seed)
            self._iterator = self.stream.begin(self.epoch)
        seeding.seed_host(seeding.derive_seed(*self._seed_parts, self.epoch, self.read))
        item = next(self._iterator, _END)
        self.ended = item is _END
        self.read += not self.ended
        return item

    def take(self, count: int, until: float = math.inf) -> list[Any]:
        """The next `count` items, or fewer if the pass ends or `read` reaches `until`."""
        items: list[Any] = []
        with torch_compat.worker_info_as(self.worker):
            while len(items) < count and not self.ended and self.read < until:
                item = self._next_raw()
                if item is not _END and self.share.kept[(self.read - 1) % len(self.share.kept)]:
                    items.append(item)
                    if self._mark_period:
                        self._count(item)
        return items

    def _count(self, item: object) -> None:
        self._kept, self._digest = self._kept + 1, chained(self._digest, item)
        if self._kept <= _ITEMS_COMPARED:
            self._opening = [self.read, self._digest]
            self._origin = self._origin if self.epoch else self._opening
        if self._has_state and self._mark_period and self._kept % self._mark_period == 0:
            self._marks.append(self._here() | {"state": self._state()})

    def _here(self) -> Position:
        return {"read": self.read, "kept": self._kept, "digest": self._digest}

    def _read_to(self, read: float) -> None:
        while self.take(1, read):
            pass

    def move_to(self, epoch: int) -> None:
        """Advance to pass `epoch`.

        Earlier passes are read to their end, because a stream may count its passes itself.
        """
        while self.epoch < epoch:
            self._read_to(math.inf)
            self._begin(self.epoch + 1, self._state())

    # Positions

    def position(self) -> Position:
        """Plain data with which `seek` or `replay` can return to the current position.

        The stream's own `state_dict` in it, under `mark`, was taken a few items earlier. `seek`
        loads that state and reads those items again, which shows whether the state is complete. It
        is incomplete if, for example, it leaves out a shuffle buffer.
        """
        earlier = [mark for mark in self._marks if mark["kept"] + _ITEMS_COMPARED <= self._kept]
        return self._here() | {
            "epoch": self.epoch,
            "opening": self._opening,
            "origin": self._origin,
            "start_state": self._start_state,
            "mark": earlier[-1] if earlier else None,
        }

    def seek(self, position: Position) -> bool:
        """Go to `position` by loading the stream's own state. Returns whether that succeeded."""
        if "digest" not in position:  # This is the start of an epoch.
            self._reopen(position["epoch"])
            return True
        mark = position["mark"]
        if mark is None:
            return False
        self._reopen(position["epoch"], mark["state"])
        self.read, self._kept, self._digest = mark["read"], mark["kept"], mark["digest"]
        self._opening, self._origin = position["opening"], position["origin"]
        self._start_state = position["start_state"]
        self._marks.append(mark)
        return self._arrives(position["read"], position["digest"])

    def replay(self, position: Position) -> tuple[bool, int]:
        """Go to `position` by reading the stream again.

        Returns:
            Whether the stream gave the same items as before, and the number of items read. If the
            items differed, the reader is left as near to the position as the stream allows.
        """
        epoch, cost = position["epoch"], 0
        # The items of a pass may be independent of earlier passes, depend on how many were started,
        # or depend on their having been read in full. Try these cases from the cheapest on, by
        # reading no item, one item, or all items of each earlier pass.
        attempts = (0, 1, None) if epoch else (0,)
        for items_per_earlier_epoch in attempts:
            if items_per_earlier_epoch == 0:
                self._reopen(epoch, position["start_state"])
            else:
                self._reopen(0)
                if position["origin"] and not self._arrives(*position["origin"]):
                    cost += self.read
                    break
                while self.epoch < epoch:
                    self._read_to(items_per_earlier_epoch or math.inf)
                    cost += self.read
                    self._begin(self.epoch + 1, self._state())
            is_exact = self._arrives(*position["opening"])
            is_exact = is_exact and self._arrives(position["read"], position["digest"])
            cost += self.read
            self._origin = position["origin"]
            if is_exact:
                return True, cost
        if position["mark"]:
            self.seek(position)
            return False, cost
        self._reopen(epoch, position["start_state"])
        self._read_to(position["read"])
        return False, cost + self.read

    def _arrives(self, read: int, digest: int) -> bool:
        self._read_to(read)
        return (self.read, self._digest) == (read, digest)

    def batches(self, size: int) -> Iterator[list[Any]]:
        """Yield the rest of this pass in lists of `size`, preserving the global generators."""
        while True:
            with seeding.isolated_rng():
                items = self.take(size)
            if not items:
                return
            yield items
