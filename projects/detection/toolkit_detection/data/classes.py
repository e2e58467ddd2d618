"""Matching the classes of datasets by name."""

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from toolkit.utils import UserError, did_you_mean

from .packing import PackedTexts

ITEMS = "Its items must be (image, {'boxes': ..., 'labels': ...}), as those of coco_json are."


def class_names(dataset: Any, key: str) -> list[str]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "classes"):
        raise UserError(f"{key} must be a dataset of known length that lists `classes`. {ITEMS}")
    return [str(name) for name in dataset.classes]


def label_map(dataset: Any, classes: Sequence[str], key: str) -> Tensor:
    """For each of the dataset's labels, the index of the class of the same name in `classes`.

    A class that the dataset lists but has no box of may be missing from `classes`, and maps to -1.
    Any other missing class raises `UserError`.
    """
    places = {name: place for place, name in enumerate(classes)}
    own, counts = class_names(dataset, key), getattr(dataset, "box_counts", {})
    if unknown := [name for name in own if name not in places and counts.get(name, 1)]:
        raise UserError(
            f"{key} has classes that the training data lacks, such as {unknown[0]!r}. Rename or "
            f"remove them. {did_you_mean(unknown[0], classes)}".rstrip()
        )
    return torch.tensor([places.get(name, -1) for name in own], dtype=torch.int64)


def category_ids(dataset: Any, classes: Sequence[str]) -> list[int | None]:
    """The dataset's id for each of `classes`, or None where it has no such category.

    A dataset without ids of its own gets 1, 2, 3, ... in the order of `classes`.
    """
    own = getattr(dataset, "category_ids", None)
    return [own.get(name) if own else number for number, name in enumerate(classes, 1)]


class Joined(Dataset[tuple[Any, dict[str, Any]]]):
    """Several datasets concatenated, with the union of their classes, matched by name."""

    def __init__(self, parts: Sequence[Any], key: str) -> None:
        self._parts = list(parts)
        self.classes = list(dict.fromkeys(n for part in parts for n in class_names(part, key)))
        self._labels = [label_map(part, self.classes, key) for part in parts]
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))
        self.category_ids = _shared_ids([getattr(part, "category_ids", {}) for part in parts])
        if all(hasattr(part, "box_counts") for part in parts):
            self.box_counts = dict.fromkeys(self.classes, 0)
            self.box_counts |= sum((Counter(part.box_counts) for part in parts), Counter[str]())
        if all(hasattr(part, "paths") and hasattr(part, "fingerprint") for part in parts):
            self.paths = PackedTexts(path for part in parts for path in part.paths)
            self.fingerprint = " ".join(part.fingerprint for part in parts)
        for name in "aspect_ratios", "shorter_sides":
            if all(hasattr(part, name) for part in parts):
                setattr(self, name, torch.cat([torch.as_tensor(getattr(p, name)) for p in parts]))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        index = range(len(self))[index]
        part = bisect.bisect_right(self._starts, index) - 1
        image, target = self._parts[part][index - self._starts[part]]
        labels = self._labels[part][torch.as_tensor(target["labels"], dtype=torch.int64)]
        return image, {**target, "labels": labels}


def _shared_ids(tables: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """Merge the datasets' category ids. The result is empty if one has none or they conflict."""
    pairs = {pair for table in tables for pair in table.items()}
    names, ids = {name for name, _ in pairs}, {number for _, number in pairs}
    return dict(sorted(pairs)) if all(tables) and len(pairs) == len(names) == len(ids) else {}
