"""The two kinds of image dataset that the loaders have a fast path for."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data.index import MapDataset, PackedStrings, locate
from toolkit.data.subsets import Joined, Renumbered, Selected
from toolkit.utils import Settings, StrPath, UserError

from ..decoding import ImageFile, ImageLike, read_image

#: The label of an unlabelled image. A dataset of such images has no `classes`.
UNLABELLED = -1


class ResidentImages(Dataset):
    """A dataset of images of one size, held in memory as one tensor.

    The image loaders keep such a dataset on the device if there is room, and augment whole batches
    there. A subclass that overrides `__getitem__` is read one item at a time instead. An item is a
    pair of an image (C, H, W) and its target.

    Args:
        images: a tensor (N, C, H, W) of uint8, or of float32 on the scale of 0 to 1.
        targets: class indices (N,), masks of class indices (N, H, W), or numbers (N, K).
        classes: the names of the classes.
        mean: the mean of each channel, on the scale of 0 to 1. It is measured if not given.
        std: the standard deviation of each channel, on that scale. It is measured if not given.

    Raises:
        ValueError: if `images` has another type or number of axes, or the shape of `targets` does
            not match it.
    """

    def __init__(
        self,
        images: Tensor,
        targets: Tensor,
        classes: Sequence[str],
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        are_images = images.ndim == 4 and images.dtype in (torch.uint8, torch.float32)
        are_targets = targets.ndim <= 2 or targets.shape[1:] == images.shape[2:]
        if not (are_images and are_targets and targets.shape[:1] == images.shape[:1]):
            raise ValueError(
                "images must be (N, C, H, W) uint8 or float32, with targets (N,), (N, K) or "
                f"(N, H, W); got {tuple(images.shape)} {images.dtype} with {tuple(targets.shape)}"
            )
        self.images = images
        self.targets = targets
        self.classes = list(classes)
        self.mean = mean
        self.std = std

    @property
    def labels(self) -> np.ndarray | None:
        """The class indices as an array (N,), or None if the targets are masks or vectors."""
        return self.targets.long().cpu().numpy() if self.targets.ndim == 1 else None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        target = self.targets[index]
        return self.images[index].clone(), target.clone() if target.ndim else target.item()

    column_reader = __getitem__


class ImageFiles(Dataset):
    """A dataset of image files, which are read when they are needed.

    An item is a pair of a PIL image and its label. The image loaders skip the PIL image and decode
    the files directly, unless a subclass overrides `__getitem__`.

    Args:
        paths: the N files.
        labels: for each file, an index into `classes`. Leave out both `labels` and `classes` for
            unlabelled images, whose label is then -1.
        classes: the names of the classes.
        weights: for each file, how often the `weighted` sampler draws it relative to the others.
        groups: for each file, its group, such as a patient. When validation data is held out, all
            images of a group stay on the same side of the split.

    Attributes:
        preprocessing: values for fields of `ImageSpec`, by name, that are used instead of measured
            ones. A well-known dataset sets its usual values here.
        examples: one path for each combination of bands and depth that `build_dataset` found
            among the files that it checked.

    Raises:
        ValueError: if the numbers of paths and labels differ.
    """

    examples: Sequence[str] = ()

    def __init__(
        self,
        paths: Iterable[StrPath],
        labels: Sequence[int] | np.ndarray | None = None,
        classes: Sequence[str] = (),
        weights: Sequence[float] | np.ndarray | None = None,
        groups: Sequence[Any] | np.ndarray | None = None,
    ) -> None:
        self.groups = None if groups is None else np.asarray(groups)
        self.paths = paths if isinstance(paths, PackedStrings) else PackedStrings(paths)
        if labels is None:
            labels = np.full(len(self.paths), UNLABELLED)
        if len(labels) != len(self.paths):
            raise ValueError(f"there are {len(self.paths)} paths but {len(labels)} labels")
        self.labels = np.asarray(labels, np.int64)
        self.classes = list(classes)
        self.weights = None if weights is None else np.asarray(weights, float)
        self.preprocessing: Settings = {}

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, Any]:
        return read_image(self.paths[index]), self.target(index)

    column_reader = __getitem__

    def target(self, index: int) -> Any:
        """Return an item's target without reading its file. A subclass may override this.

        Args:
            index: the item's index.

        Returns:
            The item's label, as an int.
        """
        return int(self.labels[index])


_Plain = TypeVar("_Plain", bound=Dataset)


def is_plain(dataset: object, kind: type[_Plain]) -> TypeGuard[_Plain]:
    """Whether `dataset` is a `kind` that keeps `__getitem__`, so that a fast path may bypass it."""
    return isinstance(dataset, kind) and type(dataset).__getitem__ is kind.__getitem__


def read_item(dataset: MapDataset, index: int) -> tuple[ImageLike, Any]:
    """Return an item's image and target. A file stays undecoded until the size needed is known."""
    if is_plain(dataset, ImageFiles):
        return ImageFile(dataset.paths[index]), dataset.target(index)
    if isinstance(dataset, Joined):
        part, row = locate(dataset, index)
        return read_item(dataset.datasets[part], row)  # type: ignore[arg-type]
    if isinstance(dataset, Selected):
        image, target = read_item(dataset.dataset, dataset.indices[index])
        return image, dataset.renumber(target) if isinstance(dataset, Renumbered) else target
    return split_item(dataset[index])


def split_item(item: Any) -> tuple[ImageLike, Any]:
    """Split a dataset's item into an image and a target. An image alone gets `UNLABELLED`."""
    if not isinstance(item, tuple | list | Mapping):
        return item, UNLABELLED
    if isinstance(item, Mapping) or len(item) != 2:
        raise UserError(
            "The items of an image dataset must be (image, label) or (image, mask), not a "
            f"{type(item).__name__} of {len(item)}. For other items, use TASK.NAME supervised."
        )
    return tuple(item)
