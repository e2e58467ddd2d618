"""Reading the samples at given indices of a dataset, and collating them into batches."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from toolkit.utils import Batch, map_tensors, seeding, to_device, torch_compat

from .index import MapDataset, index_of
from .plan import BatchPlan, even_slices
from .workers import map_in_workers

Collate = Callable[[list[Any]], Batch]

_ARRAY_TYPES = (np.ndarray, np.int64, np.int32, np.float64, np.float32)
_SMALL_ARRAY_BYTES = 1 << 14

_Seed = Callable[[int], object]
"""The function that seeds one of the global generators."""


class Chunk(NamedTuple):
    """The data for one forward pass. A step has one chunk for each accumulation step.

    Attributes:
        batch: the batch, already on the device.
        count: the number that the chunk's mean loss is weighted by, usually its number of samples.
    """

    batch: Batch
    count: int  # type: ignore[assignment]


class Request(NamedTuple):
    """Samples to read. Each is seeded from `seed` and its place, counted on from `position`."""

    seed: tuple[int | str, ...]
    position: int
    indices: np.ndarray  # A tensor would go to a worker through shared memory, which is slower.
    chunks: int = 1

    def slices(self) -> list[slice]:
        return even_slices(len(self.indices), min(self.chunks, len(self.indices)))


@dataclass(eq=False, repr=False)
class Columns(Dataset):
    """A dataset of tensors with a row for each sample, nested in lists and dicts as a batch is."""

    tensors: object
    size: int
    classes: list[str]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return map_tensors(lambda column: column[index], self.tensors)


def collated(samples: list[Any], count: int, collate: Collate) -> Chunk:
    """Make a chunk. If the items are whole batches, their collate function counts the samples."""
    batch = collate(samples)
    return Chunk(batch, getattr(collate, "count_samples", lambda batch: count)(batch))


def collate_chunks(samples: list[Any], chunks: Sequence[slice], collate: Collate) -> list[Chunk]:
    return [collated(samples[chunk], len(samples[chunk]), collate) for chunk in chunks]


def collate_of(dataset: object) -> Collate:
    """The dataset's own `collate` or `collate_fn`, or else torch's default collate function."""
    index = index_of(dataset)
    return index.fact("collate") or index.fact("collate_fn", default_collate)


def in_order(indices: range, plan: BatchPlan) -> tuple[list[Request], BatchPlan]:
    """Cut `indices` into evaluation batches. Also return `plan` without the needless workers."""
    size = plan.test_batch_size
    parts = (indices[start : start + size] for start in range(0, len(indices), size))
    requests = [Request((plan.seed, "evaluation"), part.start, np.array(part)) for part in parts]
    return requests, replace(plan, num_workers=min(plan.num_workers, len(requests[1:])))


def read_chunks(
    dataset: Any, collate: Collate, requests: Iterable[Request], plan: BatchPlan
) -> Iterator[list[Chunk]]:
    """Yield the chunks of each request, on the device."""
    while type(dataset).__getitem__ is Subset.__getitem__:
        requests = _inside(np.asarray(dataset.indices, np.int64), requests)
        dataset = dataset.dataset
    has_tensors = type(dataset).__getitem__ in (TensorDataset.__getitem__, Columns.__getitem__)
    if has_tensors and collate is default_collate:
        # Indexing draws no random numbers, and is faster than passing a batch between processes.
        tensors = dataset.tensors if isinstance(dataset, Columns) else list(dataset.tensors)
        results = (
            [_rows_of(tensors, each.indices[part]) for part in each.slices()] for each in requests
        )
    else:
        results = map_in_workers(_SampleReader(dataset, collate), requests, plan)
    with closing(results):
        for chunks in results:
            yield to_device(chunks, plan.device)


def _inside(rows: np.ndarray, requests: Iterable[Request]) -> Iterable[Request]:
    return (each._replace(indices=rows[each.indices]) for each in requests)


def _rows_of(tensors: object, indices: np.ndarray) -> Chunk:
    rows = torch.from_numpy(indices)

    def take(column: Tensor) -> Tensor:
        try:
            return column.index_select(0, rows).contiguous()
        except (IndexError, RuntimeError):
            return column[rows].contiguous()  # This is slower, but takes any device and index.

    return Chunk(map_tensors(take, tensors), len(indices))


# For each global generator: the function that seeds it, and one that draws a number from it.
_GENERATORS: dict[_Seed, Callable[[], object]] = {
    random.seed: random.random,
    np.random.seed: np.random.rand,
    torch.default_generator.manual_seed: lambda: torch.rand((), dtype=torch.float64).item(),
}


class _SampleReader:
    """Reads each sample as if all global generators had just been seeded from its position.

    Seeding costs more than reading a small sample. So after the first batch, only the generators
    that the dataset has been seen to use are seeded for every sample, and the others are watched.
    If one of those has moved, the batch is read again, so it never depends on earlier batches.
    """

    def __init__(self, dataset: MapDataset, collate: Collate) -> None:
        if collate is default_collate:
            collate = torch_compat.collating(_ARRAY_TYPES, _stack_arrays)
        self.dataset = dataset
        self.collate = collate
        self.seeds_all = not _reads_batches(dataset)
        self.used: list[_Seed] = []

    def __call__(self, request: Request) -> list[Chunk]:
        indices = request.indices.tolist()
        # The collate function goes on from the last sample's seed.
        last_seed = seeding.derive_seed(*request.seed, request.position + len(indices) - 1)

        def probe(seed: _Seed) -> object:
            number = _GENERATORS[seed]()
            seed(last_seed)
            return number

        seeding.seed_host(last_seed)
        watched = {seed: probe(seed) for seed in _GENERATORS if seed not in self.used}
        seeded = list(_GENERATORS) if self.seeds_all else self.used
        if seeded or request.chunks > 1:
            samples = []
            for place, index in enumerate(indices, request.position):
                for seed in seeded:
                    seed(seeding.derive_seed(*request.seed, place))
                samples.append(self.dataset[index])
        else:
            samples = read_samples(self.dataset, indices)
        # A probe spoils a generator that has moved, which matters if this batch is kept.
        with seeding.isolated_rng() if self.seeds_all else nullcontext():
            moved = [seed for seed, number in watched.items() if probe(seed) != number]
        self.used += moved
        if moved and not self.seeds_all:
            return self(request)
        self.seeds_all = False
        if request.chunks == 1:
            # `__getitems__` may give a finished batch, which cannot be sliced.
            return [collated(samples, len(indices), self.collate)]
        return collate_chunks(samples, request.slices(), self.collate)


def _stack_arrays(arrays: Sequence[np.ndarray], collate_fn_map: object) -> Tensor:
    """Stack small NumPy arrays at once. torch would first make a tensor of each."""
    if arrays[0].nbytes <= _SMALL_ARRAY_BYTES:
        with suppress(TypeError, ValueError):  # torch explains what does not fit.
            stacked = np.array(arrays)
            if stacked.dtype == arrays[0].dtype:
                return torch.from_numpy(stacked)
    return default_collate(list(arrays))


def _reads_batches(dataset: object) -> bool:
    """Whether the dataset has a `__getitems__` that does not bypass a subclass's `__getitem__`."""
    for members in map(vars, type(dataset).__mro__):
        if "__getitems__" in members or "__getitem__" in members:
            return "__getitems__" in members
    return False


def read_samples(dataset: Any, indices: list[int]) -> Any:
    """Read several samples, in one call if the dataset can do that, as a DataLoader does."""
    if _reads_batches(dataset):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
