"""The standard datasets: where they are kept, how they are downloaded, and their formats."""

import gzip
import math
import os
import pickle
import shutil
import struct
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.config import CfgNode
from toolkit.data.files import find_folder
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.utils import UserError, file_io

from .base import ImageFiles, ResidentImages
from .folder import read_folder


def datasets_root(cfg: CfgNode) -> Path:
    """Find the folder in which the standard datasets are kept.

    Args:
        cfg: the run's config.

    Returns:
        `DATASETS.ROOT` if it is set, else `$TOOLKIT_DATASETS`, else the folder `datasets` in the
        toolkit's cache. The folder need not exist yet.
    """
    root = cfg.DATASETS.ROOT or os.environ.get("TOOLKIT_DATASETS")
    return file_io.local_path(root).absolute() if root else file_io.cache_dir() / "datasets"


def download_files(
    cfg: CfgNode, folder: Path, files: Mapping[str, tuple[str, Sequence[str]]]
) -> None:
    """Download those of a dataset's files that a folder lacks.

    Args:
        cfg: the run's config. `DATASETS.DOWNLOAD` may forbid downloads, and `DATASETS.MIRROR`
            followed by a file's name replaces the file's URLs.
        folder: the folder that the files belong in, usually under `datasets_root(cfg)`.
        files: for each file's name, its checksum as `md5=...` or `sha256=...`, and the URLs to try.

    Raises:
        UserError: if a file cannot be downloaded. The message says where to put which files.
    """
    mirror = cfg.DATASETS.MIRROR.rstrip("/")
    missing = {name: file for name, file in files.items() if not (folder / name).is_file()}
    for name, (checksum, urls) in list(missing.items()):
        try:
            if not cfg.DATASETS.DOWNLOAD:
                raise UserError(f"Cannot download {name}: DATASETS.DOWNLOAD is off.")
            file_io.download([f"{mirror}/{name}"] if mirror else urls, folder / name, checksum)
        except UserError as error:
            listing = "".join(f"\n  {each}: {file[1][0]}" for each, file in missing.items())
            raise UserError(
                f"{error}\nPut these files in {folder}, or point DATASETS.ROOT or "
                f"$TOOLKIT_DATASETS to the folder that has them:{listing}"
            ) from None
        del missing[name]


# CIFAR-10 and CIFAR-100, from their Python or their binary release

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


# MNIST, Fashion-MNIST, KMNIST and the sample of Fashion-MNIST that ships in this package

SAMPLE_FOLDER = Path(__file__).with_name("fashion_mnist_sample")
SYSTEM_ROOT = Path("/usr/share/datasets")  # Debian's dataset-fashion-mnist installs here

_MAX_IDX_BYTES = 2**31
_GARMENTS = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"


@dataclass(frozen=True)
class IdxDataset:
    """A dataset in MNIST's four-file format. `title` names its class and folder in torchvision."""

    name: str
    title: str
    classes: list[str]
    mean: float
    std: float

    def load(self, cfg: CfgNode, train: bool) -> ResidentImages:
        root, dashed = datasets_root(cfg), self.name.replace("_", "-")
        home = root / self.title / "raw"
        # The three datasets use the same file names, so only the folder's name tells them apart.
        names = {self.title, self.name, dashed}
        folders = [home, *(root / name for name in sorted(names))]
        folders += [root] if root.name in names else []
        for folder in *folders, SYSTEM_ROOT / dashed:
            if all(_find(folder, stem) for stem in file_stems(train)):
                return self.read(folder, train)
        import torchvision.datasets

        source = getattr(torchvision.datasets, self.title)
        files = {
            name: (f"md5={md5}", [mirror + name for mirror in source.mirrors])
            for name, md5 in source.resources
        }
        download_files(cfg, home, files)
        return self.read(home, train)

    def read(self, folder: Path, train: bool) -> ResidentImages:
        images, labels = (
            read_idx(_find(folder, stem) or folder / stem) for stem in file_stems(train)
        )
        fits = images.ndim == 3 and labels.shape == images.shape[:1]
        if not fits or labels.max(initial=0) >= len(self.classes):
            raise UserError(f"The files in {folder} are not {self.title}'s. Replace them.")
        pixels, targets = torch.from_numpy(images)[:, None], torch.from_numpy(labels).long()
        return ResidentImages(pixels, targets, self.classes, [self.mean], [self.std])


def file_stems(train: bool) -> tuple[str, str]:
    prefix = "train" if train else "t10k"
    return f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"


def _find(folder: Path, stem: str) -> Path | None:
    return next(filter(Path.is_file, (folder / stem, folder / f"{stem}.gz")), None)


