"""Numbers that tell which samples are the same, within one dataset or across two.

Two samples are the same if their inputs are, whatever their targets. A sample's input is what the
dataset's `sample_input(index)` returns, or else its file, or else its item without the target.
"""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from toolkit.utils import TARGET_KEYS, digest, seeding
from toolkit.utils.digests import raw_bytes

from .batches import Columns
from .index import (
    DatasetLike,
    MapDataset,
    index_of,
    inner_datasets,
    is_map_dataset,
    read_file,
    stat_files,
)
from .stream import first_items
from .subsets import is_columnar

# The limits for a comparison that is not thorough. A run's start waits for it.
_SAMPLES = 100_000
_SECONDS = 10
STREAM_SAMPLES = 10_000
_MOST_BYTES = 2**30
_LONGEST_LABEL = 32  # in bytes


def sample_ids(dataset: DatasetLike, is_thorough: bool = False) -> np.ndarray:
    """Return two rows of numbers, with a column for each sample. 0 stands for unknown.

    The first row has digests of the inputs, and the second identifies each sample's file, if it
    has one. A stream gives a column for each of its first samples, and then an unknown one if it
    has more. At most 1 GiB is read. Unless `is_thorough`, the number of samples is limited too, and
    so is the time for reading items.
    """
    limit, deadline = (2**40, math.inf) if is_thorough else (_SAMPLES, time.monotonic() + _SECONDS)
    with seeding.isolated_rng(0):
        if not is_map_dataset(dataset):
            items = first_items(dataset, STREAM_SAMPLES + 1)  # type: ignore[arg-type]
            return np.outer([1, 0], _item_ids(items, STREAM_SAMPLES, deadline))
        ids = np.zeros((2, len(dataset)), np.int64)
        for source, rows, places in inner_datasets(dataset):
            ids[:, places] = _ids_at(source, rows.tolist(), limit, deadline)
    return ids


def part_ids(dataset: object, ids: np.ndarray) -> np.ndarray:
    """Return two rows: the index of a sample that `ids` knows, and the number of one of its parts.

    A dataset whose samples hold several things, such as documents, yields those from a method
    `sample_parts(index)`. A sample has been trained on if one of its parts has.
    """
    parts = index_of(dataset).fact("sample_parts")
    rows = np.flatnonzero(ids[0]).tolist() if parts else []
    pairs = ((row, _number(part)) for row in rows for part in parts(row))
    return np.fromiter(pairs, np.dtype((np.int64, 2))).T


def _ids_at(dataset: MapDataset, rows: list[int], limit: int, deadline: float) -> np.ndarray:
    ids = np.zeros((2, len(rows)), np.int64)
    index = index_of(dataset)
    paths = None if index.fact("sample_input") else index.paths
    if paths is not None:
        sizes, _, ids[1] = stat_files(paths[row] for row in rows)
        step = math.ceil(max(len(rows) / limit, sizes.sum() / _MOST_BYTES))
        for place in np.flatnonzero(ids[1])[::step]:
            ids[0, place] = _number(read_file(paths[rows[place]]))
    if ids.any():
        return ids
    tables = [np.reshape(raw_bytes(each), (len(each), -1)) for each in _input_tensors(dataset)]
    if tables:
        some = rows[: 10 * limit]
        found = [_number(*(table[row].data for table in tables)) for row in some]
    else:
        read = _reader(dataset)
        is_comparable = not is_random(read, rows, trials=4)
        found = _item_ids(map(read, rows), limit, deadline) if is_comparable else []
    ids[0, : len(found)] = found
    return ids


def _input_tensors(dataset: Any) -> list[torch.Tensor]:
    """Return the tensors whose rows are the samples' inputs, if the dataset is made of such."""
    tensors = []
    if type(dataset).__getitem__ in (TensorDataset.__getitem__, Columns.__getitem__):
        tensors = _values(dataset.tensors)[: len(_inputs(dataset[0]))]
    elif is_columnar(dataset):
        tensors = [index_of(dataset).fact("images")]
    return tensors if all(map(torch.is_tensor, tensors)) else []


