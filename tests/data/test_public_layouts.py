"""Datasets as they are published, and the cures for the usual mistakes with them."""

import numpy as np
import pytest
from PIL import Image

from toolkit.config import get_cfg, load_config
from toolkit.data import build_dataset, split
from toolkit.engine import DefaultTrainer
from toolkit.utils import UserError


def save(folder, names):
    generator = np.random.default_rng(0)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(generator.integers(256, size=(8, 8), dtype=np.uint8)).save(folder / name)


def test_roboflows_copies_of_a_picture_stay_on_one_side(tmp_path):
    save(tmp_path, [f"{'ab'[n // 12]}/{n // 3}_jpg.rf.{n:02}.png" for n in range(24)])
    cfg = load_config("quickstart", ["DATASETS.VAL_FRACTION", 0.25])
    parts = split(cfg, build_dataset(cfg, tmp_path))
    trained, held = ({path.partition(".rf.")[0] for path in part.paths} for part in parts)
    assert (len(trained), len(held)) == (6, 2)


def test_roboflows_folder_with_sets_of_labels_is_read(tmp_path):
    save(tmp_path, ["a.png", "b.png"])
    (tmp_path / "_classes.csv").write_text("filename, cat, dog\na.png, 1, 1\nb.png, 0, 1\n")
    dataset = build_dataset(get_cfg(), tmp_path, targets="sets")
    assert [dataset[row][1].tolist() for row in range(2)] == [[1, 1], [0, 1]]


@pytest.mark.parametrize("column", ["valid", "Validation", "is_test"])
def test_a_column_that_marks_a_split_is_not_learned(tmp_path, column):
    save(tmp_path, ["a.png", "b.png"])
    (tmp_path / "a.csv").write_text(f"path,cat,dog,{column}\na.png,1,1,0\nb.png,0,1,1\n")
    with pytest.raises(UserError, match="which of these columns"):
        build_dataset(get_cfg(), tmp_path / "a.csv", targets="sets")


@pytest.mark.parametrize(
    "train, test",
    [("seg_train", "seg_test"), ("training_set", "test_set"), ("train2017", "test2017")],
)
def test_splits_with_longer_names_are_not_learned_as_classes(tmp_path, train, test):
    save(tmp_path, [f"{train}/a.png", f"{test}/a.png"])
    with pytest.raises(UserError, match=f"DATASETS.TRAIN .*/{train} DATASETS.TEST .*/{test}"):
        build_dataset(get_cfg(), tmp_path)


def test_classes_may_have_a_splits_name_in_theirs(tmp_path):
    save(tmp_path, ["bullet_train/a.png", "test_tube/a.png", "train/a.png"])
    assert len(build_dataset(get_cfg(), tmp_path).classes) == 3


@pytest.mark.parametrize(
    "key, value, cure",
    [
        ("MODEL.NAME", "vit_base_patch16_224", "Write timm/vit_base_patch16_224"),
        ("INPUT.AUGMENTATIONS", ["flip"], "horizontal_flip"),
        ("MODEL.PRETRAINED", True, "timm/NAME"),
    ],
)
def test_a_usual_mistake_gets_its_cure(tmp_path, key, value, cure):
    with pytest.raises(UserError, match=cure):
        DefaultTrainer(load_config("quickstart", [key, value, "OUTPUT_DIR", tmp_path]))
