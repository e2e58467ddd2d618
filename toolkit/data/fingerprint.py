"""Short digests that show whether a dataset has changed. Moving the data does not count."""

import contextlib
import dataclasses
import glob
import itertools
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from .subsets import is_per_sample, per_sample

# A dataset within both limits is small: reading all its files takes a few seconds at most. Changing
# a limit changes the fingerprints of some datasets, which stored runs are compared with.
SMALL_FILE_COUNT = 5000
SMALL_BYTES = 100 * 2**20

# Of larger arrays, longer lists and datasets that are not small, an evenly spaced sample is read.
_ALL_ARRAY_BYTES, _ALL_ENTRIES = 2**29, 50_000
_SAMPLED, _SAMPLED_BYTES = 256, 2**16

# Attributes with these words in their names are ignored, because reading items changes them.
_SCRATCH = ("cache", "buffer", "memo")


@dataclasses.dataclass
class Fingerprint:
    """A summary of a dataset at one time, to compare with a later one.

    Attributes:
        size: the number of samples, or None for a stream.
        samples: a digest that changes if samples are added, removed, reordered or relabelled. For
            data that is not in files, it also changes with the samples' content.
        contents: a digest of the files' sizes, and of the bytes that were read from the files.
        times: a digest of the files' modification times. It is 0 if all their bytes were read.
        files: numbers that identify each sample's file, for finding files that two datasets share.
            A link to a file has the same number, and so does a copy if all bytes were read. This
            field is not stored in checkpoints.
    """

    size: int | None
    samples: int
    contents: int = 0
    times: int = 0
    files: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def stored(self) -> dict[str, int | None]:
        return {name: value for name, value in vars(self).items() if name != "files"}


