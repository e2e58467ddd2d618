"""Data in the forms that a caller passes to `fit`: a dataset, a DataLoader, or columns."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    default_collate,
    get_worker_info,
)

from toolkit.utils import (
    Batch,
    Settings,
    UserError,
    comm,
    digest,
    seeding,
    target_key,
    tensors_in,
    torch_compat,
)

from .batches import Collate, Columns, collate_of, read_samples
from .columns import Encoding, is_column, number_labels
from .index import DatasetLike, index_of
from .stream import first_items
from .stream.reader import WorkerInfo
from .subsets import Selected, select

BATCH_SIZE = 64


class GivenData:
    """The data that was passed to `fit`, as a dataset with the settings that came with it.

    A DataLoader is never iterated, because it cannot resume in the middle of an epoch. Its parts go
    into one of the toolkit's loaders instead, with the meaning that they have in plain PyTorch.

    Args:
        numbers_labels: whether a dataset's targets are numbered if they are text.

    Attributes:
        dataset: the dataset. It carries its DataLoader's `collate_fn` and `worker_init_fn`.
        loader: the DataLoader, if the data came in one.
    """

    def __init__(self, data: Any, encoding: Encoding, numbers_labels: bool = True) -> None:
        loader: Any = data if isinstance(data, DataLoader) else None
        dataset = data if loader is None else data.dataset
        self.loader = loader
        self.dataset = dataset
        self.is_stream = isinstance(dataset, IterableDataset)
        is_pair = isinstance(data, list) and len(data) == 2 and all(map(is_column, data))
        if is_pair and data[0].ndim != data[1].ndim:  # They cannot be two samples.
            data = tuple(data)
        if isinstance(data, tuple | Mapping) or is_column(data):
            self.dataset = _from_columns(data, encoding)
            return
        is_sized = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if isinstance(dataset, list) and dataset and isinstance(dataset[0], DataLoader | Dataset):
            raise UserError(
                "Give one DataLoader or dataset, such as a ConcatDataset, or for `val` and `test` "
                "a dict of them by name."
            )
        if isinstance(dataset, str) or not (self.is_stream or is_sized):
            raise UserError(
                f"Cannot read data from a {type(dataset).__name__}. Give a Dataset, an "
                "IterableDataset, a DataLoader, or a pair of tensors, arrays or pandas objects."
            )
        collate = collate_of(dataset)
        worker_init = None
        if loader is not None:
            if type(loader).__iter__ is not DataLoader.__iter__:
                raise UserError(
                    f"{type(loader).__name__} has its own __iter__, which cannot be resumed. Move "
                    "that work into the collate_fn of a plain DataLoader, or into `step`."
                )
            if isinstance(loader.sampler, BatchSampler):
                raise UserError("Give the DataLoader its BatchSampler as `batch_sampler`.")
            collate = _Only(data.collate_fn) if loader.batch_sampler is None else data.collate_fn
            worker_init = loader.worker_init_fn if loader.num_workers else None
            if self.is_stream:
                self.dataset = copy.copy(dataset)
                self.dataset.collate = collate
                if loader.num_workers:
                    self.dataset.worker_init_fn = worker_init or int  # `int` does nothing.
        if self.is_stream:
            return
        view: Any = Selected(dataset, range(len(dataset)))
        if worker_init:
            view = _Prepared(dataset, worker_init)
        view.collate = collate
        if len(view) and collate is default_collate:
            _suit_collate(view, encoding, numbers_labels)
        if worker_init or view.collate is not collate_of(dataset):
            self.dataset = view

    def batch_size(self) -> int:
        """The DataLoader's batch size, or 0 if the data came without a DataLoader."""
        if self.loader is None:
            return 0
        batches = self.loader.batch_sampler
        if batches is None:
            return 1  # Each item is already a whole batch.
        return getattr(batches, "batch_size", 0) or len(_Order(self.loader).draw(0)[0])

    def sizes(self, used: object) -> tuple[int | None, int | None]:
        """The sizes of the DataLoader's whole dataset, and of the part that is `used`."""
        whole = used if self.loader is None else self.loader.dataset
        return index_of(whole).size, index_of(used).size

    def sample(self, size: int) -> Batch:
        """A batch of the first items."""
        with seeding.isolated_rng(0):
            if self.is_stream:
                items = list(first_items(self.dataset, size))
            else:
                items = read_samples(self.dataset, list(range(len(self.dataset))[:size]))
            if not len(items):
                raise UserError("The data has no samples.")
            return collate_of(self.dataset)(items)

    def for_evaluation(self) -> DatasetLike:
        """The samples that one pass over the DataLoader gives. A shuffled order is sorted."""
        loader = self.loader
        if loader is None or self.is_stream or isinstance(loader.sampler, DistributedSampler):
            return self.dataset
        order = _Order(loader)
        order.check_ranks()
        rows = np.hstack([np.zeros(0, int), *order.draw(0)])
        if isinstance(loader.sampler, RandomSampler | SubsetRandomSampler):
            rows.sort()
        is_whole = np.array_equal(rows, np.arange(len(self.dataset)))
        return self.dataset if is_whole else select(self.dataset, rows)


