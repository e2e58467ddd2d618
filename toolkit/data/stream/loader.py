"""The training loader of a stream, and the pool of readers that it takes its steps from."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, cycle
from operator import methodcaller
from typing import Any

import torch.distributed as dist
from torch.utils.data import IterableDataset

from toolkit.utils import State, UserError, log_caveat, logger, seeding, to_device, torch_compat

from ..batches import Chunk, Collate, collate_chunks, collate_of
from ..loader import Steps, TrainLoader
from ..plan import BatchPlan
from ..workers import map_in_workers
from .layout import choose_layout, gathered
from .reader import Layout
from .resumable import Delivery, Position, ResumableReader

Job = methodcaller
"""A call of a `ResumableReader`'s method. A job that returns None delivers no result."""


@dataclass
class _Worker:
    """Does the jobs of the readers, each of which is opened in the process that reads it."""

    open_reader: Callable[[int], ResumableReader]
    plan: BatchPlan
    is_distributed: bool
    readers: dict[int, ResumableReader]

    def __call__(self, addressed: tuple[int, Job | None]) -> tuple[int, Any]:
        number, job = addressed
        if self.is_distributed and not dist.is_initialized():
            # A spawned worker has no process group, but a stream may ask torch for its rank.
            torch_compat.pose_as_rank(self.plan.rank, self.plan.world_size)
        if number not in self.readers:
            self.readers[number] = self.open_reader(number)
        return number, job and job(self.readers[number])


