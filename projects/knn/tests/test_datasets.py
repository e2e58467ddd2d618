"""The four benchmarks, as miniatures in their publishers' layouts."""

import numpy as np
import pytest
import torchvision
from PIL import Image
from scipy.io import savemat

from toolkit.config import load_config
from toolkit.data import ImageSpec, build_augmentations, build_dataset
from toolkit.utils import UserError

LABELS = [2, 1, 2, 1, 1, 2]
SPLITS = {"train": [1, 2, 5], "test": [3, 4, 6]}  # Ids count from 1, as labels do.
BIRDS, DOGS = ["001.Albatross", "002.Auklet"], ["n02-Pug", "n01-Chow"]


def picture(path, number):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (12, 9), 40 * number).save(path)


@pytest.fixture
def root(tmp_path):
    cub, flowers = tmp_path / "CUB_200_2011", tmp_path / "flowers-102"
    dogs, cars = tmp_path / "stanford_dogs", tmp_path / "stanford_cars"
    labels = dict(enumerate(LABELS, 1))
    birds = {n: f"{BIRDS[label - 1]}/bird {n}.jpg" for n, label in labels.items()}
    (cars / "devkit").mkdir(parents=True)
    for split, ids in SPLITS.items():
        files = [f"{DOGS[labels[n] - 1]}/{n}.jpg" for n in ids]
        for n, file in zip(ids, files, strict=True):
            picture(cub / "images" / birds[n], n)
            picture(flowers / f"jpg/image_{n:05d}.jpg", n)
            picture(dogs / "Images" / file, n)
            picture(cars / f"cars_{split}/{n:05d}.jpg", n)
        listed = {
            "file_list": np.array(files, object),
            "labels": np.uint8([labels[n] for n in ids]),
        }
        savemat(dogs / f"{split}_list.mat", listed, oned_as="column")
        fields = [("bbox_x1", "O"), ("class", "O"), ("fname", "O")]
        rows = np.array([(7, np.uint8(labels[n]), f"{n:05d}.jpg") for n in ids], fields)
        name = "devkit/cars_train_annos" if split == "train" else "cars_test_annos_withlabels"
        savemat(cars / f"{name}.mat", {"annotations": rows})
    savemat(cars / "devkit/cars_meta.mat", {"class_names": np.array(["Audi", "Ram C/V"], object)})
    savemat(flowers / "imagelabels.mat", {"labels": np.uint8(LABELS)})
    savemat(flowers / "setid.mat", {"trnid": [1, 2, 5], "valid": [6, 1], "tstid": [3, 4, 6]})
    lists = {"images": birds, "classes": dict(enumerate(BIRDS, 1))}
    lists["image_class_labels"] = dict(reversed(labels.items()))  # The ids count, not the order.
    lists["train_test_split"] = {n: int(n in SPLITS["train"]) for n in labels}
    for name, values in lists.items():
        text = "".join(f"{n} {value}\r\n" for n, value in values.items())
        (cub / f"{name}.txt").write_text(f"\ufeff{text}\r\n")
    return tmp_path


def build(root, name):
    return build_dataset(load_config("knn/smoke", ["DATASETS.ROOT", root]), name)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("cub200", BIRDS),
        ("flowers102", ["pink primrose", "hard-leaved pocket orchid"]),
        ("stanford_dogs", DOGS),
        ("stanford_cars", ["Audi", "Ram C/V"]),
    ],
)
def test_each_image_is_in_its_split_with_its_class(root, name, classes, caplog):
    cfg = load_config(f"knn/{name}", ["DATASETS.ROOT", root])
    for split, ids in SPLITS.items():
        dataset = build_dataset(cfg, cfg.DATASETS[split.upper()][0])
        found = [(round(np.mean(image) / 40), dataset.classes[label]) for image, label in dataset]
        assert found == [(n, classes[LABELS[n - 1] - 1]) for n in ids]
    assert "has 3 images, but the published one has" in caplog.text
    resize, crop, _ = build_augmentations(cfg, ImageSpec((224, 224), 3, (0,), (1,)))
    resized = resize(dataset[0][0])
    assert (resized.size, crop(resized).size) == ((341, 256), (224, 224))


def test_torchvision_reads_the_same(root, monkeypatch):
    flowers, cars = torchvision.datasets.Flowers102, torchvision.datasets.StanfordCars
    monkeypatch.setattr(flowers, "_check_integrity", lambda _: True)  # the real files' checksums
    for name, kind, splits in ("flowers102", flowers, ["val"]), ("stanford_cars", cars, []):
        for split in *SPLITS, *splits:
            ours, theirs = build(root, f"{name}_{split}"), kind(root, split, loader=str)
            assert list(zip(ours.paths, ours.labels, strict=True)) == list(theirs)
            assert ours.classes == theirs.classes


@pytest.mark.parametrize(
    ("name", "file", "text", "message"),
    [
        ("cub200", "images.txt", None, "Cannot read"),
        ("cub200", "image_class_labels.txt", "1 2\n2 x", "A list is malformed"),
        ("cub200", "train_test_split.txt", "1 1", "A list is malformed"),
        ("cub200", "classes.txt", "1 Albatross", "the label 2, not one from 1 to 1"),
        ("flowers102", "image_00003.jpg", None, "1 of 3 images are missing"),
        ("stanford_dogs", "test_list.mat", "<html>", "not a MATLAB file"),
        ("stanford_cars", "cars_test_annos_withlabels.mat", None, "is missing"),
    ],
)
def test_a_wrong_file_is_named_with_the_layout(root, name, file, text, message):
    (path,) = root.rglob(file)
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(UserError, match=f"(?s){message}.*Unpack it as below"):
        build(root, f"{name}_test")


def test_the_devkits_test_list_has_no_labels(root):
    rows = np.array([("00003.jpg",), ("00004.jpg",)], [("fname", "O")])
    savemat(root / "stanford_cars/cars_test_annos_withlabels.mat", {"annotations": rows})
    with pytest.raises(UserError, match=r"with `annotations\.class`"):
        build(root, "stanford_cars_test")
