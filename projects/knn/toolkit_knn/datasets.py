"""Readers for the unpacked archives of CUB-200-2011, Oxford Flowers, Stanford Dogs and Cars."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import Flowers102

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, ImageFiles, datasets_root
from toolkit.utils import CAVEAT, UserError, file_io, require

logger = logging.getLogger(__name__)

_CUB_SPLITS = {"1": "train", "0": "test"}

#: The images' paths within the dataset's folder, their labels counted from 1, and the classes.
Listing = tuple[Sequence[str], Any, Sequence[str]]


def _by_id(path: Path) -> dict[int, str]:
    """One of CUB's lists, whose lines hold an id and a value."""
    lines = filter(str.strip, file_io.read_text(path).splitlines())
    return {int(key): value.strip() for key, value in (line.split(maxsplit=1) for line in lines)}


def _matlab(path: Path, name: str, field: str = "") -> np.ndarray:
    """A variable of a MATLAB file, or one field of it, as a vector."""
    reader = require("scipy.io", extra="knn")
    try:
        variable = reader.loadmat(path, squeeze_me=True)[name]
        return np.ravel(variable[field] if field else variable)
    except Exception:  # SciPy reports a wrong file as one of many types.
        wanted = f"{name}.{field}" if field else name
        raise UserError(f"{path} is missing, or is not a MATLAB file with `{wanted}`") from None


def _cub(folder: Path, split: str) -> Listing:
    files, names = _by_id(folder / "images.txt"), _by_id(folder / "classes.txt")
    labels = _by_id(folder / "image_class_labels.txt")
    splits = _by_id(folder / "train_test_split.txt")
    ids = [key for key in sorted(files) if _CUB_SPLITS[splits[key]] == split]
    paths = [f"images/{files[key]}" for key in ids]
    return paths, [int(labels[key]) for key in ids], _in_order(names)


def _in_order(names: dict[int, str]) -> list[str]:
    return [names[label] for label in range(1, len(names) + 1)]


def _flowers(folder: Path, split: str) -> Listing:
    variable = {"train": "trnid", "val": "valid", "test": "tstid"}[split]
    ids = _matlab(folder / "setid.mat", variable).astype(np.int64)
    labels = _matlab(folder / "imagelabels.mat", "labels")
    return [f"jpg/image_{each:05d}.jpg" for each in ids], labels[ids - 1], Flowers102.classes


def _dogs(folder: Path, split: str) -> Listing:
    path = folder / f"{split}_list.mat"
    files, labels = _matlab(path, "file_list"), _matlab(path, "labels")
    names = {int(n): str(file).partition("/")[0] for n, file in zip(labels, files, strict=False)}
    return [f"Images/{file}" for file in files], labels, _in_order(names)


def _cars(folder: Path, split: str) -> Listing:
    name = "devkit/cars_train_annos.mat" if split == "train" else "cars_test_annos_withlabels.mat"
    files, labels = (_matlab(folder / name, "annotations", field) for field in ("fname", "class"))
    classes = _matlab(folder / "devkit/cars_meta.mat", "class_names")
    return [f"cars_{split}/{file}" for file in files], labels, [str(each) for each in classes]


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A published dataset, which the user unpacks under `DATASETS.ROOT`.

    Attributes:
        folders: The names that the dataset's folder may have, with the usual one first.
        images: The subfolder that holds images, by which the dataset's folder is recognised.
        contents: The files in the dataset's folder, for error messages.
        sizes: The published number of images in each split.
    """

    title: str
    read: Callable[[Path, str], Listing]
    folders: Sequence[str]
    images: str
    contents: str
    sizes: dict[str, int]

    def load(self, cfg: CfgNode, split: str) -> ImageFiles:
        """Read a split. A missing or wrong file raises a UserError that shows the right layout."""
        root = datasets_root(cfg)
        folders = [root / name for name in self.folders]
        folder = next(
            (each for each in (*folders, root) if (each / self.images).is_dir()), folders[0]
        )
        try:
            dataset = _checked(folder, *self.read(folder, split), cfg.DATASETS.SKIP_UNREADABLE)
        except (UserError, ValueError, LookupError) as error:
            problem = error if isinstance(error, UserError) else f"A list is malformed: {error!r}"
            raise UserError(
                f"{problem}\n{self.title} is not downloaded for you. Unpack it as below, or point "
                f"DATASETS.ROOT to the folder that holds `{self.folders[0]}`.\n"
                f"  {folders[0]}/: {self.contents}"
            ) from None
        if len(dataset) != self.sizes[split]:
            logger.warning(
                f"The {split} split of {self.title} in {folder} has {len(dataset)} images, but the "
                f"published one has {self.sizes[split]}.",
                extra=CAVEAT,
            )
        return dataset

    def register(self, name: str, split: str) -> None:
        def build(cfg: CfgNode) -> ImageFiles:
            return self.load(cfg, split)

        build.__doc__ = f"The {split} split of {self.title}, in `{self.folders[0]}`."
        DATASET_REGISTRY.register(build, name=name)


def _checked(
    folder: Path, files: Sequence[str], labels: Any, classes: Sequence[str], may_lack: bool
) -> ImageFiles:
    if len(files) != len(labels):
        raise UserError(f"{folder} lists {len(files)} images but {len(labels)} labels")
    for label in labels:
        if not 1 <= label <= len(classes):
            raise UserError(f"{folder} has the label {label}, not one from 1 to {len(classes)}")
    paths = [folder / file for file in files]
    missing = [path for path in paths if not path.is_file()]
    if missing and not may_lack:
        raise UserError(f"{len(missing)} of {len(paths)} images are missing, as {missing[0]} is")
    return ImageFiles(paths, np.asarray(labels, dtype=np.int64) - 1, classes)


BENCHMARKS = {
    "cub200": Benchmark(
        "CUB-200-2011",
        _cub,
        ("CUB_200_2011", "cub200", "cub200/CUB_200_2011"),
        "images",
        "images/<class>/, images.txt, image_class_labels.txt, train_test_split.txt, classes.txt",
        {"train": 5994, "test": 5794},
    ),
    "flowers102": Benchmark(
        "Oxford Flowers 102",
        _flowers,
        ("flowers-102", "flowers102"),
        "jpg",
        "jpg/, imagelabels.mat, setid.mat",
        {"train": 1020, "val": 1020, "test": 6149},
    ),
    "stanford_dogs": Benchmark(
        "Stanford Dogs",
        _dogs,
        ("stanford_dogs",),
        "Images",
        "Images/<class>/, train_list.mat, test_list.mat",
        {"train": 12000, "test": 8580},
    ),
    "stanford_cars": Benchmark(
        "Stanford Cars",
        _cars,
        ("stanford_cars",),
        "cars_train",
        "cars_train/, cars_test/, devkit/, cars_test_annos_withlabels.mat",
        {"train": 8144, "test": 8041},
    ),
}

for _name, _benchmark in BENCHMARKS.items():
    for _split in _benchmark.sizes:
        _benchmark.register(f"{_name}_{_split}", _split)
