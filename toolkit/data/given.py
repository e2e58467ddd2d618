"""Data in the forms that a caller passes to `fit`: a dataset, a DataLoader, or tensors."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from toolkit.utils import UserError, comm, seeding

from .batches import collate_of
from .loader import MapLoader, TrainLoader
from .plan import BatchPlan
from .stream import first_items
from .subsets import with_collate

logger = logging.getLogger(__name__)


class GivenData:
    """The data that was passed to `fit`, as a dataset with the settings that came with it.

    A DataLoader is never iterated, because it cannot resume in the middle of an epoch. Its dataset,
    sampler and collate function go into one of the toolkit's loaders instead.

    Attributes:
        dataset: the dataset. If it came in a DataLoader, it carries that loader's `collate_fn`.
    """

    def __init__(self, data: Any) -> None:
        self.loader: Any = data if isinstance(data, torch_data.DataLoader) else None
        if isinstance(data, tuple) and all(isinstance(x, torch.Tensor | np.ndarray) for x in data):
            if len({len(column) for column in data}) > 1:
                raise UserError(
                    f"The inputs and targets have {[len(x) for x in data]} rows. Make them equal."
                )
            data = torch_data.TensorDataset(*map(_as_tensor, data))
        if self.loader is not None:
            collate = self.loader.collate_fn
            is_batched = self.loader.batch_sampler is not None
            data = with_collate(data.dataset, collate if is_batched else _OnlyItem(collate))
        if not isinstance(data, torch_data.IterableDataset) and not hasattr(data, "__getitem__"):
            raise UserError(
                f"fit cannot read data from a {type(data).__name__}. Give a Dataset, an "
                "IterableDataset, a DataLoader, or a pair of tensors."
            )
        self.dataset = data

    def at_most(self, size: int) -> int:
        """`size`, lowered if needed so that an epoch still has steps after a part is held out."""
        is_stream = isinstance(self.dataset, torch_data.IterableDataset)
        return size if is_stream else max(min(size, len(self.dataset) // 2), 1)

    def batch_size(self) -> int:
        """The DataLoader's batch size, or 0 if the data came without a DataLoader."""
        if (loader := self.loader) is None:
            return 0
        if loader.batch_sampler is None:
            return 1  # Each item is already a whole batch.
        return getattr(loader.batch_sampler, "batch_size", 0) or len(
            next(iter(loader.batch_sampler))
        )

    def settings(self) -> list[Any]:
        """Config overrides that reproduce the DataLoader's batch size, workers and order."""
        if self.loader is None:
            return []
        loader = self.loader
        size = self.batch_size()
        if isinstance(loader.sampler, torch_data.DistributedSampler):
            # With this sampler, the DataLoader's batch size is that of one process.
            size *= comm.get_world_size()
        if not isinstance(self.dataset, torch_data.IterableDataset):
            size = min(size, len(self.dataset))
        in_order = isinstance(loader.sampler, torch_data.SequentialSampler) and loader.batch_size
        in_order = in_order or getattr(loader.sampler, "shuffle", True) is False
        order = ["DATALOADER.SAMPLER", "sequential"] if in_order else []
        return ["SOLVER.IMS_PER_BATCH", size, "DATALOADER.NUM_WORKERS", loader.num_workers, *order]

    def _own_sampler(self) -> Any:
        loader = self.loader
        if loader is None or isinstance(self.dataset, torch_data.IterableDataset):
            return None
        if loader.batch_size is None and loader.batch_sampler is not None:
            return loader.batch_sampler
        sampler = loader.sampler
        is_usual = type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler)
        has_each_once = (
            is_usual
            and len(sampler) == len(self.dataset)
            and not getattr(sampler, "replacement", False)
        )
        return (
            None if has_each_once or isinstance(sampler, torch_data.DistributedSampler) else sampler
        )

    def ordered_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader | None:
        """A loader with the DataLoader's own sampler, or None if the config can give that order."""
        if self.loader is not None:
            logger.info(
                "The DataLoader's dataset, sampler, collate_fn and batch size go into the "
                "toolkit's loader, which splits each batch over the processes and leaves out an "
                "epoch's last partial one. Resume is exact if they keep no state, and draw from "
                "the global generators.%s",
                " Its worker_init_fn is not called." if self.loader.worker_init_fn else "",
            )
        if (sampler := self._own_sampler()) is None:
            return None
        if dataset is not self.dataset:
            raise UserError(
                "DATASETS.VAL_FRACTION cannot split a DataLoader that has a sampler of its own. "
                "Give `val` instead."
            )
        return MapLoader(dataset, plan, sampler)

    def sample(self, size: int) -> Any:
        """A batch of the first items."""
        with seeding.isolated_rng(0):
            if isinstance(self.dataset, torch_data.IterableDataset):
                items: Iterator[Any] = first_items(self.dataset, size)
            else:
                items = (self.dataset[index] for index in range(len(self.dataset)))
            first = list(itertools.islice(items, size))
            if not first:
                raise UserError("The training data is empty.")
            return collate_of(self.dataset)(first)


def _as_tensor(column: Any) -> torch.Tensor:
    """Convert to a tensor. NumPy's default float64 becomes float32, which models usually need."""
    tensor = torch.as_tensor(column)
    return (
        tensor.float() if isinstance(column, np.ndarray) and column.dtype == np.float64 else tensor
    )


class _OnlyItem:
    """The collate function for `DataLoader(batch_size=None)`, whose items are whole batches."""

    def __init__(self, convert: Any) -> None:
        self.convert = convert

    def __call__(self, items: list[Any]) -> Any:
        if len(items) != 1:
            raise UserError(
                "Each item of this data is a batch already, so SOLVER.IMS_PER_BATCH counts those. "
                "Set it to the number of processes times SOLVER.ACCUMULATION_STEPS, and "
                "TEST.IMS_PER_BATCH to 1."
            )
        return self.convert(items[0])
