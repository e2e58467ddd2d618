"""Running a rank's lanes, each in its own worker process or all in the training process.

A lane is one reader of a stream; see `lane.py`.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from toolkit.data.loader import Chunk, Collate, collate_chunks
from toolkit.data.plan import BatchPlan
from toolkit.data.workers import map_in_workers
from toolkit.utils import UserError, seeding, torch_compat

from .lane import Lane, Position
from .layout import Layout


class Delivery(NamedTuple):
    """What a lane returns: a step's chunks or uncollated items, and its position after them.

    `items` is used when the lane does not give a whole step, as at the end of a pass.
    """

    chunks: list[Chunk] | None
    items: list[Any]
    position: Position


@dataclasses.dataclass
class Reader:
    """The jobs that one lane can be given. A job that returns None delivers no result."""

    dataset: Any
    plan: BatchPlan
    collate: Collate
    layout: Layout
    number: int
    _finished_lap: int = -1

    @functools.cached_property
    def lane(self) -> Lane:
        plan = self.plan
        share = self.layout.share(self.number, plan)
        return Lane(self.dataset, share, plan.world_size, plan.seed, plan.rules > 1, len(plan.rows))

    def seek(self, position: Position) -> bool:
        return self.lane.seek(position)

    def replay(self, position: Position) -> tuple[bool, int]:
        return self.lane.replay(position)

    def loose_items(self, lap: int, count: int) -> Delivery:
        self.lane.move_to(lap)
        return Delivery(None, self.lane.take(count), self.lane.position())

    def step_within(self, lap: int) -> Delivery | None:
        """The next step of pass `lap`.

        When too few items remain for a step, they are returned uncollated. Later calls for the same
        pass return None.
        """
        self.lane.move_to(lap)
        if lap <= self._finished_lap:
            return None
        items = self.lane.take(len(self.plan.rows))
        if len(items) == len(self.plan.rows):
            return self._collated(items)
        self._finished_lap = lap
        return Delivery(None, items, self.lane.position())

    def step_across_passes(self) -> Delivery:
        """The next step. A lane that runs out begins a new pass, so no rank waits for another."""
        lane, size = self.lane, len(self.plan.rows)
        items = lane.take(size)
        while len(items) < size:
            lane.move_to(lane.lap + 1)
            if not (more := lane.take(size - len(items))):
                raise empty_stream(self.plan, self.number, self.layout.lanes)
            items += more
        return self._collated(items)

    def _collated(self, items: list[Any]) -> Delivery:
        lane, plan = self.lane, self.plan
        # Lanes may read with the same random numbers, but each needs its own for collating, or all
        # would augment in the same way.
        if plan.rules > 1:
            place = plan.rank, self.number, lane.lap, lane.read
            seeding.seed_host(seeding.derive_seed(plan.seed, "collate", *place))
        return Delivery(collate_chunks(items, plan.chunks, self.collate), [], lane.position())


def empty_stream(plan: BatchPlan, lane: int = 0, lanes: int = 1) -> UserError:
    return UserError(
        f"Shard {plan.rank * lanes + lane} of {plan.world_size * lanes} of the training stream is "
        "empty. Each process needs a part, so give the stream more files, or use fewer processes. "
        "A stream must also start again each time that it is read to its end."
    )


Job = tuple[Any, ...]
"""A method of `Reader`, followed by its arguments."""


@dataclasses.dataclass
class _Serve:
    readers: list[Reader]
    is_in_a_job: bool = dataclasses.field(default_factory=dist.is_initialized)

    def __call__(self, addressed: tuple[int, Job | None]) -> Any:
        number, job = addressed
        plan = self.readers[number].plan
        if plan.world_size > 1 and self.is_in_a_job and not dist.is_initialized():
            # A spawned worker has no process group, but a stream may ask torch for its rank.
            torch_compat.pose_as_rank(plan.rank, plan.world_size)
        return number, job[0](self.readers[number], *job[1:]) if job else None


class Crew:
    """Gives jobs to the lanes in turn, ahead of time, and keeps each lane's results in order.

    Attributes:
        standing_job: the job that a lane gets on its turn if `ask` has not given it another.
    """

    def __init__(self, readers: list[Reader], plan: BatchPlan) -> None:
        self.standing_job: Job | None = None
        self._asked: dict[int, Job] = {}
        self._results: list[collections.deque[Any]] = [collections.deque() for _ in readers]
        workers = len(readers) if plan.num_workers else 0
        self._answers = map_in_workers(_Serve(readers), self._jobs(), plan, workers)

    def _jobs(self) -> Iterator[tuple[int, Job | None]]:
        for number in itertools.cycle(range(len(self._results))):
            yield number, self._asked.pop(number, self.standing_job)

    def receive(self, number: int) -> Any:
        """Wait for the next result of lane `number`, and return it."""
        while not self._results[number]:
            sender, result = next(self._answers)
            if result is not None:
                self._results[sender].append(result)
        return self._results[number].popleft()

    def ask(self, method: Callable[..., Any], arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        """Run `method` in several lanes at the same time, and return their results.

        `arguments` maps each lane's number to its arguments. `standing_job` must be None.
        """
        self._asked |= {number: (method, *each) for number, each in arguments.items()}
        return [self.receive(number) for number in arguments]

    def close(self) -> None:
        self._answers.close()
