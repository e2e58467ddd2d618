"""Running a rank's readers of a stream, each in a worker or all in the training process."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from toolkit.data.batches import Chunk, Collate, collate_chunks
from toolkit.data.plan import BatchPlan
from toolkit.data.workers import map_in_workers
from toolkit.utils import UserError, seeding, torch_compat

from .layout import Layout
from .reader import Position, StreamReader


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
