"""How each step's batch is divided over ranks and accumulation chunks."""

import dataclasses
import functools

import torch

from toolkit.config.rules import CURRENT
from toolkit.utils import comm, seeding


class LoaderNumbers:
    """Numbers a run's training loaders as they are built, so that each can draw its own samples."""

    def __init__(self) -> None:
        self._next, self._step = 0, 1

    def take(self) -> int:
        self._next += self._step
        return self._next - self._step

    def stop_counting(self) -> None:
        """From now on all get one number, because a resumed run would count them differently."""
        self._next, self._step = -1, 0


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """What a loader needs to know about the run.

    Attributes:
        batch_size: samples per optimizer step, over all ranks and chunks.
        num_workers: loader processes for this rank; `auto_workers` if the user left it open.
        test_batch_size: samples per evaluation batch on this rank.
        max_test_samples: score only this many samples of a dataset, over all ranks.
        rules: the run's `RULES`.
    """

    batch_size: int
    accumulation_steps: int = 1
    seed: int = 0
    device: torch.device = dataclasses.field(default_factory=lambda: torch.device("cpu"))
    num_workers: int = 0
    auto_workers: bool = False
    start_method: str | None = None
    test_batch_size: int = 256
    max_test_samples: int | None = None
    rank: int = dataclasses.field(default_factory=comm.get_rank)
    world_size: int = dataclasses.field(default_factory=comm.get_world_size)
    rules: int = CURRENT
    loader_numbers: LoaderNumbers | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    def for_next_loader(self) -> "BatchPlan":
        """This plan for a run's first training loader, and another seed for each later one."""
        number = self.loader_numbers.take() if self.loader_numbers and self.rules > 1 else 0
        seed = seeding.derive_seed(self.seed, "loader", number)
        return dataclasses.replace(self, seed=seed) if number else self

    @functools.cached_property
    def rows(self) -> range:
        """This rank's positions in the whole batch."""
        return comm.split_evenly(range(self.batch_size), self.world_size)[self.rank]

    @functools.cached_property
    def chunks(self) -> list[slice]:
        """The accumulation chunks, as slices of this rank's part."""
        parts = comm.split_evenly(range(len(self.rows)), self.accumulation_steps)
        return [slice(part.start, part.stop) for part in parts]

    def test_shard(self, size: int) -> range:
        """The indices that this rank scores of a dataset of `size`: consecutive and unpadded."""
        size = min(size, self.max_test_samples or size)
        return comm.split_evenly(range(size), self.world_size)[self.rank]