class _Digest:
    """A running CRC-32. It is fast, and strong enough because the changes are accidental."""

    def __init__(self) -> None:
        self.value = self.bytes_read = 0

    def add_bytes(self, data: Any) -> None:
        self.value = zlib.crc32(data, self.value)
        self.bytes_read += len(data)

    def add(self, value: Any) -> None:
        """Add numbers, text and arrays, in any containers. Other objects are ignored."""
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            self.add_bytes(_thinned(value.detach()).cpu().reshape(-1).view(torch.uint8).numpy())
        elif isinstance(value, np.ndarray) and value.dtype.kind not in "OU":
            self.add_bytes(np.ascontiguousarray(_thinned(value)).ravel().view(np.uint8))
        elif isinstance(value, np.ndarray):
            self.add(value.tolist())
        elif isinstance(value, Mapping):
            self.add(list(value.values()))
        elif isinstance(value, list | tuple):
            for entry in value[:: len(value) // _ALL_ENTRIES + 1]:
                self.add(entry)
        elif hasattr(value, "to_numpy"):  # a table or a column of pandas
            self.add(value.to_numpy()[:: len(value) // _ALL_ENTRIES + 1].tolist())
        elif isinstance(value, str | os.PathLike):
            value = str(value)
            # Of an absolute path only the file's name counts, so that the data can be moved.
            self.add_bytes(
                ascii(os.path.basename(value) if os.path.isabs(value) else value).encode()
            )
        elif isinstance(value, int | float | bytes | np.generic):
            self.add_bytes(str(value).encode())


def _thinned(array: Any) -> Any:
    step = array.nbytes // _ALL_ARRAY_BYTES + 1
    thinned = array[::step] if step > 1 else array
    return thinned.contiguous() if isinstance(thinned, torch.Tensor) else thinned


def fingerprint(dataset: Any, source: Any = None) -> Fingerprint:
    """Summarise `dataset`, at the cost of one `stat` for each file and a bounded amount of reading.

    The summary covers the dataset's own `fingerprint` and `paths` attributes, and every array or
    list among its attributes that has an entry for each sample. No item is read, because reading
    one may be slow or have side effects.

    Args:
        source: the dataset's entry in the config. If the dataset holds no data itself, as is the
            case for a stream, the files that this entry names are summarised instead.
    """
    digest = _Digest()
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        digest.add(getattr(dataset, "fingerprint", None))
        return _with_files(Fingerprint(None, digest.value), list(_named_files(source)))
    _add_attributes(digest, dataset)
    if (paths := paths_of(dataset)) is None:
        known = Fingerprint(len(dataset), digest.value)
        if digest.bytes_read:
            return known
        return dataclasses.replace(_with_files(known, list(_named_files(source))), files=None)
    for path in paths:
        # Only the file's name is added. The folder above it is often just its class, and the
        # folders further up change when the data is moved.
        digest.add_bytes(os.fsencode(os.path.basename(path)) + b"\0")
    return _with_files(Fingerprint(len(dataset), digest.value), paths)


def paths_of(dataset: Any) -> Sequence[str] | None:
    """The file of each sample, from the dataset's `paths` or torchvision's `samples`; or None."""
    for name in "paths", "samples":
        if (listed := per_sample(dataset, name)) is not None and len(listed):
            if isinstance(listed[0], str | os.PathLike) and name == "paths":
                return listed
            if isinstance(listed[0], tuple) and isinstance(listed[0][0], str):
                return [entry[0] for entry in listed] if os.path.isfile(listed[0][0]) else None
    parts = [paths_of(part) for part in _attributes(dataset).get("datasets", ())]
    return [path for part in parts for path in part or ()] if parts and None not in parts else None


def _attributes(dataset: Any) -> dict[str, Any]:
    """The dataset's stored attributes. Properties are left out, because one may read every item."""
    return getattr(dataset, "__dict__", {})


def _add_attributes(digest: _Digest, dataset: Any) -> None:
    if isinstance(own_digest := getattr(dataset, "fingerprint", None), str):
        digest.add(own_digest)
    own = _attributes(dataset)
    inner = [own["dataset"]] if hasattr(own.get("dataset"), "__len__") else []
    for name in "datasets", "parts":
        inner += own[name] if isinstance(own.get(name), list | tuple) else ()
    # A view may cache the items that it has read, so only its indices and inner datasets count.
    if inner:
        digest.add(own.get("indices"))
        for part in inner:
            _add_attributes(digest, part)
    elif isinstance(dataset, list | tuple | np.ndarray | torch.Tensor | Mapping):
        digest.add(dataset)
    elif hasattr(dataset, "__len__"):
        for name, value in own.items():
            is_table = name in ("tensors", "table") or _is_table(value, dataset)
            if is_table and not any(word in name.lower() for word in _SCRATCH):
                digest.add(value)


def _is_table(value: Any, dataset: Any) -> bool:
    # Only plain dicts, because reading other mappings, such as a config or an open file, has side
    # effects.
    if type(value) is dict:
        return any(_is_table(column, dataset) for column in itertools.islice(value.values(), 100))
    return is_per_sample(value, dataset, list | tuple)  # `_Digest` ignores other sequences.


def _named_files(source: Any) -> Iterator[str]:
    if isinstance(source, Mapping | list | tuple):
        for each in source.values() if isinstance(source, Mapping) else source:
            yield from _named_files(each)
    elif isinstance(source, str) and os.sep in source and "://" not in source:
        # Shards are often named like `data-{000..127}.tar`. The pattern `data-*.tar` finds them
        # all.
        head, brace, tail = source.partition("{")
        pattern = head + "*" * bool(brace) + tail.rpartition("}")[2]
        found = glob.glob(os.path.join(pattern, "*") if os.path.isdir(pattern) else pattern)
        yield from sorted(filter(os.path.isfile, found))


def _with_files(known: Fingerprint, paths: Sequence[str]) -> Fingerprint:
    facts = np.fromiter(map(_stat, paths), np.dtype((np.int64, 3)), len(paths))
    sizes, times, inodes = facts.T
    digest = _Digest()
    digest.add(sizes)
    if len(paths) <= SMALL_FILE_COUNT and sizes.sum() <= SMALL_BYTES:
        checksums = np.array([_checksum(path, -1) for path in paths], dtype=np.int64)
        digest.add(checksums)
        return dataclasses.replace(
            known, contents=digest.value, files=np.stack([inodes, sizes << 32 | checksums])
        )
    for index in np.linspace(0, len(paths) - 1, min(len(paths), _SAMPLED)).astype(int).tolist():
        digest.add(_checksum(paths[index], _SAMPLED_BYTES))
    times_digest = zlib.crc32(times.tobytes())
    return dataclasses.replace(known, contents=digest.value, times=times_digest, files=inodes[None])


def _stat(path: str) -> tuple[int, int, int]:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return -1, 0, hash(path)
    # Some network and object stores have no inode numbers.
    identity = (found.st_dev, found.st_ino) if found.st_ino else os.path.abspath(path)
    return found.st_size, int(found.st_mtime), hash(identity)


def _checksum(path: str, limit: int) -> int:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        return zlib.crc32(file.read(limit))
    return 0


def shared_samples(first: Fingerprint, second: Fingerprint) -> np.ndarray:
    """The indices of the samples in `second` whose files, or copies of them, are in `first`."""
    if first.files is None or second.files is None or None in (first.size, second.size):
        return np.empty(0, dtype=int)
    pairs = zip(first.files, second.files, strict=False)
    return np.flatnonzero(np.any([np.isin(own, other) for other, own in pairs], axis=0))
