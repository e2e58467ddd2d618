"""Training on and evaluating an `IterableDataset`, whose length need not be known."""

import copy
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from toolkit.utils import UserError, seeding, torch_compat
from toolkit.utils.tree import to_device

from .loader import Chunk, Collate, TrainLoader, collate_chunks, collate_of, map_eval_chunks
from .plan import BatchPlan
from .workers import map_in_workers

logger = logging.getLogger(__name__)

_END = object()


class _Shard:
    """Part `index` of `count` of a stream, with a position that can be saved.

    A dataset with `shard(num_shards, index)` splits itself. Any other is read in full, and every
    `count`-th item is kept.
    """

    def __init__(self, dataset: Any, index: int, count: int, seed: int) -> None:
        self.index, self.count = index, count
        self.strided = not hasattr(dataset, "shard")
        if not self.strided:
            part = dataset.shard(num_shards=count, index=index)
            dataset = dataset if part is None else part
        self.dataset = dataset
        self.stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        # Strided readers must all see one order, so they share their random numbers.
        self.seed_parts = (seed, "stream", 0 if self.strided else index)
        self.lap = 0
        self.read = 0
        self.iterator: Iterator[Any] | None = None

    def _next_raw(self) -> Any:
        if self.iterator is None:
            seeding.seed_host(seeding.derive_seed(*self.seed_parts, self.lap))
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(self.lap)
            self.iterator = iter(self.dataset)
        seeding.seed_host(seeding.derive_seed(*self.seed_parts, self.lap, self.read))
        self.read += 1
        return next(self.iterator, _END)

    def next_in_lap(self) -> Any:
        while True:
            item = self._next_raw()
            if item is _END or not self.strided or (self.read - 1) % self.count == self.index:
                return item

    def next_endless(self) -> Any:
        """A shard that runs out starts again, so that no rank ever waits for another."""
        for _ in range(2):
            if (item := self.next_in_lap()) is not _END:
                return item
            self.lap, self.read, self.iterator = self.lap + 1, 0, None
        raise UserError(
            f"Shard {self.index} of {self.count} of the training stream is empty. There is a shard "
            "for each loader worker of each process, so lower DATALOADER.NUM_WORKERS or the "
            "process count. A dataset with `state_dict` must also rewind when it reaches its end."
        )

    def state_dict(self) -> dict[str, Any]:
        state = {"lap": self.lap, "read": self.read}
        return state | (
            {"dataset": copy.deepcopy(self.dataset.state_dict())} if self.stateful else {}
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lap = state["lap"]
        if "dataset" in state:
            self.dataset.load_state_dict(state["dataset"])
            self.read = state["read"]
        while self.read < state["read"]:  # without the dataset's help, replay this lap
            self._next_raw()


@dataclasses.dataclass
class _ReadLane:
    """Reads a step from the lane whose turn it is. A worker always serves the same lane."""

    dataset: Any
    plan: BatchPlan
    collate: Collate
    states: list[dict[str, Any] | None]
    shards: dict[int, _Shard] = dataclasses.field(default_factory=dict)

    def __call__(self, lane: int) -> tuple[list[Chunk], dict[str, Any]]:
        if lane not in self.shards:
            self.shards[lane] = self._open(lane)
        samples = [self.shards[lane].next_endless() for _ in self.plan.rows]
        chunks = collate_chunks(samples, self.plan.chunks, self.collate)
        return chunks, self.shards[lane].state_dict()

    def _open(self, lane: int) -> _Shard:
        # A dataset that splits itself by `get_worker_info` would be split twice, and lose data.
        torch_compat.hide_worker_info()
        lanes, plan = len(self.states), self.plan
        dataset = copy.deepcopy(self.dataset)
        shard = _Shard(dataset, plan.rank * lanes + lane, plan.world_size * lanes, plan.seed)
        if (state := self.states[lane]) is not None:
            shard.load_state_dict(state)
        return shard


class StreamLoader(TrainLoader):
    """Loads an `IterableDataset`. Each rank has one lane per worker, and they take turns."""

    def __init__(self, dataset: Any, plan: BatchPlan, collate: Collate | None = None) -> None:
        super().__init__(plan.for_next_loader())
        self.dataset = dataset
        self.collate = collate or collate_of(dataset)
        lanes = 1 if plan.auto_workers else max(plan.num_workers, 1)
        self._states: list[dict[str, Any] | None] = [None] * lanes

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        lanes = len(self._states)
        read = _ReadLane(self.dataset, self.plan, self.collate, list(self._states))
        turns = (step % lanes for step in itertools.count(start))
        results = map_in_workers(read, turns, self.plan, lanes if self.plan.num_workers else 0)
        for step, (chunks, state) in enumerate(results, start):
            self._states[step % lanes] = state
            yield to_device(chunks, self.plan.device)

    def state_dict(self) -> dict[str, Any]:
        return {"world_size": self.plan.world_size, "lanes": list(self._states)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["world_size"] == self.plan.world_size:
            if len(state["lanes"]) != len(self._states):
                logger.info("The stream keeps its %d lanes per process.", len(state["lanes"]))
            self._states = list(state["lanes"])
            return
        logger.warning("The stream is split anew for this process count, so it starts a new pass.")
        lap = 1 + max((lane["lap"] for lane in state["lanes"] if lane), default=0)
        self._states = [{"lap": lap, "read": 0} for _ in self._states]


def eval_batches(dataset: Any, plan: BatchPlan, collate: Collate | None = None) -> Iterator[Any]:
    """This rank's batches of any dataset, on the device. No sample is repeated or dropped."""
    return (chunk.batch for chunk in eval_chunks(dataset, plan, collate))


def eval_chunks(dataset: Any, plan: BatchPlan, collate: Collate | None = None) -> Iterator[Chunk]:
    """`eval_batches`, each with its number of samples."""
    collate = collate or collate_of(dataset)
    if not isinstance(dataset, IterableDataset):
        yield from map_eval_chunks(dataset, plan, collate)
        return
    source: Any = copy.deepcopy(dataset)
    if plan.max_test_samples:  # the same samples on any number of ranks
        source = itertools.islice(source, plan.max_test_samples)
    shard = _Shard(source, plan.rank, plan.world_size, plan.seed)
    items = itertools.takewhile(
        lambda item: item is not _END, (shard.next_in_lap() for _ in itertools.count())
    )
    while True:
        with seeding.isolated_rng():
            samples = list(itertools.islice(items, plan.test_batch_size))
        if not samples:
            return
        yield Chunk(to_device(collate(samples), plan.device), len(samples))
