"""The standard datasets: where they are kept, how they are downloaded, and their formats."""

import gzip
import math
import os
import pickle
import shutil
import struct
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from toolkit.config import CfgNode
from toolkit.data.files import find_folder
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.utils import RunError, UserError, file_io

from .base import ImageFiles, ResidentImages
from .folder import read_folder

# A wrong archive could otherwise fill the disk or the memory when it is unpacked.
_MAX_FILE_BYTES = 2**31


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
    listing = "".join(f"\n  {name}: {urls[0]}" for name, (_, urls) in missing.items())
    cure = (
        f"\nPut these files in {folder}, or point DATASETS.ROOT or $TOOLKIT_DATASETS to the folder "
        f"that has them:{listing}"
    )
    for name, (checksum, urls) in missing.items():
        if not cfg.DATASETS.DOWNLOAD:
            raise UserError(f"Cannot download {name}: DATASETS.DOWNLOAD is off.{cure}")
        file_io.download([f"{mirror}/{name}"] if mirror else urls, folder / name, checksum, cure)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except RunError:  # A file could not be written, which is no fault of this one.
        raise
    except Exception as error:  # A damaged pickle or archive can raise almost any type of error.
        raise UserError(f"Cannot read {path}: {error}. Delete it to download it again.") from None


def _register(name: str, load: Callable[[CfgNode, bool], Dataset], description: str) -> None:
    """Register `NAME_train` and `NAME_test`. `load` is told whether to give the training set."""

    def train(cfg: CfgNode) -> Dataset:
        return load(cfg, True)

    def test(cfg: CfgNode) -> Dataset:
        return load(cfg, False)

    for build, part in (train, "training"), (test, "test"):
        build.__doc__ = f"The {part} set of {description}"
        DATASET_REGISTRY.register(build, name=f"{name}_{build.__name__}")


_FOUND_OR_DOWNLOADED = """

The files are looked for under `DATASETS.ROOT`, and downloaded if they are missing and
`DATASETS.DOWNLOAD` is on. The images are held in memory as uint8.
"""

# CIFAR-10 and CIFAR-100, from their Python or their binary release


class _PickledArray:
    """Replaces NumPy's array and dtype classes during unpickling, and only stores their state."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state

    def to_uint8(self) -> np.ndarray:
        *_, shape, _dtype, is_fortran, data = self.state
        data = data.encode("latin1") if isinstance(data, str) else data
        return np.frombuffer(data, np.uint8).reshape(shape, order="F" if is_fortran else "C")


class _DataUnpickler(pickle.Unpickler):
    """Reads plain values and arrays of bytes. Nothing that the file names is imported or called."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype"):
            return _PickledArray
        # Python 3 pickles bytes as a call of this function in protocol 2.
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _encoding: text
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which data never needs")


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _DataUnpickler(file, encoding="latin1").load()
    return {os.fsdecode(key): value for key, value in content.items()}


def _unpack(archive: Path, files: list[Path]) -> None:
    """Copy the files out of an archive. No path from the archive is used for writing."""
    wanted = {Path(file.parent.name, file.name): file for file in files}
    with _reading(archive), tarfile.open(archive) as tar:
        for member in tar:
            file = wanted.pop(Path(member.name), None)
            if file:
                source = tar.extractfile(member)
                if not source or member.size > _MAX_FILE_BYTES:
                    raise ValueError(f"its {member.name} is not a file of at most 2 GiB")
                with file_io.atomic_write(file) as target:
                    shutil.copyfileobj(source, target)
        if wanted:
            raise ValueError(f"it lacks {min(wanted)}")


class _Release(NamedTuple):
    """The names of a release's archive, its folder, and its file with the classes."""

    archive: str
    folder: str
    classes: str
    batch_suffix: str = ""


