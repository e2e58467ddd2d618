"""Numbers that tell which samples are the same, within one dataset or across two.

Two samples are the same if their inputs are, whatever their targets. A sample's input is what the
dataset's `sample_input(index)` returns, or else its file, or else its item without the target.
"""

import contextlib
import copy
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from toolkit.utils import digest, seeding
from toolkit.utils.digests import raw_bytes
from toolkit.utils.tree import TARGET_KEYS

from .index import index_of, read_file, stat_files
from .stream import first_items
from .subsets import is_columnar


class Budget(NamedTuple):
    """How much of one dataset is read. Ten times as many `samples` are taken from tensors."""

    samples: int
    size: int = 2**30
    seconds: float = math.inf


QUICK = Budget(100_000, seconds=10)
# A split must not depend on the machine's speed, and is worth one pass over the data.
THOROUGH = Budget(2**40)

STREAM_SAMPLES = 10_000

_LONGEST_LABEL = 32  # in bytes


def sample_ids(dataset: Any, budget: Budget = QUICK) -> np.ndarray:
    """Return two rows of numbers, with a column for each sample. 0 stands for unknown.

    The first row has digests of the inputs, for as many samples as `budget` allows. The second
    identifies each sample's file, if it has one. A stream gives a column for each of its first
    samples, and then an unknown one if it has more.
    """
    size = index_of(dataset).size
    with seeding.isolated_rng(0):
        if size is not None:
            return _ids_at(dataset, np.arange(size), budget)
        items = first_items(dataset, STREAM_SAMPLES + 1)
        ids = _item_ids(items, budget._replace(samples=STREAM_SAMPLES))
    return np.array([ids, [0] * len(ids)], dtype=np.int64)


def _ids_at(dataset: Any, rows: np.ndarray, budget: Budget) -> np.ndarray:
    if isinstance(dataset, Subset):
        return _ids_at(dataset.dataset, np.asarray(dataset.indices, dtype=np.int64)[rows], budget)
    ids = np.zeros((2, len(rows)), dtype=np.int64)
    if not len(rows):
        return ids
    if isinstance(dataset, ConcatDataset):
        bounds = itertools.pairwise([0, *dataset.cumulative_sizes])
        for part, (start, end) in zip(dataset.datasets, bounds, strict=True):
            inside = (start <= rows) & (rows < end)
            ids[:, inside] = _ids_at(part, rows[inside] - start, budget)
        return ids
    index = index_of(dataset)
    paths = None if index.fact("sample_input") else index.paths
    if paths is not None:
        sizes, _, ids[1] = stat_files(paths[row] for row in rows.tolist())
    if paths is not None and ids[1].any():
        step = math.ceil(max(len(rows) / budget.samples, sizes.sum() / budget.size))
        for place in np.flatnonzero(ids[1])[::step].tolist():
            ids[0, place] = _number(read_file(paths[rows[place]]))
        return ids
    tensors = _input_tensors(dataset)
    if tensors:
        tables = [np.asarray(raw_bytes(each)).reshape(len(each), -1) for each in tensors]
        some = rows[: 10 * budget.samples].tolist()
        found = [_number(*(table[row].data for table in tables)) for row in some]
    else:
        read = _reader(dataset)
        is_comparable = not is_random(read, rows, trials=4)
        found = _item_ids(map(read, rows.tolist()), budget) if is_comparable else []
    ids[0, : len(found)] = found[: len(rows)]
    return ids


def _input_tensors(dataset: Any) -> list[torch.Tensor]:
    if type(dataset).__getitem__ is TensorDataset.__getitem__:
        return list(dataset.tensors[: len(_inputs(dataset[0]))])
    images = index_of(dataset).fact("images")
    return [images] if is_columnar(dataset) and torch.is_tensor(images) else []


def _reader(dataset: Any) -> Callable[[int], Any]:
    """Return a function that reads a sample with as little augmentation as can be had."""
    dataset = for_evaluation(dataset)
    # Training and test data often differ only in their `transform`, as torchvision names it.
    if "transform" in getattr(dataset, "__dict__", ()):
        with contextlib.suppress(Exception):  # The dataset may need what its transform returns.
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


def is_random(read: Callable[[int], Any], rows: np.ndarray, trials: int) -> bool:
    """Return whether reading some of the samples at `rows` twice gives different items."""
    with seeding.isolated_rng(0), contextlib.suppress(Exception):
        for row in rows[np.linspace(0, len(rows) - 1, trials).astype(int)].tolist():
            if digest(read(row)) != digest(read(row)):
                return True
    return False


def _item_ids(items: Iterable[Any], budget: Budget) -> list[int]:
    """Return the numbers of the first items, and then a 0 if some were left out."""
    ids: list[int] = []
    size, deadline = 0, time.monotonic() + budget.seconds
    # An item that cannot be read is reported by the loader, which knows how to explain it.
    with contextlib.suppress(Exception):
        for item in items:
            if len(ids) >= budget.samples or size > budget.size or time.monotonic() > deadline:
                break
            inputs = _inputs(item)
            size += sum(map(_size, inputs))
            ids.append(_number(*inputs))
        else:
            return ids
    return [*ids, 0]


def _inputs(item: object) -> list[Any]:
    """Return an item's values, without its target."""
    if isinstance(item, Mapping):
        return [_flat(item[key]) for key in sorted(item) if key not in TARGET_KEYS]
    values = list(map(_flat, item if isinstance(item, list | tuple) else [item]))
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


class Without(IterableDataset[Any]):
    """A stream without the samples whose numbers are among `ids`."""

    def __init__(self, stream: Iterable[object], ids: np.ndarray) -> None:
        self.stream, self.ids = stream, set(ids.tolist())
        for name in "classes", "collate", "collate_fn", "splits_by_rank":
            setattr(self, name, index_of(stream).fact(name))

    def __iter__(self) -> Iterator[Any]:
        return (item for item in self.stream if _number(*_inputs(item)) not in self.ids)
