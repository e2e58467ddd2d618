"""Views of any dataset: a part of it, or the same items with their classes renumbered."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from toolkit.utils import UserError, did_you_mean
from toolkit.utils.tree import TARGET_KEYS, target_key


def per_sample(dataset: Any, name: str) -> Any:
    """The attribute `name` of `dataset` if it has an entry for each sample, else None."""
    value = getattr(dataset, name, None)
    return value if is_per_sample(value, dataset) else None


def subset(dataset: Any, indices: np.ndarray) -> Any:
    """A view of the samples at `indices`, which also has the dataset's attributes."""
    return _Part(dataset, indices)


def _is_list(value: Any, kinds: Any = Sequence) -> bool:
    return isinstance(value, kinds) and not isinstance(value, str | bytes)


def is_per_sample(value: Any, dataset: Any, kinds: Any = Sequence) -> bool:
    """Whether `value` is an array, or a sequence of `kinds`, with an entry for each sample."""
    has_rows = _is_list(value, kinds) or getattr(value, "ndim", 0) > 0
    return has_rows and len(value) == len(dataset)


class _View(Dataset[Any]):
    """A wrapper that forwards the attributes of `dataset`, such as its `collate` and `classes`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dataset", "read_item"):
            raise AttributeError(name)
        return self._translate(name, getattr(self.dataset, name))

    def _translate(self, name: str, value: Any) -> Any:
        raise NotImplementedError


class _Part(_View):
    """The samples at `indices`.

    Attributes with an entry for each sample are reduced to these samples too. Methods whose first
    parameter is `index` or `idx` take an index into this part.
    """

    def __init__(self, dataset: Any, indices: np.ndarray) -> None:
        super().__init__(dataset)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]

    def _translate(self, name: str, value: Any) -> Any:
        if inspect.ismethod(value) and {"index", "idx"} & {
            *list(inspect.signature(value).parameters)[:1]
        }:
            return lambda index, *args, **kwargs: value(int(self.indices[index]), *args, **kwargs)
        is_shared = name in ("classes", "image_size", "mean", "std")
        if is_shared or not is_per_sample(value, self.dataset):
            return value
        own = [value[i] for i in self.indices] if _is_list(value) else value[self.indices]
        setattr(self, name, own)
        return own


class _Renumbered(_View):
    """The same items with class i renumbered to `numbers[i]`. Other labels, such as -100, stay."""

    def __init__(self, dataset: Any, classes: Sequence[str], numbers: Sequence[int]) -> None:
        super().__init__(dataset)
        self.classes, self.num_classes = list(classes), len(classes)
        self.numbers = torch.tensor(numbers)

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        item = self.dataset[index]
        if isinstance(item, Mapping) and (key := target_key(item)):
            return {**item, key: self._renumber(item[key])}
        if isinstance(item, list | tuple) and len(item) > 1:
            return item[0], self._renumber(item[1]), *item[2:]
        return self._renumber(None)

    def _renumber(self, labels: Any) -> Any:
        known = isinstance(labels, int | np.integer | np.ndarray | torch.Tensor | list)
        if not known or (old := torch.as_tensor(labels)).is_floating_point():
            raise UserError(
                "A dataset lists its classes in another order than the training data, and its "
                "targets are not class numbers that could be changed. Give both the same `classes`."
            )
        is_class = (old >= 0) & (old < len(self.numbers))
        new = torch.where(is_class, self.numbers[old.long() * is_class], old)
        return new if isinstance(labels, torch.Tensor | np.ndarray) else new.tolist()

    def _translate(self, name: str, value: Any) -> Any:
        return self._renumber(value) if name in TARGET_KEYS and value is not None else value


class _Collated(_View):
    def __init__(self, dataset: Any, collate: Any) -> None:
        super().__init__(dataset)
        self.collate = collate

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def _translate(self, name: str, value: Any) -> Any:
        return value


def with_collate(dataset: Any, collate: Any) -> Any:
    """A view or copy of `dataset` whose `collate` attribute is the given function."""
    if not isinstance(dataset, IterableDataset):
        return _Collated(dataset, collate)
    stream: Any = copy.copy(dataset)
    stream.collate = collate
    return stream


def class_names(dataset: Any) -> list[str]:
    classes = getattr(dataset, "classes", None)
    return [] if classes is None else [str(name) for name in classes]


def renumbered(dataset: Any, classes: Sequence[str], key: str) -> Any:
    """`dataset` with its labels renumbered to index `classes`, matching classes by name.

    `key` is the dataset's place in the config, for error messages.
    """
    own = class_names(dataset)
    if not classes or own == list(classes[: len(own)]):
        return dataset
    if unknown := [name for name in own if name not in classes]:
        raise UserError(
            f"{key} has classes that the training data lacks, such as {unknown[0]!r}. Rename or "
            f"remove them. {did_you_mean(unknown[0], classes)}"
        )
    if isinstance(dataset, IterableDataset):
        raise UserError(f"{key} is a stream, so it must list all training classes, in their order.")
    return _Renumbered(dataset, classes, [classes.index(name) for name in own])


def concatenated(parts: Sequence[Any]) -> Any:
    """Join datasets into one. Its classes are the union of theirs, matched by name."""
    classes = list(dict.fromkeys(name for part in parts for name in class_names(part)))
    joined: Any = ConcatDataset([renumbered(part, classes, "DATASETS.TRAIN") for part in parts])
    if classes:
        joined.classes = classes
    return joined
