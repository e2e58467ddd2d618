"""CIFAR-10 and CIFAR-100, from their Python or their binary release."""

import pickle
import shutil
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.config import CfgNode
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.utils import UserError, file_io

from .base import ResidentImages
from .download import datasets_root, download_files

_MAX_MEMBER_BYTES = 2**28


class _PickledArray:
    """Replaces NumPy's array and dtype classes during unpickling, and only stores their state."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def to_uint8(self) -> np.ndarray:
        *_, shape, _dtype, is_fortran, data = self.state
        data = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(data, np.uint8).reshape(shape, order="F" if is_fortran else "C")


class _DataUnpickler(pickle.Unpickler):
    """Reads plain values and arrays of bytes. Nothing that the file names is imported or called."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _PickledArray
        # Python 3 pickles bytes as a call of this function in protocol 2.
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _encoding: text
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which data never needs")


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _DataUnpickler(file, encoding="latin1").load()
    return {_text(key): value for key, value in content.items()}


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


@dataclass(frozen=True)
class _Release:
    """The file names of one release of a dataset, the Python one or the binary one."""

    archive: str
    folder: str
    train: Sequence[str]
    test: str
    names: str

    def files(self, train: bool) -> list[str]:
        return [*self.train] if train else [self.test]

    def extract(self, archive: Path, folder: Path) -> None:
        """Copy the expected files into `folder`. No path from the archive is used for writing."""
        wanted = {f"{self.folder}/{name}": name for name in (*self.train, self.test, self.names)}
        try:
            with tarfile.open(archive) as tar:
                for member in tar:
                    name = wanted.get(member.name.removeprefix("./"))
                    usable = member.isfile() and member.size <= _MAX_MEMBER_BYTES
                    if name and usable and (source := tar.extractfile(member)):
                        with file_io.atomic_write(folder / name) as target:
                            shutil.copyfileobj(source, target)
        except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
            raise UserError(
                f"Cannot unpack {archive}: {error}. Delete it to download it again."
            ) from None


@dataclass(frozen=True)
class CifarDataset:
    """Finds, downloads and reads one of the CIFAR datasets.

    `title` is the name of the dataset's class in torchvision. `prefix` begins the keys of the
    labels, and selects CIFAR-100's fine labels rather than its coarse ones.
    """

    title: str
    python: _Release
    binary: _Release
    prefix: str
    mean: Sequence[float]
    std: Sequence[float]

    def load(self, cfg: CfgNode, train: bool) -> ResidentImages:
        root = datasets_root(cfg)
        bases = root, root / self.title, root / self.title.lower()
        places = [(base, release) for base in bases for release in (self.python, self.binary)]
        for base, release in places:
            folder = base if base.name == release.folder else base / release.folder
            if all((folder / name).is_file() for name in (*release.files(train), release.names)):
                return self._read(folder, release, train)
        archives = [(base, form) for base, form in places if (base / form.archive).is_file()]
        if not archives:
            import torchvision.datasets

            source = getattr(torchvision.datasets, self.title)
            download_files(cfg, root, {source.filename: (f"md5={source.tgz_md5}", [source.url])})
        base, release = archives[0] if archives else (root, self.python)
        release.extract(base / release.archive, base / release.folder)
        return self._read(base / release.folder, release, train)

    def _read(self, folder: Path, release: _Release, train: bool) -> ResidentImages:
        path, images, labels = folder / release.names, [], []
        try:
            if path.suffix == ".txt":
                classes = file_io.read_text(path).split()
            else:
                classes = list(map(_text, _unpickle(path)[f"{self.prefix}label_names"]))
            for path in (folder / name for name in release.files(train)):
                pixels, targets = self._read_batch(path)
                if len(pixels) != len(targets) or not np.isin(targets, range(len(classes))).all():
                    raise ValueError("its labels do not match its images and classes")
                images.append(pixels.reshape(len(pixels), 3, 32, 32))
                labels.append(targets.astype(np.int64))
        except Exception as error:  # A damaged pickle can raise almost any type of error.
            raise UserError(f"Cannot read {path}: {error}. Delete it to fetch it again.") from None
        all_images, all_labels = (torch.from_numpy(np.concatenate(x)) for x in (images, labels))
        return ResidentImages(all_images, all_labels, classes, self.mean, self.std)

    def _read_batch(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        if path.suffix == ".bin":
            label_bytes = 2 if self.prefix else 1
            records = np.fromfile(path, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
            return records[:, label_bytes:], records[:, label_bytes - 1]
        batch = _unpickle(path)
        return batch["data"].to_uint8(), np.array(batch[f"{self.prefix}labels"])


_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
CIFAR10 = CifarDataset(
    "CIFAR10",
    _Release(
        "cifar-10-python.tar.gz", "cifar-10-batches-py", _BATCHES, "test_batch", "batches.meta"
    ),
    _Release(
        "cifar-10-binary.tar.gz",
        "cifar-10-batches-bin",
        [f"{name}.bin" for name in _BATCHES],
        "test_batch.bin",
        "batches.meta.txt",
    ),
    prefix="",
    mean=(0.4914, 0.4822, 0.4465),
    std=(0.2470, 0.2435, 0.2616),
)
CIFAR100 = CifarDataset(
    "CIFAR100",
    _Release("cifar-100-python.tar.gz", "cifar-100-python", ["train"], "test", "meta"),
    _Release(
        "cifar-100-binary.tar.gz",
        "cifar-100-binary",
        ["train.bin"],
        "test.bin",
        "fine_label_names.txt",
    ),
    prefix="fine_",
    mean=(0.5071, 0.4865, 0.4409),
    std=(0.2673, 0.2564, 0.2762),
)


@DATASET_REGISTRY.register()
def cifar10_train(cfg: CfgNode) -> ResidentImages:
    """CIFAR-10's training set has 50,000 photos of 32×32 in 10 classes.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (50000, 3, 32, 32) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return CIFAR10.load(cfg, train=True)


@DATASET_REGISTRY.register()
def cifar10_test(cfg: CfgNode) -> ResidentImages:
    """CIFAR-10's test set has 10,000 photos of 32×32 in 10 classes.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (10000, 3, 32, 32) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return CIFAR10.load(cfg, train=False)


@DATASET_REGISTRY.register()
def cifar100_train(cfg: CfgNode) -> ResidentImages:
    """CIFAR-100's training set has 50,000 photos of 32×32 in 100 classes.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (50000, 3, 32, 32) in 100 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return CIFAR100.load(cfg, train=True)


@DATASET_REGISTRY.register()
def cifar100_test(cfg: CfgNode) -> ResidentImages:
    """CIFAR-100's test set has 10,000 photos of 32×32 in 100 classes.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (10000, 3, 32, 32) in 100 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return CIFAR100.load(cfg, train=False)
