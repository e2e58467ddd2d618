"""MNIST, Fashion-MNIST, KMNIST and the sample of Fashion-MNIST that ships in this package."""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from toolkit.config import CfgNode
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.utils import UserError

from .base import ResidentImages
from .download import datasets_root, download_files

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
