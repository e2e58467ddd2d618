"""`Index`: the facts about a dataset's samples. No other code probes a dataset's attributes."""

import bisect
import inspect
import os
import zlib
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from toolkit.utils import State, StrPath, digest, signature_of

from .files import composed

# A dataset within both limits is small: reading all its files takes a few seconds at most.
SMALL_FILE_COUNT = 5000
SMALL_BYTES = 100 * 2**20

# Of larger arrays, longer lists and datasets that are not small, an evenly spaced part is read.
_ALL_ARRAY_BYTES = 2**29
_ALL_ENTRIES = 50_000
_SAMPLED_FILES = 256
_SAMPLED_BYTES = 2**16

# These describe the whole dataset, even if they happen to have as many entries as it has samples.
_FACTS = (
    "classes",
    "target_names",
    "image_size",
    "mean",
    "std",
    "examples",
    "table",
    "keypoint_names",
    "keypoint_flip",
)
# Attributes with these words in their names are no part of the data: reading items changes them.
_SCRATCH = ("cache", "buffer", "memo")


class MapDataset(Protocol):
    """A dataset of known length that is read by index, such as a list or a torch `Dataset`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


DatasetLike = MapDataset | IterableDataset
"""A dataset that is read by index, or a stream. `index_of` gives the facts about either."""

Datasets = dict[str, DatasetLike]
"""Datasets by the names under which their results are reported."""


def is_map_dataset(dataset: object) -> TypeGuard[MapDataset]:
    """Return whether a dataset is read by index. A stream is not, even if it has a length."""
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


class PackedStrings(Sequence[str]):
    """A read-only list of strings, such as paths, that is packed into one tensor.

    A list of strings takes 60 more bytes for each. Reading a list also changes the strings'
    reference counts, so every worker ends up with a copy of it. Workers share a tensor.

    Args:
        strings: the strings or paths.
    """

    def __init__(self, strings: Iterable[StrPath]) -> None:
        packed = bytearray()
        offsets = array("q", [0])
        for string in strings:
            packed += os.fsencode(string)
            offsets.append(len(packed))
        self._bytes = torch.from_numpy(np.frombuffer(packed, np.uint8))
        self._offsets = torch.from_numpy(np.asarray(offsets))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        offsets = self._offsets.numpy()
        return os.fsdecode(self._bytes.numpy()[offsets[index] : offsets[index + 1]].tobytes())

    def __iter__(self) -> Iterator[str]:
        packed = self._bytes.numpy().data
        for start, end in pairwise(self._offsets.numpy().data):
            yield os.fsdecode(packed[start:end].tobytes())


class Index:
    """The facts about a dataset and its samples. Making one reads no item and copies nothing.

    A column has an entry for each sample, and is None if the dataset lacks it. A `Subset` or a
    `ConcatDataset` has the columns and facts of the datasets inside it.

    Args:
        dataset: any dataset or stream.

    Attributes:
        dataset: that dataset.
        size: the number of samples, or None for a stream.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.size = len(dataset) if is_map_dataset(dataset) else None

    def fact(self, name: str, default: object = None) -> Any:
        """Return the dataset's attribute `name`, such as `mean`, or `default` if it has none."""
        value = getattr(self.dataset, name, None)
        if value is None:
            value = self.inherited(name)
        return default if value is None else value

    def column(self, name: str) -> Any:
        """Return the attribute `name` if it has an entry for each sample, and otherwise None."""
        value = self.fact(name)
        return value if name not in _FACTS and _is_column(value, self.size) else None

    @property
    def classes(self) -> list[str]:
        """The names of the classes, or an empty list."""
        return class_names(self.fact("classes", ()))

    @property
    def target_names(self) -> list[str]:
        """The names of the entries of a target that is a vector, or an empty list."""
        return class_names(self.fact("target_names", ()))

    @property
    def labels(self) -> np.ndarray | None:
        """Each sample's class or number, from `labels` or `targets`."""
        return _as_array(self.column("labels"))

    @property
    def groups(self) -> np.ndarray | None:
        """Each sample's group, such as its patient. A split keeps each group whole."""
        return _as_array(self.column("groups"))

    @property
    def paths(self) -> Sequence[str] | None:
        """Each sample's file, from `paths` or torchvision's `samples`."""
        paths = self.column("paths")
        return paths if self.size and isinstance(_first(paths), str | os.PathLike) else None

    def fingerprint(self, sources: Iterable[str] = ()) -> State:
        """Return values that change when the data does, but not when it is moved.

        `samples` covers the dataset's own `fingerprint`, its files' names, and every array or list
        that it stores with an entry for each sample. `contents` and `times` cover its files.

        Args:
            sources: files that stand for the dataset if it holds no data itself, as a stream.
        """
        stored = list(_stored_values(self.dataset))
        paths: Sequence[StrPath] | None = self.paths
        if paths is None:
            paths = [each for each in stored if isinstance(each, Path)] if stored else list(sources)
        # The folder of a file is often just its class, and those above it change in a move.
        names = "/".join(map(os.path.basename, paths))
        samples = digest(names, *(value for value in stored if not isinstance(value, Path)))
        return {"size": self.size, "samples": samples, **_file_fingerprint(paths)}

    @property
    def digest(self) -> str:
        """One digest of `fingerprint`, to name a cache of something computed from the data."""
        return digest(self.fingerprint())

    def inherited(self, name: str) -> Any:
        """Return what stands in for an attribute that the dataset itself lacks, or None."""
        dataset = self.dataset
        if isinstance(dataset, Subset):
            return self._of_subset(name)
        if isinstance(dataset, ConcatDataset):
            return self._of_parts(name)
        if name == "labels":
            return self.column("targets")
        pair = _first(self.column("samples")) if name == "paths" else None
        if isinstance(pair, tuple) and isinstance(pair[0], str) and os.path.isfile(pair[0]):
            return [sample[0] for sample in dataset.samples]
        return None

    def _of_subset(self, name: str) -> Any:
        whole = Index(self.dataset.dataset)
        rows = self.dataset.indices
        value = whole.fact(name)
        if _takes_index(value):
            return lambda index, *args, **kwargs: value(int(rows[index]), *args, **kwargs)
        if name in _FACTS or not _is_column(value, whole.size):
            return value
        if isinstance(value, Sequence):
            kind = PackedStrings if isinstance(value, PackedStrings) else list
            return kind(value[row] for row in rows)
        # A pandas column is indexed by position only through `iloc`.
        return getattr(value, "iloc", value)[np.asarray(rows, np.int64)]

    def _of_parts(self, name: str) -> Any:
        parts = [Index(part) for part in self.dataset.datasets]
        values = [part.fact(name) for part in parts]
        if all(map(_takes_index, values)):

            def of_part(index: int, *args: Any, **kwargs: Any) -> Any:
                part, row = locate(self.dataset, index)
                return values[part](row, *args, **kwargs)

            return of_part
        columns = [part.column(name) for part in parts]
        if all(column is None for column in columns):
            return None if _takes_index(values[0]) else values[0]
        for number, part in enumerate(self.dataset.datasets):
            if columns[number] is None:
                if name != "groups":
                    return None
                columns[number] = np.char.add(f"\0{number}/", np.arange(len(part)).astype(str))
        return _concatenated(columns)


