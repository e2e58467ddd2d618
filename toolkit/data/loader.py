"""Training loaders, which can start at any step, and evaluation over unpadded shards."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from toolkit.utils import UserError, seeding
from toolkit.utils.tree import to_device

from .plan import BatchPlan
from .samplers import Sampler, shuffle
from .workers import map_in_workers

Collate = Callable[[list[Any]], Any]


class Chunk(NamedTuple):
    """One forward pass's batch, on the device, and the count that its mean loss is weighted by."""

    batch: Any
    count: int  # type: ignore[assignment]


class TrainLoader:
    """Gives this rank the chunks of each optimizer step.

    This base class serves tasks without data: each batch is just its size, an int. A subclass
    overrides `steps`. If a step is not a function of its number alone, it also overrides the two
    state methods, which must reflect the steps taken so far, not those fetched ahead.
    """

    steps_per_epoch: int | None = None

    def __init__(self, plan: BatchPlan) -> None:
        self.plan = plan

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        """The steps from number `start` on, without end."""
        sizes = [chunk.stop - chunk.start for chunk in self.plan.chunks]
        return itertools.repeat([Chunk(size, size) for size in sizes])

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class StepIndices(NamedTuple):
    """This rank's samples in one step. `position` is the first one's place in the epoch's order."""

    step: int
    epoch: int
    position: int
    indices: torch.Tensor


class MapLoader(TrainLoader):
    """Loads a dataset of known length by index, in the sampler's order.

    Each sample is read with the global generators seeded from (seed, epoch, position), so it is
    the same for any number of workers and processes. An epoch's last partial batch is left out.
    """

    steps_per_epoch: int

    def __init__(
        self,
        dataset: Any,
        plan: BatchPlan,
        sampler: Sampler | None = None,
        collate: Collate | None = None,
    ) -> None:
        super().__init__(plan)
        if len(dataset) < plan.batch_size:
            raise UserError(
                f"SOLVER.IMS_PER_BATCH is {plan.batch_size}, but the training data has only "
                f"{len(dataset)} samples. Lower it."
            )
        self.dataset = dataset
        self.sampler = sampler or shuffle(dataset)
        self.collate = collate or collate_of(dataset)
        self.steps_per_epoch = len(dataset) // plan.batch_size

    def step_indices(self, start: int) -> Iterator[StepIndices]:
        """Which samples this rank takes at each step from `start` on. It reads no data."""
        plan = self.plan
        first_epoch, offset = divmod(start, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = self._order(epoch)
            for step in range(offset if epoch == first_epoch else 0, self.steps_per_epoch):
                position = step * plan.batch_size + plan.rows.start
                indices = order[position : position + len(plan.rows)].clone()
                yield StepIndices(epoch * self.steps_per_epoch + step, epoch, position, indices)

    def _order(self, epoch: int) -> torch.Tensor:
        with seeding.isolated_rng(seeding.derive_seed(self.plan.seed, "sampler", epoch)):
            order = torch.as_tensor(self.sampler(seeding.generator(self.plan.seed, "order", epoch)))
        if len(order) < self.steps_per_epoch * self.plan.batch_size:
            raise UserError(
                f"DATALOADER.SAMPLER gave {len(order)} indices; it must give one for each of "
                f"the dataset's {len(self.dataset)} samples."
            )
        return order

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        read = _Read(self.dataset, self.collate, self.plan.chunks)
        jobs = (
            ((self.plan.seed, "sample", job.epoch), job.position, job.indices.tolist())
            for job in self.step_indices(start)
        )
        for chunks in map_in_workers(read, jobs, self.plan):
            yield to_device(chunks, self.plan.device)


@dataclasses.dataclass
class _Read:
    """Reads and collates one step or evaluation batch, seeding each sample by its position."""

    dataset: Any
    collate: Collate
    chunks: Sequence[slice] = (slice(None),)

    def __call__(self, job: tuple[tuple[Any, ...], int, Sequence[int]]) -> list[Chunk]:
        seed_parts, first, indices = job
        samples = []
        for position, index in enumerate(indices, first):
            seeding.seed_host(seeding.derive_seed(*seed_parts, position))
            samples.append(self.dataset[index])
        return collate_chunks(samples, self.chunks, self.collate)


def collate_chunks(samples: list[Any], chunks: Sequence[slice], collate: Collate) -> list[Chunk]:
    return [Chunk(collate(samples[chunk]), len(samples[chunk])) for chunk in chunks]


def collate_of(dataset: Any) -> Collate:
    """The dataset's own `collate(samples)`, else torch's default."""
    own: Collate | None = getattr(dataset, "collate", None) or getattr(dataset, "collate_fn", None)
    if own is None and isinstance(dataset, Subset):
        return collate_of(dataset.dataset)
    if own is None and isinstance(dataset, ConcatDataset):
        return collate_of(dataset.datasets[0])
    return own or default_collate


def map_eval_chunks(dataset: Any, plan: BatchPlan, collate: Collate) -> Iterator[Chunk]:
    shard, size = plan.test_shard(len(dataset)), plan.test_batch_size
    jobs = [
        ((plan.seed, "evaluation"), shard[start], shard[start : start + size])
        for start in range(0, len(shard), size)
    ]
    workers = min(plan.num_workers, max(len(jobs) - 1, 0))
    for (chunk,) in map_in_workers(_Read(dataset, collate), jobs, plan, workers):
        yield to_device(chunk, plan.device)
