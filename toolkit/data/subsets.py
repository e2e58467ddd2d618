"""Datasets made from others. `select`, `join` and `align` carry every column and fact along."""

import copy
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from toolkit.utils import TARGET_KEYS, UserError, did_you_mean, target_key

from .index import DatasetLike, MapDataset, class_names, index_of, is_map_dataset


def is_columnar(dataset: DatasetLike) -> bool:
    """Whether a dataset's items come from nothing but its stored columns and facts.

    A class says so by naming its `__getitem__` as `column_reader` too, so a subclass that overrides
    the method is not columnar. A part of such a dataset is a copy of it with shorter columns, which
    keeps the loaders' fast paths.
    """
    return type(dataset).__getitem__ is getattr(type(dataset), "column_reader", None)


class _Forwarding:
    """Gives a view the attributes of the datasets inside it, adapted to the view's samples."""

    def __getattr__(self, name: str) -> Any:
        own = vars(self)
        inner = own.get("datasets", [own.get("dataset")])
        if name.startswith("_") or not any(hasattr(part, name) for part in inner):
            raise AttributeError(name)
        value = index_of(self).inherited(name)
        if value is None and not all(hasattr(part, name) for part in inner):
            raise AttributeError(name)
        if not callable(value):  # A function may not survive being pickled for a worker.
            own[name] = value
        return value


class Selected(_Forwarding, Subset):
    """Some samples of a dataset."""

    # torch asks for its own `Dataset` here, which may lack a length and which a list is not.
    dataset: Any


class Joined(_Forwarding, ConcatDataset):
    """The samples of several datasets that number their classes alike."""


class Renumbered(Selected):
    """The same items with class i renumbered to `numbers[i]`. Other labels, such as -100, stay."""

    def __init__(self, dataset: Any, numbers: Sequence[int], key: str) -> None:
        super().__init__(dataset, range(len(dataset)))
        self.numbers = np.array(numbers)
        self.key = key
        for name in TARGET_KEYS:
            column = index_of(dataset).column(name)
            # A column may also hold the classes' names, which stay as they are.
            if column is not None and np.asarray(next(iter(column))).dtype.kind in "iu":
                is_ragged = isinstance(column, list) and np.ndim(column[0])
                own = list(map(self.renumber, column)) if is_ragged else self.renumber(column)
                setattr(self, name, own)

    def __getitem__(self, index: int) -> Any:
        item = self.dataset[index]
        if isinstance(item, list | tuple) and len(item) > 1:
            return item[0], self.renumber(item[1]), *item[2:]
        return self.renumber(item if isinstance(item, Mapping) else None)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]

    def renumber(self, target: object) -> Any:
        """Renumber a label, an array of labels such as a mask, or the labels in a dict."""
        if isinstance(target, Mapping):
            name = target_key(target)
            return {**target, name: self.renumber(target.get(name))}
        old = np.asarray(target)
        if old.size and old.dtype.kind not in "iu":
            raise UserError(
                f"{self.key} lists its classes in another order than the model, and its targets "
                "are not class numbers that could be changed. Give all data the same `classes`."
            )
        old = old.astype(np.int64)
        is_class = (old >= 0) & (old < len(self.numbers))
        new = np.where(is_class, self.numbers[old * is_class], old)
        if isinstance(target, torch.Tensor):
            return torch.from_numpy(new)
        return new.tolist() if isinstance(target, int | np.integer | list) else new


def select(dataset: MapDataset, rows: Sequence[int] | np.ndarray) -> MapDataset:
    """Take some samples of a dataset.

    Args:
        dataset: a dataset of known length.
        rows: the indices of the samples to keep, in their new order.

    Returns:
        A dataset with the attributes of `dataset`. Those that have an entry for each sample keep
        only these samples, and a method whose first parameter is `index` takes the new indices. An
        `ImageFiles` or a `ResidentImages` keeps its class.
    """
    # This kind of array yields plain ints, which is what a dataset expects as an index.
    indices = array("q", np.asarray(rows, np.int64).tobytes())
    return merged(Selected(dataset, indices), [dataset])  # type: ignore[arg-type]


