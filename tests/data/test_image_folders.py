import logging
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from toolkit.config import get_cfg
from toolkit.data import (
    BatchPlan,
    ImageSpec,
    ResidentImages,
    align,
    build_dataset,
    build_image_loader,
    describe_images,
    split,
)
from toolkit.data.images.datasets import build
from toolkit.tasks import ImageTask
from toolkit.utils import UserError


@pytest.fixture
def cfg():
    return get_cfg()


def make(root, *names, size=(8, 6), mode="RGB", colour="red"):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, size, colour).save(root / name, format="PNG")
    return root


def contents(dataset, root):
    pairs = zip(dataset.paths, dataset.labels, strict=True)
    return [(path.removeprefix(f"{root}/"), dataset.classes[label]) for path, label in pairs]


def test_class_folders_are_indexed_without_hidden_or_foreign_files(cfg, tmp_path, caplog):
    decomposed = unicodedata.normalize("NFD", "Bär")
    make(tmp_path, "cat/b.PNG", "cat/a.jpeg", "cat/deep/c.png", f"{decomposed}/猫.png")
    make(tmp_path, "cat/._a.jpeg", ".cache/x.png", "__MACOSX/x.png", "cat/a.heic")
    for note in "README.txt", "LICENSE", "cat/README.txt", "cat/b.xml", "cats.zip":
        (tmp_path / note).write_text("words")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    with caplog.at_level(logging.WARNING):
        dataset = build_dataset(cfg, tmp_path)
    assert contents(dataset, tmp_path) == [
        (f"{decomposed}/猫.png", "Bär"),
        ("cat/a.jpeg", "cat"),
        ("cat/b.PNG", "cat"),
        ("cat/deep/c.png", "cat"),
    ]
    assert not caplog.text


@pytest.mark.parametrize(("name", "kind"), [("1.jp2", "JPEG2000"), ("1", "PNG"), ("1.php", "BMP")])
def test_a_class_under_an_unusual_suffix_is_read(cfg, tmp_path, name, kind):
    (make(tmp_path, "cat/1.png") / "dog").mkdir()
    Image.new("RGB", (8, 6), (1, 2, 3)).save(tmp_path / "dog" / name, format=kind)
    dataset = build_dataset(cfg, tmp_path)
    assert dataset.classes == ["cat", "dog"] and dataset[1][0].getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dog/1.heic", "1.heic: it is damaged, or none of JPEG"),
        ("cat/2.dcm", "2.dcm: it is damaged, or none of JPEG"),
        ("cat/2.npy", "2.npy lies among pictures"),
        ("dog/all.zip", "all.zip: it is damaged, or none of JPEG"),
        ("cat/2.nii.gz", "2.nii.gz: it is damaged, or none of JPEG"),
        ("cover.png", "in none of them, such as .*cover.png"),
    ],
)
def test_no_file_that_may_be_an_image_is_left_out(cfg, tmp_path, monkeypatch, name, message):
    monkeypatch.setattr(build, "SMALL_FILE_COUNT", 1)  # The size of the dataset does not matter.
    (make(tmp_path, "cat/1.png") / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(bytes(64))
    with pytest.raises(UserError, match=message):
        build_dataset(cfg, tmp_path)


def test_val_finds_a_folder_called_valid(cfg, tmp_path):
    assert len(build_dataset(cfg, make(tmp_path, "valid/a/1.png") / "val")) == 1


def test_a_flat_folder_is_unlabelled(cfg, tmp_path):
    dataset = build_dataset(cfg, make(tmp_path, "a.png", "b.png"))
    assert (len(dataset), dataset.classes, dataset[1][1]) == (2, [], -1)
    task = ImageTask(cfg, {"classes": ["a", "b"], **describe_images(cfg, dataset).to_info()})
    with pytest.raises(UserError, match="no labels"):
        task.checked(dataset, "flat")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("photos", r"Set DATASETS.TRAIN \S*/train DATASETS.VAL \S*/val DATASETS.TEST \S*/test$"),
        ("photos/trian", "no folder or file.*Did you mean train"),
        ("photos/val/a/1.png", "neither a folder"),
        ("notes", "has no images"),
    ],
)
def test_a_wrong_path_is_explained(cfg, tmp_path, name, message):
    make(
        tmp_path, "photos/train/a/1.png", "photos/val/a/1.png", "photos/test/a/1.png", "notes/1.txt"
    )
    with pytest.raises(UserError, match=message):
        build_dataset(cfg, tmp_path / name)


