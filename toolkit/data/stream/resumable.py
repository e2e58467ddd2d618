"""The reader of a training stream, which gives steps and can return to a saved position."""

import copy
import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from toolkit.utils import seeding

from ..batches import Chunk, Collate, collate_chunks
from ..index import index_of
from .fingerprints import fingerprint
from .reader import StreamReader

Position = dict[str, Any]

_ITEMS_COMPARED = 8


class Delivery(NamedTuple):
    """A whole step's chunks or some uncollated items, and the reader's position after them."""

    chunks: list[Chunk] | None
    items: list[Any]
    position: Position


@dataclass
class ResumableReader(StreamReader):
    """A reader that keeps a checksum of its items, to tell whether a resume has found them again.

    `_opening` and `_origin` hold `read` and the checksum after the first few items of this pass and
    of the first pass. They show early that a replay is on the wrong track.
    """

    collate: Collate = default_collate
    _finished_epoch = -1
    _origin: list[int] | None = None

    def _begin(self, epoch: int, state: object) -> None:
        super()._begin(epoch, state)
        if self.worker and self.layout.from_dataloader:
            self._seed_parts = self.plan.seed, "stream worker", self.number
        self._kept = self._digest = 0
        self._opening = [0, 0]
        self._marks: list[Position] = []

    def _state(self) -> object:
        dataset = self.stream.dataset
        index = index_of(dataset)
        has_state = index.fact("state_dict") and index.fact("load_state_dict")
        return copy.deepcopy(dataset.state_dict()) if has_state else None

    def _here(self) -> Position:
        return {"read": self.read, "kept": self._kept, "digest": self._digest}

    def _note(self, item: object) -> None:
        self._kept += 1
        self._digest = zlib.crc32(fingerprint(item).to_bytes(4), self._digest)
        if self._kept <= _ITEMS_COMPARED:
            self._opening = [self.read, self._digest]
            if not self.epoch:
                self._origin = self._opening
        if self._kept % max(len(self.plan.rows), _ITEMS_COMPARED) == 0:
            state = self._state()
            if state is not None:
                self._marks = [*self._marks[-1:], self._here() | {"state": state}]

    def _read_to(self, read: float) -> None:
        while self.read < read and self.take(1):
            pass

    def _move_to(self, epoch: int, items_of_each: float = math.inf) -> int:
        """Advance to pass `epoch`, and return the number of items in the passes before it.

        By default those passes are read to their end, because a stream may count them itself.
        """
        cost = 0
        while self.epoch < epoch:
            self._read_to(items_of_each)
            cost += self.read
            self._begin(self.epoch + 1, self._state())
        return cost

    def loose_items(self, epoch: int, count: int) -> Delivery:
        """Return the next `count` items of pass `epoch`, with the position after them.

        The stream's own `state_dict` in the position, under `mark`, was taken a few items earlier.
        `seek` loads that state and reads those items again, which shows whether the state is
        complete. It is incomplete if, for example, it leaves out a shuffle buffer.
        """
        self._move_to(epoch)
        items = self.take(count)
        earlier = [mark for mark in self._marks if mark["kept"] + _ITEMS_COMPARED <= self._kept]
        position = self._here() | {
            "epoch": self.epoch,
            "opening": self._opening,
            "origin": self._origin,
            "start_state": self._start_state,
            "mark": earlier[-1] if earlier else None,
        }
        return Delivery(None, items, position)

    def step(self, epoch: int) -> Delivery | None:
        """Return the next step of pass `epoch`.

        When too few items remain for a step, they are returned uncollated. Later calls for the same
        pass return None.
        """
        if epoch <= self._finished_epoch:
            return None
        plan = self.plan
        loose = self.loose_items(epoch, len(plan.rows))
        if len(loose.items) < len(plan.rows):
            self._finished_epoch = epoch
            return loose
        # Readers may read with the same random numbers, but each needs its own for collating, or
        # all would augment in the same way.
        seed = seeding.derive_seed(plan.seed, "collate", plan.rank, self.number, epoch, self.read)
        seeding.seed_host(seed)
        return Delivery(collate_chunks(loose.items, plan.chunks, self.collate), [], loose.position)

    def seek(self, position: Position) -> bool:
        """Go to `position` by loading the stream's own state. Return whether that succeeded."""
        mark = position["mark"]
        if mark is None:
            return False
        self._open(position["epoch"], mark["state"])
        self.read = mark["read"]
        self._kept = mark["kept"]
        self._digest = mark["digest"]
        self._opening = position["opening"]
        self._origin = position["origin"]
        self._start_state = position["start_state"]
        self._marks = [mark]
        return self._arrives(position["read"], position["digest"])

    def replay(self, position: Position) -> tuple[bool, int]:
        """Go to `position` by reading the stream again.

        Returns:
            Whether the stream gave the same items as before, and the number of items read. If the
            items differed, the reader is left as near to the position as the stream allows.
        """
        epoch = position["epoch"]
        read = position["read"]
        cost = 0
        # The items of a pass may be independent of earlier passes, depend on how many were started,
        # or depend on their having been read in full. Try these cases from the cheapest on, by
        # reading no item, one item, or all items of each earlier pass.
        attempts = [0, 1, math.inf] if epoch else [0]
        for items_of_each in attempts:
            if items_of_each:
                self._open(0)
                if position["origin"] and not self._arrives(*position["origin"]):
                    break
                cost += self._move_to(epoch, items_of_each)
            else:
                self._open(epoch, position["start_state"])
            is_exact = self._arrives(*position["opening"])
            is_exact = is_exact and self._arrives(read, position["digest"])
            cost += self.read
            self._origin = position["origin"]
            if is_exact:
                return True, cost
        if position["mark"]:
            self.seek(position)
            return False, cost
        self._open(epoch, position["start_state"])
        self._read_to(read)
        return False, cost + self.read

    def _arrives(self, read: int, digest: int) -> bool:
        self._read_to(read)
        return (self.read, self._digest) == (read, digest)
