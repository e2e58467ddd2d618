"""The training loader of a stream, and the pool of readers that it takes its steps from."""

import collections
import dataclasses
import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset

from toolkit.data.batches import Chunk, Collate, collate_chunks, collate_of
from toolkit.data.loader import TrainLoader
from toolkit.data.plan import BatchPlan
from toolkit.data.workers import map_in_workers
from toolkit.utils import CAVEAT, UserError, seeding, torch_compat
from toolkit.utils.tree import to_device

from .layout import Layout, choose_layout, gathered
from .reader import Position, StreamReader

logger = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """What a reader returns: a step's chunks or uncollated items, and its position after them.

    `items` is used when the reader does not give a whole step, as at the end of a pass.
    """

    chunks: list[Chunk] | None
    items: list[Any]
    position: Position


@dataclasses.dataclass
class StepReader:
    """The jobs that one reader can be given. A job that returns None delivers no result."""

    dataset: Any
    plan: BatchPlan
    collate: Collate
    layout: Layout
    number: int
    _finished_epoch: int = -1

    @functools.cached_property
    def reader(self) -> StreamReader:
        plan = self.plan
        share = self.layout.share(self.number, plan)
        return StreamReader(self.dataset, share, plan.world_size, plan.seed, len(plan.rows))

    def seek(self, position: Position) -> bool:
        return self.reader.seek(position)

    def replay(self, position: Position) -> tuple[bool, int]:
        return self.reader.replay(position)

    def loose_items(self, epoch: int, count: int) -> StepResult:
        self.reader.move_to(epoch)
        return StepResult(None, self.reader.take(count), self.reader.position())

    def step_within(self, epoch: int) -> StepResult | None:
        """The next step of pass `epoch`.

        When too few items remain for a step, they are returned uncollated. Later calls for the same
        pass return None.
        """
        self.reader.move_to(epoch)
        if epoch <= self._finished_epoch:
            return None
        items = self.reader.take(len(self.plan.rows))
        if len(items) == len(self.plan.rows):
            return self._collated(items)
        self._finished_epoch = epoch
        return StepResult(None, items, self.reader.position())

    def step_across_epochs(self) -> StepResult:
        """The next step. A reader that runs out begins a new pass, so no rank waits for another."""
        reader, size = self.reader, len(self.plan.rows)
        items = reader.take(size)
        while len(items) < size:
            reader.move_to(reader.epoch + 1)
            more = reader.take(size - len(items))
            if not more:
                raise empty_stream(self.plan, self.number, self.layout.readers)
            items += more
        return self._collated(items)

    def _collated(self, items: list[Any]) -> StepResult:
        reader, plan = self.reader, self.plan
        # Readers may read with the same random numbers, but each needs its own for collating, or
        # all would augment in the same way.
        seeding.seed_host(
            seeding.derive_seed(
                plan.seed, "collate", plan.rank, self.number, reader.epoch, reader.read
            )
        )
        return StepResult(collate_chunks(items, plan.chunks, self.collate), [], reader.position())


def empty_stream(plan: BatchPlan, reader: int = 0, readers: int = 1) -> UserError:
    return UserError(
        f"Shard {plan.rank * readers + reader} of {plan.world_size * readers} of the training "
        "stream is empty. Each process needs a part, so give the stream more files, or use fewer "
        "processes. A stream must also start again each time that it is read to its end."
    )


Job = tuple[Any, ...]
"""A method of `StepReader`, followed by its arguments."""


@dataclasses.dataclass
class _Serve:
    readers: list[StepReader]
    is_in_a_job: bool = dataclasses.field(default_factory=dist.is_initialized)

    def __call__(self, addressed: tuple[int, Job | None]) -> Any:
        number, job = addressed
        plan = self.readers[number].plan
        if plan.world_size > 1 and self.is_in_a_job and not dist.is_initialized():
            # A spawned worker has no process group, but a stream may ask torch for its rank.
            torch_compat.pose_as_rank(plan.rank, plan.world_size)
        return number, job[0](self.readers[number], *job[1:]) if job else None


class ReaderPool:
    """Gives jobs to the readers in turn, ahead of time, and keeps each reader's results in order.

    Attributes:
        standing_job: the job that a reader gets on its turn if `ask` has not given it another.
    """

    def __init__(self, readers: list[StepReader], plan: BatchPlan) -> None:
        self.standing_job: Job | None = None
        self._asked: dict[int, Job] = {}
        self._results: list[collections.deque[Any]] = [collections.deque() for _ in readers]
        workers = len(readers) if plan.num_workers else 0
        self._answers = map_in_workers(_Serve(readers), self._jobs(), plan, workers)

    def _jobs(self) -> Iterator[tuple[int, Job | None]]:
        for number in itertools.cycle(range(len(self._results))):
            yield number, self._asked.pop(number, self.standing_job)

    def receive(self, number: int) -> Any:
        """Wait for the next result of reader `number`, and return it."""
        while not self._results[number]:
            sender, result = next(self._answers)
            if result is not None:
                self._results[sender].append(result)
        return self._results[number].popleft()

    def ask(self, method: Callable[..., Any], arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        """Run `method` in several readers at the same time, and return their results.

        `arguments` maps each reader's number to its arguments. `standing_job` must be None.
        """
        self._asked |= {number: (method, *each) for number, each in arguments.items()}
        return [self.receive(number) for number in arguments]

    def close(self) -> None:
        self._answers.close()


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

    def __init__(
        self, dataset: IterableDataset, plan: BatchPlan, collate: Collate | None = None
    ) -> None:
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
