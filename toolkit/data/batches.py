"""Reading the samples at given indices of a dataset, and collating them into batches."""

import random
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

from toolkit.utils import comm, seeding
from toolkit.utils.tree import to_device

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
        parts = comm.split_evenly(range(size), min(self.chunks, size))
        return [slice(part.start, part.stop) for part in parts]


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


def read_chunks(
    dataset: Any, collate: Collate, requests: Iterable[Request], plan: BatchPlan, workers: int
) -> Generator[list[Chunk], None, None]:
    """Yield the chunks of each request, on the device."""
    source, rows = dataset, None
    while type(source).__getitem__ is Subset.__getitem__:
        own = np.asarray(source.indices, dtype=np.int64)
        source, rows = source.dataset, own if rows is None else own[rows]
    if type(source).__getitem__ is TensorDataset.__getitem__ and collate is default_collate:
        # Indexing draws no random numbers, and is faster than passing a batch between processes.
        results = (_index_tensors(source.tensors, rows, request) for request in requests)
    else:
        results = map_in_workers(_SampleReader(dataset, collate), requests, plan, workers)
    try:
        for chunks in results:
            yield to_device(chunks, plan.device)
    finally:
        results.close()


def _index_tensors(
    tensors: Sequence[torch.Tensor], rows: np.ndarray | None, request: Request
) -> list[Chunk]:
    indices = torch.from_numpy(request.indices if rows is None else rows[request.indices])
    parts = [indices] if request.chunks == 1 else [indices[each] for each in request.slices()]
    return [Chunk([each[part].contiguous() for each in tensors], part.shape[0]) for part in parts]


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

    Seeding costs more than reading a small sample, so only the generators that the dataset has been
    seen to use are seeded for every sample. The others are watched. If one of them has moved, the
    batch is read again, so the result never depends on what this worker read before.
    """

    def __init__(self, dataset: Any, collate: Collate) -> None:
        self.dataset, self.collate = dataset, collate
        self.used: set[int] = set()

    def __call__(self, request: Request) -> list[Chunk]:
        while True:
            # The collate function goes on from the last sample's seed.
            last = request.position + len(request.indices) - 1
            seeding.seed_host(seeding.derive_seed(*request.seed, last))
            before = self._watched_states()
            samples = self._read(request)
            moved = {key for key, state in self._watched_states().items() if state != before[key]}
            if not moved:
                break
            self.used |= moved
        if request.chunks == 1:
            # `__getitems__` may give a finished batch, which cannot be sliced.
            return [Chunk(self.collate(samples), len(request.indices))]
        return collate_chunks(samples, request.slices(), self.collate)

    def _watched_states(self) -> dict[int, object]:
        return {key: state() for key, (_, state) in enumerate(_GENERATORS) if key not in self.used}

    def _read(self, request: Request) -> Any:
        indices = request.indices.tolist()
        if not self.used:
            return read_samples(self.dataset, indices)
        samples = []
        for position, index in enumerate(indices, request.position):
            seed = seeding.derive_seed(*request.seed, position)
            for key in self.used:
                _GENERATORS[key][0](seed)
            samples.append(self.dataset[index])
        return samples


def read_samples(dataset: Any, indices: list[int]) -> Any:
    """Read several samples, in one call if the dataset has `__getitems__`, as a DataLoader does."""
    for kind in type(dataset).__mro__:
        if "__getitems__" in vars(kind):
            return dataset.__getitems__(indices)
        if "__getitem__" in vars(kind):  # An inherited `__getitems__` might bypass this method.
            break
    return [dataset[index] for index in indices]
