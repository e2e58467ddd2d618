"""Keeping a few images of each class, and the loaders for each `KNN.TRAIN_TYPE`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate

from toolkit.data import BatchPlan, Chunk, MapLoader, TrainLoader, index_of, select
from toolkit.utils import UserError, seeding


def keep_per_class(dataset: Any, count: int, seed: int) -> Any:
    """Keep at most `count` images per class. For a given seed, a larger count keeps a superset."""
    labels = index_of(dataset).labels
    if labels is None:
        raise UserError(
            f"KNN.PER_CLASS cannot pick from a {type(dataset).__name__}. It needs a folder, a CSV "
            "file, or a dataset with `labels`."
        )
    order = torch.randperm(len(labels), generator=seeding.generator(seed, "per class")).numpy()
    shuffled = labels[order]
    kept = [order[shuffled == label][:count] for label in np.unique(labels)]
    return select(dataset, np.sort(np.concatenate(kept)))


class IdleLoader(TrainLoader):
    """The loader for `knn`, which trains nothing. An epoch is one empty step."""

    steps_per_epoch = 1


class TableLoader(MapLoader):
    """The loader for `linear`. Batches are rows of the tensors that `table()` returns.

    `table` is called when the steps begin, because the features do not exist before then.
    """

    def __init__(
        self, dataset: Any, plan: BatchPlan, sampler: Any, table: Callable[[], Sequence[Tensor]]
    ) -> None:
        super().__init__(dataset, plan, sampler, default_collate)
        self.table = table

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        self.dataset = TensorDataset(*self.table())
        yield from super().steps(start)


class LoaderWithIds(TrainLoader):
    """The loader for `finetune`. It adds each image's dataset index to another loader's batch."""

    def __init__(self, loader: MapLoader) -> None:
        super().__init__(loader.plan)
        self.loader, self.steps_per_epoch = loader, loader.steps_per_epoch

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        steps = zip(self.loader.steps(start), self.loader.step_indices(start), strict=True)
        for chunks, step in steps:
            ids = step.indices.to(self.plan.device, non_blocking=True)
            yield [
                Chunk((*chunk.batch, ids[rows]), chunk.count)
                for chunk, rows in zip(chunks, self.plan.chunks, strict=True)
            ]