class GivenTrainingData(GivenData):
    """Training data, with its DataLoader's order.

    Attributes:
        order: the DataLoader's own order, or None if that is just a shuffle or the dataset's order.
        may_be_split: whether the order is only a way to shuffle, and so suits a part of the data.
    """

    def __init__(self, data: Any, encoding: Encoding, numbers_labels: bool) -> None:
        super().__init__(data, encoding, numbers_labels)
        self.order: _Order | None = None
        self.shuffles = self.may_be_split = self.drop_last = True
        loader = self.loader
        if loader is None or self.is_stream:
            return
        if loader.batch_sampler is not None and loader.batch_size is None:
            self.order = _Order(loader)
            self.may_be_split = False
            self.drop_last = False
            return
        sampler = loader.sampler
        self.drop_last = loader.drop_last
        # Rows that a sampler never gives are left out, or they would count as trained on.
        if type(sampler) is SubsetRandomSampler:
            self.dataset = select(self.dataset, np.asarray(sampler.indices))
            sampler = SubsetRandomSampler(range(len(sampler)), sampler.generator)
        elif isinstance(sampler, Sequence) or is_column(sampler):
            self.dataset = select(self.dataset, np.asarray(sampler))
            sampler = range(len(sampler))
        elif type(sampler) is DistributedSampler:
            # The ranks' batches together are the batches of a single replica.
            sampler = DistributedSampler(self.dataset, 1, 0, sampler.shuffle, sampler.seed)
        self.may_be_split = (
            type(sampler) in (RandomSampler, SequentialSampler, DistributedSampler)
            and len(sampler) == len(self.dataset)
            and not getattr(sampler, "replacement", False)
        )
        self.shuffles = getattr(sampler, "shuffle", type(sampler) is not SequentialSampler)
        if hasattr(sampler, "seed") or getattr(sampler, "generator", None) or not self.may_be_split:
            self.order = _Order(loader, sampler)

    def default_batch_size(self) -> int:
        """The batch size without a DataLoader. An epoch has steps even if a part is held out."""
        return BATCH_SIZE if self.is_stream else min(BATCH_SIZE, len(self.dataset) // 2 or 1)

    def settings(self) -> Settings:
        """Config values that reproduce the DataLoader's batch size, workers and order."""
        loader = self.loader
        size = self.batch_size()
        if loader is None:
            return {}
        if isinstance(loader.sampler, DistributedSampler) or loader.batch_sampler is None:
            size *= comm.get_world_size()  # The DataLoader's batch is that of one process.
        if self.may_be_split and not self.is_stream:
            size = min(size, len(self.dataset) or 1)
        settings = {"SOLVER.IMS_PER_BATCH": size, "DATALOADER.NUM_WORKERS": loader.num_workers}
        return settings if self.shuffles else settings | {"DATALOADER.SAMPLER": "sequential"}


class _Order:
    """A sampler that gives the epochs of a plain loop over a DataLoader, from any epoch on."""

    def __init__(self, loader: DataLoader, sampler: Any = None) -> None:
        if sampler is None:
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.sampler = sampler
        self.loader = loader
        self.parts = [sampler, getattr(sampler, "sampler", sampler)]  # One may wrap another.
        found = [getattr(part, "generator", None) for part in self.parts]
        self.first_states = {g: g.get_state() for g in found if isinstance(g, torch.Generator)}
        self.states = dict(self.first_states)
        self.epoch = self.next_epoch = 0
        self.latest: list[Any] = []

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __call__(self, generator: torch.Generator) -> list[Any]:
        return self.draw(self.epoch, None)  # The loader has seeded the global generators.

    def check_ranks(self) -> None:
        if comm.get_world_size() > 1 and len(set(comm.all_gather(digest(self.draw(0))))) > 1:
            raise UserError(
                "The DataLoader's sampler gives each process other samples. Let it give the same "
                "ones in every process, which fit then divides, or use a DistributedSampler."
            )

    def draw(self, epoch: int, seed: int | None = 0) -> list[Any]:
        """Return an epoch's indices or batches. The caller's generators are left as they were."""
        if epoch < self.next_epoch:
            self.next_epoch, self.states = 0, dict(self.first_states)
        for generator, state in self.states.items():
            generator.set_state(state)
        # A sampler's own generator runs on from epoch to epoch, so earlier epochs are drawn too.
        for number in range(self.next_epoch if self.states else epoch, epoch + 1):
            for part in self.parts:
                if hasattr(part, "set_epoch"):
                    part.set_epoch(number)
            # A DataLoader draws a seed for its workers whenever it would start them.
            starts_workers = number == 0 or not self.loader.persistent_workers
            if starts_workers and self.loader.generator in self.states:
                torch.tensor(0).random_(generator=self.loader.generator)
            with seeding.isolated_rng(seed):
                self.latest = list(self.sampler)
        self.next_epoch = epoch + 1
        for generator, state in self.first_states.items():
            self.states[generator] = generator.get_state()
            generator.set_state(state)
        return self.latest


def _from_columns(data: object, encoding: Encoding) -> Columns:
    """Make a dataset of one column, or of a tuple or a dict of them, which may hold targets."""
    classes: list[str] = []
    if isinstance(data, Mapping):
        key = target_key(data)
        columns = encoding.inputs({name: each for name, each in data.items() if name != key})
        if key:
            columns[key], classes = encoding.targets(data[key])
    else:
        first, *others = data if isinstance(data, tuple) else [data]
        inputs = encoding.inputs(encoding.ordered(first) if hasattr(first, "columns") else first)
        columns = [inputs] if isinstance(data, tuple) else inputs
        if others:
            targets, classes = encoding.targets(others[0])
            columns += [targets, *map(encoding.inputs, others[1:])]
    sizes = list(map(len, tensors_in(columns)))
    if len(set(sizes)) != 1:
        raise UserError(f"The inputs and targets have {sizes} rows. Make them equal.")
    return Columns(columns, sizes[0], classes)


class _Prepared(Selected):
    """A dataset whose DataLoader's `worker_init_fn` runs in each worker, before its first read."""

    def __init__(self, dataset: Any, worker_init: Callable[[int], None]) -> None:
        super().__init__(dataset, range(len(dataset)))
        self.worker_init = worker_init
        self.rank = comm.get_rank()
        self.prepared_in = 0

    def __getitem__(self, index: int) -> Any:
        return self._read(lambda: self.dataset[index])

    def __getitems__(self, indices: list[int]) -> Any:
        return self._read(lambda: read_samples(self.dataset, indices))

    def _read(self, read: Callable[[], object]) -> Any:
        if self.prepared_in != os.getpid():
            if get_worker_info() is None:
                # The training process is no worker, so it is prepared only if the dataset needs it.
                with suppress(AttributeError, TypeError):
                    return read()
            worker = get_worker_info() or WorkerInfo(1, 0, None)
            info = WorkerInfo(worker.num_workers, worker.id, self.dataset)
            info.seed = seeding.derive_seed(worker.seed, self.rank)
            with torch_compat.worker_info_as(info), seeding.isolated_rng(info.seed):
                self.worker_init(info.id)
            self.prepared_in = os.getpid()
        return read()


def _suit_collate(dataset: Any, encoding: Encoding, numbers_labels: bool) -> None:
    """Give a dataset a collate function that makes tensors of its items, and any classes."""
    with seeding.isolated_rng(0):
        item = dataset[0]
    key: str | int | None = None
    if isinstance(item, Mapping):
        key = target_key(item)
        if "input_ids" in item or index_of(dataset).fact("with_format"):  # Hugging Face has this.
            dataset.collate = encoding.collate_rows
    elif isinstance(item, tuple | list) and len(item) == 2:
        key = 1
    if numbers_labels and key and isinstance(item[key], str):
        dataset.classes = encoding.classes_with(dataset[row][key] for row in range(len(dataset)))
        dataset.collate = partial(_numbered, dataset.collate, key, dataset.classes)


def _numbered(collate: Collate, key: str | int, classes: list[str], items: list[Any]) -> Any:
    """Collate items, and turn labels that are text into their classes' numbers."""
    batch = collate(items)
    batch[key] = number_labels(batch[key], classes)
    return batch


@dataclass
class _Only:
    """The collate function for `DataLoader(batch_size=None)`, whose items are whole batches."""

    convert: Callable[[Any], Any]

    def __call__(self, items: list[Any]) -> Any:
        if len(items) != 1:
            raise UserError(
                "Each item of this data is a batch already, so SOLVER.IMS_PER_BATCH counts those. "
                "Set it to the number of processes times SOLVER.ACCUMULATION_STEPS, and "
                "TEST.IMS_PER_BATCH to 1."
            )
        return self.convert(items[0])

    def count_samples(self, batch: object) -> int:
        return next((len(each) for each in tensors_in(batch) if each.ndim), 1)
