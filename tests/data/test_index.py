"""`Index`, the datasets that are made from others, and splits."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from toolkit.config import get_cfg
from toolkit.data import PackedStrings, ResidentImages, align, index_of, join, select, split
from toolkit.utils import UserError


class Notes(Dataset):
    mean = (0.1, 0.2, 0.3)

    def __init__(self, classes, targets, **columns):
        self.classes, self.targets = classes, targets
        vars(self).update(columns)

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.caption(index), self.targets[index]

    def caption(self, index):
        return f"{self.classes[self.targets[index]]} {index}"


def test_every_column_and_fact_survives_join_select_and_align():
    first = Notes(["a", "b"], [0, 1, 1], lengths=torch.tensor([5, 6, 7]), groups=["x", "x", "y"])
    second = Notes(["c", "a"], [0, 1], lengths=np.array([8, 9]), weights=[1.0, 2.0])
    dataset = align(select(join([first, second]), [4, 0, 3]), ["c", "b", "a"], "data")
    for each in dataset, pickle.loads(pickle.dumps(dataset)), copy.deepcopy(dataset):
        index = index_of(each)
        assert [each[row] for row in range(3)] == [("a 1", 2), ("a 0", 2), ("c 0", 0)]
        assert index.labels.tolist() == list(each.targets) == [2, 2, 0]
        assert (index.classes, each.mean, each.caption(2)) == (["c", "b", "a"], Notes.mean, "c 0")
        assert list(index.column("lengths")) == [9, 5, 8]
        assert index.groups[1] == "x" and len(set(index.groups)) == 3
        assert index.column("weights") is None and not hasattr(each, "weights")


def test_the_index_sees_through_torchs_wrappers():
    notes = Notes(["a", "b"], [0, 1, 1], groups=[7, 8, 9])
    index = index_of(Subset(ConcatDataset([notes, notes]), [5, 0]))
    assert (index.size, index.classes, index.labels.tolist()) == (2, ["a", "b"], [1, 0])
    assert index.groups.tolist() == [9, 7]


def test_masks_are_renumbered_but_not_their_ignored_pixels():
    masks = torch.tensor([[[0, 1], [255, 1]]], dtype=torch.uint8)
    images = ResidentImages(torch.zeros(1, 1, 2, 2), masks, ["b", "a"])
    aligned = align(images, ["a", "b"], "data")
    assert type(aligned) is ResidentImages and aligned[0][1].tolist() == [[1, 0], [255, 0]]
    assert images[0][1].tolist() == masks[0].tolist()


def test_unknown_classes_are_refused_or_numbered_last():
    notes = Notes(["z", "b"], [0, 1])
    assert list(align(notes, ["a", "b"], "data", keep_unknown=True).targets) == [2, 1]
    with pytest.raises(UserError, match=r"lacks: 'z'\. Rename"):
        align(notes, ["a", "b"], "DATASETS.TEST: mine")
    with pytest.raises(UserError, match=r"set DATASETS.TEST to your own, or to \[\].$") as caught:
        align(notes, ["cat", "dog"], "DATASETS.TEST: fashion_mnist_sample_test")
    assert "Rename" not in str(caught.value)


def test_packed_strings():
    strings = ["a", "", "猫/\udcff"]
    packed = PackedStrings(strings)
    assert list(packed) == strings and packed[-1] == strings[-1] and not list(PackedStrings([]))


def test_the_digest_follows_the_samples_and_the_files_of_any_dataset(tmp_path):
    def digest(targets, content, folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "0.npy").write_bytes(content)
        return index_of(Notes(["a", "b"], targets, files=[tmp_path / folder / "0.npy"])).digest

    first = digest([0], b"one", "here")
    assert first == digest([0], b"one", "moved")
    assert len({first, digest([1], b"one", "here"), digest([0], b"two", "here")}) == 3


class Patients:
    def __init__(self, labels, groups=None):
        self.labels, self.groups = labels, groups

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return index


def sides(dataset, **keys):
    cfg = get_cfg()
    cfg.DATASETS.update(keys)
    return [[part[i] for i in range(len(part))] for part in split(cfg, dataset)]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_folds_partition_the_data_by_class_and_keep_groups_whole(seed, grouped):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 60, 300)
    labels = (groups % 5 == 0).astype(int)
    dataset = Patients(labels, [f"p{group}" for group in groups] if grouped else None)
    folds = [sides(dataset, FOLDS=4, FOLD=fold, SPLIT_SEED=seed) for fold in range(4)]
    assert sorted(index for _, held in folds for index in held) == list(range(300))
    for kept, held in folds:
        assert sorted(kept + held) == list(range(300))
        assert not grouped or set(groups[kept]).isdisjoint(groups[held])
        gaps = np.abs(np.bincount(labels[held]) - np.bincount(labels) / 4)
        assert gaps.max() < (4 if grouped else 1)
    assert sides(dataset, FOLDS=4, SPLIT_SEED=seed + 1) != folds[0]


def test_a_fraction_keeps_groups_whole_across_datasets():
    groups = np.arange(100) // 5
    cfg = get_cfg()
    cfg.DATASETS.VAL_FRACTION = 0.2
    kept, held = split(cfg, ConcatDataset([Patients(groups % 2, groups)] * 2))
    assert len(held) == 40 and set(index_of(kept).groups).isdisjoint(index_of(held).groups)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"FOLDS": 3, "FOLD": 3}, "FOLD from 0"),
        ({"FOLD": 1}, "Set FOLDS to 2"),
        ({"FOLDS": 1}, "Set FOLDS to 2"),
        ({"FOLDS": 2, "VAL_FRACTION": 0.1}, "not both"),
        ({"FOLDS": 3}, "only 2 group"),
    ],
)
def test_an_impossible_split_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        sides(Patients([0, 1] * 4, [0, 1] * 4), **keys)


@pytest.mark.parametrize("size", [40, 6000])
def test_identical_inputs_stay_on_one_side_whatever_their_labels(size):
    inputs = torch.arange(size).float().repeat(4)[:, None].expand(-1, 3)
    dataset = TensorDataset(inputs, torch.arange(4 * size) // size)
    kept, held = ({int(x[0]) for x, _ in side} for side in sides(dataset, VAL_FRACTION=0.25))
    assert kept.isdisjoint(held) and (len(kept), len(held)) == (size * 3 // 4, size // 4)


def test_a_sample_that_two_groups_share_joins_them():
    dataset = Notes(["a"], [0] * 12, groups=np.arange(12) // 2)
    dataset.caption = lambda index: f"text {0 if index == 11 else index}"
    for fold in range(5):
        _, held = sides(dataset, FOLDS=5, FOLD=fold)
        assert len(held) == (4 if ("text 0", 0) in held else 2)


def test_a_label_before_its_text_does_not_make_a_class_one_sample():
    rows = [(index % 2, f"a text with the number {index}") for index in range(40)]
    _, held = sides(rows, VAL_FRACTION=0.25)
    assert len(held) == 10


class Noisy(Dataset):
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.full((3,), index + self.noise()), 0


class Switchable(Noisy):
    def for_evaluation(self):
        return Noisy(float)


@pytest.mark.parametrize(
    "noise",
    [random.random, np.random.default_rng().random, lambda: float(torch.rand(()) < 0.1) / 2],
)
def test_augmented_samples_are_never_held_out(noise):
    for dataset in Noisy(noise), join([Switchable(noise), Noisy(noise)]):
        with pytest.raises(UserError, match="would score augmented samples"):
            sides(dataset, VAL_FRACTION=0.25)
    dataset = Subset(join([Switchable(noise), Noisy(float)]), range(16))
    _, held = sides(dataset, VAL_FRACTION=0.25)
    assert len(held) == 4 and all(x[0] == int(x[0]) for x, _ in held)