def index_of(dataset: object) -> Index:
    """Return the `Index` of any dataset or stream. This reads no item and copies nothing."""
    return Index(dataset)


def class_names(names: Iterable[object]) -> list[str]:
    return [composed(str(name)) for name in names]


def locate(joined: ConcatDataset, index: int) -> tuple[int, int]:
    """Return the number of the part that holds a sample, and the sample's index in that part."""
    index = range(len(joined))[index]
    ends = joined.cumulative_sizes
    part = bisect.bisect_right(ends, index)
    return part, index - (ends[part - 1] if part else 0)


def inner_datasets(dataset: Any) -> Iterator[tuple[MapDataset, np.ndarray, np.ndarray]]:
    """Find a dataset's samples in the datasets inside any `Subset` and `ConcatDataset`.

    Yields:
        Each of those datasets that has some, their rows in it, and their rows in `dataset`.
    """
    rows = np.arange(len(dataset))
    pending = [(dataset, rows, rows)]
    for part, rows, places in pending:
        if isinstance(part, Subset):
            pending.append((part.dataset, np.asarray(part.indices, np.int64)[rows], places))
        elif isinstance(part, ConcatDataset):
            bounds = pairwise([0, *part.cumulative_sizes])
            for inner, (start, end) in zip(part.datasets, bounds, strict=True):
                inside = (start <= rows) & (rows < end)
                pending.append((inner, rows[inside] - start, places[inside]))
        elif len(rows):
            yield part, rows, places


def _is_column(value: Any, size: int | None) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return (is_list or getattr(value, "ndim", 0) > 0) and len(value) == size


def _first(column: Any) -> Any:
    return None if column is None else next(iter(column), None)


def _takes_index(value: Any) -> bool:
    """Return whether `value` is a method whose first parameter is a sample's index."""
    if inspect.isbuiltin(value):
        return value.__name__ == "__getitem__"
    is_method = inspect.ismethod(value) or inspect.isfunction(value)
    return is_method and _first(signature_of(value).parameters) in ("index", "idx")


def _as_array(column: object) -> np.ndarray | None:
    """Return a column of single values as an array, and None for any other."""
    first = _first(column)
    if not (np.isscalar(first) or getattr(first, "ndim", None) == 0):
        return None
    return np.asarray(column.cpu() if isinstance(column, Tensor) else column)