class _Cifar(NamedTuple):
    """Finds, downloads and reads one of the CIFAR datasets.

    `title` is the name of the dataset's class in torchvision. `prefix` begins the keys of the
    labels, and selects CIFAR-100's fine labels rather than its coarse ones.
    """

    title: str
    releases: Sequence[_Release]
    train: Sequence[str]
    test: str
    mean: Sequence[float]
    std: Sequence[float]
    prefix: str = ""

    def load(self, cfg: CfgNode, train: bool) -> ResidentImages:
        root, stems = datasets_root(cfg), self.train if train else [self.test]
        archives = {}  # These are the files that each possible archive would be unpacked to.
        for base in root, find_folder(root, self.title):
            for archive, name, classes, suffix in self.releases:
                folder = base if base.name == name else base / name
                files = [folder / classes, *(folder / (stem + suffix) for stem in stems)]
                if all(map(Path.is_file, files)):
                    return self._read(*files)
                archives[base / archive] = files
        found = next(filter(Path.is_file, archives), None)
        if found is None:
            import torchvision.datasets

            source = getattr(torchvision.datasets, self.title)
            download_files(cfg, root, {source.filename: (f"md5={source.tgz_md5}", [source.url])})
            found = root / source.filename
        _unpack(found, archives[found])
        return self._read(*archives[found])

    def _read(self, names: Path, *batches: Path) -> ResidentImages:
        with _reading(names):
            if names.suffix == ".txt":
                classes = file_io.read_text(names).split()
            else:
                classes = list(map(os.fsdecode, _unpickle(names)[f"{self.prefix}label_names"]))
        images = []
        labels = []
        for path in batches:
            with _reading(path):
                if path.suffix == ".bin":  # A record has one or two labels, and then the pixels.
                    start = 2 if self.prefix else 1
                    records = np.fromfile(path, np.uint8).reshape(-1, start + 3 * 32 * 32)
                    pixels = records[:, start:]
                    targets = records[:, start - 1].tolist()
                else:
                    batch = _unpickle(path)
                    pixels = batch["data"].to_uint8()
                    targets = batch[f"{self.prefix}labels"]
                if not set(targets) <= set(range(len(classes))):
                    raise ValueError("its labels do not match the classes")
                images.append(pixels.reshape(len(targets), 3, 32, 32))
                labels.extend(targets)
        joined = torch.from_numpy(np.concatenate(images))
        return ResidentImages(joined, torch.tensor(labels), classes, self.mean, self.std)


_CIFAR10 = _Cifar(
    "CIFAR10",
    [
        _Release("cifar-10-python.tar.gz", "cifar-10-batches-py", "batches.meta"),
        _Release("cifar-10-binary.tar.gz", "cifar-10-batches-bin", "batches.meta.txt", ".bin"),
    ],
    train=[f"data_batch_{number}" for number in range(1, 6)],
    test="test_batch",
    mean=(0.4914, 0.4822, 0.4465),
    std=(0.2470, 0.2435, 0.2616),
)
_CIFAR100 = _Cifar(
    "CIFAR100",
    [
        _Release("cifar-100-python.tar.gz", "cifar-100-python", "meta"),
        _Release("cifar-100-binary.tar.gz", "cifar-100-binary", "fine_label_names.txt", ".bin"),
    ],
    train=["train"],
    test="test",
    mean=(0.5071, 0.4865, 0.4409),
    std=(0.2673, 0.2564, 0.2762),
    prefix="fine_",
)
_register(
    "cifar10",
    _CIFAR10.load,
    f"CIFAR-10, which has 50,000 + 10,000 photos of 32×32 in 10 classes.{_FOUND_OR_DOWNLOADED}",
)
_register(
    "cifar100",
    _CIFAR100.load,
    f"CIFAR-100, which has 50,000 + 10,000 photos of 32×32 in 100 classes.{_FOUND_OR_DOWNLOADED}",
)

# MNIST, Fashion-MNIST, KMNIST and the sample of Fashion-MNIST that ships in this package

SAMPLE_FOLDER = Path(__file__).with_name("fashion_mnist_sample")
SYSTEM_ROOT = Path("/usr/share/datasets")  # Debian's dataset-fashion-mnist installs here.


class _IdxDataset(NamedTuple):
    """A dataset in MNIST's four-file format. `title` names its class and folder in torchvision."""

    name: str
    title: str
    classes: list[str]
    mean: float
    std: float

    def load(self, cfg: CfgNode, train: bool) -> ResidentImages:
        root = datasets_root(cfg)
        dashed = self.name.replace("_", "-")
        home = root / self.title / "raw"
        # The three datasets use the same file names, so only the folder's name tells them apart.
        names = self.title, dashed, self.name
        folders = [root if root.name == name else root / name for name in names]
        for folder in home, *folders, SYSTEM_ROOT / dashed:
            if all(map(Path.is_file, idx_files(folder, train))):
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
        images, labels = map(_read_idx, idx_files(folder, train))
        fits = images.ndim == 3 and labels.shape == images.shape[:1]
        if not fits or (labels >= len(self.classes)).any():
            raise UserError(f"The files in {folder} are not {self.title}'s. Replace them.")
        return ResidentImages(images[:, None], labels.long(), self.classes, [self.mean], [self.std])


