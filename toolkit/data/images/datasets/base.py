"""The two kinds of image dataset that the loaders have a fast path for."""

import copy
import os
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data.images.decoding import ImageFile, read_image
from toolkit.utils import UserError

#: The label of an image that has none. Such a dataset has no `classes`.
UNLABELLED = -1


class ResidentImages(Dataset):
    """Images of one size, held as one tensor. Using this class opts in to staying on the device.

    Args:
        images: (N, C, H, W) uint8, or float32 on the scale of 0 to 1.
        targets: (N,) class indices, (N, H, W) masks of them, or (N, K) numbers.
        classes: the names of the classes.
        mean, std: per channel, on the scale of 0 to 1. They are measured if not given.
    """

    def __init__(
        self,
        images: Tensor,
        targets: Tensor,
        classes: Sequence[str],
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        if images.ndim != 4 or images.dtype not in (torch.uint8, torch.float32):
            raise ValueError(
                f"images must be (N, C, H, W) uint8 or float32, "
                f"not {tuple(images.shape)} {images.dtype}"
            )
        is_mask = targets.shape[1:] == images.shape[2:]
        if targets.shape[:1] != images.shape[:1] or not (targets.ndim <= 2 or is_mask):
            raise ValueError(
                f"targets must be (N,), (N, K) or (N, H, W) for images of shape "
                f"{tuple(images.shape)}, not {tuple(targets.shape)}"
            )
        self.images, self.targets, self.classes = images, targets, list(classes)
        self.mean, self.std = mean, std

    @property
    def labels(self) -> np.ndarray | None:
        return self.targets.long().cpu().numpy() if self.targets.ndim == 1 else None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        target = self.targets[index]
        return self.images[index].clone(), target.clone() if target.ndim else target.item()

    def select(self, indices: np.ndarray) -> Self:
        """A dataset of the items at `indices`."""
        subset = copy.copy(self)
        subset.images, subset.targets = self.images[indices], self.targets[indices]
        return subset


class PathList(Sequence[str]):
    """Paths packed into one buffer.

    A list of strings costs 60 more bytes a path, and reference counting makes every forked worker
    copy its pages.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]] = ()) -> None:
        self._bytes, self._offsets = bytearray(), array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str | os.PathLike[str]) -> None:
        self._bytes += os.fsencode(path)
        self._offsets.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> str:  # type: ignore[override]
        index = range(len(self))[index]
        return os.fsdecode(bytes(self._bytes[self._offsets[index] : self._offsets[index + 1]]))

    def __iter__(self) -> Iterator[str]:
        return (self[index] for index in range(len(self)))


class ImageFiles(Dataset):
    """Image files with a label each, read when they are needed. Items are (PIL image, label).

    Args:
        labels: indices into `classes`; leave both out for unlabelled images.
        weights: how often the weighted sampler draws each image.
        groups: images with the same entry, such as one patient's, stay on one side of a split.
    """

    #: Keys of `ImageSpec` that a well-known dataset fixes, rather than having them measured.
    preprocessing: dict[str, Any]
    groups: np.ndarray | None = None
    #: One file for each kind of bands and depth, if all files have been read.
    examples: Sequence[str] = ()

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        labels: Sequence[int] | np.ndarray | None = None,
        classes: Sequence[str] = (),
        weights: Sequence[float] | np.ndarray | None = None,
        groups: Sequence[Any] | np.ndarray | None = None,
    ) -> None:
        self.groups = None if groups is None else np.asarray(groups)
        self.paths = paths if isinstance(paths, PathList) else PathList(paths)
        if labels is None:
            labels = np.full(len(self.paths), UNLABELLED)
        if len(labels) != len(self.paths):
            raise ValueError(f"there are {len(self.paths)} paths but {len(labels)} labels")
        self.labels, self.classes = np.asarray(labels, dtype=np.int64), list(classes)
        self.weights = None if weights is None else np.asarray(weights, dtype=np.float64)
        self.preprocessing = {}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        return read_image(self.paths[index]), self.target(index)

    def target(self, index: int) -> Any:
        return int(self.labels[index])

    def select(self, indices: np.ndarray) -> Self:
        """A dataset of the items at `indices`."""
        subset = copy.copy(self)
        subset.paths = PathList(self.paths[index] for index in indices)
        subset.labels = self.labels[indices]
        subset.weights = None if self.weights is None else self.weights[indices]
        subset.groups = None if self.groups is None else self.groups[indices]
        return subset


def is_plain(dataset: Any, kind: type[Dataset]) -> bool:
    """Whether `dataset` is a `kind` with its items unchanged, so that a fast path may skip them."""
    return isinstance(dataset, kind) and type(dataset).__getitem__ is kind.__getitem__


def read_item(dataset: Any, index: int) -> tuple[Any, Any]:
    """The image and target at `index`. A file's decoding is left for when its size is known."""
    if is_plain(dataset, ImageFiles):
        return ImageFile(dataset.paths[index]), dataset.target(index)
    if hasattr(dataset, "read_item"):  # a view of other datasets
        return dataset.read_item(index)
    return split_item(dataset[index])


def split_item(item: Any) -> tuple[Any, Any]:
    """A dataset's item as an image and a target. An image alone is unlabelled."""
    if not isinstance(item, tuple | list | Mapping):
        return item, UNLABELLED
    if isinstance(item, Mapping) or len(item) != 2:
        raise UserError(
            "The items of an image dataset must be (image, label) or (image, mask), not a "
            f"{type(item).__name__} of {len(item)}. For other items, use TASK.NAME supervised."
        )
    return item[0], item[1]