def _concatenated(columns: list[Any]) -> Any:
    kinds = {(type(column), getattr(column, "shape", ())[1:]) for column in columns}
    if len(kinds) == 1 and isinstance(columns[0], Tensor):
        return torch.cat(columns)
    if len(kinds) == 1 and isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    kind = PackedStrings if isinstance(columns[0], PackedStrings) else list
    lists = (each.tolist() if getattr(each, "ndim", 0) == 1 else each for each in columns)
    return kind(chain.from_iterable(lists))


def _stored_values(dataset: object) -> Iterator[object]:
    """Yield the data that a dataset holds. No property is read, because it may read each item."""
    index = Index(dataset)
    own = getattr(dataset, "__dict__", {})
    fingerprint = index.fact("fingerprint")
    if isinstance(fingerprint, str):
        yield fingerprint
    inner = own["datasets"] if isinstance(own.get("datasets"), list) else [own.get("dataset")]
    if all(isinstance(part, Sized) and not isinstance(part, str) for part in inner):
        # A view may cache the items that it has read, so only its indices and parts count.
        values = [value for part in inner for value in _stored_values(part)]
        if values or index.paths is not None:
            yield from [*values, np.asarray(own.get("indices", ()))]
    elif isinstance(dataset, list | tuple | np.ndarray | Tensor | Mapping):
        yield from _leaves(dataset)
    elif index.size:
        for name, value in own.items():
            # Other mappings than a plain dict may be open files, which must not be read.
            columns = islice(value.values(), 100) if type(value) is dict else [value]
            is_data = any(_is_column(column, index.size) for column in columns)
            is_scratch = any(word in name.lower() for word in _SCRATCH)
            if name in ("tensors", "table") or (is_data and not is_scratch):
                yield from _leaves(value)


def _leaves(value: Any) -> Iterator[object]:
    """Yield the numbers, texts and arrays in any containers. Other objects are ignored."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    if is_dense or (isinstance(value, np.ndarray) and value.dtype.kind not in "OU"):
        yield value[:: value.nbytes // _ALL_ARRAY_BYTES + 1] if value.ndim else value[None]
    elif isinstance(value, Mapping):
        yield from _leaves(list(value.values()))
    elif isinstance(value, list | tuple):
        for entry in value[:: len(value) // _ALL_ENTRIES + 1]:
            yield from _leaves(entry)
    elif isinstance(value, np.ndarray) or hasattr(value, "to_numpy"):  # pandas' tables and columns
        yield from _leaves(np.asarray(value).tolist())
    elif isinstance(value, str | os.PathLike):
        yield Path(value) if os.path.isabs(value) else str(value)
    elif isinstance(value, int | float | bytes | np.generic):
        yield f"{value!s} "


def _file_fingerprint(paths: Sequence[StrPath]) -> dict[str, int]:
    """Summarise files, at the cost of one `stat` for each and a bounded amount of reading.

    `contents` covers their sizes, and all their bytes if they are few, or else the first bytes of
    some. In the second case, `times` covers their modification times. Stored runs hold these
    checksums, so the way to compute them must not change.
    """
    sizes, times, _ = stat_files(paths)
    is_small = len(paths) <= SMALL_FILE_COUNT and sizes.sum() <= SMALL_BYTES
    if is_small:
        read = np.array([zlib.crc32(read_file(path)) for path in paths], np.int64).tobytes()
    else:
        rows = np.linspace(0, len(paths) - 1, min(len(paths), _SAMPLED_FILES), dtype=int)
        read = b"".join(b"%d" % zlib.crc32(read_file(paths[row], _SAMPLED_BYTES)) for row in rows)
    contents = zlib.crc32(sizes.tobytes() + read)
    return {"contents": contents, "times": 0 if is_small else zlib.crc32(times.tobytes())}


def stat_files(paths: Iterable[StrPath]) -> np.ndarray:
    """Return three rows: the files' sizes, their times, and numbers that all links to one share.

    A missing file has the size -1 and the number 0.
    """

    def stat(path: StrPath) -> tuple[int, int, int]:
        try:
            found = os.stat(path)
        except (OSError, ValueError):
            return -1, 0, 0
        # Some network and object stores have no inode numbers. A device's differs by machine.
        inode = found.st_ino or zlib.crc32(os.fsencode(os.path.abspath(path)))
        return found.st_size, int(found.st_mtime), hash((inode, found.st_size, found.st_mtime_ns))

    return np.fromiter(map(stat, paths), np.dtype((np.int64, 3))).T


def read_file(path: StrPath, limit: int = -1) -> bytes:
    """Return a file's first bytes, or none if it is unreadable, which a loader will report."""
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return file.read(limit)
    return b""
