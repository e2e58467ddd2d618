"""Folders of images and their masks."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from toolkit.data import (
    DATASET_REGISTRY,
    ImageFile,
    find_folder,
    find_images,
    pair_by_stem,
    read_mask,
)
from toolkit.utils import UserError, digest
from toolkit.utils.tables import read_table

from .evaluators import IGNORE

_LARGEST_INPUT_SIZE = 8192


@DATASET_REGISTRY.register("mask_folders")
class MaskFolders(Dataset):
    """Reads images from `root/images`, each with a mask of the same name in `root/masks`.

    If `root` has no `images`, it is read as an export of Roboflow, in which the mask of `a.jpg` is
    `a_mask.png` beside it.

    A mask is a grey or palette image, or a `.npy` array (H, W), of its image's size. Every pair is
    read once when the dataset is built, so that a bad file cannot end a run halfway.

    An item is the image and a uint8 array (H, W) of class indices, with 255 for ignored pixels. The
    image is an `ImageFile`. A JPEG is a PIL image instead, so that it is decoded at its full size.

    Args:
        root: the dataset's folder.
        classes: the names of 2 to 255 classes. By default they and `values` are read from
            `root/_classes.csv`, which has the columns `Pixel Value` and `Class`.
        values: the number that stands for each class in the mask files. By default these are 0, 1,
            2 and so on.
        ignore: the number that marks unlabelled pixels in the mask files. It has no effect if it is
            also among `values`.
        group: a regular expression that is searched for in each image's path below `images`. Images
            with the same match, such as the tiles of one slide, are never separated by
            `DATASETS.VAL_FRACTION` or `DATASETS.FOLDS`. If the expression has a capturing group,
            only the captured text is compared.

    Raises:
        ValueError: if `classes`, `values` or `group` is invalid.
        UserError: if a file is missing or unreadable; if a mask is in colour, has the wrong size or
            holds an unknown value; if the masks show fewer than two classes; or if a name does not
            match `group`.
    """

    def __init__(
        self,
        root: Path,
        classes: Sequence[str] = (),
        values: Sequence[int] = (),
        ignore: int = IGNORE,
        group: str = "",
    ) -> None:
        root = find_folder(root.parent, root.name)
        if not classes:
            classes, values = _listed_classes(find_folder(root, "_classes.csv"))
        self.classes = list(classes)
        values = values or range(len(classes))
        if not 2 <= len(set(classes)) == len(classes) == len(set(values)) == len(values) <= IGNORE:
            raise ValueError(f"give 2 to {IGNORE} distinct classes, and a distinct value for each")
        self.labels_by_value = {ignore: IGNORE} | {value: i for i, value in enumerate(values)}
        images = find_folder(root, "images")
        masks = find_folder(root, "masks")
        ending = ""
        if not images.is_dir():
            images = masks = root
            ending = "_mask"
        pairs = pair_by_stem(
            find_images(images), images, find_images(masks), masks, ending=ending, required="mask"
        )
        self.paths = list(pairs)
        self._masks = list(pairs.values())
        if group:
            self.groups = [_group_of(path, images, group) for path in self.paths]
        seen = set()
        sizes = set()
        self.fingerprint = ""
        for index in range(len(self)):
            labels = self[index][1]
            seen.update(torch.from_numpy(labels).flatten().bincount().nonzero()[:, 0].tolist())
            sizes.add(labels.shape)
            self.fingerprint = digest(self.fingerprint, labels)
        if len(sizes) == 1 and max(labels.shape) <= _LARGEST_INPUT_SIZE:
            self.preprocessing = {"image_size": labels.shape}
        if len(seen - {IGNORE}) < 2:
            raise UserError(
                f"The masks in {root} show fewer than two classes, as {ignore} means unlabelled. "
                "For black and white masks, give mask_folders `values: [0, 255]`."
            )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image | ImageFile, np.ndarray]:
        """Return the image and its labels (H, W)."""
        path = self._masks[index]
        image = ImageFile(self.paths[index])
        mask = read_mask(path)
        if mask.shape != image.size:
            raise UserError(
                f"{path} is of size {mask.shape[::-1]}, but its image {image.size[::-1]}."
            )
        values, labels = np.array(sorted(self.labels_by_value.items())).T
        places = np.searchsorted(values[:-1], mask)
        strange = mask[values[places] != mask]
        if len(strange):
            raise UserError(
                f"{path} holds the value {strange[0]}, which is no class. Check "
                "the `classes`, `values` and `ignore` of mask_folders, and save masks unblended, "
                "as PNG."
            )
        return image.to_pil() if image.is_jpeg else image, labels.astype(np.uint8)[places]


def _group_of(path: str, folder: Path, pattern: str) -> str:
    name = Path(os.path.relpath(path, folder))
    try:
        match = re.search(pattern, name.as_posix())
    except re.error as error:
        raise ValueError(f"group is not a regular expression: {error}") from None
    if match is None:
        raise UserError(f"The name {name} does not match `group` of mask_folders, {pattern}.")
    return match[match.lastindex or 0]


def _listed_classes(path: Path) -> tuple[list[str], list[int]]:
    if not path.is_file():
        raise ValueError(f"give it `classes`, list them in {path}, or name one split's folder")
    table = read_table(path)
    value, name = table.pick(["Pixel Value", "Class"], [], "mask_folders")
    rows = [row for _, row in table.rows()]
    return [row[name] for row in rows], [int(row[value]) for row in rows]
