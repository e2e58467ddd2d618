"""Training loaders that can start at any step, and the reading of a dataset for evaluation."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate

from toolkit.utils import UserError, comm, seeding
from toolkit.utils.errors import CAVEAT
from toolkit.utils.tree import to_device

from .plan import BatchPlan
from .samplers import Sampler, as_sampler, shuffle
from .workers import map_in_workers

logger = logging.getLogger(__name__)

Collate = Callable[[list[Any]], Any]


class Chunk(NamedTuple):
    """The data for one forward pass. A step has one chunk for each accumulation step.

    Attributes:
        batch: the batch, already on the device.
        count: the number that the chunk's mean loss is weighted by, usually its number of samples.
    """

    batch: Any
    count: int  # type: ignore[assignment]


class TrainLoader:
    """Base class of training loaders, which give this rank the chunks of each optimizer step.

    The base class itself serves tasks without data: each batch is an int, the batch's size. A
    subclass overrides `steps`. If a step's data depends on more than the step's number, the
    subclass also overrides `state_dict` and `load_state_dict`.

    Args:
        plan: how each step's batch is divided over ranks and chunks.

    Attributes:
        steps_per_epoch: the number of steps in an epoch, or None if the data has no known length.
    """

    steps_per_epoch: int | None = None

    def __init__(self, plan: BatchPlan) -> None:
        self.plan = plan

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        """Iterate over the steps, without end.

        Args:
            start: the number of the first step, counted from 0.

        Returns:
            An iterator that gives, for each step, the list of this rank's chunks.
        """
        sizes = [chunk.stop - chunk.start for chunk in self.plan.chunks]
        return itertools.repeat([Chunk(size, size) for size in sizes])

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold for the loader to continue. By default, nothing.

        The state must reflect the steps taken so far, not the steps that were fetched ahead.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the loader's position. A resumed run calls this before `steps`.

        Args:
            state: a result of `state_dict`.
        """
        pass


class StepIndices(NamedTuple):
    """The dataset indices of this rank's samples in one step.

    `position` is the place of the first of these samples in the epoch's order.
    """

    step: int
    epoch: int
    position: int
    indices: torch.Tensor