def join(parts: Sequence[DatasetLike], key: str = "DATASETS.TRAIN") -> DatasetLike:
    """Join datasets into one, whose classes are the union of theirs, matched by name.

    Args:
        parts: the datasets.
        key: what to call them in error messages.

    Returns:
        The only part, or a `ConcatDataset` that has the columns which all parts have, and the other
        attributes of the first. A sample of a part without `groups` is a group of its own.

    Raises:
        UserError: if one of several parts is a stream.
    """
    if len(parts) == 1:
        return parts[0]
    classes: list[str] = []
    for index in map(index_of, parts):
        if index.size is None:
            raise UserError(f"A stream must be alone in {key}. Mix streams in your own dataset.")
        classes = _with_new(classes, index.classes)
    return Joined([align(part, classes, key) for part in parts])  # type: ignore[misc]


def align(
    dataset: DatasetLike, classes: Sequence[str], key: str, keep_unknown: bool = False
) -> DatasetLike:
    """Renumber a dataset's labels so that they index `classes`, matching classes by name.

    Args:
        dataset: any dataset. If it lists no classes, or `classes` is empty, it is not changed.
        classes: the names of the classes, in the model's order.
        key: what to call the dataset in error messages.
        keep_unknown: number the dataset's other classes after these, instead of refusing them.

    Returns:
        A dataset of the same samples. The labels in its items and in its columns are renumbered.

    Raises:
        UserError: if the dataset has an unknown class, or is a stream in another order.
    """
    index = index_of(dataset)
    known = class_names(classes)
    own = index.classes
    if not own or not known or own == known:
        return dataset
    classes = _with_new(known, own)
    if not keep_unknown:
        refuse_unknown(classes[len(known) :], own, known, key)
    is_in_order = own == classes[: len(own)]
    if not is_map_dataset(dataset):
        if not is_in_order:
            raise UserError(
                f"{key} is a stream, so it must list all training classes, in their order."
            )
        return dataset
    numbers = {name: number for number, name in enumerate(classes)}
    view: Any = Selected(dataset, range(len(dataset)))  # type: ignore[arg-type]
    if not is_in_order:
        view = Renumbered(dataset, [numbers[name] for name in own], key)
    view.classes = classes
    view.num_classes = len(classes)
    return merged(view, [dataset])


def _with_new(known: list[str], names: list[str]) -> list[str]:
    """A dataset may give two classes one name, as ImageNet does, so `known` is kept as it is."""
    seen = set(known)
    return known + [name for name in names if name not in seen]


def refuse_unknown(unknown: list[str], own: list[str], known: Sequence[str], key: str) -> None:
    """Raise a UserError if any of a dataset's `own` classes are `unknown` to the training data."""
    if not unknown:
        return
    shown = ", ".join(map(repr, unknown[:10])) + (", ..." if len(unknown) > 10 else "")
    cure = f"Rename or remove them. {did_you_mean(unknown[0], known)}"
    if 2 * len(unknown) > len(own) and key.startswith("DATASETS."):
        cure = (
            "The two have little in common. If it belongs to other data, such as the recipe's, "
            f"set {key.partition(':')[0]} to your own, or to []."
        )
    raise UserError(f"{key} has classes that the training data lacks: {shown}. {cure}")


def merged(view: object, parts: Sequence[Any]) -> Any:
    """Return a view of `parts` as a dataset of their own class if it can be one, or else `view`."""

    def layout(part: Any) -> object:
        tensors = filter(torch.is_tensor, vars(part).values())
        return type(part).__getitem__, [(each.shape[1:], each.dtype) for each in tensors]

    first = parts[0]
    index = index_of(view)
    if not is_columnar(first) or any(layout(part) != layout(first) for part in parts):
        return view
    if len(parts) > 1 and any(index_of(part).fact("is_sequence") for part in parts):
        return view  # A split must find where each sequence ends.
    flat = copy.copy(first)
    for name in [*vars(first), "groups"]:
        vars(flat)[name] = index.fact(name)
    return flat