def test_labels_are_matched_by_name(cfg, tmp_path):
    files = build_dataset(cfg, make(tmp_path, "cat/1.png", "eel/1.png"))
    images = torch.zeros(2, 1, 2, 2, dtype=torch.uint8)
    resident = ResidentImages(images, torch.tensor([1, 0]), ["eel", "cat"])
    other = torch.utils.data.TensorDataset(images, torch.tensor([0, 1]))
    other.classes = ["cat", "eel"]
    for dataset in files, resident, other:
        matched = align(dataset, ["ant", "cat", "dog", "eel"], "val")
        assert [matched[i][1] for i in range(2)] == [1, 3]
        assert dataset is other or matched.labels.tolist() == [1, 3]
    with pytest.raises(UserError, match=r"val has classes.*'cat'.*Did you mean Cats"):
        align(files, ["Cats", "eel"], "val")


def test_a_stream_with_other_class_numbers_is_refused():
    stream = torch.utils.data.ChainDataset([])
    stream.classes = ["dog", "cat"]
    assert align(stream, ["dog", "cat"], "val") is stream
    with pytest.raises(UserError, match="in their order"):
        align(stream, ["cat", "dog"], "val")


def test_several_training_sets_share_classes_by_name(cfg, tmp_path):
    make(tmp_path, "x/cat/1.png", "x/dog/2.png", "y/ant/3.png", "y/dog/4.png")
    joined = ImageTask.join_datasets([build_dataset(cfg, tmp_path / part) for part in "xy"])
    assert joined.classes == ["cat", "dog", "ant"]
    assert [label for _, label in contents(joined, tmp_path)] == ["cat", "dog", "ant", "dog"]


def test_the_validation_split_is_stratified_disjoint_and_seeded(cfg):
    labels = torch.tensor([0] * 100 + [1] * 10 + [2])
    dataset = ResidentImages(torch.arange(111).byte().view(-1, 1, 1, 1), labels, "abc")
    cfg.DATASETS.VAL_FRACTION = 0.2
    train, val = split(cfg, dataset)
    assert np.bincount(val.labels).tolist() == [20, 2]
    assert sorted(torch.cat([train.images, val.images]).flatten().tolist()) == list(range(111))
    cfg.SEED = 5
    assert torch.equal(split(cfg, dataset)[1].images, val.images)
    cfg.DATASETS.SPLIT_SEED = 5
    assert not torch.equal(split(cfg, dataset)[1].images, val.images)