def idx_files(folder: Path, train: bool) -> list[Path]:
    """Return the files of the images and of the labels: unpacked if they are, or else gzipped."""
    prefix = "train" if train else "t10k"
    paths = folder / f"{prefix}-images-idx3-ubyte", folder / f"{prefix}-labels-idx1-ubyte"
    return [path if path.is_file() else path.with_suffix(".gz") for path in paths]


def _read_idx(path: Path) -> torch.Tensor:
    """Read an idx file of bytes. Its fourth byte is the number of axes, whose lengths follow."""
    with _reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        magic, axes = struct.unpack(">3sB", file.read(4))
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        if magic != b"\0\0\x08" or math.prod(shape) > _MAX_FILE_BYTES:
            raise ValueError("it is not an idx file of bytes, of at most 2 GiB")
        # With one more byte, a file that is longer than its header says fails too.
        return torch.tensor(np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape))


_GARMENTS = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_SYLLABLES = ["o", "ki", "su", "tsu", "na", "ha", "ma", "ya", "re", "wo"]

FASHION_MNIST = _IdxDataset("fashion_mnist", "FashionMNIST", _GARMENTS.split(","), 0.2860, 0.3530)
_register(
    "fashion_mnist",
    FASHION_MNIST.load,
    f"Fashion-MNIST, which has 60,000 + 10,000 garments, 28×28 grey.{_FOUND_OR_DOWNLOADED}",
)
_register(
    "mnist",
    _IdxDataset("mnist", "MNIST", list("0123456789"), 0.1307, 0.3081).load,
    f"MNIST, which has 60,000 + 10,000 handwritten digits, 28×28 grey.{_FOUND_OR_DOWNLOADED}",
)
_register(
    "kmnist",
    _IdxDataset("kmnist", "KMNIST", _SYLLABLES, 0.1904, 0.3475).load,
    f"KMNIST, which has 60,000 + 10,000 Japanese characters, 28×28 grey.{_FOUND_OR_DOWNLOADED}",
)


@DATASET_REGISTRY.register()
def fashion_mnist_sample_train() -> ResidentImages:
    """The 6,000 training images of Fashion-MNIST (Zalando Research) that ship with the toolkit."""
    return FASHION_MNIST.read(SAMPLE_FOLDER, train=True)


@DATASET_REGISTRY.register()
def fashion_mnist_sample_test() -> ResidentImages:
    """The 2,000 test images of Fashion-MNIST (Zalando Research) that ship with the toolkit."""
    return FASHION_MNIST.read(SAMPLE_FOLDER, train=False)


# ImageNet, as class folders that the user provides


def _load_imagenet(cfg: CfgNode, train: bool) -> ImageFiles:
    root, split = datasets_root(cfg), "train" if train else "val"
    folders = find_folder(root, "imagenet", split), find_folder(root, split)
    dataset = next(map(read_folder, filter(Path.is_dir, folders)), None)
    if dataset is None or not dataset.classes:
        raise UserError(
            f"ImageNet cannot be downloaded for you. Arrange it as {folders[0]}/<class>/<image>, "
            "or point DATASETS.ROOT or $TOOLKIT_DATASETS to the folder that holds `imagenet`."
        )
    dataset.preprocessing = {
        "image_size": (224, 224),
        "in_channels": 3,
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "crop_fraction": 224 / 256,
    }
    return dataset


_register(
    "imagenet",
    _load_imagenet,
    """ImageNet, from the class folders in `imagenet/train` or `imagenet/val`.

The folder `imagenet` must be under `DATASETS.ROOT`, because it is never downloaded. Results are
reported on the validation images, so `imagenet_val` is `imagenet_test`. The default preprocessing
is the usual one: a 224×224 crop of the image scaled to 256, with ImageNet's mean and deviation.
""",
)
DATASET_REGISTRY.register(DATASET_REGISTRY.get("imagenet_test"), name="imagenet_val")
