"""Reading the samples at given indices of a dataset, and collating them into batches."""

import functools
import itertools
import random
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from toolkit.utils import comm, seeding
from toolkit.utils.tree import map_tensors, to_device

from .index import index_of
from .plan import BatchPlan
from .workers import map_in_workers

Collate = Callable[[list[Any]], Any]


class Chunk(NamedTuple):
    """The data for one forward pass. A step has one chunk for each accumulation step.

    Attributes:
        batch: the batch, already on the device.
        count: the number that the chunk's mean loss is weighted by, usually its number of samples.
    """

    batch: Any
    count: int  # type: ignore[assignment]


class Request(NamedTuple):
    """Samples to read. Each is seeded from `seed` and its place, counted on from `position`."""

    seed: tuple[int | str, ...]
    position: int
    indices: np.ndarray  # A tensor would go to a worker through shared memory, which is slower.
    chunks: int = 1

    def slices(self) -> list[slice]:
        size = len(self.indices)
        if self.chunks == 1:
            return [slice(0, size)]
        parts = comm.split_evenly(range(size), min(self.chunks, size))
        return [slice(part.start, part.stop) for part in parts]


class Columns(Dataset[Any]):
    """A dataset of tensors with a row for each sample, nested in lists and dicts as a batch is."""

    def __init__(self, tensors: object, size: int, classes: Sequence[str] = ()) -> None:
        self.tensors, self.size, self.classes = tensors, size, list(classes)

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


def collate_of(dataset: Any) -> Collate:
    """The dataset's own `collate` or `collate_fn`, or else torch's default collate function."""
    index = index_of(dataset)
    return index.fact("collate") or index.fact("collate_fn", default_collate)


def read_chunks(
    dataset: Any, collate: Collate, requests: Iterable[Request], plan: BatchPlan, workers: int
) -> Generator[list[Chunk], None, None]:
    """Yield the chunks of each request, on the device."""
    while type(dataset).__getitem__ is Subset.__getitem__:
        requests = _inside(np.asarray(dataset.indices, dtype=np.int64), requests)
        dataset = dataset.dataset
    has_tensors = type(dataset).__getitem__ in (TensorDataset.__getitem__, Columns.__getitem__)
    if has_tensors and collate is default_collate:
        # Indexing draws no random numbers, and is faster than passing a batch between processes.
        tensors = dataset.tensors if isinstance(dataset, Columns) else list(dataset.tensors)
        results = (_index_tensors(tensors, request) for request in requests)
    else:
        results = map_in_workers(_SampleReader(dataset, collate), requests, plan, workers)
    try:
        for chunks in results:
            yield to_device(chunks, plan.device)
    finally:
        results.close()


def _inside(rows: np.ndarray, requests: Iterable[Request]) -> Iterable[Request]:
    return (Request(each.seed, each.position, rows[each.indices], each.chunks) for each in requests)


def _index_tensors(tensors: object, request: Request) -> list[Chunk]:
    chunks = []
    for part in request.slices():
        rows = torch.from_numpy(request.indices[part])
        chunks.append(Chunk(map_tensors(functools.partial(_take, rows), tensors), len(rows)))
    return chunks


def _take(rows: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
    try:
        return column.index_select(0, rows).contiguous()
    except (
        IndexError,
        RuntimeError,
    ):  # Indexing is slower, but takes any device and negative rows.
        return column[rows].contiguous()


def _numpy_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), *state[2:]


# For each global generator: the function that seeds it, and one that gives its state.
_GENERATORS: list[tuple[Callable[[int], object], Callable[[], object]]] = [
    (random.seed, random.getstate),
    (np.random.seed, _numpy_state),
    (torch.default_generator.manual_seed, lambda: torch.get_rng_state().numpy().tobytes()),
]


class _SampleReader:
    """Reads each sample as if all global generators had just been seeded from its position.

    Seeding costs more than reading a small sample. So after the first batch, only the generators
    that the dataset has been seen to use are seeded for every sample, and the others are watched.
    If one of those has moved, the batch is read again, so it never depends on earlier batches.
    """

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self.dataset, self.collate = dataset, collate
        self.used: set[int] | None = set() if _reads_batches(dataset) else None

    def __call__(self, request: Request) -> list[Chunk]:
        indices, places = request.indices.tolist(), itertools.count(request.position)
        # The collate function goes on from the last sample's seed.
        last_seed = seeding.derive_seed(*request.seed, request.position + len(indices) - 1)
        seeded = set(range(len(_GENERATORS))) if self.used is None else self.used
        seeding.seed_host(last_seed)
        self.used = self.used or set()
        before = self._watched_states()
        if seeded or request.chunks > 1:
            samples = []
            for index in indices:
                seed = seeding.derive_seed(*request.seed, next(places))
                for key in seeded:
                    _GENERATORS[key][0](seed)
                samples.append(self.dataset[index])
        else:
            samples = read_samples(self.dataset, indices)
        moved = {key for key, state in self._watched_states().items() if state != before[key]}
        self.used = self.used | moved
        if not moved <= seeded:
            return self(request)
        if request.chunks == 1:
            # `__getitems__` may give a finished batch, which cannot be sliced.
            return [collated(samples, len(indices), self.collate)]
        return collate_chunks(samples, request.slices(), self.collate)

    def _watched_states(self) -> dict[int, object]:
        used = self.used or ()
        return {key: state() for key, (_, state) in enumerate(_GENERATORS) if key not in used}


def _reads_batches(dataset: Any) -> bool:
    """Whether the dataset has a `__getitems__` that does not bypass a subclass's `__getitem__`."""
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return "__getitems__" in vars(kind)
    return False


def read_samples(dataset: Any, indices: list[int]) -> Any:
    """Read several samples, in one call if the dataset can do that, as a DataLoader does."""
    if _reads_batches(dataset):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
