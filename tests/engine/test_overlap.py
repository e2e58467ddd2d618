"""The results say how much of a dataset was trained on, and score the rest."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from toolkit.data import ImageFiles, identity
from toolkit.engine import fit

INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(60) % 2


class Rows(Dataset):
    def __init__(self, rows, transform=lambda row: row):
        self.rows, self.transform = rows, transform

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transform(INPUTS[self.rows[index]].numpy()), int(LABELS[self.rows[index]])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((INPUTS[row], LABELS[row]) for row in self.rows)


class Jittered(Rows):
    def __getitem__(self, index):
        return INPUTS[self.rows[index]] + torch.rand(4), 0


def tensors(rows):
    return TensorDataset(INPUTS[rows], LABELS[rows])


def augmented(rows):
    return Rows(rows, lambda row: row + np.random.rand(4).astype(np.float32))


@pytest.fixture
def run(tmp_path):
    def train(data, overrides=(), **scored):
        overrides = {"OUTPUT_DIR": tmp_path, "SOLVER.MAX_ITER": 2, **dict(overrides)}
        overrides |= {"SOLVER.IMS_PER_BATCH": 4, "TENSORBOARD.ENABLED": False}
        model = nn.Linear(4, 2)
        return model, fit(model, data, overrides=overrides, **scored)

    return train


@pytest.mark.parametrize(
    ("trained", "scored"),
    [(tensors, Rows), (augmented, tensors), (Stream, tensors), (tensors, Stream)],
)
def test_any_kind_of_data_is_compared_with_any_other(run, trained, scored):
    model, results = run(trained(range(40)), val=scored(range(35, 45)), test=scored(range(30, 60)))
    assert (results["val"]["num_trained_on"], results["test"]["num_trained_on"]) == (5, 10)
    assert not {"num_compared", "num_train_compared"} & results["test"].keys()
    for name, rows in {"test": slice(30, 60), "test/unseen": slice(40, 60)}.items():
        loss = nn.functional.cross_entropy(model(INPUTS[rows]), LABELS[rows])
        assert results[name]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert results["val/unseen"]["num_samples"] == 5


def test_what_the_starting_weights_were_trained_on_counts_too(run, tmp_path):
    run(tensors(range(20)), {"OUTPUT_DIR": tmp_path / "first"})
    overrides = {"OUTPUT_DIR": tmp_path / "tuned", "MODEL.WEIGHTS": tmp_path / "first"}
    _, results = run(tensors(range(40, 60)), overrides, test=tensors(range(15, 43)))
    assert results["test"]["num_trained_on"] == 5 + 3
    assert results["test/unseen"]["num_samples"] == 20


def test_there_is_no_rest_if_all_or_none_was_trained_on(run):
    test = {"all": tensors(range(10)), "none": tensors(range(40, 60))}
    _, results = run(tensors(range(40)), test=test)
    assert list(results) == ["all", "none"]
    assert results["all"]["num_trained_on"] == 10 and "num_trained_on" not in results["none"]


def test_only_the_scored_samples_count(run):
    limits = {"TEST.MAX_BATCHES": 2, "TEST.IMS_PER_BATCH": 4}
    _, results = run(tensors(range(40)), limits, test=tensors([*range(37, 50), 0]))
    assert (results["test"]["num_trained_on"], results["test/unseen"]["num_samples"]) == (3, 5)


def test_the_results_say_if_only_a_part_was_compared(run, monkeypatch):
    monkeypatch.setattr(identity, "STREAM_SAMPLES", 25)
    _, results = run(Stream(range(40)), test=Stream(range(20, 60)))
    counts = "num_trained_on", "num_compared", "num_train_compared"
    assert [results["test"][name] for name in counts] == [5, 25, 25]


def test_items_are_read_only_until_the_time_is_up(run, monkeypatch):
    monkeypatch.setattr(identity, "_SECONDS", -1)
    _, results = run(Rows(range(40)), test=tensors(range(10)))
    assert results["test"]["num_train_compared"] == 0


def test_columns_are_compared_whole_however_long_it_takes(run, monkeypatch):
    monkeypatch.setattr(identity, "_SECONDS", -1)
    _, results = run((INPUTS[:40], LABELS[:40]), test=tensors(range(30, 60)))
    assert results["test"]["num_trained_on"] == 10 and "num_train_compared" not in results["test"]


def test_random_items_are_not_claimed_to_have_been_compared(run):
    _, results = run(Jittered(range(40)), test=tensors(range(10)))
    assert results["test"]["num_train_compared"] == 0


def test_of_many_files_few_are_read_but_all_links_are_found(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number}.png" for number in range(40)]
    for number, path in enumerate(paths):
        Image.new("L", (2, 2), number).save(path)
    (tmp_path / "link.png").symlink_to(paths[7])
    read = []
    monkeypatch.setattr(identity, "read_file", lambda path: read.append(path) or path.encode())
    monkeypatch.setattr(identity, "_SAMPLES", 10)
    ids = identity.sample_ids(ImageFiles([*paths, tmp_path / "link.png"]))
    assert len(read) == np.count_nonzero(ids[0]) <= 10
    assert ids[1, 7] == ids[1, 40] and len(set(ids[1])) == 40
