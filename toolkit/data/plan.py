"""How each step's batch is divided over ranks and accumulation chunks."""

from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import torch

from toolkit.utils import comm, seeding
from toolkit.utils.device import CPU


@cache
def even_slices(size: int, count: int) -> list[slice]:
    """Divide `size` samples into `count` chunks. Callers share the list, and must not change it."""
    return [slice(part.start, part.stop) for part in comm.split_evenly(range(size), count)]


@dataclass
class LoaderNumbers:
    """Numbers a run's training loaders in the order they are built, to give each its own seed.

    Attributes:
        next: the next loader's number. Once training has begun, it stays -1, because a resumed run
            does not repeat the earlier steps, and so would count their loaders differently.
    """

    next: int = 0


@dataclass(frozen=True)
class BatchPlan:
    """What a loader needs to know about the run: the batch size, seed, device, workers and rank.

    Attributes:
        batch_size: the number of samples in an optimizer step, over all ranks and chunks.
        accumulation_steps: the number of chunks into which a rank divides its part of a step.
        seed: the seed from which the loader derives its order and its augmentations.
        device: the device on which the loader puts its batches.
        num_workers: the number of loader processes for this rank. With 0, the training process
            reads the data itself.
        auto_workers: whether the toolkit chose `num_workers` because the user left it at `auto`.
        start_method: how multiprocessing starts the workers. None uses Python's default.
        test_batch_size: the number of samples in an evaluation batch on this rank.
        max_test_samples: the most samples of a dataset that are scored, over all ranks. None scores
            them all.
        rank: this process's number, counted from 0.
        world_size: the number of training processes.
        drop_last: whether training leaves out an epoch's last batch if that is not full.
        loader_numbers: the counter that `for_next_loader` uses. The trainer sets it.
    """

    batch_size: int
    accumulation_steps: int = 1
    seed: int = 0
    device: torch.device = CPU
    num_workers: int = 0
    auto_workers: bool = False
    start_method: str | None = None
    test_batch_size: int = 256
    max_test_samples: int | None = None
    rank: int = field(default_factory=comm.get_rank)
    world_size: int = field(default_factory=comm.get_world_size)
    drop_last: bool = True
    loader_numbers: LoaderNumbers | None = field(default=None, compare=False, repr=False)

    def for_next_loader(self) -> "BatchPlan":
        """Return the plan for a new training loader.

        A run's first loader gets this plan. Each later one gets a copy with another seed, so that
        two loaders do not draw the same order.
        """
        numbers = self.loader_numbers or LoaderNumbers()
        number = numbers.next
        if number >= 0:
            numbers.next += 1
        seed = seeding.derive_seed(self.seed, "loader", number)
        return replace(self, seed=seed) if number else self

    @cached_property
    def rows(self) -> range:
        """The positions of this rank's samples in the whole batch."""
        return comm.split_evenly(range(self.batch_size), self.world_size)[self.rank]

    def rows_of(self, size: int) -> range:
        """Return the positions of this rank's samples in a batch of `size`.

        Without `drop_last`, a batch may be too small to divide. Every rank then takes all of it,
        which gives the same mean gradient.
        """
        if size == self.batch_size:
            return self.rows
        if not self.drop_last and size < self.world_size * max(self.accumulation_steps, 2):
            return range(size)
        return comm.split_evenly(range(size), self.world_size)[self.rank]

    @cached_property
    def chunks(self) -> list[slice]:
        """The accumulation chunks, as slices of this rank's part of the batch."""
        return even_slices(len(self.rows), self.accumulation_steps)

    def test_shard(self, size: int) -> range:
        """Choose the part of a dataset that this rank scores.

        Args:
            size: the number of samples in the dataset.

        Returns:
            A range of consecutive indices, which may be empty. The ranks' ranges together cover
            each sample once, up to `max_test_samples`.
        """
        size = min(size, self.max_test_samples or size)
        return comm.split_evenly(range(size), self.world_size)[self.rank]
