"""How each step's batch is divided over ranks and accumulation chunks."""

import dataclasses
import functools

import torch

from toolkit.utils import comm


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """What a loader needs to know about the run.

    Attributes:
        batch_size: samples per optimizer step, over all ranks and chunks.
        num_workers: loader processes for this rank; `auto_workers` if the user left it open.
        test_batch_size: samples per evaluation batch on this rank.
        max_test_samples: score only this many samples of a dataset, over all ranks.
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
