"""The training loader of a stream."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any

from toolkit.data.batches import Chunk, Collate, collate_chunks, collate_of
from toolkit.data.loader import TrainLoader
from toolkit.data.plan import BatchPlan
from toolkit.utils import CAVEAT, seeding
from toolkit.utils.tree import to_device

from .layout import Layout, choose_layout, gathered
from .pool import ReaderPool, StepReader, StepResult, empty_stream
from .reader import Position

logger = logging.getLogger(__name__)


class StreamLoader(TrainLoader):
    """A training loader for an `IterableDataset`, which may or may not split itself.

    The loader finds out whether the stream splits itself by rank or by worker, and splits it where
    it does not. Each rank has up to one reader for each worker, and the readers take
    turns. If the number of workers was left at `auto`, there is one reader. A rank sees each of its
    items once before it sees any again.

    Every rank must call the same methods in the same order, because the ranks compare their items.

    Args:
        dataset: the stream. It must start again each time that it is iterated over.
        plan: the batch size, seed, device and workers.
        collate: a function that turns a list of samples into a batch. The default is the dataset's
            `collate` or `collate_fn`, or else torch's `default_collate`.

    Raises:
        UserError: during iteration, if this rank's part of the stream is empty.
    """

    def __init__(self, dataset: Any, plan: BatchPlan, collate: Collate | None = None) -> None:
        super().__init__(plan.for_next_loader())
        self.dataset = dataset
        self.collate = collate or collate_of(dataset)
        self._most_readers = 1 if plan.auto_workers else max(plan.num_workers, 1)
        self._layout: Layout | None = None
        self._positions: list[Position | None] = []
        # With several readers: the current pass, the reader whose turn is next, and the number of
        # steps made so far from the items left over at the end of the pass.
        self._epoch = self._turn = self._leftover_steps = 0
        self._ready: ReaderPool | None = None

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        pool, self._ready = self._ready or self._start_pool(), None
        try:
            read = self._from_one_reader if len(self._positions) == 1 else self._from_several
            for chunks in read(pool):
                yield to_device(chunks, self.plan.device)
        finally:
            pool.close()

    def _from_one_reader(self, pool: ReaderPool) -> Iterator[list[Chunk]]:
        pool.standing_job = (StepReader.step_across_epochs,)
        while True:
            chunks, _, self._positions[0] = pool.receive(0)
            yield chunks

    def _from_several(self, pool: ReaderPool) -> Iterator[list[Chunk]]:
        """Take whole steps from the readers in turn, then make more steps of their leftovers.

        Leftovers are never saved. Until the pass ends, each reader's saved position stays before
        its leftover items, so a resumed run reads them again.
        """
        numbers, size = range(len(self._positions)), len(self.plan.rows)
        while True:
            pool.standing_job = (StepReader.step_within, self._epoch)
            endings: dict[int, StepResult] = {}
            while len(endings) < len(numbers):
                number, self._turn = self._turn, (self._turn + 1) % len(numbers)
                if number not in endings:
                    result = pool.receive(number)
                    if result.chunks is None:
                        endings[number] = result
                    else:
                        self._positions[number] = result.position
                        yield result.chunks
            pool.standing_job = None
            leftovers = [item for number in numbers for item in endings[number].items]
            del leftovers[: self._leftover_steps * size]
            while len(leftovers) >= size:
                self._leftover_steps += 1
                yield self._collated(leftovers[:size])
                del leftovers[:size]
            self._positions = [endings[number].position for number in numbers]
            if not any(ending.position["kept"] for ending in endings.values()):
                raise empty_stream(self.plan)
            self._epoch, self._turn, self._leftover_steps = self._epoch + 1, 0, 0
            if leftovers:
                yield self._collated(self._filled_up(pool, leftovers))

    def _filled_up(self, pool: ReaderPool, items: list[Any]) -> list[Any]:
        """Complete the last `items` of a pass to a whole step, with the first items of the next."""
        size = len(self.plan.rows)
        while True:
            had = len(items)
            for number in range(len(self._positions)):
                (result,) = pool.ask(
                    StepReader.loose_items, {number: (self._epoch, size - len(items))}
                )
                items, self._positions[number] = items + result.items, result.position
                if len(items) == size:
                    return items
            if len(items) == had:
                raise empty_stream(self.plan)
            self._epoch += 1

    def _collated(self, items: list[Any]) -> list[Chunk]:
        plan = self.plan
        seed = seeding.derive_seed(plan.seed, "pool", plan.rank, self._epoch, self._leftover_steps)
        with seeding.isolated_rng(seed):
            return collate_chunks(items, plan.chunks, self.collate)

    def _start_pool(self) -> ReaderPool:
        if self._layout is None:
            self._layout = choose_layout(self.dataset, self.plan, self._most_readers)
            first = {"epoch": self._epoch, "read": 0} if self._epoch else None
            self._positions = [first] * self._layout.readers
        readers = [
            StepReader(self.dataset, self.plan, self.collate, self._layout, number)
            for number in range(self._layout.readers)
        ]
        pool = ReaderPool(readers, self.plan)
        try:
            self._return_to_positions(pool)
        except BaseException:
            pool.close()
            raise
        return pool

    def _return_to_positions(self, pool: ReaderPool) -> None:
        positions = {number: (each,) for number, each in enumerate(self._positions) if each}
        arrived = pool.ask(StepReader.seek, positions)
        lost = {
            number: positions[number]
            for number, ok in zip(positions, arrived, strict=True)
            if not ok
        }
        counts = gathered([each["read"] for (each,) in lost.values()], self.plan)
        if not any(counts):
            return
        if any(each["mark"] for (each,) in lost.values()):
            logger.info("The stream's own state leaves something out, such as a shuffle buffer.")
        logger.info(
            "The stream is replayed up to where it stopped, which reads %d items again.",
            sum(map(sum, counts)),
        )
        started = time.monotonic()
        results = pool.ask(StepReader.replay, lost)
        results = [result for own in gathered(results, self.plan) for result in own]
        items, seconds = sum(cost for _, cost in results), time.monotonic() - started
        logger.info("The replay read %d items, and took %.1f s.", items, seconds)
        if not all(is_exact for is_exact, _ in results):
            logger.warning(
                "The training stream does not give the items that it gave before the stop, so this "
                "run differs from an unbroken one, and the current pass may repeat or miss "
                "samples. Either its data has changed, or it draws random numbers without a seed: "
                "give it a seed, or let it draw from the global generators.",
                extra=CAVEAT,
            )

    def state_dict(self) -> dict[str, Any]:
        """Return how the stream is split, and the position of each of this rank's readers."""
        return {
            "world_size": self.plan.world_size,
            "readers": list(self._positions),
            "layout": self._layout and dataclasses.asdict(self._layout),
            "progress": [self._epoch, self._turn, self._leftover_steps],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved position.

        If the stream's own saved state does not lead back to the position, the stream is read again
        up to it. With another number of processes, a new pass begins, with a warning.

        Args:
            state: a result of `state_dict`.
        """
        positions = list(state["readers"])
        self._epoch, self._turn, self._leftover_steps = state["progress"]
        self._layout, self._positions, self._ready = None, positions, None
        if state["world_size"] != self.plan.world_size:
            logger.warning(
                "The stream is split anew for this process count, so it starts a new pass.",
                extra=CAVEAT,
            )
            epoch = 1 + max((position["epoch"] for position in positions if position), default=0)
            self._epoch, self._turn, self._leftover_steps = max(gathered(epoch, self.plan)), 0, 0
            return
        if state["layout"]:
            self._layout = Layout(**state["layout"])
        if self._layout and self._layout.readers != self._most_readers:
            logger.info("The stream keeps its %d readers per process.", self._layout.readers)
        # Without workers there are no processes to start, so go to the saved positions at once.
        if self._layout and not self.plan.num_workers:
            self._ready = self._start_pool()
