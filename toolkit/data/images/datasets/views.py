"""Datasets made from others: joined, renumbered or split."""

import bisect
import copy
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from toolkit.data.images.decoding import ImageFile
from toolkit.data.splits import groups_of
from toolkit.data.subsets import per_sample
from toolkit.utils import UserError, did_you_mean, seeding

from .base import ImageFiles, PathList, ResidentImages, is_plain, read_item
from .folder import class_name


def classes_of(dataset: Any) -> list[str]:
    """The dataset's class names as text; empty if it has none."""
    classes = getattr(dataset, "classes", None)
    return [] if classes is None else [class_name(str(name)) for name in classes]


def labels_of(dataset: Any) -> np.ndarray:
    """Every item's label. If the dataset has no `labels` or `targets`, all its items are read."""
    for name in "labels", "targets":
        if getattr(dataset, name, None) is not None:
            return np.asarray(getattr(dataset, name), dtype=np.int64)
    with seeding.isolated_rng(0):
        return np.array([int(read_item(dataset, index)[1]) for index in range(len(dataset))])


class _View(Dataset):
    """Base of datasets that wrap others. It copies the first one's preprocessing attributes."""

    def __init__(self, first: Any, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        for name in "mean", "std", "preprocessing", "target_names":
            if hasattr(first, name):
                setattr(self, name, getattr(first, name))


class _Subset(_View):
    def __init__(self, dataset: Any, indices: np.ndarray) -> None:
        super().__init__(dataset, classes_of(dataset))
        self.dataset, self.indices = dataset, indices
        weights = getattr(dataset, "weights", None)
        self.weights = None if weights is None else np.asarray(weights)[indices]
        groups, paths = per_sample(dataset, "groups"), per_sample(dataset, "paths")
        self.groups = None if groups is None else np.asarray(groups)[indices]
        self.paths = None if paths is None else PathList(paths[index] for index in indices)

    @property
    def labels(self) -> np.ndarray:
        return labels_of(self.dataset)[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]

    def read_item(self, index: int) -> tuple[Any, Any]:
        return read_item(self.dataset, int(self.indices[index]))


class _Joined(_View):
    def __init__(self, parts: Sequence[Any], classes: Sequence[str]) -> None:
        super().__init__(parts[0], classes)
        self.parts, self.weights = parts, _joined_weights(parts)
        self.groups = groups_of(parts)
        self.numberings = [_numbering(part, classes) for part in parts]
        self.starts = [0, *itertools.accumulate(len(part) for part in parts)]

    @property
    def labels(self) -> np.ndarray:
        pairs = zip(self.parts, self.numberings, strict=True)
        return np.concatenate([_renumber(labels_of(part), numbers) for part, numbers in pairs])

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, target = self.read_item(index)
        return image.to_pil() if isinstance(image, ImageFile) else image, target

    def read_item(self, index: int) -> tuple[Any, Any]:
        index = range(len(self))[index]
        part = bisect.bisect_right(self.starts, index) - 1
        image, target = read_item(self.parts[part], index - self.starts[part])
        numbers = self.numberings[part]
        return image, target if numbers is None else int(numbers[int(target)])


def _numbering(dataset: Any, classes: Sequence[str]) -> np.ndarray | None:
    """For each class of `dataset`, its index in `classes`; None if no label changes."""
    own, index = classes_of(dataset), {name: number for number, name in enumerate(classes)}
    return None if own == list(classes[: len(own)]) else np.array([index[name] for name in own])


def _renumber(labels: np.ndarray, numbers: np.ndarray | None) -> np.ndarray:
    return labels if numbers is None else numbers[labels]


def _joined_weights(parts: Sequence[Any]) -> np.ndarray | None:
    weights: list[Any] = [getattr(part, "weights", None) for part in parts]
    return None if any(each is None for each in weights) else np.concatenate(weights)


def join(datasets: Sequence[Any], classes: Sequence[str] | None = None) -> Any:
    """Join datasets into one whose labels index `classes`, by default the union of theirs."""
    first, names = datasets[0], [classes_of(dataset) for dataset in datasets]
    if any(names) and not all(names):
        raise UserError("DATASETS.TRAIN mixes labelled and unlabelled datasets. List one kind.")
    if classes is None:
        same = all(each == names[0] for each in names)
        classes = names[0] if same else list(dict.fromkeys(itertools.chain(*names)))
    if len(datasets) == 1 and names[0] == list(classes):
        return first
    view = _Joined(datasets, classes)
    # If all parts are of one kind, the result is of that kind too, which keeps the loaders' fast
    # paths and the file names.
    joined = copy.copy(first)
    if all(is_plain(dataset, ImageFiles) for dataset in datasets):
        joined.paths = PathList(itertools.chain(*(dataset.paths for dataset in datasets)))
        joined.labels, joined.weights, joined.groups = view.labels, view.weights, view.groups
        joined.examples = [path for dataset in datasets for path in dataset.examples]
    elif all(_is_like_resident(dataset, first) for dataset in datasets):
        joined.images = torch.cat([dataset.images for dataset in datasets])
        joined.targets = torch.from_numpy(view.labels)
    else:
        return view
    joined.classes = list(classes)
    return joined


def _is_like_resident(dataset: Any, first: Any) -> bool:
    resident = is_plain(dataset, ResidentImages) and dataset.targets.ndim == 1
    return resident and dataset.images.shape[1:] == first.images.shape[1:]


def match_classes(dataset: Any, classes: Sequence[str], name: str) -> Any:
    """Renumber an evaluation dataset's labels to index the training classes, matching by name.

    Args:
        dataset: an image dataset. One without a `classes` attribute is returned unchanged.
        classes: the names of the training classes, in the model's order.
        name: what to call the dataset in error messages.

    Returns:
        A dataset of the same images whose labels index `classes`.

    Raises:
        UserError: if the dataset is unlabelled, has a class that `classes` lacks, or is a stream
            whose classes are not exactly `classes`.
    """
    own = classes_of(dataset)
    if not own:
        if hasattr(dataset, "classes"):
            raise UserError(
                f"{name} has no labels to score. Put its images in one subfolder per class; "
                "`toolkit predict` classifies unlabelled images."
            )
        return dataset
    unknown = sorted(set(own) - set(classes))
    if unknown:
        shown = ", ".join(map(repr, unknown[:10])) + (", ..." if len(unknown) > 10 else "")
        raise UserError(
            f"{name} has classes that the training data lacks: {shown}. Rename or remove them. "
            + did_you_mean(unknown[0], classes)
        )
    if isinstance(dataset, IterableDataset) and own != list(classes):
        raise UserError(
            f"{name} is a stream, so it must list all training classes, in their order."
        )
    return join([dataset], classes)


def select(dataset: Any, indices: np.ndarray) -> Any:
    """The items at `indices`, as a dataset of the same kind where possible."""
    if is_plain(dataset, ImageFiles) or is_plain(dataset, ResidentImages):
        return dataset.select(indices)
    return _Subset(dataset, indices)
