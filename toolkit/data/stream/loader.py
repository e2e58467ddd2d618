"""The training loader of a stream."""

import dataclasses
import itertools
import logging
import time
from collections.abc import Iterator
from typing import Any

from toolkit.data.loader import Chunk, Collate, TrainLoader, collate_chunks, collate_of
from toolkit.data.plan import BatchPlan
from toolkit.utils import seeding
from toolkit.utils.errors import CAVEAT
from toolkit.utils.tree import to_device

from .crew import Crew, Delivery, Reader, empty_stream
from .lane import Position
from .layout import Layout, choose_layout, gathered, layout_of_rules_1

logger = logging.getLogger(__name__)


class StreamLoader(TrainLoader):
    """A training loader for an `IterableDataset`, which may or may not split itself.

    The loader finds out whether the stream splits itself by rank or by worker, and splits it where
    it does not. Each rank has up to one reader, called a lane, for each worker, and the lanes take
    turns. If the number of workers was left at `auto`, there is one lane. A rank sees each of its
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
        self._most_lanes = 1 if plan.auto_workers else max(plan.num_workers, 1)
        self._layout: Layout | None = None
        self._positions: list[Position | None] = []
        # Used with several lanes: the current pass, the lane whose turn is next, and the number of
        # steps made so far from the items left over at the end of the pass.
        self._lap = self._turn = self._pooled_steps = 0
        self._ready: Crew | None = None

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        crew, self._ready = self._ready or self._start_crew(), None
        try:
            is_simple = len(self._positions) == 1 or self.plan.rules == 1
            for chunks in self._by_turns(crew, start) if is_simple else self._by_passes(crew):
                yield to_device(chunks, self.plan.device)
        finally:
            crew.close()

    def _by_turns(self, crew: Crew, start: int) -> Iterator[list[Chunk]]:
        crew.standing_job = (Reader.step_across_passes,)
        for step in itertools.count(start):
            lane = step % len(self._positions)
            chunks, _, self._positions[lane] = crew.receive(lane)
            yield chunks

    def _by_passes(self, crew: Crew) -> Iterator[list[Chunk]]:
        """Take whole steps from the lanes in turn, then pool their leftover items into more steps.

        The pool is never saved. Until the pass ends, each lane's saved position stays before its
        leftover items, so a resumed run reads them again.
        """
        lanes, size = range(len(self._positions)), len(self.plan.rows)
        while True:
            crew.standing_job = (Reader.step_within, self._lap)
            endings: dict[int, Delivery] = {}
            while len(endings) < len(lanes):
                lane, self._turn = self._turn, (self._turn + 1) % len(lanes)
                if lane not in endings:
                    delivery = crew.receive(lane)
                    if delivery.chunks is None:
                        endings[lane] = delivery
                    else:
                        self._positions[lane] = delivery.position
                        yield delivery.chunks
            crew.standing_job = None
            pool = [item for lane in lanes for item in endings[lane].items]
            while (first := self._pooled_steps * size) + size <= len(pool):
                self._pooled_steps += 1
                yield self._collated(pool[first : first + size])
            self._positions = [endings[lane].position for lane in lanes]
            if not any(ending.position["kept"] for ending in endings.values()):
                raise empty_stream(self.plan)
            self._lap, self._turn, self._pooled_steps = self._lap + 1, 0, 0
            if rest := pool[first:]:
                yield self._collated(self._filled_up(crew, rest))

    def _filled_up(self, crew: Crew, items: list[Any]) -> list[Any]:
        """Complete the last `items` of a pass to a whole step, with the first items of the next."""
        size = len(self.plan.rows)
        while True:
            had = len(items)
            for lane in range(len(self._positions)):
                (delivery,) = crew.ask(Reader.loose_items, {lane: (self._lap, size - len(items))})
                items, self._positions[lane] = items + delivery.items, delivery.position
                if len(items) == size:
                    return items
            if len(items) == had:
                raise empty_stream(self.plan)
            self._lap += 1

    def _collated(self, items: list[Any]) -> list[Chunk]:
        plan = self.plan
        seed = seeding.derive_seed(plan.seed, "pool", plan.rank, self._lap, self._pooled_steps)
        with seeding.isolated_rng(seed):
            return collate_chunks(items, plan.chunks, self.collate)

    def _start_crew(self) -> Crew:
        if self._layout is None:
            self._layout = choose_layout(self.dataset, self.plan, self._most_lanes)
            first = {"lap": self._lap, "read": 0} if self._lap else None
            self._positions = [first] * self._layout.lanes
        parts = self.dataset, self.plan, self.collate, self._layout
        crew = Crew([Reader(*parts, number) for number in range(self._layout.lanes)], self.plan)
        try:
            self._return_to_positions(crew)
        except BaseException:
            crew.close()
            raise
        return crew

    def _return_to_positions(self, crew: Crew) -> None:
        positions = {lane: (each,) for lane, each in enumerate(self._positions) if each}
        arrived = crew.ask(Reader.seek, positions)
        lost = {
            lane: positions[lane] for lane, ok in zip(positions, arrived, strict=True) if not ok
        }
        counts = gathered([each["read"] for (each,) in lost.values()], self.plan)
        if not any(counts):
            return
        is_lossy = any(each.get("mark") for (each,) in lost.values())
        logger.info(
            "%sThe stream is replayed up to where it stopped, which reads %d items again.",
            "The stream's own state leaves something out, such as a shuffle buffer. " * is_lossy,
            sum(map(sum, counts)),
        )
        started = time.monotonic()
        results = crew.ask(Reader.replay, lost)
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
        """Return how the stream is split, and the position of each of this rank's lanes."""
        return {
            "world_size": self.plan.world_size,
            "lanes": list(self._positions),
            "layout": self._layout and dataclasses.asdict(self._layout),
            "progress": [self._lap, self._turn, self._pooled_steps],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved position.

        If the stream's own saved state does not lead back to the position, the stream is read again
        up to it. With another number of processes, a new pass begins, with a warning.

        Args:
            state: a result of `state_dict`.
        """
        positions = list(state["lanes"])
        self._lap, self._turn, self._pooled_steps = state.get("progress", (0, 0, 0))
        self._layout, self._positions, self._ready = None, positions, None
        if state["world_size"] != self.plan.world_size:
            logger.warning(
                "The stream is split anew for this process count, so it starts a new pass.",
                extra=CAVEAT,
            )
            lap = 1 + max((position["lap"] for position in positions if position), default=0)
            self._lap, self._turn, self._pooled_steps = max(gathered(lap, self.plan)), 0, 0
            return
        if "layout" not in state:
            self._layout = layout_of_rules_1(self.dataset, len(positions))
            _warn_of_first_release(self.dataset, self.plan, positions)
        elif state["layout"]:
            self._layout = Layout(**state["layout"])
        if self._layout and self._layout.lanes != self._most_lanes:
            logger.info("The stream keeps its %d lanes per process.", self._layout.lanes)
        # Without workers there are no processes to start, so go to the saved positions at once.
        if self._layout and not self.plan.num_workers:
            self._ready = self._start_crew()


def _warn_of_first_release(dataset: Any, plan: BatchPlan, positions: list[Any]) -> None:
    # This is called only for its warning about a stream that is split twice.
    choose_layout(dataset, plan, len(positions))
    if any(position and "dataset" in position for position in positions):
        logger.warning(
            "This checkpoint is too old for the stream's saved state to be checked. If the stream "
            "has a shuffle buffer, the samples that were in it are skipped in this pass.",
            extra=CAVEAT,
        )