def read_idx(path: Path) -> np.ndarray:
    """The uint8 array in an idx file, which may be gzipped."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, ndim = struct.unpack(">3sB", file.read(4))
            shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
            if magic != b"\0\0\x08" or math.prod(shape) > _MAX_IDX_BYTES:
                raise ValueError("not an idx file of bytes, of at most 2 GiB")
            array = np.empty(shape, np.uint8)
            if file.readinto(array.reshape(-1).data) != array.size or file.read(1):
                raise ValueError("its length does not match its header")
            return array
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}. Delete it to download it again.") from None


MNIST = IdxDataset("mnist", "MNIST", list("0123456789"), 0.1307, 0.3081)
FASHION_MNIST = IdxDataset("fashion_mnist", "FashionMNIST", _GARMENTS.split(","), 0.2860, 0.3530)
KMNIST = IdxDataset(
    "kmnist", "KMNIST", ["o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"], 0.1904, 0.3475
)


@DATASET_REGISTRY.register()
def fashion_mnist_sample_train() -> ResidentImages:
    """6,000 training images of Fashion-MNIST (Zalando Research), shipped with the toolkit.

    Returns:
        uint8 images (6000, 1, 28, 28) in 10 classes. Nothing is downloaded.
    """
    return FASHION_MNIST.read(SAMPLE_FOLDER, train=True)


@DATASET_REGISTRY.register()
def fashion_mnist_sample_test() -> ResidentImages:
    """2,000 test images of Fashion-MNIST (Zalando Research), shipped with the toolkit.

    Returns:
        uint8 images (2000, 1, 28, 28) in 10 classes. Nothing is downloaded.
    """
    return FASHION_MNIST.read(SAMPLE_FOLDER, train=False)


@DATASET_REGISTRY.register()
def fashion_mnist_train(cfg: CfgNode) -> ResidentImages:
    """Fashion-MNIST's training set has 60,000 garments, 28×28 grey.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (60000, 1, 28, 28) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return FASHION_MNIST.load(cfg, train=True)


@DATASET_REGISTRY.register()
def fashion_mnist_test(cfg: CfgNode) -> ResidentImages:
    """Fashion-MNIST's test set has 10,000 garments, 28×28 grey.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (10000, 1, 28, 28) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return FASHION_MNIST.load(cfg, train=False)


@DATASET_REGISTRY.register()
def mnist_train(cfg: CfgNode) -> ResidentImages:
    """MNIST's training set has 60,000 handwritten digits, 28×28 grey.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (60000, 1, 28, 28) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return MNIST.load(cfg, train=True)


@DATASET_REGISTRY.register()
def mnist_test(cfg: CfgNode) -> ResidentImages:
    """MNIST's test set has 10,000 handwritten digits, 28×28 grey.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (10000, 1, 28, 28) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return MNIST.load(cfg, train=False)


@DATASET_REGISTRY.register()
def kmnist_train(cfg: CfgNode) -> ResidentImages:
    """KMNIST's training set has 60,000 cursive Japanese characters, 28×28 grey.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (60000, 1, 28, 28) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return KMNIST.load(cfg, train=True)


@DATASET_REGISTRY.register()
def kmnist_test(cfg: CfgNode) -> ResidentImages:
    """KMNIST's test set has 10,000 cursive Japanese characters, 28×28 grey.

    Args:
        cfg: the run's config. The files are looked for under `DATASETS.ROOT`, and downloaded if
            they are missing and `DATASETS.DOWNLOAD` is on.

    Returns:
        uint8 images (10000, 1, 28, 28) in 10 classes.

    Raises:
        UserError: if the files are damaged, or are missing and cannot be downloaded.
    """
    return KMNIST.load(cfg, train=False)


# ImageNet, as class folders that the user provides

_IMAGENET_PREPROCESSING = {
    "image_size": (224, 224),
    "in_channels": 3,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_fraction": 224 / 256,
}


def _read_imagenet(cfg: CfgNode, split: str) -> ImageFiles:
    root = datasets_root(cfg)
    folders = [find_folder(root, "imagenet", split), find_folder(root, split)]
    folder = next((folder for folder in folders if folder.is_dir()), None)
    dataset = None if folder is None else read_folder(folder)
    if dataset is None or not dataset.classes:
        raise UserError(
            f"ImageNet cannot be downloaded for you. Arrange it as {folders[0]}/<class>/<image>, "
            "or point DATASETS.ROOT or $TOOLKIT_DATASETS to the folder that holds `imagenet`."
        )
    dataset.preprocessing = dict(_IMAGENET_PREPROCESSING)
    return dataset


@DATASET_REGISTRY.register()
def imagenet_train(cfg: CfgNode) -> ImageFiles:
    """ImageNet's training images, from the class folders in `imagenet/train`.

    The default preprocessing is the usual one: a 224×224 crop of the image scaled to 256, with
    ImageNet's mean and standard deviation.

    Args:
        cfg: the run's config. The folder `imagenet` must be under `DATASETS.ROOT`.

    Returns:
        The image files, with one class for each folder.

    Raises:
        UserError: if the class folders are missing. ImageNet is never downloaded.
    """
    return _read_imagenet(cfg, "train")


@DATASET_REGISTRY.register(name="imagenet_test")
@DATASET_REGISTRY.register()
def imagenet_val(cfg: CfgNode) -> ImageFiles:
    """ImageNet's validation images, from the class folders in `imagenet/val`.

    Results on ImageNet are reported on this split, so it is also registered as `imagenet_test`.

    Args:
        cfg: the run's config. The folder `imagenet` must be under `DATASETS.ROOT`.

    Returns:
        The image files, with one class for each folder.

    Raises:
        UserError: if the class folders are missing. ImageNet is never downloaded.
    """
    return _read_imagenet(cfg, "val")
