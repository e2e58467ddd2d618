"""Views of any dataset: a part of it, or the same items with their classes renumbered."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from toolkit.utils import UserError, did_you_mean, seeding
from toolkit.utils.tree import TARGET_KEYS, target_key


def stratified_split(
    labels: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted indices to train on and to hold out. Each class gives up `fraction` of its items.

    Counts are rounded to the nearest, and every class keeps at least one item for training.
    """
    shuffled = torch.randperm(len(labels), generator=seeding.generator(seed, "split")).numpy()
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    for members in np.split(by_class, np.cumsum(np.unique(labels, return_counts=True)[1])[:-1]):
        held[members[: min(int(len(members) * fraction + 0.5), len(members) - 1)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def hold_out(dataset: Any, fraction: float, seed: int) -> tuple[Any, Any]:
    """Any dataset of known length as a part to train on, and a part of this share to validate on.

    If it lists a class for each sample, as `labels` or `targets`, each class gives its share.
    """
    if isinstance(dataset, ConcatDataset):
        kept, held = zip(
            *(hold_out(part, fraction, seed) for part in dataset.datasets), strict=True
        )
        return ConcatDataset(kept), ConcatDataset(held)
    kept_rows, held_rows = stratified_split(_classes_or_zeros(dataset), fraction, seed)
    if not len(held_rows):
        raise UserError(f"DATASETS.VAL_FRACTION {fraction} holds out no sample. Raise it.")
    return _Part(dataset, kept_rows), _Part(dataset, held_rows)


def _classes_or_zeros(dataset: Any) -> np.ndarray:
    for name in "labels", "targets":
        listed: Any = getattr(dataset, name, None)
        if _is_per_sample(listed, dataset) and np.ndim(listed[0]) == 0:
            labels = np.asarray(listed)
            # Counts and years are integers too, but have too many values to be classes.
            if labels.dtype.kind in "iuU" and 4 * len(np.unique(labels)) <= len(labels):
                return labels
    return np.zeros(len(dataset), dtype=np.int64)


def _is_per_sample(value: Any, dataset: Any) -> bool:
    has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return has_rows and len(value) == len(dataset)


class _View(Dataset[Any]):
    """Has the attributes of `dataset`, such as its `collate` and `classes`."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dataset", "read_item"):
            raise AttributeError(name)
        return self._translate(name, getattr(self.dataset, name))

    def _translate(self, name: str, value: Any) -> Any:
        raise NotImplementedError


class _Part(_View):
    """The samples at `indices`. Whatever the dataset lists or gives by sample is cut down too."""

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
        if name in ("classes", "image_size", "mean", "std") or not _is_per_sample(
            value, self.dataset
        ):
            return value
        own = (
            [value[i] for i in self.indices]
            if isinstance(value, list | tuple)
            else value[self.indices]
        )
        setattr(self, name, own)
        return own


class _Renumbered(_View):
    """`numbers` has the new number of each class. Any other label, such as -100, stays as it is."""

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
    """`dataset`, whose batches this function makes."""
    if not isinstance(dataset, IterableDataset):
        return _Collated(dataset, collate)
    stream: Any = copy.copy(dataset)
    stream.collate = collate
    return stream


def class_names(dataset: Any) -> list[str]:
    classes = getattr(dataset, "classes", None)
    return [] if classes is None else [str(name) for name in classes]


def renumbered(dataset: Any, classes: Sequence[str], key: str) -> Any:
    """`dataset` with its labels numbered as in `classes`, by name. `key` names it in a refusal."""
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
    """Several datasets as one, whose classes are all of theirs, matched by name."""
    classes = list(dict.fromkeys(name for part in parts for name in class_names(part)))
    joined: Any = ConcatDataset([renumbered(part, classes, "DATASETS.TRAIN") for part in parts])
    if classes:
        joined.classes = classes
    return joined
