"""A folder of images, with a folder of masks beside it."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from toolkit.data import DATASET_REGISTRY, find_images, read_image
from toolkit.utils import UserError

from .evaluators import IGNORE


@DATASET_REGISTRY.register(name="mask_folders")
class MaskFolders(Dataset):
    """Images in `root/images`, each with a mask of the same name in `root/masks`.

    Every pair is read once at the start, so that a bad file cannot end a run halfway.

    Args:
        values: the number that stands for each class in the masks. By default 0, 1, 2, ...
        ignore: the number of unlabelled pixels, unless it is among `values`.
    """

    def __init__(
        self, root: Path, classes: Sequence[str], values: Sequence[int] = (), ignore: int = IGNORE
    ) -> None:
        self.classes, values = list(classes), values or range(len(classes))
        if not 2 <= len(set(classes)) == len(classes) == len(set(values)) == len(values) <= IGNORE:
            raise ValueError(f"give 2 to {IGNORE} distinct classes, and a distinct value for each")
        self.labels_by_value = {ignore: IGNORE} | {value: i for i, value in enumerate(values)}
        images, masks = _by_name(root / "images"), _by_name(root / "masks")
        if alone := [path for name, path in images.items() if name not in masks]:
            raise UserError(f"{alone[0]} has no mask of its name in {root / 'masks'}.")
        self.pairs = [(path, masks[name]) for name, path in images.items()]
        seen = {label for index in range(len(self)) for label in np.unique(self[index][1])}
        if len(seen - {IGNORE}) < 2:
            raise UserError(
                f"The masks in {root} show fewer than two classes, as {ignore} means unlabelled. "
                "For black and white masks, give mask_folders `values: [0, 255]`."
            )

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Image.Image, np.ndarray]:
        image_path, path = self.pairs[index]
        image, mask = read_image(image_path), _read_mask(path)
        if mask.shape[::-1] != image.size:
            raise UserError(f"{path} is of size {mask.shape[::-1]}, but its image {image.size}.")
        values, places = np.unique(mask, return_inverse=True)
        if unknown := [value for value in values.tolist() if value not in self.labels_by_value]:
            raise UserError(
                f"{path} holds the value {unknown[0]}, which is no class. Check the `classes`, "
                "`values` and `ignore` of mask_folders, and save masks unblended, as PNG."
            )
        labels = np.array([self.labels_by_value[value] for value in values.tolist()], np.uint8)
        return image, labels[places].reshape(mask.shape)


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
    """The stored numbers. For a palette image they are the indices, not the colours."""
    try:
        with Image.open(path, formats=["PNG", "BMP", "GIF", "TIFF", "PPM", "WEBP"]) as file:
            mask = np.array(ImageOps.exif_transpose(file)).astype(np.int64)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the mask {path} ({error}). Save it as PNG.") from None
    if mask.ndim == 3 and mask.shape[2] > 2 and (mask[..., :3] != mask[..., :1]).any():
        raise UserError(f"{path} is in colour. Save it as a grey or palette image of numbers.")
    return mask if mask.ndim == 2 else mask[..., 0]
