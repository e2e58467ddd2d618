import functools
import gzip
import hashlib
import http.server
import os
import pickle
import runpy
import struct
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torchvision.datasets
from PIL import Image

from toolkit.config import get_cfg
from toolkit.data import build_dataset, describe_images
from toolkit.data.images.datasets import standard
from toolkit.utils import UserError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
LABELS = [1, 0, 2, 1]
NAMES = ["ant", "bee", "cat"]
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def cfg(tmp_path):
    cfg = get_cfg()
    cfg.DATASETS.ROOT = str(tmp_path / "root")
    cfg.DATASETS.DOWNLOAD = False  # only the `served` fixture turns it on, with its own mirror
    return cfg


@pytest.fixture
def served(cfg, tmp_path, monkeypatch):
    """A folder that `cfg` downloads from, through a loopback server."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        cfg.DATASETS.MIRROR = f"http://127.0.0.1:{server.server_port}"
        cfg.DATASETS.DOWNLOAD = True
        yield folder
        server.shutdown()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_idx(folder, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    images = struct.pack(">4I", 2051, 4, 28, 28) + PIXELS[:, 0, :28, :28].tobytes()
    labels = struct.pack(">2I", 2049, 4) + bytes(LABELS)
    for prefix in "train", "t10k":
        (folder / f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(pack(images))
        (folder / f"{prefix}-labels-idx1-ubyte{suffix}").write_bytes(pack(labels))


def write_cifar10(folder, protocol=2):
    folder.mkdir(parents=True)
    batch = pickle.dumps({"data": PIXELS.reshape(4, -1), "labels": LABELS}, protocol)
    for name in "test_batch", *(f"data_batch_{i}" for i in range(1, 6)):
        (folder / name).write_bytes(batch)
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES}, protocol))


def assert_holds(dataset, pixels, repeats=1):
    assert np.array_equal(dataset.images, np.concatenate([pixels] * repeats))
    assert dataset.labels.tolist() == LABELS * repeats


def test_the_shipped_sample_is_balanced_and_looks_like_fashion_mnist(cfg):
    for split, count in ("train", 600), ("test", 200):
        dataset = build_dataset(cfg, f"fashion_mnist_sample_{split}")
        assert np.bincount(dataset.labels).tolist() == [count] * 10
        assert dataset.images.shape[1:] == (1, 28, 28)
        assert dataset.images.float().mean() / 255 == pytest.approx(0.286, abs=0.005)
        assert dataset.classes[dataset[0][1]] == "Ankle boot"


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_script_cuts_the_shipped_sample_from_debians_files(cfg, tmp_path, monkeypatch):
    assert len(build_dataset(cfg, "fashion_mnist_test")) == 10_000
    monkeypatch.setattr(sys, "argv", ["", str(DEBIAN), "--output", str(tmp_path)])
    script = Path(__file__).parents[2] / "dev/make_fashion_mnist_sample.py"
    runpy.run_path(str(script), run_name="__main__")
    assert len(list(tmp_path.glob("*.gz"))) == 4
    for cut in tmp_path.glob("*.gz"):
        shipped = standard.SAMPLE_FOLDER / cut.name
        assert gzip.decompress(cut.read_bytes()) == gzip.decompress(shipped.read_bytes())


@pytest.mark.parametrize(
    ("name", "folder", "suffix"),
    [
        ("mnist", "MNIST/raw", ""),
        ("kmnist", "kmnist", ".gz"),
        ("fashion_mnist", "fashion-mnist", ""),
    ],
)
def test_idx_files_that_are_there_are_used(cfg, tmp_path, monkeypatch, name, folder, suffix):
    write_idx(tmp_path / "elsewhere" / folder, suffix)
    cfg.DATASETS.ROOT = ""
    monkeypatch.setenv("TOOLKIT_DATASETS", str(tmp_path / "elsewhere"))
    assert_holds(build_dataset(cfg, f"{name}_train"), PIXELS[:, :1, :28, :28])


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_cut_idx_file_is_named(cfg, tmp_path, suffix):
    write_idx(tmp_path / "root/mnist", suffix)
    path = tmp_path / f"root/mnist/t10k-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"t10k-images.*Delete it"):
        build_dataset(cfg, "mnist_test")


@pytest.mark.parametrize(
    ("header", "count"),
    [((0x0901, 4), 4), ((0x0801, 2**32 - 1), 4), ((0x0801, 4), 5)],
    ids=["signed", "huge", "too long"],
)
def test_an_idx_file_with_a_wrong_header_is_named(cfg, tmp_path, header, count):
    write_idx(tmp_path / "root/mnist")
    content = gzip.compress(struct.pack(">2I", *header) + bytes(count))
    (tmp_path / "root/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(UserError, match=r"t10k-labels.*Delete it"):
        build_dataset(cfg, "mnist_test")


def test_a_wrong_cifar_archive_is_named(cfg, tmp_path, monkeypatch):
    write_cifar10(tmp_path / "source")
    (tmp_path / "source/data_batch_3").unlink()
    (tmp_path / "root/cifar10").mkdir(parents=True)
    with tarfile.open(tmp_path / "root/cifar10/cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "source", "./cifar-10-batches-py")
    with pytest.raises(UserError, match=r"python.tar.gz: it lacks .*data_batch_3"):
        build_dataset(cfg, "cifar10_train")
    with monkeypatch.context() as patch:
        patch.setattr(standard, "_MAX_FILE_BYTES", 1000)
        with pytest.raises(UserError, match=r"python.tar.gz: .*test_batch is not a file of"):
            build_dataset(cfg, "cifar10_test")
    assert_holds(build_dataset(cfg, "cifar10_test"), PIXELS)


def test_missing_files_are_downloaded_once(cfg, served, monkeypatch):
    write_idx(served)
    resources = [(path.name, md5(path)) for path in served.iterdir()]
    monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
    assert_holds(build_dataset(cfg, "mnist_train"), PIXELS[:, :1, :28, :28])
    cfg.DATASETS.DOWNLOAD = False
    assert len(build_dataset(cfg, "mnist_test")) == 4


def test_a_wrong_checksum_leaves_no_file(cfg, served, tmp_path):
    write_idx(served)
    with pytest.raises(UserError, match="checksum"):
        build_dataset(cfg, "mnist_train")
    assert not [path for path in (tmp_path / "root").rglob("*") if path.is_file()]


def test_a_failed_download_says_which_files_to_put_where(cfg, served):
    with pytest.raises(UserError) as caught:
        build_dataset(cfg, "kmnist_train")
    for part in "404", f"{cfg.DATASETS.ROOT}/KMNIST/raw", "train-images-idx3", "t10k-labels-idx1":
        assert part in str(caught.value)


def test_cifar_is_downloaded_and_only_its_known_files_unpacked(cfg, served, tmp_path, monkeypatch):
    write_cifar10(tmp_path / "source")
    archive = served / "cifar-10-python.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(tmp_path / "source", "cifar-10-batches-py")
        tar.add(tmp_path / "source/test_batch", "../escaped")
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", md5(archive))
    dataset = build_dataset(cfg, "cifar10_train")
    assert_holds(dataset, PIXELS, repeats=5)
    assert dataset.classes == NAMES
    assert not (tmp_path / "escaped").exists()


def test_cifar_100_pickles_of_python_2_are_read(cfg, tmp_path):
    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|") + b"NNNtb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b")
    array += b"\x87R(K\x01K\x04M\x00\x0c\x86" + dtype + b"\x89" + text(PIXELS.tobytes()) + b"tb"
    labels = b"](K\x01K\x00K\x02K\x01e"
    folder = tmp_path / "root/cifar-100-python"
    folder.mkdir(parents=True)
    batch = b"\x80\x02}(" + text(b"data") + array + text(b"fine_labels") + labels + b"u."
    (folder / "test").write_bytes(batch)
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": NAMES}))
    assert_holds(build_dataset(cfg, "cifar100_test"), PIXELS)


@pytest.mark.parametrize(
    ("name", "batch", "names", "coarse"),
    [
        ("cifar10", "cifar-10-batches-bin/test_batch.bin", "batches.meta.txt", b""),
        ("cifar100", "cifar-100-binary/test.bin", "fine_label_names.txt", b"\x13"),
    ],
)
def test_binary_cifar_is_read(cfg, tmp_path, name, batch, names, coarse):
    path = tmp_path / "root" / batch
    path.parent.mkdir(parents=True)
    records = (coarse + bytes([y]) + x.tobytes() for x, y in zip(PIXELS, LABELS, strict=True))
    path.write_bytes(b"".join(records))
    path.with_name(names).write_text("ant\nbee\ncat\n\n")
    assert_holds(build_dataset(cfg, f"{name}_test"), PIXELS)


def test_a_cifar_pickle_cannot_run_code(cfg, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar10(tmp_path / "root/cifar-10-batches-py", protocol=4)
    assert_holds(build_dataset(cfg, "cifar10_test"), PIXELS)
    (tmp_path / "root/cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match=r"test_batch.*mkdir"):
        build_dataset(cfg, "cifar10_test")
    assert not (tmp_path / "ran").exists()


def test_imagenet_is_read_from_folders_with_its_usual_preprocessing(cfg, tmp_path):
    with pytest.raises(UserError, match="imagenet/val/<class>"):
        build_dataset(cfg, "imagenet_test")
    (tmp_path / "root/imagenet/val/n01").mkdir(parents=True)
    Image.new("L", (9, 9)).save(tmp_path / "root/imagenet/val/n01/a.JPEG")
    spec = describe_images(cfg, build_dataset(cfg, "imagenet_test"))
    assert (spec.image_size, spec.in_channels, spec.crop_fraction) == ((224, 224), 3, 0.875)
    assert spec.mean == (0.485, 0.456, 0.406)
