"""Hugging Face datasets, made on this disk and read without a network."""

import io
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from toolkit.config import get_cfg, load_config
from toolkit.data import build_dataset, select
from toolkit.engine import DefaultTrainer
from toolkit.utils import UserError

datasets = pytest.importorskip("datasets")

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), dtype=np.uint8)
LABELS = [0, 0, 0, 0, 1, 1, 1, 1]
BRIEF = [
    *("SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 4),
    *("TENSORBOARD.ENABLED", False, "DATALOADER.NUM_WORKERS", 0),
]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.EXTRACTED_DATASETS_PATH", tmp_path / "extracted")


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


def table(images=None, **columns):
    rows = datasets.Dataset.from_dict({"image": images or list(map(png, PIXELS)), **columns})
    return rows.cast_column("image", datasets.Image())


def pets(labels=LABELS, images=None):
    classes = datasets.ClassLabel(names=["cat", "dog"])
    return table(images, label=labels).cast_column("label", classes)


def entry(path, **arguments):
    return {"NAME": "huggingface", "ARGS": {"path": str(path), **arguments}}


@pytest.fixture
def save(tmp_path_factory):
    def save(rows):
        rows.save_to_disk(folder := tmp_path_factory.mktemp("rows"))
        return folder

    return save


@pytest.fixture
def train(tmp_path_factory):
    def train(data, test, *overrides):
        named = ["DATASETS.TRAIN", [data], "DATASETS.TEST", [test]]
        folder = ["OUTPUT_DIR", str(tmp_path_factory.mktemp("run"))]
        trainer = DefaultTrainer(load_config("quickstart", [*BRIEF, *named, *folder, *overrides]))
        return trainer.task, trainer.train()

    return train


@pytest.fixture
def folder(tmp_path):
    for index, label in enumerate(LABELS):
        path = tmp_path / "photos" / "train" / ["cat", "dog"][label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(png(PIXELS[index])["bytes"])
    return tmp_path / "photos"


def build(path, cfg=None, targets="class", **arguments):
    return build_dataset(cfg or get_cfg(), entry(path, **arguments), targets=targets)


def test_every_layout_gives_the_same_data_and_fingerprint(save, folder, tmp_path):
    pets().to_parquet(tmp_path / "parquet" / "train.parquet")
    found = [build(path) for path in (save(pets()), tmp_path / "parquet", folder)]
    assert len({dataset.fingerprint for dataset in found}) == 1
    for dataset in *found, pickle.loads(pickle.dumps(found[0])):
        items = sorted((np.array(image.to_pil()).tobytes(), label) for image, label in dataset)
        assert items == sorted(zip(map(bytes, PIXELS), LABELS, strict=True))
        assert dataset.classes == ["cat", "dog"] and sorted(dataset.labels) == LABELS
    mirrored = [*map(png, PIXELS[:7]), png(PIXELS[7, ::-1])]
    assert build(save(pets(images=mirrored))).fingerprint != found[0].fingerprint


def test_images_in_an_archive(folder, tmp_path):
    shutil.make_archive(tmp_path / "zipped" / "train", "zip", folder / "train" / "cat")
    dataset = build(tmp_path / "zipped")
    assert {image.to_pil().tobytes() for image, _ in dataset} == set(map(bytes, PIXELS[:4]))
    assert dataset.fingerprint


def test_a_classifier_trains_as_on_the_folder(save, folder, train):
    data, files = entry(save(pets())), str(folder / "train")
    # The test set lists its classes in another order, so its labels must be matched by name.
    swapped = table(label=[1 - label for label in LABELS])
    test = entry(save(swapped), classes=["dog", "cat"])
    task, results = train(data, test, "DATASETS.VAL_FRACTION", 0.25)
    twin, expected = train(files, files, "DATASETS.VAL_FRACTION", 0.25)
    torch.testing.assert_close(task.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert results[Path(test["ARGS"]["path"]).name] == expected["train"]


def test_numbers_and_sets_of_labels(save, train):
    tags = [["red", "big"], [], ["big"], ["old"]] * 2
    path = save(table(age=list(range(8)), tags=tags, flags=[[0, 0, 1], [1, 1, 0]] * 4))
    ages = entry(path, label="age")
    assert train(ages, ages, "TASK", "regression")[0].info["target_mean"] == [3.5]
    sets = build(path, targets="sets", label="tags")
    assert sets.target_names == ["big", "old", "red"] and sets[0][1].tolist() == [1, 0, 1]
    assert build(path, targets="sets", label="flags")[0][1].tolist() == [0, 0, 1]
    fewer = entry(save(table(labels=[["red"]] * 8)))
    task, results = train(entry(path, label="tags"), fewer, "TASK", "multilabel")
    name = Path(fewer["ARGS"]["path"]).name
    assert results[name]["num_samples"] == 8
    assert task.build_eval_datasets("TEST")[name][0][1].tolist() == [0, 0, 1]


def test_masks_captions_groups_and_deep_images(save):
    masks, deep = PIXELS[..., 0] % 3, PIXELS[..., 0].astype(np.uint16) * 200
    rows = table(list(map(png, deep)), mask=list(map(png, masks)), text=list("abcdefgh"))
    rows = rows.select_columns(["mask", "text", "image"])  # The images need not come first.
    path = save(rows.cast_column("mask", datasets.Image()))
    dataset = build(path, label="mask", classes=["x", "y", "z"], caption="text", group="text")
    assert np.array_equal(dataset[2][0].to_stored().values[..., 0], deep[2])
    assert np.array_equal(dataset[2][1], masks[2])
    assert dataset.caption(2) == dataset.groups[2] == "c"
    part = select(dataset, np.array([5, 2]))
    assert part.caption(1) == part.groups[1] == "c" and np.array_equal(part[1][1], masks[2])
    assert not hasattr(build(path), "caption")


def test_a_mask_of_several_pages_is_refused(save):
    first, second = (Image.fromarray(PIXELS[index, ..., 0] % 3) for index in (0, 1))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[second])
    rows = table(list(map(png, PIXELS)), mask=[{"bytes": file.getvalue(), "path": None}] * 8)
    path = save(rows.cast_column("mask", datasets.Image()))
    with pytest.raises(UserError, match="not one layer"):
        build(path, label="mask", classes=["x", "y", "z"])[0]


def test_hidden_labels_are_none_and_numbers_are_names(save):
    assert build(save(pets([-1] * 8))).classes == []
    numbered = build(save(table(label=[10, -1, 2, 2] * 2)))
    assert numbered.classes == ["-1", "2", "10"] and numbered.labels[:3].tolist() == [2, 0, 1]


def test_an_unreadable_image_is_named_or_skipped(save):
    images = list(map(png, PIXELS))
    images[1] = {"bytes": b"not an image", "path": None}
    path, cfg = save(pets(images=images)), get_cfg()
    with pytest.raises(UserError, match="row 1: it is damaged"):
        build(path)[1][0].to_pil()
    cfg.DATASETS.SKIP_UNREADABLE = True
    kept = build(path, cfg)
    assert kept.labels.tolist() == LABELS[1:] and kept.fingerprint
    assert np.array_equal(kept[1][0].to_pil(), PIXELS[2])


def test_mistakes_are_refused(save, tmp_path):
    splits = save(datasets.DatasetDict(train=pets(), test=pets().select(range(3))))
    assert len(build(splits, split="test")) == 3
    odd = save(table(label=[0.5] * 8))
    (tmp_path / "empty").mkdir()
    for path, arguments, message in [
        (splits, {}, "has the splits train, test. Name one"),
        (splits, {"split": "test", "label": "lable"}, "Did you mean label"),
        (splits, {"split": "test", "image": "label"}, "has images in image"),
        (splits / "train", {"split": "test"}, "single split"),
        (odd, {}, "set TASK regression"),
        (save(pets([0, -1] * 4)), {}, "row 1: the label is missing"),
        (save(table(label=LABELS, target=[0, 1] * 4)), {}, "learn: label, target.*ARGS.label"),
        (tmp_path / "absent", {}, "neither a folder nor a name on the hub"),
        (tmp_path / "empty", {}, "must hold Parquet files"),
    ]:
        with pytest.raises(UserError, match=message):
            build(path, **arguments)


@pytest.mark.parametrize("download", [True, False])
def test_a_hub_name_goes_to_the_library(monkeypatch, download):
    calls = []

    def load_dataset(*args, **options):
        calls.append((args, options, datasets.config.HF_HUB_OFFLINE))
        return pets()

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    cfg = get_cfg()
    cfg.DATASETS.DOWNLOAD = download
    assert len(build("owner/pets", cfg, split="test", name="small", revision="v1")) == 8
    assert calls == [(("owner/pets", "small"), {"split": "test", "revision": "v1"}, not download)]
    assert not datasets.config.HF_HUB_OFFLINE