def _reader(dataset: object) -> Callable[[int], Any]:
    """Return a function that reads a sample with as little augmentation as can be had."""
    dataset = for_evaluation(dataset)
    # Training and test data often differ only in their `transform`, as torchvision names it.
    if "transform" in getattr(dataset, "__dict__", ()):
        with suppress(Exception):  # The dataset may need what its transform returns.
            plain = copy.copy(dataset)
            plain.transform = lambda sample: sample
            plain[0]
            dataset = plain
    return index_of(dataset).fact("sample_input", dataset.__getitem__)


def for_evaluation(dataset: Any) -> Any:
    """Return the dataset without its augmentation, as far as it has a method for that."""
    if hasattr(type(dataset), "for_evaluation"):
        return dataset.for_evaluation()
    if isinstance(dataset, Subset):
        dataset = copy.copy(dataset)
        dataset.dataset = for_evaluation(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        dataset = copy.copy(dataset)
        dataset.datasets = list(map(for_evaluation, dataset.datasets))
    return dataset


def is_random(read: Callable[[int], object], rows: Sequence[int], trials: int) -> bool:
    """Return whether reading some of the samples at `rows` twice gives different items."""
    some = (rows[place] for place in np.linspace(0, len(rows) - 1, trials, dtype=int))
    with seeding.isolated_rng(0), suppress(Exception):
        return any(digest(read(row)) != digest(read(row)) for row in some)
    return False


def _item_ids(items: Iterable[object], limit: int, deadline: float) -> list[int]:
    """Return the numbers of the first items, and then a 0 if some were left out."""
    ids: list[int] = []
    size = 0
    # An item that cannot be read is reported by the loader, which knows how to explain it.
    with suppress(Exception):
        for item in items:
            if len(ids) >= limit or size > _MOST_BYTES or time.monotonic() > deadline:
                return [*ids, 0]
            inputs = _inputs(item)
            size += sum(map(_size, inputs))
            ids.append(_number(*inputs))
        return ids
    return [*ids, 0]


def _values(item: object) -> list[Any]:
    """Return an item's values. Those of a dict come without its target."""
    if isinstance(item, Mapping):
        return [item[key] for key in sorted(item) if key not in TARGET_KEYS]
    return list(item) if isinstance(item, list | tuple) else [item]


def _inputs(item: object) -> list[object]:
    """Return an item's values, without its target."""
    values = list(map(_flat, _values(item)))
    if isinstance(item, Mapping):
        return values
    *others, last = map(_size, values)
    # In `(label, text)` the last value is no target. Without it, each class would be one sample.
    is_target = others and (last <= sum(others) or sum(others) > _LONGEST_LABEL)
    return values[:-1] if is_target else values


def _flat(value: Any) -> Any:
    """Turn an array or an image into its bytes, so that a tensor equals its NumPy twin."""
    if isinstance(value, torch.Tensor):
        value = raw_bytes(value.to_dense())
    has_bytes = hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object)
    return value.tobytes() if has_bytes else value


def _size(value: object) -> int:
    return len(value) if isinstance(value, bytes | str | list) else 8


def _number(*contents: object) -> int:
    return int(digest(*contents)[:15], 16)


class Without(IterableDataset):
    """A stream without the samples whose numbers are among `ids`."""

    def __init__(self, stream: Any, ids: np.ndarray) -> None:
        self.stream = stream
        self.ids = set(ids.tolist())
        for name in "classes", "collate", "collate_fn", "splits_by_rank":
            setattr(self, name, index_of(stream).fact(name))

    def __iter__(self) -> Iterator[Any]:
        return (item for item in self.stream if _number(*_inputs(item)) not in self.ids)
