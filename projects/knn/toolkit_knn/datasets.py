"""Readers for the unpacked archives of CUB-200-2011, Oxford Flowers, Stanford Dogs and Cars."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torchvision.datasets import Flowers102

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, ImageFiles, datasets_root
from toolkit.utils import UserError, file_io, log_caveat, require

#: The images' paths within the dataset's folder, their labels counted from 1, and the classes.
Listing = tuple[list[str], list[int], list[str]]


def _by_id(path: Path) -> dict[int, str]:
    """One of CUB's lists, whose lines hold an id and a value."""
    lines = (line.split(maxsplit=1) for line in file_io.read_text(path).splitlines())
    return {int(key): value.strip() for key, value in filter(None, lines)}


def _matlab(path: Path, name: str, field: str = "") -> list[Any]:
    """A variable of a MATLAB file, or one field of it, as a list."""
    reader = require("scipy.io", extra="knn")
    try:
        variable = reader.loadmat(path, squeeze_me=True)[name]
        return np.ravel(variable[field] if field else variable).tolist()
    except Exception:  # SciPy reports a wrong file as one of many types.
        wanted = f"{name}.{field}" if field else name
        raise UserError(f"{path} is missing, or is not a MATLAB file with `{wanted}`") from None


def _in_order(names: dict[int, str]) -> list[str]:
    return [names[number + 1] for number in range(len(names))]


def _cub(folder: Path, split: str) -> Listing:
    lists = "images", "image_class_labels", "train_test_split", "classes"
    files, labels, splits, names = (_by_id(folder / f"{name}.txt") for name in lists)
    ids = [key for key in sorted(files) if {"1": "train", "0": "test"}[splits[key]] == split]
    return [f"images/{files[i]}" for i in ids], [int(labels[i]) for i in ids], _in_order(names)


def _flowers(folder: Path, split: str) -> Listing:
    ids = _matlab(folder / "setid.mat", {"train": "trnid", "val": "valid", "test": "tstid"}[split])
    labels = dict(enumerate(_matlab(folder / "imagelabels.mat", "labels"), 1))
    return [f"jpg/image_{i:05.0f}.jpg" for i in ids], [labels[i] for i in ids], Flowers102.classes


def _dogs(folder: Path, split: str) -> Listing:
    path = folder / f"{split}_list.mat"
    files = _matlab(path, "file_list")
    labels = _matlab(path, "labels")
    names = {label: file.partition("/")[0] for label, file in zip(labels, files, strict=True)}
    return [f"Images/{file}" for file in files], labels, _in_order(names)


def _cars(folder: Path, split: str) -> Listing:
    name = "devkit/cars_train_annos.mat" if split == "train" else "cars_test_annos_withlabels.mat"
    files, labels = (_matlab(folder / name, "annotations", field) for field in ("fname", "class"))
    classes = _matlab(folder / "devkit/cars_meta.mat", "class_names")
    return [f"cars_{split}/{file}" for file in files], labels, classes


class Archive(NamedTuple):
    """A published dataset, which the user unpacks under `DATASETS.ROOT`.

    Attributes:
        contents: The files in the dataset's `folder`, for error messages.
        sizes: The published number of images in each split.
    """

    folder: str
    read: Callable[[Path, str], Listing]
    contents: str
    sizes: dict[str, int]

    def load(self, split: str, /, cfg: CfgNode) -> ImageFiles:
        """One of the datasets of nn-revisit's paper, unpacked under `DATASETS.ROOT`.

        Args:
            split: `train`, `val` or `test`, which the registered name selects.
            cfg: The config, for `DATASETS.ROOT`. The task supplies it.

        Raises:
            UserError: If a file is missing or wrong. The message shows the right layout.
        """
        folder = datasets_root(cfg) / self.folder
        try:
            files, labels, classes = self.read(folder, split)
            wrong = set(labels).difference(range(1, len(classes) + 1))
            if wrong:
                raise UserError(
                    f"{folder} has the label {min(wrong)}, not one from 1 to {len(classes)}"
                )
            paths = [folder / file for file in files]
            missing = [path for path in paths if not path.is_file()]
            if missing and not cfg.DATASETS.SKIP_UNREADABLE:
                raise UserError(
                    f"{len(missing)} of {len(paths)} images are missing, as {missing[0]} is"
                )
        except (UserError, ValueError, LookupError, AttributeError) as error:
            problem = error if isinstance(error, UserError) else f"A list is malformed: {error!r}"
            raise UserError(
                f"{problem}\n{self.folder} is not downloaded for you. Unpack it as below, or point "
                f"DATASETS.ROOT to the folder that holds it.\n  {folder}/: {self.contents}"
            ) from None
        if len(paths) != self.sizes[split]:
            log_caveat(
                f"The {split} split in {folder} has {len(paths)} images, but the published one has "
                f"{self.sizes[split]}."
            )
        return ImageFiles(paths, np.array(labels, int) - 1, classes)


_ARCHIVES = {
    "cub200": Archive(
        "CUB_200_2011",
        _cub,
        "images/<class>/, images.txt, image_class_labels.txt, train_test_split.txt, classes.txt",
        {"train": 5994, "test": 5794},
    ),
    "flowers102": Archive(
        "flowers-102",
        _flowers,
        "jpg/, imagelabels.mat, setid.mat",
        {"train": 1020, "val": 1020, "test": 6149},
    ),
    "stanford_dogs": Archive(
        "stanford_dogs",
        _dogs,
        "Images/<class>/, train_list.mat, test_list.mat",
        {"train": 12000, "test": 8580},
    ),
    "stanford_cars": Archive(
        "stanford_cars",
        _cars,
        "cars_train/, cars_test/, devkit/, cars_test_annos_withlabels.mat",
        {"train": 8144, "test": 8041},
    ),
}

for _name, _archive in _ARCHIVES.items():
    for _split in _archive.sizes:
        DATASET_REGISTRY.register(partial(_archive.load, _split), name=f"{_name}_{_split}")