class _Pool:
    """Gives jobs to the readers in turn, ahead of time, and keeps each reader's results in order.

    Attributes:
        standing_job: the job that a reader gets on its turn if `ask` has not given it another.
    """

    def __init__(self, worker: _Worker, count: int) -> None:
        self.standing_job: Job | None = None
        self._asked: dict[int, Job] = {}
        self._results: list[deque[Any]] = [deque() for _ in range(count)]
        jobs = ((n, self._asked.pop(n, self.standing_job)) for n in cycle(range(count)))
        plan = replace(worker.plan, num_workers=count if worker.plan.num_workers else 0)
        self.answers = map_in_workers(worker, jobs, plan)

    def receive(self, number: int) -> Any:
        """Wait for the next result of reader `number`, and return it."""
        while not self._results[number]:
            sender, result = next(self.answers)
            if result is not None:
                self._results[sender].append(result)
        return self._results[number].popleft()

    def ask(self, jobs: dict[int, Job]) -> list[Any]:
        """Give some readers a job each, and return the results. `standing_job` must be None."""
        self._asked |= jobs
        return list(map(self.receive, jobs))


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
        self._positions: list[Position] = []  # It is empty for a reader that has yet to begin.
        # The current pass, the reader whose turn is next, and the number of steps made so far from
        # the items left over at the end of the pass.
        self._epoch = self._turn = self._leftover_steps = 0

    def steps(self, start: int) -> Steps:
        plan = self.plan
        if self._layout is None:
            self._layout = choose_layout(self.dataset, plan, self._most_readers)
            self._positions = [{}] * self._layout.readers
        open_reader = partial(
            ResumableReader,
            self.dataset,
            plan,
            self._layout,
            epoch=self._epoch,
            collate=self.collate,
        )
        pool = _Pool(_Worker(open_reader, plan, dist.is_initialized(), {}), self._layout.readers)
        with closing(pool.answers):
            self._return_to_positions(pool)
            for chunks in self._read(pool):
                yield to_device(chunks, plan.device)

    def _read(self, pool: _Pool) -> Steps:
        """In each pass, take whole steps from the readers in turn, then steps of their leftovers.

        Leftovers are never saved. Until the pass ends, each reader's saved position stays before
        its leftover items, so a resumed run reads them again.
        """
        numbers = range(len(self._positions))
        size = len(self.plan.rows)
        leftovers: list[object] = []
        while True:
            # The last items of the pass before are made a whole step with the first of this one.
            for number in numbers:
                if leftovers:
                    job = Job("loose_items", self._epoch, size - len(leftovers))
                    [(_, items, self._positions[number])] = pool.ask({number: job})
                    leftovers += items
                if len(leftovers) == size:
                    yield self._collated(leftovers)
                    leftovers = []

            pool.standing_job = Job("step", self._epoch)
            endings: dict[int, Delivery] = {}
            while len(endings) < len(numbers):
                number = self._turn
                self._turn = (number + 1) % len(numbers)
                if number not in endings:
                    delivery = pool.receive(number)
                    if delivery.chunks is None:
                        endings[number] = delivery
                    else:
                        self._positions[number] = delivery.position
                        yield delivery.chunks
            pool.standing_job = None

            leftovers += [item for number in numbers for item in endings[number].items]
            del leftovers[: self._leftover_steps * size]
            while len(leftovers) >= size:
                self._leftover_steps += 1
                yield self._collated(leftovers[:size])
                del leftovers[:size]
            self._positions = [endings[number].position for number in numbers]
            if not any(position["kept"] for position in self._positions):
                raise UserError(
                    f"Shard {self.plan.rank} of {self.plan.world_size} of the training stream is "
                    "empty. Each process needs a part, so give the stream more files, or use fewer "
                    "processes. A stream must also start again each time that it is read to its "
                    "end."
                )
            self._epoch += 1
            self._turn = self._leftover_steps = 0

    def _collated(self, items: list[Any]) -> list[Chunk]:
        plan = self.plan
        seed = seeding.derive_seed(plan.seed, "pool", plan.rank, self._epoch, self._leftover_steps)
        with seeding.isolated_rng(seed):
            return collate_chunks(items, plan.chunks, self.collate)

    def _return_to_positions(self, pool: _Pool) -> None:
        begun = {number: each for number, each in enumerate(self._positions) if "digest" in each}
        arrived = pool.ask({number: Job("seek", each) for number, each in begun.items()})
        lost = {number: begun[number] for number, ok in zip(begun, arrived, strict=True) if not ok}
        counts = gathered([each["read"] for each in lost.values()], self.plan)
        if not any(counts):
            return
        if any(each["mark"] for each in lost.values()):
            logger.info("The stream's own state leaves something out, such as a shuffle buffer.")
        logger.info(
            "The stream is replayed up to where it stopped, which reads %d items again.",
            sum(map(sum, counts)),
        )
        started = time.monotonic()
        own = pool.ask({number: Job("replay", each) for number, each in lost.items()})
        are_exact, costs = zip(*chain(*gathered(own, self.plan)), strict=True)
        logger.info(
            "The replay read %d items, and took %.1f s.", sum(costs), time.monotonic() - started
        )
        if not all(are_exact):
            log_caveat(
                "The training stream does not give the items that it gave before the stop, so this "
                "run differs from an unbroken one, and the current pass may repeat or miss "
                "samples. Either its data has changed, or it draws random numbers without a seed: "
                "give it a seed, or let it draw from the global generators."
            )

    def state_dict(self) -> State:
        """Return how the stream is split, and the position of each of this rank's readers."""
        return {
            "world_size": self.plan.world_size,
            "readers": list(self._positions),
            "layout": self._layout and asdict(self._layout),
            "progress": [self._epoch, self._turn, self._leftover_steps],
        }

    def load_state_dict(self, state: State) -> None:
        """Continue from a saved position.

        If the stream's own saved state does not lead back to the position, `steps` first reads the
        stream again up to it. With another number of processes, a new pass begins, with a warning.

        Args:
            state: a result of `state_dict`.
        """
        self._positions = [position or {} for position in state["readers"]]
        epoch, self._turn, self._leftover_steps = state["progress"]
        self._epoch = max([epoch, *(position.get("epoch", 0) for position in self._positions)])
        self._layout = state["layout"] and Layout(**state["layout"])
        if state["world_size"] != self.plan.world_size:
            log_caveat("The stream is split anew for this process count, so it starts a new pass.")
            self._epoch = 1 + max(gathered(self._epoch, self.plan))
            self._layout = None
            self._turn = self._leftover_steps = 0
        elif self._layout and self._layout.readers != self._most_readers:
            logger.info("The stream keeps its %d readers per process.", self._layout.readers)