def test_an_unreadable_file_is_named_or_skipped_and_counted(cfg, tmp_path, caplog, monkeypatch):
    (make(tmp_path, "a/1.png", "b/2.png") / "a/broken.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"(?s)broken.jpg.*SKIP_UNREADABLE"):
        build_dataset(cfg, tmp_path)
    monkeypatch.setattr(build, "SMALL_FILE_COUNT", 2)  # a large set is not read in advance
    plan, spec = BatchPlan(3, num_workers=1), ImageSpec((4, 4), 3, 0, 1)
    loader = build_image_loader(cfg, build_dataset(cfg, tmp_path), plan, spec)
    with pytest.raises(UserError, match=r"(?s)^Cannot read.*broken.jpg.*SKIP_UNREADABLE"):
        next(loader.steps(0))
    cfg.DATASETS.SKIP_UNREADABLE = True
    with caplog.at_level(logging.WARNING):
        dataset = build_dataset(cfg, tmp_path)
    assert contents(dataset, tmp_path) == [("a/1.png", "a"), ("b/2.png", "b")]
    assert "skipped 1 unreadable of 3" in caplog.text


def test_size_channels_and_statistics_are_measured(cfg, tmp_path):
    make(tmp_path, "a/1.png", mode="L", colour=51)
    make(tmp_path, "b/1.png", mode="L", colour=153)
    assert describe_images(cfg, build_dataset(cfg, tmp_path)) == ImageSpec((6, 8), 1, 0.4, 0.2)
    make(tmp_path, "b/2.png", "b/3.png", "b/4.png", size=(400, 300))
    spec = describe_images(cfg, build_dataset(cfg, tmp_path))
    assert (spec.image_size, spec.in_channels) == ((224, 224), 3)


def test_config_wins_over_the_model_and_the_model_over_the_dataset(cfg):
    dataset = build_dataset(cfg, "fashion_mnist_sample_test")
    assert describe_images(cfg, dataset) == ImageSpec((28, 28), 1, 0.2860, 0.3530)
    model = {"image_size": (64, 64), "in_channels": 3, "mean": (0.2, 0.4, 0.6), "std": (0.5,) * 3}
    cfg.INPUT.SIZE = 32
    assert describe_images(cfg, dataset, model) == ImageSpec((32, 32), 3, (0.2, 0.4, 0.6), 0.5)
    cfg.INPUT.MEAN = [0.1, 0.2]
    with pytest.raises(UserError, match=r"INPUT.MEAN has 2 values"):
        describe_images(cfg, dataset, model)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('path,label\nim/1.png,cat\nim/é 2.png,"dog, big"\n', "utf-8"),
        ('im/1.png,cat\r\nim/é 2.png,"dog, big"', "utf-8-sig"),
        ("Label\tFile Name\ncat\tim/1.png\ndog, big\tim/é 2.png\n", "utf-16"),
        ("sep=;\nMy photos;\n\nPATH;LABEL\nim\\1.png;cat\n;\nim\\é 2.png;dog, big\n", "utf-8"),
        (',path,note,label,\r0, im/1.png ,x, cat ,\r1,im/e\u0301 2.png,, "dog, big",\r', "utf-8"),
        ("Tier|Bild\ncat|im/1.png\ndog, big|im/é 2.png\n", "utf-8"),
    ],
)
def test_manifests_are_read_as_people_save_them(cfg, tmp_path, text, encoding):
    make(tmp_path, "im/1.png", "im/é 2.png")
    (tmp_path / "m.CSV").write_bytes(text.encode(encoding))
    dataset = build_dataset(cfg, tmp_path / "m.CSV")
    assert contents(dataset, tmp_path) == [("im/1.png", "cat"), ("im/é 2.png", "dog, big")]


def test_a_manifest_may_give_sampling_weights(cfg, tmp_path):
    (make(tmp_path, "1.png") / "m.csv").write_text("path,label,weight\n1.png,7,2.5\n1.png,7.0,0\n")
    dataset = build_dataset(cfg, tmp_path / "m.csv")
    assert (dataset.weights.tolist(), dataset.classes) == ([2.5, 0], ["7"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("1.png\n2.png\n", "not a manifest"),
        ("1.png,a,b\n2.png,a\n", "not a manifest"),
        ("path,label\n", "lists no images"),
        ("path,label\n1.png,a\n2.png\n", "line 3: the label is missing"),
        ("path,label\n1.png,dog, big\n", "line 2: more than 2 columns"),
        ("path,label\n1.png,a\n3.png,a\n", r"line 3: there is no file .*3.png"),
        ("1.png,cat\n2.png,Cat\n", "line 2: .*'Cat'.*'cat' on line 1"),
        ("1.png,cat\n2.png,cat.\n", "nearly the same"),
        ("1.png,cat\0\n", "control character"),
        ('path,label\n1.png,"a\n2.png,b"\n', "spans several lines"),
        ('path,label,note\n1.png,a,"x\n2.png,b,y\n', "not valid CSV"),
        ("path,label,Label\n1.png,a,b\n", "two columns are named label"),
        ("path;label;weight\n1.png;a;1,5\n", "line 2: the weight '1,5'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_doubtful_manifest_is_refused(cfg, tmp_path, text, message):
    (make(tmp_path, "1.png", "2.png") / "m.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        build_dataset(cfg, tmp_path / "m.csv")
