"""Training loaders that can start at any step."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from toolkit.utils import State, UserError, log_caveat, seeding

from .batches import Chunk, Collate, Request, collate_of, read_chunks
from .index import MapDataset
from .plan import BatchPlan
from .samplers import Sampler, as_sampler, shuffle

Steps = Iterator[list[Chunk]]
"""What a training loader gives: for each step, this rank's chunks."""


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

    def steps(self, start: int) -> Steps:
        """Iterate over the steps, without end.

        Args:
            start: the number of the first step, counted from 0.

        Returns:
            An iterator that gives, for each step, the list of this rank's chunks.
        """
        sizes = [chunk.stop - chunk.start for chunk in self.plan.chunks]
        return itertools.repeat([Chunk(size, size) for size in sizes])

    def state_dict(self) -> State:
        """Return what a checkpoint must hold for the loader to continue. By default, nothing.

        The state must reflect the steps taken so far, not the steps that were fetched ahead.
        """
        return {}

    def load_state_dict(self, state: State) -> None:
        """Restore the loader's position. A resumed run calls this before `steps`.

        Args:
            state: a result of `state_dict`.
        """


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
    processes. An epoch's last partial batch is left out, unless `plan.drop_last` is false.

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
        dataset: MapDataset,
        plan: BatchPlan,
        sampler: Sampler | None = None,
        collate: Collate | None = None,
    ) -> None:
        super().__init__(plan.for_next_loader())
        self.dataset = dataset
        self.collate = collate or collate_of(dataset)
        self.use_sampler(shuffle(dataset) if sampler is None else sampler)

    def use_sampler(self, sampler: Sampler) -> None:
        """Take the order from `sampler`. Call this only before training."""
        self.sampler = as_sampler(sampler)
        self._draw_epoch(0)
        self.steps_per_epoch = self._drawn_steps = len(self._bounds) - 1

    def step_indices(self, start: int) -> Iterator[StepIndices]:
        """Say which samples this rank takes at each step, without reading any data.

        Args:
            start: the number of the first step, counted from 0.

        Yields:
            For each step, a named tuple of `step`, `epoch`, `position` and `indices`. `indices` is
            a tensor of this rank's dataset indices, and `position` is the place of the first of
            them in the epoch's order.
        """
        first_epoch, offset = divmod(start, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            if epoch != self._drawn_epoch:
                self._draw_epoch(epoch)
            indices = self._indices
            bounds = self._bounds
            count = len(bounds) - 1
            if count != self._drawn_steps:
                log_caveat(
                    "The sampler gives epochs of different lengths. Each is cut or repeated to the "
                    "first one's %d steps.",
                    self._drawn_steps,
                )
            for step in range(offset, self.steps_per_epoch):
                begin = bounds[step % count]
                end = bounds[step % count + 1]
                rows = self.plan.rows_of(end - begin)
                position = begin + rows.start
                # A view would take the whole epoch with it to a worker.
                own = indices.narrow_copy(0, position, len(rows))
                yield StepIndices(epoch * self.steps_per_epoch + step, epoch, position, own)
            offset = 0

    def _draw_epoch(self, epoch: int) -> None:
        """Draw an epoch's indices, and find the places among them at which the batches meet."""
        plan = self.plan
        size = plan.batch_size
        with seeding.isolated_rng(seeding.derive_seed(plan.seed, "sampler", epoch)):
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            order = self.sampler(seeding.generator(plan.seed, "order", epoch))
            order = order if hasattr(order, "shape") else list(order)
        if len(order) and np.ndim(order[0]) > 0:
            indices = torch.cat(list(map(torch.as_tensor, order)))
            sizes = list(map(len, order))
        else:
            indices = torch.as_tensor(order)
            whole, rest = divmod(len(indices), size)
            sizes = [size] * whole
            if rest and not plan.drop_last:
                sizes.append(rest)
        if not sizes:
            raise UserError(
                f"SOLVER.IMS_PER_BATCH is {size}, but the training data has only {len(indices)} "
                "samples. Lower it."
            )
        if set(sizes) != {size} and type(self).steps is not MapLoader.steps:
            raise UserError(
                f"This task's loader needs batches of SOLVER.IMS_PER_BATCH, {size}, but the "
                "sampler gives other sizes. Let it give that size, or single indices. Give a "
                "DataLoader drop_last=True."
            )
        smallest = min(sizes)
        if plan.drop_last and smallest < min(size, plan.world_size * plan.accumulation_steps):
            raise UserError(
                f"DATALOADER.SAMPLER gives a batch of {smallest}, too few for {plan.world_size} "
                f"process(es) with SOLVER.ACCUMULATION_STEPS {plan.accumulation_steps}. Let it "
                "leave such a batch out."
            )
        self._drawn_epoch = epoch
        self._indices = indices
        self.smallest_batch = smallest
        self._bounds = list(itertools.accumulate(sizes, initial=0))

    def steps(self, start: int) -> Steps:
        plan = self.plan
        requests = (
            Request(
                (plan.seed, "sample", epoch), position, indices.numpy(), plan.accumulation_steps
            )
            for _, epoch, position, indices in self.step_indices(start)
        )
        return read_chunks(self.dataset, self.collate, requests, plan)