class MapLoader(TrainLoader):
    """A training loader that reads a dataset of known length by index, in a sampler's order.

    Each sample is read with the global generators seeded from the run's seed, the epoch and the
    sample's position in the epoch. A sample is therefore the same for any number of workers and
    processes. An epoch's last partial batch is left out.

    Args:
        dataset: an object with `__len__` and `__getitem__`.
        plan: the batch size, seed, device and workers.
        sampler: a function that takes a `torch.Generator` and returns an epoch's indices, of any
            number, or the epoch's batches as lists of indices. One of torch's samplers works too.
            By default the samples are shuffled.
        collate: a function that turns a list of samples into a batch. The default is the dataset's
            `collate` or `collate_fn`, or else torch's `default_collate`.

    Raises:
        UserError: if an epoch has fewer samples than one batch, or the sampler gives a batch that
            is too small to divide over the ranks and chunks.
    """

    steps_per_epoch: int

    def __init__(
        self,
        dataset: Any,
        plan: BatchPlan,
        sampler: Sampler | None = None,
        collate: Collate | None = None,
    ) -> None:
        super().__init__(plan.for_next_loader())
        self.dataset = dataset
        self.sampler = shuffle(dataset) if sampler is None else as_sampler(sampler)
        self.collate = collate or collate_of(dataset)
        self._latest_order: tuple[int, Any] = (-1, None)
        self.steps_per_epoch = self._drawn_steps = len(self._batch_ends(self._order(0)))
        if plan.rules == 1:
            self.steps_per_epoch = self._drawn_steps = len(dataset) // plan.batch_size
        if not self.steps_per_epoch:
            raise UserError(
                f"SOLVER.IMS_PER_BATCH is {plan.batch_size}, but the training data has only "
                f"{len(self._order(0))} samples. Lower it."
            )

    def step_indices(self, start: int) -> Iterator[StepIndices]:
        """Say which samples this rank takes at each step, without reading any data.

        Args:
            start: the number of the first step, counted from 0.

        Yields:
            For each step, a named tuple of `step`, `epoch`, `position` and `indices`. `indices` is
            a tensor of this rank's dataset indices, and `position` is the place of the first of
            them in the epoch's order.
        """
        plan = self.plan
        first_epoch, offset = divmod(start, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            order = self._order(epoch)
            ends = self._batch_ends(order)
            if len(ends) != self._drawn_steps and plan.rules > 1:
                logger.warning(
                    "DATALOADER.SAMPLER gives epochs of different lengths. Each is cut or "
                    "repeated to the first one's %d steps.",
                    self._drawn_steps,
                    extra=CAVEAT,
                )
            for step in range(offset if epoch == first_epoch else 0, self.steps_per_epoch):
                batch = step % len(ends)
                rows = plan.rows
                if isinstance(order, list):
                    rows = comm.split_evenly(range(len(order[batch])), plan.world_size)[plan.rank]
                    begin, indices = ends[batch] - len(order[batch]), order[batch]
                else:
                    begin, indices = batch * plan.batch_size, order[batch * plan.batch_size :]
                own = indices[rows.start : rows.stop].clone()
                yield StepIndices(
                    epoch * self.steps_per_epoch + step, epoch, begin + rows.start, own
                )

    def _batch_ends(self, order: Any) -> Sequence[int]:
        if isinstance(order, list):
            return list(itertools.accumulate(map(len, order)))
        return range(self.plan.batch_size, len(order) + 1, self.plan.batch_size)

    def _order(self, epoch: int) -> Any:
        """The epoch's indices as a tensor, or as a list of batches if some are of another size."""
        if self._latest_order[0] != epoch:
            plan = self.plan
            with seeding.isolated_rng(seeding.derive_seed(plan.seed, "sampler", epoch)):
                order = self.sampler(seeding.generator(plan.seed, "order", epoch))
                order = order if hasattr(order, "shape") else list(order)
            is_batches = len(order) and np.ndim(order[0]) > 0
            self._latest_order = (
                epoch,
                self._checked(order) if is_batches else torch.as_tensor(order),
            )
        return self._latest_order[1]

    def _checked(self, batches: Any) -> Any:
        plan, parts = self.plan, [torch.as_tensor(batch) for batch in batches]
        if all(len(batch) == plan.batch_size for batch in parts):
            return torch.cat(parts)
        if type(self).steps is not MapLoader.steps:
            raise UserError(
                f"This task's loader needs batches of SOLVER.IMS_PER_BATCH, {plan.batch_size}, but "
                "DATALOADER.SAMPLER gives other sizes. Let it give that size, or single indices."
            )
        if (smallest := min(map(len, parts))) < plan.world_size * plan.accumulation_steps:
            raise UserError(
                f"DATALOADER.SAMPLER gives a batch of {smallest}, too few for {plan.world_size} "
                f"process(es) with SOLVER.ACCUMULATION_STEPS {plan.accumulation_steps}. Let it "
                "leave such a batch out."
            )
        return parts

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        read = _Read(self.dataset, self.collate, self.plan.accumulation_steps)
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
    chunks: int = 1

    def __call__(self, job: tuple[tuple[Any, ...], int, Sequence[int]]) -> list[Chunk]:
        seed_parts, first, indices = job
        samples = []
        for position, index in enumerate(indices, first):
            seeding.seed_host(seeding.derive_seed(*seed_parts, position))
            samples.append(self.dataset[index])
        parts = comm.split_evenly(range(len(samples)), self.chunks)
        return collate_chunks(samples, [slice(p.start, p.stop) for p in parts], self.collate)


def collate_chunks(samples: list[Any], chunks: Sequence[slice], collate: Collate) -> list[Chunk]:
    return [Chunk(collate(samples[chunk]), len(samples[chunk])) for chunk in chunks]


def collate_of(dataset: Any) -> Collate:
    """The dataset's own `collate` or `collate_fn`, or else torch's default collate function."""
    own: Collate | None = getattr(dataset, "collate", None) or getattr(dataset, "collate_fn", None)
    if own is None and isinstance(dataset, Subset):
        return collate_of(dataset.dataset)
    if own is None and isinstance(dataset, ConcatDataset):
        return collate_of(dataset.datasets[0])
    return own or default_collate


def map_eval_chunks(dataset: Any, plan: BatchPlan, collate: Collate) -> Iterator[Chunk]:
    """This rank's consecutive part of `dataset` in evaluation batches, on the device."""
    shard, size = plan.test_shard(len(dataset)), plan.test_batch_size
    jobs = [
        ((plan.seed, "evaluation"), shard[start], shard[start : start + size])
        for start in range(0, len(shard), size)
    ]
    workers = min(plan.num_workers, max(len(jobs) - 1, 0))
    for (chunk,) in map_in_workers(_Read(dataset, collate), jobs, plan, workers):
        yield to_device(chunk, plan.device)
