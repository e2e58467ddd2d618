"""A folder of images, with a folder of masks beside it."""

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from toolkit.data import DATASET_REGISTRY, ImageFile, find_images
from toolkit.utils import UserError

from .evaluators import IGNORE

_NO_CLASS = -1
_LARGEST_INPUT_SIZE = 8192


@DATASET_REGISTRY.register(name="mask_folders")
class MaskFolders(Dataset):
    """Reads images from `root/images`, each with a mask of the same name in `root/masks`.

    A mask is a grey or palette image, or a `.npy` array (H, W), of its image's size. Every pair is
    read once when the dataset is built, so that a bad file cannot end a run halfway.

    An item is the image and a uint8 array (H, W) of class indices, with 255 for ignored pixels. The
    image is a PIL image, or an `ImageFile` if it is not plain 8-bit grey or RGB.

    Args:
        root: the folder that holds `images` and `masks`.
        classes: the names of 2 to 255 classes.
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
        classes: Sequence[str],
        values: Sequence[int] = (),
        ignore: int = IGNORE,
        group: str = "",
    ) -> None:
        self.classes, values = list(classes), values or range(len(classes))
        if not 2 <= len(set(classes)) == len(classes) == len(set(values)) == len(values) <= IGNORE:
            raise ValueError(f"give 2 to {IGNORE} distinct classes, and a distinct value for each")
        self.labels_by_value = {ignore: IGNORE} | {value: i for i, value in enumerate(values)}
        images, masks = _by_name(root / "images"), _by_name(root / "masks")
        if alone := [path for name, path in images.items() if name not in masks]:
            raise UserError(f"{alone[0]} has no mask of its name in {root / 'masks'}.")
        self.pairs = [(path, masks[name]) for name, path in images.items()]
        self.paths = list(images.values())
        if group:
            self.groups = [_group_of(path, root / "images", group) for path in self.paths]
        seen, sizes, checksum = set(), set(), 0
        for index in range(len(self)):
            labels = self[index][1]
            seen.update(torch.from_numpy(labels).flatten().bincount().nonzero()[:, 0].tolist())
            sizes.add(labels.shape)
            checksum = zlib.crc32(labels.data, checksum)
        self.fingerprint = f"{checksum:08x}"
        if len(sizes) == 1 and max(size := sizes.pop()) <= _LARGEST_INPUT_SIZE:
            self.preprocessing = {"image_size": size}
        if len(seen - {IGNORE}) < 2:
            raise UserError(
                f"The masks in {root} show fewer than two classes, as {ignore} means unlabelled. "
                "For black and white masks, give mask_folders `values: [0, 255]`."
            )

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Any, np.ndarray]:
        """The image and its labels (H, W). A deep or multi-band image is an `ImageFile`."""
        image_path, path = self.pairs[index]
        image, mask = ImageFile(image_path), _read_mask(path)
        if mask.shape != image.size:
            sizes = mask.shape[::-1], image.size[::-1]
            raise UserError(f"{path} is of size {sizes[0]}, but its image {sizes[1]}.")
        # Small unsigned values can index a table directly, which avoids the sort in np.unique.
        if mask.dtype.kind == "u" and mask.itemsize <= 2:
            values, places = np.arange(int(mask.max()) + 1), mask
        else:
            values, places = np.unique(mask, return_inverse=True)
        table = [self.labels_by_value.get(value, _NO_CLASS) for value in values.tolist()]
        labels = np.array(table, np.int16)[places].reshape(mask.shape)
        if labels.min() == _NO_CLASS:
            raise UserError(
                f"{path} holds the value {mask.flat[labels.argmin()]}, which is no class. Check "
                "the `classes`, `values` and `ignore` of mask_folders, and save masks unblended, "
                "as PNG."
            )
        return _photo_or_file(image), labels.astype(np.uint8, order="C")


def _photo_or_file(image: ImageFile) -> Any:
    if image.is_jpeg:
        return image.to_pil()
    stored = image.to_stored()
    values = stored.values
    if values.dtype != np.uint8 or values.shape[2] not in (1, 3) or stored.no_data is not None:
        return image
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)


def _group_of(path: str, folder: Path, pattern: str) -> str:
    name = Path(os.path.relpath(path, folder))
    try:
        match = re.search(pattern, name.as_posix())
    except re.error as error:
        raise ValueError(f"group is not a regular expression: {error}") from None
    if match is None:
        raise UserError(f"The name {name} does not match `group` of mask_folders, {pattern}.")
    return match[match.lastindex or 0]


def _by_name(folder: Path) -> dict[str, str]:
    paths: dict[str, str] = {}
    for path in find_images(folder):
        name = os.path.splitext(os.path.relpath(path, folder))[0].casefold()
        if paths.setdefault(name, path) != path:
            raise UserError(f"{paths[name]} and {path} have one name. Rename or remove one.")
    if not paths:
        raise UserError(f"{folder} has no images.")
    return paths


def _read_mask(path: str) -> np.ndarray:
    """The numbers stored in a mask file. A palette image gives its indices, not its colours."""
    try:
        if path.lower().endswith(".npy"):
            mask, pages = np.array(np.load(path, mmap_mode="r", allow_pickle=False)), 1
        else:
            with Image.open(path, formats=["PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP"]) as file:
                pages = getattr(file, "n_frames", 1)
                mask = np.array(ImageOps.exif_transpose(file))
    except (OSError, EOFError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the mask {path} ({error}). Save it as PNG.") from None
    if pages > 1 or (path.lower().endswith(".npy") and (mask.ndim != 2 or not mask.size)):
        raise UserError(f"{path} is not one layer. Save a mask as one image of class numbers.")
    mask = mask.astype(np.uint8) if mask.dtype == bool else mask
    if mask.ndim == 3 and mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
        raise UserError(f"{path} is in colour. Save it as a grey or palette image of numbers.")
    return mask if mask.ndim == 2 else mask[..., 0]
